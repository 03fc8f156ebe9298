"""The endless stream of training tokens. Batches are consecutive rows of context + 1 tokens from it."""

import functools
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from nanogpt.data.corpus import Corpus, ShardBlock
from nanogpt.data.order import WINDOW_BLOCKS, Cursor, permutation, shuffled, windows
from nanogpt.data.readers import Piece
from nanogpt.data.shards import joined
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


def _checked(ids: np.ndarray, tokenizer: Tokenizer) -> Tokens:
    if ids.min() < 0 or ids.max() >= tokenizer.size:
        raise UserError(
            f"The data holds token ids from {ids.min()} to {ids.max()}, but the tokenizer has {tokenizer.size:,}.",
            Remedy("Set $tokenizer to the one that made them."),
        )
    return ids.astype(tokenizer.dtype)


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

    @functools.lru_cache(maxsize=WINDOW_BLOCKS)  # a small corpus is a single window, repeated each epoch
    def documents(block: ShardBlock) -> list[Tokens]:
        return list(tokenize(training_pieces(corpus, block, held_out), tokenizer))

    skip = start.offset
    lead = skip % row  # tokens before the window's first whole row; a cursor is always at a row's start
    with ThreadPoolExecutor(WINDOW_BLOCKS) as pool:
        for cursor, blocks in windows(corpus, seed, start):
            list(
                pool.map(corpus.shard, {block.shard for block in blocks})
            )  # fetch each footer once, not once per block
            key = (seed, *cursor[:3])
            together = [tokens for block in pool.map(documents, blocks) for tokens in block]
            tokens = np.concatenate([np.empty(0, tokenizer.dtype), *shuffled(together, *key)])
            _shuffle_rows(tokens[lead:], row, key)
            yield cursor._replace(offset=skip), tokens[skip:]
            skip, lead = 0, (lead - len(tokens)) % row


def _shuffle_rows(tokens: Tokens, row: int, key: tuple[int, ...]) -> None:
    """Without this a step would see two or three documents. The tokens past the last whole row stay put."""
    rows = tokens[: len(tokens) // row * row].reshape(-1, row)
    rows[:] = rows[permutation(len(rows), *key, 1)]
