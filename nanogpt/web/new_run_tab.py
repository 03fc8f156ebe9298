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
from nanogpt.data.readers import FORMATS
from nanogpt.data.readers.columns import ColumnNeeded
from nanogpt.errors import UserError
from nanogpt.runner import create
from nanogpt.store import checkpoint
from nanogpt.web import markup
from nanogpt.web import new_run_form as f
from nanogpt.web.access import require_authorized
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
        gr.HTML(markup.caption(_TAKES))
    columns = [
        gr.Dropdown([], label=f"Column with the {what}", interactive=True, visible=False)
        for what in ("text", "question", "answer", "system prompt (optional)")
    ]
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
    fields: list[Any] = [goal, name, dataset, files, more]  # in the order of `Form`
    fields += [source, columns[0], open_ended, budget, preset, ngram, origin]
    fields += [model, other_model, chat_source, *columns[1:]]
    same_columns = [gr.skip()] * len(columns)

    def read(form: f.Form) -> tuple[Run, Overrides, list[Path]]:
        run = Run(form.run_name())
        others = api.list_runs().runs  # creating it would download the Hub's run, and record the refusal there
        if checkpoint.folders(run.files) or any(other.run == run.name for other in others):
            raise UserError(f"There is a run called {run.name} already. Choose another name, or open it under Runs.")
        with app.working():
            overrides, uploads = form.overrides(), form.uploads()
            if taken := next((each for each in others if each.hub_repo == overrides.get("hub", "")), None):
                raise UserError(f"{taken.hub_repo} holds the run {taken.run} already. Choose another repo.")
            if form.is_assistant:
                f.require_conversations(overrides, uploads)
        return run, overrides, uploads

    def refusal(error: UserError, form: f.Form) -> tuple[Any, ...]:
        """The message, and the updates of the columns' drop-downs."""
        if not (isinstance(error, ColumnNeeded) and error.choices):
            return markup.error(error), *same_columns
        shown = gr.update(choices=error.choices, value=None, visible=True)
        if form.is_assistant:
            optional = shown | {"choices": [("None", ""), *error.choices], "value": ""}
            way, updates = "Choose the question's and the answer's above.", [gr.skip(), shown, dict(shown), optional]
        else:
            way, updates = "Choose one under “Column with the text”.", [shown, *same_columns[1:]]
        return markup.error(f"{error.problem} {way}"), *updates

    @markup.toasting
    def on_plan(profile: gr.OAuthProfile | None, *values: Any) -> tuple[Any, ...]:
        require_authorized(profile)
        form, notices = f.Form(*values), list[str]()
        try:
            _, overrides, uploads = read(form)
            with app.working(), tempfile.TemporaryDirectory() as folder:
                new = create.draft(overrides, app.backend, Path(folder), notices.append, uploads)
        except UserError as error:
            return refusal(error, form)
        warnings = "".join(markup.note(for_page(notice), "warning") for notice in notices)
        return markup.tiles(new.plan.facts()) + warnings + _preview(new), *same_columns

    @markup.toasting
    def on_create(profile: gr.OAuthProfile | None, *values: Any) -> tuple[Any, ...]:
        who, form = require_authorized(profile), f.Form(*values)
        try:
            run, overrides, uploads = read(form)
            app.open(run, who, overrides=overrides, uploads=uploads, must_be_new=True)
        except UserError as error:
            return *refusal(error, form), gr.skip()
        return "", *same_columns, gr.Tabs(selected="train")

    def on_choice(goal: str, source: str, chat_source: str, model: str) -> list[Any]:
        is_assistant = goal == f.ASSISTANT
        data = chat_source if is_assistant else source
        parts = [not is_assistant, not is_assistant, is_assistant, model == f.OTHER_MODEL]
        return [gr.update(visible=visible) for visible in (*parts, data == f.DATASET, data == f.UPLOAD)]

    def on_other_data() -> list[Any]:
        return [gr.update(value=None, visible=False) for _ in columns]

    choices, parts = [goal, source, chat_source, model], [source, from_scratch, for_assistant, other_model]
    gr.on([choice.change for choice in choices], on_choice, choices, [*parts, dataset, uploading], **DIRECT)
    data_changes = [goal.change, source.change, chat_source.change, dataset.change, files.change]
    gr.on(data_changes, on_other_data, None, columns, **DIRECT)
    open_ended.change(lambda is_open: gr.update(visible=not is_open), open_ended, budget, **DIRECT)
    edits = [field.input if field in columns else field.change for field in fields]  # a refusal sets the columns
    gr.on(edits, None, None, plan, js="() => nanogpt.formChanged()")
    for wanted, shortcut in shortcuts.items():
        shortcut.click(lambda wanted=wanted: (wanted, gr.Tabs(selected="new")), None, [goal, tabs], **DIRECT)
    waiting = f"() => nanogpt.formSent({markup.note('Reading the data and any model…')!r})"
    planned = plan_button.click(None, None, plan, js=waiting).then(on_plan, fields, [plan, *columns], **QUEUED)
    created = create_button.click(None, None, plan, js=waiting).then(
        on_create, fields, [plan, *columns, tabs], **QUEUED
    )
    planned.success(None, plan, plan, js="(plan) => nanogpt.planCame(plan)")
    created.success(None, plan, plan, js="(refusal) => nanogpt.createEnded(refusal)")
    for event in (planned, created):  # its error is a toast
        event.failure(None, None, plan, js="() => ''")


def _preview(new: create.Draft) -> str:
    data = new.record.data
    name = data.train.name.removeprefix("upload: ")
    if new.conversations is None:
        size = f"{units.size(new.stats.bytes)}, {units.count(data.tokens)} tokens"
        return markup.quote(f"{name}: about {size}", "".join(text for text, _ in new.preview))
    caption = f"{name}: about {new.conversations:,} conversations. It learns to write the highlighted part."
    return markup.marked_quote(caption, new.preview)
