"""What the page opens on after a restart has emptied a Space's disk."""

import shutil

import pytest

from nanogpt.backends.local import Backend
from nanogpt.web.state import AppState
from tests.loopback.hub import Fault
from tests.runs import train, trained
from tests.web.handlers import owners_view, starts_on

pytestmark = pytest.mark.usefixtures("token")


@pytest.fixture
def restarted(home, monkeypatch):
    monkeypatch.setattr(AppState, "_keep_in_sync", lambda _: None)  # it would retry during later tests

    def restart():
        shutil.rmtree(home)
        monkeypatch.setenv("SPACE_ID", "owner/space")
        starts = starts_on()
        starts.app.restore_from_hub()
        return starts

    return restart


def mirrored(name, until=2):
    trained(name, steps=9, until=until, hub=f"owner/nanogpt-{name}")


def test_it_opens_on_the_run_last_trained_with_its_state_and_log(restarted):
    mirrored("default")
    mirrored("mine", until=3)
    mirrored("only-created", until=0)
    starts = restarted()
    shown = owners_view(starts)
    assert starts.app.run.name == "mine"
    assert "Paused. Step 3 is saved to owner/nanogpt-mine." in shown["summary"]
    assert "Step 3 of 9 saved" in shown["log"]


def test_a_repo_that_was_trained_elsewhere_is_not_shown_to_visitors(restarted):
    mirrored("mine")
    trained("diary", steps=1, hub="owner/diary")
    assert restarted().app.run.name == "mine"


def test_a_start_that_the_restart_cut_off_says_so(restarted, hub):
    mirrored("mine")

    def die(request):
        hub.faults.append(Fault("POST .*/commit/", 500, times=10**6))
        raise RuntimeError("Nothing more reaches the Hub.")

    train("mine", backend=Backend(die))
    hub.faults.clear()
    assert "The last Start was cut off" in owners_view(restarted())["summary"]


def test_if_the_search_fails_it_warns_and_then_finds_the_run(restarted, hub):
    mirrored("mine")
    hub.faults.append(Fault(r"GET /api/models$", 503, times=10**6))
    starts = restarted()
    assert "may not be the run last trained" in owners_view(starts)["summary"]
    hub.faults.clear()
    starts.app.catch_up()
    assert starts.app.run.name == "mine"
