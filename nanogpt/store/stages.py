"""The finished models of a run that was trained further. Each is a model folder, `stages/step-N`, in the run's
folder and in its Hub repo. The record says which are kept, and holds the digest of their weights."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from huggingface_hub.errors import RemoteEntryNotFoundError

from nanogpt.data.source import digest
from nanogpt.errors import UserError
from nanogpt.hub_client import hub, hub_errors
from nanogpt.store import checkpoint
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import FinishedModel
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


def file_names(current: Checkpoint, stage: FinishedModel) -> list[str]:
    return [f"{folder_of(stage)}/{name}" for name in current.model_files]


def link_into(snapshot: Checkpoint, run: RunFolder, stage: FinishedModel) -> list[str]:
    """Add a stage's folder to a snapshot, and return its files: none if this disk's weights are missing or damaged."""
    source, target, weights = run.folder / folder_of(stage), snapshot.folder / folder_of(stage), snapshot.weights_file
    if not ((source / weights).is_file() and digest(source / weights) == stage.digest):
        return []
    checkpoint.link(source, target, [weights])
    return _describe(snapshot, stage)


def gather(snapshot: Checkpoint, run: RunFolder) -> list[str]:
    """Add every kept stage that this disk or the run's repo has to a snapshot, and return their files."""
    names = []
    for stage in snapshot.record.finished_models:
        weights = f"{folder_of(stage)}/{snapshot.weights_file}"
        if link_into(snapshot, run, stage):
            names += file_names(snapshot, stage)
        elif _download(snapshot, weights) == stage.digest:
            names += _describe(snapshot, stage)
    return names


def _describe(snapshot: Checkpoint, stage: FinishedModel) -> list[str]:
    """Add the files that every stage shares with the latest model."""
    shared = [name for name in snapshot.model_files if name != snapshot.weights_file]
    checkpoint.link(snapshot.folder, snapshot.folder / folder_of(stage), shared)
    return file_names(snapshot, stage)


def rewind(run: RunFolder, snapshot: Checkpoint, step: int) -> Checkpoint:
    """Put the weights that were finished at `step` in a snapshot, in place of the latest. It cannot be trained on."""
    record = snapshot.record
    if step == record.step:
        return snapshot
    stage = next((stage for stage in record.finished_models if stage.step == step), None)
    if stage is None:
        steps = ", ".join(str(stage.step) for stage in record.finished_models) or "none"
        raise UserError(f"{run.name} keeps no finished model of step {step}. The steps of those it keeps: {steps}.")
    name = f"{folder_of(stage)}/{snapshot.weights_file}"
    if not (link_into(snapshot, run, stage) or _download(snapshot, name) == stage.digest):
        where = f" and in {record.settings.hub}" if record.settings.hub else ""
        raise UserError(f"The model of step {step:,} is missing or damaged on this disk{where}. The latest is safe.")
    (snapshot.folder / name).replace(snapshot.folder / snapshot.weights_file)
    return replace(snapshot, record=record.replace(step=step, val_loss=stage.val_loss, best=None))


def _download(snapshot: Checkpoint, name: str) -> str | None:
    """The file's digest, if the run's repo has it."""
    if repo := snapshot.record.settings.hub:
        with hub_errors(repo), suppress(RemoteEntryNotFoundError):
            hub().hf_hub_download(repo, name, local_dir=snapshot.folder)
            return digest(snapshot.folder / name)
    return None
