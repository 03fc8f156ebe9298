"""The finished models of a run that was trained further. Each is a model folder, `stages/step-N`, in the run's
folder and in its Hub repo. The record says which are kept, and holds the digest of their weights."""

import shutil
from collections.abc import Iterable

from nanogpt.errors import UserError
from nanogpt.store import checkpoint
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import FinishedModel, Record
from nanogpt.store.run import RunFolder

FOLDER = "stages"
MAX_BYTES = 2 * 10**9  # of all their weights; the newest is kept whatever its size


def folder_of(model: FinishedModel) -> str:
    return f"{FOLDER}/step-{model.step}"


def keep(run: RunFolder, finished: Checkpoint) -> tuple[FinishedModel, ...]:
    """Copy the model of a finished run that is to go on. Returns the run's newest that fit in `MAX_BYTES`."""
    record, weights = finished.record, finished.weights_file
    model = FinishedModel(step=record.step, val_loss=record.val_loss, digest=finished.digests[weights])
    target = run.folder / folder_of(model)
    target.parent.mkdir(exist_ok=True)
    with checkpoint.scratch(run, "save") as staging:
        checkpoint.link(finished.folder, staging, finished.model_files)
        shutil.rmtree(target, ignore_errors=True)
        staging.rename(target)
    earlier = (old for old in record.finished_models if old.step < model.step)
    room = max(1, MAX_BYTES // (finished.folder / weights).stat().st_size)
    return (*earlier, model)[-room:]


def remove(run: RunFolder, models: Iterable[FinishedModel]) -> None:
    for model in models:
        shutil.rmtree(run.folder / folder_of(model), ignore_errors=True)


def at_step(run: RunFolder, record: Record, step: int) -> FinishedModel:
    if model := next((each for each in record.finished_models if each.step == step), None):
        return model
    steps = ", ".join(str(each.step) for each in record.finished_models) or "none"
    raise UserError(f"{run.name} keeps no finished model of step {step}. The steps of those it keeps: {steps}.")
