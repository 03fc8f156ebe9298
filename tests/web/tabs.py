"""A browser tab on the page."""

import re
import zipfile

from playwright.sync_api import expect

from tests.loopback.space import session_cookie
from tests.runs import MICRO
from tests.web.patience import SECONDS

expect.set_options(timeout=1000 * SECONDS)


def open_tab(browser, space, user=None, **options):
    context = browser.new_context(**options)
    if user:
        context.add_cookies([{"name": "session", "value": session_cookie(user), "url": space.url}])
    page = context.new_page()
    page.set_default_timeout(1000 * SECONDS)
    page.goto(space.url)
    expect(page.locator("#state")).to_be_visible()
    return page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def go_to(page, tab):
    page.get_by_role("tab", name=tab, exact=True).click()


def choose(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option).click()
    expect(page.get_by_role("option")).to_have_count(0)  # the list fades out


def steps_box(page):
    return page.get_by_label(re.compile("number input for Steps per GPU request"))


def set_slider(page, steps):
    steps_box(page).fill(str(steps))


def fill_in_run(page, name, source="Built-in sample", **settings):
    """The New run form, for a micro model."""
    go_to(page, "New run")
    page.get_by_role("textbox", name="Name").fill(name)
    page.get_by_role("radio", name=source).check()
    page.get_by_text("Other settings", exact=True).click()
    lines = (f"{key}={value}" for key, value in (MICRO | {"compile": False} | settings).items())
    page.get_by_label("KEY=VALUE").fill("\n".join(lines))


def create_run(page, name, **form):
    fill_in_run(page, name, **form)
    button(page, "Create the run").click()
    expect(page.locator("h2.run")).to_contain_text(name)


def download(page, form, file_name):
    """On the Download tab. Returns the archive."""
    page.get_by_role("radio", name=form).check()
    button(page, "Export").click()
    with page.expect_download() as started:
        page.get_by_role("link", name=re.compile(f"Download {file_name}")).click()
    return zipfile.ZipFile(started.value.path())


def expect_state(page, state):
    expect(page.locator(".badge")).to_have_text(state)
