"""What all tabs share: the selected run, and the thread that makes up for an outage of the Hub with no click."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from huggingface_hub import get_token

from nanogpt import api
from nanogpt.api import Run, hub
from nanogpt.api.planning import Backend, Doctor, NoDefaultData
from nanogpt.api.values import Controls, Ended, Listing, Notice, Status
from nanogpt.config.files import from_variables
from nanogpt.config.settings import FINEWEB_EDU, typed
from nanogpt.errors import Unreachable, UserError, explain
from nanogpt.web import access
from nanogpt.web.visitors import PublicPlayground

PROBE_SECONDS = 5  # the page waits for this check of the default data
SYNC_PROBE_SECONDS = 10  # and a retry for its check of the Hub
SYNC_WAIT_SECONDS = 15  # a click waits this long for an exchange with the Hub to end
RETRY_SECONDS = 20.0
LIST_SECONDS = 120  # a search takes a request for each repo, and the Hub limits those
_KNOWN_TO_HUB = {"state", "step", "total_steps", "tokens", "val_bits_per_byte", "hub_repo", "hub_step"}


class AppState:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.controls = backend, Controls()
        variables = {name: access.variable(name) for name in os.environ if name.startswith("NANOGPT_")}
        is_copy = "NANOGPT_RUN" in access.ignored_variables()
        name = os.environ["SPACE_ID"].partition("/")[2] if is_copy else api.DEFAULT_NAME
        self.default_run = self.run = Run(variables.get("NANOGPT_RUN") or name[:64].rstrip("._-"))
        self.defaults = typed(from_variables(variables))
        if self.defaults.get("data") == FINEWEB_EDU:
            del self.defaults["data"]
        self.doctor: Doctor | None = None  # the latest check
        self.ending: Ended | None = None  # of the latest Start or check, until another run is selected
        self.spent: dict[str, float] = {}  # the most device time that was shown, by the run's id
        self.notices: list[str] = []  # from the creation of the selected run, until it is started
        self.reopen_problem: str | None = None  # why the run last trained is not the selected one
        self.is_fetch_due = False  # the default run's, until the Hub has answered it
        self.watched: set[str] = set()  # only a run that was opened or trained on this page is pushed
        self.seen: set[str] = set()  # runs that have been on the disk since the launch
        self.viewed_at = -math.inf  # by an owner. While nobody looks, the Hub is not asked for news.
        self.run_list, self.public_playground = RunList(), PublicPlayground(self.working)
        self._fetch_problem: str | None = None
        self._no_default_data: str | None = None
        self._is_chosen = False  # by a user, since the launch
        self._is_syncing = False
        # A forked worker inherits every lock that a thread holds, so nothing heavy may run beside a Start.
        self._working = threading.Lock()

    def request(self, run: Run, who: str) -> dict[str, Any]:
        """What `Run.events` and `Run.fetch` are told, unless a click says more."""
        overrides = self.defaults if run.name == self.default_run.name else {}
        return {"overrides": overrides, "default_hub": _default_hub(run.name), "who": f"{who}, on the page"}

    def repo_for(self, run: Run) -> str | None:
        """The one that a Start gives it, if it has none."""
        return self.request(run, "")["overrides"].get("hub", _default_hub(run.name))

    def open(self, run: Run, who: str, **details: Any) -> None:
        """Create the run or sync it with the Hub, and select it, without training."""
        with self.working():
            *events, ending = run.events(self.backend, Controls(), **self.request(run, who) | details, until_step=0)
            if isinstance(ending, Ended) and ending.state == "failed":
                raise ending.error if isinstance(ending.error, UserError) else UserError(ending.message)
            self.select(run)
            self.notices = [event.message for event in events if isinstance(event, Notice)]
            self.spent.clear()  # the Hub's copy may have replaced a longer one
            self.watched.add(run.name)

    def select(self, run: Run, *, is_chosen: bool = True) -> None:
        """Looking at a run is reason enough to move its private files out of its model repo."""
        if run.name != self.run.name:
            self.ending, self.controls.steps_per_request = None, None
        self.run, self.notices, self.reopen_problem = run, [], None
        self._is_chosen |= is_chosen
        if (note := run.live().hub) and note.is_outdated:
            self.watched.add(run.name)

    @property
    def is_checking(self) -> bool:
        return self.doctor is not None and self.doctor.diagnosis is None

    @contextmanager
    def working(self) -> Iterator[None]:
        if not self._working.acquire(timeout=SYNC_WAIT_SECONDS if self._is_syncing else 0):
            if self._is_syncing:
                raise UserError("The Hub is back, and a run is being synced with it. Try again shortly.")
            if self.is_checking:
                raise UserError("A check is under way. Wait for its report, or press Stop.")
            if who := self.run.live().trained_by:
                raise UserError(f"{self.run.name} is already being trained by {who}. Watch, or stop it there.")
            raise UserError("Another run is being set up. Try again shortly.")
        try:
            yield
        finally:
            self._working.release()

    def status(self, run: Run) -> Status:
        """A run that the Hub may hold is never called new. It then has no `checkpoint`."""
        facts = run.status()
        if facts.state != "new":
            self.seen.add(run.name)
        elif self.fetch_problem(run):
            return facts.model_copy(update={"state": "failed"})
        elif run.name in self.seen and (repo := self.repo_for(run)):  # it was deleted, but Start would look there
            listing = self.run_list.read()
            if kept := next((each for each in listing.runs if each.hub_repo == repo), None):
                return Status(run=run.name, live_step=kept.step, **kept.model_dump(include=_KNOWN_TO_HUB))
            if listing.hub_problem:
                return Status(run=run.name, state="failed", hub_repo=repo)
        return facts

    @property
    def problem(self) -> str | None:
        """A failure that no run's folder records, because the run could not be made or fetched."""
        ending = self.ending
        if ending and ending.state == "failed" and not (self.run.is_on_disk or isinstance(ending.error, NoDefaultData)):
            return ending.message
        return self.fetch_problem(self.run)

    def fetch_problem(self, run: Run) -> str | None:
        """Why it is unknown whether the run exists, if the disk does not have it."""
        return self._fetch_problem if run.name == self.default_run.name and not run.is_on_disk else None

    def probe_default_data(self) -> None:
        if self._needs_default_data:
            try:
                hub.probe(FINEWEB_EDU.partition(":")[0], PROBE_SECONDS, is_dataset=True)
                self._no_default_data = None
            except UserError as error:
                self._no_default_data = error.problem.text

    @property
    def no_default_data(self) -> str | None:
        """Why the selected run, which does not exist yet, cannot have FineWeb-Edu."""
        error = self.ending and self.ending.error
        reason = error.reason if isinstance(error, NoDefaultData) else self._no_default_data
        return reason if self._needs_default_data else None

    @property
    def _needs_default_data(self) -> bool:
        is_default = self.run.name == self.default_run.name and "data" not in self.defaults
        return is_default and not self.run.is_on_disk and self.status(self.run).state in ("new", "running")

    def restore_from_hub(self) -> None:
        """At launch, so that the page shows the true state even though a restart has wiped the disk."""
        if self.repo_for(self.default_run):
            self.watched.add(self.default_run.name)
            self._fetch()
        else:
            self._reopen()
        self.public_playground.sync()
        threading.Thread(target=self._keep_in_sync, name="hub sync", daemon=True).start()

    def _keep_in_sync(self) -> None:
        while True:
            time.sleep(RETRY_SECONDS)
            self.catch_up()
            self.follow_elsewhere()
            self.public_playground.catch_up()

    def catch_up(self) -> None:
        """Repeat a fetch or a push that failed. That takes no GPU."""
        if self.is_fetch_due and (repo := self.repo_for(self.default_run)):
            self._attempt(repo, self._fetch)
        for run in map(Run, self.watched.copy()):
            with suppress(UserError):  # the run has been replaced by one that cannot be opened
                if repo := run.repo_behind():
                    self._attempt(repo, partial(run.push, repo))

    def follow_elsewhere(self) -> None:
        """See whether another machine trains the selected run, and fetch its work once it has ended."""
        run, record = self.run, None
        with suppress(UserError, OSError):
            record = run.record()

        def follow() -> None:
            if run.look_at_hub() and not run.status().training_on:
                run.fetch(who="the app")

        if record and record.settings.hub and time.monotonic() - self.viewed_at < RETRY_SECONDS:
            self._attempt(record.settings.hub, follow)

    def push_soon(self, run: Run) -> None:
        """Now, if the Hub answers and nothing else is under way."""
        self.watched.add(run.name)
        self.catch_up()

    def _attempt(self, repo: str, job: Callable[[], None]) -> None:
        """It holds `_working`, as a Start does, so no worker is forked in the middle of it.

        The probe alone runs outside, so that a Hub that hangs does not hold up a Start. It takes only the lock of the
        client's connection pool, which a forked child is kept from touching.
        """
        if self._working.locked() or not _answers(repo) or not self._working.acquire(blocking=False):
            return
        self._is_syncing = True
        try:
            with suppress(Exception):  # a failed push is in the run's live status, and is tried again
                job()
        finally:
            self._working.release()
            self._is_syncing = False

    def _fetch(self) -> None:
        run, overrides = self.default_run, {key: value for key, value in self.defaults.items() if key == "hub"}
        try:
            hub_answered, problem = run.fetch(**self.request(run, "the app") | {"overrides": overrides}), None
        except UserError as error:
            hub_answered, problem = not isinstance(error, Unreachable), explain(error)
        hub_answered &= self._reopen()
        # Only now, so that the page never offers Start on the default run in between.
        self._fetch_problem, self.is_fetch_due = problem, not hub_answered

    def _reopen(self) -> bool:
        """Select the run that was trained last, unless a user has chosen one. Returns whether the Hub answered.

        Visitors see the selected run. So of the owner's repos, only those that are named as a Space names them count.
        """
        if self._is_chosen or (os.environ.get("NANOGPT_RUN") and not access.is_space()):
            return True
        is_mirrored = _default_hub(self.default_run.name) is not None
        listing = api.list_runs(with_hub=is_mirrored)
        ours = (
            each
            for each in listing.runs
            if not is_mirrored or each.run == self.default_run.name or each.hub_repo == _default_hub(each.run)
        )
        try:
            if last := next((each for each in ours if not each.problem), None):
                self.select(Run(last.run) if last.is_on_disk else Run.open(last.hub_repo or last.run), is_chosen=False)
        except (UserError, OSError) as error:
            self.reopen_problem = explain(error)
            return not isinstance(error, Unreachable)
        self.reopen_problem = listing.hub_problem
        return listing.hub_problem is None


class RunList:
    """The runs, for a page that asks every second: the disk is read each time, and the Hub only now and then."""

    def __init__(self) -> None:
        self._searching = threading.Lock()
        self._found, self._names_on_disk, self._expires = Listing([]), set[str](), 0.0

    def expire(self) -> None:
        """The next `read` asks the Hub."""
        with self._searching:
            self._expires = 0.0

    def read(self) -> Listing:
        with self._searching:
            on_disk = {entry.summary.run: entry for entry in api.list_runs(with_hub=False).entries}
            if time.monotonic() > self._expires or on_disk.keys() != self._names_on_disk:
                self._found = api.list_runs()
                self._names_on_disk, self._expires = set(on_disk), time.monotonic() + LIST_SECONDS
            return replace(self._found, entries=[on_disk.get(each.summary.run, each) for each in self._found.entries])


def _default_hub(name: str) -> str | None:
    return f"{access.space_owner()}/nanogpt-{name}" if access.is_space() and get_token() else None


def _answers(repo: str) -> bool:
    try:
        hub.probe(repo, SYNC_PROBE_SECONDS)
    except Exception as error:
        return not isinstance(error, Unreachable)
    return True
