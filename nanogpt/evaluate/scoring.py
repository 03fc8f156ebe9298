"""Scores a run, and another model beside it, on the same text."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from nanogpt.config.settings import Settings
from nanogpt.data.chat.packing import Fitter
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers import Piece, ReadOptions
from nanogpt.data.readers.records import Message, conversations_in
from nanogpt.data.resolve import resolve_source
from nanogpt.data.shards import joined
from nanogpt.data.stream import measured_tokens
from nanogpt.data.tokenizer import Tokenizer, Tokens
from nanogpt.errors import UserError
from nanogpt.hub.pretrained import Pretrained, load_pretrained
from nanogpt.io.text_files import Notify
from nanogpt.model.folder import load_model
from nanogpt.model.interface import LanguageModel
from nanogpt.model.spec import new_settings
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.prompting import chat_template_for
from nanogpt.store.record import VALIDATION_FILE, Record
from nanogpt.store.run import RunFolder
from nanogpt.store.validation import check_validation, validation_conversations
from nanogpt.train import hardware
from nanogpt.train.evaluation import Score, evaluating, score, score_chat

CHAT_CONTEXT = 2048  # for a model that is no run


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
    """On all of `data`, or else on the run's validation text. Always in fp32, so that devices agree."""
    settings, tokenizer = checkpoint.record.settings, Tokenizer.load(checkpoint.folder)
    pretrained = load_pretrained(against, home=run.folder.parent) if against else None
    target = hardware.pick(device or "auto")

    def score_conversations(conversations: Callable[[], Iterable[list[Message]]]) -> tuple[Score, Score | None]:
        template = chat_template_for(checkpoint.record, tokenizer)
        model = load_model(checkpoint.model_folder(best=best))
        ours = _score_chat(model, template, conversations(), settings, target, notify)
        if pretrained is None:
            return ours, None
        return ours, _score_pretrained_chat(pretrained, conversations(), settings.context, target, notify)

    with tempfile.TemporaryDirectory() as folder:
        if data:
            corpus = _corpus(data, checkpoint.record, Path(folder), notify)
            if corpus.source.chat:
                return score_conversations(lambda: conversations_in(corpus.pieces()))
            segments, pieces = _segments(corpus.pieces(), tokenizer), corpus.pieces()
        else:
            check_validation(run, checkpoint)
            if checkpoint.record.is_chat:
                return score_conversations(lambda: validation_conversations(run))
            tokens = load_file(run.data / VALIDATION_FILE)["tokens"]
            segments = iter([(tokens, (len(tokens) - 1) * checkpoint.record.data.bytes_per_token)])
            pieces = _documents(tokens, tokenizer)
        ours = _score(load_model(checkpoint.model_folder(best=best)), segments, settings, target)
        if pretrained is None:
            return ours, None
        texts = (
            Piece(content if isinstance(content, str) else tokenizer.decode(content.tolist()), ends)
            for content, ends in joined(pieces)
        )
        return ours, _score_pretrained(pretrained, texts, target)


def score_model(name: str, data: str, notify: Notify, *, device: str | None = None) -> Score:
    """A folder or a Hub model, on all of `data`."""
    pretrained, target = load_pretrained(name), hardware.pick(device or "auto")
    with tempfile.TemporaryDirectory() as folder:
        source, _ = resolve_source(data, ReadOptions(notify=notify), Path(folder) / "train.parquet")
        pieces = Corpus(source, Path(folder)).pieces()
        if source.chat:
            return _score_pretrained_chat(pretrained, conversations_in(pieces), CHAT_CONTEXT, target, notify)
        return _score_pretrained(pretrained, pieces, target)


def _settings_of(pretrained: Pretrained) -> Settings:
    """Its shape and its own context, up to 1,024."""
    return new_settings({"init_from": pretrained.name}, pretrained.base_settings({}, "gpu"))


def _score_pretrained(pretrained: Pretrained, pieces: Iterable[Piece], device: hardware.Device) -> Score:
    return _score(pretrained.load().model, _segments(pieces, pretrained.tokenizer), _settings_of(pretrained), device)


def _score_pretrained_chat(
    pretrained: Pretrained,
    conversations: Iterable[list[Message]],
    context: int,
    device: hardware.Device,
    notify: Notify,
) -> Score:
    chat = pretrained.for_chat()
    settings = _settings_of(chat).model_copy(update={"context": min(context, chat.max_context)})
    return _score_chat(chat.load().model, ChatTemplate(chat.tokenizer), conversations, settings, device, notify)


def _corpus(name: str, record: Record, folder: Path, notify: Notify) -> Corpus:
    """The run's columns of conversations are tried first, and its text column only if the source needs it."""
    plain = ReadOptions(notify=notify, for_assistant=record.is_chat)
    own = ReadOptions.from_settings(record.settings.model_dump(), notify)
    first, second = (own, replace(plain, encoding=own.encoding)) if own.chat else (plain, own)
    try:
        source, _ = resolve_source(name, first, folder / "train.parquet")
    except UserError:
        if not (own.column or own.encoding or own.chat or own.sheet):
            raise
        source, _ = resolve_source(name, second, folder / "train.parquet")
    return Corpus(source, folder)


def _score_chat(
    model: LanguageModel,
    template: ChatTemplate,
    conversations: Iterable[list[Message]],
    settings: Settings,
    device: hardware.Device,
    notify: Notify,
) -> Score:
    fitter, micro_batch = Fitter(template, settings.context + 1), hardware.max_micro_batch(settings, device, 64)
    with evaluating(model.to(device.torch), "fp32"):
        result = score_chat(model, fitter.fit(conversations), settings.context, micro_batch)
    for notice in fitter.notices("conversations to score"):
        notify(notice)
    return result


def _segments(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[tuple[Tokens, float]]:
    return itertools.chain([(tokenizer.separator[-1:], 0)], measured_tokens(pieces, tokenizer))


def _documents(tokens: Tokens, tokenizer: Tokenizer) -> Iterator[Piece]:
    for document in np.split(tokens[1:], np.flatnonzero(tokens[1:] == tokenizer.end_of_text) + 1):
        yield Piece(document, tokenizer.ends_document(document))


def _score(
    model: LanguageModel, segments: Iterable[tuple[Tokens, float]], settings: Settings, device: hardware.Device
) -> Score:
    with evaluating(model.to(device.torch), "fp32"):
        return score(model, segments, settings.context, hardware.max_micro_batch(settings, device, 64))
