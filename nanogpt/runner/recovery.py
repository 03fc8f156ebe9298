"""Puts the best copy that the disk and the Hub have of a run in place."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nanogpt.backends.events import Waiting
from nanogpt.errors import Remedy, Unreachable, UserError
from nanogpt.hub import mirror, set_aside
from nanogpt.hub.choice import Choice, Diverged, choose
from nanogpt.hub.pull import fetch_parts, pull, with_withheld
from nanogpt.hub.remote import Remote, inspect
from nanogpt.io.text_files import Notify
from nanogpt.runner.overrides import reconcile
from nanogpt.runner.request import TrainRequest
from nanogpt.store import checkpoint, inventory, named_data
from nanogpt.store.checkpoint import RECORD, Checkpoint, Damaged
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
        choice = choose(current.record if current else None, remote.record, request.keep)
        if choice in (Choice.PULL, Choice.KEEP_HUB, Choice.KEEP_LOCAL):
            yield Waiting(f"Downloading step {remote.record.step:,} from {repo}")
        before, current = current, _follow_choice(request, current, remote, start_id, notify)
        source = source if current is before else repo

    if damage:
        if current is None:
            raise UserError(f"{next(iter(damage.values()))}, and there is no other copy. Nothing was changed.")
        for folder, problem in damage.items():
            notify(f"{problem}. The run goes on from step {current.record.step:,}, from {source}.")
            if folder.exists():
                checkpoint.discard(run, folder)
    return Recovered(current, repo, remote, hub_answered)


def _follow_choice(
    request: TrainRequest, current: Checkpoint | None, remote: Remote, start_id: str, notify: Notify
) -> Checkpoint:
    run, repo, theirs = request.run, remote.model.id, remote.record
    assert theirs is not None
    ours = current.record if current else None
    choice, problem = choose(ours, theirs, request.keep), None
    try:
        if choice in (Choice.PULL, Choice.KEEP_HUB):
            named_data.allow(run, [])  # once there is a note, no path in what is pulled is taken on trust
        if choice is Choice.PULL or current is None:
            pulled = pull(run, remote)
            notify(f"Restored step {theirs.step:,} from {repo}.")
            return pulled
        if choice is Choice.KEEP_HUB:
            kept, aside = set_aside.keep_hub(run, current, remote, start_id)
            notify(f"Kept the Hub's copy. The disk's is in {aside}.")
            return kept
    except Damaged as error:
        if current is None:
            raise
        choice = choose(ours, theirs, request.keep, hub_is_sound=False)
        way_out = Remedy(
            "Or put this disk's step $step in its place, with $keep_local.", step=f"{current.record.step:,}"
        )
        problem = Damaged(error.problem, way_out)
    if choice is Choice.ASK:
        mirror.update_status(run, repo, diverged=True)  # so that the page offers the choice
        raise problem or Diverged(repo, current.record, theirs)
    if choice is Choice.KEEP_LOCAL:
        kept, aside = set_aside.keep_local(run, current, remote, start_id)
        notify(f"Kept the disk's copy. It replaces step {theirs.step:,} in {repo}, which is now in {aside}.")
        return kept
    return _check_against(run, current, remote, notify)


def _check_against(run: RunFolder, current: Checkpoint, remote: Remote, notify: Notify) -> Checkpoint:
    """The disk's copy goes on. Either side may lack something that the other has."""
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
