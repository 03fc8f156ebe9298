"""A model as a folder that `transformers` loads. That library is imported only for models other than ours."""

import json
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import torch
from safetensors.torch import load_file

from nanogpt.config.settings import Settings
from nanogpt.model import gpt, ngram
from nanogpt.model.adapter import Base, read_adapter
from nanogpt.model.interface import LanguageModel
from nanogpt.model.spec import ADAPTER_CONFIG, GPT, NGRAM, PRETRAINED, WEIGHTS, Config, ModelSpec, spec_for

if TYPE_CHECKING:
    from nanogpt.model.lora import LoraModel

_CPU = torch.device("cpu")
_OURS: dict[ModelSpec, tuple[ModuleType, Any, Any]] = {  # its module, config class and model class
    GPT: (gpt, gpt.GPTConfig, gpt.GPT),
    NGRAM: (ngram, ngram.NGramConfig, ngram.NGramGPT),
}


def spec_for_config(config: Config) -> ModelSpec:
    """Once it is saved, our GPT-2 is a `transformers` model like any other."""
    for spec, (module, _, _) in _OURS.items():
        if all(config.get(key) == value for key, value in module.FIXED_CONFIG.items()):
            return spec
    return PRETRAINED


def config_for(settings: Settings) -> Config:
    """Of a model from scratch."""
    if ours := _OURS.get(spec_for(settings)):
        _, config_class, _ = ours
        return config_class(**settings.model_dump(include=set(config_class.__dataclass_fields__))).to_hf()
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": settings.vocab_size,
        "n_positions": settings.context,
        "n_layer": settings.depth,
        "n_embd": settings.width,
        "n_head": settings.heads,
        "n_inner": settings.mlp_width,
        "activation_function": "gelu_pytorch_tanh",  # GPT-2's own activation, as one kernel
        **dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), settings.dropout),
    }


def read_config(folder: Path) -> Config:
    return json.loads((folder / "config.json").read_bytes())


def write_config(folder: Path, config: Config, generation: Config, adapter: Config | None = None) -> None:
    if adapter:
        (folder / ADAPTER_CONFIG).write_text(json.dumps(adapter, indent=2))
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32"}, indent=2))
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))


def new_model(config: Config, seed: int) -> LanguageModel:
    if ours := _OURS.get(spec_for_config(config)):
        module, config_class, model_class = ours
        return model_class(shape := config_class.from_hf(config), module.initial_weights(shape, seed))
    from nanogpt.model import hf

    return hf.from_config(config, seed)


def import_model(config: Config) -> None:
    """Import now whatever building the model would import."""
    if spec_for_config(config).uses_transformers:
        from nanogpt.model import hf

        hf.import_model(config)


def load_model(
    folder: Path, device: torch.device = _CPU, dtype: torch.dtype | None = None, *, offline: bool = False
) -> LanguageModel:
    """The other arguments are for an adapter's frozen base. A whole model is loaded on the CPU, in fp32.

    Without a `dtype` it computes in fp32, though a large model's matrices stay in 16 bits.
    """
    config, adapter = read_config(folder), read_adapter(folder)
    if adapter is None and (ours := _OURS.get(spec_for_config(config))):
        _, config_class, model_class = ours
        return model_class(config_class.from_hf(config), load_file(folder / WEIGHTS))
    from nanogpt.model import hf

    if adapter is None:
        return hf.HFModel(hf.load(folder, dtype=dtype and torch.float32))
    from nanogpt.model import lora

    base = hf.load_base(Base.of(folder).locate(folder, offline=offline), config, device, dtype)
    model = lora.LoraModel(base, adapter)
    model.load_weights(folder / model.weights_file)
    return model


def blank_model(config: Config, adapter: Config | None, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    """Laid out as `load_model` would, for a process that is sent its weights."""
    if adapter is None:
        return new_model(config, seed=0)
    from nanogpt.model import hf, lora

    with device:
        return lora.LoraModel(hf.untrained(config, dtype), adapter)


def load_merged(folder: Path) -> Any:
    """An adapter and its base as one `transformers` model: in fp32, unless it is large."""
    return cast("LoraModel", load_model(folder)).merge()
