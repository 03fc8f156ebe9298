"""The processes that share a run under `torchrun`. Only rank 0 reads data, makes decisions and saves."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def broadcast_object(self, value: T | None) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return cast(T, box[0])

    def receive(self) -> Any:
        """On the other ranks: what the main rank passes to `broadcast_object`."""
        return self.broadcast_object(None)

    def broadcast(self, *tensors: Tensor) -> None:
        """Overwrite each tensor with rank 0's."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor.view(-1).view(torch.uint8), src=0)

    def mean(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor.div_(self.size))
        return tensor

    def sparse_mean(self, parts: list[Tensor]) -> Tensor:
        """The mean over the ranks of the sum of `parts`, uncoalesced. Every rank must have as many entries."""
        if self.size == len(parts) == 1:
            return parts[0]
        rows = self._concatenated([part._indices()[0] for part in parts])
        values = self._concatenated([part._values() for part in parts]).div_(self.size)
        return torch.sparse_coo_tensor(rows[None], values, parts[0].shape, check_invariants=False)

    def _concatenated(self, parts: list[Tensor]) -> Tensor:
        mine = torch.cat(parts)
        if self.size == 1:
            return mine
        everyones = mine.new_empty(self.size, *mine.shape)
        dist.all_gather(list(everyones), mine)
        return everyones.flatten(0, 1)


SINGLE_PROCESS = World()


@contextmanager
def init_distributed() -> Iterator[World]:
    """Join the process group that `torchrun` describes in the environment, if any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_PROCESS
        return
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    if torch.xpu.is_available():
        backend = "cpu:gloo,xpu:xccl"
    dist.init_process_group(backend, timeout=timedelta(hours=6))  # the others wait while rank 0 reads data
    yield World(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", 0)))
    dist.destroy_process_group()
