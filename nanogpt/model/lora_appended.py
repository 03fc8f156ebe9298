"""LoRA layers whose adapters are appended to the base's matrices, for a device that memory traffic limits.

A layer computes `W x + B h`, where `h = A x` is only as wide as the rank. Matmuls with A and B do next to no
arithmetic, but each moves a whole activation through memory. So a copy of the larger of the two is kept beside `W`:

    [W B] [x; h] = W x + B h        or        [W; A] x = [W x; h]

One matmul then does the work of two, in the backward pass as well.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ROW_ALIGNMENT = 64  # elements, so that each row begins a line of a GPU's cache


class Projection:
    """Layers that share their input. Their weights are stacked, and their Bs are a block diagonal beside those."""

    def __init__(self, *layers: Any, matmuls: int = 1) -> None:
        self.a, self.b = [x.lora_A["default"].weight for x in layers], [x.lora_B["default"].weight for x in layers]
        self.scale, self.widths, (rank, inputs) = layers[0].scaling["default"], list(map(len, self.b)), self.a[0].shape
        matrix = _stacked(layers, more_columns=len(layers) * rank)
        self.matrices = [part.data for part in matrix.chunk(matmuls)]
        diagonal = (rows[:, inputs:].split(rank, dim=1)[n] for n, rows in enumerate(matrix.split(self.widths)))
        self.copies = list(zip(diagonal, self.b, strict=True))

    def __call__(self, x: Tensor) -> Tensor:
        return self.of_each_matmul(x)[0]

    def of_each_matmul(self, x: Tensor) -> tuple[Tensor, ...]:
        dtype = self.matrices[0].dtype
        return _WithB.apply(x.to(dtype), self.matrices, (self.scale * torch.cat(self.a)).to(dtype), *self.b)


class MLP:
    def __init__(self, mlp: Any) -> None:
        self.gate_up = Projection(mlp.gate_proj, mlp.up_proj, matmuls=2)  # the activation fuses into the second
        down = mlp.down_proj
        self.a, self.b = down.lora_A["default"].weight, down.lora_B["default"].weight
        self.scale, self.down = down.scaling["default"], _stacked([down], more_rows=len(self.a))
        self.copies = [*self.gate_up.copies, (self.down[len(self.b) :], self.a)]

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up.of_each_matmul(x)
        return _WithA.apply(F.silu(gate) * up, self.down, self.a, (self.scale * self.b).to(up.dtype))


def _stacked(layers: Sequence[Any], more_rows: int = 0, more_columns: int = 0) -> Tensor:
    """The layers' frozen weights become views of it, so the base takes no more memory than before."""
    weights = [layer.base_layer.weight for layer in layers]
    heights, width = list(map(len, weights)), weights[0].size(1)
    columns = width + more_columns
    matrix = weights[0].new_zeros(sum(heights) + more_rows, columns + -columns % _ROW_ALIGNMENT)
    for weight, view in zip(weights, matrix[: sum(heights), :width].split(heights), strict=True):
        weight.data = view.copy_(weight)
    return matrix[:, :columns].data


class _WithB(torch.autograd.Function):
    """The matrices hold a copy of each `b`, which is passed only to get its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: list[Tensor], a: Tensor, *b: Tensor) -> tuple[Tensor, ...]:
        both = x.new_empty(x.size(0), sum(a.shape))
        both[:, : x.size(1)] = x
        torch.ops.nanogpt.append_h(both, a)
        ctx.save_for_backward(both, a, *matrices)
        ctx.widths = list(map(len, b))
        return tuple(both @ matrix.T for matrix in matrices)

    @staticmethod
    def backward(ctx: Any, *d_ys: Tensor) -> tuple[Tensor | None, ...]:
        both, a, *matrices = ctx.saved_tensors
        d_both = d_ys[0] @ matrices[0]
        for d_y, matrix in zip(d_ys[1:], matrices[1:], strict=True):
            d_both = d_both + d_y @ matrix if torch.compiler.is_compiling() else d_both.addmm_(d_y, matrix)
        (x, h), (d_x, d_h) = (each.split(a.T.shape, dim=1) for each in (both, d_both))
        d_ys = d_ys[0].split(ctx.widths, dim=1) if len(d_ys) == 1 else d_ys
        d_bs = [(own.T @ d_y).T for d_y, own in zip(d_ys, h.chunk(len(d_ys), dim=1), strict=True)]
        return _plus_product(d_x, d_h, a), None, d_h.T @ x, *d_bs


@torch.library.custom_op("nanogpt::append_h", mutates_args=["both"])
def _append_h(both: Tensor, a: Tensor) -> None:
    """An operator of its own, because the compiler would copy `x` to put `h` beside it."""
    x, h = both.split(a.T.shape, dim=1)
    torch.mm(x, a.T, out=h)


class _WithA(torch.autograd.Function):
    """The matrix holds a copy of `a`, which is passed only to get its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, a: Tensor, b: Tensor) -> Tensor:
        y, h = (x @ matrix.T).split(b.shape, dim=1)
        ctx.save_for_backward(x, matrix, b, h.clone())
        return _plus_product(y, h, b.T)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        x, matrix, b, h = ctx.saved_tensors
        d_h = d_y @ b
        return torch.cat((d_y, d_h), dim=1) @ matrix, None, d_h.T @ x, (h.T @ d_y).T


def _plus_product(y: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """It may overwrite `y`. The compiler would copy `y` for an `addmm`, but fuses a sum in fp32 into what reads it."""
    return (y.float() + left @ right).to(y.dtype) if torch.compiler.is_compiling() else y.addmm_(left, right)
