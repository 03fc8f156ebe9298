"""The unmodified app under the real `spaces` package, driven through its API.

Bookings, deadlines and quota run on simulated time, so that a busy machine cuts no chunk short.
"""

import json
import random
import shutil
import threading
import time
from contextlib import suppress

import pytest

from nanogpt.store.run import RunFolder
from tests.loopback.hub import Fault
from tests.loopback.scheduler import ERRORS, Scheduler, queued
from tests.runs import PATIENCE, cli, latest, rows, trained, wait_until, weights

pytestmark = pytest.mark.slow
QUICK_RETRIES = {f"nanogpt.{module}.RETRY_WAITS": [0.05] * 5 for module in ("backends.events", "hub.mirror")}
KEPT, ENDED, KILLED = (False, True), (False, False), (True, False)  # (released as failed, the worker was alive then)


@pytest.fixture
def scheduler(simulated_clock):
    return Scheduler(clock=simulated_clock)


def releases(scheduler):
    return [(grant.failed, grant.was_alive) for grant in scheduler.grants]


def start(space, steps_per_request=None, cap=None):
    """One Start, through all its hand-overs."""
    client = space.client()
    while (status := client.predict(steps_per_request, cap, api_name="/train"))["state"] == "running":
        pass
    return status


@pytest.mark.parametrize("factor", [1.0, 1.5])
def test_one_start_spends_the_quota_and_no_chunk_is_killed(launch, factor, request):
    """With --full, on the real clock."""
    if is_full := request.config.getoption("--full"):
        scheduler = Scheduler(300, calls=8, factor=factor)
    else:
        clock = request.getfixturevalue("simulated_clock")
        trained("default", steps=10**7, until=4)
        scheduler = Scheduler(240, calls=8, factor=factor, clock=clock)
        scheduler.on_worker = lambda grant: clock.sleep(1)  # CUDA starts
    variables = {"NANOGPT_DATA": "sample", "NANOGPT_STEPS": str(10**7), "NANOGPT_PRESET": "tiny"}
    status = start(launch(scheduler, token_life=170, **variables))
    held, quota = scheduler.held, scheduler.quota
    print(f"held {held:.1f} of {quota} s, {len(scheduler.grants)} calls, {status['step_seconds']:.1f} in steps")
    assert 0.9 * quota <= held <= quota
    assert [grant for grant in scheduler.grants if grant.killed_at_deadline] == []
    assert status["step"] == len(rows("default"))
    if (is_full, factor) != (True, 1.0):  # there the quota and the cap are the same 300 s
        assert status["state"] == "out_of_quota"
        assert "Start again in 6 h 10 min" in status["message"]


def test_a_worker_that_failed_is_not_reused_and_its_cause_is_told(launch, scheduler):
    trained("default", steps=10**6, until=2)
    scheduler.reuses_workers, scheduler.calls, run = True, 2, RunFolder.named("default")
    space, needed = launch(scheduler), run.data / "validation.safetensors"
    start(space, 10)
    assert scheduler.grants[0].pid == scheduler.grants[1].pid  # a healthy worker is reused

    scheduler.calls, content = 4, needed.read_bytes()
    scheduler.on_schedule = lambda grant_now: (needed.unlink(), grant_now())[1]
    status = start(space, 10)
    assert (status["state"], len(scheduler.grants)) == ("failed", 3)
    assert needed.name in status["message"]
    assert "Traceback" in run.log_tail(9000)
    assert "killed" not in run.log_tail(9000)

    needed.write_bytes(content)
    scheduler.on_schedule = lambda grant_now: grant_now()
    assert start(space, 10)["step"] > status["step"]
    assert scheduler.grants[3].pid not in (None, scheduler.grants[2].pid)
    assert releases(scheduler) == [KEPT, KEPT, ENDED, KEPT]


def test_stop_answers_while_a_call_is_queued_and_the_call_trains_nothing(launch, scheduler):
    before = trained("default", steps=10**6, until=2)
    run = RunFolder.named("default")
    space, report, workers = launch(scheduler), run.live.report.read(), []
    scheduler.on_worker = workers.append
    is_waiting, may_grant, has_left = threading.Event(), threading.Event(), threading.Event()

    def stop_while_waiting(on_schedule):
        is_waiting.clear()
        may_grant.clear()
        scheduler.on_schedule = on_schedule
        job = space.client().submit(10, None, api_name="/train")
        assert is_waiting.wait(PATIENCE)
        space.client().predict(api_name="/stop")
        assert job.result(PATIENCE)["state"] == "paused"  # the scheduler has not answered, and would not

    def pings():
        try:
            is_waiting.set()
            while not may_grant.wait(0.05):
                yield "ping"
        finally:
            has_left.set()

    def granted_later(grant_now):
        is_waiting.set()
        may_grant.wait()
        yield grant_now()

    stop_while_waiting(lambda _: queued(pings()))
    assert has_left.wait(PATIENCE)

    stop_while_waiting(lambda grant_now: queued(granted_later(grant_now)))
    may_grant.set()
    wait_until(lambda: scheduler.grants and scheduler.grants[0].held is not None)
    assert not workers  # handed back with no fork

    stop_while_waiting(lambda grant_now: next(granted_later(grant_now)))  # a slow reply, which `spaces` cannot give up
    may_grant.set()
    wait_until(lambda: workers and workers[0].held is not None)
    assert run.live.report.read() == report  # no chunk began
    assert releases(scheduler)[-1] == ENDED
    assert latest("default") == before

    scheduler.on_schedule, scheduler.calls = lambda grant_now: queued([grant_now()]), 3
    assert start(space, 10)["step"] == 12


def test_each_platform_error_gets_its_own_answer(launch, scheduler):
    trained("default", steps=10**6, until=2)
    scheduler.reuses_workers = True
    space = launch(scheduler, constants=QUICK_RETRIES)

    def attempt(errors, more_steps=20):
        scheduler.errors[:], calls = errors, len(scheduler.grants)
        scheduler.calls = calls + more_steps // 10
        return start(space, 10), len(scheduler.grants) - calls

    status, calls = attempt(["no gpu", "queue timeout", "broken", "expired"])
    assert (status["state"], status["step"], calls) == ("out_of_quota", 22, 2)
    assert "requests are used up" in status["message"]
    for errors, state, words in (
        (["no gpu"] * 6, "failed", "No GPU was free. That was attempt 6"),
        (["expired"] * 4, "failed", "expired"),
        (["pending credits"], "out_of_quota", "credit"),
    ):
        status, calls = attempt(errors)
        assert (status["state"], calls) == (state, 0) and words in status["message"]

    scheduler.lost_releases = 2
    assert attempt([])[0]["step"] == 42  # both chunks saved, and count

    scheduler.longest, scheduler.calls = 9, len(scheduler.grants) + 1
    assert start(space, 10**5)["step"] > 42 and 6 <= scheduler.grants[-1].booked <= 9
    scheduler.longest = 1000

    scheduler.reuses_workers, scheduler.on_worker = False, scheduler.kill
    status, calls = attempt([], more_steps=100)
    assert (status["state"], calls) == ("failed", 2) and "Two chunks in a row" in status["message"]

    scheduler.on_worker = lambda grant: (RunFolder.named("default").data / "validation.safetensors").unlink()
    status, calls = attempt([], more_steps=100)
    assert (status["state"], calls) == ("failed", 1) and "validation.safetensors" in status["message"]


def test_stop_ends_a_compile_and_its_worker_and_a_killed_or_failed_compile_goes_on_eagerly(launch, scheduler, tmp_path):
    trained("default", steps=10**6, until=0, compile=True)
    scheduler.reuses_workers, run = True, RunFolder.named("default")  # so it ends no worker by itself
    stuck = tmp_path / "c++"  # a compiler that never ends, once it is given a model's kernel
    stuck.write_text(f'#!/bin/sh\ntest -e {run.folder}/.report.json && exec sleep {2 * PATIENCE}\nexec g++ "$@"\n')
    stuck.chmod(0o755)
    space = launch(scheduler, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cold"), CXX=str(stuck))

    def compiling():
        last, job = run.live.report.read(), space.client().submit(10, None, api_name="/train")
        wait_until(lambda: (report := run.live.report.read()) and report != last and report.section == "compile")
        return job

    job = compiling()
    space.client().predict(api_name="/stop")
    assert job.result(PATIENCE)["state"] == "paused" and releases(scheduler) == [ENDED]
    assert latest("default").record.settings.compile and "killed" not in run.log_tail(2000)

    scheduler.calls = 4
    job = compiling()
    scheduler.kill(scheduler.grants[1])
    assert (step := job.result()["step"]) > 0 and "goes on eagerly" in run.log_tail(2000)
    assert latest("default").record.settings.compile  # so a later Start tries again
    assert scheduler.grants[0].booked > 90 > scheduler.grants[-1].booked

    stuck.write_text("#!/bin/sh\nexit 1\n")
    scheduler.calls = 6
    assert start(space, 10)["step"] > step
    assert releases(scheduler) == [ENDED, KILLED, KEPT, KEPT, ENDED, KEPT]


def test_drive_hands_over_and_keeps_to_its_cap(launch, scheduler, token):
    from tests.loopback.space import HOSTED

    trained("default", steps=10**6, until=2)
    space = launch(scheduler, token_life=60, **HOSTED)  # it hands over at half of that
    status = json.loads(cli("drive", space.url, "--max-gpu-time=100s", "--steps-per-request=40", "--json").stdout)
    assert status["state"] == "paused" and status["hub_step"] == status["step"] > 2
    assert 90 < scheduler.held <= 100 and len({grant.token for grant in scheduler.grants}) >= 3


def test_drive_trains_a_finished_run_more(launch, scheduler, token):
    from tests.loopback.space import HOSTED

    trained("default", steps=4)
    space = launch(scheduler, **HOSTED)
    status = json.loads(cli("drive", space.url, "--more=6", "--steps-per-request=3", "--json").stdout)
    assert (status["state"], status["step"], status["hub_step"]) == ("finished", 10, 10)


def test_no_fault_loses_or_repeats_a_step(launch, scheduler, hub, home, token, request):
    count, generator = 200 if request.config.getoption("--full") else 16, random.Random(0)
    given = {"steps": 10**6, "dropout": 0.1, "sample_every": 10**6}
    trained("default", until=0, hub="owner/run", **given)
    run = RunFolder.named("default")
    space = launch(
        scheduler, constants=QUICK_RETRIES | {"nanogpt.hub.mirror.PUSH_INTERVAL": 0.3}, NANOGPT_HUB_REPO="owner/run"
    )
    is_over = threading.Event()

    def keep_starting():
        while not is_over.wait(0.1):
            with suppress(Exception):  # the app is killed under it
                client = space.client()
                job = client.submit(15, None, api_name="/train")
                process = space.process
                while not job.done() and process.poll() is None:
                    time.sleep(0.05)
                client.close()

    def at_phase(*phases):
        last = run.live.report.read()
        while not ((now := run.live.report.read()) and now != last and not now.ended and now.section in phases):
            assert time.monotonic() < deadline, run.log_tail(2000)
            time.sleep(0.001)

    def kill_parent(moment, wipe=False):
        moment()
        saved = latest("default")
        space.kill(with_workers=wipe)
        if wipe:
            shutil.rmtree(home / "default")
        space.launch()
        assert wipe or latest("default").record.step >= saved.record.step

    def upload():
        seen = len(hub.calls)
        wait_until(lambda: any("/preupload/" in line for line in hub.calls[seen:]))

    def hub_fault(code, lands=False):
        hub.faults.append(
            fault := Fault(
                "POST .*/commit/" if lands else generator.choice(["/api/", "POST .*/commit/"]), code, lands=lands
            )
        )
        wait_until(lambda: not fault.times)

    def scheduler_error(name):
        scheduler.errors.append(name)
        wait_until(lambda: not scheduler.errors)

    def lose_reply():
        scheduler.lost_releases = 1
        wait_until(lambda: not scheduler.lost_releases)

    faults = [
        lambda: (time.sleep(generator.random()), scheduler.kill(scheduler.grants[-1])),
        lambda: (at_phase("steps"), scheduler.kill(scheduler.grants[-1])),
        lambda: (at_phase("save"), time.sleep(generator.random() / 50), scheduler.kill(scheduler.grants[-1])),
        lambda: kill_parent(
            generator.choice(
                [lambda: at_phase("save"), lambda: at_phase("steps"), lambda: time.sleep(generator.random())]
            )
        ),
        lambda: kill_parent(upload, wipe=generator.random() < 0.5),
        *(lambda code=code: hub_fault(code, lands=code == 504) for code in (429, 500, 504)),
        *(lambda name=name: scheduler_error(name) for name in ERRORS if name != "little left"),
        lose_reply,
    ]
    assert len(faults) == 16
    driver = threading.Thread(target=keep_starting, daemon=True)
    driver.start()
    wait_until(lambda: scheduler.grants)
    for _ in range(-(-count // len(faults))):
        for fault in generator.sample(faults, len(faults)):
            deadline = time.monotonic() + PATIENCE
            fault()
    wait_until(lambda: latest("default").record.step > 2 * count)
    is_over.set()
    wait_until(lambda: space.client().predict(api_name="/stop")["state"] != "running" and not driver.is_alive())
    step = latest("default").record.step
    print(f"{len(space.groups) - 1} restarts, {len(scheduler.grants)} calls, {step} steps")

    trained("default", until=step + 1)
    trained("expected", until=step + 1, **given)
    assert weights("default") == weights("expected")
    losses, expected = ([(row["step"], row["loss"]) for row in rows(name)] for name in ("default", "expected"))
    assert losses == expected
    on_disk = (latest("default").folder / "model.safetensors").read_bytes()
    assert hub.model("owner/run").files["model.safetensors"] == on_disk
