"""Brings a run to where it can train: from the disk, from the Hub, or from nothing."""

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from nanogpt import units
from nanogpt.config.settings import Overrides
from nanogpt.errors import Unreachable, UserError
from nanogpt.hub import mirror
from nanogpt.hub import repos as hub
from nanogpt.hub.pretrained import fetch_base
from nanogpt.hub.repos import Remote, SyncState
from nanogpt.runner import create
from nanogpt.runner.backend import Backend
from nanogpt.runner.events import Waiting
from nanogpt.runner.more import More, describe_stage, with_stage
from nanogpt.runner.overrides import reconcile
from nanogpt.store import checkpoint, metrics, named_data, stages, tensorboard
from nanogpt.store.checkpoint import Checkpoint, Damaged
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder
from nanogpt.store.validation import check_data
from nanogpt.text_files import Notify

Side = Literal["local", "hub"]


@dataclass(frozen=True)
class TrainRequest:
    """What one Start is asked to do."""

    run: RunFolder
    overrides: Overrides = field(default_factory=dict)
    default_hub: str | None = None  # for a run that has no repo yet
    uploads: Sequence[Path] = ()
    must_be_new: bool = False
    until_step: int | None = None
    more: int | str | None = None  # steps or time, for a finished run
    keep: Side | None = None  # the copy that wins if the two have diverged
    cap: float | None = None  # on the seconds that ZeroGPU is held
    who: str = ""


@dataclass(frozen=True)
class Recovered:
    """What the disk and the Hub have of a run."""

    current: Checkpoint | None  # the better of their copies, now on the disk
    repo: str | None
    remote: Remote | None
    hub_answered: bool


def open_run(
    request: TrainRequest, backend: Backend, start_id: str, notify: Notify
) -> Generator[Waiting, None, Checkpoint]:
    run = request.run
    more = None if request.more is None else More.parse(request.more)
    found = yield from recover(request, start_id, notify)
    current, repo, remote = found.current, found.repo, found.remote
    overrides = {**request.overrides, "hub": repo} if repo else request.overrides
    new = None
    if current and request.must_be_new:
        raise UserError(f"{repo} holds a run called {run.name} already. Choose another name, or open it under Runs.")
    if current:
        record = reconcile(current.record, overrides)
        if more:
            record = with_stage(record, more, backend.kind(record.settings.device))
    elif more:
        raise checkpoint.missing(run)
    else:
        yield Waiting("Reading the data")
        new = create.draft(overrides, backend, run.data, notify, request.uploads, run.folder.parent)
        record = new.record
    backend.kind(record.settings.device)  # a device that is not there is named now
    if record.settings.tensorboard:
        tensorboard.check_installed()
    if repo and current and not mirror.has_token():
        notify(f"There is no Hub token, so new steps stay on this disk. With one, the next start pushes to {repo}.")
        mirror.update_status(run, repo, problem="There is no Hub token.")
    elif repo and found.hub_answered and not (record.finished and remote and remote.record == record):
        hub.check_privacy(record, remote)
        try:
            hub.ensure_writable(run, repo, remote)
        except Unreachable as error:
            _report_outage(run, repo, error, notify)

    if new:
        named_data.allow(run, record.data.sources)
        current = create.create(run, new, start_id)
    else:
        named_data.allow_named(run, record, request.overrides)
    assert current is not None
    if not new and record.settings.lora_rank:
        yield Waiting("Fetching the base model")
        fetch_base(run, current, request.overrides.get("init_from"))
    if not new and not record.finished:
        yield Waiting("Checking the data")
        record = check_data(run, replace(current, record=record), notify)
    if more:
        notify(describe_stage(current.record, record, more))
    elif record.total_steps != current.record.total_steps:
        notify(f"The run is now {record.total_steps:,} steps long, and its rate follows the new schedule.")
    if not new:
        current = save_changes(run, current, record, start_id, notify)
    metrics.truncate(run.metrics, record.step)
    return current


def save_changes(run: RunFolder, current: Checkpoint, record: Record, start_id: str, notify: Notify) -> Checkpoint:
    """If the changes make a finished run longer, its finished model is kept."""
    was = current.record
    if record == was:
        return current
    if was.finished and not record.finished:
        record = record.replace(finished_models=stages.keep(run, current))
        notify(f"The finished model of step {was.step:,} is kept.")
    saved = checkpoint.amend(run, current, record.saved_by(start_id))
    dropped = [model for model in was.finished_models if model not in record.finished_models]
    stages.remove(run, dropped)
    for model in dropped:
        notify(f"The model of step {model.step:,} is dropped, to stay in {units.size(stages.MAX_BYTES)}.")
    return saved


def recover(request: TrainRequest, start_id: str, notify: Notify) -> Generator[Waiting, None, Recovered]:
    """Put the best checkpoint that the disk and the Hub have in place, and discard damaged ones."""
    run = request.run
    current, damage = _newest_intact(run)
    known = current or checkpoint.latest(run)
    if known:
        reconcile(known.record, request.overrides)  # a contradiction is named before anything is fetched
    repo = request.overrides.get("hub", (known and known.record.settings.hub) or request.default_hub)
    remote, hub_answered = None, True
    if repo:
        yield Waiting(f"Looking at {repo}")
        try:
            remote = hub.inspect_repo(repo, known.record if known else None)
        except Unreachable as error:
            if current is None:
                raise Unreachable(f"{error} It may hold this run, so no new one was begun. Try again later.") from None
            hub_answered = False
            _report_outage(run, repo, error, notify)

    source = "the checkpoint before"
    if remote and remote.record:
        sync_state = hub.sync_state(current.record if current else None, remote.record)
        diverged = sync_state is SyncState.DIVERGED and not request.keep
        mirror.update_status(run, repo, step=remote.record.step, diverged=diverged, is_public=not remote.is_private)
        if current and sync_state is SyncState.SAME and not all(remote.holds(current.folder, f) for f in current.files):
            mirror.update_status(run, repo, step=None, problem=f"A file in {repo} was deleted or changed.")
            notify(f"A file in {repo} was deleted or changed. The next push repairs it from this disk.")
        if current and sync_state is SyncState.DIVERGED:
            current = _resolve_divergence(request, current, remote, start_id, notify)
        if current is None or sync_state is SyncState.BEHIND:
            yield Waiting(f"Downloading step {remote.record.step:,} from {repo}")
            if known:
                named_data.allow_named(run, known.record, {})
            named_data.allow(run, [])  # once there is a note, no path in what is pulled is taken on trust
            current, source = _pull(request, current, remote, start_id, notify), repo

    if damage:
        if current is None:
            raise UserError(f"{next(iter(damage.values()))}, and there is no other copy. Nothing was changed.")
        for folder, problem in damage.items():
            notify(f"{problem}. The run goes on from step {current.record.step:,}, from {source}.")
            if folder.exists():
                checkpoint.discard(run, folder)
    return Recovered(current, repo, remote, hub_answered)


def _pull(
    request: TrainRequest, current: Checkpoint | None, remote: Remote, start_id: str, notify: Notify
) -> Checkpoint | None:
    try:
        pulled = hub.pull(request.run, remote)
    except Damaged as error:
        if current is None:
            raise
        if request.keep == "local":
            return _resolve_divergence(request, current, remote, start_id, notify)
        mirror.update_status(request.run, remote.repo, diverged=True)  # so that the page offers the choice
        raise Damaged(
            f"{error} Or replace it with this disk's step {current.record.step:,}: on the page, or with --keep local."
        ) from None
    notify(f"Restored step {pulled.record.step:,} from {remote.repo}.")
    return pulled


def _report_outage(run: RunFolder, repo: str, error: Unreachable, notify: Notify) -> None:
    mirror.update_status(run, repo, problem=str(error))
    notify(f"{error} Training goes on from the disk, and the Hub will catch up.")


def _newest_intact(run: RunFolder) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The newest intact checkpoint, and what is wrong with each newer one."""
    damage: dict[Path, str] = {}
    for folder in checkpoint.folders(run):
        try:
            return Checkpoint.read(folder).verify(), damage
        except Damaged as error:
            damage[folder] = str(error)
    return None, damage


def _resolve_divergence(
    request: TrainRequest, current: Checkpoint, remote: Remote, start_id: str, notify: Notify
) -> Checkpoint | None:
    """The disk's checkpoint if it wins, now counted as coming after the Hub's. None if the Hub's wins."""
    run, here, there = request.run, current.record, remote.record
    assert there is not None
    if request.keep is None:
        raise hub.Diverged(remote.repo, here, there)
    if request.keep == "hub":
        aside = run.folder / "set-aside" / f"step-{here.step}-{time.strftime('%Y%m%d-%H%M%S')}"
        checkpoint.link(current.folder, aside, current.files)
        notify(f"Kept the Hub's copy. The disk's is in {aside}.")
        return None
    both = {key: max(here.lineage.get(key, 0), there.lineage.get(key, 0)) for key in here.lineage | there.lineage}
    notify(f"Kept the disk's copy. It replaces step {there.step:,} in {remote.repo}.")
    return checkpoint.amend(run, current, here.replace(lineage=both).saved_by(start_id))
