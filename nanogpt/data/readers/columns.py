"""Chooses the column that holds the text, in the same way for every format, and reads it."""

import functools
import itertools
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nanogpt.data.readers.records import (
    MAX_RECORD_BYTES,
    UNNAMED,
    Content,
    Located,
    Piece,
    ReadOptions,
    Record,
    cut_up,
    too_long,
)
from nanogpt.errors import Remedy, UserError

TEXT_NAMES = ("text", "content", "document", "body", "story", "article")
TOKEN_NAMES = ("input_ids", "tokens", "token_ids", "ids")
MASK = "attention_mask"
ENDS = "ends_document"  # the column that marks a document's last piece
ROW_NAMES = ("", "#", "id", "idx", "index", "uuid", "unnamed: 0", "__index_level_0__", ENDS)  # they only number a row
LOOK_AHEAD = 100  # records
NUMBER = re.compile(r"[\d\s.,:/%+-]*")  # or a date, or nothing
_MUCH_MORE = 3  # times as much text


class ColumnNeeded(UserError):
    way_out = "Set $text_column to one of: $choices. For conversations, set $prompt_column and $response_column."

    def __init__(self, problem: str, choices: Sequence[str] = ()) -> None:
        self.choices = list(choices)
        super().__init__(problem, Remedy(self.way_out, choices=", ".join(choices[:20])) if choices else None)


def plain_name(name: str) -> str:
    return name.strip("\ufeff \t\xa0").casefold()


@functools.lru_cache(maxsize=1024)
def usual_name(name: str) -> str:
    """`System prompt` as `system_prompt`."""
    return re.sub(r"[\s-]+", "_", plain_name(name))


def is_blank(value: Any) -> bool:
    if isinstance(value, str | list | dict):
        return not (value.strip() if isinstance(value, str) else value)
    return value is None or value != value  # NaN is how pandas writes a missing value


def listed(columns: Sequence[str]) -> str:
    names = ", ".join(map(repr, columns[:20])) + (f" and {len(columns) - 20:,} more" if len(columns) > 20 else "")
    return f"the column{'s' * (len(columns) > 1)} {names}"


def is_content(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and bool(value) and type(value[0]) is int)


def text_sizes(records: Iterable[Record]) -> Counter[str]:
    """The bytes of text in each field, with a token as four. A nested field is named `outer.inner`."""
    sizes: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    fields = [field for record in records for field in record.items() if field[0] != MASK]
    for name, value in fields:  # which grows as nested values are opened
        if is_content(value):
            size = 4 * len(value) if isinstance(value, list) else len(value.encode(errors="replace"))
            is_number = isinstance(value, str) and NUMBER.fullmatch(value)
            sizes[spellings.setdefault(plain_name(name), name)] += 0 if is_number else size
        elif isinstance(value, list):
            fields += [(name, item) for item in value]
        elif isinstance(value, dict):
            fields += [(f"{name}.{key}", item) for key, item in value.items()]
    return sizes


def choose_column(file: str, records: Sequence[Record], reading: ReadOptions) -> str:
    """The column that was asked for, or has a usual name, or alone holds text. In any doubt, it asks."""
    sizes = text_sizes(records)
    choices = [name for name, size in sizes.most_common() if size]
    keys = {plain_name(key): key for record in records for key in record}
    if (wanted := reading.column) and list(keys) != [UNNAMED]:
        if plain_name(wanted) in {*keys, *map(plain_name, sizes)}:
            return wanted
        if choices:
            raise ColumnNeeded(f"{file} has no column of text called {wanted!r}.", choices)
    flat = {plain_name(key) for record in records for key, value in record.items() if is_content(value)}
    named = [keys[name] for name in (*TEXT_NAMES, *TOKEN_NAMES) if name in flat or name == "text" in keys]
    if named:
        own = sum(size for name, size in sizes.items() if plain_name(name) == plain_name(named[0]))
        if reading.may_ask and choices and sizes[choices[0]] > _MUCH_MORE * own:
            raise ColumnNeeded(f"{file} has much more text under {choices[0]!r} than under {named[0]!r}.", choices)
        return named[0]
    if not reading.may_ask:
        choices = [name for name in choices if plain_name(name) in flat] or choices
    if len(choices) > 1:
        raise ColumnNeeded(f"{file} has several columns that could be the text.", choices)
    if not choices:
        raise UserError(f"{file} has no column of text. Its columns are: {', '.join([*keys.values()][:20]) or 'none'}.")
    return choices[0]


def show_column(file: str, first: Sequence[Located], reading: ReadOptions) -> str:
    """Choose the column from a file's first records, and say which it is."""
    column = choose_column(file, [record for _, record in first], reading)
    if column not in (*reading.chosen, UNNAMED):
        contents = (_content(record, column, f"{file}, {place}", reading.masked) for place, record in first)
        start = next((content for content in contents if content is not None), "")
        preview = start[:80] if isinstance(start, str) else start[:12].tolist()
        keys = {plain_name(key): key for _, record in first for key in record}
        own = (plain_name(column), plain_name(column).partition(".")[0], MASK, *ROW_NAMES)
        others = [key for name, key in keys.items() if name not in own]
        left_out = f" It leaves out {listed(others)}." if others else ""
        reading.notify(f"{file}: the text is under {column!r}, and begins {preview!r}.{left_out}")
        reading.chosen.append(column)
    return column


def pieces_of(records: Iterable[Located], file: str, reading: ReadOptions) -> Iterator[Piece]:
    rows = blanks = 0
    column, remaining = None, iter(records)
    is_late: dict[str, bool] = {}  # for each column, whether it came after the text's was chosen
    while batch := list(itertools.islice(remaining, LOOK_AHEAD if column is None else 1)):
        if column is None and any(record for _, record in batch):
            column = show_column(file, batch, reading)
        late = rows >= LOOK_AHEAD and len(batch) == 1
        for place, record in batch:
            is_late |= dict.fromkeys(record.keys() - is_late.keys(), late)
            content = _content(record, column or "", f"{file}, {place}", reading.masked)
            rows, blanks = rows + 1, blanks + (content is None)
            yield from () if content is None else cut_up(content)
    if added := sorted(key for key in is_late if is_late[key] and plain_name(key) != plain_name(column or "")):
        reading.notify(f"{file}: left out {listed(added)}, which only later rows have.")
    if blanks:
        reading.notify(f"{file}: passed over {blanks:,} {'row' if blanks == 1 else 'rows'} with no text.")
    elif not rows:
        reading.notify(f"{file} has no text in it.")


def _lookup(value: Any, name: str) -> Any:
    """What stands under `name`, which may lead through objects and lists. KeyError if nothing does."""
    if isinstance(value, list):
        return [_lookup(item, name) for item in value]
    if value is None or (isinstance(value, dict) and name in value):
        return value and value[name]
    for key, item in value.items() if isinstance(value, dict) else ():
        if plain_name(key) == plain_name(name):
            return item
        if name.casefold().startswith(f"{key.casefold()}."):
            return _lookup(item, name[len(key) + 1 :])
    raise KeyError(name)


def _content(record: Record, column: str, where: str, masked: bool) -> Content | None:
    try:
        value = _lookup(record or None, column)
    except (KeyError, RecursionError):
        raise UserError(f"{where}: this record has no {column!r}. Add it, or remove the record.") from None
    if isinstance(value, list) and value and all(type(item) is int and 0 <= item < 2**32 for item in value):
        if masked and (mask := record.get(MASK)) is not None:
            if not isinstance(mask, list) or len(mask) != len(value) or any(bit not in (0, 1) for bit in mask):
                raise UserError(f"{where}: {MASK} must hold a 0 or a 1 for each token. Mend or remove it.")
            value = list(itertools.compress(value, mask))
        return np.array(value, np.uint32) if value else None
    while isinstance(value, list) and any(isinstance(item, list) for item in value):
        value = [inner for item in value for inner in (item if isinstance(item, list) else [item])]
    if isinstance(value, list) and all(isinstance(item, str | None) for item in value):
        value = "\n".join(item for item in value if item is not None)
    if value is None or value != value:  # NaN is how pandas writes a missing value
        return None
    if not isinstance(value, str):
        raise UserError(
            f"{where}: {reprlib.repr(value)} is not text.", Remedy("Mend it, or set $text_column to another column.")
        )
    check_text(value, where)
    return value if value.strip() else None


def check_text(value: str, where: str) -> None:
    try:
        if len(value.encode()) > MAX_RECORD_BYTES:
            raise too_long(where)
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: {value[error.start]!a} is half of a character. Mend or remove it.") from None
