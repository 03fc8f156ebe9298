"""A quick look at uploads: a table's first rows, the sheet and columns that are read, and what they give to learn."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from nanogpt.data.readers import RECORD_FORMATS, Piece, ReadOptions, format_of, read_records
from nanogpt.data.readers.columns import LOOK_AHEAD, ColumnNeeded, choose_column, plain_name, text_sizes
from nanogpt.data.readers.conversations import PROMPT_NAMES, RESPONSE_NAMES, show_layout
from nanogpt.data.readers.excel import SheetNeeded, sheet_names
from nanogpt.data.readers.messages import is_messages
from nanogpt.data.readers.pairs import holds_pairs, takes_pairs
from nanogpt.data.readers.records import UNNAMED, Conversation, Message
from nanogpt.data.resolve import read_files, zip_members
from nanogpt.data.selection import for_training, split_by_name
from nanogpt.errors import Notify, UserError

SHEET, TEXT = "sheet", "text_column"
PROMPT, RESPONSE, SYSTEM = CHAT = ("prompt_column", "response_column", "system_column")
COUNTED_DOCUMENTS, COUNTED_LENGTH = 10_000, 5 * 10**6  # counting stops after either
_ROWS, _COLUMNS, _CELL_LENGTH, _MESSAGES, _TEXT_LENGTH = 5, 30, 120, 6, 500  # what is shown

Named = dict[str, str]  # a sheet and columns, by their settings


class Question(NamedTuple):
    paths: Sequence[Path]
    for_assistant: bool
    given: Named  # settings that hold whatever the files are
    picked: Named  # by the user, perhaps in an earlier file; each counts only if it is there
    inherited: Named  # what a parent run read

    def reading(self, named: Named, notify: Notify = lambda _: None) -> ReadOptions:
        reading = ReadOptions.from_settings(self.given | named, notify)
        pairs = self.for_assistant and takes_pairs(self.given | named)
        return replace(reading, for_assistant=self.for_assistant, takes_pairs=pairs)


@dataclass
class FirstRows:
    """It is filled in as far as the files can be read."""

    file: str = ""  # the table that is shown
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    sheets: list[str] = field(default_factory=list)  # to choose from
    columns: list[str] = field(default_factory=list)  # to choose from
    read: Named = field(default_factory=dict)  # in that table
    settings: Named = field(default_factory=dict)  # for the run; what the names decide is left to each file
    count: int = 0  # of conversations or documents
    is_counted: bool = False  # to the end
    messages: list[Message] = field(default_factory=list)  # the first conversation
    text: str = ""  # or else the start of the first document
    notices: list[str] = field(default_factory=list)
    problem: str = ""
    needs: str = ""  # "sheet" or "columns", if choosing that would solve the problem


class _Table:
    """A table's first records, and the columns that the readers take from them."""

    def __init__(self, path: Path, question: Question, named: Named) -> None:
        self.name = path.name
        self.first = list(itertools.islice(read_records(path, question.reading(named)), LOOK_AHEAD))
        self.records = [record for _, record in self.first]
        self.keys = list({key: None for record in self.records for key in record})
        self.holds_messages = any(is_messages(value) for record in self.records[:1] for value in record.values())
        names = self.keys if question.for_assistant else +text_sizes(self.records)
        self.choices = [name for name in names if name.strip() and name != UNNAMED]

    def chosen(self, reading: ReadOptions) -> Named | None:
        """None if the user must choose."""
        try:
            if layout := show_layout(self.name, self.first, reading):
                return {key: name for key, name in zip(CHAT, layout[:3], strict=True) if name}
            return {TEXT: choose_column(self.name, self.records, reading)}
        except UserError as error:
            return None if isinstance(error, ColumnNeeded) else {}

    def shown_as_read(self, question: Question, named: Named) -> Named:
        """As far as they are known, and as the table spells them."""
        found = question.given | named | (self.chosen(question.reading(named)) or {})
        for key, names in ((PROMPT, PROMPT_NAMES), (RESPONSE, RESPONSE_NAMES)):
            usual = [name for name in self.keys if plain_name(name) in names and name not in map(found.get, CHAT)]
            if len(usual) == 1 and not self.holds_messages:
                found.setdefault(key, usual[0])
        spellings = {plain_name(name): name for name in self.choices}
        keys = CHAT if question.for_assistant else (TEXT,)
        return {key: name for key in keys if (name := spellings.get(plain_name(found.get(key, ""))))}


def first_rows(question: Question) -> FirstRows:
    found = FirstRows()
    try:
        with ExitStack() as stack:
            reading, paths = question.reading({}, found.notices.append), []
            splits = split_by_name({path: [path.name] for path in question.paths})
            for path in for_training(splits, reading.notify)[0]:
                paths += stack.enter_context(zip_members(path, reading)) if path.suffix.lower() == ".zip" else [path]
            _choose_sheet(found, question, [path for path in paths if format_of(path) == ".xlsx"])
            tables = [_Table(path, question, found.settings) for path in paths if format_of(path) in RECORD_FORMATS]
            is_plain = bool(tables) and _choose_columns(found, question, tables)
            _count(found, read_files(paths, question.reading(found.settings, reading.notify)))
            found.columns = [] if is_plain else found.columns
    except (SheetNeeded, ColumnNeeded) as error:
        found.problem, found.needs = error.problem.text, "sheet" if isinstance(error, SheetNeeded) else "columns"
    except UserError as error:
        found.problem = error.problem
    return found


def _choose_sheet(found: FirstRows, question: Question, books: Sequence[Path]) -> None:
    sheets = {book: sheet_names(book) for book in books}
    several = [book for book in books if len(sheets[book]) > 1]
    if not several:
        return
    book, found.sheets = several[0], list({name: None for book in several for name in sheets[book]})
    shared = [name for name in found.sheets if all(name in names for names in sheets.values())]
    picked, inherited = question.picked.get(SHEET), question.given.get(SHEET) or question.inherited.get(SHEET)
    if sheet := picked if picked in shared else inherited if inherited in shared else None:
        found.read[SHEET] = found.settings[SHEET] = sheet
        return
    each = ((name, _Table(book, question, {SHEET: name})) for name in sheets[book])
    try:
        default = _Table(book, question, {})
    except SheetNeeded:
        name, table = next(each)
        _show(found, table, f"{book.name}, sheet {name}")
        raise
    found.read[SHEET] = next(name for name, table in each if table.first == default.first)


def _choose_columns(found: FirstRows, question: Question, tables: Sequence[_Table]) -> bool:
    """Shows the first table whose names do not decide, or else the first. True if it has but one thing to learn."""
    table = next((table for table in tables if table.chosen(question.reading({})) is None), tables[0])
    _show(found, table, table.name)
    keys, choices = CHAT if question.for_assistant else (TEXT,), table.choices
    common = set.intersection(*({*map(plain_name, each.choices)} for each in tables))

    kept = {key: question.inherited[key] for key in keys if key in question.inherited}
    if question.given.keys() & {TEXT, *CHAT} or not common.issuperset(map(plain_name, kept.values())):
        kept = {}
    usual, as_text = table.shown_as_read(question, kept), question._replace(for_assistant=False).reading({})
    if (
        RESPONSE in usual
        and len(tables) == 1
        and not holds_pairs(table.records)
        and TEXT in (table.chosen(as_text) or ())
    ):
        kept = usual  # unless they are named, a model with no chat template learns that column of text
    picked = {key: name for key in keys if (name := question.picked.get(key, "")) in choices}
    picked = {key: name for key, name in picked.items() if name != usual.get(key) or plain_name(name) in common}
    taken = {*map(plain_name, picked.values())}
    named = {key: name for key, name in kept.items() if plain_name(name) not in taken} | picked

    if named and SHEET in found.read and len(tables) == 1:  # the same columns may be on another sheet
        found.settings[SHEET] = found.read[SHEET]
    found.settings |= named
    found.read |= table.shown_as_read(question, named)
    found.columns = choices
    if len(taken) < len(picked):
        raise ColumnNeeded("The same column is chosen twice.")
    holds_messages = table.holds_messages and not found.read.keys() & {TEXT, RESPONSE}
    return not picked and (len(table.keys) == len(choices) == 1 or holds_messages)


def _show(found: FirstRows, table: _Table, name: str) -> None:
    def cell(value: Any) -> str:
        is_text = isinstance(value, str | None)
        return _short(value or "" if is_text else json.dumps(value, ensure_ascii=False, default=str), _CELL_LENGTH)

    keys = table.keys[:_COLUMNS]
    found.file, found.header = name, list(map(cell, keys))
    found.rows = [[cell(record.get(key)) for key in keys] for record in table.records[:_ROWS]]


def _count(found: FirstRows, pieces: Iterator[Piece]) -> None:
    length = 0
    for content, ends in pieces:
        if isinstance(content, Conversation) and not length:
            first = content.messages[:_MESSAGES]
            found.messages = [_short(message) for message in first]
        elif not length:
            found.text = _short(content if isinstance(content, str) else " ".join(map(str, content)))
        elif isinstance(content, Conversation) != bool(found.messages):
            raise UserError("These files mix conversations with plain text. Train on one or the other.")
        found.count, length = found.count + ends, length + len(content)
        if found.count >= COUNTED_DOCUMENTS or length >= COUNTED_LENGTH:
            return
    found.is_counted = True


def _short(value: Any, length: int = _TEXT_LENGTH) -> Any:
    if isinstance(value, dict):
        return {key: _short(each) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    return value[:length].encode(errors="replace").decode() + "…" * (len(value) > length)
