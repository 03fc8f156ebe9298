"""Publish, on the Download tab. It asks first, and then works in the background."""

from functools import partial

import gradio as gr

from nanogpt.errors import UserError
from nanogpt.web import markup, worker
from nanogpt.web.access import authorized_user, for_owner
from nanogpt.web.new_run_form import hub_name
from nanogpt.web.refresh import CONCURRENT, DIRECT, Changes, keep_fresh
from nanogpt.web.state import AppState

MAX_SECONDS = 3600  # to merge, convert and upload a large model
_ABOUT = "A repo for using the model. Anyone can then run it in Ollama with one line, or load it in transformers."


class PublishPanel:
    def __init__(self, app: AppState) -> None:
        self._app = app
        self._latest: worker.Background | None = None
        with gr.Accordion("Publish it", open=False):
            gr.HTML(markup.note(_ABOUT))
            self._repo = gr.Textbox(label="Repo to publish to", placeholder="OWNER/NAME", max_lines=1)
            self._private = gr.Checkbox(label="Keep it private")
            self._ask = gr.Button("Publish…")
            self._question = gr.HTML(elem_id="publish-question")
            self._agree = gr.Button("Yes, publish it", variant="primary", visible=False)
            self._result = gr.HTML(elem_id="published")

    def follow(self, tab: gr.Tab) -> None:
        fields, shown, asked = [self._repo, self._private], [self._question, self._agree], gr.State()

        def on_ask(_: str, repo: str, private: bool) -> tuple[object, ...]:
            facts: dict[str, str] = {}
            self._app.run.publish(hub_name(repo), private=private, confirm=lambda found: bool(facts.update(found)))
            return markup.tiles(facts), gr.update(visible=True), facts

        def on_agree(_: str, repo: str, private: bool, facts: dict[str, str]) -> tuple[object, ...]:
            if self._latest and self._latest.is_alive():
                raise UserError("A model is still being published. Wait for that to end.")
            job = partial(worker.publish, self._app.run, hub_name(repo), private, facts)
            self._latest = worker.Background(job, MAX_SECONDS)
            return withdraw()

        def withdraw() -> tuple[object, ...]:
            return "", gr.update(visible=False)

        def show(profile: gr.OAuthProfile | None) -> Changes:
            return {self._result: _outcome(self._latest) if self._latest and authorized_user(profile) else ""}

        again = keep_fresh(show, [self._result], tab=tab)
        self._ask.click(for_owner(on_ask), fields, [*shown, asked], **CONCURRENT)
        self._agree.click(for_owner(on_agree), [*fields, asked], shown, **CONCURRENT).then(**again)
        gr.on([self._repo.input, self._private.input], withdraw, None, shown, **DIRECT)


def _outcome(job: worker.Background) -> str:
    if job.is_alive():
        return markup.busy("Publishing. That goes on even if you close this tab.")
    if job.error:
        return markup.error(job.error)
    return markup.quote("It is published:", job.news[-1])
