"""The Download tab and its route. Downloads bypass Gradio's cache, which would keep a copy."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import gradio as gr
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from nanogpt.api import Run
from nanogpt.errors import UserError, explain
from nanogpt.export import card
from nanogpt.export.folder import parts_of, zipped
from nanogpt.export.gguf import QUANTIZATIONS, ollama_commands, why_not_gguf
from nanogpt.store import checkpoint
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.web import markup, wording
from nanogpt.web.access import authorized_user
from nanogpt.web.download_choices import LATEST, Weights, choices_of, export_options, recommendation
from nanogpt.web.refresh import DIRECT
from nanogpt.web.state import AppState
from nanogpt.web.worker import in_worker

MAX_SECONDS = 900  # for an export, which checks the model's logits
_WAIT = "A model is checked before its download begins, so give each link a moment."
_FILE_NAMES = {"model": "{}.zip", "run": "{}-run.zip", "gguf": "{}.gguf"}
_FILE_NAMES |= {kind: f"{{}}-{kind}.zip" for kind in QUANTIZATIONS}  # a GGUF file with its Modelfile


def build_download_tab(app: AppState, tab: gr.Tab) -> None:
    advice = gr.HTML(elem_id="download-advice")
    chosen = gr.Radio(label="Which model", visible=False, interactive=True, elem_id="which-model")
    offers = gr.HTML(elem_id="downloads")

    def show(key: str | None, profile: gr.OAuthProfile | None) -> tuple[str, Any, str]:
        """With no `key`, the model that validates best."""
        if not authorized_user(profile):
            return markup.note("Only this Space's owner may download."), gr.update(visible=False), ""
        try:
            name, current = app.run.name, checkpoint.latest(app.run.files)
        except (UserError, OSError) as error:
            return markup.error(error), gr.update(visible=False), ""
        if current is None:
            problem = "There is no model yet. Press Start on the Train tab first."
            return markup.note(problem), gr.update(visible=False), ""
        choices = choices_of(current.record)
        better, why = recommendation(choices)
        weights = next((each for each in choices if each.key == key), better)
        labels = [(each.label, each.key) for each in choices]
        return (
            markup.note(f"“{name}” is at step {current.record.step:,}. {why} {_WAIT}"),
            gr.update(choices=labels, value=weights.key, visible=len(choices) > 1),
            _model_offers(name, current, weights) + _run_offer(name, current),
        )

    def on_select(profile: gr.OAuthProfile | None) -> tuple[str, Any, str]:
        return show(None, profile)

    tab.select(on_select, None, [advice, chosen, offers], **DIRECT)
    chosen.input(show, chosen, [advice, chosen, offers], trigger_mode="always_last", **DIRECT)


def _model_offers(run: str, current: Checkpoint, weights: Weights) -> str:
    def button(label: str, kind: str) -> str:
        query = "" if weights.key == LATEST else f"?weights={weights.key}"
        return markup.link(label, f"download/{run}/{kind}{query}", is_download=True)

    record, name = current.record, _stem(run, weights.key)
    load = "from transformers import pipeline\n" + card.pipeline_line(record, f'"./{name}"')
    holds = "The adapter merged into its base" if record.settings.lora_rank else "The weights"
    caption = f"{holds}, and the tokenizer. {card.transformers_needed(record)} Unzip it, then:"
    model = markup.row(button("Download the model", "model")) + markup.quote(
        caption, load + card.generating_lines(record)
    )
    if problem := why_not_gguf(current.folder):
        return model + markup.note(wording.for_page(problem))
    caption = "Each comes with its Modelfile. q8_0 is the smallest, and f32 is exact. To run it in Ollama:"
    tokens = min(100, record.settings.context // 2)
    completion = f'llama-completion -m {name}.gguf -no-cnv -p "Once upon a time" -n {tokens}'
    return (
        model
        + markup.row(*(button(f"Download GGUF {kind}", kind) for kind in QUANTIZATIONS))
        + markup.quote(caption, f"unzip {name}-q8_0.zip\ncd {name}-q8_0\n{ollama_commands(name)}")
        + markup.quote(
            "Or from that folder, in llama.cpp:", f"llama-cli -m {name}.gguf" if record.is_chat else completion
        )
    )


def _run_offer(name: str, current: Checkpoint) -> str:
    more = " --more 100" if current.record.finished else ""
    return markup.row(markup.link("Download the whole run", f"download/{name}/run", is_download=True)) + markup.quote(
        "With the optimizer, to go on training wherever nanogpt is installed. It needs no token:",
        f"unzip {name}-run.zip -d checkpoints\nnanogpt train {name}{more}",
    )


def _stem(run: str, key: str) -> str:
    return run if key == LATEST else f"{run}-{key}"


def _download(request: Request) -> Response:
    name, kind = request.path_params["run"], request.path_params["kind"]
    key = LATEST if kind == "run" else request.query_params.get("weights", LATEST)
    try:
        if kind not in _FILE_NAMES:
            raise UserError(f"The downloads are: {', '.join(_FILE_NAMES)}.")
        content = _whole_run(Run(name)) if kind == "run" else _model(Run(name), kind, key)
        first = next(content)  # any error comes before the reply has begun
    except UserError as error:
        return PlainTextResponse(wording.for_page(explain(error)), 404)
    headers = {
        "Content-Disposition": f'attachment; filename="{_FILE_NAMES[kind].format(_stem(name, key))}"',
        "Cache-Control": "no-store",
    }
    return StreamingResponse(itertools.chain([first], content), headers=headers, media_type="application/octet-stream")


def _model(run: Run, kind: str, key: str) -> Iterator[bytes]:
    export, name = partial(run.export, **export_options(key)), _stem(run.name, key)
    with checkpoint.snapshot(run.files) as newest:  # its folder, with the export put there, is removed afterwards
        out = newest.folder / "export"
        if kind == "model":
            list(in_worker(partial(export, out), MAX_SECONDS))
        else:
            job = partial(export, out / f"{name}.gguf", format="gguf", quantize="f32" if kind == "gguf" else kind)
            list(in_worker(job, MAX_SECONDS))
        if kind == "gguf":
            yield from parts_of(out / f"{name}.gguf")
        else:
            folder = name if kind == "model" else f"{name}-{kind}"
            yield from zipped((f"{folder}/{file.name}", file) for file in sorted(out.iterdir()))


def _whole_run(run: Run) -> Iterator[bytes]:
    with run.whole() as files:
        yield from zipped((f"{run.name}/{place}", file) for place, file in files.items())


DOWNLOAD_ROUTE = Route("/download/{run}/{kind}", _download)
