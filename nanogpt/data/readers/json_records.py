"""JSON and JSON Lines."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanogpt.data.readers.columns import TEXT_NAMES, TOKEN_NAMES, is_content, plain_name, text_sizes
from nanogpt.data.readers.conversations import PROMPT_NAMES, names_a_pair
from nanogpt.data.readers.messages import has_answer
from nanogpt.data.readers.records import UNNAMED, Located, ReadOptions, Record, read_lines
from nanogpt.errors import UserError
from nanogpt.io.files import read_text
from nanogpt.units import size

MAX_JSON_BYTES = 256 * 10**6  # a .json file is parsed whole; JSON Lines has no such limit

_SPACE = re.compile(r"[\s\ufeff\x1a]*")


def read_json_lines(path: Path, reading: ReadOptions) -> Iterator[Located]:
    lines = ((number, line.rstrip()) for number, line in enumerate(read_lines(path, reading), 1) if line.strip())
    number, first = next(lines, (1, ""))
    if first.strip() == "{" or first.lstrip().startswith("["):  # it is plain JSON after all
        yield from read_json(path, reading)
        return
    for start, line in itertools.chain([(number, first)], lines):
        yield from _values(line, path.name, start)


def read_json(path: Path, reading: ReadOptions) -> Iterator[Located]:
    blocks, total = [], 0
    for block in read_text(path, reading.encoding, reading.notify):
        blocks.append(block)
        if (total := total + len(block.encode())) > MAX_JSON_BYTES:
            raise UserError(f"{path.name} is over {size(MAX_JSON_BYTES)}. Save it as .jsonl, one record a line.")
    values = list(_values("".join(blocks), path.name, 1))
    if len(values) != 1:  # JSON Lines under the wrong name
        return iter(values)
    if reading.may_be_chat and any(map(has_answer, values[0][1].values())):
        return iter(values)  # one conversation, whose messages are not records
    whole = values[0][1]
    records = (reading.rules.reads_whole_records and _pairs_in(whole)) or _records_in(whole, reading.column)
    return ((f"record {number}", _record(record)) for number, record in enumerate(records, 1))


def _values(text: str, name: str, line: int) -> Iterator[Located]:
    """Every JSON value in `text`, which starts at `line`."""
    first_line, start, end = line, 0, 0
    while (following := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"{name}, line {first_line + error.lineno - 1}, column {error.colno}"
            raise UserError(f"{where}: not valid JSON ({error.msg}). Mend or remove that record.") from None
        except ValueError as error:
            raise UserError(f"{name}, line {line}: {error}. Mend or remove that record.") from None
        except RecursionError:
            raise UserError(f"{name}, line {line}: JSON nested too deep. Flatten the records.") from None
        yield f"line {line}", _record(value)


def _record(value: Any) -> Record:
    return value if isinstance(value, dict) else {} if value is None else {UNNAMED: value}


def _object(pairs: list[tuple[str, Any]]) -> Record:
    record: Record = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise ValueError(f"the key {key!r} stands twice in one record")
    return record


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def _pairs_in(whole: Record) -> list[Record]:
    """One question with its answer, or a table by columns. Their lists of choices or of numbers are not records."""
    if names_a_pair(whole) and any(plain_name(key) in PROMPT_NAMES and isinstance(whole[key], str) for key in whole):
        return [whole]
    columns = [
        [*item.values()] if isinstance(item, dict) and "".join(item).isdigit() else item for item in whole.values()
    ]
    is_table = all(isinstance(items, list) and items and len(items) == len(columns[0]) for items in columns)
    has_text = is_table and any(isinstance(items[0], str) for items in columns)
    if has_text and len(columns) > 1 and whole.keys().isdisjoint(TOKEN_NAMES):
        return [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]
    return []


def _records_in(whole: Record, wanted: str | None) -> list[Any]:
    """The records of a file that is one value: a record, a list in a wrapper or not, or a table by columns."""
    names = [plain_name(wanted)] if wanted else [*TEXT_NAMES, *TOKEN_NAMES]
    outer = (wanted or "").partition(".")[0]
    if outer != wanted and outer in whole:
        return [{outer: item} for item in whole[outer]] if isinstance(whole[outer], list) else [whole]
    while len(whole) == 1 and isinstance(inner := next(iter(whole.values())), dict) and not "".join(inner).isdigit():
        whole = inner
    if isinstance(whole.get(UNNAMED), list):
        return list(whole[UNNAMED])
    if any(plain_name(key) in names and is_content(item) for key, item in whole.items()):
        return [whole]
    lists = {key: item for key, item in whole.items() if isinstance(item, list) and item and not is_content(item)}
    lists |= {
        key: [*item.values()] for key, item in whole.items() if isinstance(item, dict) and "".join(item).isdigit()
    }
    if not lists:
        return list(whole.values()) if all(isinstance(item, dict) for item in whole.values()) else [whole]
    sizes = {key: text_sizes([{key: item}]).total() for key, item in whole.items()}
    main = max(lists, key=lambda key: (plain_name(key) in names, sizes[key]))
    columns = {key: items for key, items in lists.items() if len(items) == len(lists[main])}
    is_table = not isinstance(lists[main][0], dict)
    is_all = len(lists) == (len(columns) if is_table else 1)
    if plain_name(main) not in names and not (is_all and 2 * sum(sizes[key] for key in lists) > sum(sizes.values())):
        return [whole]  # the lists are only a part of it
    if is_table:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return lists[main]
