"""Failures that are shown as a message, with no traceback: a problem, and what to do about it."""

import re
from collections.abc import Callable
from string import Template
from typing import Self

_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9_.-]{16,}")
# How the terminal and the log spell a name in a remedy. Any other is a setting, and keeps its name.
_IN_A_TERMINAL = {
    **{name: f"--{name.replace('_', '-')}" for name in ("init_from", "data", "val_data", "more", "until_step", "best")},
    "column": "--column",
    "grow": "--grow",
    "hub": "--hub",
    "keep_local": "--keep local",
    "keep_hub": "--keep hub",
    "token": "HF_TOKEN",
}

Notify = Callable[[str], None]  # takes a notice, which may be a `Problem`


class Remedy:
    """What the user can do, as in `Remedy("Set $sheet to one of: $titles.", titles=titles)`.

    A name is one of `values`, or else a setting or a control, which each front end spells in its own way. The user's
    text goes into `values`, never into the template.
    """

    def __init__(self, template: str, /, **values: str) -> None:
        self.template, self.values = template, values

    @property
    def names(self) -> list[str]:
        """Of the settings and controls."""
        return [name for name in Template(self.template).get_identifiers() if name not in self.values]

    def worded(self, spell: Callable[[str], str]) -> str:
        return Template(self.template).safe_substitute({name: spell(name) for name in self.names} | self.values)


class Problem(str):
    """What happened and what is safe, with any remedy. As a string, it is worded for the terminal."""

    text: str
    remedy: Remedy | None

    def __new__(cls, text: str, remedy: Remedy | None = None) -> Self:
        """If `text` is itself a problem, it keeps its remedy unless it is given another."""
        if isinstance(text, Problem):
            remedy, text = remedy or text.remedy, text.text
        way_out = f" {remedy.worded(lambda name: _IN_A_TERMINAL.get(name, name))}" if remedy else ""
        problem = super().__new__(cls, text + way_out)
        problem.text, problem.remedy = text, remedy
        return problem

    def after(self, context: str) -> "Problem":
        return Problem(f"{context} {self.text}", self.remedy)


class UserError(Exception):
    def __init__(self, problem: str, remedy: Remedy | None = None) -> None:
        self.problem = Problem(problem, remedy)
        super().__init__(str(self.problem))


class Unreachable(UserError):
    """A remote service did not answer. The same call may work later."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def explain(error: BaseException) -> Problem:
    """Any error as a problem that is safe to log and to show."""
    problem = error.problem if isinstance(error, UserError) else Problem(f"{type(error).__name__}: {error}")
    if "No space left on device" in problem or "Disk quota exceeded" in problem:  # Rust libraries give no errno
        return Problem("The disk is full. The last checkpoint is safe. Free some space, and start again.")
    remedy = problem.remedy
    if remedy:
        remedy = Remedy(remedy.template, **{name: redact(value) for name, value in remedy.values.items()})
    return Problem(redact(problem.text.strip()), remedy)


def redact(text: str) -> str:
    return _HUB_TOKEN.sub("hf_***", text)
