"""A run that was trained with a token goes on where there is none."""

import shutil

import pytest

from nanogpt.store.live import SavePoint
from tests.loopback.hub import OWNER_TOKEN, Fault
from tests.runs import train, trained, weights

REPO = "owner/run"


@pytest.fixture
def pushed(hub, token, monkeypatch):
    trained(steps=6, until=3, hub=REPO)
    monkeypatch.delenv("HF_TOKEN")
    return hub.model(REPO)


def test_a_public_run_resumes_exactly_and_its_repo_is_left_alone(pushed, home):
    trained("unbroken", steps=6)
    pushed.private, head = False, pushed.head
    shutil.rmtree(home / "run")
    ending, notices = train(hub=REPO, is_new=False)
    assert (ending.state, ending.error) == ("finished", None)
    assert REPO in notices and ending.save_point == SavePoint(step=6)
    assert weights() == weights("unbroken")
    assert pushed.head == head


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_copy_of_a_private_run_resumes_and_is_pushed_once_there_is_a_token(pushed, hub, monkeypatch, is_offline):
    hub.faults += [Fault("/api/", 0, times=100)] * is_offline
    ending, _ = train()
    assert (ending.state, ending.error) == ("finished", None)
    hub.faults.clear()
    monkeypatch.setenv("HF_TOKEN", OWNER_TOKEN)
    assert train()[0].save_point == SavePoint(step=6, repo=REPO)


def test_a_private_repo_is_not_mistaken_for_a_new_run(pushed, home):
    shutil.rmtree(home / "run")
    assert train(hub=REPO)[0].error.problem.remedy.names == ["token"]
    assert not (home / "run").exists()
