"""LoRA layers for a CPU in fp32. Arithmetic limits it more than memory does, so adapters get matmuls of their own.

Each layer is one node of autograd's graph, and works in place where it can.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanogpt.model.frozen import Frozen


class Projection:
    """Layers that share their input. Their frozen weights become views of one matrix."""

    copies = ()

    def __init__(self, *layers: Any, packs: bool) -> None:
        self.a, self.b = [x.lora_A["default"].weight for x in layers], [x.lora_B["default"].weight for x in layers]
        self.scale, self.widths = layers[0].scaling["default"], list(map(len, self.b))
        matrix = torch.cat([layer.base_layer.weight.data for layer in layers])
        for layer, view in zip(layers, matrix.split(self.widths), strict=True):
            layer.base_layer.weight.data = view
        self.base = Frozen(matrix, packs=packs)

    def __call__(self, x: Tensor) -> Tensor:
        return _Projected.apply(x, self, *self.a, *self.b)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and for `backward` the scaled As and `h = A x`."""
        a = torch.cat(self.a).mul_(self.scale)
        h, y = x.mm(a.T), self.base.forward(x)
        for own_y, own_h, b in zip(y.split_with_sizes(self.widths, 1), h.chunk(len(self.b), 1), self.b, strict=True):
            own_y.addmm_(own_h, b.T)
        return y, a, h

    def backward(self, d_y: Tensor, x: Tensor, a: Tensor, h: Tensor, *, needs_d_x: bool = True) -> Sequence[Any]:
        """The gradients of `x`, of each A and of each B."""
        d_ys, hs = d_y.split_with_sizes(self.widths, 1), h.T.chunk(len(self.b))
        d_bs = [d_b.T for d_b in map(torch.mm, hs, d_ys)]
        d_h = torch.cat(list(map(torch.mm, d_ys, self.b)), dim=1)
        d_x = self.base.backward(d_y).addmm_(d_h, a) if needs_d_x else None
        return d_x, *d_h.T.mm(x).mul_(self.scale).chunk(len(self.a)), *d_bs


class MLP:
    copies = ()

    def __init__(self, mlp: Any, *, packs: bool) -> None:
        self.gate_up = Projection(mlp.gate_proj, mlp.up_proj, packs=packs)
        self.down = Projection(mlp.down_proj, packs=packs)

    def __call__(self, x: Tensor) -> Tensor:
        return _SwiGLU.apply(x, self, *self.gate_up.a, *self.gate_up.b, *self.down.a, *self.down.b)


class _Projected(torch.autograd.Function):
    """The adapters are passed only to get their gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Projection, *_: Tensor) -> Tensor:
        y, *kept = layer.forward(x)
        ctx.layer = layer
        ctx.save_for_backward(x, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        d_x, *d_adapters = ctx.layer.backward(d_y, *ctx.saved_tensors, needs_d_x=ctx.needs_input_grad[0])
        return d_x, None, *d_adapters


class _SwiGLU(torch.autograd.Function):
    """Computing the activation again takes no longer than reading it back, and halves the MLP's memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mlp: MLP, *_: Tensor) -> Tensor:
        gate_up, a, h = mlp.gate_up.forward(x)
        gate, up = gate_up.chunk(2, dim=1)
        y, *of_down = mlp.down.forward(F.silu(gate).mul_(up))
        ctx.mlp = mlp
        ctx.save_for_backward(x, a, h, gate_up, *of_down)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, a, h, gate_up, *of_down = ctx.saved_tensors
        gate, up = gate_up.chunk(2, dim=1)
        active = F.silu(gate)
        d_hidden, *d_down = ctx.mlp.down.backward(d_y, active * up, *of_down)
        # The gradients of `gate` and `up` take their places.
        torch.ops.aten.silu_backward.grad_input(up.mul_(d_hidden), gate, grad_input=gate)
        torch.mul(active, d_hidden, out=up)
        d_x, *d_gate_up = ctx.mlp.gate_up.backward(gate_up, x, a, h)
        return d_x, None, *d_gate_up, *d_down
