"""Carries one Start across Gradio events, each of which brings a fresh visitor's token."""

import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterator

from nanogpt.backends.events import Controls, Ended, Event, HandOver

GRACE_SECONDS = 10.0  # with no event to drive it for this long, the run is freed
RETURN_SECONDS = 30.0  # the same for a browser tab, which may be reloading or offline
STALL_SECONDS = 3.0  # much longer than a hand-over takes


class Relay:
    def __init__(
        self,
        events: Generator[Event, None, None],
        controls: Controls,
        on_end: Callable[[], None],
        on_abandoned: Callable[[], None] = lambda: None,
        *,
        may_return: bool = False,
    ) -> None:
        """If its caller `may_return`, a closed connection is waited out like a late hand-over."""
        self._events, self._controls, self._on_end, self._on_abandoned = events, controls, on_end, on_abandoned
        self._may_return, self._grace = may_return, RETURN_SECONDS if may_return else GRACE_SECONDS
        self._advancing = threading.Lock()  # held while the generator runs
        self._claiming = threading.Lock()
        self._is_over = threading.Event()
        self._idle_since = time.monotonic()
        self._claims = 0  # only the event of the latest claim may advance
        self.ticket: str | None = secrets.token_urlsafe()  # lets one Gradio event call `advance`
        self.ending: Ended | None = None
        next(events)  # takes the run's lock, or raises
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
            self.ticket = None if self._is_over.is_set() else self.ticket or secrets.token_urlsafe()
            return self.ticket

    def advance(self, hand_over_at: float | None) -> Iterator[Event]:
        """Events until the Start ends or the token is old. In that case `ticket` is set for the next call."""
        claim = self._claims
        try:
            while event := self._next(claim, hand_over_at):
                if not isinstance(event, HandOver):
                    yield event
                elif claim == self._claims:
                    self.offer()
                    return
        except GeneratorExit:  # the visitor left; closing may take a while, and must not hold up the server
            if not self._may_return:
                self._grace = 0
            raise

    @property
    def is_stalled(self) -> bool:
        """Whether it waits for an event that is overdue."""
        return not self._is_over.is_set() and not self._advancing.locked() and self._idle_for(STALL_SECONDS)

    def _idle_for(self, seconds: float) -> bool:
        return time.monotonic() - self._idle_since > seconds

    def _next(self, claim: int, hand_over_at: float | None) -> Event | None:
        with self._advancing:
            if claim != self._claims:
                return None
            event, self._controls.hand_over_at = None, hand_over_at
            try:
                event = next(self._events, None)
            finally:
                self._idle_since = time.monotonic()
                if isinstance(event, Ended):
                    self.ending = event
                if event is None or isinstance(event, Ended):
                    self._end()
            return event

    def _watch(self) -> None:
        while not self._is_over.wait(0.2):
            if self._idle_for(self._grace) and self._advancing.acquire(blocking=False):
                try:
                    if self._idle_for(self._grace) and not self._is_over.is_set():
                        self._on_abandoned()
                        self._end()
                finally:
                    self._advancing.release()

    def _end(self) -> None:
        if not self._is_over.is_set():
            try:
                self._events.close()
            finally:
                self._on_end()
                self._is_over.set()
        self.ticket = None

    def shorten_grace(self) -> None:
        """After a Stop there is no point in waiting long for an event."""
        self._grace = min(self._grace, STALL_SECONDS)

    def wait(self, seconds: float) -> bool:
        """Wait for the end, and return whether it came."""
        return self._is_over.wait(seconds)
