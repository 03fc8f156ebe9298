import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nanogpt.data.corpus import Corpus
from nanogpt.data.description import describe
from nanogpt.data.readers import ReadOptions, read, read_records
from nanogpt.data.readers.columns import ColumnNeeded
from nanogpt.data.resolve import resolve_source
from nanogpt.data.shards import joined
from nanogpt.errors import UserError
from tests.data.test_readers import documents

LONG = "A sentence that is a good deal longer than a title."
SUFFIXES = [".json", ".jsonl", ".parquet"]


def saved(folder, suffix, records):
    path = folder / f"a{suffix}"
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text(json.dumps(records) if suffix == ".json" else "\n".join(map(json.dumps, records)))
    return path


def trained_on(path, **options):
    source, _ = resolve_source(str(path), ReadOptions(**options), path.parent / "run" / "train.parquet")
    contents = [piece.content for piece in joined(Corpus(source, path.parent / "run").pieces())]
    return [content if isinstance(content, str) else content.tolist() for content in contents]


@pytest.mark.parametrize(
    ("table", "column", "expected"),
    [
        ("line,kind\nIt rained,story\nIt snowed,text\n", "line", ["It rained", "It snowed"]),
        ("Type,Key,Notes\nBug,A-1,It hangs\nStory,A-2,\n", "Notes", ["It hangs"]),
        ("When?,Your view:,Cost ($)\n2020/01/01,Fine,3\n", "Your view:", ["Fine"]),
        ("line\nOne\nText\nThree\n", None, ["One", "Text", "Three"]),
        ("text\nYes, please\nNo, thanks\n", None, ["Yes, please", "No, thanks"]),
        ("My export\n\ntext\nOne\n", None, ["One"]),
        (",review\n0,Good\n1,Bad\n", None, ["Good", "Bad"]),
        ("n;review\n1;Good, cheap\n2;Bad, dear\n", None, ["Good, cheap", "Bad, dear"]),
        ("Article,,\nn,review,stars\n1,Good,5\n", None, ["Good"]),
    ],
)
def test_the_header_is_the_first_full_row(tmp_path, table, column, expected):
    assert documents(tmp_path, "a.csv", table, column=column) == expected


def test_two_stray_quotes_do_not_merge_the_rows_of_a_tsv(tmp_path):
    assert documents(tmp_path, "a.tsv", 'n\ttext\n1\t"Go\n2\tStay\n3\t5"\n') == ['"Go', "Stay", '5"']


def test_records_hold_every_column_and_their_place(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\n\nWhy?,Because.\n")
    expected = [("line 3", {"question": "Why?", "answer": "Because."})]
    assert list(read_records(tmp_path / "a.csv", ReadOptions())) == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("count", [1, 700])  # converted, and read in place if it is parquet
class TestEveryFormat:
    @pytest.mark.parametrize(
        ("record", "choices"),
        [
            ({"title": "Sun", "lines": [LONG]}, ["lines", "title"]),
            ({"text": "Sun", "post": {"full": LONG}}, ["post.full", "text"]),
            ({"id": "x1", "turns": [{"says": LONG}]}, ["turns.says", "id"]),
        ],
    )
    def test_it_asks_when_another_field_may_be_the_text(self, tmp_path, suffix, count, record, choices):
        with pytest.raises(ColumnNeeded) as asked:
            trained_on(saved(tmp_path, suffix, [record] * count))
        assert asked.value.choices == choices

    @pytest.mark.parametrize(("column", "text"), [("lines", "a\nb"), ("post.full", LONG), ("turns.says", "c\nd")])
    def test_a_list_or_a_nested_key_can_be_named(self, tmp_path, suffix, count, column, text):
        record = {"text": "Sun", "lines": ["a", "b"], "post": {"full": LONG}, "turns": [{"says": "c"}, {"says": "d"}]}
        assert trained_on(saved(tmp_path, suffix, [record] * count), column=column) == [text] * count

    def test_the_choice_is_shown_once_with_a_preview(self, tmp_path, suffix, count):
        said = []
        trained_on(saved(tmp_path, suffix, [{"n": 1, "body": LONG}] * count), notify=said.append)
        [notice] = said
        assert all(part in notice for part in (f"a{suffix}", "'body'", LONG, "'n'"))

    def test_padding_is_left_out(self, tmp_path, suffix, count):
        record = {"input_ids": [0, 7, 8, 0], "attention_mask": [0, 1, 1, 0]}
        assert trained_on(saved(tmp_path, suffix, [record] * count)) == [[7, 8]] * count


def test_a_column_that_only_later_rows_have_is_named(tmp_path):
    said = []
    trained_on(saved(tmp_path, ".jsonl", [{"text": LONG}] * 150 + [{"text": LONG, "topic": "sun"}]), notify=said.append)
    assert ["'topic'" in notice for notice in said] == [False, True]


def test_a_mask_of_another_length_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 1: attention_mask"):
        documents(tmp_path, "a.jsonl", '{"input_ids": [1, 2], "attention_mask": [1]}')


@pytest.mark.parametrize("key", ["text", "title"])
def test_a_stored_run_is_not_asked_and_keeps_its_column(tmp_path, key):
    path = saved(tmp_path, ".jsonl", [{key: "Sun", "lines": [LONG]}])
    assert [piece.content for piece in read(path, ReadOptions(may_ask=False))] == ["Sun"]


def test_a_short_list_beside_the_text_is_not_taken_for_the_records(tmp_path):
    assert documents(tmp_path, "a.json", json.dumps({"text": LONG, "by": [{"name": "Me"}]})) == [LONG]
    with pytest.raises(ColumnNeeded) as asked:
        documents(tmp_path, "a.json", json.dumps({"essay": LONG, "tags": ["sun"]}))
    assert asked.value.choices == ["essay", "tags"]


def test_a_streamed_dataset_asks_for_its_column_and_shows_it(hub, tmp_path):
    path = saved(tmp_path, ".parquet", [{"text": "Sun", "post": {"full": LONG}}] * 200)
    hub.add("owner/posts", {"train.parquet": path.read_bytes()}, "dataset")
    with pytest.raises(ColumnNeeded) as asked:
        describe("owner/posts", ReadOptions())
    assert asked.value.choices == ["post.full", "text"]
    for column, text in (("text", "Sun"), ("post.full", LONG)):
        found = describe("owner/posts", ReadOptions(column))
        assert (found.column, found.preview) == (column, text)
