"""Reads an assistant's conversations into memory: its own, and those of further files."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from nanogpt.config.settings import Overrides, Settings
from nanogpt.data.corpus import Corpus
from nanogpt.data.passages import Passage
from nanogpt.data.questions import Rows, read_passages
from nanogpt.data.readers import RECORD_FORMATS, ReadOptions, format_of
from nanogpt.data.readers.columns import ColumnNeeded, usual_name
from nanogpt.data.readers.conversations import CHOSEN_NAMES
from nanogpt.data.readers.excel import SheetNeeded
from nanogpt.data.readers.records import Conversation, Message, conversations_in
from nanogpt.data.resolve import local_files, read_files, zip_members
from nanogpt.data.shards import size_of
from nanogpt.data.split import DatasetStats, up_to
from nanogpt.data.stream import Span
from nanogpt.errors import Notify, Remedy, UserError
from nanogpt.units import size

MAX_BYTES = 50 * 10**6  # of examples that are held in memory


def trained_on(corpus: Corpus, held_out: Sequence[Span], seed: int, max_bytes: int = MAX_BYTES) -> list[list[Message]]:
    """All of a run's conversations, or else a seeded sample of about `max_bytes`."""
    blocks = DatasetStats(corpus, seed).training_blocks(held_out, max_bytes)
    return list(conversations_in(itertools.chain.from_iterable(blocks)))


def read_examples(names: Iterable[str | Path], settings: Settings, notify: Notify, *, pairs: bool = False) -> Rows:
    """The conversations in further files for a run: under the columns that it was told to read, or the usual ones."""
    own = replace(ReadOptions.from_settings(settings.model_dump(), notify), for_assistant=True, takes_pairs=pairs)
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


def read_additions(
    names: Iterable[Path], settings: Settings, asked: Overrides, notify: Notify
) -> tuple[Rows, list[tuple[str, Passage]]]:
    """The examples in tables, and the passages of any other files. Only a pretrained model can write questions."""
    reading = ReadOptions(encoding=settings.encoding, notify=notify)
    paths = [path for name in names for path in local_files(str(name), reading)]
    documents = [path for path in paths if settings.init_from and not _holds_tables(path, reading)]
    tables = [path for path in paths if path not in documents]
    return read_examples(tables, settings, notify, pairs=takes_pairs(asked)), list(read_passages(documents, reading))


def takes_pairs(asked: Overrides) -> bool:
    """Unless the user has said that the chosen answers alone are to be learnt."""
    is_sft = asked.get("objective") == "sft" or usual_name(asked.get("response_column") or "") in CHOSEN_NAMES
    return asked.get("objective") == "dpo" or not is_sft


def _holds_tables(path: Path, reading: ReadOptions) -> bool:
    with zip_members(path, reading) if path.suffix.lower() == ".zip" else nullcontext([path]) as members:
        return any(format_of(member) in RECORD_FORMATS for member in members)


def _read(path: Path, reading: ReadOptions) -> list[list[Message]]:
    pieces = list(up_to(MAX_BYTES, read_files([path], reading), lambda piece: size_of(piece.content)))
    if sum(size_of(piece.content) for piece in pieces) >= MAX_BYTES:
        raise UserError(f"{path.name} has over {size(MAX_BYTES)} of text. Give a part of it.")
    if not pieces or not isinstance(pieces[0].content, Conversation):
        raise UserError(f"{path.name} holds no examples. Give a table of questions and their answers.")
    return list(conversations_in(pieces))
