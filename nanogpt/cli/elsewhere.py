"""`launch` and `notebook`: a run on a GPU elsewhere."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nanogpt
from nanogpt.cli import options as o
from nanogpt.errors import UserError
from nanogpt.io.terminal import say, suggest


def launch(
    name: o.RunName,
    budget: Annotated[str, Option(help="How long to train: 30m, 2h.")],
    hardware: Annotated[str | None, Option(help="As `hf jobs hardware` names it. An RTX PRO 6000 unless set.")] = None,
    yes: Annotated[bool, Option("--yes", help="Start without asking.")] = False,
) -> None:
    """Go on with a run on Hugging Face Jobs. It shows the most that this can cost, and asks first."""
    confirm = o.confirming("Start this job?", yes=yes)
    address = nanogpt.Run(name).launch(budget, confirm=confirm, **{"hardware": hardware} if hardware else {})
    if address is None:
        raise UserError("No job was started. To start it without being asked, add --yes.")
    say(f"The job has been started. Its log, and a button to cancel it, are at {address}")
    suggest({"see how far it is": f"nanogpt status {name}"})


def notebook(name: o.RunName, out: Annotated[Path, Argument(metavar="FILE.ipynb")]) -> None:
    """Write a notebook that goes on with a run on Colab or Kaggle."""
    text = nanogpt.Run(name).notebook()
    with out.open("x", encoding="utf-8") as file:
        file.write(text)
    say(f"Upload {out} to Colab or Kaggle. Its first cell says what to do.")
