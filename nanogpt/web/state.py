"""What all tabs share: the selected run, the slider, and the one Start or check that may be under way."""

import os
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from huggingface_hub import get_token

from nanogpt.api import Run
from nanogpt.backends.events import Controls, Ended, Event, Notice
from nanogpt.backends.local import Backend
from nanogpt.config.files import from_variables
from nanogpt.config.settings import FINEWEB_EDU, SAMPLE, typed
from nanogpt.errors import Unreachable, UserError, explain
from nanogpt.hub import catalog
from nanogpt.io.hub_client import hub, hub_errors
from nanogpt.runner.create import NoDefaultData
from nanogpt.runner.doctor import Doctor
from nanogpt.runner.request import TrainRequest
from nanogpt.store import checkpoint, lock
from nanogpt.store.run import DEFAULT_NAME
from nanogpt.store.status import Status
from nanogpt.web import access
from nanogpt.web.exports import Export
from nanogpt.web.hub_sync import HubSync
from nanogpt.web.public_playground import PublicPlayground
from nanogpt.web.relay import Relay
from nanogpt.web.run_list import RunList
from nanogpt.web.timing import Quotas, SpentTime

PROBE_SECONDS = 5  # the page waits for this check of the default data
SYNC_WAIT_SECONDS = 15  # a click waits this long for an exchange with the Hub to end
_KNOWN_TO_HUB = {"state", "step", "total_steps", "tokens", "val_bits_per_byte", "hub_repo", "hub_step"}
_TAB_LEFT = "Paused, because the tab that pressed Start was closed or offline."
_CALLER_LEFT = "Paused, because the program that started it stopped calling."


class Driver(NamedTuple):
    """Whose events advance a Start, and so whose quota it spends."""

    who: str
    tab: str | None = None  # None for a caller of /train


class AppState:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.kind = backend, backend.kind("auto")
        variables = {name: access.variable(name) for name in os.environ if name.startswith("NANOGPT_")}
        name = os.environ["SPACE_ID"].partition("/")[2] if "NANOGPT_RUN" in access.ignored_variables() else DEFAULT_NAME
        self.default_run = self.run = Run(variables.get("NANOGPT_RUN") or name[:64].rstrip("._-"))
        self.defaults = typed(from_variables(variables))
        if self.defaults.get("data") == FINEWEB_EDU:
            del self.defaults["data"]
        self.controls = Controls()
        self.relay: Relay | None = None
        self.doctor: Doctor | None = None  # the latest check
        self.export: Export | None = None  # the latest on the Download tab
        self.driver: Driver | None = None
        self.spent = SpentTime()
        self.quotas = Quotas()
        self.run_list = RunList()
        self.notices: list[str] = []  # from the creation of the selected run, until it is started
        self.reopen_problem: str | None = None  # why the run last trained is not the selected one
        self._is_chosen = False  # by a user, since the launch
        self._no_default_data: str | None = None
        self._seen: set[str] = set()  # runs that have been on the disk since the launch
        # A forked worker inherits every lock that a thread holds, so nothing heavy may run beside a Start.
        self._working = threading.Lock()
        self.hub_sync = HubSync(self.default_run, self._working, self._reopen)
        self.public_playground = PublicPlayground(self.working)

    def request_defaults(self, run: Run, who: str) -> dict[str, Any]:
        return {
            "overrides": self.defaults if run.path == self.default_run.path else {},
            "default_hub": self._default_hub(run.name),
            "who": f"{who}, on the page",
        }

    @staticmethod
    def _default_hub(name: str) -> str | None:
        return f"{access.space_owner()}/nanogpt-{name}" if access.is_space() and get_token() else None

    def start(self, run: Run, who: str, tab: str | None = None, *, with_sample: bool = False, **details: Any) -> Relay:
        """`details` are fields of `TrainRequest`."""
        request = self.request_defaults(run, who) | details
        if with_sample and self.no_default_data:
            request["overrides"] = request["overrides"] | {"data": SAMPLE}
        events = run.events(self.backend, self.controls, **request)
        explain_pause = partial(run.files.live.request_stop, _CALLER_LEFT if tab is None else _TAB_LEFT)
        relay = self._begin_relay(events, self.controls, Driver(who, tab), explain_pause)
        self.quotas.started_by[run.name] = who
        self._show(run)
        self.hub_sync.watch(run.files)
        return relay

    def check(self, who: str, tab: str) -> Relay:
        """Like a Start, it has the GPU to itself and is carried from event to event."""
        doctor = Doctor(self.backend)
        relay = self._begin_relay(doctor.events(), doctor.controls, Driver(who, tab))
        self.doctor = doctor
        return relay

    def _begin_relay(
        self,
        events: Generator[Event, None, None],
        controls: Controls,
        driver: Driver,
        on_abandoned: Callable[[], None] = lambda: None,
    ) -> Relay:
        self._begin_work()
        try:
            self.relay = Relay(events, controls, self._working.release, on_abandoned, may_return=driver.tab is not None)
        except BaseException:
            self._working.release()
            raise
        self.driver = driver
        return self.relay

    @property
    def waits_for_tab(self) -> bool:
        return bool(self.relay and self.relay.is_stalled and self.driver and self.driver.tab is not None)

    @property
    def is_checking(self) -> bool:
        return self.doctor is not None and self.doctor.diagnosis is None

    def stop(self, reason: str = "") -> None:
        if self.doctor:
            self.doctor.stop()
        for run in (self.run, self.default_run):
            if lock.holder(run.files):
                run.files.live.request_stop(reason)
        if self.relay:
            self.relay.shorten_grace()

    def open(self, run: Run, who: str, **details: Any) -> None:
        """Create the run or sync it with the Hub, and select it, without training."""
        request = self.request_defaults(run, who) | details
        with self.working():
            *events, ending = run.events(self.backend, Controls(), **request, until_step=0)
            if isinstance(ending, Ended) and ending.state == "failed":
                raise ending.error if isinstance(ending.error, UserError) else UserError(ending.message)
            self.select(run)
            self.notices = [event.message for event in events if isinstance(event, Notice)]
            self.spent = SpentTime()  # the Hub's copy may have replaced a longer one
            self.hub_sync.watch(run.files)

    def select(self, run: Run) -> None:
        if run.path != self.run.path:
            self.relay, self.controls.steps_per_request = None, None
        self._show(run)
        self.hub_sync.watch_if_outdated(run.files)

    def _show(self, run: Run) -> None:
        self.run, self.notices, self.reopen_problem, self._is_chosen = run, [], None, True

    @contextmanager
    def working(self) -> Iterator[None]:
        self._begin_work()
        try:
            yield
        finally:
            self._working.release()

    def _begin_work(self) -> None:
        if not self._working.acquire(timeout=SYNC_WAIT_SECONDS if self.hub_sync.is_busy else 0):
            if self.hub_sync.is_busy:
                raise UserError("The Hub is back, and a run is being synced with it. Try again shortly.")
            if self.is_checking:
                raise UserError("A check is under way. Wait for its report, or press Stop.")
            holder = lock.holder(self.run.files)
            raise (
                lock.busy(self.run.files, holder)
                if holder
                else UserError("Another run is being set up. Try again shortly.")
            )

    def restore_from_hub(self) -> None:
        """At launch, so that the page shows the true state even though a restart has wiped the disk."""
        request = self.request_defaults(self.default_run, "the app")
        request["overrides"] = {"hub": self.defaults["hub"]} if "hub" in self.defaults else {}
        has_repo = request["default_hub"] or request["overrides"].get("hub")
        self.hub_sync.launch(TrainRequest(self.default_run.files, **request) if has_repo else None)
        self.public_playground.launch()

    def _reopen(self) -> bool:
        """Select the run that was trained last, unless a user has chosen one. Returns whether the Hub answered.

        Visitors see the selected run. So of the owner's repos, only those that are named as a Space names them count.
        """
        if self._is_chosen or (os.environ.get("NANOGPT_RUN") and not access.is_space()):
            return True
        is_mirrored = self._default_hub(self.default_run.name) is not None
        listing = catalog.list_runs(with_hub=is_mirrored)
        ours = (
            each
            for each in listing.runs
            if not is_mirrored or each.run == self.default_run.name or each.hub_repo == self._default_hub(each.run)
        )
        self.reopen_problem = listing.hub_problem
        try:
            if last := next((each for each in ours if not each.problem), None):
                self.run = Run(last.run if last.is_on_disk else catalog.open_run(last.hub_repo or last.run).name)
                self.hub_sync.watch_if_outdated(self.run.files)
        except (UserError, OSError) as error:
            self.reopen_problem = explain(error)
            return not isinstance(error, Unreachable)
        return listing.hub_problem is None

    def status(self, run: Run) -> Status:
        """A run that the Hub may hold is never called new."""
        facts = run.status()
        if facts.state != "new":
            self._seen.add(run.name)
        elif self.hub_sync.fetch_problem(run):
            return facts.model_copy(update={"state": "failed"})
        elif run.name in self._seen:
            return self._after_deletion(run)
        return facts

    def note_deletion(self, name: str) -> None:
        self._seen.add(name)
        self.run_list.expire()

    def _after_deletion(self, run: Run) -> Status:
        """What Start would find on the Hub. It has no `checkpoint`."""
        request = self.request_defaults(run, "")
        if not (repo := request["overrides"].get("hub", request["default_hub"])):
            return Status(run=run.name)
        listing = self.run_list.read()
        if kept := next((each for each in listing.runs if each.hub_repo == repo), None):
            return Status(run=run.name, live_step=kept.step, **kept.model_dump(include=_KNOWN_TO_HUB))
        return Status(run=run.name, state="failed", hub_repo=repo) if listing.hub_problem else Status(run=run.name)

    def probe_default_data(self) -> None:
        if self._needs_default_data:
            try:
                with hub_errors("FineWeb-Edu"):
                    hub().dataset_info(FINEWEB_EDU.partition(":")[0], expand=["sha"], timeout=PROBE_SECONDS)
                self._no_default_data = None
            except UserError as error:
                self._no_default_data = str(error).partition(" Check the name")[0]

    @property
    def _needs_default_data(self) -> bool:
        return (
            self.run.path == self.default_run.path
            and "data" not in self.defaults
            and not checkpoint.folders(self.run.files)
            and self.status(self.run).state in ("new", "running")
        )

    @property
    def no_default_data(self) -> str | None:
        """Why the selected run, which does not exist yet, cannot have FineWeb-Edu."""
        error = self.relay.ending.error if self.relay and self.relay.ending else None
        reason = error.reason if isinstance(error, NoDefaultData) else self._no_default_data
        return reason if self._needs_default_data else None

    @property
    def problem(self) -> str | None:
        """A failure that no run's folder records, because the run could not be made or fetched."""
        ending = self.relay.ending if self.relay else None
        is_unrecorded = ending and ending.state == "failed" and not checkpoint.folders(self.run.files)
        if ending and is_unrecorded and not isinstance(ending.error, NoDefaultData):
            return ending.message
        return self.hub_sync.fetch_problem(self.run)
