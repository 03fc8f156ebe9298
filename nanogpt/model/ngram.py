"""The GPT with two kinds of n-gram memory. Neither adds much arithmetic, and the blocks are unchanged.

Tables: each pair of tokens is hashed to learned rows, which are added to the embedding.
Copying: where the latest tokens have occurred earlier in the context, the tokens that followed them get a higher logit.

modeling_ngram.py computes the same for `transformers`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanogpt.model import gpt
from nanogpt.model.gpt import GPT, GPTConfig, KVCache, activation_dtype, norm
from nanogpt.model.interface import Compiler

# Stored weights depend on these. Each hash fills its own part of the width, so two bigrams seldom share every part.
HASHES = ((1_000_003, 7_368_787), (49_979_687, 67_867_967))  # multipliers of a token and of the one before it
MODULUS = 2**31 - 1
LONGEST_MATCH = 3

FIXED_CONFIG = gpt.FIXED_CONFIG | {"model_type": "nanogpt_ngram", "architectures": ["NGramForCausalLM"]}


@dataclass(frozen=True)
class NGramConfig(GPTConfig):
    ngram_rows: int = 0  # for each hash; with 0 there are no tables

    def to_hf(self) -> dict[str, Any]:
        return super().to_hf() | FIXED_CONFIG | {"ngram_rows": self.ngram_rows}

    @classmethod
    def from_hf(cls, config: dict[str, Any]) -> Self:
        return cls(**vars(GPTConfig.from_hf(config)), ngram_rows=config["ngram_rows"])


def earlier(tokens: Tensor, positions: Tensor, distance: int) -> Tensor:
    """The token `distance` before each, or -1 where its sequence had not begun."""
    return torch.where(positions >= distance, tokens.roll(distance, dims=1), -1)


def table_rows(tokens: Tensor, positions: Tensor, rows: int) -> Tensor:
    """(batch, time, hashes): each bigram's rows, in tables of `rows` that lie one after another."""
    previous = earlier(tokens, positions, 1)
    hashes = ((a * (tokens + 1) + b * (previous + 1)) % MODULUS for a, b in HASHES)
    return torch.stack([index * rows + value % rows for index, value in enumerate(hashes)], dim=-1)


def find_copies(tokens: Tensor, positions: Tensor, head: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """For each token from `start` on, the length of the longest n-gram that ends there and has occurred before, and
    the head's rows for the tokens that followed those occurrences. Their mean is shrunk if they are few."""
    time = torch.arange(tokens.size(1), device=tokens.device)
    distance = time[start:, None] - time
    matches = (distance > 0) & (distance <= positions[:, start:, None])  # (batch, new, time)
    lengths = torch.zeros_like(matches, dtype=head.dtype)  # not int8: compiled for a CPU, its maximum is never 0
    for back in (earlier(tokens, positions, n) for n in range(LONGEST_MATCH)):
        matches = matches & (back[:, start:, None] == back[:, None])
        lengths = lengths + matches
    longest = lengths.amax(dim=2, keepdim=True)
    chosen = lengths == longest.clamp(min=1)
    followers = F.embedding(tokens.roll(-1, dims=1), norm(head))  # the last wraps round, but is never chosen
    return longest, chosen.to(head.dtype) @ followers / (chosen.sum(dim=2, keepdim=True) + 1)


class NGrams(nn.Module):
    def __init__(self, config: NGramConfig) -> None:
        super().__init__()

        def vector() -> nn.Parameter:
            return nn.Parameter(torch.empty(config.width, device="meta"))

        self.tables = nn.Parameter(torch.empty(_table_shape(config), device="meta")) if config.ngram_rows else None
        self.table_scale = vector() if config.ngram_rows else None
        self.match_lengths = nn.ParameterList(vector() for _ in range(LONGEST_MATCH))
        self.copy_gate, self.copy_scale = vector(), vector()

    def before_blocks(
        self, x: Tensor, bigrams: Tensor | None, tokens: Tensor, positions: Tensor, head: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The first block's input, which tells it how long a match there is, and what there is to copy."""
        longest, copies = find_copies(tokens, positions, head, start=tokens.size(1) - x.size(1))
        x = norm(x) + sum((longest == n) * vector for n, vector in enumerate(self.match_lengths, 1))
        if bigrams is not None and self.table_scale is not None:
            x = x + self.table_scale * bigrams
        return norm(x).to(head.dtype), copies

    def after_blocks(self, x: Tensor, copies: Tensor) -> Tensor:
        x = norm(x)
        gate = 2 * torch.sigmoid((x * self.copy_gate).sum(dim=-1, keepdim=True))
        return (x + gate * self.copy_scale * copies).to(x.dtype)


class NGramGPT(GPT):
    config: NGramConfig
    ngrams: NGrams

    def __init__(self, config: NGramConfig, weights: dict[str, Tensor]) -> None:
        super().__init__(config, weights, ngrams=NGrams(config))
        self.train_ends = _ENDS

    def hidden(self, tokens: Tensor, cache: list[KVCache] | None = None, positions: Tensor | None = None) -> Tensor:
        """`tokens` include those that are in the cache."""
        start, tables = cache[0].length if cache else 0, self.ngrams.tables
        places = torch.arange(tokens.size(1), device=tokens.device)[None] if positions is None else positions
        before_blocks, after_blocks = self.train_ends if self.training else _ENDS
        with activation_dtype(tokens.device) as dtype:
            bigrams = None
            if tables is not None:  # outside the compiled part, which could not give a sparse gradient
                rows = table_rows(tokens, places, self.config.ngram_rows)[:, start:]
                bigrams = F.embedding(rows, tables, sparse=True).flatten(2)
            x, head = self.model.embed_tokens(tokens[:, start:]), self.lm_head.weight.detach().to(dtype)
            x, copies = before_blocks(self.ngrams, x, bigrams, tokens, places, head)
            return after_blocks(self.ngrams, self.model.run_blocks(x, cache, positions), copies)

    def next_logits(self, tokens: Tensor, cache: Any = None, is_real: Tensor | None = None) -> tuple[Tensor, Any]:
        seen, layers = cache or (tokens[:, :0], None)
        tokens = torch.cat((seen, tokens), dim=1)
        logits, layers = super().next_logits(tokens, layers, is_real)
        return logits, (tokens, layers)

    def select_rows(self, cache: Any, rows: Tensor) -> Any:
        seen, layers = cache
        return seen[rows], super().select_rows(layers, rows)

    def compile_training(self, compiler: Compiler) -> None:
        super().compile_training(compiler)
        self.train_ends = tuple(map(compiler, _ENDS))

    def sparse_table(self) -> nn.Parameter | None:
        return self.ngrams.tables


_ENDS: tuple[Callable[..., Any], ...] = (NGrams.before_blocks, NGrams.after_blocks)


def _table_shape(config: NGramConfig) -> tuple[int, int]:
    return len(HASHES) * config.ngram_rows, config.width // len(HASHES)


def initial_weights(config: NGramConfig, seed: int) -> dict[str, Tensor]:
    """The tables start at zero, so a bigram that was never trained on adds nothing."""
    vectors = {"copy_gate": 0.0, "copy_scale": 0.1} | {f"match_lengths.{n}": 0.0 for n in range(LONGEST_MATCH)}
    weights = {name: torch.full((config.width,), value) for name, value in vectors.items()}
    if config.ngram_rows:
        weights |= {"tables": torch.zeros(_table_shape(config)), "table_scale": torch.full((config.width,), 0.1)}
    return gpt.initial_weights(config, seed) | {f"ngrams.{name}": x for name, x in weights.items()}
