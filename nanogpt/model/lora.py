"""LoRA adapters on a frozen `transformers` model, through PEFT: our own, and someone else's to start from."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

import peft
import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens.layer import TrainableTokensLayer
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from nanogpt.errors import UserError
from nanogpt.model import hf, lora_apart, lora_appended
from nanogpt.model.adapter import read_adapter
from nanogpt.model.frozen import CAN_PACK, Frozen
from nanogpt.model.fused import BLOCKS, RANKS, FusedBlock
from nanogpt.model.interface import Compiler
from nanogpt.model.pointwise import rms_norm
from nanogpt.model.spec import ADAPTER_WEIGHTS, Config

# All that is read from adapter_config.json. A run may come from anyone, and other keys make PEFT import modules.
_KEYS = ("r", "lora_alpha", "target_modules", "fan_in_fan_out", "trainable_token_indices")
_FOREIGN_KEYS = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias", "lora_bias"}
_FOREIGN_KEYS |= {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"}
_FOREIGN_KEYS |= {"modules_to_save", "trainable_token_indices", "ensure_weight_tying", "fan_in_fan_out"}
_UNMERGEABLE = ("alora_invocation_tokens", "layer_replication", "arrow_config", "kasa_config", "use_qalora")
_PLAIN_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, also change the base


class _Linear(peft.tuners.lora.Linear):
    """PEFT's own forward copies its input to fp32, and scales and adds at the output's full width, in a kernel each."""

    def forward(self, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        tokens = x.flatten(0, -2)
        y = self.base_layer(tokens)
        if not self.disable_adapters:
            a, b = (cast(nn.Linear, part["default"]).weight.to(y.dtype) for part in (self.lora_A, self.lora_B))
            low_rank = self.scaling["default"] * F.linear(tokens, a)
            # The compiler fuses an addition into whatever reads it, and would copy `y` for `addmm_`.
            y = y + low_rank @ b.T if torch.compiler.is_compiling() else y.addmm_(low_rank, b.T)
        return y.unflatten(0, x.shape[:-1])


class _RMSNorm(nn.Module):
    """A GPU has one kernel for what `transformers` does in eight, most of them in fp32."""

    weight: torch.Tensor
    variance_epsilon: float

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, self.weight, self.variance_epsilon)


class LoraModel(hf.HFModel):
    weights_file = ADAPTER_WEIGHTS
    peft: Any

    def __init__(self, base: Any, adapter: Config, seed: int = 0) -> None:
        super().__init__(base)
        self.adapter = adapter
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            wrapper = peft.get_peft_model(base, peft.LoraConfig(**{key: adapter[key] for key in _KEYS}))
        self.__dict__["peft"] = wrapper  # not a submodule: PEFT has put its layers into `self.hf`
        for parameter in self.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        for layer in self.modules():
            if isinstance(layer, TrainableTokensLayer):
                _keep_rows_on_device(layer)
            elif type(layer) is peft.tuners.lora.Linear:
                layer.__class__ = _Linear  # with a function of its own, each layer would be compiled apart
            elif type(layer).__name__ in _PLAIN_NORMS:
                layer.__class__ = _RMSNorm

    def lay_out_for_training(self, *, compiled: bool, spare_bytes: int) -> None:
        layers = [x for block in self.blocks for name, x in block.named_modules() if name.endswith("_proj")]
        is_known = all(type(block).__name__ in BLOCKS for block in self.blocks) and self.pads_anywhere
        is_usual = all(isinstance(x, _Linear) and x.bias is None and x.r["default"] in RANKS for x in layers)
        if not (is_known and is_usual and self.hf.config.hidden_act == "silu"):
            return
        head, weight = self.hf.get_output_embeddings(), layers[0].weight
        is_apart = weight.is_cpu and weight.dtype == torch.float32 and not compiled
        packs = is_apart and CAN_PACK and 2 * sum(x.nbytes for x in self.parameters()) < spare_bytes
        for block in self.blocks:
            fused = FusedBlock(block, lora_apart, packs=packs) if is_apart else FusedBlock(block, lora_appended)
            block.fused = fused  # type: ignore[assignment]
        if packs and type(head) is nn.Linear and head.bias is None:  # and not one with trained rows
            head.forward = Frozen(head.weight.data, packs=True)
        self._route_blocks()

    def _for_training(self, block: Any) -> Any:
        return getattr(block, "fused", block)

    def _block_forward(self, block: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(block, "fused") and not (kwargs["use_cache"] or block.mlp.up_proj.disable_adapters):
            block = block.fused
            block.refresh()
        return super()._block_forward(block, *args, **kwargs)

    def compile_training(self, compiler: Compiler) -> None:
        self.hf.enable_input_require_grads()  # or the first block, whose input needs no gradient, compiles apart
        super().compile_training(compiler)

    def base(self) -> AbstractContextManager[Any]:
        return self.peft.disable_adapter()

    def save_weights(self, path: Path) -> None:
        state = peft.get_peft_model_state_dict(self.peft, save_embedding_layers=False)
        save_file({name: x.to("cpu", copy=True) for name, x in state.items()}, path, metadata={"format": "pt"})

    def load_weights(self, path: Path) -> None:
        state, ours = load_file(path), peft.get_peft_model_state_dict(self.peft, save_embedding_layers=False)
        if {name: x.shape for name, x in state.items()} != {name: x.shape for name, x in ours.items()}:
            raise UserError(f"The adapter in {path.parent} does not fit its base model.")
        peft.set_peft_model_state_dict(self.peft, state)

    def merge(self) -> Any:
        """The stock model with the adapter added into its weights. This one cannot be used afterwards."""
        return self.peft.merge_and_unload()

    def merged(self) -> hf.HFModel:
        is_exact = self.hf.get_input_embeddings().weight.dtype == torch.float32  # 16 bits would round some of it away
        return hf.HFModel(self.merge()).eval() if is_exact else self


def _keep_rows_on_device(layer: Any) -> None:
    """PEFT copies the ids of the trained tokens from the host in each forward pass, which makes it wait for the GPU."""
    rows = torch.tensor(layer.token_indices["default"], device=layer.base_layer.weight.device)
    layer.register_buffer("rows", rows, persistent=False)
    layer.get_merged_weights = functools.partial(_with_trained_rows, layer)


def _with_trained_rows(layer: Any, active_adapters: Sequence[str]) -> torch.Tensor:
    weight = layer.base_layer.weight
    for name in active_adapters:
        weight = weight.index_copy(0, layer.rows, layer.trainable_tokens_delta[name].to(weight))
    return weight


def adapter_config(model: hf.HFModel, rank: int, new_tokens: Sequence[int]) -> Config:
    """For every linear layer of the blocks, and for the rows of `new_tokens` in the embedding and the head."""
    layers = {name: x for block in model.blocks for name, x in block.named_modules() if type(x) in (nn.Linear, Conv1D)}
    embedding, head = model.hf.get_input_embeddings(), model.hf.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    rows = {name: list(new_tokens) for name, module in model.hf.named_modules() if module in tables}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "lora_dropout": 0.0,
        "target_modules": sorted(layers) or "all-linear",
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers.values()),
        "trainable_token_indices": rows if new_tokens else None,
    }


def merged_foreign(base: Any, folder: Path, name: str) -> Any:
    """Someone else's adapter, merged into `base`."""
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
            model = peft.get_peft_model(
                base, peft.LoraConfig(**{key: config[key] for key in _FOREIGN_KEYS & config.keys()})
            )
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
