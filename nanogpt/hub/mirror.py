"""Pushes new checkpoints to the Hub from a background thread, so that an outage never stops training."""

import threading
from contextlib import suppress
from typing import Any

from huggingface_hub import get_token
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, stop_after_delay, wait_chain, wait_fixed

from nanogpt.errors import Unreachable, UserError, explain
from nanogpt.hub import history
from nanogpt.hub import push as pushing
from nanogpt.hub.choice import Diverged, require_not_behind
from nanogpt.hub.push import CardWriter
from nanogpt.hub.remote import Remote, account, peek
from nanogpt.store import lock
from nanogpt.store.live import Activity, HubStatus
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder

PUSH_INTERVAL = 60.0  # seconds; the Hub allows only a few hundred commits an hour
RETRY_WAITS = (1, 2, 4, 8, 15, 30, 60)  # seconds; the last repeats
LAST_ATTEMPTS = 5  # once training has ended, or as many as begin within
LAST_SECONDS = 30.0
CHECK_SECONDS = 5.0  # how long a chunk waits for a look at the repo


def has_token() -> bool:
    """Without one, a run that exists goes on without its mirror."""
    return get_token() is not None


def update_status(run: RunFolder, repo: str, **changes: object) -> None:
    old = run.live.hub.read()
    base = old if old and old.repo == repo else HubStatus(repo=repo)
    run.live.hub.write(base.model_copy(update=changes))


def note_seen(run: RunFolder, remote: Remote) -> None:
    """Put what the Hub was found to hold into the live status."""
    if record := remote.record:
        repo, is_public = remote.model.id, not remote.model.is_private
        update_status(run, repo, step=record.step, is_public=is_public, problem=None, diverged=False)
        warning = history.unasked_exposure(remote)
        with suppress(UserError):
            if warning and repo.partition("/")[0] == account():
                update_status(run, repo, exposure=warning, is_outdated=True)
        if remote.private and history.FILE in remote.private.files:  # a push finds out whether that still holds
            update_status(run, repo, is_outdated=True)


def push(run: RunFolder, repo: str, write_card: CardWriter, ending: Activity | None = None) -> None:
    """One attempt, whose outcome goes into the live status."""
    is_last = bool(ending) or not lock.holder(run)
    try:
        pushed = pushing.push(run, repo, write_card, ending)
    except Exception as error:
        update_status(run, repo, problem=explain(error), diverged=isinstance(error, Diverged))
        raise
    settled = {"problem": None, "diverged": False, "is_outdated": False} | ({"owes_push": False} if is_last else {})
    update_status(run, repo, **pushed._asdict(), **settled)


class Mirror:
    def __init__(self, run: RunFolder, repo: str, write_card: CardWriter) -> None:
        self.run, self.repo, self._write_card = run, repo, write_card
        self.problem: str | None = None  # why the last push failed
        self._is_outage = False
        self._ending: Activity | None = None
        self._pending, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._loop, name="hub mirror", daemon=True)
        self._thread.start()

    def offer(self) -> None:
        """Tell the thread that there is a new checkpoint."""
        self._pending.set()

    def check(self, record: Record) -> None:
        """Raise if another machine has pushed to the repo, so that no GPU time goes into a copy that has parted."""
        try:
            on_hub = None if self._is_outage else peek(self.repo, CHECK_SECONDS).record
        except UserError:
            return  # the next push reports it
        require_not_behind(self.repo, record, on_hub)

    def close(self, ending: Activity) -> None:
        """Push at once, with the Start's ending, and wait until that has worked or has been given up."""
        self._ending = ending
        self._closing.set()
        self._pending.set()
        self._thread.join()

    def _loop(self) -> None:
        def push_unless_closing() -> None:
            if not self._closing.is_set():
                self._push()

        while not self._closing.is_set():
            self._pending.wait()
            self._pending.clear()
            _retrying(sleep=self._closing.wait)(push_unless_closing)
            self._closing.wait(PUSH_INTERVAL)
        _retrying(stop=stop_after_attempt(LAST_ATTEMPTS) | stop_after_delay(LAST_SECONDS))(self._push)

    def _push(self) -> None:
        """Raises only a failure that is worth retrying."""
        try:
            push(self.run, self.repo, self._write_card, self._ending)
            self.problem, self._is_outage = None, False
        except Exception as error:
            self.problem, self._is_outage = explain(error), isinstance(error, Unreachable)
            if self._is_outage:
                raise


def _retrying(**options: Any) -> Retrying:
    wait = wait_chain(*map(wait_fixed, RETRY_WAITS))
    return Retrying(
        retry=retry_if_exception_type(Unreachable), wait=wait, retry_error_callback=lambda _: None, **options
    )
