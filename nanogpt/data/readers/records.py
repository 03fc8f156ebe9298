"""What all the readers share."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from nanogpt.config.settings import Objective, Overrides
from nanogpt.data.tokenizer import cut
from nanogpt.errors import Notify, Remedy, UserError
from nanogpt.io.files import read_text
from nanogpt.units import size

MAX_RECORD_BYTES = 64 * 10**6
LONG_CONVERSATION = 100_000  # characters; more than a usual context holds
PIECE_LENGTH = 1024  # characters or tokens: the grain at which validation is set aside

Content = str | np.ndarray  # text, or token ids
Record = dict[str, Any]
Located = tuple[str, Record]  # where a record stands in its file, and the record
Message = dict[str, Any]  # role and content; an answer may have `reasoning_content`, or a `weight` of 0: not a target
Rows = list[list[Message]]
UNNAMED = "(value)"  # the column of a JSON record that is a bare string or list


class Conversation(str):
    """Messages as JSON, so that they are stored, held out and ordered as a document is. It is never cut."""

    __slots__ = ()

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        return cls(json.dumps(messages, ensure_ascii=False))

    @property
    def messages(self) -> list[Message]:
        return list(json.loads(self))

    @property
    def objective(self) -> Objective:
        """By the keys of its answer. Inside a text, JSON escapes the quotes."""
        return "dpo" if '"rejected": {' in self else "documents" if '"source": "' in self else "sft"


class ChatColumns(NamedTuple):
    """As the user named them. The others are found by their usual names."""

    prompt: str | None = None
    response: str | None = None
    system: str | None = None


class Layout(NamedTuple):
    """What a file's first records decide. The other columns are found by name in each record."""

    prompt: str  # or all the messages, if there is no response
    response: str | None = None
    system: str | None = None
    context: str | None = None  # `input` or `context`, for `Rules.read_messages`
    first_choice: int | None = None  # if answers are positions among choices: 0 or 1
    has_classes: bool = False  # `label` numbers classes, so its 0 does not mark a bad answer

    def __str__(self) -> str:
        if not self.response:
            parts = ["each list of messages" if self.prompt == UNNAMED else f"the messages under {self.prompt!r}"]
        else:
            parts = [f"the prompt under {self.prompt!r}", f"the response under {self.response!r}"]
        return ", ".join(parts + [f"the system prompt under {self.system!r}"] * bool(self.system))


class Piece(NamedTuple):
    content: Content
    ends: bool  # whether its document ends with it


def cut_up(content: Content, length: int = PIECE_LENGTH, *, ends: bool = True) -> list[Piece]:
    *whole, last = (
        cut(content, length) if isinstance(content, str) else np.split(content, range(length, len(content), length))
    )
    return [*(Piece(part, False) for part in whole), Piece(last, ends)]


def conversations_in(pieces: Iterable[Piece]) -> Iterator[list[Message]]:
    return (piece.content.messages for piece in pieces if isinstance(piece.content, Conversation))


class Rules(NamedTuple):
    """Ways of reading that a stored run may have begun without. Only `earlier_rules` changes them."""

    knows_documents: bool = True  # a PDF, a Word file or a page gives its words, and other formats are refused
    pairs_splits: bool = True  # a file is held out by its name only beside a training file that matches it
    obeys_sep_line: bool = True  # whatever header follows it
    shows_sheets: bool = True  # cells have their formats, hidden ones are left out, and named columns choose a sheet
    reads_whole_records: bool = True  # a conversation may use any column of Parquet, and any list in a JSON object
    read_messages: Callable[[Record, Layout, str], list[Message]] | None = None  # in place of `Row`


TODAYS_RULES = Rules()


@dataclass(frozen=True)
class ReadOptions:
    column: str | None = None
    encoding: str | None = None
    notify: Notify = lambda _: None
    may_ask: bool = True  # False for a stored run, which goes on with the sheet, header and column that it began on
    masked: bool = True  # whether token ids whose attention_mask is 0 are left out
    chosen: list[str] = field(default_factory=list)  # the columns read so far, so that each is shown once
    chat: ChatColumns | None = None  # if set, the records must be conversations
    sheet: str | None = None  # of a workbook
    rules: Rules = TODAYS_RULES
    for_assistant: bool = False  # the model that will learn from it chats, so a table is taken to hold conversations
    takes_pairs: bool = False  # a chosen answer is read with its rejected one, if the file has those
    passages: set[str] | None = None  # those so far, if a document is read as questions about it
    said: set[str] = field(default_factory=set)  # what has been said of conversations, so that it is said once

    @classmethod
    def from_settings(cls, values: Overrides, notify: Notify) -> Self:
        chat = ChatColumns(*(values.get(f"{name}_column") or None for name in ChatColumns._fields))
        if any(chat) and values.get("text_column"):
            raise UserError(
                "Columns are named both for plain text and for conversations.",
                Remedy("Set either $text_column, or $prompt_column, $response_column and $system_column."),
            )
        column, encoding, sheet = (values.get(key) for key in ("text_column", "encoding", "sheet"))
        return cls(column, encoding, notify, chat=chat if any(chat) else None, sheet=sheet)

    def say_once(self, notice: str, topic: str | None = None) -> None:
        if (topic or notice) not in self.said:
            self.said.add(topic or notice)
            self.notify(notice)

    @property
    def may_be_chat(self) -> bool:
        return bool(self.chat) or (self.may_ask and not self.column)


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: one record is over {size(MAX_RECORD_BYTES)}. Split it, or save long text as a .txt file."
    )


def read_lines(path: Path, reading: ReadOptions) -> Iterator[str]:
    """A line past the limit is refused before all of it is read."""
    blocks = read_text(path, reading.encoding, reading.notify, MAX_RECORD_BYTES + 1)
    for number, line in enumerate((line for block in blocks for line in io.BytesIO(block.encode())), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise too_long(f"{path.name}, line {number}")
        if line != b"\x1a":  # DOS's end-of-file mark
            yield line.decode()
