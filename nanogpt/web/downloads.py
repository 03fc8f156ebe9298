"""The Download tab and its route, which bypasses Gradio's cache because that would keep a copy.

The tab exports first and gives the link afterwards, because a Space's proxy cuts a silent request.
"""

import secrets
import time
import weakref
from contextlib import ExitStack, suppress
from functools import partial

import gradio as gr
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response

from nanogpt import units
from nanogpt.api import Run
from nanogpt.api.download import BEST, LATEST, Download, Weights, weights_of, why_not_gguf
from nanogpt.errors import UserError
from nanogpt.web import markup, worker
from nanogpt.web.access import authorized_user, for_owner
from nanogpt.web.publish_panel import PublishPanel
from nanogpt.web.refresh import CONCURRENT, DIRECT, Changes, keep_fresh
from nanogpt.web.state import AppState
from nanogpt.web.wording import NO_MODEL, worded

MAX_SECONDS = 900  # for an export, which checks the model's logits
_NOT_CACHED = {"Cache-Control": "no-store"}
_KINDS = {
    "model": "A folder for transformers",
    "q8_0": "GGUF q8_0 for Ollama and llama.cpp, the smallest",
    "f16": "GGUF f16",
    "f32": "GGUF f32, which is exact",
    "run": "The whole run, to go on training elsewhere",
}


class Export(worker.Background):
    """Its file stays on the disk until neither the page nor a reply holds it."""

    def __init__(self, download: Download) -> None:
        self.download, self.id, self.began = download, secrets.token_hex(8), time.monotonic()
        kept = ExitStack()
        self._remove = weakref.finalize(self, kept.close)
        self.file = kept.enter_context(download.scratch()) / download.file_name
        super().__init__(partial(worker.export, download, self.file.parent), MAX_SECONDS)

    def run(self) -> None:
        super().run()
        if self.error:
            self._remove()


class Downloads:
    def __init__(self, app: AppState) -> None:
        self._app = app
        self.latest: Export | None = None

    def build_tab(self, tab: gr.Tab) -> None:
        advice = gr.HTML(elem_id="download-advice")
        with gr.Column(visible=False) as form:
            chosen = gr.Radio(label="Which model", visible=False, interactive=True, elem_id="which-model")
            kind = gr.Radio(label="In which form", interactive=True)
            button = gr.Button("Export", variant="primary")
        result = gr.HTML(elem_id="downloads")
        with gr.Column(visible=False) as publishing:
            PublishPanel(self._app).follow(tab)

        def on_select(profile: gr.OAuthProfile | None) -> Changes:
            """Not a refresh, which would undo the user's choice at each checkpoint."""
            run, hidden = self._app.run, {part: gr.update(visible=False) for part in (form, publishing)}
            if not authorized_user(profile):
                return hidden | {advice: markup.note("Only this Space's owner may download.")}
            try:
                record, no_gguf = run.record(), why_not_gguf(run)
            except (UserError, OSError) as error:
                return hidden | {advice: markup.error(error)}
            if record is None:
                return hidden | {advice: markup.note(NO_MODEL)}
            choices = weights_of(record)
            about = f"“{run.name}” is at step {record.step:,}. The latest model is the one that you try and score here."
            if not record.task.takes_messages:  # validation says little of an assistant's replies
                about += better_than_latest(choices)
            kinds = [(label, key) for key, label in _KINDS.items() if key in ("model", "run") or not no_gguf]
            last_kind = next((key for _, key in kinds if self.latest and self.latest.download.kind == key), "model")
            return {
                advice: markup.note(about) + (markup.note(no_gguf) if no_gguf else ""),
                form: gr.update(visible=True),
                publishing: gr.update(visible=True),
                chosen: gr.update(choices=list(map(_choice, choices)), value=LATEST, visible=len(choices) > 1),
                kind: gr.update(choices=kinds, value=last_kind),
            }

        def on_export(_: str, key: str, wanted: str) -> None:
            if self.latest and self.latest.is_alive():
                raise UserError(f"{self.latest.download.file_name} is still being exported. Wait for its link.")
            self.latest = Export(Download(self._app.run, wanted, key))

        def show(profile: gr.OAuthProfile | None) -> Changes:
            export = self.latest if authorized_user(profile) else None
            is_running = export is not None and export.is_alive()
            shown = (_progress(export) if is_running else _outcome(self._app.run, export)) if export else ""
            return {result: shown, button: gr.update(interactive=not is_running)}

        tab.select(on_select, None, [advice, form, publishing, chosen, kind], **DIRECT)
        again = keep_fresh(show, [result, button], tab=tab)
        button.click(for_owner(on_export), [chosen, kind], **CONCURRENT).then(**again)

    def route(self, request: Request) -> Response:
        """An address that does not name the latest export gets a new one, and is silent until that is done."""
        export, path, query = self.latest, request.path_params, request.query_params
        try:
            if export is None or export.id != query.get("export"):
                export = Export(Download(Run(path["run"]), path["kind"], query.get("weights", LATEST)))
            export.join()
            if export.error:
                raise UserError(export.error)
        except (UserError, OSError) as error:
            return PlainTextResponse(worded(error), 404)
        held = BackgroundTask(export.join)  # so that the file stays until it is sent
        return FileResponse(export.file, filename=export.file.name, headers=_NOT_CACHED, background=held)


def _choice(weights: Weights) -> tuple[str, str]:
    title = {LATEST: "Latest", BEST: "Best in validation"}.get(weights.key, "Finished")
    score = "not validated" if weights.bits_per_byte is None else f"{weights.bits_per_byte:.3f} bits per byte"
    return f"{title}: step {weights.step:,}, {score}", weights.key


def better_than_latest(choices: list[Weights]) -> str:
    """A sentence to append, if an earlier model validates better."""
    scores = [(each.bits_per_byte, each.step) for each in choices if each.bits_per_byte is not None]
    if (latest := choices[0].bits_per_byte) is None or min(scores)[0] >= latest:
        return ""
    bits, step = min(scores)
    return (
        f" The model of step {step:,} validates better than the latest: {bits:.3f} bits per byte against "
        f"{latest:.3f}, where fewer are better."
    )


def _outcome(run: Run, export: Export) -> str:
    made, record = export.download, None
    with suppress(UserError, OSError):
        record = run.record()
    if not record or (run.name, record.id) != (made.run.name, made.record.id):
        return ""
    if export.error:
        return markup.error(export.error)
    size = units.size(export.file.stat().st_size)
    address = f"download/{run.name}/{made.kind}?weights={made.key}&export={export.id}"
    link = markup.link(f"Download {made.file_name} ({size})", address, is_download=True)
    older = markup.warning("The run has trained since you pressed Export. Press it again for the newer model.")
    return markup.row("links", link) + older * (record.step != made.record.step) + _how_to_use(made)


def _how_to_use(made: Download) -> str:
    record, name = made.record, made.stem
    if made.kind == "run":
        return markup.quote(
            "With the optimizer, to go on training wherever nanogpt is installed. It needs no token:",
            f"unzip {made.file_name} -d checkpoints\nnanogpt train {name}{' --more 100' * bool(record.finished)}",
        )
    if made.kind == "model":
        holds = "The adapter merged into its base" if record.settings.lora_rank else "The weights"
        needs, lines = made.python()
        return markup.quote(f"{holds}, and the tokenizer. {needs} Unzip it, then:", lines)
    tokens = min(100, record.settings.context // 2)
    completion = f'llama-completion -m {name}.gguf -no-cnv -p "Once upon a time" -n {tokens}'
    return markup.quote("It comes with its Modelfile. To run it in Ollama:", made.ollama()) + markup.quote(
        "Or from that folder, in llama.cpp:", f"llama-cli -m {name}.gguf" if record.task.takes_messages else completion
    )


def _progress(export: Export) -> str:
    news = f"Exporting and checking {export.download.file_name}. Its link will appear here, even if you close this tab."
    return markup.note(news) + markup.busy(f"{units.duration(time.monotonic() - export.began)} so far")
