"""The Improve tab, for an assistant's new rows and its corrections, and the playground's form that makes one."""

import functools
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr

from nanogpt.api import Run
from nanogpt.api.values import Correction, write_table
from nanogpt.errors import UserError
from nanogpt.web import markup
from nanogpt.web.access import authorized_user, for_owner
from nanogpt.web.errands import is_assistant
from nanogpt.web.refresh import CONCURRENT, Changes, keep_fresh
from nanogpt.web.start import HOW_MUCH, Starts
from nanogpt.web.state import AppState

_ADD = (
    "Upload more examples in the same columns, a document, or pairs in the columns prompt, chosen and rejected. A new "
    "answer to an old question replaces it. The model that you have now is kept."
)
_WRITTEN = (
    "The model wrote most of these questions, and the rest are words from the answer. To correct an answer, download "
    "the table, edit it, and upload it under “More examples”."
)
_SHOWN_QUESTIONS = 100
_NONE = "There are none yet. Under Playground, press “Correct this reply” when it gets one wrong."
_SHOWN_CHARACTERS = 80


def build_improve_tab(starts: Starts, tabs: gr.Tabs, tab: gr.Tab) -> None:
    app, scratch = starts.app, tempfile.TemporaryDirectory()
    closed = gr.HTML(markup.note("Only this Space's owner may use this."), visible=False)
    with gr.Column(visible=False) as form:
        gr.HTML(markup.heading("New examples") + markup.caption(_ADD))
        files = gr.File(label="More examples", file_count="multiple", height=120, elem_id="more-examples")
        add = gr.Button("Add them and train", variant="primary")
        listing = gr.HTML(elem_id="corrections")
        learn = gr.Button("Learn the corrections", variant="primary", visible=False)
        with gr.Column(visible=False) as managing:
            chosen = gr.Dropdown(label="Correction to remove", info="What it has already learnt from one stays learnt.")
            with gr.Row():
                remove, download = gr.Button("Remove", min_width=120), gr.DownloadButton("Download them", min_width=120)
        with gr.Accordion("Its questions about your documents", open=False, visible=False) as about_documents:
            written, download_written = gr.HTML(elem_id="questions"), gr.DownloadButton("Download the table")
        with gr.Accordion("Train longer on the same examples", open=False):
            amount = gr.Textbox(label="How much longer", info=f"{HOW_MUCH} If empty: one more pass.", max_length=20)
            longer = gr.Button("Train longer")

    def show(profile: gr.OAuthProfile | None) -> Changes:
        run, is_open = app.run, authorized_user(profile) is not None and is_assistant(app.run)
        found, due = (run.corrections(), run.unlearnt_corrections()) if is_open else ([], [])
        rows = [[each.question, each.answer, "At the next Start" if each in due else "Yes"] for each in found[::-1]]
        table = markup.table(("Question", "Right answer", "Learnt"), rows) if rows else markup.caption(_NONE)
        choices = [(each.question[:_SHOWN_CHARACTERS], each.id) for each in found[::-1]]
        return show_questions(run if is_open else None) | {
            closed: gr.update(visible=not is_open),
            form: gr.update(visible=is_open),
            listing: markup.heading("Corrections") + table + (_not_pushed(run) if found else ""),
            learn: gr.update(visible=bool(due)),
            managing: gr.update(visible=bool(found)),
            chosen: gr.update(choices=choices, value=None),
            download: gr.update(value=_as_file(found, Path(scratch.name)) if found else None),
        }

    @functools.lru_cache(maxsize=1)
    def questions(name: str, digest: str) -> tuple[str, str | None]:
        """As a table on the page, and as a file."""
        if not (rows := Run(name).questions()):
            return markup.caption("They are written when you press Start."), None
        write_table(rows, path := Path(tempfile.mkdtemp(dir=scratch.name), "questions.csv"))
        table = markup.table(("Question", "Answer", "From"), ([*row.values()] for row in rows[:_SHOWN_QUESTIONS]))
        count = f"These are the first {min(len(rows), _SHOWN_QUESTIONS)} of {len(rows):,}."
        return markup.caption(f"{_WRITTEN} {count}") + table, str(path)

    def show_questions(run: Run | None) -> Changes:
        table, path, record = "", None, run and run.record()
        if run and record and record.data.train.objective == "documents":
            with suppress(UserError):  # someone else's, whose rows are private
                table, path = questions(run.name, record.data.train.files[0].digest)
        return {
            about_documents: gr.update(visible=bool(table)),
            written: table,
            download_written: gr.update(value=path, visible=bool(path)),
        }

    def rows_of(paths: list[str] | None) -> dict[str, Any]:
        if not paths:
            raise UserError("Upload one or more files under “More examples” first.")
        return {"add": list(map(Path, paths))}

    def on_remove(_: str, id: str | None) -> None:
        if not id:
            raise UserError("Pick one under “Correction to remove” first.")
        app.run.remove_correction(id)
        app.push_soon(app.run)

    parts = [closed, form, listing, learn, managing, chosen, download, about_documents, written, download_written]
    again = keep_fresh(show, parts, tab=tab)
    remove.click(for_owner(on_remove), chosen, **CONCURRENT).then(**again)
    started = [
        starts.on_click(add, rows_of, [files]),
        starts.on_click(learn, dict, []),
        starts.on_click(longer, starts.more_of, [amount]),
    ]
    for event in started:
        event.success(lambda: (gr.Tabs(selected="train"), None), None, [tabs, files], **CONCURRENT)


def _as_file(corrections: list[Correction], scratch: Path) -> str:
    """A table that can be trained on. Its place follows from what it holds, so it is written once."""
    path = scratch / f"{hash(tuple(each.id for each in corrections)):x}" / "corrections.csv"
    if not path.exists():
        columns = {"question", "answer", *["system"] * any(each.system for each in corrections)}
        write_table([each.model_dump(include=columns) for each in corrections], path)
    return str(path)


def _not_pushed(run: Run) -> str:
    repo = run.repo_behind()
    return markup.warning(f"The latest change is not yet saved to {repo}. The page keeps trying.") if repo else ""


class CorrectionForm:
    """It is filled in with the last question and its reply."""

    def __init__(self, app: AppState, system: gr.Textbox) -> None:
        self.button = gr.Button("Correct this reply", visible=False)
        with gr.Column(visible=False, variant="panel") as self.panel:
            self.question, self.answer = (
                gr.Textbox(label="When it is asked"),
                gr.Textbox(label="It should reply", lines=2),
            )
            save = gr.Button("Save the correction", variant="primary")
        self.news = gr.HTML(elem_id="corrected")
        self.parts = [self.panel, self.question, self.answer, self.news]

        def on_save(_: str, question: str | None, answer: str | None, instructions: str | None) -> tuple[Any, str]:
            app.run.correct(question or "", answer or "", instructions or "")
            app.push_soon(app.run)
            saved = markup.note("Saved. It learns this at the next Start, and you can see it under Improve.")
            return gr.update(visible=False), saved + _not_pushed(app.run)

        save.click(for_owner(on_save), [self.question, self.answer, system], [self.panel, self.news], **CONCURRENT)

    def opened(self, question: str, reply: str) -> Changes:
        return {self.panel: gr.update(visible=True), self.question: question, self.answer: reply, self.news: ""}
