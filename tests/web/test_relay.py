"""A Start waits for its tab to come back, on a clock that the tests set."""

from types import SimpleNamespace

import pytest

from nanogpt.backends.local import Backend
from nanogpt.web import relay
from nanogpt.web.state import AppState
from nanogpt.web.view import view
from tests.runs import latest, trained


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(relay, "time", clock)
    return clock


@pytest.fixture
def app(clock):
    """Its tab has gone in the middle of an event."""
    trained("default", steps=3, until=0)
    app = AppState(Backend())
    started = app.start(app.run, "owner", "a tab")
    started.claim(started.ticket)
    events = started.advance(None)
    next(events)
    events.close()
    yield app
    clock.now += 10**6
    assert started.wait(600)


def test_a_tab_that_comes_back_goes_on_with_the_same_start(app, clock):
    clock.now += relay.RETURN_SECONDS - 1
    assert app.relay.claim(app.relay.offer())
    assert list(app.relay.advance(None))[-1].state == "finished"
    assert latest("default").record.step == 3


def test_another_tab_is_told_that_it_can_take_over(app, clock):
    assert view(app, is_authorized=True).start == (True, False)
    clock.now += relay.STALL_SECONDS + 1
    shown = view(app, is_authorized=True)
    assert shown.start == (True, True)
    assert "Press Start to go on from this one" in shown.summary


def test_only_the_tab_that_pressed_start_is_told_to_stay_open(app):
    assert "Keep this tab open" in view(app, is_authorized=True, is_driver=True).summary
    assert "Keep this tab open" not in view(app, is_authorized=True).summary


def test_a_tab_that_stays_away_pauses_the_run_and_the_page_says_why(app, clock):
    clock.now += relay.RETURN_SECONDS + 1
    assert app.relay.wait(600)
    assert "because the tab that pressed Start was closed or offline" in view(app, is_authorized=True).summary
