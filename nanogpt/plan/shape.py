"""The plan's first step: the model, from a preset or a base model, with the recipe that goes with it."""

import math
from typing import TYPE_CHECKING, Any

from nanogpt.config.settings import LENGTHS, PRESETS, SIZES, DeviceKind, Overrides, Settings
from nanogpt.data.shards import BYTES_PER_TOKEN
from nanogpt.data.tasks.task import Survey
from nanogpt.errors import Remedy, UserError
from nanogpt.model.spec import spec_for
from nanogpt.plan.estimate import LORA_RANK, Machine, total_steps
from nanogpt.train import estimates

if TYPE_CHECKING:
    from nanogpt.hub.pretrained import Pretrained

TOKENS_PER_PARAMETER = 10  # a budget buys the largest model that it can train on this many
TINY_BUDGET_BATCH, AMPLE_TOKENS = 16, 500_000  # more learning a second than the preset's 8, if the data lasts
# Above this size, training every weight needs a token for each ten parameters to be worth its memory and its saves.
LARGE, PARAMETERS_PER_TOKEN = 200 * 10**6, 10
_SHAPE = ("depth", "width", "heads", "kv_heads", "mlp_width", "micro_batch")  # each must suit the preset's others


def from_scratch(asked: Overrides, machine: Machine, data: Survey | None) -> Settings:
    """The budget, or else the kind of device, picks a preset. Little data gets a smaller one, unless the user has begun
    to shape the model."""
    budget, tokens = asked.get("budget"), _tokens_in(data)
    affordable = _size_for(budget, machine.kind) if budget else "small" if machine.kind == "gpu" else "tiny"
    usual = min(affordable, _size_for_data(tokens), key=SIZES.index)
    if is_shaped := any(asked[key] != getattr(_of_preset(usual), key) for key in asked.keys() & _SHAPE):
        usual = affordable
    preset = asked.get("preset", usual)
    defaults = _first_click(machine) if preset in ("small", usual) else {}
    if budget and preset == affordable == "tiny" and not is_shaped and tokens >= AMPLE_TOKENS:
        defaults["batch_size"] = TINY_BUDGET_BATCH
    return _of_preset(preset, defaults, asked)


def of_base(asked: Overrides, machine: Machine, base: "Pretrained", data: Survey | None) -> Settings:
    """Its own shape, with a recipe for fine-tuning. A preset of that shape gives its batch, steps and context."""
    shape, spec, is_gpu = base.shape, base.spec, machine.kind == "gpu"
    recipe = {"context": 1024 if is_gpu else 256, "batch_size": 32 if is_gpu else 8, "steps": 500, "warmup_steps": 10}
    defaults: dict[str, Any] = shape | recipe
    if spec.is_foreign:
        defaults |= {"optimizer": "adamw", "beta1": 0.9, "weight_decay": 0.01, "batch_size": 32 if is_gpu else 2}
    conflicts = [f"{key} is {value}" for key, value in shape.items() if asked.get(key, value) != value]
    if name := asked.get("preset"):
        preset = _of_preset(name)
        if any(getattr(preset, key) != shape[key] for key in ("depth", "width", "heads")):
            conflicts.append(f"it is {shape['depth']} layers × {shape['width']}, which is not the preset {name}")
        defaults |= preset.model_dump(include={"batch_size", "steps", "context"})
    if asked.get("context", 0) > base.max_context:
        conflicts.append(f"context is at most {base.max_context}")
    if conflicts:
        raise UserError(f"{base.name} has its own shape: {', '.join(conflicts)}. Leave those settings out.")
    if asked.get("lora_rank") and not spec.uses_transformers:
        raise UserError(
            f"{base.name} is nanogpt's own GPT, which is fine-tuned whole.", Remedy("Leave $lora_rank out.")
        )
    defaults["context"] = min(defaults["context"], base.max_context)
    defaults |= _first_click(machine) if name in (None, "small") else {}
    s = _of_preset(name or "tiny", defaults, {**asked, "init_from": base.name})
    if "lora_rank" in asked or not spec.uses_transformers:
        return s
    # An adapter is the default for examples, for little text, and where the memory holds no more.
    is_little = base.parameters > max(LARGE, PARAMETERS_PER_TOKEN * _tokens_in(data)) and not s.fp8
    is_too_large = estimates.training_bytes(s, base.parameters, machine.kind) > machine.memory
    has_examples = bool(data and data.has_examples)
    return s.model_copy(update={"lora_rank": LORA_RANK}) if has_examples or is_little or is_too_large else s


def _of_preset(name: str, defaults: Overrides | None = None, asked: Overrides | None = None) -> Settings:
    """The preset, then `defaults`, then what was `asked`."""
    if name not in PRESETS:
        raise UserError(f"There is no preset {name!r}. Choose from {', '.join(PRESETS)}.")
    asked = asked or {}
    values: dict[str, Any] = PRESETS[name] | dict(defaults or {}) | dict(asked) | _length(asked) | {"preset": name}
    mlp_ratio = 2 if name == "tiny" else 4  # at that size the time is better spent on more steps
    values = {"kv_heads": values["heads"], "mlp_width": mlp_ratio * values["width"]} | values
    s = Settings.model_construct(**values)  # each value has been checked, and the plan checks them together at its end
    broken = spec_for(s).broken_rules(s)
    if not spec_for(s).has_memory:
        broken += [f"{key} needs architecture=ngram" for key in ("ngram_rows", "ngram_lr") if key in asked]
    if broken:
        raise UserError(f"These settings cannot work: {'; '.join(broken)}.")
    return s


def _length(asked: Overrides) -> dict[str, Any]:
    """One that was asked for replaces the default. Steps win over the others; epochs and a budget both hold."""
    given = [key for key in LENGTHS if key in asked]
    if asked.get("open_ended"):
        if given:
            raise UserError("An open-ended run has no length.", Remedy(f"Leave out either ${given[0]} or $open_ended."))
        return dict.fromkeys(LENGTHS) | {"schedule": asked.get("schedule", "constant")}
    kept = ["steps"] if "steps" in given else given
    return {key: None for key in LENGTHS if key not in kept} if given else {}


def _first_click(machine: Machine) -> dict[str, Any]:
    return {"steps": None, "budget": machine.default_budget} if machine.default_budget else {}


def _tokens_in(data: Survey | None) -> float:
    """Roughly, since the tokenizer depends on the shape."""
    return data.bytes / BYTES_PER_TOKEN if data else math.inf


def _size_for(budget: float, kind: DeviceKind) -> str:
    def is_affordable(name: str) -> bool:
        s = _of_preset(name, asked={"budget": budget})
        parameters = estimates.count_parameters(s)
        return total_steps(s, parameters, kind) * s.tokens_per_step >= TOKENS_PER_PARAMETER * parameters

    return next(filter(is_affordable, reversed(SIZES)), SIZES[0])


def _size_for_data(tokens: float) -> str:
    """The largest with no more parameters than the data has tokens."""
    return next((name for name in reversed(SIZES) if estimates.count_parameters(_of_preset(name)) <= tokens), SIZES[0])
