"""What a run is doing, read from its folder alone, so that every tab and process sees the same."""

from pathlib import Path

from nanogpt.data.source import FrozenModel
from nanogpt.store import lock, metrics
from nanogpt.store.checkpoint import folders, latest
from nanogpt.store.live import State
from nanogpt.store.run import RunFolder


class Status(FrozenModel):
    """The public object of `nanogpt status --json` and of the route /status."""

    run: str
    state: State = "new"
    step: int = 0
    live_step: int = 0  # counts steps that the running chunk has not saved yet
    total_steps: int | None = None
    tokens: int = 0
    loss: float | None = None
    val_loss: float | None = None
    val_bits_per_byte: float | None = None
    checkpoint: str | None = None
    hub_repo: str | None = None
    hub_step: int | None = None
    held_seconds: float = 0
    step_seconds: float = 0
    start_seconds: float = 0
    training_on: str | None = None  # another machine, as in "Colab"


def for_visitors(run: RunFolder, facts: Status) -> Status:
    """The same keys, with no path of this machine and no private repo's name."""
    note = run.live.hub.read()
    is_public = note and note.is_public and note.repo == facts.hub_repo
    checkpoint = facts.checkpoint and Path(facts.checkpoint).name
    return facts.model_copy(update={"checkpoint": checkpoint, "hub_repo": facts.hub_repo if is_public else None})


def status(run: RunFolder) -> Status:
    run.check_no_links()
    is_held = lock.holder(run) is not None  # read first: if the lock is free, the files below are final
    checkpoint, activity = latest(run), run.live.activity.read()
    if checkpoint is None:
        return Status(run=run.name, state="running" if is_held else "failed" if folders(run) else "new")
    record, hub = checkpoint.record, run.live.hub.read()
    state: State = "paused"
    if is_held:
        state = "running"
    elif record.finished:
        state = "finished"
    elif activity and activity.state in ("out_of_quota", "failed"):
        state = activity.state
    row = metrics.last_row(run.metrics) if is_held else None
    elsewhere = None if is_held else run.live.trained_elsewhere()
    return Status(
        run=run.name,
        state=state,
        step=record.step,
        live_step=max(record.step, row["step"] if row else 0),
        total_steps=record.phase.end,
        tokens=record.tokens,
        loss=record.loss,
        val_loss=record.val_loss,
        val_bits_per_byte=record.val_bits_per_byte,
        checkpoint=str(checkpoint.folder),
        hub_repo=record.settings.hub,
        hub_step=elsewhere.step if elsewhere else hub.step if hub and hub.repo == record.settings.hub else None,
        held_seconds=record.held_seconds,
        step_seconds=record.step_seconds,
        start_seconds=activity.start_seconds if activity else 0,
        training_on=elsewhere.place if elsewhere else None,
    )
