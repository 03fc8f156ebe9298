"""A Start waits for its tab to come back, on a clock that the tests set."""

from types import SimpleNamespace

import pytest

from nanogpt.web import start
from tests.runs import latest, trained
from tests.web.handlers import owners_view, starts_on


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(start, "time", clock)
    return clock


@pytest.fixture
def starts(clock):
    """Its tab has gone in the middle of an event."""
    trained("default", steps=3, until=0)
    starts = starts_on()
    started = starts.start(starts.app.run, start.Driver("owner", "a tab"))
    started.claim(started.ticket)
    events = started.advance(None)
    next(events)
    events.close()
    yield starts
    clock.now += 10**6
    assert started.is_over.wait(600)


def test_a_tab_that_comes_back_goes_on_with_the_same_start(starts, clock):
    clock.now += start.RETURN_SECONDS - 1
    assert starts.relay.claim(starts.relay.offer())
    assert list(starts.relay.advance(None))[-1].state == "finished"
    assert latest("default").record.step == 3


def test_another_tab_is_told_that_it_can_take_over(starts, clock):
    assert owners_view(starts)["start"] == {"visible": True, "interactive": False}
    clock.now += start.STALL_SECONDS + 1
    shown = owners_view(starts)
    assert shown["start"] == {"visible": True, "interactive": True}
    assert "Press Start to go on from this one" in shown["summary"]


def test_only_the_tab_that_pressed_start_is_told_to_stay_open(starts):
    assert "Keep this tab open" in owners_view(starts, tab="a tab")["summary"]
    assert "Keep this tab open" not in owners_view(starts)["summary"]


def test_a_tab_that_stays_away_pauses_the_run_and_the_page_says_why(starts, clock):
    clock.now += start.RETURN_SECONDS + 1
    assert starts.relay.is_over.wait(600)
    assert "because the tab that pressed Start was closed or offline" in owners_view(starts)["summary"]
