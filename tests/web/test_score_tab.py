"""The whole way, from the button to the card, is in test_three_days.py."""

import re

import pytest

from nanogpt import Run
from nanogpt.store import scores
from nanogpt.store.scores import Accuracy, TaskScore
from nanogpt.web import score_tab
from nanogpt.web.score_tab import verdict
from tests.runs import latest, trained, wait_until
from tests.web import jobs
from tests.web.handlers import OWNER, VISITOR, Page


@pytest.fixture
def page(monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/space")
    return Page()


def score(ours, gpt2=None, chance=0.5, step=2):
    theirs = None if gpt2 is None else Accuracy(accuracy=gpt2, stderr=0, items=100)
    return TaskScore(accuracy=ours, stderr=0, items=100, chance=chance, gpt2=theirs, source="a", digest="a", step=step)


@pytest.mark.parametrize(
    ("measured", "words"),
    [
        (score(0.62, 0.85), "Better than chance (50%). Worse than GPT-2."),
        (score(0.58, 0.70), "Cannot be told from chance (50%). Cannot be told from GPT-2."),
        (score(0.95, 0.80), "Better than chance (50%). Better than GPT-2."),
        (score(0.35), "Worse than chance (50%)."),
        (score(0.0, chance=0.0), "Cannot be told from chance (0%)."),
    ],
)
def test_a_difference_counts_only_if_the_intervals_are_apart(measured, words):
    assert verdict(measured) == words


def test_each_bar_has_its_interval_and_chance_and_old_scores_say_so(page):
    record = trained("default", steps=4, until=2).record
    scores.add(Run("default").path, record, {"blimp": score(0.6, 0.8)})
    results = page.shown("score_tab", VISITOR)["scores"]
    assert re.findall(r'<line x1="([\d.]+)%" x2="([\d.]+)%" y1="11"', results) == [
        ("50.20", "69.06"),  # Wilson's intervals for 60 and 80 of 100
        ("71.12", "86.66"),
    ]
    assert results.count('class="chance" x1="50.00%"') == 2
    assert "the run is now" not in results
    trained("default")
    assert "These are of step 2, and the run is now at step 4" in page.shown("score_tab", OWNER)["scores"]


def test_there_is_no_button_without_a_model_or_for_a_visitor(page):
    assert not page.shown("score_tab", OWNER)["Score this run"]["visible"]
    trained("default", steps=1)
    assert page.shown("score_tab", OWNER)["Score this run"]["visible"]
    assert not page.shown("score_tab", VISITOR)["Score this run"]["visible"]


def test_scoring_shows_progress_after_a_reload_and_can_be_stopped(page):
    before = trained("default", steps=1).digests
    page.handler("score_tab", "on_start")(OWNER)
    assert "<progress" in page.shown("score_tab", OWNER)["scoring"]
    page.click("Stop scoring")(OWNER)
    status, start, *_ = page.shown("score_tab", OWNER).values()
    assert "Scoring was stopped" in status
    assert start["visible"]
    assert latest("default").digests == before


@pytest.mark.slow
def test_a_failure_is_shown_with_its_cause(page, monkeypatch):
    trained("default", steps=1)
    monkeypatch.setattr(score_tab, "partial", lambda *_: jobs.refuse)
    page.handler("score_tab", "on_start")(OWNER)
    wait_until(lambda: "Scoring failed. Not that." in page.shown("score_tab", OWNER)["scoring"], 600)
