"""A source's size and a preview of its text, to check before training."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from nanogpt.config.settings import SAMPLE
from nanogpt.data.chat.prompts import with_plain_template
from nanogpt.data.chat.template import ChatTemplate, Segment
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers import Piece, ReadOptions
from nanogpt.data.readers.records import LONG_CONVERSATION, conversations_in
from nanogpt.data.resolve import is_on_hub, local_files, read_files, read_sample, resolve_source
from nanogpt.data.shards import joined
from nanogpt.data.split import DatasetStats
from nanogpt.data.tokenizer import Tokenizer, byte_tokenizer

PREVIEW_LENGTH = 500
PREVIEW_SEGMENTS = 6
_PREVIEW_MESSAGES = 40


@dataclass(frozen=True)
class Description:
    documents: int | None  # unknown for a Hub dataset, whose bytes are an estimate
    bytes: int
    preview: str
    tokens: int | None = None  # if the source is token ids
    column: str | None = None  # if the source has columns
    conversations: int | None = None  # if it holds those; an estimate for a Hub dataset
    segments: list[Segment] | None = None  # the preview of a conversation


def _plain_tokenizer() -> Tokenizer:
    return with_plain_template(byte_tokenizer())


def describe(name: str, reading: ReadOptions, tokenizer: Callable[[], Tokenizer] = _plain_tokenizer) -> Description:
    """`tokenizer` gives the chat template, and is called only for conversations."""

    def of_chat(count: int, size: int, pieces: Iterable[Piece], *, is_counted: bool) -> Description:
        segments = chat_preview(pieces, ChatTemplate(tokenizer()))
        return Description(count if is_counted else None, size, marked(segments), None, None, count, segments)

    if is_on_hub(name):
        with tempfile.TemporaryDirectory() as folder:
            source, _ = resolve_source(name, reading, Path(folder) / "train.parquet")
            stats = DatasetStats(Corpus(source, Path(folder)), seed=0)
            if source.chat:
                return of_chat(round(stats.scale * len(stats.pieces)), stats.bytes, stats.pieces, is_counted=False)
            return Description(None, stats.bytes, preview(stats.pieces), column=", ".join(reading.chosen) or None)
    pieces = read_sample(reading) if name == SAMPLE else read_files(local_files(name, reading), reading)
    documents = size = tokens = 0
    first: list[Piece] = []
    for piece in pieces:
        first += [piece] if documents == 0 and len(first) < 8 else []
        documents += piece.ends
        if isinstance(piece.content, str):
            size += len(piece.content.encode())
        else:
            tokens += len(piece.content)
    if any(conversations_in(first)):
        return of_chat(documents, size, first, is_counted=True)
    return Description(documents, size, preview(first), tokens or None, ", ".join(reading.chosen) or None)


def chat_preview(pieces: Iterable[Piece], template: ChatTemplate) -> list[Segment]:
    """The first turns of the first conversation. A long part loses its middle, so that the markup still shows."""
    first = next(conversations_in(pieces), [])[:_PREVIEW_MESSAGES]
    segments = (
        template.segments([each | {"content": _shortened(each["content"], LONG_CONVERSATION)} for each in first])
        if first
        else []
    )
    return [Segment(_shortened(text, PREVIEW_LENGTH), is_trained) for text, is_trained in segments[:PREVIEW_SEGMENTS]]


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} … {text[-(length // 2) :]}"


def marked(segments: Iterable[Segment]) -> str:
    """As plain text, with the trained parts in ⟦ ⟧."""
    return "".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in segments)


def preview(pieces: Iterable[Piece]) -> str:
    """The start of the first document."""
    content = next(joined(pieces), Piece("", True)).content
    return (content if isinstance(content, str) else " ".join(map(str, content[:100])))[:PREVIEW_LENGTH]
