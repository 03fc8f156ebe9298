"""Matmuls with a frozen fp32 matrix on a CPU.

BLAS begins each matmul by packing the weights into the order that its kernel reads. With a few hundred tokens that is
a tenth of the time, and with the few dozen that reach the head it is half. MKL can keep them packed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CAN_PACK = hasattr(torch.ops.mkl, "_mkl_linear")
_USUAL_TOKENS = 512  # what is packed for these serves any number


class Frozen:
    """`F.linear` with `weight`. If it `packs`, it keeps a packed copy for each direction."""

    def __init__(self, weight: Tensor, *, packs: bool) -> None:
        self.weight = weight
        self.forward, self.backward = (_linear(each, packs) for each in (weight, weight.T))

    def __call__(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self)


def _linear(weight: Tensor, packs: bool) -> Callable[[Tensor], Tensor]:
    if not packs:
        return functools.partial(F.linear, weight=weight)
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), _USUAL_TOKENS)
    return lambda x: torch.ops.mkl._mkl_linear(x, packed, weight, None, x.numel() // x.size(-1))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Frozen) -> Tensor:
        ctx.matrix = matrix
        return matrix.forward(x)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None]:
        return ctx.matrix.backward(d_y), None
