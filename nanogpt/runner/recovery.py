"""Puts the best copy that the disk and the Hub have of a run in place. One that was trained apart is set aside."""

import shutil
import time
import uuid
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nanogpt.backends.events import TrainRequest, Waiting
from nanogpt.errors import Notify, Remedy, Unreachable, UserError
from nanogpt.hub import mirror
from nanogpt.hub.choice import Choice, Diverged, choose
from nanogpt.hub.pull import fetch_parts, pull, pull_notes, with_withheld
from nanogpt.hub.remote import Remote, inspect
from nanogpt.runner.overrides import reconcile
from nanogpt.store import checkpoint, inventory, metrics, named_data, stages
from nanogpt.store.checkpoint import ALL_FILES, MANIFEST, RECORD, Checkpoint, Damaged
from nanogpt.store.record import FinishedModel, Record
from nanogpt.store.run import RunFolder


@dataclass(frozen=True)
class Recovered:
    """What the disk and the Hub have of a run."""

    current: Checkpoint | None  # the better of their copies, now on the disk
    repo: str | None
    remote: Remote | None
    hub_answered: bool


def recover(request: TrainRequest, start_id: str, notify: Notify) -> Generator[Waiting, None, Recovered]:
    """Damaged checkpoints are discarded once there is a better one."""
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
            remote = inspect(repo, known.record if known else None)
        except Unreachable as error:
            if current is None:
                raise Unreachable(f"{error} It may hold this run, so no new one was begun. Try again later.") from None
            hub_answered = False
            _report_outage(run, repo, error, notify)

    source = "the checkpoint before"
    if remote and remote.record:
        mirror.note_seen(run, remote)
        if known:
            named_data.allow_named(run, known.record, {})
        before = current
        current = yield from _better_copy(request, current, remote, start_id, notify)
        source = source if current is before else repo

    if damage:
        if current is None:
            raise UserError(f"{next(iter(damage.values()))}, and there is no other copy. Nothing was changed.")
        for folder, problem in damage.items():
            notify(f"{problem}. The run goes on from step {current.record.step:,}, from {source}.")
            if folder.exists():
                checkpoint.discard(run, folder)
    return Recovered(current, repo, remote, hub_answered)


def _better_copy(
    request: TrainRequest, ours: Checkpoint | None, remote: Remote, start_id: str, notify: Notify
) -> Generator[Waiting, None, Checkpoint]:
    run, repo, theirs = request.run, remote.model.id, remote.record
    assert theirs is not None
    choice, problem = choose(ours.record if ours else None, theirs, request.keep), None
    if choice in (Choice.PULL, Choice.KEEP_HUB, Choice.KEEP_LOCAL):
        yield Waiting(f"Downloading step {theirs.step:,} from {repo}")
    try:
        if choice is Choice.PULL or ours is None:
            pulled = pull(run, remote)
            notify(f"Restored step {theirs.step:,} from {repo}.")
            return pulled
        if choice is Choice.KEEP_HUB:
            return _keep_hub(run, ours, remote, theirs, start_id, notify)
    except Damaged as error:
        if ours is None:
            raise
        choice = choose(ours.record, theirs, request.keep, hub_is_sound=False)
        way_out = Remedy("Or put this disk's step $step in its place, with $keep_local.", step=f"{ours.record.step:,}")
        problem = Damaged(error.problem, way_out)
    if choice is Choice.ASK:
        mirror.update_status(run, repo, diverged=True)  # so that the page offers the choice
        raise problem or Diverged(repo, ours.record, theirs)
    if choice is Choice.KEEP_LOCAL:
        return _keep_local(run, ours, remote, theirs, start_id, notify)
    return _check_against(run, ours, remote, notify)


def _keep_hub(
    run: RunFolder, ours: Checkpoint, remote: Remote, theirs: Record, start_id: str, notify: Notify
) -> Checkpoint:
    only_ours = _only_in(ours.record, theirs)
    with checkpoint.scratch(run, "save") as staging:
        checkpoint.link(ours.folder, staging, ours.files)
        models = (inventory.model_part(ours, model) for model in only_ours)
        checkpoint.link_files(inventory.on_disk(run, ours, models), staging)
        if run.metrics.exists():
            shutil.copyfile(run.metrics, staging / metrics.FILE)
        aside, copies = _set_aside(run, staging, ours.record)
    try:
        pulled = pull(run, remote)
    except BaseException:
        shutil.rmtree(aside)
        raise
    stages.remove(run, only_ours)
    kept = checkpoint.amend(run, pulled, pulled.record.replace(set_aside=theirs.set_aside | copies).saved_by(start_id))
    notify(f"Kept the Hub's copy. The disk's is in {aside}.")
    return kept


def _keep_local(
    run: RunFolder, ours: Checkpoint, remote: Remote, theirs: Record, start_id: str, notify: Notify
) -> Checkpoint:
    """The disk's copy now counts as coming after the Hub's, which is set aside as it is, even damaged."""
    here = ours.record
    fetch_parts(run, inventory.parts(ours), remote.repos)  # the Hub's copy may have dropped or replaced some
    with checkpoint.scratch(run, "pull") as staging:
        models = (inventory.model_part(ours, model) for model in _only_in(theirs, here))
        model_files = [name for part in models for name in (part.name, *part.companions_in(ours))]
        remote.model.download([MANIFEST, *ALL_FILES, metrics.FILE, *model_files], staging)
        aside, copies = _set_aside(run, staging, theirs)
    both = {key: max(here.lineage.get(key, 0), theirs.lineage.get(key, 0)) for key in here.lineage | theirs.lineage}
    kept = checkpoint.amend(run, ours, here.replace(set_aside=here.set_aside | copies, lineage=both).saved_by(start_id))
    notify(f"Kept the disk's copy. It replaces step {theirs.step:,} in {remote.model.id}, which is now in {aside}.")
    return kept


def _only_in(record: Record, other: Record) -> list[FinishedModel]:
    return [model for model in record.finished_models if model not in other.finished_models]


def _set_aside(run: RunFolder, staging: Path, loser: Record) -> tuple[Path, dict[str, str]]:
    """Returns where it now is, and what the winner's `set_aside` gains: this copy, and those that it had set aside."""
    name = f"set-aside/step-{loser.step}-{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:4]}"
    (aside := run.folder / name).parent.mkdir(exist_ok=True)
    return staging.rename(aside), loser.set_aside | {name: inventory.digest_of(aside)}


def _check_against(run: RunFolder, current: Checkpoint, remote: Remote, notify: Notify) -> Checkpoint:
    """The disk's copy goes on. Either side may lack something that the other has."""
    pull_notes(run, remote)
    repo, tensors = remote.model.id, [name for name in current.digests if name != RECORD]
    if choose(current.record, remote.record) is Choice.SAME:
        is_sound = all(remote.model.holds(name, current.folder / name) for name in tensors) and remote.is_readable
        lacking = remote.lacks(current) if mirror.has_token() else []
        if lacking or not is_sound:
            problem = (
                f"The Hub lacks the run's {lacking[0]}." if lacking else f"A file in {repo} was deleted or changed."
            )
            mirror.update_status(run, repo, step=None, problem=problem)
            notify(f"{problem} The next push repairs it from this disk.")
    if (record := with_withheld(current.record, remote)) != current.record:  # it was pulled without a token
        fetch_parts(run, (part for part in inventory.parts(current) if not part.is_lazy), remote.repos)
        return checkpoint.amend(run, current, record)
    return current


@contextmanager
def through_an_outage(run: RunFolder, repo: str, notify: Notify) -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        _report_outage(run, repo, error, notify)


def _report_outage(run: RunFolder, repo: str, error: Unreachable, notify: Notify) -> None:
    mirror.update_status(run, repo, problem=error.problem)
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
