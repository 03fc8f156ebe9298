"""A chunk's batches. All their tokens move to the device at once, so that no step waits for the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from nanogpt.data.chat.packing import SLOT
from nanogpt.data.corpus import Cursor
from nanogpt.model.interface import Batch
from nanogpt.store.record import Record
from nanogpt.train.distributed import World


@dataclass(frozen=True)
class Window:
    """A file of prepared tokens."""

    path: Path
    cursor: Cursor  # of its first token
    start: int  # that token's position in the run's whole stream
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length

    def cursor_at(self, position: int) -> Cursor:
        return self.cursor._replace(offset=self.cursor.offset + position - self.start)


class _Replay:
    def __init__(self, tokens: torch.Tensor, table: np.ndarray, device: torch.device) -> None:
        """Fills the slots of `tokens`, which are on the host, from the `table`."""
        table = np.append(table, np.zeros(1, table.dtype))  # for every token that is no slot
        entries, base = torch.tensor(table["entry"].view(np.int32).copy()), table["base"]
        slots = torch.where(tokens & SLOT > 0, tokens & (SLOT - 1), -1)
        tokens.copy_(torch.where(slots < 0, tokens, entries[slots]))
        columns = slots.numpy(), base["tokens"].astype(np.int64), base["probabilities"]
        self.slots, self.soft_labels, self.probabilities = (torch.tensor(x.copy(), device=device) for x in columns)

    def with_soft_labels(self, batch: Batch, index: int) -> Batch:
        slots = self.slots[index, :, 1:]
        return batch._replace(soft_labels=self.soft_labels[slots], probabilities=self.probabilities[slots])


class Batches:
    def __init__(
        self,
        windows: Sequence[Window],
        token_bytes: int,
        steps: int,
        record: Record,
        device: torch.device,
        world: World,
        replay: np.ndarray | None = None,
    ) -> None:
        shape = (steps, record.settings.rows_per_step, record.settings.context + 1)
        self._windows, self._first_step, self._step_tokens = windows, record.step, math.prod(shape[1:])
        self._mask = 2 ** (8 * token_bytes) - 1  # tokens stay as narrow as on disk, in torch's signed integers
        dtype = f"i{token_bytes}"
        home = "cpu" if record.task.is_packed else device  # packed rows are laid out on the host, so it keeps a copy
        tokens = torch.empty(shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, device=home)
        flat, start = tokens.view(-1), record.step * self._step_tokens
        for window in windows if world.is_main else ():
            low, high = max(window.start, start), min(window.end, start + len(flat))
            if low < high:
                ids = np.fromfile(window.path, dtype, high - low, offset=(low - window.start) * token_bytes)
                flat[low - start : high - start] = torch.from_numpy(ids)
        self._on_host = world.broadcast_object(tokens) if record.task.is_packed else None
        if self._on_host is None:
            world.broadcast(tokens)
        else:
            tokens = self._on_host
        self._replay = None if replay is None else _Replay(tokens, replay, device)
        self._tokens = tokens.to(device)

    def __getitem__(self, step: int) -> Batch:
        index = step - self._first_step
        rows = self._tokens[index].long() & self._mask
        if self._on_host is None:
            return Batch.from_rows(rows)
        batch = Batch.from_packed(rows, self._on_host[index].long() & self._mask)
        return self._replay.with_soft_labels(batch, index) if self._replay else batch

    def cursor_after(self, steps: int) -> Cursor:
        position = steps * self._step_tokens
        return next(window for window in self._windows if window.start < position <= window.end).cursor_at(position)
