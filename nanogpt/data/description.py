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
    preview: str  # of a conversation, with the trained parts in ⟦ ⟧
    tokens: int | None = None  # if the source is token ids
    column: str | None = None  # if the source has columns
    conversations: int | None = None  # if it holds those; an estimate for a Hub dataset
    segments: list[Segment] | None = None  # the preview of a conversation


def describe(name: str, reading: ReadOptions, tokenizer: Callable[[], Tokenizer] | None = None) -> Description:
    """`tokenizer` gives the chat template, and is called only for conversations."""
    first: list[Piece] = []
    count = size = tokens = 0
    if is_estimate := is_on_hub(name):
        with tempfile.TemporaryDirectory() as folder:
            source, _ = resolve_source(name, reading, Path(folder) / "train.parquet")
            stats = DatasetStats(Corpus(source, Path(folder)), seed=0)
        first, count, size = stats.pieces, stats.rows, stats.bytes
    else:
        for piece in read_sample(reading) if name == SAMPLE else read_files(local_files(name, reading), reading):
            first += [piece] if count == 0 and len(first) < 8 else []
            count += piece.ends
            if isinstance(piece.content, str):
                size += len(piece.content.encode())
            else:
                tokens += len(piece.content)
    documents = None if is_estimate else count
    if not any(conversations_in(first)):
        return Description(documents, size, preview(first), tokens or None, ", ".join(reading.chosen) or None)
    segments = chat_preview(first, ChatTemplate(tokenizer() if tokenizer else with_plain_template(byte_tokenizer())))
    marked = "".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in segments)
    return Description(documents, size, marked, conversations=count, segments=segments)


def chat_preview(pieces: Iterable[Piece], template: ChatTemplate) -> list[Segment]:
    """The first turns of the first conversation. A long part loses its middle, so that the markup still shows."""
    first = next(conversations_in(pieces), [])[:_PREVIEW_MESSAGES]
    messages = [each | {"content": _shortened(each["content"], LONG_CONVERSATION)} for each in first]
    segments = template.segments(messages) if messages else []
    return [Segment(_shortened(text, PREVIEW_LENGTH), is_trained) for text, is_trained in segments[:PREVIEW_SEGMENTS]]


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} … {text[-(length // 2) :]}"


def preview(pieces: Iterable[Piece]) -> str:
    """The start of the first document."""
    content = next(joined(pieces), Piece("", True)).content
    return (content if isinstance(content, str) else " ".join(map(str, content[:100])))[:PREVIEW_LENGTH]
