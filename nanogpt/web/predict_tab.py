"""The Predict tab: a table in, and the same table out with the assistant's replies."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from nanogpt.api.values import WRITTEN_FORMATS, Predict, Question
from nanogpt.errors import UserError
from nanogpt.web import markup, worker
from nanogpt.web.access import authorized_user, for_owner
from nanogpt.web.errands import ErrandStatus
from nanogpt.web.new_run_tab import PREVIEW_SECONDS
from nanogpt.web.refresh import QUEUED, Changes, keep_fresh
from nanogpt.web.start import Starts
from nanogpt.web.wording import LABELS

_ABOUT = "Upload a table with a question in each row. You get it back with one more column, “reply”."
_AS_TRAINED = ("As in training", "")


def build_predict_tab(starts: Starts, tab: gr.Tab) -> None:
    reader, folders = worker.KeptWorker(), list[tempfile.TemporaryDirectory[str]]()  # of the latest result
    about = gr.HTML()
    with gr.Column(visible=False) as form:
        file = gr.File(label="Your table", height=120, elem_id="table")
        column = gr.Dropdown([_AS_TRAINED], value="", label=LABELS["prompt_column"], filterable=False)
        button = gr.Button("Get the replies", variant="primary")
    status = ErrandStatus(starts, Predict, "predicting")
    download = gr.DownloadButton(visible=False, variant="primary")

    def on_upload(_: str, path: str | None) -> Any:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            question = Question([Path(path)] if path else [], True, {}, {}, {})
            found = reader.stream(partial(worker.look, question, scratch), PREVIEW_SECONDS) if path else ()
            names = [name for each in found for name in each.columns or each.header]
        return gr.update(choices=[_AS_TRAINED, *((name, name) for name in names)], value="")

    def errand(path: str | None, named: str | None) -> dict[str, Any]:
        if not path:
            raise UserError("Upload a table under “Your table” first.")
        source, folders[:] = Path(path), [tempfile.TemporaryDirectory()]
        suffix = source.suffix if source.suffix.lower() in WRITTEN_FORMATS else ".csv"
        return {"errand": Predict(source, Path(folders[0].name, f"{source.stem}-replies{suffix}"), named or None)}

    def show(profile: gr.OAuthProfile | None) -> Changes:
        is_owner, latest = authorized_user(profile) is not None, status.errand
        out = latest.out if is_owner and isinstance(latest, Predict) and latest.out.exists() else None
        return status.show(is_owner=is_owner) | {
            about: markup.note(f"{_ABOUT} {status.cost}" if is_owner else "Only this Space's owner may use this."),
            form: gr.update(visible=is_owner),
            download: gr.update(visible=bool(out), value=out and str(out), label=out and f"Download {out.name}"),
        }

    again = keep_fresh(show, [about, form, download, *status.parts], tab=tab)
    file.change(for_owner(on_upload), file, column, **QUEUED)
    starts.on_click(button, errand, [file, column]).then(**again)
