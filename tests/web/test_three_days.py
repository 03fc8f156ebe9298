import shutil

import pytest
from playwright.sync_api import expect

from tests.loopback.scheduler import Scheduler
from tests.loopback.space import HOSTED
from tests.runs import add_fineweb, documents, latest, rows
from tests.tasks import add_tasks
from tests.web.patience import LIMITS, SECONDS, wait_until
from tests.web.tabs import button, create_run, expect_state, go_to, open_tab, set_slider

pytestmark = [pytest.mark.full, pytest.mark.browser]
REPO = "owner/nanogpt-mine"


def test_three_days_with_an_empty_disk_each_morning(browser, launch, hub, token, home):
    add_fineweb(hub, documents(400, words=200))
    add_tasks(hub, count=6)
    scheduler = Scheduler(calls=1)
    space = launch(scheduler, token_life=SECONDS, constants=LIMITS, **HOSTED)

    def next_morning(page, calls):
        page.context.close()
        space.kill()
        shutil.rmtree(home)
        scheduler.calls += calls
        space.launch()
        page = open_tab(browser, space, "owner", timezone_id="Asia/Tokyo")
        expect(page.locator("h2.run")).to_contain_text("mine")
        return page

    # Day 1: train to the end, which takes the day's one request.
    page = open_tab(browser, space, "owner")
    create_run(page, "mine", source="FineWeb-Edu", steps=20)
    button(page, "Start").click()
    expect_state(page, "finished")
    first = latest("mine")

    # Day 2: train more, until the quota ends.
    page = next_morning(page, calls=1)
    expect(page.locator("#state")).to_contain_text(f"Step 20 is saved to {REPO}")
    assert "Step 20 of 20 saved" in page.locator("#log textarea").input_value()
    set_slider(page, 20)
    page.get_by_label("How much more").fill("40")
    button(page, "Train more").click()
    expect_state(page, "out of quota")
    expect(page.locator("#state")).to_contain_text("JST")

    # Day 3: finish, score, and let a visitor try it.
    page = next_morning(page, calls=1)
    expect(page.locator("#summary")).to_contain_text("Step 40 of 60")
    assert len(scheduler.grants) == 2
    button(page, "Start").click()
    expect_state(page, "finished")
    expect(page.locator("#figures")).to_contain_text(f"from {first.record.val_bits_per_byte:.3f} at step 20")
    assert latest("mine").record.val_loss < first.record.val_loss
    assert [row["step"] for row in rows("mine")] == list(range(1, 61))
    assert "stages/step-20/model.safetensors" in hub.model(REPO).files

    go_to(page, "Score")
    button(page, "Score this run").click()
    visitor = open_tab(browser, space)
    go_to(visitor, "Playground")
    expect(visitor.locator("#playground")).to_contain_text("closed to visitors")
    go_to(visitor, "Train")
    go_to(page, "Playground")
    button(page, "Open to visitors").click()
    expect(page.locator("#visitors")).to_contain_text("Visitors can try")
    go_to(visitor, "Playground")
    visitor.get_by_role("textbox", name="Prompt").fill("Once")
    button(visitor, "Generate").click()
    wait_until(lambda: len(visitor.locator("#output textarea").input_value()) > len("Once"))

    go_to(page, "Score")
    expect(page.locator("#scores .task")).to_contain_text(["GPT-2"] * 3)
    wait_until(lambda: b"LAMBADA" in hub.model(REPO).files["README.md"])
    assert len(scheduler.grants) == 3
    space.process.terminate()
    assert space.process.wait(SECONDS) == 0
    assert "reopen-playground/owner/space" in hub.model(REPO).files
