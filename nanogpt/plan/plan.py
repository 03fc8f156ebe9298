"""Sizes a run before any device time is spent."""

import math
from dataclasses import dataclass

from nanogpt import units
from nanogpt.config.presets import LENGTHS, SIZES
from nanogpt.config.settings import MAX_STEPS, DeviceKind, Overrides, Settings, typed
from nanogpt.errors import UserError
from nanogpt.hub.repos import MAX_COMMITS
from nanogpt.model.spec import LORA_RANK, new_settings, spec_for
from nanogpt.train import estimates, hardware
from nanogpt.train.estimates import BUDGET_AIM
from nanogpt.train.request import CHUNK_SECONDS

FREE_SECONDS = 300  # of GPU time in a free account's day, which a plan is set against
TOKENS_PER_PARAMETER = 10  # a budget buys the largest model that it can train on this many
TINY_BUDGET_BATCH, AMPLE_TOKENS = 16, 500_000  # more learning a second than the preset's 8, if the data lasts
MANY_PASSES = 4  # beyond about this many, repeating data teaches little
MEMORISING = (
    "N-gram tables memorise text in one pass, so a second pass will make this model worse. "
    "The weights that validate best are kept."
)
_SHAPE = {"depth", "width", "heads", "kv_heads", "mlp_width", "micro_batch"}  # each must suit the preset's others


def sized_settings(
    overrides: Overrides,
    kind: DeviceKind,
    base: Overrides | None = None,
    *,
    default_budget: float | None = None,
    data_tokens: float = math.inf,
) -> Settings:
    """A new run's settings. With no preset given, the budget or else the kind of device picks one.

    Little data gets a smaller one, unless the user has shaped the model.
    """
    overrides, base = typed(overrides), dict(base or {})
    chooses_size = "preset" not in overrides and not base
    if chooses_size:
        budget = overrides.get("budget")
        overrides["preset"] = _size_for(budget, kind) if budget else "small" if kind == "gpu" else "tiny"
    if (
        default_budget
        and overrides.get("preset", "small") == "small"
        and not any(overrides.get(key) for key in LENGTHS)
    ):
        base |= {"steps": None, "budget": default_budget}
    if chooses_size and not overrides.keys() & _SHAPE:
        overrides["preset"] = min(overrides["preset"], _size_for_data(data_tokens), key=SIZES.index)
        if overrides["preset"] == "tiny" and overrides.get("budget") and data_tokens >= AMPLE_TOKENS:
            base |= {"batch_size": TINY_BUDGET_BATCH}
    return new_settings(overrides, base)


def _size_for(budget: float, kind: DeviceKind) -> str:
    def is_affordable(name: str) -> bool:
        settings = new_settings({"preset": name, "budget": budget})
        parameters = estimates.count_parameters(settings)
        return total_steps(settings, parameters, kind) * settings.tokens_per_step >= TOKENS_PER_PARAMETER * parameters

    return next(filter(is_affordable, reversed(SIZES)), SIZES[0])


def _size_for_data(tokens: float) -> str:
    """The largest with no more parameters than the data has tokens."""
    fitting = (name for name in reversed(SIZES) if estimates.count_parameters(new_settings({"preset": name})) <= tokens)
    return next(fitting, SIZES[0])


def total_steps(settings: Settings, parameters: int, kind: DeviceKind, data_tokens: int | None = None) -> int:
    """For an open-ended run, those of a free day."""
    settings = _as_planned(settings, parameters, kind, data_tokens)
    if settings.budget:
        compiles = settings.compile is not False and estimates.repays_compiling(
            settings, parameters, kind, 0, settings.budget
        )
        seconds = BUDGET_AIM * settings.budget - compiles * estimates.OVERHEADS[kind].compile_seconds
        seconds -= estimates.base_seconds(settings, parameters, kind)
        steps = round(seconds / estimates.step_seconds(settings, parameters, kind))
    elif settings.epochs and data_tokens is not None:
        steps = math.floor(settings.epochs * settings.epoch_length(data_tokens))
    else:
        assert settings.steps is not None
        steps = settings.steps
    if steps > MAX_STEPS:
        raise UserError(f"That is {units.count(steps)} steps, and a run has at most {MAX_STEPS:,}. Make it shorter.")
    return max(1, steps)


def _as_planned(settings: Settings, parameters: int, kind: DeviceKind, data_tokens: int | None) -> Settings:
    """With exactly one length: of a budget and epochs, the one that should end first."""
    if settings.open_ended:
        return settings.model_copy(update={"budget": FREE_SECONDS})
    if not (settings.budget and settings.epochs):
        return settings
    either = (settings.model_copy(update={key: None}) for key in ("budget", "epochs"))
    return min(either, key=lambda one: total_steps(one, parameters, kind, data_tokens))


def check_memory(settings: Settings, parameters: int, device_memory: int, kind: DeviceKind) -> None:
    """Refuse, before anything is allocated, what cannot fit even one sequence at a time."""
    on_host = 8 * estimates.trained_parameters(settings, parameters)
    needs = {
        "on the device": (estimates.training_bytes(settings, parameters, kind), device_memory),
        "on this machine, to save it": (on_host, hardware.cpu().memory),
    }
    for where, (needed, available) in needs.items():
        if needed > available:
            way_out = "Choose a smaller model" if settings.init_from else "Lower depth, width or vocab_size"
            if settings.init_from and spec_for(settings).uses_transformers and not settings.lora_rank:
                way_out = f"Set lora_rank={LORA_RANK} to train only an adapter, choose a smaller model"
            raise UserError(
                f"A model of {units.count(parameters)} parameters at a context of {settings.context:,} does not fit: "
                f"it needs {units.size(needed)} {where}, which has {units.size(available)}. "
                f"{way_out}, or lower context or batch_size."
            )


@dataclass(frozen=True)
class Plan:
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
        cls,
        settings: Settings,
        parameters: int,
        kind: DeviceKind,
        data_tokens: int | None = None,
        device_memory: int = estimates.ZEROGPU_MEMORY,
    ) -> "Plan":
        settings = _as_planned(settings, parameters, kind, data_tokens)
        steps = total_steps(settings, parameters, kind, data_tokens)
        saving = estimates.save_seconds(settings, parameters)
        restoring = estimates.STARTUP_SECONDS + estimates.base_seconds(settings, parameters, kind)
        restoring += 0.75 * saving  # the best weights are not read
        seconds = settings.budget or steps * estimates.step_seconds(settings, parameters, kind)
        chunks = math.ceil(seconds / CHUNK_SECONDS)
        if not settings.budget:
            compiles = estimates.repays_compiling(settings, parameters, kind, steps, None)
            seconds += compiles * estimates.OVERHEADS[kind].compile_seconds + chunks * (restoring + saving)
        tokens, checkpoint = steps * settings.tokens_per_step, estimates.checkpoint_bytes(settings, parameters)
        fitting = hardware.micro_batch_in(device_memory, kind, settings, settings.batch_size, parameters)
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
            memory_bytes=estimates.training_bytes(settings, parameters, kind, settings.micro_batch or fitting),
            checkpoint_bytes=checkpoint,
            restore_seconds=restoring,
            save_seconds=saving,
            hub_bytes=checkpoint * (1 + min(chunks, MAX_COMMITS)),
        )

    @property
    def warning(self) -> str | None:
        if self.passes is None or self.passes <= MANY_PASSES:
            return None
        return (
            f"This plan repeats the data about {self.passes:,.0f} times, so the model will start to memorise it. "
            "The weights that validate best are kept; more text or a shorter run would do better."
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
