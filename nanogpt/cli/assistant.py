"""`report`, `predict` and `questions`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nanogpt
from nanogpt.cli import options as o
from nanogpt.errors import UserError
from nanogpt.io.terminal import say, suggest, table

_CELL_WIDTH = 48


def report(
    name: o.RunName,
    data: Annotated[Path | None, Option(metavar="FILE", help="Examples to test it on, in place of its own.")] = None,
    rows: Annotated[int, Option(min=0, help="How many replies to show. --json has them all.")] = 10,
    as_json: o.AsJson = False,
) -> None:
    """Show how good an assistant's replies are, beside its base model's."""
    found = nanogpt.Run(name).report(data or ())
    if as_json:
        print(found.model_dump_json())
        return
    print("\n".join([found.headline, *found.caveats]))
    for title, cells in found.tables(rows).items():
        print(f"\n{title}\n" + table([_shortened(cell) for cell in row] for row in cells))
    commands = {} if data else {"test it on other examples": f"nanogpt report {name} --data FILE"}
    suggest(commands | {"teach it more": f"nanogpt train {name} --add FILE"})


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _CELL_WIDTH else f"{line[: _CELL_WIDTH - 1]}…"


def questions(
    name: o.RunName,
    out: Annotated[Path, Argument(metavar="OUT", help="A new file: .csv, .tsv, .xlsx, .jsonl, .json or .parquet.")],
) -> None:
    """Write the questions and answers that an assistant trains on, each with its place in your documents."""
    from nanogpt.data.tables import check_writable, write_table

    check_writable(out)
    if not (rows := nanogpt.Run(name).questions()):
        raise UserError(f"The questions are written when training begins: nanogpt train {name}")
    write_table(rows, out)
    say(f"Wrote {len(rows):,} rows to {out}.")
    suggest({"teach it the answers that you correct there": f"nanogpt train {name} --add {shlex.quote(str(out))}"})


def predict(
    name: o.RunName,
    source: Annotated[Path, Argument(metavar="IN", help="A table with a question in each row.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new file: .csv, .tsv, .xlsx, .jsonl, .json or .parquet.")],
    column: Annotated[str | None, Option(help="The column of questions. By default, as in training.")] = None,
) -> None:
    """Copy a table, and add the column `reply`. After Ctrl-C, the same command goes on from where it was."""
    say(f"Wrote {nanogpt.Run(name).predict(source, out, column=column)}.")
