"""A run moves to a notebook or a job, and back. What they are sent is run here, in a Python of its own."""

import json
import os
import subprocess
import sys

import httpx
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._xet import abort_xet_session
from playwright.sync_api import expect

from nanogpt import Run, UserError
from nanogpt.backends.events import Controls
from nanogpt.backends.local import run_job
from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.io import hub_client
from nanogpt.train.trainer import Trainer
from tests.hub.test_whole import wipe
from tests.loopback.hub import LOGIN_TOKEN, Fault
from tests.loopback.jobs import JobsHub
from tests.loopback.scheduler import Scheduler
from tests.loopback.space import HOSTED
from tests.runs import PATIENCE, cli, cli_json, latest, rows, sample_text, trained, wait_until, weights
from tests.web.patience import LIMITS, SECONDS
from tests.web.tabs import button, expect_state, open_tab

REPO = "owner/nanogpt-default"
KAGGLE = "class UserSecretsClient:\n    def get_secret(self, name):\n        return {{'HF_TOKEN': {!r}}}[name]\n"


def elsewhere(folder, code, **variables):
    """Starts `code` with no token, no run and another host name."""
    folder.mkdir(exist_ok=True)
    (folder / "main.py").write_text(code)
    env = {key: value for key, value in os.environ.items() if key not in ("HF_TOKEN", "NANOGPT_HOME")}
    env |= {"TMPDIR": str(folder), "SPACE_ID": folder.name, "PIP_NO_INDEX": "1"} | variables
    return subprocess.Popen([sys.executable, "main.py"], cwd=folder, env=env, start_new_session=True)


def on_hub(hub):
    return json.loads(hub.model(REPO).files["run.json"])


@pytest.fixture
def jobs(hub, token, monkeypatch):
    """A finished run, on a Hub that has Jobs."""
    trained("default", steps=2, hub=REPO)
    hub_client.hub()
    monkeypatch.setattr(hub, "__class__", JobsHub)
    monkeypatch.setattr(JobsHub, "jobs", [])
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_DATA_DEFAULT_CAS_ENDPOINT", f"{hub.url}/xet")
    yield hub.jobs
    abort_xet_session()


@pytest.mark.slow
@pytest.mark.browser
def test_the_pages_notebook_trains_the_run_and_the_space_goes_on_from_its_step(browser, launch, hub, token, tmp_path):
    trained("default", steps=10**6, until=2, hub=REPO)
    scheduler = Scheduler(calls=1)
    space = launch(scheduler, token_life=SECONDS, constants=LIMITS | {"nanogpt.web.state.RETRY_SECONDS": 2}, **HOSTED)
    page = open_tab(browser, space, "owner")
    page.get_by_text("Continue elsewhere").click()
    with page.expect_download() as started:
        page.get_by_role("link", name="Download the notebook").click()
    text = started.value.path().read_text()
    assert token not in text and len(text) < 10**6  # Kaggle's limit
    assert httpx.get(f"{space.url}/download/default/notebook").status_code == 403

    code = "\n".join(cell["source"] for cell in json.loads(text)["cells"] if cell["cell_type"] == "code")
    (kaggle := tmp_path / "kaggle").mkdir()
    (kaggle / "kaggle_secrets.py").write_text(KAGGLE.format(token))
    with elsewhere(kaggle, code, KAGGLE_KERNEL_RUN_TYPE="Interactive") as notebook:
        expect(page.locator("#state")).to_contain_text("Training on Kaggle")
        assert cli_json("status", "default")["training_on"] == "Kaggle"
        wait_until(lambda: any(file.read_text().count("\n") > 5 for file in kaggle.glob("*/*/default/metrics.jsonl")))
        notebook.send_signal(2)  # its stop button
    step = on_hub(hub)["step"]
    assert step > 5
    expect(page.locator("#figures")).to_contain_text(f"step {step:,}")

    page.get_by_label("number input for Steps per GPU request").fill("10")
    page.keyboard.press("Tab")
    button(page, "Start").click()
    expect_state(page, "out of quota")
    assert [row["step"] for row in rows("default")] == list(range(1, latest("default").record.step + 1))
    assert latest("default").record.step > step


@pytest.mark.slow
def test_a_job_is_priced_and_confirmed_and_its_script_trains_the_run(jobs, hub, token, tmp_path, home):
    run, shown = Run("default"), []
    assert run.launch("1h", confirm=shown.append) is None and not jobs
    assert "$3.72" in shown[0]["Costs at most"]  # 81 minutes at $2.75 an hour
    assert "--yes" in cli("launch", "default", "--budget=1h", ok=False, stdin=subprocess.DEVNULL).stderr and not jobs

    assert run.launch("1h", confirm=lambda _: True).endswith("/jobs/owner/1")
    [job], [script] = jobs, hub.bucket.values()
    assert (job["timeoutSeconds"], job["flavor"], job.pop("secrets")) == (81 * 60, "rtx-pro-6000", {"HF_TOKEN": token})
    assert token not in json.dumps(job) + script.decode()
    assert cli_json("status", "default")["training_on"] == "Hugging Face Jobs"
    with pytest.raises(UserError, match="Hugging Face Jobs"):
        run.launch("1h", confirm=lambda _: True)

    code = script.decode().replace('"3600s"', '"8s"')
    with elsewhere(tmp_path / "job", code, HF_TOKEN=token, **job["environment"]) as process:
        assert process.wait(PATIENCE) == 0
    assert on_hub(hub)["finished"] and on_hub(hub)["step"] > 2
    assert cli_json("status", "default")["training_on"] is None
    wipe(home)
    assert run.train(progress=False).step == on_hub(hub)["step"]


def test_a_launch_that_cannot_work_spends_nothing_and_leaves_the_run_free(jobs, hub, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text(sample_text()[:50_000])
    trained("local", steps=1, data=str(tmp_path / "notes.txt"), hub="owner/local")
    trained("no-repo", steps=1)
    hub.faults.append(Fault("POST /api/jobs/", 402))
    for name, budget, hardware in (
        *((name, "1h", "rtx-pro-6000") for name in ("local", "no-repo", "absent", "default")),
        ("default", "soon", "rtx-pro-6000"),
        ("default", "1h", "abacus"),
    ):
        with pytest.raises(UserError):
            Run(name).launch(budget, hardware=hardware, confirm=lambda _: True)
    Run("default").look_at_hub()
    assert Run("default").status().training_on is None
    monkeypatch.setenv("HF_TOKEN", LOGIN_TOKEN)
    with pytest.raises(UserError, match="expires"):
        Run("default").launch("1h", confirm=lambda _: True)
    assert not jobs


def test_a_time_pauses_an_unfinished_run_and_lengthens_a_finished_one(simulated_clock):
    trained(steps=200, until=2)
    before = latest().record.held_seconds
    paused = Run("run").train(time="20s", progress=False)
    assert paused.state == "paused" and 15 < paused.held_seconds - before <= 20
    trained()
    trained("whole", steps=200)
    assert weights() == weights("whole")
    assert Run("run").train(time="20s", progress=False).step > 250


def test_a_slower_device_takes_all_the_steps_that_a_budget_was_to_buy(simulated_clock, monkeypatch):
    planned = trained(budget=30, epochs=100, until=10).record.total_steps
    monkeypatch.setattr(Trainer, "step", simulated_clock._taking(1, Trainer.step))
    ended = Run("run").train(time="1h", progress=False)
    assert (ended.state, ended.step) == ("finished", planned) and ended.held_seconds > 100


def test_an_hour_that_was_asked_for_elsewhere_is_not_spent_from_a_quota(simulated_clock):
    trained(steps=2)
    trained(more="1h", until=4)
    *_, ending = Run("run").events(ZeroGPUBackend(run_job), Controls())
    assert ending.state == "paused" and Run("run").status().start_seconds <= 300
