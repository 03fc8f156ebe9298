"""How a Start ended, and its log, outlast an empty disk."""

import shutil

import pytest

from nanogpt import Run
from nanogpt.backends.events import Ended, EndOfStart
from nanogpt.backends.local import Backend
from nanogpt.hub import last_start
from tests.runs import train, trained

pytestmark = pytest.mark.usefixtures("token")
REPO = "owner/nanogpt-run"


def no_quota(request):
    raise EndOfStart(Ended("out_of_quota", "No quota.", wait=3600))


def test_an_ending_with_no_new_step_is_restored_with_the_log(home):
    trained(steps=6, until=2, hub=REPO)
    ending, _ = train(backend=Backend(no_quota))
    log = Run("run").files.log_tail(8000)
    shutil.rmtree(home)
    run = Run.open("run")
    activity = run.files.live.activity.read()
    assert (run.status().state, activity.message, activity.wait) == ("out_of_quota", ending.message, 3600)
    assert run.files.log_tail(8000).startswith(log.rpartition("\n")[0].rpartition("\n")[0])
    assert ending.message in run.files.log_tail(8000)


def test_the_ending_reaches_the_hub_though_the_last_checkpoint_went_before_it(home):
    ending, _ = train(steps=2, hub=REPO)
    shutil.rmtree(home)
    assert Run.open("run").files.live.activity.read().message == ending.message


def test_a_damaged_note_does_not_keep_the_run_from_opening(hub, home):
    trained(steps=6, until=2, hub=REPO)
    hub.private(REPO).commit(hub.private(REPO).files | {last_start.FILE: b'{"log": 5}'})
    shutil.rmtree(home)
    assert Run.open("run").status().step == 2
