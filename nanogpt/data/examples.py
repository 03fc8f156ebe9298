"""Reads an assistant's conversations into memory: its own, and those of further files."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanogpt.config.settings import Settings
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers import ReadOptions
from nanogpt.data.readers.columns import ColumnNeeded
from nanogpt.data.readers.excel import SheetNeeded
from nanogpt.data.readers.records import Conversation, Rows, conversations_in
from nanogpt.data.resolve import local_files, read_files
from nanogpt.data.shards import size_of
from nanogpt.data.split import DatasetStats, up_to
from nanogpt.data.stream import Span
from nanogpt.errors import Notify, Remedy, UserError
from nanogpt.units import size

MAX_BYTES = 50 * 10**6  # of examples that are held in memory


def trained_on(corpus: Corpus, held_out: Sequence[Span], seed: int, max_bytes: int = MAX_BYTES) -> Rows:
    """All of a run's conversations, or else a seeded sample of about `max_bytes`."""
    blocks = DatasetStats(corpus, seed).training_blocks(held_out, max_bytes)
    return list(conversations_in(itertools.chain.from_iterable(blocks)))


def read_examples(names: Iterable[str | Path], settings: Settings, notify: Notify, **kinds: Any) -> Rows:
    """The conversations in further files for a run: under the columns that it was told to read, or the usual ones."""
    own = replace(ReadOptions.from_settings(settings.model_dump(), notify), for_assistant=True, **kinds)
    found = []
    for path in (path for name in names for path in local_files(str(name), own)):
        try:
            found += _read(path, own)
        except (ColumnNeeded, SheetNeeded):
            try:
                found += _read(path, replace(own, chat=None, sheet=None))
            except (ColumnNeeded, SheetNeeded) as error:
                remedy = Remedy("Give one sheet, whose columns are named as in the first file, or question and answer.")
                raise UserError(error.problem.text, remedy) from None
    return found


def _read(path: Path, reading: ReadOptions) -> Rows:
    pieces = list(up_to(MAX_BYTES, read_files([path], reading), lambda piece: size_of(piece.content)))
    if sum(size_of(piece.content) for piece in pieces) >= MAX_BYTES:
        raise UserError(f"{path.name} has over {size(MAX_BYTES)} of text. Give a part of it.")
    if not (isinstance(pieces[0].content, Conversation) if pieces else reading.passages):
        raise UserError(f"{path.name} holds no examples. Give a table of questions and their answers.")
    return list(conversations_in(pieces))
