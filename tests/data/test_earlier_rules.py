"""A source that version 0.2 stored gives what it gave then. Each expected value here is that version's output."""

import zipfile

import pytest

from nanogpt.data import resolve
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers.records import ChatColumns, conversations_in
from nanogpt.data.source import Source
from tests.data.test_chat_rows import ASK, PAIR, answer
from tests.data.test_conversations import chat, resolved, saved
from tests.data.test_readers import reading


def stored(path, **options):
    return list(resolve.read_files([path], reading(rules=2, **options)))


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (ASK | {"label": False, "history": [["a", "b"]], "choices": ["c", "d"], "images": ["e.jpg"]}, PAIR),
        (ASK | {"input": "i", "context": "c", "solution": "s"}, chat("Why?\n\ni", "So.")),
        ({"question": "Why?", "answers": [{"text": "So."}, {"text": "So."}]}, chat("Why?", "So.So.")),
        ({"messages": [PAIR[0], answer("So.", weight=0, reasoning_content="Hm.")]}, PAIR),
        ({"messages": chat("Why?", "So.", "And?"), "chosen": "Thus."}, PAIR),
    ],
)
def test_a_file_is_converted_again_as_it_was(tmp_path, suffix, record, expected):
    assert list(conversations_in(stored(saved(tmp_path, suffix, [record]), chat=ChatColumns()))) == [expected]


def test_late_columns_stay_unread(tmp_path):
    path = saved(tmp_path, ".jsonl", [ASK] * 100 + [ASK | {"input": "i", "system": "s"}])
    assert list(conversations_in(stored(path, chat=ChatColumns()))) == [PAIR] * 101


def test_a_dataset_is_read_in_place_as_it_was(hub, tmp_path):
    parts = [{"type": "text", "text": "So.", "value": None}], [{"type": "text", "text": None, "value": "So."}]
    records = [{"messages": chat(parts[0], parts[n == 100]), "label": n > 0} for n in range(101)]
    hub.add("owner/talk", {"train.parquet": saved(tmp_path, ".parquet", records).read_bytes()}, "dataset")
    new = resolved("owner/talk", tmp_path).source
    old = Source(**new.model_dump() | {"rules": 2, "layout": ["messages", None, None, None]})
    blank = [[n for n, piece in enumerate(Corpus(each, tmp_path).pieces()) if not piece.content] for each in (old, new)]
    assert blank == [[100], [0]]


def test_a_zip_keeps_its_split(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("blood test.txt", "Fast first.")
        archive.writestr("prices.txt", "Ten crowns.")
    assert [piece.content for piece in stored(tmp_path / "a.zip")] == ["Ten crowns."]
