import shutil

import pytest
from playwright.sync_api import expect

from nanogpt import Run
from nanogpt.web.new_run_form import BUILT_IN, SCRATCH, Form
from tests.loopback.space import HOSTED
from tests.runs import latest, trained, weights
from tests.web.handlers import OWNER, VISITOR, Page
from tests.web.patience import LIMITS
from tests.web.tabs import button, go_to, open_tab


@pytest.fixture
def runs(hub, token, home):
    """`old` is only on the Hub, and `first` was trained last."""
    old = trained("old", steps=3, hub="owner/nanogpt-old").record
    shutil.rmtree(home / "old")
    trained("first", steps=9, hub="owner/nanogpt-first")
    return old


@pytest.fixture
def page(runs, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/space")
    page = Page()
    page.app.select(Run("first"))
    return page


def shown(changes):
    return " ".join(value for value in changes.values() if isinstance(value, str))


def question_in(changes):
    return next(value for value in changes.values() if isinstance(value, tuple))


def test_a_visitor_sees_the_selected_run_alone_and_no_private_repo(page):
    table = shown(page.shown("runs_tab", VISITOR, ["old"]))
    assert "9 of 9" in table
    assert "old" not in table
    assert "owner/" not in table


def test_the_table_and_the_comparison_follow_training_without_asking_the_hub(page, hub):
    before = page.shown("runs_tab", OWNER, ["first"])
    trained("first", more=1)
    hub.calls.clear()
    after = page.shown("runs_tab", OWNER, ["first"])
    assert "10 of 10" in after["runs"] and "owner/nanogpt-old" in after["runs"]
    assert after["comparison"] != before["comparison"]
    assert not hub.calls


def test_a_run_that_changed_since_the_question_is_asked_about_again(page):
    question = question_in(page.handler("runs_tab", "on_ask")(OWNER, "first"))
    trained("first", more=1)
    assert "Delete first (step 10)" in shown(page.handler("runs_tab", "on_delete")(OWNER, question, False))
    assert latest("first")


def test_a_tick_that_was_not_asked_about_deletes_no_repo(page, hub):
    question = question_in(page.handler("runs_tab", "on_ask")(OWNER, "first"))
    assert "cannot be undone" in shown(page.handler("runs_tab", "on_delete")(OWNER, question, True))
    assert ("model", "owner/nanogpt-first") in hub.repos


@pytest.mark.parametrize(("with_hub", "state", "step"), [(False, "paused", 2), (True, "new", 0)])
def test_a_deleted_default_is_new_only_if_start_would_begin_anew(page, with_hub, state, step):
    trained("default", steps=9, until=2, hub="owner/nanogpt-default")
    question = question_in(page.handler("runs_tab", "on_ask")(OWNER, "default", with_hub))
    page.handler("runs_tab", "on_delete")(OWNER, question, with_hub)
    page.app.select(Run("default"))
    facts, parts = page.app.status(page.app.run), page.shown("train_tab", OWNER, "", "")
    assert (facts.state, facts.step) == (state, step)
    assert f'"badge {state}"' in parts["summary"]["value"]
    assert parts["welcome"]["visible"] == with_hub
    assert "owner/nanogpt" not in str(page.shown("train_tab", VISITOR, "", ""))


def test_deleting_the_run_that_visitors_try_closes_the_playground(page, hub):
    page.app.public_playground.open(Run("first"))
    page.handler("runs_tab", "on_delete")(OWNER, question_in(page.handler("runs_tab", "on_ask")(OWNER, "first")), False)
    page.app.public_playground.shut_down()
    assert not [name for name in hub.model("owner/nanogpt-first").files if "playground" in name]
    assert page.app.run.name == "default"


@pytest.mark.parametrize("fields", [{"name": "old"}, {"name": "fresh", "more": "hub=owner/nanogpt-old"}])
def test_a_create_that_is_refused_leaves_the_run_in_its_way_alone(page, home, fields):
    form = dict.fromkeys(Form._fields) | {"goal": SCRATCH, "source": BUILT_IN, "budget": "1m", "preset": "tiny"}
    assert "note error" in page.handler("new_run_tab", "on_create")(OWNER, *Form(**form | fields))[0]
    assert not (home / fields["name"]).exists()
    page.handler("runs_tab", "on_open")(OWNER, "old")
    assert "note error" not in page.shown("train_tab", OWNER, "", "")["summary"]["value"]


def pick(page, name):
    page.get_by_label("Run or Hub repo").click()
    page.get_by_role("option", name=name, exact=True).click()
    expect(page.get_by_role("option")).to_have_count(0)  # the list fades out


@pytest.mark.slow
@pytest.mark.browser
def test_a_run_on_the_hub_is_compared_and_forked_and_the_fork_is_deleted(runs, browser, launch, hub, home):
    page = open_tab(browser, launch(constants=LIMITS, **HOSTED), "owner")
    go_to(page, "Runs")
    expect(page.locator("#runs tr", has_text="only on the Hub")).to_contain_text(f"3 of 3{runs.val_bits_per_byte:.3f}")
    expect(page.locator("#comparison")).to_contain_text("first has the fewest")
    assert not (home / "old").exists()

    pick(page, "old")
    button(page, "Fork…").click()
    page.get_by_label("What to call the fork").fill("child")
    button(page, "Create the fork").click()
    expect(page.locator("h2.run")).to_be_visible()
    expect(page.locator("h2.run")).to_contain_text("child")
    assert weights("child") == weights("old")

    go_to(page, "Runs")
    news, row = page.locator("#runs-news"), page.locator("#runs tr", has_text="child")
    expect(row).to_contain_text("here and owner/nanogpt-child")
    button(page, "Delete…").click()
    expect(news).to_contain_text("Delete child (step 3) from this disk? It stays in the Hub repo")
    assert (home / "child").exists()
    button(page, "Delete it").click()
    expect(row).to_contain_text("only on the Hub")
    pick(page, "child")
    expect(news).to_contain_text("Deleted child from this disk.")  # it outlasts the change of the chosen run

    button(page, "Delete…").click()
    expect(button(page, "Delete it")).to_be_disabled()
    page.get_by_label("Delete its Hub repo too").check()
    button(page, "Delete it").click()
    expect(row).to_have_count(0)
    left = sorted(name.partition("-private-")[0] for _, name in hub.repos if name.startswith("owner/"))
    assert left == 2 * ["owner/nanogpt-first"] + 2 * ["owner/nanogpt-old"]
