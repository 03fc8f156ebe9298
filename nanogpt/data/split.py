"""Measures a new run's data from a seeded sample of it, and splits off what to validate on."""

import bisect
import functools
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from nanogpt.data.chat.packing import Fitter, pack
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.corpus import WINDOW_BLOCKS, Corpus, ShardBlock, T, band_blocks, bands, shuffled
from nanogpt.data.readers import Piece
from nanogpt.data.readers.records import LONG_CONVERSATION, conversations_in
from nanogpt.data.replay import Replay
from nanogpt.data.shards import joined, size_of
from nanogpt.data.source import Source
from nanogpt.data.stream import Span, measured_tokens, tokenize, without
from nanogpt.data.tokenizer import LONGEST_PIECE, Tokenizer, Tokens
from nanogpt.errors import Problem, Remedy, UserError

MAX_VALIDATION_TOKENS = 250_000
_MAX_VALIDATION_BYTES = 800_000  # about that many tokens
_OVERSHOOT = 4  # holding out whole documents may exceed the validation share by this factor
_OUTSIZED_BYTES, _OUTSIZED_RATIO = 16_000, 20  # a conversation is outsized past both; the ratio is to the median
_COUNTED_BLOCKS = 64  # a corpus up to this size has its tokens counted, a larger one estimated
_COMPARED_BYTES = 100 * 10**6  # of training text on this disk
_COMPARED_LENGTH = 4096  # of a document, so that one which spans blocks is known by its start

MEASURED = 5000  # conversations, at most
_MEASURED_CHARACTERS = 4 * 10**6
_MEASURED_MESSAGES = 20_000
_MEASURED_TOKENS = 2049  # a row of the largest context that a run gets by default

ROWS_TO_SPARE = 1000  # with fewer conversations each may be a fact to learn, so none is held out
MOST_ROWS = 200  # enough for a steady loss
_MOST_BLOCKS = 64  # that are read for them


class DatasetStats:
    """Estimates of a corpus's size, from a seeded sample of its blocks."""

    def __init__(self, corpus: Corpus, seed: int) -> None:
        self.corpus = corpus
        shards = bands(corpus, seed, 0)[0]
        self.blocks = shuffled(band_blocks(corpus, shards), seed)
        if not self.blocks:
            raise UserError(f"{corpus.source.name} has no text in it.")
        with ThreadPoolExecutor(WINDOW_BLOCKS) as pool:
            chosen = self.blocks[:WINDOW_BLOCKS]
            self.sample = dict(zip(chosen, pool.map(corpus.read, chosen), strict=True))
        self.pieces = [piece for pieces in self.sample.values() for piece in pieces]
        self.has_tokens = not isinstance(self.pieces[0].content, str)
        band_share = sum(corpus.shard_sizes[shard] for shard in shards) / sum(corpus.shard_sizes)
        self.scale = sum(sum(corpus.shard(shard).rows) for shard in shards) / band_share / len(self.pieces)
        self.rows = round(self.scale * len(self.pieces))
        self._is_countable = band_share == 1 and len(self.blocks) <= _COUNTED_BLOCKS
        usual = statistics.median_low(size_of(each) for each, _ in self.pieces) if corpus.source.chat else math.inf
        self._outsized = max(_OUTSIZED_BYTES, _OUTSIZED_RATIO * usual)
        self.bytes = round(self.scale * self._weight(self.pieces))

    def _weight(self, pieces: Iterable[Piece]) -> int:
        """In bytes. Little or none of an outsized conversation is used, so it does not count."""
        return sum(size for piece in pieces if (size := size_of(piece.content)) <= self._outsized)

    def counted_source(self) -> Source:
        """The source, with the number of blocks in each file whose footer was read."""
        source, counts = self.corpus.source, Counter(block.shard for block in self.blocks)
        files = (file.model_copy(update={"blocks": counts.get(shard)}) for shard, file in enumerate(source.files))
        return source if self.corpus.copy else source.model_copy(update={"files": tuple(files)})

    def hold_out(self, share: float) -> tuple[Span, ...]:
        """Whole documents from each sampled block or, if the documents are too long for that, the tail."""
        target = max(1, min(share * self.bytes, _MAX_VALIDATION_BYTES))
        spans = [_last_documents(block, pieces, target / len(self.sample)) for block, pieces in self.sample.items()]
        if _size(_pieces_in(spans, self.read)) < target / 2:
            return self._tail(target, limit=min(_OVERSHOOT * share, 0.5) * self.bytes)
        return tuple(span for span in spans if span.start < span.stop)

    def _tail(self, target: float, limit: float) -> tuple[Span, ...]:
        """The last `target` bytes, and the rest of the document that they start in if that is under `limit`."""
        spans: dict[ShardBlock, Span] = {}
        enough, size = None, 0
        for block, row, rows, piece in self._backwards():
            if size >= target:
                enough = enough or tuple(spans.values())
                if piece.ends:
                    return tuple(spans.values())
            size += size_of(piece.content)
            if enough and size > min(limit, _COUNTED_BLOCKS * target):
                break
            spans[block] = Span(block, row, rows)
        return enough or tuple(spans.values())

    def _backwards(self) -> Iterator[tuple[ShardBlock, int, int, Piece]]:
        for shard in reversed(range(len(self.corpus.shard_sizes))):
            for block in reversed(self.corpus.blocks(shard)):
                pieces = self.corpus.read(block)
                for row in reversed(range(len(pieces))):
                    yield block, row, len(pieces), pieces[row]

    def read(self, block: ShardBlock) -> list[Piece]:
        return self.sample.get(block) or self.corpus.read(block)

    def training_blocks(self, held_out: Sequence[Span], max_bytes: float = math.inf) -> Iterator[list[Piece]]:
        return up_to(max_bytes, (without(held_out, block, self.read(block)) for block in self.blocks), self._weight)

    def training_texts(self, held_out: Sequence[Span], max_bytes: int) -> Iterator[str]:
        pieces = itertools.chain.from_iterable(self.training_blocks(held_out, max_bytes))
        if self.corpus.source.chat:
            return (each["content"][:LONGEST_PIECE] for messages in conversations_in(pieces) for each in messages)
        return (str(piece.content) for piece in pieces)

    def training_tokens(self, tokenizer: Tokenizer, held_out: Sequence[Span], *, exact: bool) -> int:
        """Tokens in an epoch: counted if all blocks were sampled, or if `exact` and they are few; else estimated."""
        if self.scale == 1 or (exact and self._is_countable):
            return sum(len(tokens) for each in self.training_blocks(held_out) for tokens in tokenize(each, tokenizer))
        some = [piece for pieces in self.sample.values() for piece in pieces[: len(pieces) // 8 + 1]]
        tokens_per_byte = sum(map(len, tokenize(some, tokenizer))) / max(1, _size(some))
        return round(tokens_per_byte * (self.bytes - _size(_pieces_in(held_out, self.read))))


def _last_documents(block: ShardBlock, pieces: list[Piece], target: float) -> Span:
    """About `target` bytes of them. Never the first, which may have begun in the previous block."""
    edges = [row + 1 for row, piece in enumerate(pieces) if piece.ends] or [0]
    start, size = edges[-1], 0
    for edge in reversed(edges[:-1]):
        more = _size(pieces[edge:start])
        if size >= target or size + more > _OVERSHOOT * target:
            break
        start, size = edge, size + more
    return Span(block, start, edges[-1])


def _pieces_in(spans: Iterable[Span], read: Callable[[ShardBlock], list[Piece]]) -> list[Piece]:
    read = functools.lru_cache(maxsize=1)(read)
    return [piece for span in sorted(spans) for piece in read(span.block)[span.start : span.stop]]


def up_to(limit: float, items: Iterable[T], size: Callable[[T], int]) -> Iterator[T]:
    """The first items, through the one with which their sizes reach `limit`."""
    for item in items:
        yield item
        if (limit := limit - size(item)) <= 0:
            return


def _size(pieces: Iterable[Piece]) -> int:
    return sum(size_of(piece.content) for piece in pieces)


class ChatStats:
    def __init__(
        self, stats: DatasetStats, held_out: Sequence[Span], template: ChatTemplate, kind: type[Fitter]
    ) -> None:
        self.template, self._kind = template, kind
        pieces = [piece for block, pieces in stats.sample.items() for piece in without(held_out, block, pieces)]
        pieces = [piece for piece in pieces if len(piece.content)]
        if not pieces:
            raise UserError(
                f"{stats.corpus.source.name} has too few conversations: none is left once some are set aside to "
                "validate on. Give at least two; a habit takes about 150."
            )
        characters = sum(min(len(piece.content), LONG_CONVERSATION) for piece in pieces)
        count = min(MEASURED, max(1, len(pieces) * _MEASURED_CHARACTERS // characters))
        drawn = conversations_in(shuffled(pieces, 0)[:count])
        self.conversations = list(up_to(_MEASURED_MESSAGES, drawn, lambda each: min(len(each), _MEASURED_TOKENS)))
        self.total = round(stats.scale * len(pieces))  # to train on
        self._fitted = list(map(kind(template, _MEASURED_TOKENS).render, self.conversations))

    def lengths(self) -> list[int]:
        """In tokens, up to one more than `_MEASURED_TOKENS`. One that is not trained on has none."""
        return [_MEASURED_TOKENS + 1 if is_cut else len(each.ids) if each else 0 for each, is_cut in self._fitted]

    def fit(self, context: int, replay: Replay) -> tuple[int, Tokens, list[str]]:
        """The number of rows in an epoch, some of those rows, and a notice of the conversations that are too long."""
        row = context + 1
        whole = {n: each for n, (each, cut) in enumerate(self._fitted) if each and not cut and len(each.ids) <= row}
        fitter = self._kind(self.template, row, seen=len(whole))
        kept = [*whole.values(), *fitter.fit(each for n, each in enumerate(self.conversations) if n not in whole)]
        if fitter.untrained == fitter.seen:
            raise UserError(" ".join(fitter.notices("conversations")))
        if not kept:
            shortest = min(filter(None, self.lengths()))
            raise UserError(
                f"No conversation fits the context of {context:,} tokens: the shortest has at least "
                f"{max(row + 1, shortest):,}, with any system prompt.",
                Remedy("Raise $context, or shorten them."),
            )
        which = "conversations" if fitter.seen == self.total else f"conversations sampled from about {self.total:,}"
        rows = pack(replay.mixed_into(shuffled(kept, 0), 0), row)
        return round(len(rows) * self.total / fitter.seen), rows, list(fitter.notices(which))


class ValidationRows(NamedTuple):
    rows: tuple[Span, ...]
    are_held_out: bool
    total: int  # conversations in the data; an estimate for a dataset that is read in place

    @property
    def notice(self) -> Problem:
        if not self.are_held_out:
            return Problem(
                f"All {self.total:,} conversations are trained on. None is held out, so the validation loss shows how "
                "well they are learnt, and not how new questions go.",
                Remedy("For that, give $val_data or $val_share."),
            )
        return Problem(
            f"{len(self.rows):,} of {self.total:,} conversations, drawn from all through the data, are held out to "
            "validate on, and are never trained on.",
            Remedy("To train on them all, give $val_data."),
        )


def validation_rows(stats: DatasetStats, share: float, seed: int, *, is_asked: bool) -> ValidationRows:
    """One row from each of equal stretches of the data, so that a sorted sheet is sampled evenly.

    A share that the user has asked for is held out of any number of conversations.
    """
    corpus, total = stats.corpus, stats.rows
    blocks = sorted(stats.blocks[:_MOST_BLOCKS] if corpus.copy else stats.sample)
    ends = list(itertools.accumulate(corpus.shard(block.shard).rows[block.number] for block in blocks))
    are_held_out = is_asked or total >= ROWS_TO_SPARE
    wanted = max(1, round(share * total)) if are_held_out else total
    count, spans = min(wanted, MOST_ROWS, ends[-1] // (1 + are_held_out) or 1), []
    edges = np.arange(count + 1) * ends[-1] // count
    for row in np.random.default_rng(seed).integers(edges[:-1], edges[1:]).tolist():
        index = bisect.bisect_right(ends, row)
        first = row - (ends[index - 1] if index else 0)
        spans.append(Span(blocks[index], first, first + 1))
    return ValidationRows(tuple(spans), are_held_out, total)


def validation_text(corpus: Corpus, validation: Source | None, rows: Sequence[Span]) -> list[Piece]:
    """Those rows of `corpus`, or the start of a separate validation source."""
    if validation is None:
        return _pieces_in(rows, corpus.read)
    pieces = Corpus(validation, corpus.folder).pieces()
    return list(up_to(8 * MAX_VALIDATION_TOKENS + 1, pieces, lambda piece: size_of(piece.content)))


def validation_tokens(pieces: Iterable[Piece], tokenizer: Tokenizer) -> tuple[Tokens, float]:
    """The tokens to validate on, after an end-of-text so that the first has a context, and their bytes per token."""
    parts = list(up_to(MAX_VALIDATION_TOKENS, measured_tokens(pieces, tokenizer), lambda part: len(part[0])))
    if not (size := sum(size for _, size in parts)):
        raise UserError("The validation data has no text in it.")
    stream = np.concatenate([tokenizer.separator[-1:], *(tokens for tokens, _ in parts)])
    return stream[: MAX_VALIDATION_TOKENS + 1], size / (len(stream) - 1)


def overlap(stats: DatasetStats, held_out: Sequence[Span], validation: Iterable[Piece]) -> Iterator[str]:
    """A notice, if documents to validate on are trained on too."""
    documents = list(_starts(validation))
    unseen, is_streamed = set(documents), stats.corpus.source.hub and not stats.corpus.copy
    blocks = stats.training_blocks(held_out, _COMPARED_BYTES)
    for pieces in itertools.islice(blocks, len(stats.sample) if is_streamed else None):
        unseen.difference_update(_starts(pieces))
    if shared := sum(document not in unseen for document in documents):
        yield (
            f"At least {shared:,} of {len(documents):,} validation documents are in the training data too, "
            "so the validation loss will look better than it is. Remove the duplicates."
        )


def _starts(pieces: Iterable[Piece]) -> Iterator[str | bytes]:
    for content, _ in joined(pieces):
        start = content[:_COMPARED_LENGTH]
        yield start if isinstance(start, str) else start.astype("<u4").tobytes()
