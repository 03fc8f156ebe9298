"""Scores a run, and another model beside it, on the same text. Always in fp32, so that devices agree."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from nanogpt.config.settings import Settings
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers import Piece, ReadOptions
from nanogpt.data.resolve import resolve_source
from nanogpt.data.shards import joined
from nanogpt.data.tasks import Task, task_of
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import Notify, UserError
from nanogpt.hub.pretrained import Pretrained, load_pretrained
from nanogpt.model.folder import load_model
from nanogpt.model.interface import LanguageModel
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import Record, bits_per_byte, perplexity
from nanogpt.store.run import RunFolder
from nanogpt.store.validation import check_validation, read_validation
from nanogpt.train import estimates, hardware
from nanogpt.train.evaluation import evaluating, summed_loss

TEXT_CONTEXT, PACKED_CONTEXT = 1024, 2048  # at most, for a model that is no run
_MOST_ROWS = 64  # in a micro-batch


@dataclass(frozen=True)
class Score:
    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int

    @classmethod
    def of(cls, nats: float, tokens: int, size: float) -> Self:
        loss = nats / tokens
        return cls(loss, perplexity(loss), bits_per_byte(loss, size / tokens), tokens, round(size))


class _Scorer:
    def __init__(self, model: LanguageModel, task: Task, shape: Settings, device: hardware.Device) -> None:
        self.model, self.task = model.to(device.torch), task
        self.micro_batch = estimates.max_micro_batch(shape, 0, device.kind, device.memory, _MOST_ROWS)

    @classmethod
    def of(cls, pretrained: Pretrained, task: type[Task], context: int, device: hardware.Device) -> Self:
        """Packed rows get the run's `context`, so that both models leave out the same examples."""
        pretrained = pretrained.for_task(task)
        context = min(pretrained.max_context, context if task.is_packed else TEXT_CONTEXT)
        shape = Settings.model_construct(**pretrained.shape, context=context)
        return cls(pretrained.load().model, task(pretrained.tokenizer, context), shape, device)

    def summed_loss(self, rows: np.ndarray) -> tuple[float, int]:
        with evaluating(self.model, "fp32"):
            return summed_loss(self.model, rows, self.micro_batch, packed=self.task.is_packed) if len(rows) else (0, 0)

    def score(self, text: Iterable[Piece], notify: Notify) -> Score:
        nats, tokens, size = 0.0, 0, 0.0
        for rows, label_bytes in self.task.rows_to_score(text, self.micro_batch, notify):
            loss, count = self.summed_loss(rows)
            nats, tokens, size = nats + loss, tokens + count, size + label_bytes
        if not tokens:
            raise UserError(
                f"None of it fits the context of {self.task.context:,} tokens, so there is nothing to score."
            )
        return Score.of(nats, tokens, size)


def score_run(
    run: RunFolder,
    checkpoint: Checkpoint,
    notify: Notify,
    *,
    data: str | None = None,
    against: str | None = None,
    best: bool = False,
    device: str | None = None,
) -> tuple[Score, Score | None]:
    """On all of `data`, or else on the run's validation text."""
    record, target = checkpoint.record, hardware.pick(device or "auto")
    pretrained = load_pretrained(against, home=run.folder.parent) if against else None
    with tempfile.TemporaryDirectory() as folder:
        corpus = _corpus(data, record, Path(folder), notify) if data else None
        task = checkpoint.task(task_of(corpus.source) if corpus else None)
        scorer = _Scorer(load_model(checkpoint.model_folder(best=best)), task, record.settings, target)
        if corpus:
            ours, text = scorer.score(corpus.pieces(), notify), corpus.pieces()
        else:
            check_validation(run, checkpoint)
            arrays = read_validation(run)
            nats, tokens = scorer.summed_loss(task.validation_rows(arrays))
            ours = Score.of(nats, tokens, tokens * record.data.bytes_per_token)
            text = iter(task.validation_text(arrays))
        if pretrained is None:
            return ours, None
        del scorer  # one model in memory at a time
        theirs = _Scorer.of(pretrained, type(task), task.context, target)
        return ours, theirs.score(_decoded(text, task.tokenizer), notify)


def score_model(name: str, data: str, notify: Notify, *, device: str | None = None) -> Score:
    """A folder or a Hub model, on all of `data`."""
    pretrained, target = load_pretrained(name), hardware.pick(device or "auto")
    with tempfile.TemporaryDirectory() as folder:
        source, _ = resolve_source(data, ReadOptions(notify=notify), Path(folder) / "train.parquet")
        scorer = _Scorer.of(pretrained, task_of(source), PACKED_CONTEXT, target)
        return scorer.score(Corpus(source, Path(folder)).pieces(), notify)


def _corpus(name: str, record: Record, folder: Path, notify: Notify) -> Corpus:
    """The run's columns of conversations are tried first, and its text column only if the source needs it."""
    plain = ReadOptions(notify=notify, for_assistant=record.task.takes_messages)
    own = ReadOptions.from_settings(record.settings.model_dump(), notify)
    first, second = (own, replace(plain, encoding=own.encoding)) if own.chat else (plain, own)
    try:
        source, _ = resolve_source(name, first, folder / "train.parquet")
    except UserError:
        if not (own.column or own.encoding or own.chat or own.sheet):
            raise
        source, _ = resolve_source(name, second, folder / "train.parquet")
    return Corpus(source, folder)


def _decoded(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[Piece]:
    """Our token ids mean nothing to another model."""
    for is_text, group in itertools.groupby(pieces, lambda piece: isinstance(piece.content, str)):
        yield from group if is_text else (Piece(tokenizer.decode(map(int, ids)), ends) for ids, ends in joined(group))
