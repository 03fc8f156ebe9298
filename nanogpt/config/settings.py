"""Every setting of a run, documented where it is declared, with the presets and the options of sampling."""

import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from nanogpt.errors import Remedy, UserError, require
from nanogpt.units import parse_duration, ungrouped

FINEWEB_EDU = "HuggingFaceFW/fineweb-edu:sample-10BT"
SAMPLE = "sample"
REPO_ID = r"[A-Za-z0-9][\w.-]{0,95}/[A-Za-z0-9_][\w.-]{0,95}"
HUB_PREFIX = "hf://"  # marks a name as the Hub's even if a local path is spelled the same
MAX_STEPS, MAX_DEPTH = 10**9, 256
MAX_SYSTEM_PROMPT = 20_000  # characters
COLUMNS = ("text_column", "prompt_column", "response_column", "system_column", "sheet")  # where a table has its text
LENGTHS = ("steps", "epochs", "budget")
_MAX_NUMBER = 10**15  # of any setting, so that no product of settings overflows

Seconds = Annotated[float, BeforeValidator(lambda v: parse_duration(v) if isinstance(v, str) else v)]
Precision = Literal["fp32", "bf16", "fp16"]
DeviceKind = Literal["cpu", "gpu"]
Objective = Literal["sft", "dpo", "documents"]
CompileMode = Literal["default", "max-autotune"]
Overrides = Mapping[str, Any]  # settings as a user gave them: any subset, not yet checked


def setting(default: Any, about: str, *, free: bool = False, **limits: Any) -> Any:
    """`free` settings may change when a run resumes."""
    return Field(default, description=about, json_schema_extra={"free": free}, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    # Model
    preset: str = setting("tiny", "The preset that the other settings start from.")
    init_from: str | None = setting(None, "A run, a folder or a Hub model to fine-tune.")
    lora_rank: int = setting(
        0, "Rank of the LoRA adapter on `init_from`; 0 trains every weight. Automatic unless set.", ge=0, le=1024
    )
    architecture: Literal["nanochat", "ngram", "gpt2", "pretrained"] = setting(
        "nanochat", "`nanochat` (our GPT), `ngram` (ours with n-gram memory), `gpt2`, or `pretrained` (`init_from`)."
    )
    depth: int = setting(2, "Number of transformer blocks.", ge=1, le=MAX_DEPTH)
    width: int = setting(128, "Size of the residual stream.", ge=2, le=32_768)
    heads: int = setting(1, "Number of attention heads.", ge=1)
    kv_heads: int = setting(1, "Number of key-value heads. Equal to `heads` unless set.", ge=1)
    mlp_width: int = setting(256, "Hidden size of the MLP. 4 × `width` (2 × in `tiny`) unless set.", ge=1)
    context: int = setting(256, "Tokens that the model sees at once.", ge=2, le=2**20)
    vocab_size: int = setting(4096, "Tokens in the vocabulary, end-of-text included.", ge=257, le=2**20)
    ngram_rows: int | None = setting(None, "Rows in the n-gram tables. Automatic unless set.", ge=0, le=2**24)
    grow: bool | None = setting(
        None, "Let the model grow as it trains more. Unless set, it may if you did not choose its shape.", free=True
    )
    dropout: float = setting(0.0, "Dropout on attention weights and on each block's outputs.", ge=0, lt=1)

    # Data
    data: str = setting(FINEWEB_EDU, "A file, folder, glob, Hub dataset `OWNER/NAME[:CONFIG]`, or `sample`.")
    objective: Objective | None = setting(
        None,
        "`sft` learns the text or the answers, `dpo` preferred answers, and `documents` to answer questions about "
        "the text. Unless set, a chat model learns pairs by `dpo`, and all else is `sft`.",
    )
    val_data: str | None = setting(None, "Data to validate on, instead of a held-out share of `data`.")
    split: str | None = setting(None, "The split of a Hub dataset to train on. `train` unless set.")
    text_column: str | None = setting(None, "The column or key that holds the text. Detected unless set.")
    prompt_column: str | None = setting(None, "The column of prompts, or of message lists. Detected by its name.")
    response_column: str | None = setting(None, "The column of the assistant's answers. Detected by its name.")
    system_column: str | None = setting(None, "The column of system prompts. Detected by its name.")
    system_prompt: str | None = setting(
        None,
        "The system prompt for conversations that have none. Taken from the data if all rows share one.",
        max_length=MAX_SYSTEM_PROMPT,
    )
    replay: float = setting(
        0.0, "Share of general conversations, which keep what a chat model knew. Automatic unless set.", ge=0, le=0.75
    )
    sheet: str | None = setting(None, "The sheet of a workbook to read. Needed only if several could be meant.")
    encoding: str | None = setting(None, "The encoding of text files, if not UTF-8, UTF-16 or Windows-1252.")
    val_share: float = setting(0.05, "Share held out. For under 1,000 conversations, only if set.", gt=0, le=0.5)
    tokenizer: str = setting("gpt2", "`gpt2`, `bpe` (trained on your data), `bytes`, a Hub model or a folder.")
    seed: int = setting(0, "Seeds the initial weights, the order of the data and dropout.", ge=0, lt=2**31)

    # Length
    steps: int | None = setting(None, "Steps in the whole run. May be raised later.", ge=1, le=MAX_STEPS)
    epochs: float | None = setting(None, "Length in passes over the data, instead of `steps`.", gt=0)
    epoch_steps: int | None = setting(None, "Caps the number of steps that count as one epoch.", ge=1)
    budget: Seconds | None = setting(
        None, "Length in device time, such as `5m`, instead of `steps`. A run on little data may end sooner.", ge=1
    )
    open_ended: bool | None = setting(None, "Train with no last step, at a constant rate, and average the weights.")
    batch_size: int = setting(8, "Sequences in one step, summed over all processes.", ge=1, le=2**20)
    computed_share: float = setting(
        1.0, "Share of a step's tokens left without padding and shared prefixes. Measured, for estimates.", gt=0, le=1
    )

    # Optimizer
    optimizer: Literal["muon", "adamuon", "adamw"] = setting("muon", "`muon`, `adamuon` or `adamw`, for the blocks.")
    lr: float = setting(0.02, "Peak learning rate of the blocks' matrices. Automatic unless set.", ge=0)
    embedding_lr: float = setting(0.4, "Peak learning rate of the embedding. Automatic unless set.", ge=0)
    head_lr: float = setting(0.01, "Peak learning rate of the head, biases and norms. Automatic unless set.", ge=0)
    ngram_lr: float | None = setting(None, "Peak learning rate of the n-gram tables. Automatic unless set.", ge=0)
    dpo_beta: float = setting(0.1, "DPO's beta. A larger one keeps the model nearer to what it was.", gt=0, le=10)
    momentum: float = setting(0.9, "Momentum of Muon and AdaMuon.", ge=0, lt=1)
    beta1: float = setting(0.7, "AdamW's first beta.", ge=0, lt=1)
    beta2: float = setting(0.99, "AdamW's second beta.", ge=0, lt=1)
    weight_decay: float = setting(0.1, "Weight decay of matrices. With Muon, only those in the blocks.", ge=0)
    clip: float = setting(1.0, "Largest gradient norm. 0 turns clipping off.", ge=0)
    schedule: Literal["linear", "cosine", "constant"] = setting("linear", "`linear`, `cosine` or `constant` rate.")
    warmup_steps: int = setting(0, "Steps over which the learning rate rises to its peak.", ge=0)
    decay_share: float = setting(0.5, "The final share of the run, over which a `linear` rate falls.", gt=0, le=1)
    lr_floor: float = setting(0.05, "The final learning rate, as a share of the peak.", ge=0, le=1)

    # Validation and records
    eval_every: int = setting(0, "Steps between validations. With 0, it validates after each chunk.", free=True, ge=0)
    eval_batches: int = setting(4, "The most batches that one validation during training reads.", ge=1)
    patience: int = setting(0, "Stop after this many validations with no new best. 0 is off.", free=True, ge=0)
    keep_every: int = setting(0, "Steps between checkpoints that are kept for good. 0 keeps none.", free=True, ge=0)
    sample_every: int = setting(0, "Steps between text samples. With 0, one after each chunk.", free=True, ge=0)
    sample_prompt: str = setting(
        "The",
        "The prompt for text samples. For conversations, the shortest validation question unless set.",
        free=True,
        max_length=1000,
    )
    tensorboard: bool = setting(False, "Also write the metrics for TensorBoard.", free=True)
    hub: str | None = setting(None, "The Hub repo `OWNER/NAME` that the run is saved to.", free=True)
    share_data: bool = setting(False, "Put your uploads, samples and paths in the model repo.", free=True)

    # Hardware
    device: str = setting("auto", "`auto`, `cpu`, `cuda`, `cuda:1`, `mps` or `xpu`.", free=True)
    dtype: Literal["auto"] | Precision = setting("auto", "`auto`, `fp32`, `bf16` or `fp16`.", free=True)
    micro_batch: int | None = setting(None, "Sequences in one forward pass. Fits memory unless set.", free=True, ge=1)
    compile: bool | None = setting(None, "Use `torch.compile`. Unless set, it is on if that saves time.", free=True)
    compile_mode: CompileMode = setting("default", "`max-autotune` compiles longer, to tune kernels.", free=True)
    fp8: bool = setting(False, "Multiply the MLP and output matrices in fp8, through torchao.", free=True)
    deterministic: bool = setting(False, "Make GPU results exactly repeatable, at some cost in speed.", free=True)

    @property
    def sides(self) -> int:
        """The rows that one sequence of the batch takes. Pairs have a row for each of their answers."""
        return 2 if self.objective == "dpo" else 1

    @property
    def rows_per_step(self) -> int:
        return self.sides * self.batch_size

    @property
    def tokens_per_step(self) -> int:
        return self.rows_per_step * self.context

    @property
    def replay_share(self) -> float:
        """DPO needs none, since its reference keeps the model near to what it was."""
        return 0 if self.objective == "dpo" else self.replay

    def epoch_length(self, data_tokens: int) -> float:
        """In steps."""
        return min(data_tokens / (self.rows_per_step * (self.context + 1)), self.epoch_steps or math.inf)

    def steps_in_epochs(self, data_tokens: int) -> int | None:
        return max(1, math.floor(self.epochs * self.epoch_length(data_tokens))) if self.epochs else None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        problems = [
            (self.patience and not self.eval_every, "patience needs eval_every, the steps between validations"),
            (self.open_ended and self.schedule != "constant", "an open-ended run's schedule must be constant"),
            (self.hub and not re.fullmatch(REPO_ID, self.hub), f"hub must be OWNER/NAME, not {self.hub!r}"),
            (
                not re.fullmatch(r"auto|cpu|mps|(cuda|xpu)(:\d+)?", self.device),
                f"device {self.device!r} is unknown; the choices are auto, cpu, cuda, cuda:N, mps and xpu",
            ),
            (
                self.micro_batch and self.batch_size % self.micro_batch,
                f"micro_batch {self.micro_batch} must divide batch_size {self.batch_size}",
            ),
        ]
        if found := [problem for is_wrong, problem in problems if is_wrong]:
            raise ValueError("; ".join(found))
        return self

    def changed(self, **changes: Any) -> "Settings":
        return checked(self.model_dump() | changes)


def is_free(key: str) -> bool:
    return Settings.model_fields[key].json_schema_extra == {"free": True}


def checked(values: Overrides) -> Settings:
    """Settings from plain values, or an error that names each wrong one."""
    try:
        return Settings(**typed(values))
    except ValidationError as error:
        raise UserError(f"These settings cannot work: {_reason(error)}.") from None


def is_int(value: object, minimum: int) -> bool:
    return type(value) is int and value >= minimum


def typed(values: Overrides) -> dict[str, Any]:
    """Each value checked and converted on its own, whatever the others are."""
    result, problems = {}, {}
    for key, value in values.items():
        if key not in _ADAPTERS:
            near = difflib.get_close_matches(_ALIASES.get(key, key).lower(), _ADAPTERS, n=1)
            problems[key] = f"Unknown setting {key!r}." + (f" Did you mean {near[0]!r}?" if near else "")
            continue
        if isinstance(value, str) and value.lower() in ("none", "null", "") and _is_optional(key):
            value = None
        if isinstance(value, str) and Settings.model_fields[key].annotation in (int, int | None):
            value = ungrouped(value)
        try:
            result[key] = _ADAPTERS[key].validate_python(value)
        except ValidationError as error:
            problems[key] = f"Setting {key} = {value!r} cannot work: {_reason(error)}."
            continue
        if isinstance(value, bool) and not isinstance(result[key], bool):
            problems[key] = f"Setting {key} = {value!r} cannot work: it takes a number."
        if isinstance(result[key], int | float) and result[key] > _MAX_NUMBER:
            problems[key] = f"Setting {key} = {str(value)[:30]} cannot work: it is too large."
    if problems:
        wrong = " and ".join(f"${key}" for key in problems if key in _ADAPTERS)
        raise UserError(" ".join(problems.values()), Remedy(f"Change {wrong}.") if wrong else None)
    return result


def _is_optional(key: str) -> bool:
    return Settings.model_fields[key].default is None


def _reason(error: ValidationError) -> str:
    return ", or ".join(item["msg"].removeprefix("Value error, ") for item in error.errors())


_ADAPTERS: dict[str, TypeAdapter[Any]] = {
    key: TypeAdapter(Annotated[field.annotation, field], config=Settings.model_config)  # type: ignore[arg-type]
    for key, field in Settings.model_fields.items()
}
_ALIASES = {  # what other trainers call these, for the suggestion alone
    "n_layer": "depth",
    "layers": "depth",
    "n_embd": "width",
    "n_head": "heads",
    "block_size": "context",
    "learning_rate": "lr",
    "max_iters": "steps",
}


def _shape(depth: int, width: int, heads: int, context: int, vocab_size: int, batch: int) -> dict[str, Any]:
    sizes = {"depth": depth, "width": width, "heads": heads, "context": context}
    return sizes | {"vocab_size": vocab_size, "batch_size": batch}


NANOGPT_RECIPE = {
    "optimizer": "adamw",
    "beta1": 0.9,
    "beta2": 0.95,
    "weight_decay": 0.1,
    "schedule": "cosine",
    "lr_floor": 0.1,
}
_GPT2 = NANOGPT_RECIPE | {"architecture": "gpt2"}

PRESETS: dict[str, dict[str, Any]] = {  # each is a shape, with the batch and the length that suit it
    "tiny": _shape(2, 128, 1, 256, 4096, 8) | {"steps": 2000},
    "mini": _shape(4, 256, 4, 256, 8192, 64) | {"steps": 4000},
    "small": _shape(6, 384, 6, 512, 8192, 128) | {"steps": 4000},
    "medium": _shape(8, 512, 4, 1024, 16_384, 128) | {"steps": 9000},
    "large": _shape(12, 768, 6, 2048, 32_768, 256) | {"steps": 5000},
    "classic": _shape(4, 256, 4, 256, 50_304, 64) | _GPT2 | {"steps": 5000, "warmup_steps": 100},
    "gpt2": _shape(12, 768, 12, 1024, 50_304, 512) | _GPT2 | {"steps": 19_073, "warmup_steps": 715, "lr": 6e-4},
}
SIZES = ("tiny", "mini", "small", "medium", "large")  # what a budget chooses among, smallest first


@dataclass(frozen=True)
class Sampling:
    """How text is drawn from a model."""

    max_tokens: int = 200
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int | None = 0  # None draws a new one for each text

    def __post_init__(self) -> None:
        are_counts = is_int(self.max_tokens, 0) and is_int(self.top_k, 0)
        is_seed = self.seed is None or (is_int(self.seed, 0) and self.seed < 2**63)
        require(are_counts, "max_tokens and top_k must be integers, 0 or more.")
        require(self.temperature >= 0 and 0 <= self.top_p <= 1, "temperature must be 0 or more, and top_p from 0 to 1.")
        require(is_seed, "seed must be an integer from 0 to 2**63 - 1.")
