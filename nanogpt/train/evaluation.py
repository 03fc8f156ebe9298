"""Evaluation: a model's loss on held-out text, and its samples."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nanogpt.config.sampling import Sampling
from nanogpt.config.settings import Precision
from nanogpt.data.chat.packing import pack
from nanogpt.data.chat.template import ChatTemplate, Rendered
from nanogpt.data.chat.thoughts import without_empty_thought
from nanogpt.data.readers.records import Message
from nanogpt.data.tokenizer import Tokenizer, Tokens
from nanogpt.errors import UserError
from nanogpt.model.batch import IGNORED, Batch
from nanogpt.model.interface import LanguageModel
from nanogpt.model.sampling import generate
from nanogpt.store.record import bits_per_byte, perplexity
from nanogpt.train.hardware import autocast


@dataclass(frozen=True)
class Score:
    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int


@contextmanager
def evaluating(model: LanguageModel, precision: Precision) -> Iterator[None]:
    model.eval()
    try:
        with torch.no_grad(), autocast(next(model.parameters()).device, precision):
            yield
    finally:
        model.train()


def continuation(
    model: LanguageModel, tokenizer: Tokenizer, text: str, sampling: Sampling, context: int, precision: Precision
) -> Iterator[str]:
    prompt = tokenizer.prompt(text)
    with evaluating(model, precision):
        ids = generate(model, prompt, sampling, context=context, vocabulary=tokenizer.size, stop=tokenizer.stop_ids)
        yield from tokenizer.continuation(prompt, ids)


def reply(
    model: LanguageModel,
    template: ChatTemplate,
    messages: Sequence[Message],
    sampling: Sampling,
    context: int,
    precision: Precision,
) -> Iterator[str]:
    """The assistant's next answer, piece by piece."""
    prompt, tokenizer = template.prompt(messages), template.tokenizer
    with evaluating(model, precision):
        ids = generate(model, prompt, sampling, context=context, vocabulary=tokenizer.size, stop=template.stop_ids())
        yield from without_empty_thought(tokenizer.continuation(prompt, ids), is_open=template.is_open)


def rows_of(tokens: Tokens, context: int, limit: int | None = None) -> Tensor:
    """Rows of context + 1 in which every token but the first is a label once; or `limit` of them, evenly spread."""
    count = -(-(len(tokens) - 1) // context)
    padded = np.full(count * context + 1, IGNORED, np.int64)
    padded[: len(tokens)] = tokens
    return spread(torch.from_numpy(padded).unfold(0, context + 1, context), limit)


def spread(rows: Tensor, limit: int | None) -> Tensor:
    """At most `limit` of the rows, evenly spread."""
    count = len(rows)
    return rows if limit is None or limit >= count else rows[torch.arange(limit) * count // limit]


def summed_loss(model: LanguageModel, rows: Tensor, micro_batch: int, *, packed: bool = False) -> tuple[float, int]:
    """The loss summed over the labels of `rows`, and their number."""
    as_batch = Batch.from_packed if packed else Batch.from_rows
    on_host, on_device = as_batch(rows), as_batch(rows.to(next(model.parameters()).device))
    batch = on_device._replace(inputs=on_device.inputs.clamp(min=0), label_counts=on_host.label_counts)
    losses = [model(*part) for part in batch.split(micro_batch)]
    return math.fsum(torch.stack(losses).tolist()), int(on_host.label_count())


def score(model: LanguageModel, pieces: Iterable[tuple[Tokens, float]], context: int, micro_batch: int) -> Score:
    """`pieces` are consecutive tokens, each with its bytes of text. The first token is not predicted."""
    nats, tokens, size = 0.0, 0, 0.0
    for rows, piece_bytes in _batches(pieces, context, micro_batch):
        loss, count = summed_loss(model, rows, micro_batch) if len(rows) else (0.0, 0)
        nats, tokens, size = nats + loss, tokens + count, size + piece_bytes
    loss = nats / tokens
    return Score(loss, perplexity(loss), bits_per_byte(loss, size / tokens), tokens, round(size))


def score_chat(model: LanguageModel, conversations: Iterable[Rendered], context: int, micro_batch: int) -> Score:
    """Over the assistant's tokens and bytes."""
    nats, tokens, size = 0.0, 0, 0
    remaining = iter(conversations)
    while group := list(itertools.islice(remaining, 1024)):
        rows = torch.from_numpy(pack(group, context + 1).astype(np.int64))
        loss, count = summed_loss(model, rows, micro_batch, packed=True)
        nats, tokens, size = nats + loss, tokens + count, size + sum(each.label_bytes for each in group)
    if not tokens:
        raise UserError(f"No conversation fits the context of {context:,} tokens, so there is nothing to score.")
    loss = nats / tokens
    return Score(loss, perplexity(loss), bits_per_byte(loss, size / tokens), tokens, size)


def _batches(pieces: Iterable[tuple[Tokens, float]], context: int, micro_batch: int) -> Iterator[tuple[Tensor, float]]:
    buffer, size, batch = np.empty(0, np.uint32), 0.0, context * micro_batch
    for tokens, piece_bytes in pieces:
        buffer, size = np.concatenate((buffer, tokens)), size + piece_bytes
        if whole := max(0, len(buffer) - 1) // batch * batch:
            yield rows_of(buffer[: whole + 1], context), size
            buffer, size = buffer[whole:], 0.0
    yield rows_of(buffer, context) if len(buffer) > 1 else torch.empty(0), size
