"""Excel workbooks. One sheet is read, and its header is its first full row."""

import datetime
import itertools
import re
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from nanogpt.data.readers.columns import LOOK_AHEAD, plain_name
from nanogpt.data.readers.delimited import check_header, column_names, is_header, wanted_names
from nanogpt.data.readers.records import Located, ReadOptions
from nanogpt.errors import Notify, Problem, Remedy, UserError
from nanogpt.io.unpacking import check_repeats, check_zip

Row = tuple[int, dict[int, str]]  # its number, and its cells that have a value, by their column's number
Cell = dict[str, Any]  # as openpyxl's parser gives it

_MAX_COLUMNS = 16_384
_TRUE = ("1", "true")

_MAX_FORMAT = 255  # characters, as in Excel
_LOCAL_DATES = (14, 22)  # the built-in formats that each computer shows in its own order of day and month
_NAMES_NOT_IN_ENGLISH = re.compile(r"\[\$-(?!\w*09\]|F800|en-|x-sys).*(mmm|ddd|g)", re.IGNORECASE)
_DATE_DOT = re.compile(r'("[^"]*"|\\.)|\.(?!0)')  # or what is quoted, and stays as it is
_SECONDS = re.compile(r":s|ss", re.IGNORECASE)


class SheetNeeded(UserError):
    def __init__(self, problem: str, choices: Sequence[str] = ()) -> None:
        self.choices = list(choices)
        remedy = Remedy("Set $sheet to one of: $choices.", choices=", ".join(choices[:20]))
        super().__init__(problem, remedy if choices else None)


def sheet_names(path: Path) -> list[str]:
    """The visible sheets that hold data."""
    with _sheets(path, ReadOptions()) as sheets:
        return [sheet.title for sheet in sheets]


def read_excel(path: Path, reading: ReadOptions) -> Iterator[Located]:
    rows = _sheet_rows(path, reading)
    first = list(itertools.islice(rows, LOOK_AHEAD))
    if not first:
        return
    start = _header_index(first)
    number, header = first[start]
    if start:
        reading.notify(f"{path.name}: row {number} is the header, and what is above it was passed over.")
    below = [[cells.get(column, "") for column in header] for _, cells in first[start + 1 :]]
    check_header(f"{path.name}, row {number}", [*header.values()], below, reading)
    used = {column for _, cells in first for column in cells}
    titles = column_names([header.get(column, "") for column in range(1, max(header) + 1)])
    names = {column: name for column, name in enumerate(titles, 1) if column in used}
    names_size = len(repr(names))  # each record repeats them
    for count, (number, cells) in enumerate(itertools.chain(first[start + 1 :], rows), 1):
        check_repeats(path, count * names_size)
        if cells != header:
            yield f"row {number}", {name: cells.get(column, "") for column, name in names.items()}


def _header_index(first: list[Row]) -> int:
    filled = [sum(bool(cell.strip()) for cell in cells.values()) for _, cells in first]
    full = min(2, statistics.median_high(filled))  # a title is one cell
    return next(index for index, count in enumerate(filled) if count >= full)


@contextmanager
def _sheets(path: Path, reading: ReadOptions) -> Iterator[list[Any]]:
    """Those that are visible and hold something."""
    import openpyxl

    check_zip(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not read
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            yield [sheet for sheet in visible if any(_rows(path, sheet, reading))]
    except UserError:
        raise
    except Exception as error:  # it has no class of its own for a damaged file
        raise UserError(f"{path.name} cannot be read as a workbook ({error}). Save it again, or as CSV.") from None


def _sheet_rows(path: Path, reading: ReadOptions) -> Iterator[Row]:
    with _sheets(path, reading) as sheets:
        yield from _rows(path, _choose(path, sheets, reading), reading, reading.notify) if sheets else ()


def _choose(path: Path, sheets: list[Any], reading: ReadOptions) -> Any:
    """The sheet that was asked for, or the only one, or the only one whose header names the columns."""
    titles = [sheet.title for sheet in sheets]
    if reading.sheet:
        if found := [sheet for sheet in sheets if plain_name(sheet.title) == plain_name(reading.sheet)]:
            return found[0]
        problem = f"{path.name} has no visible sheet with data called {reading.sheet!r}."
        if len(sheets) > 1 or plain_name(reading.sheet) in map(plain_name, sheets[0].parent.sheetnames):
            raise SheetNeeded(problem, titles)
        reading.notify(f"{problem} Its only one, {titles[0]!r}, was read.")  # the name may be for another workbook
    if len(sheets) == 1:
        return sheets[0]
    fitting = [sheet for sheet in sheets if _names_columns(_rows(path, sheet, reading), reading)]
    if len(fitting) != 1 and reading.may_ask:
        raise SheetNeeded(f"{path.name} has several sheets that could be meant.", titles)
    sheet = (fitting or sheets)[0]
    notice = f"{path.name} has {len(sheets)} sheets. Only {sheet.title!r} was read."
    reading.notify(Problem(notice, Remedy("For another, set $sheet.")))
    return sheet


def _names_columns(rows: Iterator[Row], reading: ReadOptions) -> bool:
    first = list(itertools.islice(rows, LOOK_AHEAD))
    header, wanted = [*first[_header_index(first)][1].values()], wanted_names(reading)
    if reading.rules.shows_sheets and (reading.column or any(reading.chat or ())):
        return wanted <= set(map(plain_name, header))
    return is_header(header, wanted)


def _rows(path: Path, sheet: Any, reading: ReadOptions, tell: Notify = lambda _: None) -> Iterator[Row]:
    """Those that show something, up to their last text.

    `iter_rows` trusts the size that a sheet states, and makes up every row and cell that the file leaves out: 16,384
    for a row with a style in its last column. Its parser gives only those that are there.
    """
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    book, size, as_shown, hidden = sheet.parent, 0, reading.rules.shows_sheets, _Hidden()
    dates = {"epoch": book.epoch, "date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
    with sheet._get_source() as source:
        parser = WorkSheetParser(source, sheet._shared_strings, data_only=True, **dates)
        for number, row in parser.parse():
            values = [cell for cell in row if cell["value"] is not None]
            if values := hidden.visible(values, number, parser) if as_shown else values:
                check_repeats(path, size := size + sum(len(str(cell["value"])) for cell in values))
                texts = ((cell["column"], cell_text(ReadOnlyCell(sheet, **cell), as_shown)) for cell in values)
                cells = {column: text for column, text in texts if text}
                if width := max((column for column, text in cells.items() if text.strip()), default=0):
                    yield number, {column: text for column, text in cells.items() if column <= width}
    if hidden.rows or hidden.columns:
        tell(f"{path.name}: passed over {hidden} that the sheet hides. To read all, unhide and clear any filter.")


class _Hidden:
    """The rows and columns of a sheet that hold something and are hidden, by hand or by a filter."""

    def __init__(self) -> None:
        self.rows = 0
        self.columns: set[int] = set()
        self._is_hidden = bytearray(_MAX_COLUMNS + 1)

    def visible(self, cells: list[Cell], number: int, parser: Any) -> list[Cell]:
        while parser.column_dimensions:  # which all come before the first row
            _, span = parser.column_dimensions.popitem()
            if span.get("hidden") in _TRUE:
                first, last = (min(int(span[end]), _MAX_COLUMNS) for end in ("min", "max"))
                self._is_hidden[first : last + 1] = b"\1" * (last + 1 - first)
        if parser.row_dimensions.pop(str(number), {}).get("hidden") in _TRUE:
            self.rows += bool(cells)
            return []
        self.columns.update(cell["column"] for cell in cells if self._is_hidden[cell["column"]])
        return [cell for cell in cells if cell["column"] not in self.columns]

    def __str__(self) -> str:
        counts = {"row": self.rows, "column": len(self.columns)}
        return " and ".join(f"{count:,} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)


def cell_text(cell: Any, as_shown: bool) -> str:
    """Without `as_shown`, of all number formats only per cent counts."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":  # such as #N/A
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if as_shown and not isinstance(value, str) and _has_own_format(cell):
        with suppress(ArithmeticError, ValueError):  # too large for its format
            return _formatted(cell)
    if isinstance(value, int | float):
        return f"{100 * value:.15g}%" if "%" in cell.number_format else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(unescape(str(value))).replace("\r\n", "\n")


def _has_own_format(cell: Any) -> bool:
    code = cell.number_format
    if code.lower() in ("general", "@"):
        return abs(cell.value) < 1e10 if isinstance(cell.value, float) else False  # a bar code keeps all its digits
    if cell.is_date and (cell.style_array.numFmtId in _LOCAL_DATES or _NAMES_NOT_IN_ENGLISH.search(code[:_MAX_FORMAT])):
        return False
    return len(code) <= _MAX_FORMAT


def _formatted(cell: Any) -> str:
    from xlfmt import format_value

    value, code = cell.value, cell.number_format
    if cell.is_date:  # xlfmt drops the dots of dd.mm.yyyy
        code = _DATE_DOT.sub(lambda found: found[1] or r"\.", code)
    if isinstance(value, datetime.datetime | datetime.time) and not _SECONDS.search(code):
        value = value.replace(second=0, microsecond=0)  # xlfmt rounds them, and a sheet does not
    number = value / datetime.timedelta(days=1) if isinstance(value, datetime.timedelta) else value
    return " ".join(filter(None, format_value(number, code).split(" ")))  # less the spaces that align a column
