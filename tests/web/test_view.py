import json
import threading
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from nanogpt.backends.events import Controls, Ended, HandOver, Waiting
from nanogpt.backends.local import Backend
from nanogpt.errors import UserError
from nanogpt.store import metrics
from nanogpt.store.run import RunFolder
from nanogpt.web import relay
from nanogpt.web.state import AppState
from nanogpt.web.view import view
from tests.loopback.hub import Fault
from tests.runs import PATIENCE, trained


def test_the_payload_stays_flat_as_history_grows():
    trained("default", steps=10**6, until=1)
    run, app, sizes = RunFolder.named("default"), AppState(Backend()), []
    for steps in (range(2, 5000), range(5000, 100_000)):
        row = {"loss": 1.2345, "tokens_per_second": 9, "val_loss": 1.2345, "sample": "x" * 150}
        metrics.append(run.metrics, ({"step": step} | row for step in steps))
        for _ in range(1000):
            run.log("a line of the log " * 5)
        sizes.append(len(json.dumps(asdict(view(app, is_authorized=True)))))
    assert max(sizes) < 35_000 and run.log_file.stat().st_size <= 64_000


def test_the_page_shows_how_far_the_hub_is_behind(hub, token):
    trained("default", steps=9, until=2, hub="owner/run")
    hub.faults.append(Fault("/api/", 500, times=100))
    trained("default", until=7)
    assert "5 steps behind" in view(AppState(Backend()), is_authorized=True).figures


def test_a_figure_on_rows_that_are_trained_on_says_so(tmp_path):
    (tmp_path / "pairs.csv").write_text("question,answer\n" + "".join(f"{n}?,Yes\n" for n in range(20)))
    assert trained("default", steps=1, context=64, data=str(tmp_path / "pairs.csv")).record.data.trained_rows
    assert "trains on" in view(AppState(Backend()), is_authorized=True).figures


def test_a_space_with_no_repo_warns_that_a_restart_wipes_it(monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/space")
    assert "wipes its disk" in view(AppState(Backend()), is_authorized=True).summary
    monkeypatch.setenv("NANOGPT_HUB_REPO", "owner/run")
    assert "wipes its disk" not in view(AppState(Backend()), is_authorized=True).summary


def test_a_run_that_cannot_be_opened_is_a_message_on_the_page():
    (trained("default", steps=1, until=0).folder / "manifest.json").write_text('{"format": 99}')
    assert "Upgrade nanogpt" in view(AppState(Backend()), is_authorized=True).summary


def test_a_check_and_a_start_never_run_side_by_side():
    trained("default", steps=9, until=0)
    app = AppState(Backend())
    app.check("someone", "a tab")
    with pytest.raises(UserError, match="A check is under way"):
        app.start(app.run, "someone")
    assert view(app, is_authorized=True).start == (True, False)
    app.stop()
    assert app.relay.wait(600)
    app.start(app.run, "someone")
    with pytest.raises(UserError, match="already being trained"):
        app.check("someone", "a tab")
    app.stop()
    assert app.relay.wait(600)


def test_a_ticket_works_once_and_an_untaken_one_frees_the_run(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(relay, "time", clock)
    freed = threading.Event()
    events = (event for event in (Waiting(""), Waiting("one"), HandOver(), Ended("finished", "")))
    carrier = relay.Relay(events, Controls(), freed.set)
    first = carrier.ticket
    assert not carrier.claim("guess") and carrier.claim(first) and not carrier.claim(first)
    assert list(carrier.advance(None)) == [Waiting("one")] and carrier.ticket not in (None, first)
    clock.now += relay.GRACE_SECONDS + 1
    assert carrier.wait(PATIENCE) and freed.is_set() and carrier.ending is None and carrier.ticket is None
