import json
import os
import re
import shutil
import signal
import time

import httpx
import pytest
from playwright.sync_api import expect
from transformers import pipeline

from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.store.run import RunFolder
from nanogpt.store.status import status
from tests.loopback.hub import Fault
from tests.loopback.scheduler import Scheduler
from tests.loopback.space import HOSTED
from tests.runs import MICRO, add_fineweb, documents, latest, rows, sample_text, trained, weights
from tests.web.patience import LIMITS, SECONDS, LenientScheduler, wait_until
from tests.web.tabs import button, download, expect_state, go_to, open_tab, set_slider

pytestmark = [pytest.mark.slow, pytest.mark.browser]


def test_start_stop_wipe_restart_goes_on_from_the_hub(browser, launch, hub, token, home):
    add_fineweb(hub, documents(1200, words=300), group=50)
    scheduler = Scheduler()
    space = launch(
        scheduler, token_life=SECONDS, constants=LIMITS, NANOGPT_PRESET="tiny", NANOGPT_STEPS="5000", **HOSTED
    )
    page = open_tab(browser, space, "owner")
    set_slider(page, 10)
    expect(page.get_by_text("Raise the slider")).to_be_visible()
    assert not scheduler.grants
    workers = set()
    scheduler.on_worker = lambda grant: workers.add(grant.pid)
    button(page, "Start").click()
    wait_until(lambda: space.status()["step"] >= 30)
    set_slider(page, 500)
    run = RunFolder.named("default")
    wait_until(lambda: (now := status(run)).live_step > now.step + 12)
    worker = scheduler.grants[-1].pid
    os.kill(worker, signal.SIGSTOP)  # in the middle of its 500 steps, however long the click takes
    button(page, "Stop").click()
    wait_until(run.live.stop_requested)
    os.kill(worker, signal.SIGCONT)
    expect_state(page, "paused")

    stopped = space.status()
    assert len(workers) >= 4 and space.process.pid not in workers
    assert latest("default").record.execution.compile
    assert stopped["step"] == stopped["hub_step"] == len(rows("default")) < 500
    assert hub.model("owner/nanogpt-default").private
    expect(page.locator("#figures")).to_contain_text(f"step {stopped['step']}")
    assert len(page.locator("#chart polyline").first.get_attribute("points").split()) == stopped["step"]
    expect(page.locator("#chart")).to_contain_text("validation")
    assert page.get_by_role("link", name="on the Hub").get_attribute("href") == f"{hub.url}/owner/nanogpt-default"

    space.kill()
    shutil.rmtree(home)
    space.launch()
    page.reload()
    expect(page.locator("#figures")).to_contain_text(f"step {stopped['step']}")
    set_slider(page, 10)
    button(page, "Start").click()
    wait_until(lambda: space.status()["step"] > stopped["step"])
    space.process.send_signal(signal.SIGTERM)
    assert space.process.wait(SECONDS) == 0
    record = latest("default").record
    assert [row["step"] for row in rows("default")] == list(range(1, record.step + 1))
    assert record.data.train.hub.repo == "HuggingFaceFW/fineweb-edu"
    assert json.loads(hub.model("owner/nanogpt-default").files["run.json"])["step"] == record.step
    assert token not in space.log.read_text() + page.content() + run.log_tail(10**6)


def test_one_click_outlives_many_tokens_in_a_hidden_tab(browser, chromium, launch, hub):
    trained("default", steps=10**6, until=0)
    scheduler = LenientScheduler()
    space = launch(scheduler, token_life=2, constants=LIMITS | {"nanogpt.backends.zerogpu.backend.TOKEN_LIFE": 2})
    page = browser.contexts[0].pages[0]
    page.set_default_timeout(1000 * SECONDS)
    page.goto(space.url)
    expect_state(page, "paused")
    page.evaluate("times = []; document.addEventListener('visibilitychange', () => times.push(Date.now() / 1000))")
    page.evaluate("url => document.addEventListener('visibilitychange', () => navigator.sendBeacon(url))", hub.url)
    set_slider(page, 50)
    expect(page.get_by_text("At 50 steps each")).to_be_visible()  # or else each request would take a minute
    button(page, "Start").click()
    wait_until(lambda: scheduler.grants)
    browser.close()  # only disconnects; while a debugger is attached, a tab counts as in view
    cover = httpx.put(f"{chromium}/json/new?about:blank", timeout=SECONDS).json()
    httpx.get(f"{chromium}/json/activate/{cover['id']}", timeout=SECONDS)
    wait_until(lambda: "POST /" in hub.calls)  # the tab says that it is hidden
    hidden_from, earlier = time.time(), len(scheduler.tokens)

    def tokens_used():
        assert space.status()["state"] == "running"
        return len(set(scheduler.tokens[earlier:]))

    wait_until(lambda: tokens_used() >= 7)
    hidden_until = time.time()
    browser = browser.browser_type.connect_over_cdp(chromium, timeout=1000 * SECONDS)
    page = next(page for page in browser.contexts[0].pages if page.url.startswith(space.url))
    hid, *shown = page.evaluate("times")
    assert hid < hidden_from and all(moment > hidden_until for moment in shown)

    space.token_life = SECONDS  # so that the tab closes inside an event, not between two
    wait_until(lambda: ZeroGPUBackend().hand_over_time(scheduler.tokens[-1]) > time.monotonic() + SECONDS / 2)
    second = open_tab(browser, space)
    expect_state(second, "running")
    expect(button(second, "Start")).to_be_disabled()
    page.close()
    expect(button(second, "Start")).to_be_enabled()
    earlier = len(scheduler.tokens)
    button(second, "Start").click()
    wait_until(lambda: set(scheduler.tokens[earlier:]) - set(scheduler.tokens[:earlier]))


def test_the_owner_checks_the_space_in_two_calls_and_is_told_when_outside_the_frame(browser, launch, hub, token, home):
    scheduler = Scheduler()
    check = {"SETTINGS": {"gpu": MICRO}, "TIMED_SECONDS": 0.2, "CAPS": {"eager": SECONDS, "compiled": SECONDS}}
    constants = LIMITS | {f"nanogpt.runner.doctor.{name}": value for name, value in check.items()}
    space = launch(scheduler, token_life=SECONDS, constants=constants, **HOSTED)
    stranger = open_tab(browser, space, "stranger")
    expect(stranger.locator("#outside")).to_contain_text("quota is not in use")
    for way_out in ("third-party cookies", "nanogpt drive owner/space"):
        expect(stranger.locator("#outside")).to_contain_text(way_out)
    expect(stranger.locator("#sleeps")).to_be_visible()
    space_page = stranger.get_by_role("link", name="Open the Space").get_attribute("href")
    assert space_page == f"{hub.url}/spaces/owner/space"

    page = open_tab(browser, space, "owner")
    expect(page.locator("#check")).to_contain_text("It spends 2 GPU requests")
    assert not scheduler.grants
    button(page, "Check this Space").click()
    expect(button(page, "Start")).to_be_disabled()
    report = page.locator("#report textarea")
    expect(report).to_have_value(re.compile("nanogpt doctor"))
    assert "all is well" in report.input_value()
    assert "on ZeroGPU" in report.input_value()
    assert token not in page.content() + report.input_value()
    assert len(scheduler.grants) == 2
    expect(button(page, "Start")).to_be_enabled()
    assert not list(home.glob("*/checkpoint-*"))
    expect(stranger.locator("#report")).to_be_hidden()
    expect(button(stranger, "Check this Space")).to_be_hidden()

    stranger.goto(space_page)
    stranger.set_content(f'<iframe src="{space.url}" width="900" height="600"></iframe>')
    frame = stranger.frame_locator("iframe")
    expect(frame.locator("#summary")).to_contain_text("third-party cookies")
    expect(frame.locator("#outside")).to_be_hidden()


def test_without_fineweb_one_click_trains_on_the_sample(browser, launch):
    space = launch(constants=LIMITS, NANOGPT_STEPS="12")
    page = open_tab(browser, space)
    expect(page.locator("#summary")).to_contain_text("FineWeb-Edu cannot be read from here")
    expect(page.get_by_label("The built-in sample")).to_be_checked()
    button(page, "Start").focus()
    page.keyboard.press("Enter")
    expect_state(page, "finished")
    assert latest("default").record.data.train.is_sample
    assert rows("default")[-1]["loss"] < rows("default")[0]["loss"] - 1
    expect(page.get_by_label("The built-in sample")).to_be_hidden()


def test_the_page_offers_the_choice_between_diverged_copies(browser, launch, hub, token, home):
    trained("default", steps=20, until=2, hub="owner/run")
    shutil.copytree(home / "default", home / "other")
    trained("other", until=5)
    hub.faults.append(Fault("/api/", 500, times=100))
    trained("default", until=3)
    hub.faults.clear()
    page = open_tab(browser, launch(constants=LIMITS))
    button(page, "Start").click()
    expect(page.locator("#state")).to_contain_text("trained apart")
    expect(button(page, "Keep this disk's copy")).to_be_visible()
    assert latest("default").record.step == 3
    button(page, "Keep the Hub's copy").click()
    expect(page.locator("#figures")).to_contain_text("step 5")
    expect(button(page, "Keep the Hub's copy")).to_be_hidden()
    assert weights("default") == weights("other") and list(home.glob("default/set-aside/step-3-*"))


def test_from_an_upload_to_a_model_in_transformers(browser, launch, hub, token, home, tmp_path):
    hostile = '<img src=x onerror="window.hacked=1"> **bold** '
    (tmp_path / "my text.txt").write_text(hostile + sample_text()[:60_000], encoding="utf-16")
    space = launch(Scheduler(), token_life=SECONDS, constants=LIMITS, **HOSTED)
    page = open_tab(browser, space, "owner", viewport={"width": 390, "height": 800}, color_scheme="dark")
    go_to(page, "New run")
    page.get_by_label("Name").fill("mine")
    page.get_by_role("radio", name="Your files").check()
    page.locator("#uploads input[type=file]").set_input_files(tmp_path / "my text.txt")
    expect(page.locator(".file-preview")).to_be_visible()
    page.get_by_text("Other settings").click()
    settings = f"preset=tiny\nsteps=90000\ncontext=64\ncompile=false\nsample_prompt={hostile}"
    page.get_by_label("KEY=VALUE").fill(settings)
    button(page, "Show the plan").click()
    for words in ("Parameters", "Passes over the data", "Days of free quota", "repeats the data", hostile.strip()):
        expect(page.locator("#plan")).to_contain_text(words)
    assert not space.scheduler.grants

    button(page, "Create the run").click()
    expect(page.locator("h2.run")).to_contain_text("mine")
    set_slider(page, 10)
    space.scheduler.queue_after(2)
    button(page, "Start").click()
    expect(page.locator("#samples")).to_contain_text(hostile.strip())
    go_to(page, "Playground")  # during the Start
    page.get_by_role("textbox", name="Prompt").fill("Café <b>")
    button(page, "Generate").click()
    wait_until(lambda: len(page.locator("#output textarea").input_value()) > len("Café <b>"))
    assert page.locator("#output textarea").input_value().startswith("Café <b>")
    go_to(page, "Train")
    button(page, "Stop").click()
    expect_state(page, "paused")
    assert page.evaluate("window.hacked") is None
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")

    go_to(page, "Download")
    download(page, "transformers", "mine(-best)?.zip").extractall(tmp_path / "model")
    expect(page.locator("#downloads")).to_contain_text("needs transformers 5")
    whole_run = download(page, "The whole run", "mine-run.zip")
    (folder,) = (tmp_path / "model").iterdir()  # the best or the latest, as Stop happened to fall
    generate = pipeline("text-generation", model=str(folder), device="cpu")
    assert generate("The", max_new_tokens=5)[0]["generated_text"].startswith("The")
    assert download(page, "GGUF f32", ".*f32.zip").read(f"{folder.name}-f32/{folder.name}.gguf")[:4] == b"GGUF"

    step = latest("mine").record.step
    space.kill()
    shutil.rmtree(home)
    space.launch()
    page.reload()
    go_to(page, "Runs")
    expect(page.locator("#runs")).to_contain_text("owner/nanogpt-mine")
    page.get_by_label("Run or Hub repo").fill("owner/nanogpt-mine")
    page.keyboard.press("Enter")
    button(page, "Open").click()
    expect(page.locator("#figures")).to_contain_text(f"step {step}")
    set_slider(page, 10)
    space.scheduler.queue_after(len(space.scheduler.grants) + 1)
    button(page, "Start").click()
    wait_until(lambda: latest("mine").record.step > step)

    space.kill()
    shutil.rmtree(home)
    whole_run.extractall(home)
    assert trained("mine", until=step + 1, hub=None).record.step == step + 1
