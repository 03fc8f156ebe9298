"""A pinned source as blocks, and their order: a pure function of the source, the seed and the position.

Each epoch shuffles the shards and groups them into bands. A band's blocks are shuffled and grouped into windows,
which act as the shuffle buffer. A resume needs only one band's parquet footers and one window's text. This order
is part of the checkpoint format.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from nanogpt.data import hub_datasets
from nanogpt.data.earlier_rules import stored_reading
from nanogpt.data.readers import Piece, ReadOptions
from nanogpt.data.readers.parquet import ParquetShard
from nanogpt.data.shards import Shard, TokenShard
from nanogpt.data.source import Source

BAND_SHARDS = 16
WINDOW_BLOCKS = 4

T = TypeVar("T")


class ShardBlock(NamedTuple):
    shard: int
    number: int


class Corpus:
    """The blocks of a pinned source. `folder` holds the run's copy of it, if it needs one."""

    def __init__(self, source: Source, folder: Path) -> None:
        self.source, self.folder = source, folder
        self.copy = folder / source.copy_name if source.copy_name else None
        self.shard_sizes = [1] if self.copy else [file.size for file in source.files]
        self.shard = functools.lru_cache(maxsize=32)(self._open)

    def blocks(self, shard: int) -> list[ShardBlock]:
        known = None if self.copy else self.source.files[shard].blocks
        return [ShardBlock(shard, number) for number in range(known or len(self.shard(shard).rows))]

    def read(self, block: ShardBlock) -> list[Piece]:
        return self.shard(block.shard).read(block.number)

    def pieces(self) -> Iterator[Piece]:
        """All of it, in the files' order."""
        for shard in range(len(self.shard_sizes)):
            for block in self.blocks(shard):
                yield from self.read(block)

    def _open(self, shard: int) -> Shard:
        if copy := self.copy:
            return ParquetShard(str(copy), lambda: copy.open("rb"), ReadOptions())
        source, file = self.source, self.source.files[shard]
        reading, path = replace(stored_reading(source), column=file.column or source.column), Path(file.path)
        if source.hub:
            return ParquetShard(file.path, lambda: hub_datasets.open_file(source, file), reading, source.layout)
        return TokenShard(path) if path.suffix == ".bin" else ParquetShard(file.path, lambda: path.open("rb"), reading)


class Cursor(NamedTuple):
    epoch: int = 0
    band: int = 0
    window: int = 0
    offset: int = 0  # tokens of that window already used


def permutation(count: int, *key: int) -> np.ndarray:
    return np.random.RandomState(key).permutation(count)  # the one generator that NumPy promises never to change


def shuffled(items: Sequence[T], *key: int) -> list[T]:
    return [items[index] for index in permutation(len(items), *key)]


def bands(corpus: Corpus, seed: int, epoch: int) -> list[list[int]]:
    return _groups(shuffled(range(len(corpus.shard_sizes)), seed, epoch), BAND_SHARDS)


def band_blocks(corpus: Corpus, shards: list[int]) -> list[ShardBlock]:
    with ThreadPoolExecutor(8) as pool:  # each shard's footer may be a request
        return list(itertools.chain.from_iterable(pool.map(corpus.blocks, shards)))


def windows(corpus: Corpus, seed: int, start: Cursor) -> Iterator[tuple[Cursor, list[ShardBlock]]]:
    """Every window from the one that `start` is in, for ever."""
    for epoch in itertools.count(start.epoch):
        for band, shards in enumerate(bands(corpus, seed, epoch)):
            if (epoch, band) < start[:2]:
                continue
            blocks = shuffled(band_blocks(corpus, shards), seed, epoch, band)
            for window, group in enumerate(_groups(blocks, WINDOW_BLOCKS)):
                if (epoch, band, window) >= start[:3]:
                    yield Cursor(epoch, band, window), group


def _groups(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
