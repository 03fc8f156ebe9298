"""last-start.json, in a run's private repo: the end of its log, and how its last Start ended.

Until a Start ends, the file holds its claim, which keeps a second machine from training the run at the same time.
"""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pydantic import Field, ValidationError

from nanogpt.data.source import FrozenModel
from nanogpt.errors import UserError
from nanogpt.hub.remote import Remote, ensure_private_repo
from nanogpt.store import lock
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.live import Activity
from nanogpt.store.run import RunFolder, log_line

FILE = "last-start.json"
LEASE_SECONDS = 300.0  # a Start pushes about once a minute, so one that is silent for this long is taken to be dead
PLACE_VARIABLE = "NANOGPT_PLACE"  # what to call this machine, as in "training on Colab"
_LOG_CHARACTERS = 8000


class TrainedElsewhere(UserError):
    def __init__(self, repo: str, where: str) -> None:
        super().__init__(
            f"The run in {repo} is being trained {where}, so the two copies would part. No step was taken here. "
            "Stop it there, and start again."
        )


class Claim(FrozenModel):
    """Where a Start is under way."""

    machine: str = Field(max_length=300)  # empty if the run is reserved for a machine that is still to start
    folder: str
    start_id: str
    place: str = Field("another machine", max_length=100)


class LastStart(FrozenModel):
    activity: Activity | None = None
    log: str = Field("", max_length=4 * _LOG_CHARACTERS)
    claim: Claim | None = None


def content(run: RunFolder, ending: Activity | None) -> bytes:
    """`ending` is one that the disk will record only after this push."""
    log = run.log_tail(_LOG_CHARACTERS)
    if ending:
        log += f"{log_line(str(ending)[:_LOG_CHARACTERS], ending.written_at)}\n"
    holder = None if ending else lock.holder(run)
    mine = holder and Claim(machine=_this_machine(), folder=str(run.folder), start_id=holder.start_id, place=_place())
    return LastStart(activity=ending or run.live.activity.read(), log=log, claim=mine).model_dump_json().encode()


def restore(run: RunFolder, remote: Remote) -> None:
    """A log that this disk has already is kept."""
    found = _read(remote)
    if found.log and not run.log_file.exists():
        run.log_file.write_text(found.log, encoding="utf-8")
    if found.activity:  # if it says "running", that Start was cut off
        run.live.activity.write(found.activity)


def claim(run: RunFolder, remote: Remote, current: Checkpoint) -> None:
    """This also shows, before any GPU time is spent, that the private repo can be written to."""
    message = f"Started at step {current.record.step:,}"
    ensure_private_repo(remote, current).commit_private({FILE: content(run, None)}, message)


@contextmanager
def reserving(remote: Remote, place: str) -> Iterator[None]:
    """Claim the run for a machine that is about to be started. If that fails, the claim is taken back."""
    before, reserved = _read(remote), Claim(machine="", folder="", start_id=uuid.uuid4().hex, place=place)

    def write(note: LastStart, message: str) -> None:
        assert remote.last is not None
        fresh = ensure_private_repo(replace(remote, private=None), remote.last)
        fresh.commit_private({FILE: note.model_dump_json().encode()}, message)

    write(before.model_copy(update={"claim": reserved}), f"Launched on {place}")
    try:
        yield
    except Exception:
        with suppress(UserError):  # or else it lapses
            write(before, "The launch failed")
        raise


def live_claim(remote: Remote) -> Claim | None:
    """Another machine's, unless that has been silent for too long."""
    theirs = _read(remote).claim if remote.private else None
    return theirs if theirs and theirs.machine != _this_machine() and lease_left(remote) else None


def lease_left(remote: Remote) -> float:
    silence = time.time() - max(repo.modified for repo in remote.repos)
    return min(LEASE_SECONDS, max(0, LEASE_SECONDS - silence))


def seconds_in_doubt(run: RunFolder, remote: Remote) -> float:
    """How long it takes to know whether another machine's claim is alive. Raises if one on this machine is."""
    theirs = _read(remote).claim if remote.private else None
    if theirs is None or (theirs.machine, theirs.place) == ("", _place()):
        return 0
    if theirs.machine == _this_machine():
        holder = lock.holder(RunFolder(Path(theirs.folder))) if theirs.folder != str(run.folder) else None
        if holder and holder.start_id == theirs.start_id:
            raise TrainedElsewhere(remote.model.id, f"in {theirs.folder}")
        return 0
    return lease_left(remote)


def _read(remote: Remote) -> LastStart:
    """A model repo that holds the run's private files holds this one too."""
    try:
        return LastStart.model_validate_json(
            next((repo.read(FILE) for repo in remote.repos if FILE in repo.files), b"")
        )
    except ValidationError:
        return LastStart()


def _place() -> str:
    return os.environ.get(PLACE_VARIABLE, "a Space" if os.environ.get("SPACE_ID") else "another machine")[:100]


def _this_machine() -> str:
    """A Space gets a new host name at each restart."""
    return os.environ.get("SPACE_ID") or socket.gethostname()
