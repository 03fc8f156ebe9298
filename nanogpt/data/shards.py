"""Shards: files with random access to blocks of bounded size."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from nanogpt.config.settings import Objective
from nanogpt.data.readers import Piece
from nanogpt.data.readers.columns import ENDS
from nanogpt.data.readers.parquet import CONVERSATION, ParquetShard
from nanogpt.data.readers.records import PIECE_LENGTH, Content, Conversation, cut_up
from nanogpt.errors import UserError
from nanogpt.io.files import atomic_write

BLOCK_BYTES = 2**20  # the size of a row group in `write_shard`
BYTES_PER_TOKEN = 4  # nominal, to compare the size of token ids with that of text
SMALL_BYTES = 32_000  # a source under this size is cut finer, or one piece would exceed its validation share
_FINE_LENGTH = 32


def size_of(content: Content) -> int:
    return len(content.encode()) if isinstance(content, str) else BYTES_PER_TOKEN * len(content)


def joined(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """One piece for each document, or for as much of it as `pieces` hold. Blank rows are left out."""
    parts: list[Content] = []
    for content, ends in itertools.chain(pieces, [(None, False)]):
        if content is not None:
            parts.append(content)
        if parts and (ends or content is None):
            whole = "".join(parts) if isinstance(parts[0], str) else np.concatenate(parts)  # type: ignore[arg-type]
            if len(whole):
                yield Piece(whole, ends)
            parts = []


class TokenShard:
    """A flat file of 16-bit token ids, as nanoGPT writes, with or without the header of llm.c."""

    column, has_pieces, has_mask, is_bounded = None, True, False, True
    _BLOCK_TOKENS = BLOCK_BYTES // BYTES_PER_TOKEN
    _LLM_C_MARK, _LLM_C_HEADER = (20240520).to_bytes(4, "little"), 1024

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._start = self._LLM_C_HEADER if file.read(4) == self._LLM_C_MARK else 0
        self._path = path
        tokens, odd = divmod(path.stat().st_size - self._start, 2)
        if odd:
            raise UserError(f"{path.name} has an odd number of bytes, so it is cut short or not 16-bit ids.")
        starts = range(0, tokens, self._BLOCK_TOKENS)
        self.rows = [-(-min(self._BLOCK_TOKENS, tokens - start) // PIECE_LENGTH) for start in starts]

    def check_width(self) -> None:
        """The file does not say how wide its ids are. Read as 16-bit, wider ones alternate with almost nothing."""
        halves = np.fromfile(self._path, "<u2", self._BLOCK_TOKENS, offset=self._start + self._LLM_C_HEADER)
        halves = halves if len(halves) >= 8 else np.fromfile(self._path, "<u2", offset=self._start)
        low, high = halves[::2], halves[1::2]
        if len(high) >= 4 and low.any() and (not high.any() or (high.max() < 16 and low.max() > 255)):
            bits = 32 if low[1::2].any() else 64
            raise UserError(
                f"{self._path.name} looks like {bits}-bit token ids, and a .bin file must hold 16-bit ones. "
                "Save them as uint16 or, if they do not fit, as parquet with a column input_ids."
            )

    def read(self, block: int) -> list[Piece]:
        ids = np.fromfile(self._path, "<u2", self._BLOCK_TOKENS, offset=self._start + 2 * block * self._BLOCK_TOKENS)
        return cut_up(ids, ends=False)


Shard = ParquetShard | TokenShard


def write_shard(
    pieces: Iterable[Piece], path: Path, name: str, *, cut_finer: bool = False
) -> tuple[str, Objective | None]:
    """Write `pieces` of the source `name` as parquet that `ParquetShard` reads. The write is atomic.

    Returns a digest of the pieces and their blocks, which fix a run's tokens and their order, and for
    conversations what they are for.
    """
    blocks, digest = _blocks(_finer_if_small(pieces) if cut_finer else pieces), xxhash.xxh3_128()
    first = next(blocks, None)
    if first is None:
        raise UserError(f"{name} has no text in it.")
    is_text = isinstance(first[0].content, str)
    is_chat = (objective := _objective(first[0])) is not None
    column = (CONVERSATION if is_chat else "text", pa.string()) if is_text else ("input_ids", pa.list_(pa.uint32()))
    schema = pa.schema([column, (ENDS, pa.bool_())])
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"compression": "zstd", "write_statistics": False, "write_page_checksum": True}
    with atomic_write(path) as partial, pq.ParquetWriter(partial, schema, use_dictionary=not is_text, **options) as out:
        for block in itertools.chain([first], blocks):
            if any(isinstance(piece.content, Conversation) != is_chat for piece in block):
                raise UserError(f"{name} mixes conversations with plain text. Train on one or the other.")
            if any((_objective(piece) == "dpo") != (objective == "dpo") for piece in block):
                raise UserError(f"{name} mixes pairs with single answers. Train on the answers, then add the pairs.")
            objective = "documents" if "documents" in map(_objective, block) else objective
            if any(isinstance(piece.content, str) != is_text for piece in block):
                raise UserError(f"{name} mixes text with token ids. Train on one or the other.")
            out.write_table(pa.table([list(values) for values in zip(*block, strict=True)], schema=schema))
            digest.update(repr([(len(content), bool(ends)) for content, ends in block]).encode())
            for content, _ in block:
                digest.update(content.encode() if isinstance(content, str) else content.astype("<u4").tobytes())
    return digest.hexdigest(), objective


def _objective(piece: Piece) -> Objective | None:
    return piece.content.objective if isinstance(piece.content, Conversation) else None


def is_readable(path: Path) -> bool:
    """Whether every page of a file from `write_shard` passes its checksum."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False) as file:
            return bool(sum(map(len, file.iter_batches(1024))) == file.metadata.num_rows)
    except (pa.ArrowException, OSError, UnicodeDecodeError):
        return False


def _finer_if_small(pieces: Iterable[Piece]) -> Iterator[Piece]:
    pieces, first, size = iter(pieces), [], 0
    for piece in pieces:
        first.append(piece)
        if (size := size + size_of(piece.content)) >= SMALL_BYTES or isinstance(piece.content, Conversation):
            yield from itertools.chain(first, pieces)
            return
    for content, ends in first:
        yield from cut_up(content, _FINE_LENGTH, ends=ends)


def _blocks(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Blocks end with a document, unless it is long."""
    block: list[Piece] = []
    size = 0
    for piece in pieces:
        block.append(piece)
        size += size_of(piece.content)
        if size >= (BLOCK_BYTES if piece.ends else 2 * BLOCK_BYTES):
            yield block
            block, size = [], 0
    if block:
        yield block
