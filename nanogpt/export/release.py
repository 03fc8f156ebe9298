"""The files of a repo for using a model: its weights, GGUF, what Ollama reads beside that, and a card."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from nanogpt import units
from nanogpt.config.settings import REPO_ID
from nanogpt.export import card
from nanogpt.export.card_edits import ROW, Parts, merge_metadata, merge_text, render, split_front_matter
from nanogpt.export.folder import export_folder
from nanogpt.export.gguf import export_gguf, modelfile_of, ollama_files, why_not_gguf
from nanogpt.model.spec import spec_for
from nanogpt.store.privacy import redact
from nanogpt.store.record import Record
from nanogpt.store.report import Figures

CARD, GGUF = "README.md", "model-Q8_0.gguf"
_HUB_LICENCES = ("apache-2.0", "mit")  # the Hub refuses a card that names one which it does not know


def write_model(model: Path, out: Path, name: str, system_prompt: str | None) -> None:
    export_folder(model, out)
    if why_not_gguf(out) is None:
        modelfile_of(export_gguf(out, out / GGUF, name, quantize="q8_0")).unlink()
        for file, text in (ollama_files(out) | ({"system": system_prompt} if system_prompt else {})).items():
            (out / file).write_text(text, encoding="utf-8")


def card_parts(repo: str, record: Record, figures: Figures | None, *, has_gguf: bool) -> Parts:
    public, _ = redact(record)
    does = "answers in a chat" if record.task.takes_messages else "continues text"
    facts = card.base_figures(public, None) | {"Parameters": units.count(record.parameters)}
    if record.val_bits_per_byte and not record.task.takes_messages:
        facts["Validation bits per byte"] = f"{record.val_bits_per_byte:.3f}"
    load = f"from transformers import pipeline\n\n{card.pipeline_line(record, json.dumps(repo))}"
    return {
        "title": f"# {card.code(repo)}",
        "summary": f"A language model trained with nanogpt on {card.credit(public.data.train)}. It {does}. It was not "
        "taught to be truthful or safe, and it can repeat the data that it was trained on.",
        "table": "| | |\n| --- | --- |",
        **{ROW + key: f"| {key} | {value} |" for key, value in facts.items()},
        "run heading": "## Run it",
        **({"ollama": card.block(ollama_line(repo), "sh")} if has_gguf else {}),
        "needs": spec_for(record.settings).transformers_note,
        "load": card.block(load + card.generating_lines(record), "python"),
        **({"system prompt": "Its system prompt is part of its template."} if record.system_prompt else {}),
        **card.report_parts(figures),
    }


def card_text(record: Record, parts: Parts, old_card: str, old_parts: Parts) -> str:
    """It keeps whatever the owner has changed in the old one."""
    front_matter, text = split_front_matter(old_card)
    text = merge_text(text, old_parts, parts) if text.strip() else "\n" + render(parts)
    return f"---\n{merge_metadata(front_matter, _metadata(record), 'nanogpt')}---\n{text}"


def ollama_line(repo: str) -> str:
    return f"ollama run hf.co/{repo}"


def _metadata(record: Record) -> dict[str, Any]:
    base, licence = redact(record)[0].settings.init_from or "", record.base_licence
    is_other = bool(licence) and licence not in _HUB_LICENCES
    return ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["nanogpt", *["conversational"] * record.task.takes_messages],
        base_model=base if re.fullmatch(REPO_ID, base) else None,
        license="other" if is_other else licence,
        license_name=re.sub("[^a-z0-9.-]+", "-", str(licence).lower()) if is_other else None,
    ).to_dict()
