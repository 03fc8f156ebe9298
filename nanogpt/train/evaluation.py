"""Evaluation: a model's loss on held-out rows, and the text that it writes."""

import math
import secrets
from collections.abc import Container, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from nanogpt.config.settings import Precision, Sampling
from nanogpt.data.tasks.task import Prompt
from nanogpt.model.interface import Batch, LanguageModel
from nanogpt.train.hardware import autocast


@contextmanager
def evaluating(model: LanguageModel, precision: Precision) -> Iterator[None]:
    model.eval()
    try:
        with torch.no_grad(), autocast(next(model.parameters()).device, precision):
            yield
    finally:
        model.train()


def written(
    model: LanguageModel, prompt: Prompt, sampling: Sampling, context: int, precision: Precision
) -> Iterator[str]:
    """What the model writes after `prompt`, piece by piece."""
    with evaluating(model, precision):
        limits = {"context": context, "vocabulary": prompt.vocabulary}
        yield from prompt.decode(generate(model, prompt.ids, sampling, stop=prompt.stop_ids, **limits))


@torch.no_grad()
def generate(
    model: LanguageModel, prompt: list[int], sampling: Sampling, *, context: int, vocabulary: int, stop: Container[int]
) -> Iterator[int]:
    """The ids that follow `prompt`, up to an id in `stop`. A model may have more outputs than its `vocabulary`."""
    device = next(model.parameters()).device
    seed = secrets.randbits(32) if sampling.seed is None else sampling.seed
    generator = torch.Generator().manual_seed(seed)  # not the global one, which training uses
    window = prompt[-context:]
    uncached, cache = window, None
    for _ in range(sampling.max_tokens):
        logits, cache = model.next_logits(torch.tensor([uncached], device=device), cache)
        token = choose(logits[0, :vocabulary].cpu(), sampling, generator)
        if token in stop:
            return
        yield token
        window, uncached = [*window, token], [token]
        if len(window) > context:  # the cache is full: start a new one from the later half
            window = window[-(context // 2) :]
            uncached, cache = window, None


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    logits, tokens = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    probs = ((logits - logits[0]).double() / sampling.temperature).softmax(dim=0)
    probs[1:][probs.cumsum(dim=0)[:-1] >= sampling.top_p] = 0
    return int(tokens[torch.multinomial(probs, 1, generator=generator)])


def spread(rows: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` of the rows, evenly spread."""
    return rows if limit >= len(rows) else rows[np.arange(limit) * len(rows) // limit]


def summed_loss(model: LanguageModel, rows: np.ndarray, micro_batch: int, *, packed: bool = False) -> tuple[float, int]:
    """The loss summed over the labels of `rows`, and their number."""
    as_batch, tensor = Batch.from_packed if packed else Batch.from_rows, torch.as_tensor(rows, dtype=torch.int64)
    on_host, on_device = as_batch(tensor), as_batch(tensor.to(next(model.parameters()).device))
    batch = on_device._replace(inputs=on_device.inputs.clamp(min=0), packed=on_host.packed)
    losses = [model(part) for part in batch.split(micro_batch)]
    return math.fsum(torch.stack(losses).tolist()), int(on_host.label_count())
