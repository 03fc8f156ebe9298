"""RMSNorm and RoPE. The compiler gets plain formulas, which it fuses. An eager step gets gradients written by hand,
which take about half of autograd's passes over memory.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, frozen_weight: Tensor, epsilon: float) -> Tensor:
    if torch.compiler.is_compiling():  # it fuses away autocast's widening, and caches no graph that turns that off
        return F.rms_norm(x, x.shape[-1:], frozen_weight.to(x.dtype), epsilon).to(x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cpu and x.requires_grad:  # a GPU has a kernel for each direction, and replies keep the stock rounding
            return _RMSNorm.apply(x, frozen_weight, epsilon)
        return F.rms_norm(x, x.shape[-1:], frozen_weight.to(x.dtype), epsilon)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(x.size(-1)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        d_x = (d_y * scale).mul_(weight)
        along_x = torch.linalg.vecdot(d_x, x.float())[..., None].mul_(scale.square())
        return d_x.addcmul_(x, along_x, value=-1 / x.size(-1)), None, None


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """`q` and `k` are (batch, time, heads, head_width)."""
    cos, sin, half = cos[:, :, None], sin[:, :, None], cos.size(2) // 2
    if torch.compiler.is_compiling():
        signed = torch.cat((-sin[..., :half], sin[..., half:]), dim=3)
        return [torch.addcmul(x * cos, x.roll(half, dims=3), signed) for x in (q, k)]
    return [_Rotation.apply(x, cos, sin) for x in (q, k)]


class _Rotation(torch.autograd.Function):
    """Its gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(d_y, cos, sin, direction=-1), None, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    y, half = x * cos, x.size(-1) // 2
    y[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    y[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
    return y
