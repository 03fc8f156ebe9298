"""The `nanogpt` command."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from nanogpt import __version__
from nanogpt.cli import assistant, data, elsewhere, evaluate, machine, models, runs, space, train
from nanogpt.errors import UserError, explain
from nanogpt.io.terminal import hide_library_warnings, say

app = typer.Typer(
    help="Train a GPT in resumable chunks, on a laptop, on many GPUs or on ZeroGPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Train": (train.train, space.serve, train.plan, train.status),
    "Runs": (runs.list_runs, runs.compare, runs.fork, runs.delete),
    "Use a model": (evaluate.evaluate, models.sample, models.chat, models.export, models.publish),
    "An assistant": (assistant.report, assistant.predict, assistant.questions),
    "Data": (data.data, data.prepare),
    "This machine": (machine.hardware, machine.doctor, machine.bench),
    "A Space": (space.deploy, space.drive),
    "Another GPU": (elsewhere.launch, elsewhere.notebook),
}
_RENAMED: dict[Callable[..., None], str] = {evaluate.evaluate: "eval", runs.list_runs: "list"}
for panel, commands in _COMMANDS.items():
    for command in commands:
        app.command(_RENAMED.get(command), rich_help_panel=panel)(command)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"nanogpt {__version__}")
        raise typer.Exit


def main() -> None:
    hide_library_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale may not have every character of the text. By lines, results and messages keep their order.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="nanogpt")
    except SystemExit as end:  # typer raises it after a success too
        code = end.code if isinstance(end.code, int) else int(bool(end.code))
    except (UserError, OSError) as error:
        say(explain(error))
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # does not wait for threads that are blocked on the network
