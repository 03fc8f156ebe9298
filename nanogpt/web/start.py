"""From a click on Start, or a call of /train, to `Run.events`.

A visitor's token is fixed for one Gradio event, and expires. So the click only makes a `Relay`, and gets a ticket. Each
ticket sets off one event, which advances the relay while its token is fresh, and then gets the next ticket.
"""

import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import gradio as gr

from nanogpt.api import Run, local_runs
from nanogpt.api.planning import Doctor, More, can_grow, default_more, may_grow
from nanogpt.api.values import Activity, Controls, Ended, Errand, Event, HandOver, Notice, Saved, Status
from nanogpt.config.settings import SAMPLE
from nanogpt.errors import Unreachable, UserError
from nanogpt.web.access import authorized_user, for_owner, require_authorized
from nanogpt.web.markup import toasting, toasts
from nanogpt.web.refresh import CONCURRENT, DIRECT
from nanogpt.web.state import AppState
from nanogpt.web.wording import NO_MODEL

GRACE_SECONDS = 10.0  # with no event to drive it for this long, the run is freed
RETURN_SECONDS = 30.0  # the same for a browser tab, which may be reloading or offline
STALL_SECONDS = 3.0  # much longer than a hand-over takes
ON_SAMPLE, ON_FINEWEB = "The built-in sample", "Try FineWeb-Edu again"
HOW_MUCH = "Type a time, such as 90s or 5m, or a number of steps."
_TAB_LEFT = "Paused, because the tab that pressed Start was closed or offline."
_CALLER_LEFT = "Paused, because the program that started it stopped calling."


class Driver(NamedTuple):
    """Whose events advance a Start, and so whose quota it spends."""

    who: str
    tab: str | None = None  # None for a caller of /train


class Starts:
    """The one Start or check that may be under way."""

    def __init__(self, app: AppState) -> None:
        self.app = app
        self.relay: Relay | None = None
        self.started_by: dict[str, str] = {}  # by the run's name; a Start before the launch counts as anyone's
        self._last_asked: dict[str, Activity] = {}  # by account; it outlasts the run's next activity, and its deletion

    def connect(self, parts: dict[str, Any], tab: Any, spare_ticket: Any, loaded: Any, again: dict[str, Any]) -> None:
        """`spare_ticket` is the refresh's own, so that a late reply cannot replace a newer ticket."""
        self._tab, self._ticket = tab, (ticket := gr.Textbox(visible=False))
        loaded.then(self.on_load, tab, ticket, **DIRECT).then(**again)
        parts["start"].click(for_owner(self.on_start), [tab, parts["data"]], ticket, **CONCURRENT).then(**again)
        self.on_click(parts["more"], self.more_of, [parts["amount"], parts["grow"]]).then(**again)
        parts["run-check"].click(for_owner(self.on_check), tab, ticket, **CONCURRENT).then(**again)
        parts["stop"].click(for_owner(lambda _: self.stop()), **DIRECT).then(**again)
        for box in (ticket, spare_ticket):
            box.change(toasting(self.on_ticket), box, ticket, trigger_mode="multiple", **CONCURRENT)

    def on_start(self, who: str, tab: str | None, data: str) -> Any:
        app, driver = self.app, Driver(who, tab or "")
        if self.relay and self.waits_for_tab and not app.is_checking:
            self.relay.driver = driver
            return self.pick_up()
        is_sample = data == ON_SAMPLE and app.no_default_data
        return self.start(app.run, driver, **{"overrides": app.defaults | {"data": SAMPLE}} if is_sample else {}).ticket

    def on_click(self, button: gr.Button, details: Callable[..., dict[str, Any]], inputs: list[Any]) -> Any:
        """Have `button` start the selected run. `details` turns the `inputs` into fields of its request."""

        def on_request(who: str, tab: str | None, *values: Any) -> str | None:
            return self.start(self.app.run, Driver(who, tab or ""), **details(*values)).ticket

        return button.click(for_owner(on_request), [self._tab, *inputs], self._ticket, **CONCURRENT)

    def more_of(self, typed: str | None, grow: bool | None = None) -> dict[str, Any]:
        run, text = self.app.run, (typed or "").strip()
        if (record := run.record()) is None:
            raise UserError(NO_MODEL)
        try:
            more = More.parse(text) if text else default_more(record, self.app.backend)[0]
        except UserError:
            raise UserError(f"“How much more” cannot be {text[:20]!r}. {HOW_MUCH}") from None
        is_changed = grow is not None and can_grow(record.settings) and grow != may_grow(record)
        overrides = self.app.request(run, "")["overrides"] | ({"grow": grow} if is_changed else {})
        return {"more": text or str(more), "overrides": overrides}

    def on_check(self, who: str, tab: str | None) -> str | None:
        """Like a Start, a check has the GPU to itself and is carried from event to event."""
        doctor = Doctor(self.app.backend)
        self.relay = Relay(self.app, doctor.events(), doctor.controls, Driver(who, tab or ""))
        self.app.doctor = doctor
        return self.relay.ticket

    def on_load(self, tab: str | None, profile: gr.OAuthProfile | None) -> Any:
        if who := authorized_user(profile):
            self.app.probe_default_data()
        return self.pick_up() if self.is_driven_by(who, tab or "") else gr.skip()

    def on_ticket(self, given: str, request: gr.Request, profile: gr.OAuthProfile | None) -> Iterator[Any]:
        """Its last output is the next ticket, whose change calls this again."""
        require_authorized(profile)
        if (relay := self.relay) and relay.claim((given or "").partition(" ")[0]):
            for _ in relay.advance(request.headers.get("x-ip-token")):
                yield gr.skip()
            yield relay.ticket or gr.skip()

    def start(self, run: Run, driver: Driver, **details: Any) -> "Relay":
        app = self.app
        events = run.events(app.backend, app.controls, **app.request(run, driver.who) | details)
        self.relay = relay = Relay(app, events, app.controls, driver)
        relay.run_name, relay.errand = run.name, details.get("errand")
        self.started_by[run.name] = driver.who
        app.select(run)
        app.watched.add(run.name)
        return relay

    def stop(self, reason: str = "") -> None:
        if self.app.doctor:
            self.app.doctor.stop()
        self.app.run.stop(reason)
        self.app.default_run.stop(reason)
        if self.relay:  # there is now no point in waiting long for an event
            self.relay.grace = min(self.relay.grace, STALL_SECONDS)

    def refusal(self, who: str) -> Activity | None:
        """The ending of their last Start that asked for a GPU, if it ran out of quota. It holds for all their runs."""
        runs = (Run(name) for name in local_runs() if self.started_by.get(name, who) == who)
        found = (*(run.live().activity for run in runs), self._last_asked.get(who))
        if not (telling := [each for each in found if each and (each.state == "out_of_quota" or each.start_seconds)]):
            return None
        latest = self._last_asked[who] = max(telling, key=lambda each: each.written_at or 0)
        return latest if latest.state == "out_of_quota" else None

    def is_driven_by(self, who: str | None, tab: str | None) -> bool:
        return self.relay is not None and self.relay.driver == (who, tab)

    @property
    def waits_for_tab(self) -> bool:
        return bool(self.relay and self.relay.is_stalled and self.relay.driver.tab is not None)

    def pick_up(self) -> Any:
        """The tab may hold this ticket already, and have failed to use it. A suffix makes it a change all the same."""
        offered = self.relay and self.relay.offer()
        return f"{offered} {secrets.token_hex(4)}" if offered else gr.skip()

    def add_routes(self) -> None:
        gr.api(toasting(self._train_route), api_name="train", concurrency_limit=None)
        gr.api(toasts()(self._stop_route), api_name="stop", queue=False)
        gr.api(toasts()(self._status_route), api_name="status", queue=False)

    def _train_route(
        self,
        request: gr.Request,
        profile: gr.OAuthProfile | None,
        token: gr.OAuthToken | None,
        steps_per_request: int | None = None,
        max_gpu_seconds: float | None = None,
        more: int | str | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Train the default run for one event. While the last output says `running`, call again at once.

        `more` trains a finished run further, by steps or by a time such as "5m".
        """
        who, relay, run = require_authorized(profile, token), self.relay, self.app.default_run
        steps = None if steps_per_request is None else steps_from(steps_per_request)
        if max_gpu_seconds is not None and not (isinstance(max_gpu_seconds, int | float) and max_gpu_seconds > 0):
            raise UserError("max_gpu_seconds must be a number above 0.")
        if not (relay and relay.driver == Driver(who) and relay.claim(relay.ticket)):
            relay = self.start(run, Driver(who), cap=max_gpu_seconds, more=more)
            relay.claim(relay.ticket)
        self.app.controls.steps_per_request = steps
        last_message = None
        for event in relay.advance(request.headers.get("x-ip-token")):
            if isinstance(event, Ended) and event.state == "failed" and run.status().state == "new":
                raise event.error if isinstance(event.error, UserError) else UserError(event.message)
            last_message = str(event.activity) if isinstance(event, Ended) else None
            yield self._default_status() | {"message": event.message if isinstance(event, Notice | Saved) else None}
        yield self._default_status() | {"message": last_message}

    def _stop_route(self, profile: gr.OAuthProfile | None, token: gr.OAuthToken | None) -> dict[str, Any]:
        """Stop training. It saves within a step or half a second."""
        require_authorized(profile, token)
        self.stop()
        return self._default_status()

    def _status_route(self, profile: gr.OAuthProfile | None, token: gr.OAuthToken | None) -> dict[str, Any]:
        """Where the default run stands. A visitor gets the run that the page shows."""
        run = self.app.run
        with suppress(Unreachable):  # the token cannot be checked now
            if authorized_user(profile, token):
                return self._default_status()
        try:
            return run.for_visitors(self.app.status(run)).model_dump()
        except (UserError, OSError):  # its message may name a path
            return Status(run=run.name, state="failed").model_dump()

    def _default_status(self) -> dict[str, Any]:
        return self.app.status(self.app.default_run).model_dump()


def steps_from(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value <= 10**9:
        raise UserError("Steps per GPU request must be a number, 1 or more.")
    return round(value)


class Relay:
    """Carries one generator from event to event, and keeps the app to itself until that ends."""

    def __init__(self, app: AppState, events: Generator[Event, None, None], controls: Controls, driver: Driver) -> None:
        self._app, self._events, self._controls = app, events, controls
        self.driver, self.grace = driver, GRACE_SECONDS if driver.tab is None else RETURN_SECONDS
        self.ticket: str | None = secrets.token_urlsafe()  # lets one Gradio event call `advance`
        self.is_over = threading.Event()
        self.run_name = ""
        self.errand: Errand | None = None
        self.notices: list[str] = []
        self.ending: Ended | None = None
        self._advancing = threading.Lock()  # held while the generator runs
        self._claiming = threading.Lock()
        self._claims = 0  # only the event of the latest claim may advance
        with ExitStack() as held:
            held.callback(self.is_over.set)
            held.enter_context(app.working())
            next(held.enter_context(closing(events)))  # takes the run's lock, or raises
            self._held, self._idle_since, app.ending = held.pop_all(), time.monotonic(), None
        threading.Thread(target=self._watch, name="relay", daemon=True).start()

    def claim(self, ticket: str | None) -> bool:
        """True for the first caller with the current ticket."""
        with self._claiming:
            if ticket is None or ticket != self.ticket:
                return False
            self.ticket, self._claims = None, self._claims + 1
            return True

    def offer(self) -> str | None:
        """A ticket, unless the Start is over. Whoever claims it takes over from any event that still drives."""
        with self._claiming:
            self.ticket = None if self.is_over.is_set() else self.ticket or secrets.token_urlsafe()
            return self.ticket

    def advance(self, token: str | None) -> Iterator[Event]:
        """Events until the Start ends or the visitor's `token` is old. Then `ticket` is set for the next call."""
        claim, hand_over_at = self._claims, self._app.backend.hand_over_time(token)
        try:
            while event := self._next(claim, hand_over_at):
                if not isinstance(event, HandOver):
                    yield event
                elif claim == self._claims:
                    self.offer()
                    return
        except GeneratorExit:  # the visitor left; closing may take a while, and must not hold up the server
            if self.driver.tab is None:  # a tab may return, so it is waited for like a late hand-over
                self.grace = 0
            raise

    @property
    def is_stalled(self) -> bool:
        """Whether it waits for an event that is overdue."""
        return not self._advancing.locked() and self._idle_for(STALL_SECONDS)

    def _idle_for(self, seconds: float) -> bool:
        return not self.is_over.is_set() and time.monotonic() - self._idle_since > seconds

    def _next(self, claim: int, hand_over_at: float | None) -> Event | None:
        with self._advancing:
            if claim != self._claims:
                return None
            event, self._controls.hand_over_at = None, hand_over_at
            try:
                event = next(self._events, None)
            finally:
                self._idle_since = time.monotonic()
                if isinstance(event, Notice):
                    self.notices.append(event.message)
                if isinstance(event, Ended):
                    self.ending = self._app.ending = event
                if event is None or isinstance(event, Ended):
                    self._end()
            return event

    def _watch(self) -> None:
        while not self.is_over.wait(0.2):
            if self._idle_for(self.grace) and self._advancing.acquire(blocking=False):
                try:
                    if self._idle_for(self.grace):
                        if not self._app.is_checking:
                            self._app.run.stop(_CALLER_LEFT if self.driver.tab is None else _TAB_LEFT)
                        self._end()
                finally:
                    self._advancing.release()

    def _end(self) -> None:
        self._held.close()
        self.ticket = None
