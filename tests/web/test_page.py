"""What only a browser shows: edits, reloads, scrolling and layout. The tests share one Space, and each makes a run."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from nanogpt.store.run import RunFolder
from tests.loopback.scheduler import Scheduler
from tests.loopback.space import HOSTED, Space
from tests.runs import latest
from tests.web.patience import LIMITS, SECONDS, wait_until
from tests.web.tabs import button, create_run, expect_state, fill_in_run, go_to, open_tab, set_slider, steps_box

pytestmark = [pytest.mark.slow, pytest.mark.browser]

PHONE = {"viewport": {"width": 375, "height": 700}, "is_mobile": True}
TABS = {  # and what each shows last
    "Train": "#log",
    "New run": "text=Show the plan",
    "Runs": "#comparison table",
    "Score": "text=Score this run",
    "Playground": "text=Open to visitors",
    "Download": "text=In which form",
}
OVERLAPS = """() => {
    const kinds = "h1, h2, p, dt, dd, pre, button, input, textarea, a.download, .info-text, [data-testid=block-info]";
    const parts = [...document.querySelectorAll(kinds)]
        .filter((part) => part.checkVisibility({opacityProperty: true}) && !part.closest(".visually-hidden, .sr-only"))
        .map((part) => [part, part.getBoundingClientRect()]);
    const name = (part) => (part.innerText || part.ariaLabel || part.outerHTML).slice(0, 40);
    const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
    return parts.flatMap(([part, box], index) => [
        ...(box.left < 0 || box.right > 375 ? [`${name(part)} / the edge`] : []),
        ...parts.slice(index + 1)
            .filter(([other, its]) => !part.contains(other) && meet(box, its))
            .map(([other]) => `${name(part)} / ${name(other)}`),
    ]);
}"""
HINT_CONTRASTS = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = (layers) => {
        for (canvas.fillStyle of layers) canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
            .map((v) => (v /= 255) <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (part) => part ? [...behind(part.parentElement), getComputedStyle(part).backgroundColor] : ["white"];
    const hints = ".info-text, [data-testid=block-info], .caption, dt, figcaption, [placeholder]";
    return [...document.querySelectorAll(hints)].filter((part) => part.checkVisibility()).map((part) => {
        const color = getComputedStyle(part, part.placeholder ? "::placeholder" : null).color;
        const ratio = luminance([...behind(part), color]) / luminance(behind(part));
        return Math.max(ratio, 1 / ratio);
    });
}"""


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    folder = tmp_path_factory.mktemp("space")
    options = {"token_life": SECONDS, "constants": LIMITS, "NANOGPT_HOME": str(folder / "home"), **HOSTED}
    with closing(Scheduler()) as scheduler, closing(Space(folder / "app.log", scheduler, **options)) as space:
        yield space


@pytest.fixture
def page(browser, space, hub, monkeypatch):
    monkeypatch.setenv("NANOGPT_HOME", space.env["NANOGPT_HOME"])
    return open_tab(browser, space, "owner", **PHONE)


def after_refreshes(page, count=2):
    for _ in range(count):
        with page.expect_response(lambda reply: re.search(r'("\d+",){10}', reply.request.post_data or "")):
            pass  # only the Train tab's refresh sends that many checksums


def test_the_refresh_leaves_an_edit_alone_and_the_box_ends_as_the_server_has_it(browser, space, page):
    create_run(page, "edited", steps=10**6)
    box, on_server = steps_box(page), steps_box(open_tab(browser, space, "owner"))
    page.bring_to_front()
    box.clear()
    for digit in "1350":
        page.keyboard.type(digit)
        after_refreshes(page)
    expect(on_server).to_have_value("1350")
    assert box.input_value() == "1350"

    box.clear()
    box.blur()
    expect(box).to_have_value("1350")
    box.fill("5")
    box.blur()
    expect(on_server).to_have_value("10")
    expect(box).to_have_value("10")

    track = page.get_by_label("range slider for Steps per GPU request")
    track.hover()
    page.mouse.down()
    dragged = box.input_value()
    after_refreshes(page, 4)
    assert box.input_value() == dragged != "10"
    page.mouse.up()
    expect(on_server).to_have_value(dragged)


def test_an_open_ended_start_outlasts_a_reload_and_a_while_offline(space, page):
    fill_in_run(page, "endless")
    page.get_by_role("checkbox", name="Open-ended").check()
    expect(page.get_by_role("textbox", name="Budget")).to_be_hidden()
    button(page, "Create the run").click()
    expect(page.locator("#summary")).to_contain_text("This run is open-ended")
    set_slider(page, 10)
    button(page, "Start").click()
    expect(page.locator("#summary")).to_contain_text("Keep this tab open")
    live = RunFolder.named("endless").live
    start = live.holder.read().start_id

    def takes_more_requests():
        earlier = len(space.scheduler.grants)
        wait_until(lambda: page.title() and len(space.scheduler.grants) > earlier + 2)

    page.reload()
    takes_more_requests()
    expect(page.locator("#summary")).to_contain_text("Keep this tab open")
    page.context.set_offline(True)
    space.drop_connections()
    expect(page.get_by_text("Connection to the server was lost")).to_be_visible()
    with page.expect_navigation():  # Gradio reloads the page when the server answers again
        page.context.set_offline(False)
    takes_more_requests()
    assert live.holder.read().start_id == start
    button(page, "Stop").click()
    expect(page.locator("#state")).to_contain_text("Stopped. Step")
    assert not latest("endless").record.finished


def test_the_form_shows_errors_in_view_drops_a_stale_plan_and_warns_on_create(page):
    plan, budget = page.locator("#plan"), page.get_by_role("textbox", name="Budget")
    fill_in_run(page, "warned", steps=10**5)
    budget.fill("soon")
    button(page, "Create the run").click()
    expect(plan).to_contain_text("“Budget”")
    expect(plan).to_be_in_viewport(ratio=0.9)
    budget.clear()
    button(page, "Show the plan").click()
    expect(plan).to_contain_text("100,000")
    expect(plan.locator("dt").first).to_be_in_viewport()

    page.get_by_label("Look up a setting").fill("warmup")
    expect(page.locator("#settings")).not_to_contain_text("lora_rank")
    expect(page.locator("#settings")).to_contain_text("warmup")
    page.get_by_role("textbox", name="Name").fill("warned-too")
    expect(plan).not_to_contain_text("100,000")

    button(page, "Create the run").click()
    expect(page.get_by_text("This plan repeats the data").first).to_be_in_viewport()


def test_on_a_phone_every_tab_is_in_reach_nothing_overlaps_and_hints_are_readable(page):
    create_run(page, "laid-out", steps=3)
    button(page, "Start").click()
    expect_state(page, "finished")
    for tab, last in TABS.items():
        go_to(page, tab)
        expect(page.locator(last).first).to_be_visible()
        wait_until(lambda: page.evaluate("document.getAnimations().every((each) => each.playState != 'running')"))
        assert page.evaluate(OVERLAPS) == [], tab
        for is_dark in (True, False):
            page.evaluate("isDark => document.body.classList.toggle('dark', isDark)", is_dark)
            wait_until(lambda: min(page.evaluate(HINT_CONTRASTS), default=21) >= 4.5)  # colours change gradually

    go_to(page, "Train")
    page.get_by_label("How much more").fill("lots")
    button(page, "Train more").click()
    expect(page.get_by_text("“How much more” cannot be 'lots'")).to_be_in_viewport()
