"""Inputs that are far larger, or far more work, than they look. The tests count work, and time nothing."""

import json
import re
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nanogpt.data.chat.packing import Fitter
from nanogpt.data.chat.prompts import with_plain_template
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.description import chat_preview
from nanogpt.data.readers import ReadOptions, excel, read_records
from nanogpt.data.readers.records import conversations_in
from nanogpt.data.replay import Replay
from nanogpt.data.split import ChatStats, DatasetStats, validation_rows, validation_text
from nanogpt.data.tokenizer import Tokenizer, byte_tokenizer
from nanogpt.errors import UserError
from nanogpt.evaluate.inference import newest_turns
from nanogpt.io import unpacking
from tests.data.test_chat_template import trl_template
from tests.data.test_conversations import chat, resolved, saved, workbook

HUGE = "word " * 200_000
GOOD = [chat(f"Question {n}?", f"Answer {n}.") for n in range(60)]


class CountingTemplate(ChatTemplate):
    characters = 0  # that it has rendered

    def __init__(self, name=None):
        tokenizer = with_plain_template(byte_tokenizer())
        config = json.loads(tokenizer.files["tokenizer_config.json"])
        config |= {"chat_template": trl_template(name)} if name else {}
        super().__init__(Tokenizer(tokenizer.files | {"tokenizer_config.json": json.dumps(config).encode()}))

    def _text(self, messages, **options):
        self.characters += len(text := super()._text(messages, **options))
        return text


@pytest.mark.parametrize("place", [0, 30, 60])
@pytest.mark.parametrize(
    ("huge", "left_out"), [(chat("Why?", HUGE), 1), (chat(*"ab" * 20_000), 0)], ids=["text", "turns"]
)
def test_a_huge_conversation_is_named_and_counted_and_the_others_train(tmp_path, place, huge, left_out):
    said, template = [], CountingTemplate()
    path = saved(tmp_path, ".jsonl", [{"messages": each} for each in (*GOOD[:place], huge, *GOOD[place:])])
    stats = DatasetStats(resolved(path, tmp_path, said.append), 0)
    held_out = validation_rows(stats, 0.05, 0, is_asked=True).rows
    training, fitter = ChatStats(stats, held_out, template, Fitter), Fitter(template, 257)
    validation = list(conversations_in(validation_text(stats.corpus, None, held_out)))
    assert any(f"line {place + 1}" in notice for notice in said)
    assert training.total >= 55
    assert training.fit(256, Replay(training.template, 0, 257))[0] > 0
    assert any(each in GOOD for each in validation)
    list(fitter.fit(training.conversations + validation))
    assert (fitter.seen, len(fitter.left_out), fitter.cut) == (61, left_out, 1 - left_out)
    assert any(segment.is_trained for segment in chat_preview(stats.pieces, template))
    assert template.characters < len(HUGE) / 4


def test_finding_the_cut_takes_a_few_renderings_however_many_turns_fit():
    template, messages = CountingTemplate(), chat(*"ab" * 2000)
    rendered, _ = template.render_within(messages, 4000)
    assert template.characters < 30 * len(rendered.ids)


@pytest.mark.parametrize("thoughts", [{}, {0: 900}, {3: 300, 39: 300}, dict.fromkeys(range(40), 20)])
def test_a_cut_is_before_a_turn_that_does_not_fit_even_if_thoughts_are_dropped(thoughts):
    template = CountingTemplate("qwen3")
    answers = [f"<think>\n{'h' * thoughts[n]}\n</think>\n\nSo." if n in thoughts else "So." for n in range(40)]
    messages = chat(*(text for answer in answers for text in ("Why?", answer)))
    lengths = [len(template.render(messages[:end]).ids) for end in range(2, 81, 2)]
    for limit in (lengths[5], lengths[5] - 1, lengths[31], lengths[35] + 1, lengths[-1]):
        rendered, is_cut = template.render_within(messages, limit)
        count = lengths.index(len(rendered.ids)) + 1 if rendered else 0
        assert is_cut == (count < 40) == (lengths[-1] > limit)
        assert (not rendered or len(rendered.ids) <= limit) and (not is_cut or lengths[count] > limit)


def test_a_huge_thought_is_left_out_without_rendering_it():
    template, (question, answer) = CountingTemplate(), chat("Why?", "So.")
    assert template.render_within([question, answer | {"reasoning_content": HUGE}], 256) == (None, True)
    assert template.characters == 0


def test_a_chat_forgets_or_refuses_a_huge_message_without_rendering_it():
    template = CountingTemplate()
    assert newest_turns(template, chat(HUGE, "Yes.", "Why?"), 256, 10) == chat("Why?")
    for messages in (chat(HUGE), chat("Why?", system=HUGE)):
        with pytest.raises(UserError):
            newest_turns(template, messages, 256, 10)
    assert template.characters < 1000


def test_a_sheet_costs_only_the_cells_that_hold_something(tmp_path, monkeypatch):
    book = openpyxl.load_workbook(workbook(tmp_path / "plain.xlsx", [["question", "answer"], ["Why?", "So."]]))
    for row in range(1, 50):
        book.worksheets[1].cell(row, 16_384).number_format = "0%"
    book.save(tmp_path / "styled.xlsx")
    with zipfile.ZipFile(tmp_path / "styled.xlsx") as old, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as new:
        for name in old.namelist():
            false_size = re.sub(b'dimension ref="[^"]*"', b'dimension ref="A1:A1"', old.read(name))
            new.writestr(name, false_size.replace(b'<row r="49"', b'<row r="9999999"'))
    cells, text = [], excel.cell_text
    monkeypatch.setattr(excel, "cell_text", lambda cell, as_shown: cells.append(cell) or text(cell, as_shown))
    assert list(read_records(tmp_path / "a.xlsx", ReadOptions())) == [("row 2", {"question": "Why?", "answer": "So."})]
    assert len(cells) < 20


@pytest.mark.parametrize("kind", ["cells", "header", "column", "nested"])
def test_a_small_file_that_repeats_a_long_text_is_refused(tmp_path, monkeypatch, kind):
    long, path = "word " * 6000, tmp_path / "a.parquet"
    if kind in ("cells", "header"):
        rows = [["text"], *[[long]] * 200] if kind == "cells" else [["text", long], *[["Hello", "you"]] * 200]
        path = workbook(tmp_path / "a.xlsx", rows)
        monkeypatch.setattr(excel, "check_zip", lambda path: None)  # openpyxl writes each repeat in full
    else:
        pq.write_table(pa.table({"post": [long if kind == "column" else [{"part": long}]] * 200}), path)
    assert next(resolved(path, tmp_path).pieces()).content.startswith(("word", "Hello"))
    monkeypatch.setattr(unpacking, "_RATIO_FREE_BYTES", 10**6)
    monkeypatch.setattr(unpacking, "MAX_PACKING_RATIO", 10)
    with pytest.raises(UserError, match=path.name):
        resolved(path, tmp_path)


def test_parquet_that_has_no_dictionary_is_still_read(tmp_path):
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    pq.write_table(pa.table({"text": ["Hello"]}), tmp_path / "a.parquet", **options)
    assert [piece.content for piece in resolved(tmp_path / "a.parquet", tmp_path).pieces()] == ["Hello"]
