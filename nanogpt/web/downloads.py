"""The Download tab. It exports first and gives the link afterwards, because a Space's proxy cuts a silent request."""

import time

import gradio as gr

from nanogpt import units
from nanogpt.errors import UserError
from nanogpt.export import card
from nanogpt.export.gguf import ollama_commands, why_not_gguf
from nanogpt.store import checkpoint
from nanogpt.web import markup, wording
from nanogpt.web.access import authorized_user, require_authorized
from nanogpt.web.download_choices import LATEST, better_than_latest, choices_of
from nanogpt.web.exports import Export
from nanogpt.web.refresh import CONCURRENT, DIRECT, Changes, keep_fresh
from nanogpt.web.state import AppState

_KINDS = {
    "model": "A folder for transformers",
    "q8_0": "GGUF q8_0 for Ollama and llama.cpp, the smallest",
    "f16": "GGUF f16",
    "f32": "GGUF f32, which is exact",
    "run": "The whole run, to go on training elsewhere",
}


def build_download_tab(app: AppState, tab: gr.Tab) -> None:
    advice = gr.HTML(elem_id="download-advice")
    with gr.Column(visible=False) as form:
        chosen = gr.Radio(label="Which model", visible=False, interactive=True, elem_id="which-model")
        kind = gr.Radio(label="In which form", interactive=True)
        button = gr.Button("Export", variant="primary")
    result = gr.HTML(elem_id="downloads")

    def on_select(profile: gr.OAuthProfile | None) -> Changes:
        """Not a refresh, which would undo the user's choice at each checkpoint."""
        hidden = {form: gr.update(visible=False)}
        if not authorized_user(profile):
            return hidden | {advice: markup.note("Only this Space's owner may download.")}
        try:
            name, current = app.run.name, checkpoint.latest(app.run.files)
        except (UserError, OSError) as error:
            return hidden | {advice: markup.error(error)}
        if current is None:
            return hidden | {advice: markup.note("There is no model yet. Press Start on the Train tab first.")}
        choices, no_gguf = choices_of(current.record), why_not_gguf(current.folder)
        about = f"“{name}” is at step {current.record.step:,}. The latest model is the one that you try and score here."
        labels = [(each.label, each.key) for each in choices]
        kinds = [(label, key) for key, label in _KINDS.items() if key in ("model", "run") or not no_gguf]
        last_kind = next((key for _, key in kinds if app.export and app.export.kind == key), "model")
        return {
            advice: markup.note(f"{about} {better_than_latest(choices, current.record)}".strip())
            + (markup.note(wording.for_page(no_gguf)) if no_gguf else ""),
            form: gr.update(visible=True),
            chosen: gr.update(choices=labels, value=LATEST, visible=len(choices) > 1),
            kind: gr.update(choices=kinds, value=last_kind),
        }

    @markup.toasting
    def on_export(key: str, wanted: str, profile: gr.OAuthProfile | None) -> None:
        require_authorized(profile)
        if app.export and app.export.thread.is_alive():
            raise UserError(f"{app.export.file_name} is still being exported. Wait for its link.")
        app.export = Export(app.run, wanted, key)

    def show(profile: gr.OAuthProfile | None) -> Changes:
        export = app.export if authorized_user(profile) else None
        is_running = export is not None and export.thread.is_alive()
        shown = (_progress(export) if is_running else _outcome(app, export)) if export else ""
        return {result: shown, button: gr.update(interactive=not is_running)}

    tab.select(on_select, None, [advice, form, chosen, kind], **DIRECT)
    again = keep_fresh(show, [result, button], tab=tab)
    button.click(on_export, [chosen, kind], **CONCURRENT).then(**again)


def _progress(export: Export) -> str:
    news = f"Exporting and checking {export.file_name}. Its link will appear here, even if you close this tab."
    return markup.note(news) + markup.busy(f"{units.duration(round(time.monotonic() - export.began))} so far")


def _outcome(app: AppState, export: Export) -> str:
    try:
        current = checkpoint.latest(app.run.files)
    except (UserError, OSError):
        current = None
    if not current or (app.run.name, current.record.id) != (export.run.name, export.record.id):
        return ""
    if export.error:
        return markup.error(export.error)
    link = markup.link(f"Download {export.file_name} ({units.size(export.size)})", export.address, is_download=True)
    is_old = current.record.step != export.record.step
    older = markup.note("The run has trained since you pressed Export. Press it again for the newer model.", "warning")
    return markup.row(link) + older * is_old + _how_to_use(export)


def _how_to_use(export: Export) -> str:
    record, name = export.record, export.stem
    if export.kind == "run":
        return markup.quote(
            "With the optimizer, to go on training wherever nanogpt is installed. It needs no token:",
            f"unzip {export.file_name} -d checkpoints\nnanogpt train {name}{' --more 100' * bool(record.finished)}",
        )
    if export.kind == "model":
        holds = "The adapter merged into its base" if record.settings.lora_rank else "The weights"
        load = "from transformers import pipeline\n" + card.pipeline_line(record, f'"./{name}"')
        caption = f"{holds}, and the tokenizer. {card.transformers_needed(record)} Unzip it, then:"
        return markup.quote(caption, load + card.generating_lines(record))
    ollama = f"unzip {export.file_name}\ncd {name}-{export.kind}\n{ollama_commands(name)}"
    tokens = min(100, record.settings.context // 2)
    completion = f'llama-completion -m {name}.gguf -no-cnv -p "Once upon a time" -n {tokens}'
    return markup.quote("It comes with its Modelfile. To run it in Ollama:", ollama) + markup.quote(
        "Or from that folder, in llama.cpp:", f"llama-cli -m {name}.gguf" if record.task.takes_messages else completion
    )
