"""A new run's settings: what the user asked for, and a default for all the rest.

`plan` decides them in order, so no step reads a value that a later one changes. docs/performance.md has the
measurements behind the numbers. To ask for a value that would have been chosen anyway changes nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nanogpt import units
from nanogpt.config.settings import LENGTHS, DeviceKind, Objective, Overrides, Settings, checked, typed
from nanogpt.data.source import Source
from nanogpt.data.tasks.task import Measure, Survey
from nanogpt.data.tokenizer import GPT2_SIZE
from nanogpt.errors import Remedy, UserError
from nanogpt.model.spec import is_plain_attention, spec_for
from nanogpt.plan import shape
from nanogpt.plan.estimate import MANY_PASSES, Estimate, Machine, check_memory, total_steps
from nanogpt.train import estimates

if TYPE_CHECKING:
    from nanogpt.hub.pretrained import Pretrained

CONTEXTS = {"cpu": (256, 512, 1024), "gpu": (256, 512, 1024, 2048)}  # few, so that compiled kernels are reused
HELD_WHOLE = 0.98  # the share of examples that the context should hold
MIN_STEPS = 50  # fewer do not teach a habit
MAX_STEP_TOKENS = {"cpu": 2048, "gpu": 8192}  # for examples
# A fact needs a dozen passes or more, and a habit about 3,000 examples. A small sheet may be either.
FEWEST_EPOCHS, MOST_EPOCHS, EXAMPLES = 3, 16, 3000
LABEL_EXAMPLES = 800  # labels are learnt sooner
# When rows are added, the old ones get this many passes, or else this many examples if that is more. In a small sheet a
# corrected answer spills into the rows like it, unless those are read as often.
REVISING_EPOCHS, REVISING_EXAMPLES = 4, 400
DOCUMENT_EPOCHS, DOCUMENT_STEP_TOKENS = 2, 1024  # in larger steps it misquotes names and numbers, on any device
PAIRS = 2000  # DPO soon overfits, so it reads pairs again only if there are fewer
DPO_RATE = 0.01  # times the rates for learning answers. At twice that, a small model lost a fifth of what it knew.
REPLAY_SHARE, SMALL_SHEET_REPLAY_SHARE = 0.2, 0.3  # a small sheet is read so often that it wipes out more
LORA_LR, SMALL_SHEET_LORA_LR = 1e-3, 5e-4  # likewise
WARMUP_SHARE, MAX_WARMUP_STEPS = 0.05, 100
ROWS_PER_TOKEN, MOST_TABLE_PARAMETERS = 32, 2**25  # every chunk restores and saves n-gram tables on the GPU's clock
BUDGET_MARGIN, OPEN_ENDED_MARGIN = 2, 10  # how many times its estimated steps such a run may come to take
CURVE_POINTS, MIN_EVAL_EVERY = 20, 5
SAVING_SECONDS, SAVING_SHARE = 5, 0.1  # setting best weights aside may take the greater, in the whole run
LITTLE_DATA = 10**6  # tokens
MEMORISING = (
    "N-gram tables memorise text in one pass, so a second pass will make this model worse. "
    "The weights that validate best are kept."
)

Decided = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    settings: Settings
    estimate: Estimate
    data_tokens: int | None  # in an epoch
    measure: Measure | None = field(compare=False)


def plan(overrides: Overrides, machine: Machine, base: "Pretrained | None" = None, data: Survey | None = None) -> Plan:
    """It reads the config of `base`, never its weights. Without `data`, it assumes that there is plenty of text."""
    asked = {key: value for key, value in typed(overrides).items() if value is not None}

    def decide(defaults: Decided) -> Settings:
        return s.model_copy(update={key: value for key, value in defaults.items() if key not in asked})

    # 1. The shape, with the context, batch and length that its preset or base model would have on any data.
    s = shape.of_base(asked, machine, base, data) if base else shape.from_scratch(asked, machine, data)
    s = decide(_replay(s, base, data))

    # 2. The tokenizer, which has the last word on the vocabulary.
    measure = data.measure(s, base.tokenizer if base else None) if data else None
    if measure:
        s = s.model_copy(update={"system_prompt": measure.system_prompt} | ({} if base else _vocabulary(s, measure)))

    # 3. The context.
    if measure and measure.examples:
        s = decide({"context": _context_for(measure, machine.kind, base.max_context if base else math.inf)})
    sizing = _Sizing(asked, machine, base, measure.tokens(s.context) if measure else None)

    # 4. The batch, and 5. the length.
    if measure and measure.examples:
        s = decide(sizing.batch_of_examples(s))
        s = decide(_layout(s, base, measure))
        s = decide(sizing.epochs_of_examples(s, epochs_to_learn(measure.examples, measure.has_labels, s.objective)))
    elif measure:
        s = decide(sizing.batch_of_text(s))
        s = decide(sizing.epochs_of_text(s))
    if measure and s.epochs:
        sizing = _Sizing(asked, machine, base, measure.counted_tokens(s.context))
    if measure and (measure.examples or s.epochs):
        most = MAX_WARMUP_STEPS if measure.examples else s.warmup_steps
        s = decide({"warmup_steps": min(most, round(WARMUP_SHARE * sizing.steps(s)))})
    if spec_for(s).has_memory:
        s = decide(sizing.ngram_tables(s))
    s = decide(sizing.validations(s))

    # 6. The rates.
    s = checked(dict(decide(rates(s, is_gentle=bool(base and base.chats and data and data.is_small_sheet)))))

    # 7. The memory.
    parameters = base.parameters if base else estimates.count_parameters(s)
    check_memory(s, parameters, machine)
    if data and sizing.tokens is not None and not data.has_examples:
        _check_enough(s, sizing.tokens, data.bytes)
    estimate = Estimate.of(s, parameters, machine, sizing.tokens, measure.passages if measure else 0)
    return Plan(s, estimate, sizing.tokens, measure)


def new_settings(overrides: Overrides) -> Settings:
    """Those of a model from scratch, whatever the device and the data: `tiny`, unless another preset is named."""
    return plan({"preset": "tiny", **overrides}, Machine("cpu", memory=2**62, host_memory=2**62)).settings


def _replay(s: Settings, base: "Pretrained | None", data: Survey | None) -> Decided:
    """Only a model that chats already has replies to keep."""
    can_replay = bool(base and base.chats and (data is None or data.has_examples))
    if s.replay and not can_replay:
        raise UserError("Replay is for conversations, on a model that chats already.", Remedy("Leave out $replay."))
    if not (can_replay and data) or s.objective == "dpo" or data.bar_to_replay:
        return {}
    return {"replay": SMALL_SHEET_REPLAY_SHARE if data.is_small_sheet or s.objective == "documents" else REPLAY_SHARE}


def _layout(s: Settings, base: "Pretrained | None", measure: Measure) -> Decided:
    """See model/layout.py. With a row for each conversation the shapes keep changing, so nothing can be compiled."""
    if not (base and base.spec.is_foreign):
        return {}
    if not is_plain_attention(base.config):
        return {"compile": False}
    return {"computed_share": measure.computed_share(s.context, s.rows_per_step)}


def _vocabulary(s: Settings, measure: Measure) -> Decided:
    name, size = measure.tokenizer_name, measure.tokenizer.size
    is_padded = name == "gpt2" and GPT2_SIZE <= size <= s.vocab_size
    if name not in ("gpt2", "bpe", "bytes") and Path(name).is_dir():
        name = str(Path(name).absolute())  # a relative one could pass for a Hub model's
    return {"tokenizer": name, "vocab_size": s.vocab_size if is_padded else size}


def epochs_to_learn(examples: int, has_labels: bool = False, objective: Objective | None = None) -> int:
    if objective == "documents":
        return DOCUMENT_EPOCHS
    if objective == "dpo":
        return min(FEWEST_EPOCHS, max(1, PAIRS // examples))
    return min(MOST_EPOCHS, max(FEWEST_EPOCHS, (LABEL_EXAMPLES if has_labels else EXAMPLES) // examples))


def passes_for_new_rows(old: int, new: int, objective: Objective, step_tokens: int) -> tuple[float, int]:
    """The epochs over all rows, and the copies of each new one, which is read as often as in a run of its own."""
    if objective != "sft":  # a run that began with a sheet may have larger steps, each of which teaches a passage less
        copies = math.ceil(math.sqrt(step_tokens / DOCUMENT_STEP_TOKENS)) if objective == "documents" else 1
        return epochs_to_learn(old + new, objective=objective), copies
    wanted = max(REVISING_EPOCHS, REVISING_EXAMPLES // max(1, old))
    epochs = min(wanted, epochs_to_learn(new), REVISING_EPOCHS * EXAMPLES / max(1, old))
    return epochs, math.ceil(epochs_to_learn(new) / epochs)


def _context_for(measure: Measure, kind: DeviceKind, limit: float) -> int:
    """The smallest that holds nearly all examples, up to the model's own `limit`."""
    needed = np.quantile(measure.lengths, HELD_WHOLE, method="higher") - 1  # the last token is only a label
    return int(min(limit, next((size for size in CONTEXTS[kind] if size >= needed), CONTEXTS[kind][-1])))


@dataclass(frozen=True)
class _Sizing:
    """The defaults that follow from how much data there is."""

    asked: Overrides
    machine: Machine
    base: "Pretrained | None"
    tokens: int | None  # in an epoch

    def steps(self, s: Settings) -> int:
        return total_steps(*self._model(s), self.machine.kind, self.tokens)

    def _model(self, s: Settings) -> tuple[Settings, int]:
        """And its parameters. N-gram tables are left out, because they depend on the length and cost little time."""
        if self.base:
            return s, self.base.parameters
        s = s.model_copy(update={"ngram_rows": None})
        return s, estimates.count_parameters(s)

    def _passes(self, s: Settings) -> float:
        return 0 if self.tokens is None else self.steps(s) / s.epoch_length(max(1, self.tokens))

    def _rows(self, s: Settings) -> int:
        return (self.tokens or 0) // (s.context + 1) // s.sides

    def _batch_within(self, s: Settings, most: int) -> int:
        """A power of two, times what it takes to be shared among processes and micro-batches."""
        multiple = (s.micro_batch or 1) * self.machine.processes
        return multiple << max(0, (most // multiple).bit_length() - 1)

    @property
    def _may_end_early(self) -> bool:
        return not any(map(self.asked.get, ("steps", "epochs", "open_ended")))

    def _in_epochs(self, epochs: int) -> Decided:
        """A budget that the user gave still holds, in case the steps are slower than estimated."""
        return {"steps": None, "epochs": epochs, "budget": None}

    def batch_of_examples(self, s: Settings) -> Decided:
        """The largest that leaves enough steps."""
        tokens = DOCUMENT_STEP_TOKENS if s.objective == "documents" else MAX_STEP_TOKENS[self.machine.kind]
        most = min(FEWEST_EPOCHS * self._rows(s) // MIN_STEPS, tokens // s.context // s.sides)
        return {"batch_size": self._batch_within(s, most)}

    def epochs_of_examples(self, s: Settings, epochs: int) -> Decided:
        epochs = max(epochs, math.ceil(MIN_STEPS / s.epoch_length(self.tokens or 1)))
        # Half-learnt passages are of no use, so documents take as many days as they need, unless a budget was given.
        ends_sooner = s.budget and s.objective != "documents" and self._passes(s) < epochs
        return self._in_epochs(epochs) if self._may_end_early and not ends_sooner else {}

    def batch_of_text(self, s: Settings) -> Decided:
        """At most the whole text. If the text decides the length, small enough for its passes to take enough steps."""
        batch = s.batch_size if s.batch_size <= self._rows(s) else self._batch_within(s, self._rows(s))
        most = MANY_PASSES * self._rows(s) // MIN_STEPS
        if batch > most and (s.epochs or self.epochs_of_text(s.model_copy(update={"batch_size": batch}))):
            batch = self._batch_within(s, most)
        return {"batch_size": batch}

    def epochs_of_text(self, s: Settings) -> Decided:
        return self._in_epochs(MANY_PASSES) if self._may_end_early and self._passes(s) > MANY_PASSES else {}

    def ngram_tables(self, s: Settings) -> Decided:
        """They learn their text by heart in one pass, and a second does harm. docs/ngram.md has the measurements."""
        margin = OPEN_ENDED_MARGIN if s.open_ended else BUDGET_MARGIN if s.budget else 1
        may_repeat = margin * self._passes(s) > 1
        if self.base:
            return {"ngram_lr": 0.0 if may_repeat and s.ngram_rows else 0.02}
        rows = min(ROWS_PER_TOKEN * s.vocab_size, MOST_TABLE_PARAMETERS // s.width)
        return {"ngram_rows": 0 if may_repeat and s.ngram_lr != 0 else rows, "ngram_lr": 0.2}

    def validations(self, s: Settings) -> Decided:
        """A run that repeats its data may be at its best long before a chunk ends, so it validates in between."""
        if self.tokens is None or self._passes(s) <= 1:
            return {}
        steps, step_seconds = self.steps(s), estimates.step_seconds(*self._model(s), self.machine.kind)
        best_seconds = estimates.save_seconds(*self._model(s)) / 4  # the weights alone
        affordable = max(SAVING_SECONDS, SAVING_SHARE * steps * step_seconds) / best_seconds
        wanted = min(steps / CURVE_POINTS, s.epoch_length(self.tokens))
        every = round(max(wanted, MIN_EVAL_EVERY, steps / affordable))
        return {"eval_every": every} if every < min(steps, estimates.CHUNK_SECONDS / step_seconds) else {}


def rates(s: Settings, *, is_gentle: bool = False) -> Decided:
    if s.objective != "dpo" or "lr" in s.model_fields_set:
        return _usual_rates(s, is_gentle=is_gentle)
    return {key: DPO_RATE * rate for key, rate in _usual_rates(s, is_gentle=False).items()}


def lora_lr(s: Settings, *, is_gentle: bool = False) -> float:
    """A step moves a narrow model less, and passages must be learnt word for word."""
    if s.objective == "documents":
        return 2 * LORA_LR if s.width <= 1024 else LORA_LR
    return SMALL_SHEET_LORA_LR if is_gentle else LORA_LR


def _usual_rates(s: Settings, *, is_gentle: bool) -> Decided:
    """Where one rate serves every weight, that is the user's or the preset's `lr`, if there is one."""
    is_gpt2_like, has_lr = spec_for(s).uses_transformers, "lr" in s.model_fields_set
    if s.lora_rank or (s.optimizer == "adamw" and (s.init_from or is_gpt2_like)):
        lr = s.lr if has_lr else lora_lr(s, is_gentle=is_gentle) if s.lora_rank else 1e-4 if s.init_from else 3e-4
        return {"lr": lr, "embedding_lr": lr, "head_lr": lr}
    width_scale = s.width / 128
    batch_scale = min(2, max(1, s.tokens_per_step / 2048) ** 0.5)  # measured up to four times the batch
    matrix_lr = {"muon": 0.02, "adamuon": 0.01 / width_scale**0.5, "adamw": 0.003 / width_scale}[s.optimizer]
    head_lr = 0.01 / width_scale**0.5
    # GPT-2's embedding is small, not normed, and often the head.
    usual = {"lr": batch_scale * matrix_lr, "embedding_lr": head_lr if is_gpt2_like else 0.4, "head_lr": head_lr}
    return {key: rate / (10 if s.init_from else 1) for key, rate in usual.items()} | ({"lr": s.lr} if has_lr else {})


def _check_enough(s: Settings, tokens: int, size: int) -> None:
    if tokens < (needed := s.batch_size * (s.context + 1)):
        bytes_per_token = min(5, size / tokens) if tokens else 4
        enough = units.size(1.1 * needed * bytes_per_token + 1000)
        raise UserError(
            f"There is too little text: {tokens:,} tokens after validation is set aside, and a step takes {needed:,}.",
            Remedy("Give at least $size, or lower $batch_size or $context.", size=enough),
        )


def advice_on(plan: Plan, asked: Overrides, source: Source) -> Iterator[str]:
    """What the user should know about a plan before time is spent on it."""
    s, passes, tokens = plan.settings, plan.estimate.passes or 0, plan.data_tokens or 0
    has_examples = bool(plan.measure and plan.measure.examples)
    if asked.get("vocab_size", s.vocab_size) != s.vocab_size:
        yield f"The tokenizer has {s.vocab_size:,} tokens, so that is the vocabulary's size."
    is_by_design = has_examples and not asked.keys() & LENGTHS  # a sheet is meant to be learnt by heart
    if passes > MANY_PASSES and not is_by_design:
        yield (
            f"This plan repeats the data about {passes:,.0f} times, so the model will start to memorise it. "
            "The weights that validate best are kept; more text or a shorter run would do better."
        )
    if s.budget and s.epochs and "epochs" not in asked:
        yield (
            f"The run should end after {s.epochs:g} passes over the data, with some of its budget unspent, "
            "because more would teach it little. It can be trained more afterwards."
        )
    if not (s.init_from or source.is_sample) and tokens < LITTLE_DATA:
        example = "HuggingFaceTB/SmolLM2-135M" + ("-Instruct" if has_examples else "")
        yield (
            f"{units.count(tokens)} tokens are few for a model from scratch: it will learn how the text looks, not "
            f"what it means. Fine-tuning a pretrained model, such as {example}, does far better."
        )
    if passes > 1 and s.ngram_rows and s.ngram_lr:
        yield MEMORISING
    elif s.ngram_lr == 0 and asked.get("ngram_lr") is None:
        yield "The n-gram tables are not trained, because this run may repeat its data and they would memorise it."
    elif s.ngram_rows == 0 and asked.get("ngram_rows") is None and not s.init_from:
        yield (
            "This model has no n-gram tables, because the run may repeat its data and they would memorise it. "
            "It still copies from its context."
        )
