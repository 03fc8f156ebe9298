"""What a step minimises."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanogpt.config.settings import Precision
from nanogpt.data.chat.packing import SLOT
from nanogpt.data.chat.pairs import numbers_in, pair_at
from nanogpt.model.interface import Batch, LanguageModel, sent
from nanogpt.train.distributed import World
from nanogpt.train.evaluation import evaluating
from nanogpt.train.optimizers import swapped_in

Model = Callable[..., Tensor]


class NextToken:
    """The mean loss of the labels."""

    def prepare(self, batch: Batch, micro_batches: Sequence[Batch], step: int) -> None:
        """Before a step on `batch`, of which this rank computes the `micro_batches`."""

    def count(self, batch: Batch) -> Tensor | int:
        """The terms of the mean."""
        return batch.label_count().clamp(min=1)

    def loss(self, model: Model, batch: Batch) -> Tensor:
        """The sum of those terms."""
        return model(batch)

    def state(self) -> dict[str, Tensor]:
        """What it has come to know in this phase."""
        return {}


class DPO(NextToken):
    """Rafailov et al. 2023. A pair's margin is log p(chosen) - log p(rejected), and should exceed the reference's.

    The reference is the model at the step `start`. Only its trained weights are kept, so with LoRA just an adapter.
    Its margin for a pair is computed in the step that first has the pair, wherever chunks end, and never again.
    """

    def __init__(
        self,
        model: LanguageModel,
        weights: Sequence[Tensor],
        beta: float,
        pairs: int,
        start: int,
        precision: Precision,
        world: World,
    ) -> None:
        self.model, self.weights, self.beta, self.start = model, weights, beta, start
        self.precision, self.world, self.device = precision, world, weights[0].device
        self.reference = [x.clone() for x in weights]
        self.margins = torch.zeros(pairs, device=self.device)
        self.is_known = torch.zeros(pairs, dtype=torch.bool)  # on the host

    def prepare(self, batch: Batch, micro_batches: Sequence[Batch], step: int) -> None:
        for kept, live in zip(self.reference, self.weights, strict=True) if step == self.start else ():
            kept.copy_(live)  # the checkpoint's latest weights may have been read since
        is_known, numbers = self.is_known.numpy(), _numbers(batch)
        new, first = np.unique(numbers, return_index=True)  # a batch across two epochs may have a pair twice
        new, first = new[~is_known[new]], first[~is_known[new]]
        if not len(new):
            return
        with evaluating(self.model, self.precision), ExitStack() as swaps:
            for kept, live in zip(self.reference, self.weights, strict=True):
                swaps.enter_context(swapped_in(live, kept))
            own = torch.cat([margins_of(self.model, part) for part in micro_batches])
        before = sum(self.count(batch.shard(rank, self.world.size)) for rank in range(self.world.rank))
        margins = self.world.sum(F.pad(own, (before, len(numbers) - before - len(own))))
        self.margins.index_copy_(0, sent(new, self.device), margins[sent(first, self.device)])
        is_known[new] = True

    def count(self, batch: Batch) -> int:
        return len(_numbers(batch))

    def loss(self, model: Model, batch: Batch) -> Tensor:
        gain = margins_of(model, batch) - self.margins[sent(_numbers(batch), self.device)]
        return -F.logsigmoid(self.beta * gain).sum()

    def state(self) -> dict[str, Tensor]:
        weights = {f"reference.{n}": x for n, x in enumerate(self.reference)}
        return weights | {"reference.margins": self.margins, "reference.is_known": self.is_known}


def margins_of(model: Model, batch: Batch) -> Tensor:
    assert batch.packed is not None
    losses = model(batch._replace(inputs=batch.inputs.where(batch.inputs < SLOT, 0)), per_token=True)
    pairs = sent(pair_at(batch.packed.numpy()), losses.device)
    return losses.new_zeros(len(_numbers(batch))).index_add(0, pairs, (losses[1::2] - losses[::2]).flatten())


def _numbers(batch: Batch) -> np.ndarray:
    assert batch.packed is not None
    return numbers_in(batch.packed.numpy())
