"""Shards: files with random access to blocks of bounded size."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from nanogpt.data.readers import Piece
from nanogpt.data.readers.chat_rows import Row, conversations_of
from nanogpt.data.readers.columns import ENDS, LOOK_AHEAD, MASK, show_column
from nanogpt.data.readers.conversations import kind_of, show_layout
from nanogpt.data.readers.parquet import (
    decoding_parquet,
    holds_tokens,
    parquet_column,
    parquet_records,
    rows_of,
    streamed,
)
from nanogpt.data.readers.records import PIECE_LENGTH, Content, Conversation, Layout, ReadOptions, cut_up
from nanogpt.errors import UserError
from nanogpt.io.files import atomic_write

BLOCK_BYTES = 2**20  # the size of a row group in `write_shard`
MAX_BLOCK_BYTES = 16 * 2**20  # a larger row group is read as several blocks
BYTES_PER_TOKEN = 4  # nominal, to compare the size of token ids with that of text
CONVERSATION = "conversation_json"  # the column of conversations in `write_shard`
SMALL_BYTES = 32_000  # a source under this size is cut finer, or one piece would exceed its validation share
_FINE_LENGTH = 32

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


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


class ParquetShard:
    """A block is a row group, or an equal part of an oversized one. With a `layout`, its rows are conversations."""

    def __init__(self, name: str, open_file: Opener, reading: ReadOptions, layout: Layout | None = None) -> None:
        self._name, self._open, self._rules, self.layout = name, open_file, reading.rules, layout
        with decoding_parquet(name), open_file() as file:
            parquet = pq.ParquetFile(file)
            self._footer, schema = parquet.metadata, parquet.schema_arrow
        self.column = None if layout else parquet_column(name, schema, reading.column)
        self._has_tokens = not layout and holds_tokens(schema.field(self.column).type)
        self.has_pieces = not layout and ENDS in schema.names  # of bounded length, and not whole documents
        self.has_mask = reading.masked and self._has_tokens and MASK in schema.names
        if layout:
            is_whole = self._rules.reads_whole_records
            self._columns = [name for name in schema.names if name in layout or (is_whole and kind_of(name))]
            if missing := {layout.prompt, layout.response} - {None, *self._columns}:
                raise UserError(f"{name} has no column {missing.pop()!r}, as the dataset's first file has.")
        else:
            self._columns = [self.column, *[ENDS] * self.has_pieces, *[MASK] * self.has_mask]
        starts = tuple(f"{column}." for column in (self._columns if layout else [self.column]))
        leaves = [n for n, leaf in enumerate(self._footer.schema) if f"{leaf.path}.".startswith(starts)]
        leaves = leaves if layout else leaves[:1]  # those whose size decides the blocks

        self._blocks: list[tuple[int, range]] = []
        self.is_bounded = True
        for number in range(self._footer.num_row_groups):
            group = self._footer.row_group(number)
            parts = -(-sum(group.column(leaf).total_uncompressed_size for leaf in leaves) // MAX_BLOCK_BYTES) or 1
            self.is_bounded &= parts == 1
            edges = [group.num_rows * part // parts for part in range(parts + 1)]
            self._blocks += [(number, range(a, b)) for a, b in itertools.pairwise(edges) if a < b]
        self.rows = [len(rows) for _, rows in self._blocks]  # in each block

    def read(self, block: int) -> list[Piece]:
        group, rows = self._blocks[block]
        buffer = 0 if self.is_bounded else MAX_BLOCK_BYTES  # 0 fetches the column in one request
        with decoding_parquet(self._name), self._open() as file:
            parquet = pq.ParquetFile(
                file, metadata=self._footer, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True
            )
            batches = parquet.iter_batches(1024, [group], self._columns, use_threads=False)
            pieces = itertools.chain.from_iterable(map(self._pieces, batches))
            return list(itertools.islice(pieces, rows.start, rows.stop))

    def _pieces(self, batch: pa.RecordBatch) -> Iterator[Piece]:
        if self.layout:
            records = rows_of(batch, self._rules) if self._rules.reads_whole_records else batch.to_pylist()
            return (Piece(self._conversation(Row(record, self.layout, self._name)), True) for record in records)
        column = batch[self.column]
        if self._has_tokens:
            contents = [row.values.to_numpy() if row.is_valid else np.empty(0, np.uint32) for row in column]
            if self.has_mask:
                masks = batch[MASK].to_pylist()
                contents = [_unmasked(ids, mask, self._name) for ids, mask in zip(contents, masks, strict=True)]
        else:
            contents = [text.decode() if isinstance(text, bytes) else text or "" for text in column.to_pylist()]
        if self._columns == [CONVERSATION, ENDS]:
            return (Piece(Conversation(text), True) for text in contents)
        if self.has_pieces:
            return map(Piece, contents, batch[ENDS].to_pylist())
        return (Piece("" if isinstance(text, str) and text.isspace() else text, True) for text in contents)

    def _conversation(self, row: Row) -> str:
        """A broken row reads as blank, since nobody can mend it under a run."""
        with suppress(UserError):
            return Conversation.of(messages) if (messages := row.messages(self._rules)) else ""
        return ""


def shard_in_place(name: str, open_file: Opener, reading: ReadOptions, *, takes_chat: bool) -> ParquetShard | None:
    """Chooses and shows a parquet file's columns. None if it needs converting, as when its text is nested."""
    with decoding_parquet(name), open_file() as file:
        parquet = streamed(file)
        first, schema = list(itertools.islice(parquet_records(parquet, reading), LOOK_AHEAD)), parquet.schema_arrow
    if layout := show_layout(name, first, reading):
        if not takes_chat:
            return None
        sample = name if len(first) < LOOK_AHEAD else f"{name} (its first {LOOK_AHEAD} rows)"
        list(conversations_of(first, layout, sample, reading))  # for its refusals and notices
        return ParquetShard(name, open_file, reading, layout)
    column, is_flat = show_column(name, first, reading) if first else reading.column, False
    with suppress(UserError):
        is_flat = parquet_column(name, schema, column) == parquet_column(name, schema, reading.column)
    return ParquetShard(name, open_file, reading) if is_flat else None


def _unmasked(ids: np.ndarray, mask: object, name: str) -> np.ndarray:
    """`ids` without their padding."""
    if mask is None:
        return ids
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise UserError(f"{name} has a row whose {MASK} does not match its token ids. Mend or drop that column.")
    return ids[np.array(mask, bool)]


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


def write_shard(pieces: Iterable[Piece], path: Path, name: str, *, cut_finer: bool = False) -> tuple[str, bool]:
    """Write `pieces` of the source `name` as parquet that `ParquetShard` reads. The write is atomic.

    Returns a digest of the pieces and their blocks, which fix a run's tokens and their order, and whether they are
    conversations.
    """
    blocks, digest = _blocks(_finer_if_small(pieces) if cut_finer else pieces), xxhash.xxh3_128()
    first = next(blocks, None)
    if first is None:
        raise UserError(f"{name} has no text in it.")
    is_text = isinstance(first[0].content, str)
    is_chat = isinstance(first[0].content, Conversation)
    column = (CONVERSATION if is_chat else "text", pa.string()) if is_text else ("input_ids", pa.list_(pa.uint32()))
    schema = pa.schema([column, (ENDS, pa.bool_())])
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"compression": "zstd", "write_statistics": False, "write_page_checksum": True}
    with atomic_write(path) as partial, pq.ParquetWriter(partial, schema, use_dictionary=not is_text, **options) as out:
        for block in itertools.chain([first], blocks):
            if any(isinstance(piece.content, Conversation) != is_chat for piece in block):
                raise UserError(f"{name} mixes conversations with plain text. Train on one or the other.")
            if any(isinstance(piece.content, str) != is_text for piece in block):
                raise UserError(f"{name} mixes text with token ids. Train on one or the other.")
            out.write_table(pa.table([list(values) for values in zip(*block, strict=True)], schema=schema))
            digest.update(repr([(len(content), bool(ends)) for content, ends in block]).encode())
            for content, _ in block:
                digest.update(content.encode() if isinstance(content, str) else content.astype("<u4").tobytes())
    return digest.hexdigest(), is_chat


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
