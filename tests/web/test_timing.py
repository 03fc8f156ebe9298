"""The Train tab's times, on clocks that the tests set."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from nanogpt import Run
from nanogpt.backends.zerogpu.quota import Quota
from nanogpt.store import live, lock, metrics
from nanogpt.store.live import Activity, Report
from nanogpt.store.run import RunFolder
from nanogpt.web.view import progress, view, zone_named
from tests.runs import trained
from tests.web.handlers import owners_view, starts_on

EVENING = datetime(2027, 1, 10, 20, 0, tzinfo=UTC)


def summary_after_quota(wait, later, zone=UTC):
    run, ending = RunFolder.named("default"), Quota(quota_left=0, quota_wait=wait).used_up()
    trained("default", steps=9, until=0)
    written = {"message": ending.message, "wait": ending.wait, "written_at": EVENING.timestamp()}
    run.live.activity.write(Activity(state=ending.state, **written))
    return owners_view(now=(EVENING + later).astimezone(zone))["summary"]


@pytest.mark.parametrize(
    ("minutes_later", "words"),
    [
        (0, "Come back at 03:10 CET tomorrow, in 6 h 10 min."),
        (365, "Come back at 03:10 CET today, in 5 min."),
        (370, "was due back at 03:10 CET today. Press Start"),
        (3 * 24 * 60, "was due back at 03:10 CET on 11 January."),
    ],
)
def test_when_to_come_back_is_a_time_on_the_viewers_clock_and_ages(minutes_later, words):
    assert words in summary_after_quota(22_200, timedelta(minutes=minutes_later), ZoneInfo("Europe/Berlin"))


def test_a_run_is_no_longer_out_of_quota_once_that_is_due_back():
    assert "out of quota</span>" in summary_after_quota(70, timedelta(minutes=1))
    assert "paused</span>" in summary_after_quota(70, timedelta(minutes=2))


def test_a_quota_is_its_accounts_on_every_run_and_nobody_elses():
    trained("other", steps=9, until=0)
    summary_after_quota(3600, timedelta())
    starts = starts_on()
    starts.started_by["default"] = "ann"

    def is_told_to_wait(who, run):
        starts.app.select(Run(run))
        summary = view(starts, who, now=EVENING)["summary"]
        assert ("quota" in summary) == ("21:00 UTC" in summary)
        return "quota" in summary

    assert is_told_to_wait("ann", "default") and is_told_to_wait("ann", "other")
    assert not is_told_to_wait("bob", "default") and not is_told_to_wait("bob", "other")
    granted = Activity(state="paused", message="Stopped.", written_at=EVENING.timestamp() + 1, start_seconds=5)
    RunFolder.named("other").live.activity.write(granted)
    assert not is_told_to_wait("ann", "default")


def test_a_wait_that_the_scheduler_did_not_give_is_a_day_at_most():
    assert "by 20:00 UTC tomorrow at the latest" in summary_after_quota(None, timedelta())


@pytest.mark.parametrize("name", [None, "", "Mars/Olympus", "../etc", "Europe"])
def test_a_zone_that_is_unknown_is_utc(name):
    assert zone_named(name).utcoffset(EVENING) == timedelta()


def test_time_left_follows_the_first_chunks_speed_before_any_checkpoint():
    record, run = trained("default", steps=603, until=0).record, RunFolder.named("default")
    seconds = {1: 50, 2: 0.5, 3: 0.5}  # the first step compiles
    speeds = {step: record.settings.tokens_per_step / each for step, each in seconds.items()}
    metrics.append(run.metrics, ({"step": step, "loss": 5, "tokens_per_second": speeds[step]} for step in speeds))
    with lock.hold(run, "someone"):
        assert "Step 3 of 603, about 5 min of training left" in owners_view()["summary"]


def test_a_budgets_last_step_follows_the_speed():
    record = trained(budget=300, until=0).record
    record = record.with_phase(latest_end=10**9)
    total, caption = progress(record, 68, step_seconds=0.01, spent=60)
    assert (total, caption) == (24_100, "Step 68 of about 24,100, about 4 min of training left")


def test_epochs_that_end_before_the_budget_bound_the_time_left():
    record = trained(budget=3000, until=0).record
    total, caption = progress(record, record.phase.latest_end - 100, step_seconds=0.1, spent=60)
    assert total == record.phase.latest_end
    assert record.phase.is_estimate
    assert caption.endswith("about 10 s of training left")


def test_an_open_ended_run_has_no_last_step():
    assert progress(trained(open_ended=True, until=0).record, 7, 1, 7)[0] is None


def test_gpu_time_never_runs_backwards(monkeypatch):
    trained("default", steps=9, until=0)
    run, starts = RunFolder.named("default"), starts_on()
    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: 130.0))
    with lock.hold(run, "someone"):
        run.live.activity.write(Activity(state="running", message="", posted=99, run_seconds=10))
        run.live.report.write(Report(id="a", began=100))
        assert "<dd>40 s</dd>" in owners_view(starts)["figures"]
        run.live.report.write(Report(id="a", began=100, ended=True))  # and the runner has not counted it yet
        assert "<dd>40 s</dd>" in owners_view(starts)["figures"]
    run.live.activity.write(Activity(state="paused", message="", posted=130, run_seconds=41))
    assert "<dd>41 s</dd>" in owners_view()["figures"]  # after a restart
