"""Printing. Results go to standard output and all else to standard error. Text is never read as markup."""

import io
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    Task,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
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


def suggest(commands: Mapping[str, str]) -> None:
    """What to do next: each purpose, such as "try it", with the command for it."""
    say(table((f"To {purpose}:", command) for purpose, command in commands.items()))


class _Clock(TimeRemainingColumn):
    """The time that is left, or while the end is not known, the time that has passed."""

    def render(self, task: Task) -> Text:
        time = super().render(task) + " left" if task.time_remaining else TimeElapsedColumn().render(task)
        return Text.assemble("(", time, ")")


class ProgressLine:
    """Shows a wait: a line that moves in a terminal or a notebook, and elsewhere one plain line for each stage."""

    def __init__(self, stage: str, *, visible: bool = True) -> None:
        columns = SpinnerColumn("line"), BarColumn(10), TextColumn("{task.description}", markup=False), _Clock()
        self._bar = Progress(
            *columns, console=messages, transient=True, refresh_per_second=4, redirect_stdout=sys.stdout.isatty()
        )
        self._task = self._bar.add_task("", total=None)
        self._first, self._visible, self._said = stage, visible, set[str]()
        self._cell: Any = None  # a notebook's output
        self.is_drawn = visible and (messages.is_interactive or Console().is_jupyter)

    def __enter__(self) -> Self:
        if self.is_drawn and Console().is_jupyter:  # rich's own live display would need ipywidgets
            from IPython.display import display

            self._cell = display(self._bar.make_tasks_table(self._bar.tasks), display_id=True)
        self.show(self._first)
        if self.is_drawn and self._cell is None:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def show(self, stage: str, fraction: float | None = None) -> None:
        """Without a `fraction`, the bar stays where it is."""
        if self.is_drawn:
            self._bar.update(self._task, description=escape_controls(stage))
            if fraction is not None:  # at 1, rich would stop the spinner, though a save or an upload may follow
                self._bar.update(self._task, total=1, completed=min(fraction, 0.9999))
            if self._cell is not None:
                self._cell.update(self._bar.make_tasks_table(self._bar.tasks))
            return
        key = re.sub(r"\d", "", stage)  # a countdown is one stage
        if self._visible and fraction != 1 and key not in self._said:
            self._said.add(key)
            say(f"{stage}...")


def hide_library_warnings() -> None:
    """For nanogpt's own processes only: a program that imports nanogpt keeps its own filters.

    The libraries warn of things that a user can do nothing about, such as torchao's kernels for other machines, its
    calls to torch's pytree, PEFT's ties, and the Hub's limits without a token. Half of them warn through `logging`.
    PYTHONWARNINGS=default shows them all.
    """
    if os.environ.setdefault("PYTHONWARNINGS", "ignore") != "ignore":  # set for the processes that this one starts
        return
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.unraisablehook = _report_unraisable


def _report_unraisable(raised: "sys.UnraisableHookArgs") -> None:
    """Gradio drops event loops without closing them. One whose socket is collected first fails to close itself."""
    if getattr(raised.object, "__qualname__", "") != "BaseEventLoop.__del__":
        sys.__unraisablehook__(raised)
