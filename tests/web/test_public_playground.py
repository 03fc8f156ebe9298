import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import gradio as gr
import pytest

from nanogpt import Run, UserError
from nanogpt.web import playground_tab, visitors
from nanogpt.web.playground_tab import REPLIES_A_MINUTE
from nanogpt.web.visitors import PublicPlayground
from nanogpt.web.worker import KeptWorker
from tests.loopback.hub import Fault
from tests.runs import trained
from tests.web.handlers import OWNER, VISITOR, Page

REPO, MARK = "owner/nanogpt-default", "reopen-playground/owner/space"


@pytest.fixture(autouse=True)
def space(hub, token, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/space")
    trained("default", steps=2, hub=REPO)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(playground_tab, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def page(monkeypatch, clock):
    def stream(self, job, seconds):  # in this process; the browser tests use the real worker
        pieces = []
        job(pieces.append)
        yield from pieces

    monkeypatch.setattr(KeptWorker, "stream", stream)
    return Page()


@pytest.fixture
def opened(page):
    page.click("Open to visitors")(OWNER)
    return page


def generating(page, who, prompt="The", tokens=5):
    return page.handler("playground_tab", "on_generate")(who, prompt, "Latest", tokens, 1, 0, 1, 0)


def generate(page, who, **options):
    return list(generating(page, who, **options))[-1]


def opened_on(name):
    public = PublicPlayground(nullcontext)
    public.open(Run(name))
    return public


def restarted(home, after_shutdown_of=None):
    if after_shutdown_of:
        after_shutdown_of.shut_down()
    shutil.rmtree(home)
    public = PublicPlayground(nullcontext)
    public.sync()
    return public


def test_it_is_closed_until_the_owner_opens_it(page):
    with pytest.raises(gr.Error, match="closed to visitors"):
        generate(page, VISITOR)
    with pytest.raises(gr.Error, match="may do that"):
        page.click("Open to visitors")({"preferred_username": "stranger"})
    assert page.app.public_playground.run is None


def test_visitors_get_the_opened_run_whichever_the_owner_looks_at(opened):
    expected = generate(opened, OWNER)
    trained("private", steps=2, seed=1)
    opened.app.select(Run("private"))
    assert generate(opened, VISITOR) == expected != generate(opened, OWNER)


def test_a_visitor_may_chat_with_an_assistant_but_not_have_it_continue_raw_text(page, tmp_path):
    rows = ({"question": f"Is {number} fine?", "answer": "Yes."} for number in range(60))
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trained("base", steps=1, context=64)
    trained(
        "assistant", steps=1, context=64, init_from="base", data=str(tmp_path / "pairs.jsonl"), system_prompt="Hush"
    )
    page.app.public_playground.open(Run("assistant"))
    turns = []
    list(page.handler("playground_tab", "on_send")(VISITOR, "Is 1 fine?", turns, "", False, "Latest", 5, 1, 0, 1, 0))
    assert [turn.run for turn in turns] == ["assistant"]
    with pytest.raises(gr.Error, match="not open to visitors"):
        generate(page, VISITOR)
    page.app.select(Run("assistant"))
    assert generate(page, OWNER)
    boxes = [page.shown("playground_tab", user)["System instructions (optional)"] for user in (OWNER, VISITOR)]
    assert [box["placeholder"] for box in boxes] == ["Hush", ""]


def test_it_grants_nothing_else(opened):
    for module, name, inputs in (
        ("score_tab", "on_start", ()),
        ("downloads", "on_export", ("latest", "model")),
        ("runs_tab", "on_open", ("default",)),
        ("runs_tab", "on_fork", ("default", "copy")),
        ("runs_tab", "on_ask", ("default",)),
    ):
        with pytest.raises(gr.Error, match="may do that"):
            opened.handler(module, name)(VISITOR, *inputs)
    with pytest.raises(gr.Error, match="may do that"):
        opened.click("Close to visitors")(VISITOR)
    assert "comparison" not in opened.shown("runs_tab", VISITOR, ["default"])


@pytest.mark.parametrize(("options", "limit"), [({"prompt": "a" * 501}, "500 characters"), ({"tokens": 151}, "150")])
def test_a_visitors_lengths_are_shorter_than_the_owners(opened, options, limit):
    with pytest.raises(gr.Error, match=f"at most {limit}"):
        generate(opened, VISITOR, **options)
    assert generate(opened, OWNER, **options)


def test_visitors_share_a_rate_that_does_not_bind_the_owner(opened, clock):
    for _ in range(REPLIES_A_MINUTE):
        generate(opened, VISITOR)
    clock.now += 45
    with pytest.raises(gr.Error, match="Try again in 15 s"):
        generate(opened, VISITOR)
    assert generate(opened, OWNER)
    clock.now += 15
    assert generate(opened, VISITOR)


def test_a_second_visitor_is_turned_away_until_an_abandoned_reply_runs_out(opened, clock):
    next(abandoned := generating(opened, VISITOR))
    with pytest.raises(gr.Error, match="another visitor"):
        generate(opened, VISITOR)
    assert generate(opened, OWNER)
    clock.now += 120
    assert generate(opened, VISITOR)
    abandoned.close()


def test_closing_ends_a_reply_that_is_under_way(opened):
    next(reply := generating(opened, VISITOR))
    opened.click("Close to visitors")(OWNER)
    with pytest.raises(gr.Error, match="closed to visitors"):
        next(reply)


def test_a_visitor_is_not_told_the_cause_of_a_failure(opened, home):
    for file in home.glob("default/checkpoint-*/model.safetensors"):
        file.write_bytes(b"damaged")
    with pytest.raises(gr.Error, match="The model could not answer"):
        generate(opened, VISITOR)


def test_the_choice_survives_restarts_and_further_training(home):
    public = opened_on("default")
    trained("default", more=2)
    public = restarted(home, restarted(home, public))
    assert public.run.status().step == 4
    public.close()
    assert restarted(home, public).run is None


def test_a_mark_that_is_left_after_the_next_launch_is_still_found(hub, home, monkeypatch):
    monkeypatch.setattr(visitors, "LATE_SECONDS", -1)
    public = PublicPlayground(nullcontext)
    public.sync()
    opened_on("default").shut_down()
    shutil.rmtree(home)
    public.catch_up()
    assert public.run.name == "default"
    assert MARK not in hub.model(REPO).files


def test_another_space_of_the_owner_stays_closed(home, monkeypatch):
    opened_on("default").shut_down()
    monkeypatch.setenv("SPACE_ID", "owner/other")
    assert restarted(home).run is None


def test_opening_another_run_closes_the_first(hub, home):
    trained("second", steps=2, hub="owner/nanogpt-second")
    public = opened_on("default")
    public.open(Run("second"))
    assert restarted(home, public).run.name == "second"


def test_a_later_run_of_the_same_name_is_not_open(home):
    public = PublicPlayground(nullcontext)
    public.open(Run("default"))
    shutil.rmtree(home / "default")
    trained("default", steps=2)
    assert public.run is None


@pytest.mark.parametrize("was_reopened", [False, True])
def test_closed_in_an_outage_it_stays_closed_after_a_restart(hub, home, was_reopened):
    public = restarted(home, opened_on("default")) if was_reopened else opened_on("default")
    hub.faults.append(Fault("/api/", 500, times=100))
    public.close()
    assert public.run is None
    public.shut_down()
    hub.faults.clear()
    assert restarted(home).run is None


def test_it_does_not_open_while_a_mark_cannot_be_removed(hub, home):
    opened_on("default").shut_down()
    hub.faults.append(Fault("POST .*/commit/", 500, times=100))
    public = restarted(home)
    with pytest.raises(UserError):
        public.open(Run("default"))
    assert public.run is None
    hub.faults.clear()
    public.catch_up()
    assert public.run.name == "default"
    assert MARK not in hub.model(REPO).files


def test_the_mark_of_an_earlier_version_opens_nothing_and_is_removed(hub, home):
    repo = hub.model(REPO)
    repo.commit(repo.files | {"playground/owner/space": b"open"})
    assert restarted(home).run is None
    assert "playground/owner/space" not in repo.files
