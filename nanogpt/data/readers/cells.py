"""A workbook's cell as the text that the sheet shows."""

import datetime
import re
from contextlib import suppress
from typing import Any

_MAX_FORMAT = 255  # characters, as in Excel
_LOCAL_DATES = (14, 22)  # the built-in formats that each computer shows in its own order of day and month
_NAMES_NOT_IN_ENGLISH = re.compile(r"\[\$-(?!\w*09\]|F800|en-|x-sys).*(mmm|ddd|g)", re.IGNORECASE)
_DATE_DOT = re.compile(r'("[^"]*"|\\.)|\.(?!0)')  # or what is quoted, and stays as it is
_SECONDS = re.compile(r":s|ss", re.IGNORECASE)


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
