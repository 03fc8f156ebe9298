"""Evaluation: a model's loss on held-out rows, and the text that it writes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from nanogpt.config.settings import Precision, Sampling
from nanogpt.data.tasks.task import Prompt
from nanogpt.model.batch import Batch
from nanogpt.model.interface import LanguageModel
from nanogpt.model.sampling import generate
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


def spread(rows: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` of the rows, evenly spread."""
    return rows if limit >= len(rows) else rows[np.arange(limit) * len(rows) // limit]


def summed_loss(model: LanguageModel, rows: np.ndarray, micro_batch: int, *, packed: bool = False) -> tuple[float, int]:
    """The loss summed over the labels of `rows`, and their number."""
    as_batch, tensor = Batch.from_packed if packed else Batch.from_rows, torch.as_tensor(rows, dtype=torch.int64)
    on_host, on_device = as_batch(tensor), as_batch(tensor.to(next(model.parameters()).device))
    batch = on_device._replace(inputs=on_device.inputs.clamp(min=0), label_counts=on_host.label_counts)
    losses = [model(*part) for part in batch.split(micro_batch)]
    return math.fsum(torch.stack(losses).tolist()), int(on_host.label_count())
