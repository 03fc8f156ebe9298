"""Someone else's PEFT adapter, merged into its base. Its config is data: no key of it may import or read anything."""

from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from nanogpt.errors import UserError
from nanogpt.model.adapter import read_adapter
from nanogpt.model.spec import ADAPTER_WEIGHTS

_KEYS = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias", "lora_bias"}
_KEYS |= {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"}
_KEYS |= {"modules_to_save", "trainable_token_indices", "ensure_weight_tying", "fan_in_fan_out"}
_UNMERGEABLE = ("alora_invocation_tokens", "layer_replication", "arrow_config", "kasa_config", "use_qalora")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, also change the base


def merged(base: Any, folder: Path, name: str) -> Any:
    config = read_adapter(folder) or {}
    is_plain = config.get("init_lora_weights", True) in _PLAIN_STARTS and not any(map(config.get, _UNMERGEABLE))
    if config.get("peft_type") != "LORA" or not is_plain:
        raise UserError(f"{name} is not a plain LoRA or DoRA adapter. Merge it into its base, and start from that.")
    try:
        state = load_file(folder / ADAPTER_WEIGHTS)
    except (OSError, SafetensorError):
        raise UserError(f"{name} has no readable {ADAPTER_WEIGHTS}. Save the adapter as safetensors.") from None
    try:
        with torch.random.fork_rng(devices=[]):
            _fit_vocabulary(base, state)
            model = peft.get_peft_model(base, peft.LoraConfig(**{key: config[key] for key in _KEYS & config.keys()}))
        result: Any = peft.set_peft_model_state_dict(model, state)
        if unmatched := [*result.unexpected_keys, *(key for key in result.missing_keys if "lora_" in key)]:
            raise ValueError(f"only one of them has {unmatched[0]}")
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise UserError(f"The adapter {name} does not fit its base model: {error}") from None
    return model.merge_and_unload()


def _fit_vocabulary(base: Any, state: dict[str, torch.Tensor]) -> None:
    """An adapter that was trained with added tokens holds the whole embedding."""
    embedding = base.get_input_embeddings()
    name = next(name for name, module in base.named_modules() if module is embedding)
    for key in (f"base_model.model.{name}.weight", f"base_model.model.{name}.base_layer.weight"):
        if key in state:
            base.resize_token_embeddings(len(state[key]), mean_resizing=False)
