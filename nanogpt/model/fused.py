"""A Llama or Qwen3 block whose LoRA adapters ride along in the base's matmuls.

A layer computes `W x + B h`, where `h = A x` is only as wide as the rank. Matmuls with A and B do next to no
arithmetic, but each moves a whole activation through memory. So a copy of the larger of the two is kept beside `W`:

    [W B] [x; h] = W x + B h        or        [W; A] x = [W x; h]

One matmul then does the work of two, in the backward pass as well.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nanogpt.model import layout
from nanogpt.model.pointwise import rope

BLOCKS = ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen3DecoderLayer")
RANKS = (8, 16, 32)  # others would misalign a GPU's matmuls, or put too many zeros into them
_ROW_ALIGNMENT = 64  # elements, so that each row begins a line of a GPU's cache


class FusedBlock:
    """Another way through a block, for passes without a cache. The block's own `forward` still works."""

    def __init__(self, block: Any) -> None:
        self.block, attention, mlp = block, block.self_attn, block.mlp
        self.qkv = _Widening(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = _Widening(attention.o_proj)
        self.gate_up = _Widening(mlp.gate_proj, mlp.up_proj, matmuls=2)  # so that the activation fuses into the second
        self.down = _Narrowing(mlp.down_proj)

    def refresh(self) -> None:
        """Before each pass, and outside the compiled graph, which would copy the whole of each matrix."""
        for copy, original in (*self.qkv.copies, *self.out.copies, *self.gate_up.copies, *self.down.copies):
            copy.data.copy_(original.data)

    def forward(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor], tree: Any = None, **_: Any) -> Tensor:
        block, attention = self.block, self.block.self_attn
        rows, x = x.shape[:2], x.flatten(0, 1)
        (qkv,) = self.qkv(block.input_layernorm(x))
        q, k, v = (y.view(*rows, -1, attention.head_dim) for y in qkv.split(self.qkv.widths, dim=1))
        if hasattr(attention, "q_norm"):
            q, k = attention.q_norm(q), attention.k_norm(k)
        q, k, v = (y.transpose(1, 2) for y in (*rope(q, k, *position_embeddings), v))
        dropout = attention.attention_dropout if block.training else 0.0
        y = layout.attention(attention, q, k, v, None, tree, scaling=attention.scaling, dropout=dropout)[0]
        x = x + self.out(y.reshape(len(x), -1))[0]
        gate, up = self.gate_up(block.post_attention_layernorm(x))
        return (x + self.down(block.mlp.act_fn(gate) * up)).unflatten(0, rows)


class _Widening:
    """Layers that share their input. Their weights are stacked, and their Bs are a block diagonal beside those."""

    def __init__(self, *layers: Any, matmuls: int = 1) -> None:
        self.a, self.b = [x.lora_A["default"].weight for x in layers], [x.lora_B["default"].weight for x in layers]
        self.scale, self.widths, (rank, inputs) = layers[0].scaling["default"], list(map(len, self.b)), self.a[0].shape
        matrix = _stacked(layers, more_columns=len(layers) * rank)
        self.matrices = [part.data for part in matrix.chunk(matmuls)]
        diagonal = (rows[:, inputs:].split(rank, dim=1)[n] for n, rows in enumerate(matrix.split(self.widths)))
        self.copies = list(zip(diagonal, self.b, strict=True))

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        dtype = self.matrices[0].dtype
        return _WithB.apply(x.to(dtype), self.matrices, (self.scale * torch.cat(self.a)).to(dtype), *self.b)


class _Narrowing:
    def __init__(self, layer: Any) -> None:
        self.a, self.b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        self.scale, self.matrix = layer.scaling["default"], _stacked([layer], more_rows=len(self.a))
        self.copies = [(self.matrix[len(self.b) :], self.a)]

    def __call__(self, x: Tensor) -> Tensor:
        return _WithA.apply(x, self.matrix, self.a, (self.scale * self.b).to(x.dtype))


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
