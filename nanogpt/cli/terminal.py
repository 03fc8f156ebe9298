"""Printing. Results go to standard output, all else to standard error, and text is never read as markup."""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from rich.console import Console

messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """With no character that a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str) -> None:
    messages.print(harmless(text))


def stream(text: str) -> None:
    sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def show(facts: Mapping[str, Any], *, as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(facts))
        return
    width = max(map(len, facts))
    for key, value in facts.items():
        if value is not None:
            text = f"{value:,.4f}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)
            print(f"{key.replace('_', ' '):<{width}}  {harmless(text)}")
