"""The page in a browser: what it does about an outage of the Hub, and what a visitor is shown meanwhile."""

import json
import shutil

import httpx
import pytest
from playwright.sync_api import expect

from nanogpt.store.status import Status
from tests.loopback.hub import Fault
from tests.loopback.space import HOSTED
from tests.runs import trained
from tests.web.patience import LIMITS
from tests.web.tabs import button, expect_state, go_to, open_tab
from tests.web.test_access import call, visitor

pytestmark = [pytest.mark.slow, pytest.mark.browser]
REPO = "owner/hidden-repo"
QUICK = LIMITS | {"nanogpt.web.state.RETRY_SECONDS": 0.5, "nanogpt.hub.mirror.RETRY_WAITS": [0.01]}


def test_the_page_outlasts_two_outages_and_shows_a_visitor_one_run(browser, launch, hub, token, home, tmp_path):
    trained("default", steps=6, until=2, hub=REPO)
    shutil.rmtree(home / "default")
    trained("hidden-run", steps=1)
    hub.faults.append(Fault("/api/", 503, times=10**6))
    space = launch(constants=QUICK, NANOGPT_HUB_REPO=REPO, **HOSTED)
    page = open_tab(browser, space, "owner")
    expect_state(page, "waiting")
    assert space.status()["state"] != "new"

    hub.faults[:] = [Fault("POST .*/commit/", 503, times=10**6)]
    expect(page.locator("#figures")).to_contain_text("step 2")
    button(page, "Start").click()
    expect(page.locator("#summary")).to_contain_text("A restart of the Space would lose steps 3 to 6")

    stranger = open_tab(browser, space)
    expect(stranger.locator("#figures")).to_contain_text("4 steps behind")
    go_to(stranger, "Runs")
    expect(stranger.locator("#runs")).to_contain_text("default")
    http, config = visitor(space, None), httpx.get(f"{space.url}/config").json()
    seen = stranger.content() + json.dumps([config, space.status()]) + http.get("/gradio_api/info").text
    for event in (event for event in config["dependencies"] if event["backend_fn"]):
        seen += call(http, event["id"], [None] * len(event["inputs"]))
    compare = next(c["id"] for c in config["components"] if c["props"].get("label") == "Compare")
    runs = next(event for event in config["dependencies"] if compare in event["inputs"])
    seen += call(http, runs["id"], [["hidden-run"], *[None] * (len(runs["inputs"]) - 1)])
    assert [secret for secret in ("hidden-run", "hidden-repo", str(tmp_path)) if secret in seen] == []
    assert space.status().keys() == Status.model_fields.keys()
    assert space.client(token).predict(api_name="/status")["hub_repo"] == REPO

    hub.faults.clear()
    expect(page.locator("#state")).to_contain_text(f"Step 6 is saved to {REPO}")
    assert json.loads(hub.model(REPO).files["run.json"])["step"] == 6
