"""Makes up for an outage of the Hub with no click and no GPU: restores the page, and repeats failed pushes."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from nanogpt.api import Run
from nanogpt.errors import Unreachable, UserError, explain
from nanogpt.io.hub_client import hub, hub_errors
from nanogpt.runner.request import TrainRequest
from nanogpt.runner.resume import fetch, push_again
from nanogpt.store import checkpoint, lock
from nanogpt.store.run import RunFolder

RETRY_SECONDS = 20.0
PROBE_SECONDS = 10.0


class HubSync:
    """Its thread works only while it holds `working`, as a Start does, so no worker is forked in the middle of it.

    The probe alone runs outside, so that a Hub that hangs does not hold up a Start. It takes only the lock of the
    client's connection pool, which `hub_client` keeps a forked child from touching.
    """

    def __init__(self, default_run: Run, working: threading.Lock, reopen: Callable[[], bool]) -> None:
        """`reopen` follows the fetch of the default run, and returns whether the Hub answered."""
        self._default_run, self._working, self._reopen = default_run, working, reopen
        self._fetch_request: TrainRequest | None = None  # until the Hub has answered it
        self._fetch_problem: str | None = None
        self._watched: frozenset[RunFolder] = frozenset()
        self.is_busy = False

    def launch(self, fetch_request: TrainRequest | None) -> None:
        """Fetch the default run, if it may have a repo, and start the thread."""
        if fetch_request:
            self._fetch_request = fetch_request
            self.watch(self._default_run.files)
            self._fetch()
        else:
            self._reopen()
        threading.Thread(target=self._loop, name="hub sync", daemon=True).start()

    def watch(self, run: RunFolder) -> None:
        """Only a run that was opened or trained on this page is pushed."""
        self._watched |= {run}

    def watch_if_outdated(self, run: RunFolder) -> None:
        """Looking at a run is reason enough to move its private files out of its model repo."""
        if (note := run.live.hub.read()) and note.is_outdated:
            self.watch(run)

    def watches(self, run: RunFolder) -> bool:
        return run in self._watched

    def fetch_problem(self, run: Run) -> str | None:
        """Why it is unknown whether the run exists, if the disk does not have it."""
        is_unknown = run.path == self._default_run.path and not checkpoint.folders(run.files)
        return self._fetch_problem if is_unknown else None

    @property
    def is_waiting(self) -> bool:
        """Whether the fetch will be tried again."""
        return self._fetch_request is not None

    def _loop(self) -> None:
        while True:
            time.sleep(RETRY_SECONDS)
            self.catch_up()

    def catch_up(self) -> None:
        if request := self._fetch_request:
            self._attempt(request.overrides.get("hub", request.default_hub), self._fetch)
        for run in self._watched:
            with suppress(UserError):  # the run has been replaced by one that cannot be opened
                if repo := _repo_behind(run):
                    self._attempt(repo, partial(push_again, run, repo))

    def _attempt(self, repo: str, job: Callable[[], None]) -> None:
        if self._working.locked() or not _answers(repo) or not self._working.acquire(blocking=False):
            return
        self.is_busy = True
        try:
            with suppress(Exception):  # a failed push is in the run's live status, and is tried again
                job()
        finally:
            self._working.release()
            self.is_busy = False

    def _fetch(self) -> None:
        assert self._fetch_request is not None
        try:
            hub_answered, problem = fetch(self._fetch_request), None
        except UserError as error:
            hub_answered, problem = not isinstance(error, Unreachable), explain(error)
        hub_answered &= self._reopen()
        self._fetch_problem = problem  # only now, so that the page never offers Start on the default run in between
        if hub_answered:
            self._fetch_request = None


def _repo_behind(run: RunFolder) -> str | None:
    """The run's repo, if it lacks something that a push can give it."""
    current, note = checkpoint.latest(run), run.live.hub.read()
    if not (current and note) or note.repo != current.record.settings.hub or note.diverged or lock.holder(run):
        return None
    return note.repo if note.problem or note.is_outdated or note.step != current.record.step else None


def _answers(repo: str) -> bool:
    try:
        with hub_errors(repo):
            hub().model_info(repo, expand=["sha"], timeout=PROBE_SECONDS)
    except Exception as error:
        return not isinstance(error, Unreachable)
    return True
