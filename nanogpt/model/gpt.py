"""The GPT. It computes what `NanoChatForCausalLM` of `transformers` does, under the same weight names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanogpt.model.interface import Batch, Compiler, LanguageModel, packed_mask, positions_of, trainable_state
from nanogpt.model.loss import SOFT_CAP, TileFunction, autocast_dtype, head_loss, tile_loss
from nanogpt.model.spec import SHAPE_KEYS

NORM_EPS = 1e-6
ROPE_BASE = 10_000.0
MAX_MANUAL_SCORES = 2**20  # these fit in a CPU's cache

_CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    **SHAPE_KEYS,
    "dropout": "attention_dropout",
}
FIXED_CONFIG = {
    "model_type": "nanochat",
    "architectures": ["NanoChatForCausalLM"],
    "hidden_act": "relu2",
    "rms_norm_eps": NORM_EPS,
    "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_BASE},
    "final_logit_softcapping": SOFT_CAP,
    "attention_bias": False,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int
    context: int
    depth: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    dropout: float = 0.0

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def to_hf(self) -> dict[str, Any]:
        return FIXED_CONFIG | {theirs: getattr(self, ours) for ours, theirs in _CONFIG_NAMES.items()}

    @classmethod
    def from_hf(cls, config: dict[str, Any]) -> Self:
        return cls(**{ours: config[theirs] for ours, theirs in _CONFIG_NAMES.items()})


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=NORM_EPS)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions. The direction of rotation is the opposite of Llama's."""
    halves = x.unflatten(-1, (2, -1))  # not a `cat`, which the compiler would write to memory
    return (halves * cos + halves.flip(-2) * sin).flatten(-2)


def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None = None) -> Tensor:
    """Causal attention over normed queries and keys, each (batch, heads, time, head_width)."""
    # A CPU's fused kernel does much of its work in fp32, which pays only once the scores outgrow the cache.
    is_cpu_bf16 = torch.compiler.is_compiling() and v.is_cpu and v.dtype == torch.bfloat16
    is_plain = mask is None and not dropout
    if is_cpu_bf16 and is_plain and q.shape == k.shape and q.shape[:3].numel() * k.size(2) <= MAX_MANUAL_SCORES:
        return manual_attention(q, k, v)
    if mask is not None and k.size(1) < q.size(1):  # no fused GPU kernel takes both a mask and grouped queries
        k, v = (x.repeat_interleave(q.size(1) // k.size(1), dim=1) for x in (k, v))
    return F.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None and q.size(2) > 1,  # a single query is the last position, so it attends to every key
        enable_gqa=k.size(1) < q.size(1),
    )


def manual_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    time, head_width = q.shape[2:]
    scores = (q @ k.mT).float() * head_width**-0.5  # at most √head_width, so no maximum need be subtracted
    exp_scores = torch.where(q.new_ones(time, time, dtype=torch.bool).tril(), scores.exp(), 0)
    return (exp_scores / exp_scores.sum(dim=-1, keepdim=True)).to(v.dtype) @ v


class Linear(nn.Linear):
    """Multiplies in the dtype of its input, so that fp32 weights serve bf16 activations without autocast."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False, device="meta")  # the weights are assigned later

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype))


class KVCache:
    """One layer's keys and values so far."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.length = 0

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:  # (batch, time, heads, head_width)
        if self.length == 0:
            self.k, self.v = v.new_empty(2, len(v), self.context, *v.shape[2:])
        start, self.length = self.length, self.length + k.size(1)
        self.k[:, start : self.length], self.v[:, start : self.length] = k, v
        return self.k[:, : self.length], self.v[:, : self.length]


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.q_proj = Linear(config.width, config.width)
        self.k_proj = Linear(config.width, config.kv_heads * config.head_width)
        self.v_proj = Linear(config.width, config.kv_heads * config.head_width)
        self.o_proj = Linear(config.width, config.width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: KVCache | None, mask: Tensor | None) -> Tensor:
        config = self.config
        weight = torch.cat((self.q_proj.weight, self.k_proj.weight, self.v_proj.weight)).to(x.dtype)
        qkv = F.linear(x, weight).unflatten(-1, (-1, config.head_width))  # (batch, time, heads, head_width)
        q, k, v = qkv.split((config.heads, config.kv_heads, config.kv_heads), dim=2)
        q, k = rotate(norm(q), cos, sin), rotate(norm(k), cos, sin)  # the two commute, and this order stores less
        if cache is not None:
            k, v = cache.extend(k, v)
        dropout = config.dropout if self.training else 0.0
        y = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), dropout, mask)
        return self.o_proj(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.fc1 = Linear(config.width, config.mlp_width)
        self.fc2 = Linear(config.mlp_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.relu(self.fc1(x))
        return self.fc2(hidden * hidden)


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.mlp = MLP(config)
        self.dropout = config.dropout

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: KVCache | None, mask: Tensor | None) -> Tensor:
        x = x + F.dropout(self.self_attn(norm(x), cos, sin, cache, mask), self.dropout, self.training)
        return x + F.dropout(self.mlp(norm(x)), self.dropout, self.training)


class Backbone(nn.Module):
    """Tokens to the hidden state that the head reads."""

    cos: Tensor
    sin: Tensor

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        embedding = torch.empty(config.vocab_size, config.width, device="meta")
        self.embed_tokens = nn.Embedding.from_pretrained(embedding, freeze=False)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.depth))
        inv_freq = 1.0 / ROPE_BASE ** (torch.arange(0, config.head_width, 2) / config.head_width)
        angles = torch.arange(config.context)[:, None, None, None] * inv_freq  # (time, 1, 1, head_width / 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", torch.cat((angles.sin(), -angles.sin()), dim=-2), persistent=False)
        self.train_block: Callable[..., Tensor] = Block.forward

    def forward(self, tokens: Tensor, cache: list[KVCache] | None = None, positions: Tensor | None = None) -> Tensor:
        with activation_dtype(tokens.device) as dtype:
            return norm(self.run_blocks(norm(self.embed_tokens(tokens).to(dtype)), cache, positions))

    def run_blocks(self, x: Tensor, cache: list[KVCache] | None, positions: Tensor | None) -> Tensor:
        start = cache[0].length if cache else 0
        cos, sin = (table[start : start + x.size(1)].to(x.dtype, copy=True) for table in (self.cos, self.sin))
        mask = None if positions is None else packed_mask(positions, start)  # rotation is relative: no restart
        run: Callable[..., Tensor] = self.train_block if self.training else Block.forward
        for index, block in enumerate(self.layers):
            x = run(block, x, cos, sin, cache[index] if cache else None, mask)
        return x


@contextmanager
def activation_dtype(device: torch.device) -> Iterator[torch.dtype]:
    """Under bf16 autocast, turn autocast off and give bf16 for every activation.

    Autocast would keep the residual stream and the norms in fp32, and a GPU's step is bound by memory traffic. fp16
    has too little range for the residual stream, so there autocast stays on.
    """
    if autocast_dtype(device) != torch.bfloat16:
        yield torch.float32
        return
    with torch.autocast(device.type, enabled=False):
        yield torch.bfloat16


class GPT(LanguageModel):
    def __init__(self, config: GPTConfig, weights: dict[str, Tensor], **more_modules: nn.Module) -> None:
        super().__init__()
        self.config = config
        self.model = Backbone(config)
        self.lm_head = Linear(config.width, config.vocab_size)
        for name, module in more_modules.items():
            self.add_module(name, module)
        self.load_state_dict(weights, assign=True)
        self.tile_loss: TileFunction = tile_loss

    def forward(self, batch: Batch, *, per_token: bool = False) -> Tensor:
        """Its loss is fused with the head, and takes no soft labels."""
        hidden = self.hidden(batch.inputs, positions=batch.positions).flatten(0, 1)
        if per_token:
            logits = self.logits(hidden)
            return F.cross_entropy(logits, batch.labels.flatten(), reduction="none").view_as(batch.labels)
        return head_loss(hidden, self.lm_head.weight, batch.labels.flatten(), self.tile_loss)

    def hidden(self, tokens: Tensor, cache: list[KVCache] | None = None, positions: Tensor | None = None) -> Tensor:
        return self.model(tokens, cache, positions)

    def logits(self, hidden: Tensor) -> Tensor:
        return SOFT_CAP * torch.tanh(self.lm_head(hidden).float() / SOFT_CAP)

    def next_logits(self, tokens: Tensor, cache: Any = None, is_real: Tensor | None = None) -> tuple[Tensor, Any]:
        cache = cache or [KVCache(self.config.context) for _ in range(self.config.depth)]
        positions = None if is_real is None else positions_of(is_real)
        return self.logits(self.hidden(tokens, cache, positions)[:, -1]), cache

    def select_rows(self, cache: Any, rows: Tensor) -> Any:
        for layer in cache:
            layer.k, layer.v = layer.k[rows], layer.v[rows]
        return cache

    def logits_at(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.logits(self.hidden(tokens)[mask])

    def compile_training(self, compiler: Compiler) -> None:
        # One block serves every layer and one tile the whole loss, so compile time does not grow with either.
        self.model.train_block = compiler(Block.forward)
        self.tile_loss = compiler(tile_loss)

    def checkpoint_activations(self) -> None:
        self.model.train_block = partial(checkpoint, self.model.train_block, use_reentrant=False)

    def embedding_and_head(self) -> tuple[list[nn.Parameter], nn.Parameter]:
        return [self.get_parameter("model.embed_tokens.weight")], self.get_parameter("lm_head.weight")

    def save_weights(self, path: Path) -> None:
        save_file(trainable_state(self), path, metadata={"format": "pt"})


def with_more_tokens(model: GPT, vocab_size: int) -> GPT:
    """New tokens get seeded random embeddings, and the mean of the head's rows."""
    weights, new = model.state_dict(), vocab_size - model.config.vocab_size
    table, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embeddings = table.std() * torch.randn(new, table.size(1), generator=torch.Generator().manual_seed(0))
    weights["model.embed_tokens.weight"] = torch.cat((table, embeddings))
    weights["lm_head.weight"] = torch.cat((head, head.mean(dim=0).expand(new, -1)))
    return type(model)(replace(model.config, vocab_size=vocab_size), weights)


def initial_weights(config: GPTConfig, seed: int) -> dict[str, Tensor]:
    """Every block starts as the identity, and the head near a uniform guess."""
    generator = torch.Generator().manual_seed(seed)

    def normal(rows: int, columns: int, std: float) -> Tensor:
        return torch.randn(rows, columns, generator=generator) * std

    width, kv_width, std = config.width, config.kv_heads * config.head_width, config.width**-0.5
    small = std / 3  # so that the first updates soon outweigh the initial noise, which trains faster
    weights = {
        "model.embed_tokens.weight": normal(config.vocab_size, width, 1.0),
        "lm_head.weight": normal(config.vocab_size, width, 0.001),
    }
    for index in range(config.depth):
        layer = f"model.layers.{index}"
        weights |= {
            f"{layer}.self_attn.q_proj.weight": normal(width, width, small),
            f"{layer}.self_attn.k_proj.weight": normal(kv_width, width, small),
            f"{layer}.self_attn.v_proj.weight": normal(kv_width, width, std),
            f"{layer}.self_attn.o_proj.weight": torch.zeros(width, width),
            f"{layer}.mlp.fc1.weight": normal(config.mlp_width, width, small),
            f"{layer}.mlp.fc2.weight": torch.zeros(width, config.mlp_width),
        }
    return weights
