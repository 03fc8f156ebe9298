import csv
import datetime
import json
from dataclasses import replace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.data.corpus import Corpus
from nanogpt.data.description import describe
from nanogpt.data.readers import ReadOptions, read, read_records
from nanogpt.data.readers.columns import ColumnNeeded
from nanogpt.data.readers.conversations import ChatColumnsNeeded
from nanogpt.data.readers.records import conversations_in
from nanogpt.data.resolve import resolve_source
from nanogpt.data.restore import restore
from nanogpt.errors import Problem, UserError

QUESTION, ANSWER = 'Name a "fruit", please.', "A pear,\nor a plum."


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


PAIR = chat(QUESTION, ANSWER)


def saved(folder, suffix, records):
    path, rows = folder / f"a{suffix}", [list(records[0]), *(list(record.values()) for record in records)]
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=40)
    elif suffix == ".xlsx":
        workbook(path, rows)
    elif suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            csv.writer(file, "excel" if suffix == ".csv" else "excel-tab").writerows(rows)
    else:
        path.write_text(json.dumps(records) if suffix == ".json" else "\n".join(map(json.dumps, records)))
    return path


def workbook(path, *sheets):
    book = openpyxl.Workbook()  # whose first sheet stays empty
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def resolved(name, folder, notify=lambda _: None, *, for_assistant=False, **settings):
    reading = replace(ReadOptions.from_settings(settings, notify), for_assistant=for_assistant)
    source, _ = resolve_source(str(name), reading, folder / "run" / "train.parquet")
    return Corpus(source, folder / "run")


def conversations(path, **options):
    return list(conversations_in(resolved(path, path.parent, **options).pieces()))


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".csv", ".tsv", ".xlsx"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"Question ": QUESTION, "ANSWER": ANSWER}, PAIR),
        ({"prompt": QUESTION, "completion": ANSWER, "system": "Be brief."}, chat(QUESTION, ANSWER, system="Be brief.")),
        ({"instruction": QUESTION, "input": "", "output": ANSWER}, PAIR),
        ({"instruction": "Add.", "input": "One, two", "output": ANSWER}, chat("Add.\n\nOne, two", ANSWER)),
        ({"instruction": "Who?", "context": "Ann", "response": "Ann.", "category": "qa"}, chat("Who?\n\nAnn", "Ann.")),
    ],
)
def test_pairs_read_from_every_format(tmp_path, suffix, record, expected):
    assert conversations(saved(tmp_path, suffix, [record] * 3)) == [expected] * 3


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"id": "a1", "messages": chat("a", "b", "c", "d", system="s")}, chat("a", "b", "c", "d", system="s")),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, chat("a", "b")),
        ({"prompt": chat("a", "b", "c"), "completion": chat("c", "d")[1:]}, chat("a", "b", "c", "d")),
        ({"dialogue": chat("a", "b", "unanswered")}, chat("a", "b")),
        ({"messages": chat(*[[{"type": "text", "text": text}] for text in "ab"])}, chat("a", "b")),
    ],
)
def test_lists_of_messages_read_from_every_nested_format(tmp_path, suffix, record, expected):
    assert conversations(saved(tmp_path, suffix, [record] * 3)) == [expected] * 3


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=2, max_size=6))
def test_messages_are_stored_unchanged(tmp_path, texts):
    messages = chat(*texts[: len(texts) // 2 * 2])
    assert conversations(saved(tmp_path, ".jsonl", [{"messages": messages}])) == [messages]


@pytest.mark.parametrize("whole", [PAIR, {"messages": PAIR}, {"title": "Fruit", "messages": PAIR}])
def test_a_json_file_of_one_conversation_is_one_conversation(tmp_path, whole):
    (tmp_path / "a.json").write_text(json.dumps(whole, indent=2))
    assert conversations(tmp_path / "a.json") == [PAIR]


def test_a_stored_run_goes_on_reading_such_a_file_as_text(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(PAIR))
    assert [piece.content for piece in read(tmp_path / "a.json", ReadOptions(may_ask=False))] == [QUESTION, ANSWER]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv", ".xlsx"])
def test_other_columns_are_asked_for_and_can_be_mapped(tmp_path, suffix):
    path = saved(tmp_path, suffix, [{"Frage": QUESTION, "Antwort": ANSWER, "Rolle": "Be brief."}])
    with pytest.raises(ChatColumnsNeeded) as asked:
        conversations(path, prompt_column="Frage")
    assert asked.value.choices == ["Frage", "Antwort", "Rolle"]
    mapped = conversations(path, prompt_column="frage", response_column="Antwort", system_column="Rolle")
    assert mapped == [chat(QUESTION, ANSWER, system="Be brief.")]


def test_two_columns_that_could_be_the_response_are_not_guessed_between(tmp_path):
    with pytest.raises(ChatColumnsNeeded, match=r"'response'.*'answer'"):
        conversations(saved(tmp_path, ".jsonl", [{"question": "Why?", "answer": "So.", "response": "Thus."}]))


@pytest.mark.parametrize("written", [json.dumps, repr])
def test_a_cell_holds_messages_as_json_or_as_pandas_writes_them(tmp_path, written):
    assert conversations(saved(tmp_path, ".csv", [{"id": "a1", "messages": written(PAIR)}])) == [PAIR]


def test_a_list_of_staff_is_not_taken_for_messages(tmp_path):
    with pytest.raises(ColumnNeeded) as asked:
        conversations(saved(tmp_path, ".jsonl", [{"essay": ANSWER, "staff": [{"role": "editor", "name": "Ann"}]}]))
    assert asked.value.problem.remedy.names[0] == "text_column"


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_pairs_beside_a_column_of_text_stay_text_until_the_columns_are_named(tmp_path, suffix):
    record = {"question": QUESTION, "answer": "42", "text": QUESTION}
    path, said = saved(tmp_path, suffix, [record] * 200), []
    assert resolved(path, tmp_path, said.append).source.chat is None
    [remedy] = [notice.remedy for notice in said if isinstance(notice, Problem)]
    assert (remedy.names, [*remedy.values.values()]) == (
        ["prompt_column", "response_column"],
        ["'question'", "'answer'"],
    )
    assert conversations(path, prompt_column="question", response_column="answer") == [chat(QUESTION, "42")] * 200


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"messages": [{"role": "wizard", "content": "a"}]}, "line 2, message 1: the role 'wizard' is unknown"),
        ({"messages": [PAIR[0], {"role": "assistant"}]}, "line 2, message 2: a message needs"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "line 2, message 1: tool calls"),
        ({"messages": chat([{"type": "image"}], "b")}, "line 2, message 1: .* is not text"),
        ({"messages": chat("\ud83d", "b")}, "line 2: .* is half of a character"),
        ({"messages": 7}, "line 2: 7 is not a list"),
        ({"turns": PAIR}, "line 2: this record has no 'messages'"),
    ],
)
def test_a_broken_record_gets_its_file_line_and_cause(tmp_path, broken, cause):
    with pytest.raises(UserError, match=f"a.jsonl, {cause}"):
        conversations(saved(tmp_path, ".jsonl", [{"messages": PAIR}, broken]))


def test_rows_with_no_response_are_counted(tmp_path):
    path, said = saved(tmp_path, ".csv", [{"question": "Why?", "answer": text} for text in ("So.", "", " ")]), []
    assert conversations(path, notify=said.append) == [chat("Why?", "So.")]
    assert all(part in said[-1] for part in ("a.csv", "2 rows", "line 3"))


def test_conversations_and_text_are_not_mixed(tmp_path):
    (tmp_path / "in").mkdir()
    saved(tmp_path / "in", ".jsonl", [{"messages": PAIR}])
    (tmp_path / "in" / "b.txt").write_text("Some text.")
    with pytest.raises(UserError, match="mixes conversations with plain text"):
        conversations(tmp_path / "in")


def test_a_workbook_reads_as_people_keep_it(tmp_path):
    rows = [["Our FAQ"], [], [None, "Question", "Answer"], [None, "When?", datetime.date(2024, 2, 1)], []]
    rows += [[None, "How many?", 3.0], [None, "Lines?", "One_x000D_\nTwo"], [None, "Who?"]]
    path, said = workbook(tmp_path / "a.xlsx", rows, [["Notes"]]), []
    expected = [chat("When?", "2024-02-01"), chat("How many?", "3"), chat("Lines?", "One\nTwo")]
    assert conversations(path, notify=said.append) == expected
    assert said[0].remedy.names == ["sheet"]
    assert next(read_records(path, ReadOptions()))[0] == "row 4"


@pytest.mark.parametrize("header", [["Question", "Answer"], ["Ask", "Reply"]])
def test_a_cover_sheet_is_passed_over(tmp_path, header):
    path = workbook(tmp_path / "a.xlsx", [["Exported by"], ["The help desk"]], [header, [QUESTION, ANSWER]])
    columns = {"prompt_column": "Ask", "response_column": "Reply"} if "Ask" in header else {}
    assert conversations(path, **columns) == [PAIR]


def test_a_damaged_workbook_is_named(tmp_path):
    path = saved(tmp_path, ".xlsx", [{"question": "Why?", "answer": "So."}])
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match=r"a\.xlsx cannot be"):
        conversations(path)


def test_a_lost_copy_is_made_again_with_the_same_columns(tmp_path):
    corpus = resolved(saved(tmp_path, ".csv", [{"q": "a", "r": "b"}]), tmp_path, prompt_column="q", response_column="r")
    corpus.copy.unlink()
    source = restore(corpus.source, corpus.folder, verify=None)
    assert list(conversations_in(Corpus(source, corpus.folder).pieces())) == [chat("a", "b")]


@pytest.mark.parametrize(("suffix", "blocks"), [(".parquet", 5), (".jsonl", 1)])
def test_a_hub_dataset_is_read_in_place_by_row_group_if_it_is_parquet(hub, tmp_path, suffix, blocks):
    expected = [chat(f"Number {n}?", "Yes.") for n in range(200)]
    content = saved(tmp_path, suffix, [{"messages": messages, "source": "x"} for messages in expected]).read_bytes()
    hub.add("owner/talk", {f"data/{split}-00000-of-00001{suffix}": content for split in ("train", "test")}, "dataset")
    corpus = resolved("owner/talk", tmp_path)
    assert len(corpus.blocks(0)) == blocks
    assert list(conversations_in(corpus.pieces())) == expected


def test_the_description_counts_conversations_and_marks_what_is_trained(tmp_path):
    found = describe(str(saved(tmp_path, ".jsonl", [{"id": "a1", "messages": chat("a", "b")}])), ReadOptions())
    assert found.conversations == 1
    assert found.segments == [
        ("<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n", False),
        ("b<|im_end|>\n", True),
    ]
