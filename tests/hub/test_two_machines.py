"""A conflict is named before GPU time goes into it."""

import json
import shutil

import pytest

from nanogpt import Run
from nanogpt.backends.local import Backend, run_job
from nanogpt.hub import last_start, mirror
from nanogpt.hub.choice import Diverged
from nanogpt.runner import resume
from tests.loopback.hub import Fault
from tests.runs import latest, train, trained

pytestmark = pytest.mark.usefixtures("token")
REPO = "owner/run"
NO_CHUNKS = Backend(lambda request: pytest.fail("GPU time was spent"))


@pytest.fixture(autouse=True)
def two_copies(token, home):
    trained(steps=9, until=1, hub=REPO)
    shutil.copytree(home / "run", home / "other")


def claim_from_afar(hub):
    note = {"claim": {"machine": "far away", "folder": "/run", "start_id": "a"}}
    hub.private(REPO).commit(hub.private(REPO).files | {last_start.FILE: json.dumps(note).encode()})


def test_a_run_that_is_being_trained_is_refused_to_a_second_copy_until_that_ends():
    errors = []

    def call(request):
        errors.append(train("other", backend=NO_CHUNKS, sample_every=5)[0].error)
        return run_job(request)

    assert train(until=2, backend=Backend(call))[0].error is None
    assert [type(error) for error in errors] == [last_start.TrainedElsewhere]
    assert trained("other").record.step == 9


def test_another_machine_is_waited_for_until_it_shows_that_it_is_alive(hub, monkeypatch):
    monkeypatch.setattr(resume, "WATCH_SECONDS", 0)
    claim_from_afar(hub)
    hub.on_call = lambda call: "/api/datasets/" in call.path and claim_from_afar(hub)
    assert isinstance(train(backend=NO_CHUNKS)[0].error, last_start.TrainedElsewhere)


def test_the_claim_of_a_dead_machine_lapses(hub, monkeypatch):
    monkeypatch.setattr(last_start, "LEASE_SECONDS", 0.5)
    claim_from_afar(hub)
    assert trained().record.step == 9


def test_a_start_ends_before_its_next_chunk_once_the_other_side_has_pushed(hub, monkeypatch):
    monkeypatch.setattr(mirror.Mirror, "offer", lambda self: None)
    repo = hub.model(REPO)
    before = repo.files
    trained("other", until=3)
    theirs = repo.files
    repo.commit(before)

    def call(request):
        repo.commit(theirs)
        return run_job(request)

    assert isinstance(train(per_request=1, backend=Backend(call))[0].error, Diverged)
    assert latest().record.step == 2


def test_the_question_before_a_deletion_says_what_the_hub_holds_now(hub):
    trained("other", until=7)
    assert "which has step 7" in Run("run").deletion().question
    assert "(step 7)" in Run("run").deletion(with_hub=True).question
    hub.faults.append(Fault("/api/", 503, times=100))
    assert "not known" in Run("run").deletion().question
    hub.faults.clear()
    del hub.repos["model", REPO]
    assert "cannot be undone" in Run("run").deletion().question
