"""The `nanogpt` command."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from nanogpt import __version__
from nanogpt.cli import chat, data, evaluate, machine, models, runs, serve, space, train
from nanogpt.errors import UserError, explain
from nanogpt.io.terminal import say

app = typer.Typer(
    help="Train a GPT in resumable chunks, on a laptop, on many GPUs or on ZeroGPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Train": (train.train, serve.serve, train.plan, train.status),
    "Runs": (runs.list_runs, runs.compare, runs.fork, runs.delete),
    "Use a model": (evaluate.evaluate, models.sample, chat.chat, models.export),
    "Data": (data.data, data.prepare),
    "This machine": (machine.hardware, machine.doctor, machine.bench),
    "A Space": (space.deploy, space.drive),
}
_RENAMED: dict[Callable[..., None], str] = {evaluate.evaluate: "eval", runs.list_runs: "list"}
for panel, commands in _COMMANDS.items():
    for command in commands:
        app.command(_RENAMED.get(command), rich_help_panel=panel)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"nanogpt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    code: int | str | None = 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not have every character of the text
    try:
        app(prog_name="nanogpt")
    except SystemExit as end:
        code = end.code
    except (UserError, OSError) as error:
        say(explain(error))
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(
        code if isinstance(code, int) else int(bool(code))
    )  # does not wait for threads that are blocked on the network
