"""CSV and TSV as spreadsheets save them. The header is the first full row, and what is above it is a title."""

import csv
import itertools
import re
import reprlib
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanogpt.data.readers.columns import LOOK_AHEAD, NUMBER, TEXT_NAMES, plain_name
from nanogpt.data.readers.conversations import names_a_pair
from nanogpt.data.readers.records import MAX_RECORD_BYTES, Located, ReadOptions, read_lines, too_long
from nanogpt.errors import Remedy, UserError

_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold, so that a lone column's commas stay in it
_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([^\w"\n])"?[,;\t| ]*\n?', re.IGNORECASE)  # Excel's way to name the delimiter
_SENTENCE = re.compile(r"(?:\S+\s+){2,}\S*[^\W\d]{3}[.!][\"'”’)]?|.{4,}[。！]|(?:\S+\s+){15,}\S*[^?？]", re.DOTALL)

Row = tuple[int, list[str]]  # the line it starts on, and its cells


class HeaderMissing(UserError):
    def __init__(self, where: str, cell: str) -> None:
        super().__init__(
            f"{where}: {reprlib.repr(cell)} looks like data, so the table has no header row. Add a first row that "
            "names the columns, such as `question` and `answer`, or `text`.",
            Remedy("If this is the header, name one of its cells as $text_column or $prompt_column."),
        )


def read_delimited(path: Path, reading: ReadOptions) -> Iterator[Located]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    name, lines = path.name, read_lines(path, reading)
    first = list(itertools.islice(lines, LOOK_AHEAD))
    names = wanted_names(reading)
    if not "".join(first).strip(",;| \t\n"):
        return
    marks = _DELIMITERS
    if declared := _declared_delimiter(first, reading):
        first[0], marks = "\n", declared
        if not "".join(first).strip(marks + " \n"):
            return
    start, mark = _find_header(first, name, names, marks)
    if "".join(first[: start - 1]).strip():
        reading.notify(f"{name}: line {start} is the header, and what is above it was passed over.")
    is_spaced = 0 < first[start - 1].count(mark + " ") == first[start - 1].count(mark)
    dialect: dict[str, Any] = {"delimiter": mark, "skipinitialspace": is_spaced, "strict": True}
    if mark in ("\t", _ONE_COLUMN) and ".tsv" in name.lower() and not _is_quoted(path, reading, start, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
        reading.notify(f"{name} does not quote its fields, so its quotation marks were kept as text.")

    rows = _rows(itertools.chain(first, lines), name, start, **dialect)
    _, header = next(rows, (start, []))
    width, plain = width_of(header), [plain_name(cell) for cell in header]
    if names.isdisjoint(plain) and (numbers := [cell for cell in plain if cell and NUMBER.fullmatch(cell)]):
        raise HeaderMissing(f"{name}, line {start}", numbers[0])
    below = _rows(first, name, start, **dialect | {"strict": False})
    check_header(f"{name}, line {start}", header, [cells for _, cells in below], reading)
    keys = column_names(header)[:width]
    for line, cells in rows:
        if len(cells) < width or width_of(cells) > width:
            raise UserError(
                f"{name}, line {line}: {len(cells)} fields, but the header has {width}. "
                "Put text that holds a delimiter or a line break in double quotes, or remove the line."
            )
        if list(map(plain_name, cells)) != plain:  # joined files repeat the header
            yield f"line {line}", dict(zip(keys, cells, strict=False))


def wanted_names(reading: ReadOptions) -> set[str]:
    return {plain_name(name) for name in (reading.column, *(reading.chat or ())) if name} or set(TEXT_NAMES)


def is_header(cells: list[str], names: set[str]) -> bool:
    return not names.isdisjoint(map(plain_name, cells)) or names_a_pair(cells)


def check_header(where: str, header: list[str], below: list[list[str]], reading: ReadOptions) -> None:
    """Unless a name in it is known, a row is data if it holds a sentence, or a cell like those below it.

    A question alone decides nothing: surveys have them as headers.
    """
    if not reading.may_ask or is_header(header + column_names(header), wanted_names(reading)):
        return
    rows = [row for row in below if [*map(plain_name, row)] != [*map(plain_name, header)]]
    for index, cell in enumerate(map(str.strip, header)):
        column = [row[index].strip() for row in rows if index < len(row)]
        questions = sum(each.endswith(("?", "？")) for each in column)
        is_question = cell.endswith(("?", "？")) and questions >= max(1, len(column) / 2)
        if cell and (is_question or cell in column or _SENTENCE.fullmatch(cell[-300:])):
            raise HeaderMissing(where, cell)


def column_names(header: list[str]) -> list[str]:
    """A name that stands twice gets its column's number."""
    times = Counter(map(plain_name, header))
    return [cell if times[plain_name(cell)] == 1 else f"{cell} ({n})" for n, cell in enumerate(header, 1)]


def _declared_delimiter(lines: list[str], reading: ReadOptions) -> str | None:
    if not (found := _SEP_LINE.fullmatch(lines[0])):
        return None
    header = next(csv.reader(lines[1:2], delimiter=found[1]), [])
    return found[1] if reading.rules.obeys_sep_line or is_header(header, wanted_names(reading)) else None


def _find_header(lines: list[str], name: str, names: set[str], marks: str) -> tuple[int, str]:
    """The header's line, and the delimiter that splits the most rows alike."""
    tables = {mark: rows for mark in marks if (rows := list(_rows(lines, name, delimiter=mark)))}
    tops = [(len(rows[0][1]), rows[0], mark) for mark, rows in tables.items()]
    for length, (line, cells), mark in sorted(tops, key=lambda top: -top[0]):
        if cells[-1].strip() and is_header(cells, names):  # so the text's commas cannot mislead
            return line, mark if length > 1 else _ONE_COLUMN
    found = []
    for mark, rows in tables.items():
        length = max(statistics.multimode(len(cells) for _, cells in rows))
        widths = {line: width_of(cells) for line, cells in rows if len(cells) == length}
        if length > 1 and len(widths) >= len(rows) / 2:
            full = max(statistics.median_low(widths.values()), min(2, max(widths.values())))
            found.append((-len(widths), next(line for line, width in widths.items() if width >= full), mark))
    if found:
        return min(found)[1:]
    for line, (above, row) in enumerate(itertools.pairwise(lines[:6]), 2):  # one column, so a title is a full row too
        if above.startswith(("\n", '""\n', "#", "sep=")) and plain_name(row.strip('"\n')) in names:
            return line, _ONE_COLUMN
    return min(line for _, (line, _), _ in tops), _ONE_COLUMN


def _rows(lines: Iterable[str], name: str, start: int = 1, **dialect: Any) -> Iterator[Row]:
    """The rows that are not blank, from line `start` on."""
    reader, line = csv.reader(itertools.islice(lines, start - 1, None), **dialect), start
    try:
        for cells in reader:
            if width_of(cells):
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{name}, line {line}") from None
        raise UserError(
            f'{name}, line {line}: a quoted field is not closed properly. Inside quotes, write " as "".'
        ) from None


def _is_quoted(path: Path, reading: ReadOptions, start: int, dialect: dict[str, Any]) -> bool:
    """Many programs write TSV with no quoting. Then its quotes do not pair up, or a pair spans whole rows."""

    def lengths(quoting: int) -> Counter[int]:
        lines = read_lines(path, replace(reading, notify=lambda _: None))
        return Counter(len(cells) for _, cells in _rows(lines, path.name, start, quoting=quoting, **dialect))

    unquoted = lengths(csv.QUOTE_NONE)
    try:
        return lengths(csv.QUOTE_MINIMAL).total() == unquoted.total() or len(unquoted) > 1 or 1 in unquoted
    except UserError:
        return False


def width_of(cells: list[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)
