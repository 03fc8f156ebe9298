"""What a run will take on a machine: steps, time, memory and storage, and the time of each chunk."""

import math
from dataclasses import dataclass
from typing import Self

from nanogpt import units
from nanogpt.config.settings import MAX_STEPS, DeviceKind, Settings
from nanogpt.data import questions
from nanogpt.errors import Remedy, UserError
from nanogpt.hub.repos import MAX_COMMITS
from nanogpt.model.spec import spec_for
from nanogpt.store.record import Record
from nanogpt.train import estimates
from nanogpt.train.estimates import CHUNK_SECONDS, closing_margin

FREE_SECONDS = 300  # of GPU time in a free account's day, which a plan is set against
MANY_PASSES = 4  # beyond about this many, repeating data teaches little
LORA_RANK = 16
MIN_STEPS = 10  # on the slider
MAX_SECONDS = 120  # of steps in one chunk
METERED_CHUNK_SECONDS = 110  # so that a chunk with its restore and its save is one booking of two minutes
START_CAP = 300  # seconds of metered GPU time in one Start, unless the user has asked for more
SLACK = 1.15  # steps may be this much slower than measured and still all fit


@dataclass(frozen=True)
class Machine:
    kind: DeviceKind
    memory: int  # of the device
    host_memory: int
    processes: int = 1  # that share a batch
    default_budget: float | None = None  # seconds, for a first click that names no length
    is_metered: bool = False

    @property
    def chunk_seconds(self) -> float:
        """Of steps, unless the user sets their number. Under a quota, each restore and save is taken from the day."""
        return METERED_CHUNK_SECONDS if self.is_metered else CHUNK_SECONDS


def total_steps(s: Settings, parameters: int, kind: DeviceKind, data_tokens: int | None = None) -> int:
    """By the limit that should come first. For an open-ended run, those of a free day."""
    limits = (s.steps, data_tokens and s.steps_in_epochs(data_tokens), _steps_in_budget(s, parameters, kind))
    if (steps := min(filter(None, limits), default=1)) > MAX_STEPS:
        raise UserError(f"That is {units.count(steps)} steps, and a run has at most {MAX_STEPS:,}. Make it shorter.")
    return steps


def _steps_in_budget(s: Settings, parameters: int, kind: DeviceKind) -> int | None:
    if not (budget := FREE_SECONDS if s.open_ended else s.budget):
        return None
    compiles = s.compile is not False and estimates.repays_compiling(s, parameters, kind, 0, budget)
    overheads = estimates.OVERHEADS[kind]
    seconds = (1 - overheads.spare_share) * budget - compiles * overheads.compile_seconds
    seconds -= math.ceil(budget / CHUNK_SECONDS) * estimates.chunk_overhead(s, parameters, kind)
    return max(1, round(seconds / estimates.step_seconds(s, parameters, kind)))


def writing_seconds(s: Settings, parameters: int, kind: DeviceKind, passages: int) -> float:
    batch = estimates.BATCH_REPLIES[kind] // questions.WORDINGS
    shape = batch * questions.WORDINGS, questions.PROMPT_TOKENS, questions.QUESTION_TOKENS
    seconds = estimates.reply_seconds(s, parameters, kind, *shape, questions.WORDINGS)
    jobs = math.ceil(passages / questions.INSTALMENT)
    return passages / batch * seconds + jobs * (estimates.STARTUP_SECONDS + estimates.base_seconds(s, parameters, kind))


class DoesNotFit(UserError):
    pass


def check_memory(s: Settings, parameters: int, machine: Machine) -> None:
    """Refuse, before anything is allocated, what cannot fit even one sequence at a time."""
    needs = {
        "on the device": (estimates.training_bytes(s, parameters, machine.kind, checkpointing=True), machine.memory),
        "on this machine, to save it": (8 * estimates.trained_parameters(s, parameters), machine.host_memory),
    }
    for where, (needed, available) in needs.items():
        if needed > available:
            way_out = "Choose a smaller model" if s.init_from else "Lower $depth, $width or $vocab_size"
            if s.init_from and spec_for(s).uses_transformers and not s.lora_rank:
                way_out = f"Set $lora_rank to {LORA_RANK} to train only an adapter, choose a smaller model"
            raise DoesNotFit(
                f"A model of {units.count(parameters)} parameters at a context of {s.context:,} does not fit: "
                f"it needs {units.size(needed)} {where}, which has {units.size(available)}.",
                Remedy(f"{way_out}, or lower $context or $batch_size."),
            )


@dataclass(frozen=True)
class Estimate:
    """The object of `nanogpt plan --json`."""

    preset: str
    device: DeviceKind
    depth: int
    width: int
    context: int
    vocab_size: int
    parameters: int
    total_steps: int
    tokens: int
    passes: float | None  # over the data, if that is known
    seconds: float
    free_days: int  # of a free account's ZeroGPU quota
    open_ended: bool  # if so, the figures are those of its first free day
    lora_rank: int
    trained_parameters: int
    # These are modelled, as `seconds` is.
    memory_bytes: int  # on the device
    checkpoint_bytes: int
    restore_seconds: float  # in each chunk
    save_seconds: float
    hub_bytes: int  # the most that a repo holds before its history is squashed

    @classmethod
    def of(
        cls, settings: Settings, parameters: int, machine: Machine, data_tokens: int | None = None, passages: int = 0
    ) -> Self:
        """`passages` are those about which questions are written first."""
        kind, steps = machine.kind, total_steps(settings, parameters, machine.kind, data_tokens)
        saving = estimates.save_seconds(settings, parameters)
        restoring = estimates.restore_seconds(settings, parameters, kind)
        is_timed = steps == _steps_in_budget(settings, parameters, kind)
        compiles = settings.compile is not False and estimates.repays_compiling(settings, parameters, kind, steps, None)
        in_steps = steps * estimates.step_seconds(settings, parameters, kind, compiled=compiles)
        seconds = (settings.budget or FREE_SECONDS) if is_timed else in_steps
        chunks = math.ceil(seconds / CHUNK_SECONDS)
        if not is_timed:
            seconds += compiles * estimates.OVERHEADS[kind].compile_seconds + chunks * (restoring + saving)
            seconds += writing_seconds(settings, parameters, kind, passages)
        tokens, checkpoint = steps * settings.tokens_per_step, estimates.checkpoint_bytes(settings, parameters)
        fitting = estimates.max_micro_batch(settings, parameters, kind, machine.memory, settings.batch_size)
        checkpointing = estimates.needs_checkpointing(settings, parameters, kind, machine.memory)
        sequences = settings.micro_batch or fitting
        return cls(
            preset=settings.preset,
            device=kind,
            **settings.model_dump(include={"depth", "width", "context", "vocab_size"}),
            parameters=parameters,
            total_steps=steps,
            tokens=tokens,
            passes=tokens / data_tokens if data_tokens else None,
            seconds=seconds,
            free_days=math.ceil(seconds / FREE_SECONDS),
            open_ended=bool(settings.open_ended),
            lora_rank=settings.lora_rank,
            trained_parameters=estimates.trained_parameters(settings, parameters),
            memory_bytes=estimates.training_bytes(settings, parameters, kind, sequences, checkpointing=checkpointing),
            checkpoint_bytes=checkpoint,
            restore_seconds=restoring,
            save_seconds=saving,
            hub_bytes=checkpoint * (1 + min(chunks, MAX_COMMITS)),
        )

    def facts(self) -> dict[str, str]:
        shape = f"{self.depth} layers × {self.width}, context {self.context:,}, vocabulary {self.vocab_size:,}"
        facts = {
            "Model": shape,
            **({"Length": f"open-ended; these are for {units.duration(self.seconds)}"} if self.open_ended else {}),
            "Parameters": units.count(self.parameters),
            "Steps": f"{self.total_steps:,}",
            "Tokens": units.count(self.tokens),
        }
        if self.lora_rank:
            facts["Parameters"] += f", frozen; a LoRA adapter of rank {self.lora_rank} trains about "
            facts["Parameters"] += units.count(self.trained_parameters)
        if self.passes is not None:
            facts["Passes over the data"] = f"{self.passes:,.2f}" if self.passes >= 0.01 else "under 0.01"
        facts[f"{self.device.upper()} time"] = f"about {units.duration(self.seconds)}"
        if self.device == "gpu" and not self.open_ended:
            facts["Days of free quota"] = f"{self.free_days:,}"
        memory = "GPU memory" if self.device == "gpu" else "Memory"
        return facts | {
            f"{memory} (modelled)": f"up to {units.size(self.memory_bytes)}",
            "Checkpoint (modelled)": f"{units.size(self.checkpoint_bytes)}, {math.ceil(self.restore_seconds):,} s to "
            f"restore and {math.ceil(self.save_seconds):,} s to save",
            "Hub storage (modelled)": f"up to {units.size(self.hub_bytes)}",
        }


@dataclass(frozen=True)
class Cost:
    """In seconds: measured if the run has trained, and estimated until then."""

    step: float
    startup: float  # before the first step
    margin: float  # after the last, to validate and save

    @classmethod
    def of(cls, record: Record, kind: DeviceKind) -> "Cost":
        step = record.pace.step if record.pace else estimates.step_seconds(record.settings, record.parameters, kind)
        startup = estimates.STARTUP_SECONDS + estimates.base_seconds(record.settings, record.parameters, kind)
        return cls(step, record.pace.opening if record.pace else startup, closing_margin(record, step))

    def steps_in(self, seconds: float) -> int:
        return max(1, round(seconds / self.step))

    def seconds_for(self, steps: int) -> float:
        return SLACK * (self.startup + steps * self.step) + self.margin


def slider_range(cost: Cost, seconds: float = METERED_CHUNK_SECONDS) -> tuple[int, int]:
    """The steps in a chunk of that many `seconds`, and the maximum, rounded up to two digits."""
    most = max(2 * MIN_STEPS, cost.steps_in(MAX_SECONDS))
    unit = 10 ** max(1, len(str(most)) - 2)
    return max(MIN_STEPS, cost.steps_in(seconds)), -(-most // unit) * unit
