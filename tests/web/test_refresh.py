import itertools

import gradio as gr

from nanogpt.store import lock
from nanogpt.store.run import RunFolder
from tests.runs import trained
from tests.web.handlers import OWNER, Page


def test_replies_that_cross_are_put_right_by_the_next_refresh(monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/space")
    trained("default", steps=1)
    train = Page().refreshes[0]

    def reply_to(browser):
        reply = train.fn(OWNER, *map(browser.get, train.inputs))
        return {part: value for part, value in reply.items() if value != gr.skip()}

    finished = reply_to({})
    with lock.hold(RunFolder.named("default"), "someone"):
        running = reply_to(finished)
    assert running
    assert not reply_to(finished)
    for first, second in itertools.permutations([running, reply_to(finished)]):
        browser = finished | first | second
        assert browser | reply_to(browser) == finished


def test_no_other_event_writes_what_a_refresh_keeps(monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/space")
    page = Page()
    assert len(page.refreshes) >= 5
    for refresh in page.refreshes:
        others = {part for event in page.events if event is not refresh for part in event.outputs}
        shared = others & set(refresh.outputs)
        assert all(part.label == "Message" for part in shared)  # the refresh sets only its greatest length
