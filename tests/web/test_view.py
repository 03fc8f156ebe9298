import json

import pytest

from nanogpt.backends.events import Controls, Ended, HandOver, Waiting
from nanogpt.errors import UserError
from nanogpt.store import metrics
from nanogpt.store.run import RunFolder
from nanogpt.web import start
from nanogpt.web.start import Driver
from tests.loopback.hub import Fault
from tests.runs import trained
from tests.web.handlers import owners_view, starts_on
from tests.web.patience import SECONDS


def test_the_payload_stays_flat_as_history_grows():
    trained("default", steps=10**6, until=1)
    run, starts, sizes = RunFolder.named("default"), starts_on(), []
    for steps in (range(2, 5000), range(5000, 100_000)):
        row = {"loss": 1.2345, "tokens_per_second": 9, "val_loss": 1.2345, "sample": "x" * 150}
        metrics.append(run.metrics, ({"step": step} | row for step in steps))
        for _ in range(1000):
            run.log("a line of the log " * 5)
        sizes.append(len(json.dumps(owners_view(starts))))
    assert max(sizes) < 35_000 and run.log_file.stat().st_size <= 64_000


def test_the_page_shows_how_far_the_hub_is_behind(hub, token):
    trained("default", steps=9, until=2, hub="owner/run")
    hub.faults.append(Fault("/api/", 500, times=100))
    trained("default", until=7)
    assert "5 steps behind" in owners_view()["figures"]


def test_a_figure_on_rows_that_are_trained_on_says_so(tmp_path):
    (tmp_path / "pairs.csv").write_text("question,answer\n" + "".join(f"{n}?,Yes\n" for n in range(20)))
    assert trained("default", steps=1, context=64, data=str(tmp_path / "pairs.csv")).record.data.trained_rows
    assert "trains on" in owners_view()["figures"]


def test_a_space_with_no_repo_warns_that_a_restart_wipes_it(monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/space")
    assert "wipes its disk" in owners_view()["summary"]
    monkeypatch.setenv("NANOGPT_HUB_REPO", "owner/run")
    assert "wipes its disk" not in owners_view()["summary"]


def test_a_run_that_cannot_be_opened_is_a_message_on_the_page():
    (trained("default", steps=1, until=0).folder / "manifest.json").write_text('{"format": 99}')
    assert "Upgrade nanogpt" in owners_view()["summary"]


def test_a_check_and_a_start_never_run_side_by_side():
    trained("default", steps=9, until=0)
    starts = starts_on()
    starts.on_check("someone", "a tab")
    with pytest.raises(UserError):
        starts.start(starts.app.run, Driver("someone"))
    assert owners_view(starts)["start"] == {"visible": True, "interactive": False}
    starts.stop()
    assert starts.relay.is_over.wait(SECONDS)
    starts.start(starts.app.run, Driver("someone"))
    with pytest.raises(UserError, match="someone"):
        starts.on_check("another", "a tab")
    starts.stop()
    assert starts.relay.is_over.wait(SECONDS)


def test_a_ticket_works_once_and_an_untaken_one_frees_the_run():
    app, events = starts_on().app, (event for event in (Waiting(""), Waiting("one"), HandOver(), Ended("finished", "")))
    relay = start.Relay(app, events, Controls(), Driver("someone", "a tab"))
    first = relay.ticket
    assert not relay.claim("guess") and relay.claim(first) and not relay.claim(first)
    assert list(relay.advance(None)) == [Waiting("one")] and relay.ticket not in (None, first)
    relay.grace = 0
    assert relay.is_over.wait(SECONDS)
    with app.working():
        assert app.ending is None and relay.offer() is None
