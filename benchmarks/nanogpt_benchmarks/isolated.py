"""Measurements that need a process of their own: peak memory, and chunks in fresh forks."""

import gc
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar, get_args

import torch

from nanogpt.backends.events import Controls, Ended, TrainRequest
from nanogpt.backends.local import Backend
from nanogpt.config.settings import DeviceKind, Overrides
from nanogpt.errors import UserError
from nanogpt.runner.training import train
from nanogpt.store.live import Report, Section
from nanogpt.store.run import RunFolder
from nanogpt.train import hardware
from nanogpt.train.chunk import Chunk
from nanogpt.train.job import Job
from nanogpt_benchmarks.compare import new_process, summarize, take_steps
from nanogpt_benchmarks.drafts import full_size_draft, save_draft
from nanogpt_benchmarks.models import BenchConfig

T = TypeVar("T")
PHASES: tuple[Section, ...] = get_args(Section)


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with new_process() as process:
        return process.submit(function, *arguments).result()


def step_memory(cfg: BenchConfig) -> int | None:
    """Bytes at a step's peak, with the weights, gradients and optimizer, less the libraries and the compiler."""
    settings = cfg.settings
    batches = torch.randint(settings.vocab_size, (1, settings.batch_size, settings.context + 1))
    if cfg.device.backend == "MPS" or (cfg.device.kind == "cpu" and sys.platform != "linux"):
        return None
    take_steps(cfg.build(), batches, range(2), 10)  # loads and compiles all there is to
    if cfg.device.kind == "gpu":
        gc.collect()
        torch.get_device_module(cfg.device.torch).reset_peak_memory_stats()
        take_steps(cfg.build(), batches, range(3), 10)
        return hardware.peak_memory(cfg.device)
    before = _reset_resident_peak()
    take_steps(cfg.build(), batches, range(3), 10)
    return resident("VmHWM") - before


def _reset_resident_peak() -> int:
    gc.collect()
    hardware.give_back_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


class _ForkingBackend(Backend):
    """As on ZeroGPU, the parent never touches the device."""

    def kind(self, device: str) -> DeviceKind:
        return "cpu" if device == "cpu" else "gpu"


def chunk_phases(overrides: Overrides, folder: Path, seconds: float, step_seconds: float, count: int) -> dict[str, Any]:
    """The real loop, each chunk in a fresh fork. The first starts with an empty compiler cache."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiler")
    run, gaps, returned = RunFolder(folder / "run"), [], 0.0
    chunks: list[dict[str, float]] = []

    def call(request: Job) -> Report:
        nonlocal returned
        assert isinstance(request, Chunk)
        began = monotonic()
        gaps.append(began - returned)
        request = replace(request, seconds=seconds) if chunks else replace(request, steps=min(request.steps, 10))
        worker = multiprocessing.get_context("fork").Process(target=_work, args=(request, began), daemon=True)
        worker.start()
        while not (report := run.live.report.read()) or report.id != request.id or not report.ended:
            worker.join(0.02)
            if worker.exitcode and not (report and report.ended):
                raise UserError(f"The benchmark's worker died with code {worker.exitcode}.")
        returned = monotonic()
        chunks.append({"held": returned - began} | {phase: report.seconds.get(phase, 0.0) for phase in PHASES})
        if len(chunks) > count:
            run.live.request_stop()
        return report

    controls = Controls(steps_per_request=round(1.5 * seconds / step_seconds) + 1)
    save_draft(run, full_size_draft({**overrides, "steps": 10**6}, _ForkingBackend(call), run.data, lambda _: None))
    *_, ending = train(TrainRequest(run), _ForkingBackend(call), controls)
    if not isinstance(ending, Ended) or ending.state == "failed":
        raise UserError(getattr(ending, "message", ""))
    cold, *warm = chunks
    return {
        "cold": cold,
        "warm": {key: summarize([chunk[key] for chunk in warm]) for key in cold},
        "step_share": summarize([chunk["steps"] / chunk["held"] for chunk in warm]),
        "seconds_between_chunks": summarize(gaps[1:]),
    }


def _work(request: Chunk, began: float) -> None:
    with ThreadPoolExecutor(1) as pool:  # off the main thread, whose OpenMP pool did not survive the fork
        pool.submit(request.execute, forked_at=began).result()
