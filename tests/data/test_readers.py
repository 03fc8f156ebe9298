import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.data.earlier_rules import stored_reading
from nanogpt.data.readers import ReadOptions, columns, delimited, read, records
from nanogpt.data.resolve import local_files
from nanogpt.data.shards import joined
from nanogpt.data.source import Source
from nanogpt.errors import UserError
from nanogpt.io import unpacking
from tests.runs import parquet

DOCS = ["Café, “one”; two", 'She said "hi"\nand left']
QUOTED = '"Café, “one”; two"', '"She said ""hi""\nand left"'
RECORDS = [{"id": n, "text": text} for n, text in enumerate(DOCS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def reading(rules=None, **options):
    """Of a new run, or of one that was stored under `rules`."""
    return stored_reading(Source(name="", files=(), rules=rules, **options)) if rules else ReadOptions(**options)


def documents(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [piece.content for piece in joined(read(folder / name, reading(**options)))]


FILES = [
    ("a.csv", "id,text\n1,{}\n2,{}\n".format(*QUOTED)),
    ("a.csv", "id;Text \n1;{}\n;\n\n2;{}\n".format(*QUOTED)),
    ("a.csv", "My export\nof today, with text\n\nid,text,\n1,{},\n2,{},".format(*QUOTED)),
    ("a.csv", "sep=;\nid;story\n1;{}\nid;story\n2;{}\n".format(*QUOTED)),
    ("a.csv", "Reviews,\nid,review\n1,{}\n2,{}\n".format(*QUOTED)),
    ("a.csv", "id, text\n1, {}\n2, {}\n".format(*QUOTED)),
    ("a.CSV", f"text\n{DOCS[0]}\n{QUOTED[1]}\n"),
    ("a.tsv", "text\tid\n{}\t1\n{}\t2\n".format(*QUOTED)),
    ("a.jsonl", LINES),
    ("a.jsonl", '\n{"text": null}\nnull\n{"text": " "}\n{"text": NaN}\n' + LINES.replace('"text"', '"Text"', 1) + "\n"),
    ("a.jsonl", json.dumps(RECORDS, indent=2)),
    ("a.json", LINES),
    ("a.json", json.dumps(RECORDS, ensure_ascii=False)),
    ("a.json", json.dumps(DOCS)),
    ("a.json", json.dumps({"version": 1, "about": "this", "data": RECORDS})),
    ("a.json", json.dumps({"id": [1, 2], "text": DOCS})),
    ("a.json", json.dumps({"id": {"0": 1, "1": 2}, "text": dict(enumerate(DOCS))})),
]


@pytest.mark.parametrize(("name", "text"), FILES)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            content = text.replace("\n", newline).encode(encoding)
            assert documents(tmp_path, name, content) == DOCS
            assert documents(tmp_path, name + ".gz", gzip.compress(content)) == DOCS


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "fine\nПривет мир".encode("cp1251"), r"a.txt, line 2"),
        ("a.txt", "今天天气很好，我们去公园。".encode("gbk"), "a.txt, line 1"),
        ("a.txt", "é\n".encode() * 2**20 + "é".encode("cp1252"), "a.txt, line 1048577"),
        ("a.txt", b"plain text for a while\nthen\0", "line 2: this is not UTF-8 text"),
        ("a.txt.gz", gzip.compress(b"text " * 1000)[:-12], "cannot be unpacked"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n", "a.csv, line 3: 3 fields"),
        ("a.csv", "text,id\nbroken\nline,1\n", "a.csv, line 2: 1 fields"),
        ("a.csv", 'id,text\n1,fine\n2,"never closed\n3,x\n', "a.csv, line 3: a quoted field"),
        ("a.csv", "riddle,answer\nwhy,because\n", "answer, riddle"),
        ("a.csv", "text,Text\na,b\n", r"text \(1\), Text \(2\)"),
        ("a.csv", "1,It was a dark night.\n2,It rained.\n", "line 1: .* no header"),
        ("a.jsonl", LINES + '{"text": "cut\n', "a.jsonl, line 3, column"),
        ("a.jsonl", LINES + '{"id": 5}\n', "line 3: this record has no 'text'"),
        ("a.jsonl", LINES + '{"text": {"a": 1}}\n', "line 3: .* is not text"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "stands twice"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .* half of a character"),
        ("a.json", "[" * 100_000, "nested too deep"),
        ("a.json", '{"train": ["a"], "test": ["b"]}', "train, test"),
        ("a.parquet", parquet(DOCS)[:-9], "cannot be read as parquet"),
        ("a.dat", b"\7\4\x14\0\6\0\x08\0\0\0!\0\xdf\xa4", "a.dat, line 1: this is not"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",  # gzip's bytes hold the time of day
)
def test_what_is_broken_or_ambiguous_is_refused_with_its_place(tmp_path, name, content, words):
    with pytest.raises(UserError, match=words):
        documents(tmp_path, name, content)


def test_a_named_encoding_and_column_are_obeyed(tmp_path):
    content = "вопрос;ответ\nпочему;потому\n".encode("cp1251")
    assert documents(tmp_path, "a.csv", content, encoding="cp1251", column="Ответ") == ["потому"]


def test_nothing_is_passed_over_in_silence(tmp_path):
    said = []
    assert documents(tmp_path, "a.parquet", parquet(["one", None, " "]), notify=said.append) == ["one"]
    assert documents(tmp_path, "a.tsv", 'id\ttext\n1\t"Hi," she said\n', notify=said.append) == ['"Hi," she said']
    (tmp_path / "picture.png").touch()
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "readme.md").touch()
    assert [path.name for path in local_files(str(tmp_path), ReadOptions(notify=said.append))] == ["a.parquet", "a.tsv"]
    said = [notice for notice in said if "the text is under" not in notice]
    assert ["2 rows" in said[0], "quotation marks" in said[1], "picture.png" in said[2]] == [True] * 3


def test_limits_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "_RATIO_FREE_BYTES", 2**20)
    with pytest.raises(UserError, match="unpacks to over"):
        documents(tmp_path, "a.txt.gz", gzip.compress(b"a" * 2**26))
    for module in (columns, delimited, records):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 1000)
    for name, content in (("a.jsonl", json.dumps("a" * 2000)), ("a.csv", 'text\n"' + "a\n" * 2000 + '"')):
        with pytest.raises(UserError, match="one record is over"):
            documents(tmp_path, name, content)


text = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\x1f\ufeff"), min_size=1).filter(str.strip)


@given(st.lists(text, min_size=1, max_size=5), st.sampled_from(",;\t|"), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_what_standard_writers_write_is_read_back(tmp_path, texts, delimiter, encoding):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    lines = "\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    assert documents(tmp_path, "a.csv", table.getvalue().encode(encoding)) == texts
    assert documents(tmp_path, "a.jsonl", lines.encode(encoding)) == texts
    assert documents(tmp_path, "a.txt", (texts[0] * 700).encode(encoding)) == [texts[0] * 700]


@given(st.sampled_from(FILES), st.integers(0, 200), st.binary(max_size=4), st.integers(0, 3))
def test_damage_gives_text_or_a_message_and_never_a_crash(tmp_path, file, at, inserted, removed):
    name, content = file[0], file[1].encode()
    try:
        assert all(map(len, documents(tmp_path, name, content[:at] + inserted + content[at + removed :])))
    except UserError as error:
        assert name in str(error)
