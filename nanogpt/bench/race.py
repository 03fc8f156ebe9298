"""Speed and quality: contenders take turns on one device, so that its moods touch all alike."""

import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanogpt.bench.contenders import GPT2, OURS, Contender, Entry
from nanogpt.data.corpus import Corpus
from nanogpt.data.order import Cursor
from nanogpt.data.readers import Piece
from nanogpt.data.split import validation_tokens
from nanogpt.data.stream import Span, token_stream
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.store.record import bits_per_byte
from nanogpt.text_files import Notify
from nanogpt.train import hardware
from nanogpt.train.evaluation import evaluating, rows_of, summed_loss

ROUND_SECONDS = 1.0
MOST_RATES = 6  # that a baseline is tried at


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


@dataclass(frozen=True)
class Text:
    """The benchmark's data as one tokenizer reads it."""

    corpus: Corpus
    held_out: Sequence[Span]
    validation: Sequence[Piece]
    tokenizer: Tokenizer

    def batches(self, entry: Entry, steps: int) -> Tensor:
        settings = entry.settings
        shape = (steps, settings.batch_size, settings.context + 1)
        stream = token_stream(self.corpus, self.tokenizer, self.held_out, settings.seed, shape[2], Cursor())
        parts: list[np.ndarray] = []
        while sum(map(len, parts)) < math.prod(shape):
            parts.append(next(stream)[1])
        tokens = np.concatenate(parts)[: math.prod(shape)].astype(np.int32)
        return torch.from_numpy(tokens).view(shape)

    def bits_per_byte(self, contender: Contender) -> float:
        tokens, bytes_per_token = validation_tokens(self.validation, self.tokenizer)
        execution = contender.entry.execution
        with evaluating(contender.model, execution.dtype):
            nats, count = summed_loss(
                contender.model, rows_of(tokens, contender.entry.settings.context), execution.micro_batch
            )
        return bits_per_byte(nats / count, bytes_per_token)


def take_steps(contender: Contender, batches: Tensor, steps: range, total_steps: int) -> float:
    """Returns the seconds that they took."""
    device = contender.entry.device
    batches = batches.to(device.torch)
    hardware.synchronize(device)
    began = time.perf_counter()
    for step in steps:
        contender.step(batches[step % len(batches)].long(), step, total_steps)
    hardware.synchronize(device)
    return time.perf_counter() - began


def step_seconds(
    entries: Sequence[Entry], texts: Mapping[str, Text], rounds: int, say: Notify
) -> dict[str, list[float]]:
    """For each contender, the seconds that a step took in each round.

    Each has a process of its own. In a shared one, what each does to the allocator changes the others' speed.
    """
    with ExitStack() as stack:
        processes = {entry.name: stack.enter_context(new_process()) for entry in entries}
        for entry in entries:
            say(f"Warming up {entry.name}")
            processes[entry.name].submit(_warm_up, entry, texts[entry.name].batches(entry, 8).numpy()).result()
        times: dict[str, list[float]] = {name: [] for name in processes}
        for _, name in itertools.product(range(rounds), processes):
            times[name].append(processes[name].submit(_take_turn).result())
    return times


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


_runner: tuple[Contender, Tensor, int]  # in a contender's process: it, its batches, and the steps in its turn


def _warm_up(entry: Entry, tokens: np.ndarray) -> None:
    global _runner
    contender, batches = entry.build(), torch.from_numpy(tokens)
    take_steps(contender, batches, range(2), 10**6)
    _runner = contender, batches, math.ceil(2 * ROUND_SECONDS / take_steps(contender, batches, range(2), 10**6))


def _take_turn() -> float:
    contender, batches, steps = _runner
    return take_steps(contender, batches, range(steps), 10**6) / steps


def trained(entry: Entry, text: Text, steps: int) -> float:
    """The bits per byte of a whole run of `steps`, with its schedule fitted to them."""
    contender = entry.build()
    take_steps(contender, text.batches(entry, steps), range(steps), steps)
    return text.bits_per_byte(contender)


def quality(
    entries: Sequence[Entry], texts: Mapping[str, Text], step: Mapping[str, float], seconds: float, say: Notify
) -> dict[str, Any]:
    """Time is steps × the median step of the interleaved rounds. Each baseline gets its best rate."""
    results: dict[str, Any] = {}
    for entry in entries:
        steps = max(1, round(seconds / step[entry.name]))
        scores: dict[float, float] = {}
        lr: float | None = entry.settings.lr
        while lr:
            say(f"Training {entry.name} for {steps:,} steps at a rate of {lr:.2g}")
            scores[lr] = trained(replace(entry, settings=entry.settings.changed(lr=lr)), texts[entry.name], steps)
            lr = None if entry.name == OURS else next_rate(scores)
        best = min(scores, key=scores.__getitem__)
        results[entry.name] = {
            "steps": steps,
            "lr": best,
            "bits_per_byte": scores[best],
            "by_rate": sorted(scores.items()),
        }

    ours = next(entry for entry in entries if entry.name == OURS)
    curve = {results[OURS]["steps"]: results[OURS]["bits_per_byte"]}
    while min(curve) > 1 and curve[min(curve)] < results[GPT2]["bits_per_byte"]:
        steps = min(curve) // 2
        say(f"Training ours for {steps:,} steps")
        curve[steps] = trained(ours, texts[OURS], steps)
    results[OURS]["by_steps"] = sorted(curve.items())
    for entry in entries:
        if entry is not ours:
            needed = steps_to_reach(curve, results[entry.name]["bits_per_byte"])
            theirs = results[entry.name]["steps"] * step[entry.name]
            results[entry.name]["ours_sooner"] = needed and theirs / (needed * step[OURS])
    return results


def next_rate(scores: Mapping[float, float]) -> float | None:
    """A rate to try, until the best so far has beaten both its half and its double."""
    best = min(scores, key=scores.__getitem__)
    untried = [rate for rate in (2 * best, best / 2) if rate not in scores]
    return untried[0] if untried and len(scores) < MOST_RATES else None


def steps_to_reach(curve: Mapping[int, float], goal: float) -> float | None:
    """Between the two whole runs that lie either side of `goal`, on a logarithmic scale. None if there are none."""
    for (few, high), (many, low) in itertools.pairwise(sorted(curve.items())):
        if low <= goal < high:
            return few * (many / few) ** ((high - goal) / (high - low))
    return None
