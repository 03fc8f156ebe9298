"""What runs in ZeroGPU's worker, a fork of the app, around the chunk."""

import multiprocessing
import os
import time
from typing import Any

from nanogpt.backends.zerogpu.unpatch import prepare_worker
from nanogpt.store import lock
from nanogpt.store.live import ChunkReport
from nanogpt.train import stoppable
from nanogpt.train.chunk import run_chunk
from nanogpt.train.request import ChunkRequest

_EXIT_SECONDS = 10  # for the driver to free a killed worker's context

_forked_at: list[float] = []
os.register_at_fork(after_in_child=lambda: _forked_at.append(time.monotonic()))


def run_in_worker(request: ChunkRequest) -> ChunkReport:
    is_worker = multiprocessing.current_process().daemon  # off ZeroGPU, this is the app's own process
    if is_worker and _is_abandoned(request):
        return _LastReport(id=request.id, began=time.monotonic(), ended=True)
    prepare_worker()
    granted = _forked_at[-1] if _forked_at else None  # a new worker has been on the clock since its fork
    _forked_at.clear()
    report = run_chunk(request, forked_at=granted)
    may_be_broken = report.failure or report.fell_back_to_eager  # its CUDA context, or its compiler
    if is_worker and (may_be_broken or stoppable.is_compiler_running()):
        return _LastReport(**dict(report))
    return report


def _is_abandoned(request: ChunkRequest) -> bool:
    holder = lock.holder(request.run)
    return request.run.live.stop_requested() or holder is None or holder.start_id != request.start_id


class _LastReport(ChunkReport):
    """A report that ends its worker when the parent unpickles it.

    `spaces` releases a worker that raises or exits as failed, which may be charged, and reuses one that returns if it
    is still alive. It unpickles the result just before the release. So the call succeeds, the worker is not reused,
    and a compile that Stop left behind has ended before the GPU is given back.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _end_worker, (os.getpid(), ChunkReport(**dict(self)))


def _end_worker(pid: int, report: ChunkReport) -> ChunkReport:
    for worker in multiprocessing.active_children():
        if worker.pid == pid:
            worker.kill()
            worker.join(_EXIT_SECONDS)
    return report
