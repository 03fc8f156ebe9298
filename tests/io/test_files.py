import zipfile

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.data.description import describe
from nanogpt.data.readers import ReadOptions, json_records, records
from nanogpt.errors import UserError
from nanogpt.io import files, unpacking
from tests.data.test_readers import DOCS, LINES, documents

RUSSIAN = "Утром шёл дождь, а вечером выпал снег.\n"
GERMAN = "Sie rief: „Viel Spaß“, und schloss die Tür.\n"


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return str(path)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff"), min_size=1).filter(str.strip))
def test_valid_utf8_is_always_read_as_utf8(tmp_path, text):
    assert documents(tmp_path, "a.py", text) == [text]


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16", "cp1251"])
def test_a_named_encoding_leaves_unicode_files_alone(tmp_path, saved_as):
    assert documents(tmp_path, "a.txt", RUSSIAN.encode(saved_as), encoding="cp1251") == [RUSSIAN]


@pytest.mark.parametrize(
    ("last", "saved_as", "named"),
    [(GERMAN, "utf-8", None), (GERMAN, "cp1252", None), (RUSSIAN, "utf-8", "cp1251"), (RUSSIAN, "cp1251", "cp1251")],
)
def test_a_late_first_accent_is_read_rightly(tmp_path, last, saved_as, named):
    text = "Plain words.\n" * 200_000 + last
    assert documents(tmp_path, "a.txt", text.encode(saved_as), encoding=named)[0][-99:] == text[-99:]


def test_a_late_line_in_an_unknown_code_page_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 200001"):
        documents(tmp_path, "a.txt", ("Plain words.\n" * 200_000 + RUSSIAN).encode("cp1251"))


def test_windows_1252_is_never_assumed_in_silence(tmp_path):
    said = []
    assert documents(tmp_path, "a.txt", GERMAN.encode("cp1252"), notify=said.append) == [GERMAN]
    assert "1252" in said[0] and said[0].remedy.names == ["encoding"]


def test_a_stored_run_goes_on_in_windows_1252_however_odd_its_text_looks(tmp_path):
    text = "\x01\x02\x03\n" * 40 + GERMAN
    assert documents(tmp_path, "a.txt", text.encode("cp1252"), rules=2) == [text]


def test_zstandard_is_unpacked_and_refused_if_cut_short(tmp_path):
    packed = pa.compress(LINES.encode(), "zstd", asbytes=True)
    assert documents(tmp_path, "a.jsonl.zst", packed + packed) == DOCS * 2
    with pytest.raises(UserError, match="cannot be unpacked"):
        documents(tmp_path, "a.jsonl.zst", packed[:-5])


def test_a_zip_reads_as_a_folder_of_its_members(tmp_path):
    members = {"d/train.jsonl": LINES, "d/b.txt": "B", "d/test.txt": "T", "d/c.png": "\0", "__MACOSX/d/._b.txt": "M"}
    said = []
    assert describe(zipped(tmp_path / "a.zip", members), ReadOptions(notify=said.append)).documents == 3
    assert said[0].startswith("a.zip") and "c.png" in said[0]


def test_what_unpacks_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "_RATIO_FREE_BYTES", 2**20)
    with pytest.raises(UserError, match="unpacks to over"):
        describe(zipped(tmp_path / "a.zip", {"a.txt": "a" * 2**23}), ReadOptions())
    with pytest.raises(UserError, match="unpacks to over"):
        documents(tmp_path, "a.txt.zst", pa.compress(b"a" * 2**23, "zstd", asbytes=True))


def test_limits_count_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr(json_records, "MAX_JSON_BYTES", 1000)
    for name in ("a.json", "a.jsonl"):
        with pytest.raises(UserError, match="is over"):
            documents(tmp_path, name, '"' + "я" * 600 + '"')


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_across_the_end_of_a_block_does_not_mislead(tmp_path, monkeypatch, saved_as, shift):
    text = "x" * shift + "Le thé 🍵, le café. " * 9
    for size in range(40, 80, 4):
        monkeypatch.setattr(files, "_BLOCK", size)
        assert documents(tmp_path, "a.txt", text.encode(saved_as), encoding="cp1251") == [text]


@pytest.mark.parametrize("name", ["base64", "no-such"])
def test_an_unknown_encoding_is_refused(tmp_path, name):
    with pytest.raises(UserError, match=name):
        documents(tmp_path, "a.txt", GERMAN, encoding=name)
