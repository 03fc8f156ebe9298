"""Lets one Start at a time train a run.

The system frees the lock when its process dies. `filelock` closes it in a forked child, so a worker that outlives
its parent does not keep the run locked.
"""

import os
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from nanogpt.errors import UserError
from nanogpt.store import checkpoint
from nanogpt.store.live import Holder
from nanogpt.store.run import RunFolder


class Busy(UserError):
    pass


@contextmanager
def hold(run: RunFolder, who: str) -> Iterator[Holder]:
    run.check_no_links()
    me = Holder(start_id=uuid.uuid4().hex[:12], who=who or f"process {os.getpid()} on {socket.gethostname()}")
    lock = FileLock(run.live.lock_file, blocking=False, thread_local=False)  # any thread may end a Start
    with _guard(run):
        try:
            lock.acquire()
        except Timeout:
            by = other.who if (other := run.live.holder.read()) else "another process"
            raise Busy(f"{run.name} is already being trained by {by}. Watch, or stop it there.") from None
        run.live.holder.write(me)
    try:
        yield me
    finally:
        lock.release()


@contextmanager
def new_run(run: RunFolder) -> Iterator[Holder]:
    """Hold a run that does not exist yet. If making it fails, the folder that was made for it goes too."""
    existed = run.folder.exists()
    with hold(run, "") as me:
        if checkpoint.folders(run):
            raise UserError(f"There is a run called {run.name} already. Choose another name.")
        try:
            yield me
        except BaseException:
            if not existed:
                shutil.rmtree(run.folder, ignore_errors=True)
            raise


def holder(run: RunFolder) -> Holder | None:
    if not run.live.lock_file.exists():
        return None
    try:
        with _guard(run), FileLock(run.live.lock_file, blocking=False):
            return None
    except Timeout:
        return run.live.holder.read() or Holder(start_id="", who="another process")
    except OSError:  # a read-only folder
        return None


def _guard(run: RunFolder) -> FileLock:
    """A lock can be tested only by taking it. This second one keeps others from mistaking that test for a Start."""
    return FileLock(run.live.lock_guard_file, poll_interval=0.002)
