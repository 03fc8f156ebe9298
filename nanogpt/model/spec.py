"""One `ModelSpec` for each architecture: all that code outside `model/` may know about it. This needs no torch."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt

from nanogpt.config.settings import Settings
from nanogpt.data.source import FrozenModel

Config = dict[str, Any]  # the contents of config.json
WEIGHTS = "model.safetensors"
FILES = (WEIGHTS, "config.json", "generation_config.json")  # a saved model, less its tokenizer
LARGE = 2_500_000_000  # parameters. Such a model keeps its base's 16 bits when it is loaded, merged or exported.
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"

# Keys of a config that name code or a file. With "attn_implementation": "OWNER/NAME" a kernel is fetched and run.
_NAMES_CODE = re.compile(
    r"_?(attn|experts)_implementation.*|auto_map|custom_pipelines|_name_or_path|transformers_weights|configuration_files"
)


SHAPE_KEYS = {  # of config.json
    "depth": "num_hidden_layers",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
}
_GPT2_SHAPE_KEYS = {"depth": "n_layer", "width": "n_embd", "mlp_width": "n_inner", "heads": "n_head"}


class Shape(FrozenModel):
    """The settings that change when a model grows."""

    depth: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt

    @classmethod
    def of(cls, s: Settings) -> Self:
        return cls(**s.model_dump(include=set(cls.model_fields)))

    def __str__(self) -> str:
        return f"{self.depth} × {self.width}"

    def write_config(self, source: Path, target: Path) -> Config:
        """Give the folder `target` the config.json of `source`, with this shape."""
        config = json.loads((source / "config.json").read_bytes())
        keys = _GPT2_SHAPE_KEYS if config["model_type"] == "gpt2" else SHAPE_KEYS
        config |= {theirs: getattr(self, ours) for ours, theirs in keys.items()}
        target.mkdir(parents=True, exist_ok=True)
        _replace(target / "config.json", json.dumps(config, indent=2).encode())
        return config


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    name: str  # the value of the setting `architecture`
    uses_transformers: bool  # whether that library's code runs the model
    is_foreign: bool = False  # it comes from `init_from`, and may have any shape, and dropout of its own
    has_memory: bool = False  # n-gram tables, which have a sparse gradient, and copying from the context
    code: tuple[str, ...] = ()  # what a saved model also carries, if no class of `transformers` can hold it
    transformers_note: str  # which version of it loads an export
    adam_eps: float
    # Bytes of a compiled GPU step's traffic that no matmul hides, a token. `make test-cuda` checks them.
    traffic_per_width: int  # in each layer
    traffic_per_logit: int
    memory_per_logit: int  # bytes of activations

    def broken_rules(self, s: Settings) -> list[str]:
        """The rules on the model's shape that `s` breaks."""
        if self.is_foreign:
            return [] if s.init_from else ["pretrained needs a model to start from"]
        head_width = s.width // s.heads
        rules = {
            f"heads {s.heads} must divide width {s.width}": s.width % s.heads,
            f"kv_heads {s.kv_heads} must divide heads {s.heads}": s.heads % s.kv_heads,
            "lora_rank needs a model to adapt": s.lora_rank,
        }
        if self.uses_transformers:
            rules["gpt2 needs kv_heads = heads"] = s.kv_heads != s.heads
        else:
            rules[f"width / heads must be even for rotary positions, not {head_width}"] = head_width % 2
        return [rule for rule, is_broken in rules.items() if is_broken]

    def write_code(self, folder: Path) -> None:
        """Make this package's `code` the only code that a saved model tells `transformers` to run, so that a run from
        elsewhere passes none on. nanogpt itself runs none of it."""
        for file in self.code:
            module = Path(file).stem
            auto_map = {"AutoConfig": f"{module}.NGramConfig", "AutoModelForCausalLM": f"{module}.NGramForCausalLM"}
            _replace(folder / file, Path(__file__).with_name(file).read_bytes())
            for name, added in (("config.json", {"auto_map": auto_map}), ("tokenizer_config.json", {})):
                found = json.loads((folder / name).read_bytes())
                if (wanted := without_code(found) | added) != found:
                    _replace(folder / name, json.dumps(wanted, indent=2).encode())


GPT = ModelSpec(
    name="nanochat",
    uses_transformers=False,
    transformers_note="It needs transformers 5 or newer: version 4 has no NanoChat class.",
    adam_eps=1e-10,
    traffic_per_width=92,
    traffic_per_logit=4,
    memory_per_logit=0,  # the loss holds one tile of logits
)
NGRAM = replace(
    GPT,
    name="ngram",
    has_memory=True,
    code=("modeling_ngram.py",),
    transformers_note="It needs transformers 5.27 or newer, and `trust_remote_code=True` to run its modeling_ngram.py.",
)
GPT2 = ModelSpec(
    name="gpt2",
    uses_transformers=True,
    transformers_note="It was saved for transformers 5; version 4 may not load it.",
    adam_eps=1e-8,
    traffic_per_width=175,
    traffic_per_logit=8,
    memory_per_logit=16,
)
PRETRAINED = replace(GPT2, name="pretrained", is_foreign=True)  # its costs are estimated as a GPT-2's of its shape
SPECS = {spec.name: spec for spec in (GPT, NGRAM, GPT2, PRETRAINED)}


def spec_for(settings: Settings) -> ModelSpec:
    return SPECS[settings.architecture]


def context_of(config: Config) -> int | None:
    text = config.get("text_config") or config
    return text.get("max_position_embeddings") or text.get("n_positions")


def is_plain_attention(config: Config) -> bool:
    """Whether every layer attends to all earlier tokens, and sees them in no other way."""
    text = config.get("text_config") or config
    kinds = text.get("layer_types")
    is_full = set(kinds) == {"full_attention"} if kinds else not text.get("sliding_window")
    return is_full and text.get("is_causal", True)


def needs_merging(config: Config) -> bool:
    """Whether PEFT would load an adapter's base as a multimodal model, in which its layers have other names."""
    return config["model_type"] == "gemma4_text"


def without_code(config: Config) -> Config:
    kept = {key: value for key, value in config.items() if not _NAMES_CODE.fullmatch(str(key))}
    return {key: without_code(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _replace(path: Path, content: bytes) -> None:
    path.unlink(missing_ok=True)  # it may be a hard link into another checkpoint
    path.write_bytes(content)
