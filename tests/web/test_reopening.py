"""What the page opens on after a restart has emptied a Space's disk."""

import shutil

import pytest

from nanogpt.backends.local import Backend
from nanogpt.web.hub_sync import HubSync
from nanogpt.web.public_playground import PublicPlayground
from nanogpt.web.state import AppState
from nanogpt.web.view import view
from tests.loopback.hub import Fault
from tests.runs import train, trained

pytestmark = pytest.mark.usefixtures("token")


@pytest.fixture
def restarted(home, monkeypatch):
    monkeypatch.setattr(HubSync, "_loop", lambda _: None)  # these two would retry during later tests
    monkeypatch.setattr(PublicPlayground, "sync", lambda _: None)

    def restart():
        shutil.rmtree(home)
        monkeypatch.setenv("SPACE_ID", "owner/space")
        app = AppState(Backend())
        app.restore_from_hub()
        return app

    return restart


def mirrored(name, until=2):
    trained(name, steps=9, until=until, hub=f"owner/nanogpt-{name}")


def test_it_opens_on_the_run_last_trained_with_its_state_and_log(restarted):
    mirrored("default")
    mirrored("mine", until=3)
    mirrored("only-created", until=0)
    app = restarted()
    shown = view(app, is_authorized=True)
    assert app.run.name == "mine"
    assert "Paused. Step 3 is saved to owner/nanogpt-mine." in shown.summary
    assert "Step 3 of 9 saved" in shown.log


def test_a_repo_that_was_trained_elsewhere_is_not_shown_to_visitors(restarted):
    mirrored("mine")
    trained("diary", steps=1, hub="owner/diary")
    assert restarted().run.name == "mine"


def test_a_start_that_the_restart_cut_off_says_so(restarted, hub):
    mirrored("mine")

    def die(request):
        hub.faults.append(Fault("POST .*/commit/", 500, times=10**6))
        raise RuntimeError("Nothing more reaches the Hub.")

    train("mine", backend=Backend(die))
    hub.faults.clear()
    assert "The last Start was cut off" in view(restarted(), is_authorized=True).summary


def test_if_the_search_fails_it_warns_and_then_finds_the_run(restarted, hub):
    mirrored("mine")
    hub.faults.append(Fault(r"GET /api/models$", 503, times=10**6))
    app = restarted()
    assert "may not be the run last trained" in view(app, is_authorized=True).summary
    hub.faults.clear()
    app.hub_sync.catch_up()
    assert app.run.name == "mine"
