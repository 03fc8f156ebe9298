"""The New run tab: a model from scratch, or an assistant."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from nanogpt import units
from nanogpt.api import Run, list_runs, planning
from nanogpt.api.offers import DEFAULTS, OFFERS
from nanogpt.api.values import FORMATS, ColumnNeeded, FirstRows, Question, SheetNeeded
from nanogpt.config.settings import PRESETS, Overrides, Settings
from nanogpt.errors import UserError
from nanogpt.web import markup, worker
from nanogpt.web import new_run_form as f
from nanogpt.web.access import authorized_user, for_owner
from nanogpt.web.new_run_form import Form
from nanogpt.web.refresh import DIRECT, QUEUED, Changes, follow
from nanogpt.web.state import AppState
from nanogpt.web.wording import LABELS

PREVIEW_SECONDS = 20
SHEET, TEXT, PROMPT, RESPONSE, SYSTEM = LABELS
CHAT = PROMPT, RESPONSE, SYSTEM
_GOALS = "From scratch, a GPT learns to continue your text. An assistant is an open model taught to answer your way."
_MODELS = "A larger one answers better, and is slower to train and to talk to."
_CHATS = (
    "A table of questions and answers, or conversations: about 150 teach a habit. Or documents to answer questions "
    "about, or a table of better and worse answers in the columns prompt, chosen and rejected."
)
_DOCUMENTS = (
    "It will write questions about this, and learn to answer each with the sentence that it asks about. To teach a "
    "style of writing instead, choose “A model from scratch”, and name a model to fine-tune. The text begins:"
)
_OPEN_ENDED = "It has no last step. Each Start trains it further, and there is always a model to download."
_SIZES = "A preset, or the best for the budget and the text. A model to fine-tune keeps its own."
_NGRAM = (
    "The smallest model learned 3 to 5 times as fast with it on a CPU (larger ones may gain less), but it has no GGUF, "
    "so no Ollama or llama.cpp, loads only with trust_remote_code, and takes more storage."
)
_TAKES = "It takes " + " ".join([*FORMATS, ".zip"])
_SYSTEM = "Instructions that it gets before every conversation, in training and afterwards, unless a row has its own."
_SLOW = "These files take too long to show here. “Show the plan” reads them in full."
_EVERY_FILE = "What you choose holds for every file, so give the files the same names for their sheets and columns."
_SPEAKERS = {"system": "System prompt", "user": "User", "assistant": "Assistant"}


def build_new_run_tab(app: AppState, tabs: gr.Tabs, shortcuts: Mapping[str, gr.Button]) -> None:
    """`shortcuts` are buttons elsewhere, each of which opens this tab at its goal."""
    kind = app.backend.kind("auto")
    goal = gr.Radio([f.SCRATCH, f.ASSISTANT], value=f.SCRATCH, label="What do you want to make?", info=_GOALS)
    name = gr.Textbox(label="Name", placeholder="my-gpt", max_length=64, max_lines=1)
    source = gr.Radio([f.FINEWEB, f.DATASET, f.UPLOAD, f.BUILT_IN], value=f.FINEWEB, label="Text to learn from")
    with gr.Column(visible=False) as for_assistant:
        model = gr.Radio([*OFFERS, f.OTHER_MODEL], value=DEFAULTS[kind], label="Model to start from", info=_MODELS)
        header = (
            "Model",
            "Good for",
            f"{kind.upper()} time for 1,000 short examples (estimate)",
            "Memory to run it",
        )
        comparison = markup.table(header, ((name, *offer.facts(kind)) for name, offer in OFFERS.items()))
        gr.HTML(markup.folded("Which one?", comparison), elem_id="offers")
        other_model = gr.Textbox(label="Its Hub repo or run", placeholder="OWNER/NAME", visible=False)
        chats = [f.UPLOAD, f.EXAMPLE, f.SMOLTALK, f.DATASET]
        chat_source = gr.Radio(chats, value=f.UPLOAD, label="Examples to learn from", info=_CHATS)
    dataset = gr.Textbox(label="Dataset", placeholder="OWNER/NAME or OWNER/NAME:CONFIG", visible=False)
    with gr.Column(visible=False, elem_id="uploads") as uploading:
        files = gr.File(label=f.UPLOAD, file_count="multiple", height=170)
        gr.HTML(markup.caption(_TAKES))
    preview = DataPreview(files)
    system_prompt = gr.Textbox(label="System prompt (optional)", info=_SYSTEM, lines=2, visible=False)
    with gr.Column() as from_scratch:
        open_ended = gr.Checkbox(label="Open-ended", info=_OPEN_ENDED)
        with gr.Row():
            minutes = f"{(app.backend.default_budget or 240) / 60:g}m"
            info = f"{kind.upper()} time to spend at most, such as 90s or 1h, unless you set steps or epochs."
            budget = gr.Textbox(minutes, label="Budget", info=info, min_width=200)
            preset = gr.Dropdown([f.BY_BUDGET, *PRESETS], label="Size", info=_SIZES, min_width=200)
        ngram = gr.Checkbox(label="N-gram memory", info=_NGRAM)
        origin = gr.Textbox(label="Model to fine-tune (optional)", placeholder="A run's name, or distilbert/distilgpt2")
    with gr.Accordion("Other settings", open=False):
        more = gr.Textbox(label="Settings, one KEY=VALUE a line", lines=4, placeholder="encoding=cp1251\nseed=1")
        search = gr.Textbox(label="Look up a setting", placeholder="rate", max_lines=1, max_length=100)
        table = gr.HTML(_settings_with(""), elem_id="settings")
    with gr.Row():
        plan_button, create_button = gr.Button("Show the plan"), gr.Button("Create the run", variant="primary")
    plan = gr.HTML(elem_id="plan")
    fields: list[Any] = [goal, name, dataset, files, more, preview.picked, preview.offered]  # in the order of `Form`
    fields += [source, open_ended, budget, preset, ngram, origin]
    fields += [model, other_model, chat_source, system_prompt]

    def read(form: Form) -> tuple[Run, Overrides, list[Path]]:
        run = Run(form.run_name())
        others = list_runs().runs  # creating it would download the Hub's run, and record the refusal there
        if run.is_on_disk or any(other.run == run.name for other in others):
            raise UserError(f"There is a run called {run.name} already. Choose another name, or open it under Runs.")
        columns = preview.settings(form)
        with app.working():
            overrides, uploads = form.overrides(columns), form.uploads()
            if taken := next((each for each in others if each.hub_repo == overrides.get("hub", "")), None):
                raise UserError(f"{taken.hub_repo} holds the run {taken.run} already. Choose another repo.")
            if form.is_assistant and not planning.holds_conversations(overrides, uploads):
                overrides = {"objective": "documents"} | overrides
                if not uploads or overrides["objective"] != "documents":
                    raise UserError(f.PLAIN_TEXT)
        return run, overrides, uploads

    def on_plan(who: str, *values: Any) -> tuple[Any, ...]:
        form, notices = Form(*values), list[str]()
        try:
            _, overrides, uploads = read(form)
            with app.working():
                new = planning.plan(overrides, app.backend, notices.append, uploads, is_chat=form.is_assistant)
        except UserError as error:
            return _refusal(error, form)
        warnings = "".join(map(markup.warning, notices))
        facts = markup.tiles(new.estimate.facts())
        if form.is_assistant:
            facts = markup.lead(planning.time_needed(new.estimate, app.backend)) + markup.folded("Details", facts)
        return facts + warnings + _planned_text(new), gr.skip()

    def on_create(who: str, *values: Any) -> tuple[Any, ...]:
        form = Form(*values)
        try:
            run, overrides, uploads = read(form)
            app.open(run, who, overrides=overrides, uploads=uploads, for_assistant=form.is_assistant, must_be_new=True)
        except UserError as error:
            return *_refusal(error, form), gr.skip()
        return "", gr.skip(), gr.Tabs(selected="train")

    def on_choice(goal: str, source: str, chat_source: str, model: str) -> list[Any]:
        is_assistant = goal == f.ASSISTANT
        data = chat_source if is_assistant else source
        parts = [not is_assistant, not is_assistant, is_assistant, is_assistant, model == f.OTHER_MODEL]
        return [gr.update(visible=visible) for visible in (*parts, data == f.DATASET, data == f.UPLOAD)]

    choices = [goal, source, chat_source, model]
    parts = [source, from_scratch, for_assistant, system_prompt, other_model, dataset, uploading]
    gr.on([choice.change for choice in choices], on_choice, choices, parts, trigger_mode="always_last", **DIRECT)
    search.change(_settings_with, search, table, trigger_mode="always_last", **DIRECT)
    open_ended.change(lambda is_open: gr.update(visible=not is_open), open_ended, budget, **DIRECT)
    edits = [field.change for field in fields if field is not preview.offered]  # a refusal sets that
    gr.on(edits, None, None, plan, js="() => nanogpt.formChanged()")
    for wanted, shortcut in shortcuts.items():
        shortcut.click(lambda wanted=wanted: (wanted, gr.Tabs(selected="new")), None, [goal, tabs], **DIRECT)
    waiting = f"() => nanogpt.formSent({markup.note('Reading the data and any model…')!r})"
    planned, created = (button.click(None, None, plan, js=waiting) for button in (plan_button, create_button))
    planned = planned.then(for_owner(on_plan), fields, [plan, preview.offered], **QUEUED)
    created = created.then(for_owner(on_create), fields, [plan, preview.offered, tabs], **QUEUED)
    planned.success(None, plan, plan, js="(plan) => nanogpt.planCame(plan)")
    created.success(None, plan, plan, js="(refusal) => nanogpt.createEnded(refusal)")
    for event in (planned, created):  # its error is a toast
        event.failure(None, None, plan, js="() => ''")
    preview.follow(fields, data=[goal, source, chat_source, dataset, files], reading=[more, origin, model, other_model])


def _settings_with(query: str | None) -> str:
    """Those with every word of `query` in their name or meaning, which comes from where they are declared."""
    words = (query or "").lower().split()
    rows = [(key, (field.description or "").replace("`", "")) for key, field in Settings.model_fields.items()]
    found = [row for row in rows if all(word in " ".join(row).lower() for word in words)]
    return markup.table(("Setting", "Meaning"), found) if found else markup.note("No setting has those words.")


def _planned_text(new: planning.Draft) -> str:
    data = new.record.data
    name = data.train.name.removeprefix("upload: ")
    if new.measure.examples is None:
        size = f"{units.size(new.survey.bytes)}, {units.count(data.tokens)} tokens"
        return markup.quote(f"{name}: about {size}", "".join(text for text, _ in new.preview))
    rows = {"dpo": "pairs", "documents": "questions"}.get(data.train.objective, "conversations")
    caption = f"{name}: about {new.measure.examples:,} {rows}. It learns to write the highlighted part."
    return markup.quote(caption, new.preview)


class DataPreview:
    """The data's first rows, drop-downs for its sheet and columns, and what will be learnt.

    A drop-down shows what is read. Only what the user chose in one is kept, in `picked`, so that a default stays one.
    """

    def __init__(self, files: gr.File) -> None:
        self._worker = worker.KeptWorker()  # so that a huge file can be given up on, and a run can train meanwhile
        self._last: tuple[Question, FirstRows | None] | None = None
        with gr.Column(visible=False, elem_id="data-preview") as self._panel:
            self._table = gr.HTML(elem_id="first-rows")
            with gr.Row():
                self._menus = {
                    key: gr.Dropdown([], label=label, interactive=True, filterable=False, visible=False, min_width=200)
                    for key, label in (LABELS | {SYSTEM: f"{LABELS[SYSTEM]} (optional)"}).items()
                }
            self._learnt = gr.HTML(elem_id="learnt")
        self.picked, self.offered = gr.Textbox(visible=False), gr.Textbox(visible=False)
        waiting = json.dumps([gr.update(visible=True), "", markup.busy("Reading the files…")])
        files.upload(None, None, [self._panel, self._table, self._learnt], js=f"() => {waiting}")
        for key, menu in self._menus.items():
            pick = f"(picked, name) => nanogpt.pick(picked, {key!r}, name)"
            menu.input(None, [self.picked, menu], self.picked, js=pick)

    def follow(self, fields: Sequence[Any], *, data: Sequence[Any], reading: Sequence[Any]) -> None:
        """`fields` are those of `Form`. Of them, `data` say which data it is, and `reading` how it is read."""

        def show(profile: gr.OAuthProfile | None, *values: Any) -> Changes:
            form = Form(*values)
            found = self._look(form) if authorized_user(profile) else FirstRows()
            return {
                self._panel: gr.update(visible=found != FirstRows()),
                self._table: _first_rows(found),
                self._learnt: _learnt(found, form),
                **{menu: _menu(key, found, form) for key, menu in self._menus.items()},
            }

        changes = [each.change for each in (*data, *reading, self.picked, self.offered)]
        follow(show, [self._panel, self._table, self._learnt, *self._menus.values()], fields, changes)
        gr.on([each.change for each in data], None, None, self.offered, js="() => ''")

    def settings(self, form: Form) -> dict[str, str]:
        """The sheet and the columns that a run of this form is told to read."""
        found = self._look(form)
        if found.needs and found.header:
            raise UserError(f"{found.problem} {_way_out(found.needs, form)}")
        return found.settings

    def _look(self, form: Form) -> FirstRows:
        question = form.question()
        if question and (found := self._read(question)):
            return found
        offered, keys = json.loads(form.offered or "{}"), CHAT if form.is_assistant else (TEXT,)
        sheets, columns = offered.get("sheet", []), offered.get("columns", [])
        choices = {SHEET: sheets} | dict.fromkeys(keys, columns)
        picked = {key: name for key, name in form.picks().items() if name in choices.get(key, ())}
        return FirstRows(sheets=sheets, columns=columns, read=picked, settings=picked, notices=[_SLOW] * bool(question))

    def _read(self, question: Question) -> FirstRows | None:
        """None if the files take too long, or too much memory."""
        if (last := self._last) and last[0] == question:
            return last[1]
        found = None
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, suppress(UserError):
            [found] = self._worker.stream(partial(worker.look, question, scratch), PREVIEW_SECONDS)
        self._last = question, found
        return found


def _refusal(error: UserError, form: Form) -> tuple[str, Any]:
    """The message, and the next value of `offered`: the choices in data that has no preview, such as the Hub's."""
    if not (isinstance(error, SheetNeeded | ColumnNeeded) and error.choices):
        return markup.error(error), gr.skip()
    needs = "sheet" if isinstance(error, SheetNeeded) else "columns"
    offered = json.loads(form.offered or "{}") | {needs: error.choices}
    return markup.error(f"{error.problem.text} {_way_out(needs, form)}"), json.dumps(offered)


def _way_out(needs: str, form: Form) -> str:
    keys = [SHEET] if needs == "sheet" else [PROMPT, RESPONSE] if form.is_assistant else [TEXT]
    way = f"Choose {' and '.join(f'“{LABELS[key]}”' for key in keys)} above."
    return f"{way} {_EVERY_FILE}" if len(form.files or ()) > 1 else way


def _menu(key: str, found: FirstRows, form: Form) -> Any:
    names, value = found.sheets if key == SHEET else found.columns, found.read.get(key)
    is_shown = bool(names) and (key == SHEET or (key in CHAT) == form.is_assistant)
    choices = [(name, name) for name in names]
    if key == SYSTEM:
        is_shown = is_shown and bool(value or len(names) > 2)
    if key in (SYSTEM, TEXT) and (form.picks().get(key) == value if value else key == SYSTEM or found.messages):
        choices, value = [("Not chosen", ""), *choices], value or ""
    return gr.update(choices=choices, value=value, visible=is_shown)


def _first_rows(found: FirstRows) -> str:
    if not found.rows:
        return ""
    return markup.caption(f"The first rows of {found.file}") + markup.table(found.header, found.rows)


def _learnt(found: FirstRows, form: Form) -> str:
    if found.needs:
        return markup.warning(f"{found.problem} {_way_out(found.needs, form)}")
    if found.problem:
        return markup.error(found.problem)
    notices = "".join(map(markup.note, found.notices))
    count = f"{'' if found.is_counted else 'At least '}{max(1, found.count):,}"
    plural = "s" * (found.count > 1)
    if found.messages:
        parts = []
        for each in found.messages:
            is_learnt = each["role"] == "assistant" and each.get("weight") != 0
            if thought := each.get("reasoning_content"):
                parts += [("Its thought: ", False), (thought, is_learnt), ("\n", False)]
            parts += [(f"{_SPEAKERS[each['role']]}: ", False), (each["content"], is_learnt), ("\n", False)]
        caption = f"{count} conversation{plural} to learn from. It learns to write what is highlighted in the first:"
        if worse := found.messages[-1].get("rejected"):
            caption = f"{count} pair{plural} to learn from. It learns to prefer what is highlighted in the first:"
            parts += [(f"And not: {worse['content']}", False), ("\n", False)]
        return markup.quote(caption, parts[:-1]) + notices
    if not found.text:
        return notices
    if form.is_assistant:
        return markup.quote(_DOCUMENTS, found.text) + notices
    caption = f"{count} text{plural} to learn from. It learns to continue text like the first:"
    return markup.quote(caption, found.text) + notices
