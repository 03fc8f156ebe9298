"""What the New run tab's form asks for. It takes names on the Hub and uploads, never a path on the server."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nanogpt.api import Run, is_run, local_runs
from nanogpt.api.offers import OFFERS
from nanogpt.api.values import Question
from nanogpt.config.files import parse_pairs
from nanogpt.config.settings import FINEWEB_EDU, HUB_PREFIX, REPO_ID, SAMPLE, Overrides, typed
from nanogpt.errors import UserError
from nanogpt.web.wording import LABELS

SCRATCH, ASSISTANT = "A model from scratch", "An assistant"
FINEWEB, DATASET, UPLOAD, BUILT_IN = "FineWeb-Edu", "A Hub dataset", "Your files", "Built-in sample"
EXAMPLE, EXAMPLE_FILE = "An example sheet", Path(__file__).with_name("example-sheet.csv")
SMOLTALK, SMOLTALK_REPO = "smol-smoltalk", "HuggingFaceTB/smol-smoltalk"
BY_BUDGET, OTHER_MODEL = "To fit the budget", "Another model"
PLAIN_TEXT = "That is plain text. An assistant learns from conversations, or from documents that you upload."


class Form(NamedTuple):
    """The value of each field. Those of the goal that was not chosen are hidden, and are not read."""

    goal: str
    name: str | None
    dataset: str | None
    files: list[str] | None
    more: str | None
    picked: str | None  # JSON: what the user chose in the drop-downs, by setting
    offered: str | None  # JSON: the sheets and columns that a refusal listed
    # From scratch:
    source: str
    open_ended: bool
    budget: str | None
    preset: str
    ngram: bool
    origin: str | None
    # An assistant:
    model: str
    other_model: str | None
    chat_source: str
    system_prompt: str | None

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
            return [EXAMPLE_FILE] * (self._chosen_source == EXAMPLE)
        if not self.files:
            raise UserError("Upload one or more files under “Your files” first.")
        return sorted(map(Path, self.files), key=lambda path: path.name)

    def picks(self) -> dict[str, str]:
        return dict(json.loads(self.picked or "{}"))

    def question(self) -> Question | None:
        """What the preview asks of the uploads, if there are any. It lets a half-typed setting pass."""
        if not (self._chosen_source == EXAMPLE or (self._chosen_source == UPLOAD and self.files)):
            return None
        pairs: dict[str, Any] = {}
        for line in (self.more or "").splitlines():
            with suppress(UserError):
                pairs |= typed(parse_pairs([line]))
        given = _given({key: pairs.get(key) for key in (*LABELS, "encoding", "objective")})
        inherited = _columns_of(pairs.get("init_from") or self._start_model)
        return Question(self.uploads(), self.is_assistant, given, self.picks(), inherited)

    def overrides(self, columns: Overrides) -> dict[str, Any]:
        named = {FINEWEB: FINEWEB_EDU, SMOLTALK: SMOLTALK_REPO, DATASET: (self.dataset or "").strip()}
        if self._chosen_source == DATASET and not named[DATASET]:
            raise UserError("Type the dataset's name under “Dataset”.")
        chosen: dict[str, Any] = {"data": named.get(self._chosen_source, SAMPLE), "init_from": self._start_model}
        if self.is_assistant:
            if not self._start_model:
                raise UserError("Name the model to start from under “Its Hub repo or run”.")
            chosen["system_prompt"] = (self.system_prompt or "").strip()
        else:
            chosen["preset"] = None if self.preset == BY_BUDGET else self.preset
            chosen |= {"open_ended": True} if self.open_ended else {"budget": (self.budget or "").strip()}
            chosen |= {"architecture": "ngram"} if self.ngram else {}
        pairs = parse_pairs(line for line in (self.more or "").splitlines() if line.strip())
        return _without_paths(typed(_given(chosen) | pairs) | dict(columns))

    @property
    def _start_model(self) -> str:
        typed_name = self.other_model if self.is_assistant else self.origin
        return OFFERS[self.model].repo if self.is_assistant and self.model in OFFERS else (typed_name or "").strip()

    @property
    def _chosen_source(self) -> str:
        return self.chat_source if self.is_assistant else self.source


def hub_name(text: str, pattern: str = REPO_ID) -> str:
    """From a name or a pasted address."""
    name = re.sub(r"^https?://huggingface\.co/(datasets/)?", "", text.strip()).removesuffix("/")
    if not re.fullmatch(pattern, name) or Path(name).exists():
        raise UserError(f"{text[:100]!r} is not a name on the Hub. Write it as OWNER/NAME.")
    return name


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def _columns_of(name: str) -> dict[str, str]:
    """The sheet and the columns that the run of that name read, if it is on this disk."""
    with suppress(UserError, OSError):
        if name in local_runs() and (record := Run(name).record()):
            return _given(record.settings.model_dump(include={*LABELS}))
    return {}


def _without_paths(overrides: dict[str, Any]) -> dict[str, Any]:
    for key in ("data", "val_data"):
        if overrides.get(key) not in (None, SAMPLE):
            overrides[key] = HUB_PREFIX + hub_name(overrides[key], REPO_ID + r"(:[\w.-]+)?")
    origin = overrides.get("init_from")
    if origin and origin not in local_runs() and (Path(origin).expanduser().exists() or not is_run(origin)):
        overrides["init_from"] = HUB_PREFIX + hub_name(origin)
    if overrides.get("tokenizer") not in (None, "gpt2", "bpe", "bytes"):
        overrides["tokenizer"] = hub_name(overrides["tokenizer"])
    return overrides
