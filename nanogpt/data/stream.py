"""The endless stream of training tokens. Batches are consecutive rows of context + 1 tokens from it."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanogpt.data.chat.packing import Fitter, pack
from nanogpt.data.chat.template import ChatTemplate, Rendered
from nanogpt.data.corpus import WINDOW_BLOCKS, Corpus, Cursor, ShardBlock, T, permutation, shuffled, windows
from nanogpt.data.readers import Piece
from nanogpt.data.readers.records import PIECE_LENGTH, conversations_in
from nanogpt.data.replay import Replay
from nanogpt.data.shards import joined, write_shard
from nanogpt.data.tokenizer import Tokenizer, Tokens
from nanogpt.errors import Remedy, UserError


class Span(NamedTuple):
    """Some rows of one block."""

    block: ShardBlock
    start: int
    stop: int


def tokenize(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[Tokens]:
    """The tokens of each document, followed by end-of-text if it ends here."""
    for content, ends in joined(pieces):
        tokens = tokenizer.encode(content) if isinstance(content, str) else _checked(content, tokenizer)
        yield np.concatenate((tokens, tokenizer.separator)) if ends and not tokenizer.ends_document(tokens) else tokens


def measured_tokens(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[tuple[Tokens, int]]:
    """The tokens of each document, or of a bounded part of a long one, with the UTF-8 length of its text."""
    pieces = iter(pieces)
    while group := list(itertools.islice(pieces, 256)):
        for piece in joined(group):
            (tokens,) = tokenize([piece], tokenizer)
            text = piece.content if isinstance(piece.content, str) else tokenizer.decode(tokens.tolist())
            yield tokens, len(text.encode())


def _checked(ids: np.ndarray, tokenizer: Tokenizer) -> Tokens:
    if ids.min() < 0 or ids.max() >= tokenizer.size:
        raise UserError(
            f"The data holds token ids from {ids.min()} to {ids.max()}, but the tokenizer has {tokenizer.size:,}.",
            Remedy("Set $tokenizer to the one that made them."),
        )
    return ids.astype(tokenizer.dtype)


def write_tokens(corpus: Corpus, tokenizer: Tokenizer, folder: Path) -> int:
    """Returns the number of tokens."""
    total = 0

    def pieces() -> Iterator[Piece]:
        nonlocal total
        for tokens, _ in measured_tokens(corpus.pieces(), tokenizer):
            total += len(tokens)
            ends = tokenizer.ends_document(tokens)
            *whole, last = np.split(tokens, range(PIECE_LENGTH, len(tokens) - len(tokenizer.separator), PIECE_LENGTH))
            yield from (Piece(part, False) for part in whole)
            yield Piece(last, ends)

    write_shard(pieces(), folder / "tokens.parquet", corpus.source.name)
    tokenizer.save(folder)
    return total


def training_pieces(corpus: Corpus, block: ShardBlock, held_out: Sequence[Span]) -> list[Piece]:
    return without(held_out, block, corpus.read(block))


def without(held_out: Sequence[Span], block: ShardBlock, pieces: Iterable[Piece]) -> list[Piece]:
    """Those of a block's pieces that are not held out."""
    rows = {row for span in held_out if span.block == block for row in range(span.start, span.stop)}
    return [piece for row, piece in enumerate(pieces) if row not in rows]


def token_stream(
    corpus: Corpus, tokenizer: Tokenizer, held_out: Sequence[Span], seed: int, row: int, start: Cursor
) -> Generator[tuple[Cursor, Tokens], None, None]:
    """The tokens from `start` on, a window at a time, each with the cursor of its first token."""
    lead = start.offset % row  # tokens before the window's first whole row; a cursor is always at a row's start
    for cursor, documents in _shuffled_windows(corpus, held_out, seed, start, lambda x, _: tokenize(x, tokenizer)):
        tokens = np.concatenate([np.empty(0, tokenizer.dtype), *documents])
        _shuffle_rows(tokens[lead:], row, seed, cursor)
        yield cursor, tokens[cursor.offset :]
        lead = (lead - len(tokens)) % row


def chat_stream(
    corpus: Corpus,
    template: ChatTemplate,
    held_out: Sequence[Span],
    seed: int,
    row: int,
    start: Cursor,
    replay: Replay | None = None,
    fitter: type[Fitter] = Fitter,
) -> Generator[tuple[Cursor, Tokens], None, None]:
    """As `token_stream`. A window's conversations are shuffled and packed into whole rows, and the rows shuffled."""

    def render(pieces: list[Piece], first: int) -> Iterator[Rendered]:
        return fitter(template, row).fit(conversations_in(pieces), first)

    for cursor, conversations in _shuffled_windows(corpus, held_out, seed, start, render):
        tokens = pack(replay.mixed_into(conversations, seed, *cursor[:3], 2) if replay else conversations, row).ravel()
        _shuffle_rows(tokens, fitter.sides * row, seed, cursor)
        yield cursor, tokens[cursor.offset :]


def _shuffled_windows(
    corpus: Corpus, held_out: Sequence[Span], seed: int, start: Cursor, encode: Callable[..., Iterable[T]]
) -> Iterator[tuple[Cursor, list[T]]]:
    """`encode` gets a block's pieces, and the number of its first row within its file."""

    @functools.lru_cache(maxsize=WINDOW_BLOCKS)  # a small corpus is a single window, repeated each epoch
    def encoded(block: ShardBlock) -> list[T]:
        first = sum(corpus.shard(block.shard).rows[: block.number])
        return list(encode(training_pieces(corpus, block, held_out), first))

    with ThreadPoolExecutor(WINDOW_BLOCKS) as pool:
        for number, (cursor, blocks) in enumerate(windows(corpus, seed, start)):
            list(pool.map(corpus.shard, {block.shard for block in blocks}))  # each footer once, not once a block
            together = [each for block in pool.map(encoded, blocks) for each in block]
            yield cursor._replace(offset=0 if number else start.offset), shuffled(together, seed, *cursor[:3])


def _shuffle_rows(tokens: Tokens, row: int, seed: int, cursor: Cursor) -> None:
    """Without this a step would see two or three documents. The tokens past the last whole row stay put."""
    rows = tokens[: len(tokens) // row * row].reshape(-1, row)
    rows[:] = rows[permutation(len(rows), seed, *cursor[:3], 1)]
