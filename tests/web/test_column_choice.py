import pytest
from playwright.sync_api import expect

from tests.loopback.scheduler import Scheduler
from tests.loopback.space import HOSTED
from tests.runs import latest
from tests.web.patience import LIMITS, SECONDS
from tests.web.tabs import button, choose, go_to, open_tab

pytestmark = [pytest.mark.slow, pytest.mark.browser]


def test_the_last_choice_of_a_column_is_shown_and_trained_on_however_late_a_reply_is(
    browser, launch, hub, token, home, tmp_path
):
    rows = "".join(f"Why {n}?,Because of reason number {n} and no other.\n" for n in range(1000))
    (tmp_path / "cards.csv").write_text("front,back\n" + rows)
    page = open_tab(browser, launch(Scheduler(), token_life=SECONDS, constants=LIMITS, **HOSTED), "owner")
    go_to(page, "New run")
    page.get_by_label("Name").fill("mine")
    page.get_by_role("radio", name="Your files").check()
    page.locator("#uploads input[type=file]").set_input_files(tmp_path / "cards.csv")
    expect(page.locator(".file-preview")).to_be_visible()
    page.get_by_role("checkbox", name="N-gram memory").check()
    page.get_by_text("Other settings").click()
    page.get_by_label("KEY=VALUE").fill("preset=tiny\ncontext=64\ntokenizer=bytes")
    expect(page.locator("#first-rows")).to_contain_text("Why 0?")

    held, column = [], "Column with the text"
    page.route(
        "**/gradio_api/run/**",
        lambda route: held.append(route) if "text_column" in (route.request.post_data or "") else route.continue_(),
    )

    def wait_for_request(number):
        while len(held) < number:
            page.wait_for_timeout(50)

    choose(page, column, "front")
    wait_for_request(1)
    choose(page, column, "back")
    held[0].continue_()
    wait_for_request(2)
    expect(page.get_by_label(column)).to_have_value("back")
    expect(page.locator("#learnt pre")).to_have_count(0)
    held[1].continue_()
    expect(page.locator("#learnt pre")).to_contain_text("Because of reason number 0")
    button(page, "Create the run").click()
    expect(page.locator("h2.run")).to_contain_text("mine")
    assert latest("mine").record.settings.text_column == "back"
    assert latest("mine").record.settings.architecture == "ngram"
