"""The New run tab's view of the data: its first rows, drop-downs for its sheet and columns, and what will be learnt.

A drop-down shows what is read. Only what the user chose in one is kept, in `picked`, so that a default stays one.
"""

import json
from collections.abc import Sequence
from typing import Any

import gradio as gr

from nanogpt.data.first_rows import CHAT, PROMPT, RESPONSE, SHEET, SYSTEM, TEXT, FirstRows
from nanogpt.data.readers.columns import ColumnNeeded
from nanogpt.data.readers.excel import SheetNeeded
from nanogpt.errors import UserError
from nanogpt.web import markup
from nanogpt.web.access import authorized_user
from nanogpt.web.new_run_form import PLAIN_TEXT, Form
from nanogpt.web.refresh import Changes, follow
from nanogpt.web.upload_reader import UploadReader
from nanogpt.web.wording import LABELS, for_page

_SLOW = "These files take too long to show here. “Show the plan” reads them in full."
_EVERY_FILE = "What you choose holds for every file, so give the files the same names for their sheets and columns."
_SPEAKERS = {"system": "System prompt", "user": "User", "assistant": "Assistant"}


class DataPreview:
    def __init__(self, files: gr.File) -> None:
        self._reader = UploadReader()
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
        if question and (found := self._reader.look(question)):
            return found
        offered, keys = json.loads(form.offered or "{}"), CHAT if form.is_assistant else (TEXT,)
        sheets, columns = offered.get("sheet", []), offered.get("columns", [])
        choices = {SHEET: sheets} | dict.fromkeys(keys, columns)
        picked = {key: name for key, name in form.picks().items() if name in choices.get(key, ())}
        return FirstRows(sheets=sheets, columns=columns, read=picked, settings=picked, notices=[_SLOW] * bool(question))


def refusal(error: UserError, form: Form) -> tuple[str, Any]:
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
        return markup.note(f"{for_page(found.problem)} {_way_out(found.needs, form)}", "warning")
    if found.problem:
        return markup.error(found.problem)
    notices = "".join(markup.note(for_page(notice)) for notice in found.notices)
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
        return markup.marked_quote(caption, parts[:-1]) + notices
    if not found.text:
        return notices
    if form.is_assistant:
        return markup.error(PLAIN_TEXT)
    caption = f"{count} text{plural} to learn from. It learns to continue text like the first:"
    return markup.quote(caption, found.text) + notices
