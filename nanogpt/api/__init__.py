"""The Python interface, which the command line and the page use too. Only `Run` is stable.

Importing it imports no torch; importing `api.planning` does.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from nanogpt.api.run import Run, local_runs
from nanogpt.data.first_rows import first_rows
from nanogpt.errors import Remedy, UserError
from nanogpt.hub.catalog import is_run, list_runs
from nanogpt.io.terminal import say
from nanogpt.runner.comparison import compare
from nanogpt.store.run import DEFAULT_NAME, home

if TYPE_CHECKING:
    from nanogpt.evaluate.inference import Model
    from nanogpt.evaluate.scoring import Score

__all__ = ["DEFAULT_NAME", "Run", "compare", "first_rows", "home", "is_run", "list_runs", "local_runs"]


def open_model(name: str, *, best: bool = False, device: str | None = None) -> "Model":
    """A run, or else a folder or a Hub model."""
    from nanogpt.evaluate.inference import Model

    if run := run_or_none(name, best=best):
        return run.load(best=best, device=device)
    return Model.from_pretrained(name).to(device)


def evaluate_model(name: str, data: str, *, device: str | None = None) -> "Score":
    """A folder or a Hub model, on all of `data`."""
    from nanogpt.evaluate.scoring import score_model

    return score_model(name, data, say, device=device)


def run_or_none(name: str, *, best: bool = False) -> Run | None:
    """None if `name` is a model's folder or has a slash, as on the Hub. A run wins over a folder of its name."""
    if name in local_runs() or not ("/" in name or Path(name).expanduser().is_dir()):
        return Run(name)
    if best:
        raise UserError(f"{name} is not a run, so it has no best weights.", Remedy("Leave out $best."))
    return None
