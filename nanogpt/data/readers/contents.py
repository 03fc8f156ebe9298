"""Decides whether a file's records are text or conversations, and reads them as that."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from nanogpt.data.readers.chat_rows import conversations_of
from nanogpt.data.readers.columns import LOOK_AHEAD, ROW_NAMES, TOKEN_NAMES, choose_column, pieces_of, plain_name
from nanogpt.data.readers.conversations import ChatColumnsNeeded, Layout, find_layout
from nanogpt.data.readers.records import Located, Piece, ReadOptions, Record
from nanogpt.errors import Problem, Remedy, UserError

_WHOLE_TEXT_NAMES = ("text", "content", "body")  # beside a question, a `story` or an `article` is its passage
_CRAWL_NAMES = (  # what FineWeb, C4 and Wikipedia say of a page
    *("url", "title", "date", "timestamp", "dump", "file_path"),
    *("language", "language_score", "token_count", "score", "int_score"),
)


def contents_of(records: Iterable[Located], file: str, reading: ReadOptions) -> Iterator[Piece]:
    remaining = iter(records)
    first = list(itertools.islice(remaining, LOOK_AHEAD))
    layout, records = show_layout(file, first, reading), itertools.chain(first, remaining)
    yield from conversations_of(records, layout, file, reading) if layout else pieces_of(records, file, reading)


def show_layout(file: str, first: Sequence[Located], reading: ReadOptions) -> Layout | None:
    """Records are conversations if the user says so, or if they look like chat and no other column is the text."""
    records = [record for _, record in first]
    if not reading.may_be_chat or not any(records):
        return None
    column = None if reading.chat else _text_column(file, records, reading)
    if column in (*_WHOLE_TEXT_NAMES, *TOKEN_NAMES) and not reading.for_assistant:
        with suppress(UserError):
            if layout := find_layout(file, records, None):
                way = "To train on it so, set $prompt_column to $asks" + " and $response_column to $answers" * bool(
                    layout.response
                )
                remedy = Remedy(f"{way}.", asks=repr(layout.prompt), answers=repr(layout.response))
                reading.say_once(Problem(f"{file} is read as plain text, but could be chat.", remedy), f"{layout[:2]}")
        return None
    if layout := find_layout(file, records, reading.chat):
        reading.say_once(f"{file} holds conversations: {layout}.", str(layout))
    elif reading.for_assistant and column not in TOKEN_NAMES:
        _require_documents(file, records)
    return layout


def _text_column(file: str, records: Sequence[Record], reading: ReadOptions) -> str | None:
    try:
        return plain_name(choose_column(file, records, reading))
    except UserError:
        return None


def _require_documents(file: str, records: Sequence[Record]) -> None:
    """An assistant learns a table as plain text only if no second column could be the answer."""
    keys = {plain_name(key): key for record in records for key in record}
    facts = (*ROW_NAMES, *(_CRAWL_NAMES if {"url", "text"} <= keys.keys() else ()))
    if len(keys.keys() - facts) > 1:
        raise ChatColumnsNeeded(f"{file} does not say which column is the answer.", list(keys.values()))
