"""What a model trains on, and what training, evaluation and sampling ask of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from nanogpt.data.chat.packing import FIRST, ID_MASK, IGNORED, LABEL
from nanogpt.errors import UserError
from nanogpt.model.spec import WEIGHTS, Config

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Batch(NamedTuple):
    """What a model's forward pass takes. Labels are already shifted: `labels[:, t]` follows `inputs[:, t]`."""

    inputs: Tensor  # (batch, time)
    labels: Tensor  # (batch, time)
    # Only for packed rows:
    positions: Tensor | None = None  # (batch, time), each within its own sequence
    packed: Tensor | None = None  # (batch, time + 1), on the host, so that a step can be laid out without a sync
    # Only with replay: a distribution to learn in place of the label, where its probabilities are not all 0.
    soft_labels: Tensor | None = None  # (batch, time, k)
    probabilities: Tensor | None = None  # (batch, time, k); what they lack of 1 belongs to all other tokens

    @classmethod
    def from_rows(cls, rows: Tensor) -> Self:
        """Next-token prediction on `rows` (batch, time + 1)."""
        return cls(rows[:, :-1], rows[:, 1:])

    @classmethod
    def from_packed(cls, rows: Tensor, on_host: Tensor | None = None) -> Self:
        """From int64 `rows` (batch, time + 1) of packed conversations. Without a copy `on_host` it waits for one."""
        ids, time = rows & ID_MASK, torch.arange(rows.size(1) - 1, device=rows.device)
        labels = torch.where(rows[:, 1:] & LABEL > 0, ids[:, 1:], IGNORED)
        sequence_starts = torch.where(rows[:, :-1] & FIRST > 0, time, 0).cummax(dim=1).values
        return cls(ids[:, :-1], labels, time - sequence_starts, rows.cpu() if on_host is None else on_host)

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


def packed_mask(positions: Tensor, start: int = 0) -> Tensor:
    """(batch, 1, new, time): each token from `start` on attends to itself and the earlier ones of its sequence."""
    time = torch.arange(positions.size(1), device=positions.device)
    distance = time[start:, None] - time
    return ((distance >= 0) & (distance <= positions[:, start:, None]))[:, None]


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """The host does not wait for the copy."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def positions_of(is_real: Tensor) -> Tensor:
    """Padding does not count. On the left, each entry of it is thus a sequence of its own."""
    return (is_real.cumsum(dim=1) - 1).clamp(min=0)


class LanguageModel(nn.Module, ABC):
    weights_file = WEIGHTS  # the name under which a checkpoint keeps what `save_weights` writes
    adapter: Config | None = None  # the contents of adapter_config.json, if only an adapter is trained
    pads_anywhere = False  # `next_logits` takes padding inside a row too, and not only on its left

    @abstractmethod
    def forward(self, batch: Batch, *, per_token: bool = False) -> Tensor:
        """The loss summed over the labels that are not ignored. `per_token`, that of each label of packed rows."""

    @abstractmethod
    def next_logits(self, tokens: Tensor, cache: Any = None, is_real: Tensor | None = None) -> tuple[Tensor, Any]:
        """Logits for the token after `tokens` (batch, time), and the cache to pass with that token.

        `is_real` is false at padding. It covers the cached tokens too.
        """

    @abstractmethod
    def select_rows(self, cache: Any, rows: Tensor) -> Any:
        """The cache of those rows of the batch. The old one cannot be used afterwards."""

    @abstractmethod
    def logits_at(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Logits (count, vocabulary) after those of `tokens` (batch, time) that `mask` picks.

        With the mask on the host, the count is known without waiting for the device.
        """

    @abstractmethod
    def compile_training(self, compiler: Compiler) -> None:
        """Have training steps run compiled. Evaluation and sampling stay eager: their shapes vary."""

    @abstractmethod
    def checkpoint_activations(self) -> None:
        """Keep only each block's input, and compute the block again in the backward pass. Call it after compiling."""

    @abstractmethod
    def embedding_and_head(self) -> tuple[list[nn.Parameter], nn.Parameter]:
        """The lookup tables, and the output matrix, which may be one of them."""

    @abstractmethod
    def save_weights(self, path: Path) -> None:
        """Write the `trainable_state` as a safetensors file, under the names that `transformers` expects."""

    def lay_out_for_training(self, *, compiled: bool, spare_bytes: int) -> None:
        """Call it once the weights are on their device, and before compiling. They must not move afterwards,
        nor the frozen ones change.

        Up to `spare_bytes` of the host's memory may be spent on speed.
        """

    def sparse_table(self) -> nn.Parameter | None:
        """A lookup table whose gradient is sparse. A step reads and updates only the rows that its tokens use."""
        return None

    def base(self) -> AbstractContextManager[Any]:
        """Inside this context a model with an adapter computes as its base model does."""
        raise UserError("Every weight of this model was trained, so it holds no base model.")

    def merged(self) -> "LanguageModel":
        """The same function at the least cost. This one can neither train nor be its base afterwards."""
        return self


def trainable_state(module: nn.Module) -> dict[str, Tensor]:
    """A CPU copy of the state dict, without frozen parameters and without the second name of a tied one."""
    trainable = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    left_out = dict(module.named_parameters(remove_duplicate=False)).keys() - trainable
    return {name: x.to("cpu", copy=True) for name, x in module.state_dict().items() if name not in left_out}
