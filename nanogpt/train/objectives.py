"""What a step minimises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanogpt.data.chat.packing import SLOT
from nanogpt.model.interface import Batch, sent
from nanogpt.train.distributed import World
from nanogpt.train.optimizers import swapped_in

Model = Callable[..., Tensor]


class NextToken:
    """The mean loss of the labels. `count` gives the number of terms in a mean, and `loss` their sum."""

    def prepare(self, model: Model, batch: Batch, micro_batches: Sequence[Batch], step: int) -> None:
        """Before a step on `batch`, of which this rank computes the `micro_batches`."""

    def count(self, batch: Batch) -> Tensor | int:
        return batch.label_count().clamp(min=1)

    def loss(self, model: Model, batch: Batch) -> Tensor:
        return model(batch)

    def state(self) -> dict[str, Tensor]:
        """What it has come to know in this phase."""
        return {}


@dataclass
class DPO(NextToken):
    """Rafailov et al. 2023. A pair's margin is log p(chosen) - log p(rejected), and should exceed the reference's.

    The reference is the model at the step `start`. Only its trained weights are kept, so with LoRA just an adapter.
    Its margin for a pair is computed in the step that first has the pair, wherever chunks end, and never again.
    """

    weights: Tensor  # the live buffer
    beta: float
    pairs: int
    start: int
    world: World

    def __post_init__(self) -> None:
        self.reference, self.margins = self.weights.clone(), self.weights.new_zeros(self.pairs)
        self.is_known = torch.zeros(self.pairs, dtype=torch.bool)  # on the host

    def prepare(self, model: Model, batch: Batch, micro_batches: Sequence[Batch], step: int) -> None:
        if step == self.start:
            self.reference.copy_(self.weights)  # a checkpoint's latest weights are read after this is made
        is_known, (numbers, _), device = self.is_known.numpy(), pairs_in(batch), self.weights.device
        new, first = np.unique(numbers, return_index=True)  # a batch across two epochs may have a pair twice
        if len(first := first[~is_known[new]]):
            with swapped_in(self.weights, self.reference):
                own = torch.cat([margins_of(model, part) for part in micro_batches])
            before = sum(self.count(batch.shard(rank, self.world.size)) for rank in range(self.world.rank))
            margins = self.world.size * self.world.mean(F.pad(own, (before, len(numbers) - before - len(own))))
            self.margins.index_copy_(0, sent(numbers[first], device), margins[sent(first, device)])
            is_known[new] = True

    def count(self, batch: Batch) -> int:
        return len(pairs_in(batch)[0])

    def loss(self, model: Model, batch: Batch) -> Tensor:
        gain = margins_of(model, batch) - self.margins[sent(pairs_in(batch)[0], self.weights.device)]
        return -F.logsigmoid(self.beta * gain).sum()

    def state(self) -> dict[str, Tensor]:
        return {"reference": self.reference, "reference.margins": self.margins, "reference.is_known": self.is_known}


def margins_of(model: Model, batch: Batch) -> Tensor:
    losses = model(batch._replace(inputs=batch.inputs.where(batch.inputs < SLOT, 0)), per_token=True)
    numbers, owners = pairs_in(batch)
    differences = (losses[1::2] - losses[::2]).flatten()
    return losses.new_zeros(len(numbers)).index_add(0, sent(owners, losses.device), differences)


def pairs_in(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Their numbers, and for each input of the chosen rows the index of its pair. Padding goes with some pair."""
    assert batch.packed is not None
    rows = batch.packed.numpy()[::2]
    ends = rows & SLOT > 0
    return rows[ends] & (SLOT - 1), ends.cumsum().reshape(ends.shape)[:, :-1].clip(max=ends.sum() - 1).ravel()
