"""Speed and quality: the models run in interleaved rounds, so that drift in the device affects all alike."""

import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nanogpt.config.settings import Settings
from nanogpt.data.corpus import Corpus, Cursor
from nanogpt.data.readers import Piece
from nanogpt.data.split import validation_text, validation_tokens
from nanogpt.data.stream import Span, token_stream
from nanogpt.data.tasks.text import rows_of
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import Notify
from nanogpt.io.terminal import hide_library_warnings
from nanogpt.model.interface import LanguageModel
from nanogpt.runner.create import Draft
from nanogpt.store.record import Execution, bits_per_byte
from nanogpt.train import hardware
from nanogpt.train.evaluation import evaluating, summed_loss
from nanogpt_benchmarks.models import GPT2, OURS, BenchConfig, BenchModel

ROUND_SECONDS = 1.0
MAX_LR_TRIALS = 6  # for each baseline


def summarize(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def machine(execution: Execution) -> dict[str, Any]:
    return {"torch": torch.__version__, "threads": torch.get_num_threads()} | execution.model_dump()


@dataclass(frozen=True)
class BenchData:
    """The benchmark's data as one tokenizer reads it."""

    corpus: Corpus
    held_out: Sequence[Span]
    validation: Sequence[Piece]
    tokenizer: Tokenizer

    @classmethod
    def of(cls, new: Draft) -> Self:
        corpus, data = new.survey.stats.corpus, new.record.data
        return cls(
            corpus, data.held_out, validation_text(corpus, data.validation, data.held_out), new.measure.tokenizer
        )

    def batches(self, settings: Settings, steps: int) -> Tensor:
        shape = (steps, settings.batch_size, settings.context + 1)
        stream = token_stream(self.corpus, self.tokenizer, self.held_out, settings.seed, shape[2], Cursor())
        parts: list[np.ndarray] = []
        while sum(map(len, parts)) < math.prod(shape):
            parts.append(next(stream)[1])
        tokens = np.concatenate(parts)[: math.prod(shape)].astype(np.int32)
        return torch.from_numpy(tokens).view(shape)

    def bits_per_byte(self, model: LanguageModel, settings: Settings, execution: Execution) -> float:
        tokens, bytes_per_token = validation_tokens(self.validation, self.tokenizer)
        with evaluating(model, execution.dtype):
            nats, count = summed_loss(model, rows_of(tokens, settings.context), execution.micro_batch)
        return bits_per_byte(nats / count, bytes_per_token)


def take_steps(bench_model: BenchModel, batches: Tensor, steps: range, total_steps: int) -> float:
    """Returns the seconds that they took."""
    device = bench_model.cfg.device
    batches = batches.to(device.torch)
    hardware.synchronize(device)
    began = time.perf_counter()
    for step in steps:
        bench_model.step(batches[step % len(batches)].long(), step, total_steps)
    hardware.synchronize(device)
    return time.perf_counter() - began


def step_seconds(
    configs: Sequence[BenchConfig], texts: Mapping[str, BenchData], rounds: int, say: Notify
) -> dict[str, list[float]]:
    """For each model, the seconds that a step took in each round.

    Each has a process of its own. In a shared one, what each does to the allocator changes the others' speed.
    """
    with ExitStack() as stack:
        processes = {cfg.name: stack.enter_context(new_process()) for cfg in configs}
        for cfg in configs:
            say(f"Warming up {cfg.name}")
            processes[cfg.name].submit(_warm_up, cfg, texts[cfg.name].batches(cfg.settings, 8).numpy()).result()
        times: dict[str, list[float]] = {name: [] for name in processes}
        for _, name in itertools.product(range(rounds), processes):
            times[name].append(processes[name].submit(_time_round).result())
    return times


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hide_library_warnings)


_worker_state: tuple[BenchModel, Tensor, int]  # in a model's process: it, its batches, and the steps in a round


def _warm_up(cfg: BenchConfig, tokens: np.ndarray) -> None:
    global _worker_state
    bench_model, batches = cfg.build(), torch.from_numpy(tokens)
    take_steps(bench_model, batches, range(2), 10**6)
    _worker_state = (
        bench_model,
        batches,
        math.ceil(2 * ROUND_SECONDS / take_steps(bench_model, batches, range(2), 10**6)),
    )


def _time_round() -> float:
    bench_model, batches, steps = _worker_state
    return take_steps(bench_model, batches, range(steps), 10**6) / steps


def train_and_score(cfg: BenchConfig, text: BenchData, steps: int) -> float:
    """The bits per byte of a whole run of `steps`, with its schedule fitted to them."""
    bench_model = cfg.build()
    take_steps(bench_model, text.batches(cfg.settings, steps), range(steps), steps)
    return text.bits_per_byte(bench_model.model, cfg.settings, cfg.execution)


def quality(
    configs: Sequence[BenchConfig],
    texts: Mapping[str, BenchData],
    step: Mapping[str, float],
    seconds: float,
    say: Notify,
) -> dict[str, Any]:
    """Time is steps × the median step of the interleaved rounds. Each baseline gets its best learning rate."""
    results: dict[str, Any] = {}
    for cfg in configs:
        steps = max(1, round(seconds / step[cfg.name]))
        scores: dict[float, float] = {}
        lr: float | None = cfg.settings.lr
        while lr:
            say(f"Training {cfg.name} for {steps:,} steps at a rate of {lr:.2g}")
            scores[lr] = train_and_score(replace(cfg, settings=cfg.settings.changed(lr=lr)), texts[cfg.name], steps)
            lr = None if cfg.name == OURS else next_lr(scores)
        best = min(scores, key=scores.__getitem__)
        results[cfg.name] = {
            "steps": steps,
            "lr": best,
            "bits_per_byte": scores[best],
            "by_rate": sorted(scores.items()),
        }

    ours = next(cfg for cfg in configs if cfg.name == OURS)
    curve = {results[OURS]["steps"]: results[OURS]["bits_per_byte"]}
    while min(curve) > 1 and curve[min(curve)] < results[GPT2]["bits_per_byte"]:
        steps = min(curve) // 2
        say(f"Training ours for {steps:,} steps")
        curve[steps] = train_and_score(ours, texts[OURS], steps)
    results[OURS]["by_steps"] = sorted(curve.items())
    for cfg in configs:
        if cfg is not ours:
            needed = steps_to_reach(curve, results[cfg.name]["bits_per_byte"])
            theirs = results[cfg.name]["steps"] * step[cfg.name]
            results[cfg.name]["ours_sooner"] = needed and theirs / (needed * step[OURS])
    return results


def next_lr(scores: Mapping[float, float]) -> float | None:
    """The next learning rate to try, until the best so far has beaten both its half and its double."""
    best = min(scores, key=scores.__getitem__)
    untried = [rate for rate in (2 * best, best / 2) if rate not in scores]
    return untried[0] if untried and len(scores) < MAX_LR_TRIALS else None


def steps_to_reach(curve: Mapping[int, float], goal: float) -> float | None:
    """Between the two whole runs that lie either side of `goal`, on a logarithmic scale. None if there are none."""
    for (few, high), (many, low) in itertools.pairwise(sorted(curve.items())):
        if low <= goal < high:
            return few * (many / few) ** ((high - goal) / (high - low))
    return None
