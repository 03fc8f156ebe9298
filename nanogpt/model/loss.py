"""The head and its soft-capped cross-entropy, a tile of tokens at a time.

The logits are the largest tensor of a small model's step. Here only one tile of them exists at once, and
each tile yields its gradients while it is still in cache, so the backward pass has nothing left to do.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanogpt.data.chat.packing import IGNORED

# A CPU is fastest when a tile stays in its cache. A GPU is fastest with few, large kernels.
CPU_TILE_LOGITS = 2**21
GPU_TILE_LOGITS = 2**28
MIN_TILE_ROWS = 128  # with fewer, streaming the head's weights takes longer than multiplying by them

SOFT_CAP = 15.0  # a logit is 15 tanh(raw / 15)
# Lambert's continued fraction for tanh, cut at seven terms, in powers of x². It reaches 1 at _TANH_LIMIT.
_NUMERATOR, _DENOMINATOR, _TANH_LIMIT = (135_135, 17_325, 378, 1), (135_135, 62_370, 3150, 28), 4.97
_EXP_64TH = tuple((SOFT_CAP / 64) ** power / math.factorial(power) for power in range(6))  # Taylor's series

TileFunction = Callable[[Tensor, Tensor], "Tile"]


def head_loss(hidden: Tensor, weight: Tensor, labels: Tensor, tile_function: TileFunction) -> Tensor:
    """The summed loss of `hidden` (tokens, width) against `labels` (tokens,)."""
    device = hidden.device.type
    rows = tile_rows(len(hidden), len(weight), device)
    if torch.is_grad_enabled():
        return _HeadLoss.apply(hidden, weight, labels, rows, tile_function)
    tiles = zip(hidden.split(rows), labels.split(rows), strict=True)
    head = weight.to(hidden.dtype)
    return torch.stack([_loss(h @ head.T, t) for h, t in tiles]).sum()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def tile_rows(tokens: int, vocab_size: int, device: str) -> int:
    """Tiles are equal, so that one compiled kernel serves them all."""
    max_rows = max(MIN_TILE_ROWS, (CPU_TILE_LOGITS if device == "cpu" else GPU_TILE_LOGITS) // vocab_size)
    fewest_tiles = -(-tokens // max_rows)
    return next(tokens // tiles for tiles in range(fewest_tiles, tokens + 1) if tokens % tiles == 0)


def tanh_and_exp(raw: Tensor) -> tuple[Tensor, Tensor]:
    """tanh(raw / 15), and e to the capped logit. That cannot overflow, so no maximum need be subtracted."""
    if raw.is_cpu and torch.compiler.is_compiling():
        return by_polynomials(raw.float())
    tanh = (raw.float() * (2 / SOFT_CAP)).sigmoid_().mul_(2).sub_(1)  # several times faster than a CPU's tanh
    return tanh, (SOFT_CAP * tanh).exp_()


def by_polynomials(raw: Tensor) -> tuple[Tensor, Tensor]:
    """A compiled CPU kernel calls a library for each exp. These stay in registers, and take under half the time.

    The capped logit is right to 5e-5 while `raw` is within ±45, and to 2e-3 beyond.
    """
    x = (raw * (1 / SOFT_CAP)).clamp(-_TANH_LIMIT, _TANH_LIMIT)
    tanh = x * _polynomial(x**2, _NUMERATOR) / _polynomial(x**2, _DENOMINATOR)
    # The compiler expands small powers itself. Explicit products would make it trace the above 64 times.
    return tanh, (_polynomial(tanh, _EXP_64TH) ** 8) ** 8


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    *lower, next_highest, highest = coefficients
    value = x * highest + next_highest
    for coefficient in reversed(lower):
        value = value * x + coefficient
    return value


class Tile(NamedTuple):
    """The gradient of the uncapped logits is `grad_logits` × `scale`, with `grad_target` in the label's column.

    The caller applies both on small tensors, so one pass over the logits is enough. An ignored row has a `scale` of 0.
    """

    loss: Tensor
    grad_logits: Tensor  # (rows, vocabulary)
    grad_target: Tensor  # (rows, 1)
    scale: Tensor  # (rows, 1)


def tile_loss(raw: Tensor, labels: Tensor) -> Tile:
    """`raw` (rows, vocabulary) are the uncapped logits, and `labels` is (rows, 1)."""
    target_tanh, target_exp = tanh_and_exp(raw.gather(1, labels.clamp(min=0)))
    tanh, exp_logits = tanh_and_exp(raw)
    exp_logits *= target_exp.reciprocal()  # a per-row factor also makes the compiler fuse the row into one loop
    total = exp_logits.sum(dim=1, keepdim=True)
    grad_logits, scale = exp_logits * (1 - tanh**2), total.reciprocal()
    grad_target = (1 - total) * (1 - target_tanh**2)
    if raw.dtype == torch.float16:  # too little range for unnormalised exponentials
        grad_logits, grad_target, scale = grad_logits * scale, grad_target * scale, torch.ones_like(scale)
    mask = labels != IGNORED
    return Tile((total.log() * mask).sum(), grad_logits.to(raw.dtype), grad_target.to(raw.dtype), scale * mask)


def _loss(raw: Tensor, labels: Tensor) -> Tensor:
    logits = raw.float().mul_(2 / SOFT_CAP).sigmoid_().mul_(2 * SOFT_CAP)  # capped, plus a constant
    return torch.nn.functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, rows: int, tile_function: TileFunction
    ) -> Tensor:
        dtype = autocast_dtype(hidden.device) or hidden.dtype
        head, inputs = weight.detach().to(dtype), hidden.detach().to(dtype)
        d_hidden, total = torch.empty_like(hidden), hidden.new_zeros((), dtype=torch.float32)
        d_weight = torch.zeros_like(weight) if weight.requires_grad else None
        raw, each_row = inputs.new_empty(rows, len(head)), torch.arange(rows, device=hidden.device)[:, None]
        for h, t, d_h in zip(inputs.split(rows), labels[:, None].split(rows), d_hidden.split(rows), strict=True):
            loss, grad_logits, grad_target, scale = tile_function(torch.mm(h, head.T, out=raw), t.clone())
            total += loss
            grad_logits[each_row, t.clamp(min=0)] = grad_target  # on a CPU, scatter_ converts a whole bf16 tile
            torch.mul(grad_logits @ head, scale, out=d_h)
            if d_weight is not None and d_weight.dtype == dtype:
                d_weight.addmm_(grad_logits.T, h * scale)
            elif d_weight is not None:
                d_weight += grad_logits.T @ (h * scale).to(dtype)
            del loss, grad_logits, grad_target, scale  # so that the next tile gets the same memory
        ctx.save_for_backward(d_hidden, d_weight)
        return total

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        d_hidden, d_weight = ctx.saved_tensors
        return d_hidden.mul_(d_loss), None if d_weight is None else d_weight.mul_(d_loss), None, None, None
