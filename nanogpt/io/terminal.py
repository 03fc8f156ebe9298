"""Printing. Results go to standard output and all else to standard error. Text is never read as markup."""

import io
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)


def escape_controls(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str) -> None:
    messages.print(escape_controls(text))


def stream(text: str) -> None:
    print(escape_controls(text) if sys.stdout.isatty() else text, end="", flush=True)


def table(rows: Iterable[Sequence[str]]) -> str:
    """Aligned columns of plain text. No cell is wrapped or cut, so that scripts can read it."""
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(escape_controls(cell).expandtabs()) for cell in row))
    text = io.StringIO()
    Console(file=text, width=10**6, color_system=None, force_terminal=False, force_jupyter=False).print(grid)
    return re.sub(r"(?m) +$", "", text.getvalue()).removesuffix("\n")


def show(facts: Mapping[str, Any], *, as_json: bool = False) -> None:
    def cell(value: Any) -> str:
        return f"{value:,.4f}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)

    rows = ((key.replace("_", " "), cell(value)) for key, value in facts.items() if value is not None)
    print(json.dumps(facts) if as_json else table(rows))
