"""What the New run tab's form asks for. It takes names on the Hub and uploads, never a path on the server."""

import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from nanogpt.config.files import parse_pairs
from nanogpt.config.settings import FINEWEB_EDU, REPO_ID, SAMPLE, Overrides, typed
from nanogpt.data.corpus import resolve_source, resolve_uploads
from nanogpt.data.readers import ReadOptions
from nanogpt.data.readers.columns import ColumnNeeded
from nanogpt.data.readers.conversations import ChatColumnsNeeded
from nanogpt.data.readers.records import ChatColumns
from nanogpt.data.source import HUB_PREFIX, Source
from nanogpt.errors import UserError
from nanogpt.hub import catalog
from nanogpt.store import checkpoint

SCRATCH, ASSISTANT = "A model from scratch", "An assistant"
FINEWEB, DATASET, UPLOAD, BUILT_IN = "FineWeb-Edu", "A Hub dataset", "Your files", "Built-in sample"
SMOLTALK, SMOLTALK_REPO = "smol-smoltalk", "HuggingFaceTB/smol-smoltalk"
BY_BUDGET, OTHER_MODEL = "To fit the budget", "Another model"
MODELS = {  # all Apache-2.0, and none gated
    "SmolLM2 135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2 360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Qwen2.5 0.5B": "Qwen/Qwen2.5-0.5B-Instruct",
    "SmolLM2 1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
_NO_COLUMN = "\0"  # asking for it makes a reader list the columns that there are


class Form(NamedTuple):
    """The value of each field. Those of the goal that was not chosen are hidden, and are not read."""

    goal: str
    name: str | None
    dataset: str | None
    files: list[str] | None
    more: str | None
    # From scratch:
    source: str
    text_column: str | None
    open_ended: bool
    budget: str | None
    preset: str
    ngram: bool
    origin: str | None
    # An assistant:
    model: str
    other_model: str | None
    chat_source: str
    prompt_column: str | None
    response_column: str | None
    system_column: str | None

    @property
    def is_assistant(self) -> bool:
        return self.goal == ASSISTANT

    def run_name(self) -> str:
        if not (name := (self.name or "").strip()):
            raise UserError("Type a name for the run under “Name”.")
        return name

    def uploads(self) -> list[Path]:
        """Gradio has checked that they are uploads."""
        if self._chosen_source != UPLOAD:
            return []
        if not self.files:
            raise UserError("Upload one or more files under “Your files” first.")
        return sorted(map(Path, self.files), key=lambda path: path.name)

    def overrides(self) -> dict[str, Any]:
        named = {FINEWEB: FINEWEB_EDU, SMOLTALK: SMOLTALK_REPO, DATASET: (self.dataset or "").strip()}
        if self._chosen_source == DATASET and not named[DATASET]:
            raise UserError("Type the dataset's name under “Dataset”.")
        chosen: dict[str, Any] = {"data": named.get(self._chosen_source, SAMPLE)}
        if self.is_assistant:
            chosen["init_from"] = MODELS.get(self.model) or (self.other_model or "").strip()
            if not chosen["init_from"]:
                raise UserError("Name the model to start from under “Its Hub repo or run”.")
            columns = {f"{name}_column": getattr(self, f"{name}_column") for name in ChatColumns._fields}
        else:
            chosen["preset"] = None if self.preset == BY_BUDGET else self.preset
            chosen |= {"open_ended": True} if self.open_ended else {"budget": (self.budget or "").strip()}
            chosen |= {"architecture": "ngram"} if self.ngram else {}
            chosen["init_from"] = (self.origin or "").strip()
            columns = {"text_column": self.text_column}
        pairs = parse_pairs(line for line in (self.more or "").splitlines() if line.strip())
        return _without_paths(typed(_given(chosen) | pairs) | _given(columns))

    @property
    def _chosen_source(self) -> str:
        return self.chat_source if self.is_assistant else self.source


def require_conversations(overrides: Overrides, uploads: Sequence[Path]) -> None:
    """An assistant's data must not pass for plain text. A table that would is asked for its columns."""

    def resolved(reading: ReadOptions) -> Source:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder) / "train.parquet"
            if uploads:
                return resolve_uploads(uploads, reading, copy, None)[0]
            return resolve_source(overrides["data"], reading, copy, overrides.get("split"))[0]

    reading = ReadOptions.from_settings(overrides, lambda _: None)
    with suppress(ColumnNeeded):
        if reading.chat or resolved(reading).chat:
            return
    try:
        resolved(replace(reading, chat=ChatColumns(_NO_COLUMN)))
    except ColumnNeeded as error:
        raise ChatColumnsNeeded("It is not clear which columns hold the conversations.", error.choices) from None
    raise UserError(
        "That is plain text. An assistant learns from conversations, such as a table of questions and answers."
    )


def hub_name(text: str, pattern: str = REPO_ID) -> str:
    """From a name or a pasted address."""
    name = re.sub(r"^https?://huggingface\.co/(datasets/)?", "", text.strip()).removesuffix("/")
    if not re.fullmatch(pattern, name) or Path(name).exists():
        raise UserError(f"{text[:100]!r} is not a name on the Hub. Write it as OWNER/NAME.")
    return name


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def _is_run(name: str) -> bool:
    """On this disk, or only on the Hub."""
    if any(run.name == name for run in checkpoint.local_runs()):
        return True
    return "/" not in name and not Path(name).expanduser().exists() and catalog.repo_named(name) is not None


def _without_paths(overrides: dict[str, Any]) -> dict[str, Any]:
    for key in ("data", "val_data"):
        if overrides.get(key) not in (None, SAMPLE):
            overrides[key] = HUB_PREFIX + hub_name(overrides[key], REPO_ID + r"(:[\w.-]+)?")
    if (origin := overrides.get("init_from")) and not _is_run(origin):
        overrides["init_from"] = HUB_PREFIX + hub_name(origin)
    if overrides.get("tokenizer") not in (None, "gpt2", "bpe", "bytes"):
        overrides["tokenizer"] = hub_name(overrides["tokenizer"])
    return overrides
