"""The New run tab: a model from scratch, or an assistant."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr

from nanogpt import api, units
from nanogpt.api import Run
from nanogpt.config.presets import PRESETS
from nanogpt.config.settings import Overrides
from nanogpt.data.readers import FORMATS, RECORD_FORMATS
from nanogpt.errors import UserError
from nanogpt.runner import create
from nanogpt.store import checkpoint
from nanogpt.web import markup
from nanogpt.web import new_run_form as f
from nanogpt.web.access import require_authorized
from nanogpt.web.data_preview import DataPreview, refusal
from nanogpt.web.refresh import DIRECT, QUEUED
from nanogpt.web.settings_table import build_settings_table
from nanogpt.web.state import AppState
from nanogpt.web.wording import for_page

MAX_UPLOAD_BYTES = 2 * 10**9
_GOALS = "From scratch, a GPT learns to continue your text. An assistant is an open model taught to answer your way."
_MODELS = "A larger one answers better, and is slower to train and to talk to. Qwen knows more languages than English."
_CHATS = "A table of questions and answers, or conversations. About 150 teach a habit."
_OPEN_ENDED = "It has no last step. Each Start trains it further, and there is always a model to download."
_SIZES = "A preset, or the best for the budget and the text. A model to fine-tune keeps its own."
_NGRAM = (
    "The smallest model learned 3 to 5 times as fast with it on a CPU (larger ones may gain less), but it has no GGUF, "
    "so no Ollama or llama.cpp, loads only with trust_remote_code, and takes more storage."
)
_TAKES = "It takes " + " ".join([*FORMATS, ".zip"])
_TAKES_CHATS = "It takes " + " ".join([*RECORD_FORMATS, ".zip"])
_SYSTEM = "Instructions that it gets before every conversation, in training and afterwards, unless a row has its own."


def build_new_run_tab(app: AppState, tabs: gr.Tabs, shortcuts: Mapping[str, gr.Button]) -> None:
    """`shortcuts` are buttons elsewhere, each of which opens this tab at its goal."""
    goal = gr.Radio([f.SCRATCH, f.ASSISTANT], value=f.SCRATCH, label="What do you want to make?", info=_GOALS)
    name = gr.Textbox(label="Name", placeholder="my-gpt", max_length=64, max_lines=1)
    source = gr.Radio([f.FINEWEB, f.DATASET, f.UPLOAD, f.BUILT_IN], value=f.FINEWEB, label="Text to learn from")
    with gr.Column(visible=False) as for_assistant:
        offered = [*f.MODELS, f.OTHER_MODEL]
        model = gr.Radio(offered, value=offered[app.kind == "gpu"], label="Model to start from", info=_MODELS)
        other_model = gr.Textbox(label="Its Hub repo or run", placeholder="OWNER/NAME", visible=False)
        chats = [f.UPLOAD, f.SMOLTALK, f.DATASET]
        chat_source = gr.Radio(chats, value=f.UPLOAD, label="Conversations to learn from", info=_CHATS)
    dataset = gr.Textbox(label="Dataset", placeholder="OWNER/NAME or OWNER/NAME:CONFIG", visible=False)
    with gr.Column(visible=False, elem_id="uploads") as uploading:
        files = gr.File(label=f.UPLOAD, file_count="multiple", height=170)
        takes = gr.HTML(markup.caption(_TAKES))
    preview = DataPreview(files)
    system_prompt = gr.Textbox(label="System prompt (optional)", info=_SYSTEM, lines=2, visible=False)
    with gr.Column() as from_scratch:
        open_ended = gr.Checkbox(label="Open-ended", info=_OPEN_ENDED)
        with gr.Row():
            minutes = f"{(app.backend.default_budget or 240) / 60:g}m"
            info = f"{app.kind.upper()} time to spend at most, such as 90s or 1h, unless you set steps or epochs."
            budget = gr.Textbox(minutes, label="Budget", info=info, min_width=200)
            preset = gr.Dropdown([f.BY_BUDGET, *PRESETS], label="Size", info=_SIZES, min_width=200)
        ngram = gr.Checkbox(label="N-gram memory", info=_NGRAM)
        origin = gr.Textbox(label="Model to fine-tune (optional)", placeholder="A run's name, or distilbert/distilgpt2")
    with gr.Accordion("Other settings", open=False):
        more = gr.Textbox(label="Settings, one KEY=VALUE a line", lines=4, placeholder="encoding=cp1251\nseed=1")
        build_settings_table()
    with gr.Row():
        plan_button, create_button = gr.Button("Show the plan"), gr.Button("Create the run", variant="primary")
    plan = gr.HTML(elem_id="plan")
    fields: list[Any] = [goal, name, dataset, files, more, preview.picked, preview.offered]  # in the order of `Form`
    fields += [source, open_ended, budget, preset, ngram, origin]
    fields += [model, other_model, chat_source, system_prompt]

    def read(form: f.Form) -> tuple[Run, Overrides, list[Path]]:
        run = Run(form.run_name())
        others = api.list_runs().runs  # creating it would download the Hub's run, and record the refusal there
        if checkpoint.folders(run.files) or any(other.run == run.name for other in others):
            raise UserError(f"There is a run called {run.name} already. Choose another name, or open it under Runs.")
        columns = preview.settings(form)
        with app.working():
            overrides, uploads = form.overrides(columns), form.uploads()
            if taken := next((each for each in others if each.hub_repo == overrides.get("hub", "")), None):
                raise UserError(f"{taken.hub_repo} holds the run {taken.run} already. Choose another repo.")
            if form.is_assistant:
                f.require_conversations(overrides, uploads)
        return run, overrides, uploads

    @markup.toasting
    def on_plan(profile: gr.OAuthProfile | None, *values: Any) -> tuple[Any, ...]:
        require_authorized(profile)
        form, notices = f.Form(*values), list[str]()
        try:
            _, overrides, uploads = read(form)
            with app.working(), tempfile.TemporaryDirectory() as folder:
                new = create.draft(
                    overrides, app.backend, Path(folder), notices.append, uploads, for_assistant=form.is_assistant
                )
        except UserError as error:
            return refusal(error, form)
        warnings = "".join(markup.note(for_page(notice), "warning") for notice in notices)
        return markup.tiles(new.estimate.facts()) + warnings + _preview(new), gr.skip()

    @markup.toasting
    def on_create(profile: gr.OAuthProfile | None, *values: Any) -> tuple[Any, ...]:
        who, form = require_authorized(profile), f.Form(*values)
        try:
            run, overrides, uploads = read(form)
            app.open(run, who, overrides=overrides, uploads=uploads, for_assistant=form.is_assistant, must_be_new=True)
        except UserError as error:
            return *refusal(error, form), gr.skip()
        return "", gr.skip(), gr.Tabs(selected="train")

    def on_choice(goal: str, source: str, chat_source: str, model: str) -> list[Any]:
        is_assistant = goal == f.ASSISTANT
        data = chat_source if is_assistant else source
        parts = [not is_assistant, not is_assistant, is_assistant, is_assistant, model == f.OTHER_MODEL]
        shown = [gr.update(visible=visible) for visible in (*parts, data == f.DATASET, data == f.UPLOAD)]
        return [*shown, markup.caption(_TAKES_CHATS if is_assistant else _TAKES)]

    choices = [goal, source, chat_source, model]
    parts = [source, from_scratch, for_assistant, system_prompt, other_model, dataset, uploading, takes]
    gr.on([choice.change for choice in choices], on_choice, choices, parts, trigger_mode="always_last", **DIRECT)
    open_ended.change(lambda is_open: gr.update(visible=not is_open), open_ended, budget, **DIRECT)
    edits = [field.change for field in fields if field is not preview.offered]  # a refusal sets that
    gr.on(edits, None, None, plan, js="() => nanogpt.formChanged()")
    for wanted, shortcut in shortcuts.items():
        shortcut.click(lambda wanted=wanted: (wanted, gr.Tabs(selected="new")), None, [goal, tabs], **DIRECT)
    waiting = f"() => nanogpt.formSent({markup.note('Reading the data and any model…')!r})"
    planned = plan_button.click(None, None, plan, js=waiting).then(on_plan, fields, [plan, preview.offered], **QUEUED)
    created = create_button.click(None, None, plan, js=waiting).then(
        on_create, fields, [plan, preview.offered, tabs], **QUEUED
    )
    planned.success(None, plan, plan, js="(plan) => nanogpt.planCame(plan)")
    created.success(None, plan, plan, js="(refusal) => nanogpt.createEnded(refusal)")
    for event in (planned, created):  # its error is a toast
        event.failure(None, None, plan, js="() => ''")
    preview.follow(fields, data=[goal, source, chat_source, dataset, files], reading=[more, origin, model, other_model])


def _preview(new: create.Draft) -> str:
    data = new.record.data
    name = data.train.name.removeprefix("upload: ")
    if new.measure.examples is None:
        size = f"{units.size(new.survey.bytes)}, {units.count(data.tokens)} tokens"
        return markup.quote(f"{name}: about {size}", "".join(text for text, _ in new.preview))
    caption = f"{name}: about {new.measure.examples:,} conversations. It learns to write the highlighted part."
    return markup.marked_quote(caption, new.preview)
