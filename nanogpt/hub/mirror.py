"""Pushes new checkpoints to the Hub from a background thread, so that an outage never stops training."""

import threading
from typing import Any

from huggingface_hub import get_token
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed

from nanogpt.errors import Unreachable, explain
from nanogpt.hub import repos as hub
from nanogpt.store.live import Activity, HubStatus
from nanogpt.store.run import RunFolder

PUSH_INTERVAL = 60.0  # seconds; the Hub allows only a few hundred commits an hour
RETRY_WAITS = (1, 2, 4, 8, 15, 30, 60)  # seconds; the last repeats
LAST_ATTEMPTS = 5  # once training has ended


def has_token() -> bool:
    """Without one, a run that exists goes on without its mirror."""
    return get_token() is not None


def update_status(run: RunFolder, repo: str, **changes: object) -> None:
    old = run.live.hub.read()
    base = old if old and old.repo == repo else HubStatus(repo=repo)
    run.live.hub.write(base.model_copy(update={"problem": None, "diverged": False} | changes))


def push(run: RunFolder, repo: str, write_card: hub.CardWriter, ending: Activity | None = None) -> None:
    """One attempt, whose outcome goes into the live status."""
    try:
        record, remote = hub.push(run, repo, write_card, ending)
    except Exception as error:
        update_status(run, repo, problem=explain(error), diverged=isinstance(error, hub.Diverged))
        raise
    update_status(run, repo, step=record.step, is_public=not remote.is_private)


class Mirror:
    def __init__(self, run: RunFolder, repo: str, write_card: hub.CardWriter) -> None:
        self.run, self.repo, self._write_card = run, repo, write_card
        self.problem: str | None = None  # why the last push failed
        self._ending: Activity | None = None
        self._pending, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._loop, name="hub mirror", daemon=True)
        self._thread.start()

    def offer(self) -> None:
        """Tell the thread that there is a new checkpoint."""
        self._pending.set()

    def close(self, ending: Activity) -> None:
        """Push at once, with the Start's ending, and wait until that has worked or has failed `LAST_ATTEMPTS` times."""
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
        _retrying(stop=stop_after_attempt(LAST_ATTEMPTS))(self._push)

    def _push(self) -> None:
        """Raises only a failure that is worth retrying."""
        try:
            push(self.run, self.repo, self._write_card, self._ending)
            self.problem = None
        except Exception as error:
            self.problem = explain(error)
            if isinstance(error, Unreachable):
                raise


def _retrying(**options: Any) -> Retrying:
    wait = wait_chain(*map(wait_fixed, RETRY_WAITS))
    return Retrying(
        retry=retry_if_exception_type(Unreachable), wait=wait, retry_error_callback=lambda _: None, **options
    )
