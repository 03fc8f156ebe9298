"""An assistant's report, at the top of the Score tab. Visitors see its figures, and none of its rows."""

from pathlib import Path

import gradio as gr

from nanogpt.api import Run
from nanogpt.api.values import Assess, AssistantReport
from nanogpt.web import markup
from nanogpt.web.access import authorized_user
from nanogpt.web.errands import ErrandStatus, is_assistant
from nanogpt.web.refresh import Changes, keep_fresh
from nanogpt.web.start import Starts

_SHOWN_ROWS = 50
_TEST_FILE = "To see how it does on new questions, upload examples that it was not trained on, in the same columns."


def build_report_panel(starts: Starts, tab: gr.Tab, standard_tests: gr.Accordion) -> None:
    """It folds the `standard_tests` away for an assistant."""
    app = starts.app
    with gr.Column(visible=False) as panel:
        headline = gr.HTML(elem_id="result-in-full")
        status = ErrandStatus(starts, Assess, "testing")
        tables = gr.HTML(elem_id="report-tables")
        with gr.Column(variant="panel") as form:
            gr.HTML(markup.caption(f"{_TEST_FILE} {status.cost}"))
            file = gr.File(label="Test file (optional)", height=120, elem_id="test-file")
            button = gr.Button("Test it", variant="primary")

    def show(profile: gr.OAuthProfile | None) -> Changes:
        run, is_owner = app.run, authorized_user(profile) is not None
        if not is_assistant(run):
            return {panel: gr.update(visible=False), standard_tests: gr.update(open=True), tables: ""}
        found = run.last_report()
        return status.show(is_owner=is_owner) | {
            panel: gr.update(visible=True),
            standard_tests: gr.update(open=False),
            headline: result(run) or markup.note(f"“{run.name}” has not been tested yet."),
            tables: _tables(found) if found and is_owner else "",
            form: gr.update(visible=is_owner and run.status().state != "running"),
        }

    again = keep_fresh(show, [panel, standard_tests, headline, tables, form, *status.parts], tab=tab)
    starts.on_click(button, lambda path: {"errand": Assess([Path(path)] if path else ())}, [file]).then(**again)


def result(run: Run) -> str:
    """In plain words. Empty if there is no report."""
    if (found := run.last_report()) is None:
        return ""
    since = markup.warning("It has trained more since this was measured.") * (found.step != run.status().step)
    return markup.lead(found.headline) + "".join(map(markup.caption, found.caveats)) + since


def _tables(found: AssistantReport) -> str:
    tables = found.tables(_SHOWN_ROWS).items()
    return "".join(markup.heading(title) + markup.table(header, rows) for title, (header, *rows) in tables)
