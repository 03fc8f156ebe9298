"""What a model trains on: inputs, and the label to predict at each position."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from nanogpt.data.chat.packing import FIRST, ID_MASK, LABEL
from nanogpt.data.chat.packing import IGNORED as IGNORED


class Batch(NamedTuple):
    """The arguments of a model's forward pass. Labels are already shifted: `labels[:, t]` follows `inputs[:, t]`."""

    inputs: Tensor  # (batch, time)
    labels: Tensor  # (batch, time)
    # Only for packed rows:
    positions: Tensor | None = None  # (batch, time), each within its own sequence
    label_counts: Tensor | None = None  # (batch,), on the host, so that a step can size its logits without a sync

    @classmethod
    def from_rows(cls, rows: Tensor) -> Self:
        """Next-token prediction on `rows` (batch, time + 1)."""
        return cls(rows[:, :-1], rows[:, 1:])

    @classmethod
    def from_packed(cls, rows: Tensor, label_counts: Tensor | None = None) -> Self:
        """From int64 `rows` (batch, time + 1) of packed conversations. Without `label_counts` it waits for them."""
        ids, time = rows & ID_MASK, torch.arange(rows.size(1) - 1, device=rows.device)
        labels = torch.where(rows[:, 1:] & LABEL > 0, ids[:, 1:], IGNORED)
        sequence_starts = torch.where(rows[:, :-1] & FIRST > 0, time, 0).cummax(dim=1).values
        counts = (labels != IGNORED).sum(dim=1).cpu() if label_counts is None else label_counts
        return cls(ids[:, :-1], labels, time - sequence_starts, counts)

    def label_count(self) -> Tensor:
        """The number of labels that are not ignored. It stays on the device."""
        return (self.labels != IGNORED).sum()

    def shard(self, rank: int, world_size: int) -> "Batch":
        size = len(self.inputs) // world_size
        return self._rows(rank * size, size)

    def split(self, size: int) -> list["Batch"]:
        """Micro-batches of `size` rows."""
        return [self._rows(start, size) for start in range(0, len(self.inputs), size)]

    def _rows(self, start: int, count: int) -> "Batch":
        rows = (None if x is None else x[start : start + count].contiguous() for x in self)
        return Batch(*rows)  # type: ignore[arg-type]


def packed_mask(positions: Tensor) -> Tensor:
    """(batch, 1, time, time): each token attends to itself and to the earlier tokens of its own sequence."""
    time = torch.arange(positions.size(1), device=positions.device)
    distance = time[:, None] - time
    return ((distance >= 0) & (distance <= positions[:, :, None]))[:, None]
