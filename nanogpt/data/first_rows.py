"""A quick look at uploads: a table's first rows, the sheet and columns that are read, and what they give to learn."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from nanogpt.data import selection
from nanogpt.data.readers import RECORD_FORMATS, Piece, ReadOptions, contents_of, format_of, read_records
from nanogpt.data.readers.columns import LOOK_AHEAD, ColumnNeeded, plain_name, text_sizes
from nanogpt.data.readers.conversations import PROMPT_NAMES, RESPONSE_NAMES, find_layout
from nanogpt.data.readers.excel import SheetNeeded, sheet_names
from nanogpt.data.readers.messages import is_messages
from nanogpt.data.readers.records import UNNAMED, ChatColumns, Conversation, Located, Message
from nanogpt.data.resolve import read_files
from nanogpt.errors import UserError
from nanogpt.io.text_files import Notify
from nanogpt.io.unpacking import unzipped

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


class _Table(NamedTuple):
    path: Path
    first: list[Located]

    @property
    def keys(self) -> list[str]:
        return list({key: None for _, record in self.first for key in record})

    def choices(self, question: Question) -> list[str]:
        sizes = text_sizes(record for _, record in self.first)
        names = self.keys if question.for_assistant else [name for name, size in sizes.items() if size]
        return [name for name in names if name.strip() and name != UNNAMED]


def first_rows(question: Question) -> FirstRows:
    found = FirstRows()
    try:
        with ExitStack() as stack:
            paths = _training_files(question.paths, found.notices.append, stack)
            tables = [path for path in paths if format_of(path) in RECORD_FORMATS]
            _choose_sheet(found, question, [path for path in tables if format_of(path) == ".xlsx"])
            is_plain = bool(tables) and _choose_columns(
                found, question, [_table(path, question, found.settings) for path in tables]
            )
            _count(found, read_files(paths, _reading(question, found.settings, found.notices.append)))
            if is_plain:
                found.columns = []
    except (SheetNeeded, ColumnNeeded) as error:
        found.problem, found.needs = error.problem.text, "sheet" if isinstance(error, SheetNeeded) else "columns"
    except UserError as error:
        found.problem = error.problem
    return found


def _training_files(paths: Sequence[Path], notify: Notify, stack: ExitStack) -> list[Path]:
    """With each zip file's members in its place."""
    files = []
    for path in selection.for_training(selection.split_by_name({path: [path.name] for path in paths}), notify)[0]:
        members = [path]
        if path.suffix.lower() == ".zip":
            with suppress(UserError):  # reading the zip file itself gives the refusal
                found = selection.find_splits(str(stack.enter_context(unzipped(path))), lambda _: None)
                members = selection.for_training(found, notify, has_validation=True)[0]
        files += members
    return files


def _reading(question: Question, named: Named, notify: Notify = lambda _: None) -> ReadOptions:
    return replace(ReadOptions.from_settings(question.given | named, notify), for_assistant=question.for_assistant)


def _table(path: Path, question: Question, named: Named) -> _Table:
    reading = _reading(question, named)
    if question.for_assistant and not reading.chat:
        reading = replace(reading, chat=ChatColumns())  # so that Parquet gives its numbers too
    return _Table(path, list(itertools.islice(read_records(path, reading), LOOK_AHEAD)))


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
    each = ((name, _table(book, question, {SHEET: name})) for name in sheets[book])
    try:
        default = _table(book, question, {})
    except SheetNeeded:
        name, table = next(each)
        _show(found, table, f"{book.name}, sheet {name}")
        raise
    found.read[SHEET] = next(name for name, table in each if table == default)


def _choose_columns(found: FirstRows, question: Question, tables: Sequence[_Table]) -> bool:
    """Shows the first table whose names do not decide, or else the first. True if it has but one thing to learn."""
    table = next((table for table in tables if _asks(table, question)), tables[0])
    _show(found, table, table.path.name)
    keys, choices = CHAT if question.for_assistant else (TEXT,), table.choices(question)
    common = set.intersection(*({*map(plain_name, each.choices(question))} for each in tables))

    kept = {key: question.inherited[key] for key in keys if key in question.inherited}
    if question.given.keys() & {TEXT, *CHAT} or not common.issuperset(map(plain_name, kept.values())):
        kept = {}
    usual, as_text = _columns_read(table, question, kept), question._replace(for_assistant=False)
    if RESPONSE in usual and len(tables) == 1 and TEXT in _columns_read(table, as_text, {}):
        kept = usual  # unless they are named, a model with no chat template learns that column of text
    picked = {key: name for key in keys if (name := question.picked.get(key, "")) in choices}
    picked = {key: name for key, name in picked.items() if name != usual.get(key) or plain_name(name) in common}
    taken = {*map(plain_name, picked.values())}
    named = {key: name for key, name in kept.items() if plain_name(name) not in taken} | picked

    if named and SHEET in found.read and len(tables) == 1:  # the same columns may be on another sheet
        found.settings[SHEET] = found.read[SHEET]
    found.settings |= named
    found.read |= _columns_read(table, question, named)
    found.columns = choices
    if len(taken) < len(picked):
        raise ColumnNeeded("The same column is chosen twice.")
    holds_messages = any(is_messages(value) for _, record in table.first[:1] for value in record.values())
    return not picked and (
        len(table.keys) == len(choices) == 1 or (holds_messages and not found.read.keys() & {TEXT, RESPONSE})
    )


def _asks(table: _Table, question: Question) -> bool:
    try:
        next(contents_of(table.first, table.path.name, _reading(question, {})), None)
    except UserError as error:
        return isinstance(error, ColumnNeeded)
    return False


def _columns_read(table: _Table, question: Question, named: Named) -> Named:
    """As far as they are known, and as the table spells them."""
    reading, file = _reading(question, named), table.path.name
    found = {key: (question.given | named).get(key) for key in (TEXT, *CHAT)}
    if not question.for_assistant:
        with suppress(UserError):
            next(contents_of(table.first, file, reading), None)
        found[TEXT] = next(iter(reading.chosen), found[TEXT])
    else:
        try:
            if layout := find_layout(file, [record for _, record in table.first], reading.chat or ChatColumns()):
                found |= {PROMPT: layout.prompt, RESPONSE: layout.response, SYSTEM: layout.system}
        except UserError:
            for key, names in ((PROMPT, PROMPT_NAMES), (RESPONSE, RESPONSE_NAMES)):
                usual = [name for name in table.keys if plain_name(name) in names and name not in found.values()]
                found[key] = found[key] or (usual[0] if len(usual) == 1 else None)
    spellings = {plain_name(name): name for name in table.choices(question)}
    return {key: spellings[plain_name(name)] for key, name in found.items() if name and plain_name(name) in spellings}


def _show(found: FirstRows, table: _Table, name: str) -> None:
    def cell(value: Any) -> str:
        is_text = isinstance(value, str | None)
        return _short(value or "" if is_text else json.dumps(value, ensure_ascii=False, default=str), _CELL_LENGTH)

    keys = table.keys[:_COLUMNS]
    found.file, found.header = name, list(map(cell, keys))
    found.rows = [[cell(record.get(key)) for key in keys] for _, record in table.first[:_ROWS]]


def _count(found: FirstRows, pieces: Iterator[Piece]) -> None:
    length = 0
    for content, ends in pieces:
        if isinstance(content, Conversation) and not length:
            found.messages = list(map(_shortened, content.messages[:_MESSAGES]))
        elif not length:
            found.text = _short(content if isinstance(content, str) else " ".join(map(str, content)), _TEXT_LENGTH)
        elif isinstance(content, Conversation) != bool(found.messages):
            raise UserError("These files mix conversations with plain text. Train on one or the other.")
        found.count, length = found.count + ends, length + len(content)
        if found.count >= COUNTED_DOCUMENTS or length >= COUNTED_LENGTH:
            return
    found.is_counted = True


def _shortened(message: Message) -> Message:
    return {key: _short(value, _TEXT_LENGTH) if isinstance(value, str) else value for key, value in message.items()}


def _short(text: str, length: int) -> str:
    return text[:length].encode(errors="replace").decode() + "…" * (len(text) > length)
