"""A table in, and the same table out with a column of an assistant's replies."""

import itertools
from contextlib import suppress
from pathlib import Path

from nanogpt.data.readers import RECORD_FORMATS, ReadOptions, format_of, read_records
from nanogpt.data.readers.chat_rows import Row
from nanogpt.data.readers.columns import LOOK_AHEAD, ColumnNeeded, plain_name
from nanogpt.data.readers.conversations import find_layout, kind_of
from nanogpt.data.readers.records import TODAYS_RULES, ChatColumns, Layout, Located, Message, Record
from nanogpt.data.resolve import check_files
from nanogpt.data.tables import check_writable, write_table
from nanogpt.errors import Notify, Remedy, UserError
from nanogpt.evaluate.asking import LATEST, Asker
from nanogpt.store.checkpoint import Checkpoint

REPLY = "reply"
MAX_ROWS = 100_000
_STAND_IN = "(reply)"  # the column of an answer for each row, so that it reads as the rows of training do
_NOT_ASKED = ("mark", "chosen", "response", "thought")  # kinds of column that belong to an answer


class Prediction:
    def __init__(self, asker: Asker, source: Path, out: Path, column: str | None, notify: Notify) -> None:
        """`column` holds the questions. By default it is the one that the run was trained on."""
        self.asker, self.source, self.out, self.notify = asker, source, out, notify
        check_writable(out)
        if format_of(source) not in RECORD_FORMATS or not source.is_file():
            raise UserError(f"{source.name} is not a table on this disk. Give one of: {' '.join(RECORD_FORMATS)}.")
        check_files([source])
        s = asker.record.settings
        named = ChatColumns(column or s.prompt_column, s.response_column, s.system_column)
        reading = ReadOptions(encoding=s.encoding, notify=notify, chat=named if any(named) else None, sheet=s.sheet)
        self.rows = list(itertools.islice(read_records(source, reading), MAX_ROWS + 1))
        if not 0 < len(self.rows) <= MAX_ROWS:
            raise UserError(f"{source.name} must have from 1 to {MAX_ROWS:,} rows under its header.")
        if any(plain_name(key) == REPLY for _, record in self.rows for key in record):
            raise UserError(f"{source.name} has a column called {REPLY} already. Rename or remove it.")
        layout = _layout(source.name, self.rows, named, is_asked=column is not None)
        notify(f"{source.name}: the questions are under {layout.prompt!r}.")
        self.questions = [_question(record, layout, f"{source.name}, {place}") for place, record in self.rows]
        if not any(self.questions):
            raise UserError(f"{source.name} has no question under {layout.prompt!r}.", Remedy("Name another $column."))
        self.asked = [asker.like_its_own(LATEST, [asker.prompt(each) if each else [] for each in self.questions])]

    def write(self, current: Checkpoint) -> None:
        [asked] = self.asked
        pairs = zip(self.rows, self.asker.texts(asked, current), strict=True)
        write_table([record | {REPLY: reply} for (_, record), reply in pairs], self.out, like=self.source)
        answered = {index for batch in asked.batches for index in batch}
        faults = {
            "no question, and so no reply": [n for n, question in enumerate(self.questions) if not question],
            "a question too long for the model, and so no reply": [
                n for n, question in enumerate(self.questions) if question and n not in answered
            ],
            f"a reply that was cut at {asked.max_tokens:,} tokens": [
                n for n, reply in enumerate(asked.replies(current)) if len(reply) >= asked.max_tokens
            ],
        }
        for fault, rows in faults.items():
            if rows:
                have = "row has" if len(rows) == 1 else "rows have"
                self.notify(f"{self.source.name}: {len(rows):,} {have} {fault}, first at {self.rows[rows[0]][0]}.")


def _layout(file: str, rows: list[Located], named: ChatColumns, *, is_asked: bool) -> Layout:
    """The run's own column if the table has it, or else one with a usual name, or else the only one."""
    records = [_asking(record, named.prompt, named.response) for _, record in rows[:LOOK_AHEAD]]
    columns = {plain_name(key): key for record in records for key in record if key != _STAND_IN}
    system = named.system if plain_name(named.system or "") in columns else None
    for prompt in (named.prompt,) if is_asked else (named.prompt, None):
        with suppress(ColumnNeeded):
            if layout := find_layout(file, records, ChatColumns(prompt, _STAND_IN, system)):
                return layout
    if not columns:
        raise UserError(f"{file} has answers, but no column of questions.")
    remedy = Remedy("Name the one with the questions as $column, from: $choices.", choices=", ".join(columns.values()))
    problem = f"has no column called {named.prompt!r}" if is_asked else "does not say which column has the questions"
    raise UserError(f"{file} {problem}.", remedy)


def _asking(record: Record, prompt: str | None, response: str | None = None) -> Record:
    """The record without any answer of its own."""

    def is_of_answer(key: str) -> bool:
        is_named = plain_name(key) == plain_name(response or "")
        return plain_name(key) != plain_name(prompt or "") and (is_named or kind_of(key) in _NOT_ASKED)

    return {key: value for key, value in record.items() if not is_of_answer(key)} | {_STAND_IN: "?"}


def _question(record: Record, layout: Layout, where: str) -> list[Message]:
    """Up to the user's last message."""
    messages = Row({layout.prompt: None} | _asking(record, layout.prompt), layout, where).messages(TODAYS_RULES)
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    return messages
