"""Keeps two machines from training one run at once. A Start leaves a claim in the private repo, until it ends."""

import time
from pathlib import Path

from nanogpt.errors import UserError
from nanogpt.hub.push import commit_private
from nanogpt.hub.remote import Remote, ensure_private_repo
from nanogpt.store import checkpoint, inventory, last_start, lock
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.run import RunFolder

LEASE_SECONDS = 300.0  # a Start pushes about once a minute, so one that is silent for this long is taken to be dead


class TrainedElsewhere(UserError):
    def __init__(self, repo: str, where: str) -> None:
        super().__init__(
            f"The run in {repo} is being trained {where}, so the two copies would part. No step was taken here. "
            "Stop it there, and start again."
        )


def seconds_in_doubt(run: RunFolder, remote: Remote) -> float:
    """How long it takes to know whether another machine's claim is alive. Raises if one on this machine is."""
    claim = last_start.parse(remote.private.read(last_start.FILE)).claim if remote.private else None
    if claim is None:
        return 0
    if claim.machine == last_start.this_machine():
        holder = lock.holder(RunFolder(Path(claim.folder))) if claim.folder != str(run.folder) else None
        if holder and holder.start_id == claim.start_id:
            raise TrainedElsewhere(remote.model.id, f"in {claim.folder}")
        return 0
    silence = time.time() - max(repo.modified for repo in remote.repos)
    return min(LEASE_SECONDS, max(0, LEASE_SECONDS - silence))


def take(run: RunFolder, remote: Remote, current: Checkpoint) -> None:
    """This also shows, before any GPU time is spent, that the private repo can be written to."""
    remote = ensure_private_repo(remote, current)
    with checkpoint.scratch(run, "save") as folder:
        last_start.write(run, folder, None)
        commit_private(remote, inventory.named(folder, [last_start.FILE]), f"Started at step {current.record.step:,}")
