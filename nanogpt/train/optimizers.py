"""Muon, AdaMuon and AdamW over flat buffers.

All trainable weights live in one buffer and all gradients in another, so a step costs a few kernels for each group of
parameters and no Python work for each parameter. Frozen weights stay outside, in their own dtype, and have no state.
A sparse table ends the buffer of weights, and keeps its own gradient.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from nanogpt.config.settings import Settings
from nanogpt.model.interface import LanguageModel
from nanogpt.model.spec import spec_for

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # from Jordan et al. 2024, "Muon"
NEWTON_SCHULZ_STEPS = 5
ALIGNMENT = 64  # elements; kernels are fastest on parameters that start on such a boundary


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values of each of `matrices` (count, rows, columns) close to one."""
    a, b, c = NEWTON_SCHULZ
    is_tall = matrices.size(1) > matrices.size(2)
    x = (matrices.mT if is_tall else matrices).to(dtype)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class Group(ABC):
    """Parameters that one rule updates together."""

    moments: tuple[str, ...]

    def __init__(self, weights: Tensor, grads: Tensor, lr: float, decay: float, settings: Settings) -> None:
        self.weights, self.grads, self.lr, self.decay, self.settings = weights, grads, lr, decay, settings
        self.state = {name: torch.zeros_like(weights) for name in self.moments}

    @abstractmethod
    def update(self, lr: float, step: int, dtype: torch.dtype) -> None:
        """`step` counts from 0. `dtype` is the one in which the device multiplies matrices fastest."""

    def descend(self, direction: Tensor, lr: float, scale: float = 1.0) -> None:
        if self.decay:
            self.weights.mul_(1 - lr * self.decay)
        self.weights.add_(direction, alpha=-lr * scale)


class Muon(Group):
    moments = ("momentum",)

    def update(self, lr: float, step: int, dtype: torch.dtype) -> None:
        beta = self.settings.momentum
        momentum = self.state["momentum"].lerp_(self.grads, 1 - beta)
        direction = orthogonalise(self.grads.lerp(momentum, beta), dtype)  # Nesterov momentum
        _, rows, columns = direction.shape
        self.descend(direction, lr, scale=max(1, rows / columns) ** 0.5)


class AdaMuon(Group):
    """Algorithm 1 of Si, Zhang and Shen 2025, "AdaMuon: Adaptive Muon Optimizer", arXiv:2507.11005."""

    moments = ("momentum", "variance")

    def update(self, lr: float, step: int, dtype: torch.dtype) -> None:
        beta = self.settings.momentum
        momentum = self.state["momentum"].mul_(beta).add_(self.grads)
        orthogonal = orthogonalise(momentum.sign(), dtype).float()
        variance = self.state["variance"].lerp_(orthogonal.square(), 1 - beta)
        direction = orthogonal / (variance.sqrt() + 1e-8)
        rms = direction.square().mean(dim=(1, 2), keepdim=True).sqrt()
        self.descend(direction / (rms + 1e-8), lr, scale=0.2)  # the size of a typical AdamW update


class AdamW(Group):
    moments = ("mean", "variance")

    def update(self, lr: float, step: int, dtype: torch.dtype) -> None:
        adamw(
            [self.weights],
            [self.grads],
            [self.state["mean"]],
            [self.state["variance"]],
            [],
            [self.weights.new_full((), step)],
            fused=True,
            amsgrad=False,
            beta1=self.settings.beta1,
            beta2=self.settings.beta2,
            lr=lr,
            weight_decay=self.decay,
            eps=spec_for(self.settings).adam_eps,
            maximize=False,
        )


class RowRMSprop:
    """RMSprop with one variance for each row of a sparse table. With no momentum, a row that a step did not use has
    nothing to update, so the cost follows the step's tokens and not the table's size."""

    def __init__(self, table: nn.Parameter, lr: float, settings: Settings) -> None:
        self.table, self.lr, self.settings = table, lr, settings
        self.state = {"variance": table.new_zeros(len(table))}

    def update(self, lr: float, step: int, dtype: torch.dtype) -> None:
        assert self.table.grad is not None
        rows, values = self.table.grad._indices()[0], self.table.grad._values()
        # Sum each row's gradients at its first place, and leave zeros at its others. `coalesce` would sync.
        places = torch.arange(len(rows), device=rows.device)
        first = rows.new_empty(len(self.table)).scatter_reduce_(0, rows, places, "amin", include_self=False)
        grads = torch.zeros_like(values).index_add_(0, first[rows], values)
        beta, squares = self.settings.beta2, grads.norm(dim=1).square() / grads.size(1)
        variance = self.state["variance"].mul_(beta).index_add_(0, rows, squares, alpha=1 - beta)
        rms = (variance[rows] / (1 - beta ** (step + 1))).sqrt()
        self.table.index_add_(0, rows, grads.div_(rms[:, None] + 1e-12), alpha=-lr)


class Optimizer:
    """Moves the model's trainable parameters into fp32 buffers on `device`, and updates them there."""

    def __init__(self, model: LanguageModel, settings: Settings, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        by_group = _group_parameters(model, settings)
        total = sum(_padded_size(parameter) for group in by_group.values() for parameter in group)
        self.table = model.sparse_table()
        self.weights = torch.zeros(total + (0 if self.table is None else self.table.numel()), device=device)
        self.grads = torch.zeros(total, device=device)
        self.groups: dict[str, Group | RowRMSprop] = {}
        end = 0
        for name, parameters in by_group.items():
            start = end
            for parameter in parameters:
                self._move_into_buffer(parameter, end)
                end += _padded_size(parameter)
            self.groups[name] = self._new_group(name, parameters, slice(start, end), settings)
        dense = self.weights[:total]
        dense.grad = self.grads
        self.param_groups = [{"params": [dense]}]  # where torch's GradScaler looks for gradients
        if self.table is not None:
            self._move_into_buffer(self.table, total)
            self.groups["table"] = RowRMSprop(self.table, settings.ngram_lr or 0.0, settings)
            self.param_groups.append({"params": [self.table]})
        model.to(device)  # buffers and frozen weights

    def _move_into_buffer(self, parameter: nn.Parameter, start: int) -> None:
        """`.data` shares the memory but is no view: tracing views costs each new worker a third of a second."""
        span = slice(start, start + parameter.numel())
        moved = nn.Parameter(self.weights[span].view_as(parameter).copy_(parameter.detach()).data)
        torch.utils.swap_tensors(parameter, moved)
        if parameter is not self.table:
            parameter.grad = self.grads[span].view_as(parameter).data  # autograd adds to it in place

    def _new_group(self, name: str, parameters: list[nn.Parameter], span: slice, settings: Settings) -> Group:
        weights, grads = self.weights[span], self.grads[span]
        if name.startswith("matrices") and settings.optimizer != "adamw":
            shape, count = parameters[0].shape, len(parameters)
            weights, grads = (x.view(count, -1)[:, : shape.numel()].unflatten(1, shape) for x in (weights, grads))
            group = Muon if settings.optimizer == "muon" else AdaMuon
            return group(weights, grads, settings.lr, settings.weight_decay, settings)
        lr = {"embedding": settings.embedding_lr, "matrices": settings.lr}.get(name, settings.head_lr)
        decays = settings.optimizer == "adamw" and name != "vectors"
        return AdamW(weights, grads, lr, settings.weight_decay if decays else 0.0, settings)

    @torch.no_grad()
    def step(self, step: int, lr_scale: float) -> None:
        """`lr_scale` multiplies each group's peak learning rate."""
        for group in self.groups.values():
            group.update(group.lr * lr_scale, step, self.dtype)

    def take_sparse_grads(self) -> list[Tensor]:
        """After each micro-batch. Left to add them up, autograd would give each rank a different number of entries."""
        if self.table is None or self.table.grad is None:
            return []
        grad, self.table.grad = self.table.grad, None
        return [grad]

    def zero_grad(self) -> None:
        self.grads.zero_()
        self.take_sparse_grads()

    def state(self) -> dict[str, Tensor]:
        """The live tensors, under the names that a checkpoint keeps them by."""
        return {f"{name}.{key}": x for name, group in self.groups.items() for key, x in group.state.items()}


def _group_parameters(model: LanguageModel, settings: Settings) -> dict[str, list[nn.Parameter]]:
    """Trainable parameters by group, in the order of their names. This layout is part of the checkpoint format."""
    embeddings, head = model.embedding_and_head()
    by_group = defaultdict(list)
    for _, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
        if not parameter.requires_grad or parameter is model.sparse_table():
            continue
        if any(parameter is table for table in embeddings):
            name = "embedding"
        elif parameter is head:
            name = "head"
        elif parameter.ndim != 2:
            name = "vectors"
        else:
            name = "matrices" if settings.optimizer == "adamw" else "matrices_{}x{}".format(*parameter.shape)
        by_group[name].append(parameter)
    return by_group


def _padded_size(parameter: nn.Parameter) -> int:
    return -(-parameter.numel() // ALIGNMENT) * ALIGNMENT


class WeightAverage:
    """A running average of the weights. It removes the noise of a high learning rate, as lowering the rate would, yet
    training can go on from where it was. This is the polynomial-decay averaging of Shamir and Zhang 2013."""

    POWER = 4  # the nth step counts about n to this power, so the window grows with the run

    def __init__(self, weights: Tensor, start: int) -> None:
        """`weights` is the live buffer, and holds the average so far. The average covers the steps from `start`."""
        self.weights, self.average, self.start = weights, weights.clone(), start

    def update(self, step: int) -> None:
        self.average.lerp_(self.weights, (self.POWER + 1) / (self.POWER + 1 + step - self.start))


@contextmanager
def swapped_in(weights: Tensor, others: Tensor) -> Iterator[None]:
    """Inside, the live buffer `weights` holds `others`."""
    latest = weights.clone()
    weights.copy_(others)
    try:
        yield
    finally:
        weights.copy_(latest)
