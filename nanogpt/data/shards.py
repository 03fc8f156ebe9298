"""Shards: files with random access to blocks of bounded size."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from nanogpt.data.readers import Piece
from nanogpt.data.readers.chat_rows import Row, kind_of
from nanogpt.data.readers.columns import ENDS, MASK
from nanogpt.data.readers.parquet import decoding_parquet, holds_tokens, parquet_column, rows_of
from nanogpt.data.readers.records import PIECE_LENGTH, Content, Conversation, Layout, Rules
from nanogpt.data.tokenizer import cut
from nanogpt.errors import UserError
from nanogpt.io.files import atomic_write

BLOCK_BYTES = 2**20  # the size of a row group in `write_shard`
MAX_BLOCK_BYTES = 16 * 2**20  # a larger row group is read as several blocks
BYTES_PER_TOKEN = 4  # nominal, to compare the size of token ids with that of text
CONVERSATION = "conversation_json"  # the column of conversations in `write_shard`
SMALL_BYTES = 32_000  # a source under this size is cut finer, or one piece would exceed its validation share
_FINE_LENGTH = 32


class Shard(Protocol):
    rows: list[int]  # in each block

    def read(self, block: int) -> list[Piece]: ...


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
    """A block is a row group, or an equal part of an oversized one."""

    def __init__(self, name: str, open_file: Callable[[], IO[bytes]], column: str | None, masked: bool) -> None:
        self._open = open_file
        with open_file() as file:
            parquet = pq.ParquetFile(file)
            self._footer, schema = parquet.metadata, parquet.schema_arrow
        self._name = name
        measured = self._choose_columns(schema, column, masked)
        paths = [self._footer.schema.column(index).path for index in range(self._footer.num_columns)]
        leaves = [i for i, path in enumerate(paths) if (path + ".").startswith(tuple(f"{c}." for c in measured))]
        leaves = leaves if isinstance(self, ChatShard) else leaves[:1]

        self._blocks: list[tuple[int, range]] = []
        self.is_bounded = True
        for number in range(self._footer.num_row_groups):
            group = self._footer.row_group(number)
            parts = -(-sum(group.column(leaf).total_uncompressed_size for leaf in leaves) // MAX_BLOCK_BYTES) or 1
            self.is_bounded &= parts == 1
            edges = [group.num_rows * part // parts for part in range(parts + 1)]
            self._blocks += [(number, range(a, b)) for a, b in itertools.pairwise(edges) if a < b]
        self.rows = [len(rows) for _, rows in self._blocks]

    def _choose_columns(self, schema: pa.Schema, column: str | None, masked: bool) -> list[str]:
        """Returns those whose size decides the blocks."""
        self.column = parquet_column(self._name, schema, column)
        self.has_tokens = holds_tokens(schema.field(self.column).type)
        self.columns = [self.column, *([ENDS] if ENDS in schema.names else [])]
        self.columns += [MASK] if masked and self.has_tokens and MASK in schema.names else []
        return [self.column]

    def read(self, block: int) -> list[Piece]:
        group, rows = self._blocks[block]
        buffer = 0 if self.is_bounded else MAX_BLOCK_BYTES  # 0 fetches the column in one request
        with self._open() as file:
            parquet = pq.ParquetFile(
                file, metadata=self._footer, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True
            )
            batches = parquet.iter_batches(1024, [group], self.columns, use_threads=False)
            pieces = (piece for batch in batches for piece in self._pieces(batch))
            return list(itertools.islice(pieces, rows.start, rows.stop))

    def _pieces(self, batch: pa.RecordBatch) -> Iterator[Piece]:
        column = batch[self.column]
        if self.has_tokens:
            contents = [row.values.to_numpy() if row.is_valid else np.empty(0, np.uint32) for row in column]
            if MASK in self.columns:
                masks = batch[MASK].to_pylist()
                contents = [_unmasked(ids, mask, self._name) for ids, mask in zip(contents, masks, strict=True)]
        else:
            contents = [text.decode() if isinstance(text, bytes) else text or "" for text in column.to_pylist()]
        if self.columns == [CONVERSATION, ENDS]:
            return (Piece(Conversation(text), True) for text in contents)
        if ENDS in self.columns:
            return map(Piece, contents, batch[ENDS].to_pylist())
        return (Piece("" if isinstance(text, str) and text.isspace() else text, True) for text in contents)


class ChatShard(ParquetShard):
    """Conversations, read in place. A broken row reads as blank, since nobody can mend it under a run."""

    def __init__(self, name: str, open_file: Callable[[], IO[bytes]], layout: Layout, rules: Rules) -> None:
        self._layout, self._rules = layout, rules
        super().__init__(name, open_file, None, masked=False)

    def _choose_columns(self, schema: pa.Schema, column: str | None, masked: bool) -> list[str]:
        self.columns = [
            name for name in schema.names if name in self._layout or (self._rules.reads_whole_records and kind_of(name))
        ]
        if missing := {self._layout.prompt, self._layout.response} - {None, *self.columns}:
            raise UserError(f"{self._name} has no column {missing.pop()!r}, as the dataset's first file has.")
        return self.columns

    def _pieces(self, batch: pa.RecordBatch) -> Iterator[Piece]:
        for record in rows_of(batch, self._rules) if self._rules.reads_whole_records else batch.to_pylist():
            try:
                messages = Row(record, self._layout, self._name).messages(self._rules)
            except UserError:
                messages = []
            yield Piece(Conversation.of(messages) if messages else "", True)


def holds_conversations(path: Path) -> bool:
    """Of a file from `write_shard`."""
    return CONVERSATION in pq.read_schema(path).names


def _unmasked(ids: np.ndarray, mask: object, name: str) -> np.ndarray:
    """`ids` without their padding."""
    if mask is None:
        return ids
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise UserError(f"{name} has a row whose {MASK} does not match its token ids. Mend or drop that column.")
    return ids[np.array(mask, bool)]


class TokenShard:
    """A flat file of 16-bit token ids, as nanoGPT writes, with or without the header of llm.c."""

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
        return [Piece(ids[start : start + PIECE_LENGTH], False) for start in range(0, len(ids), PIECE_LENGTH)]


def local_shard(path: Path, column: str | None, masked: bool = True) -> Shard:
    if path.suffix == ".bin":
        return TokenShard(path)
    with decoding_parquet(path.name):
        return ParquetShard(path.name, lambda: path.open("rb"), column, masked)


def write_shard(pieces: Iterable[Piece], path: Path, name: str, *, cut_finer: bool = False) -> str:
    """Write `pieces` of the source `name` as parquet that `ParquetShard` reads. The write is atomic.

    Returns a digest of the pieces and their blocks, which fix a run's tokens and their order.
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
    return digest.hexdigest()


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
        parts: list[Content] = [*cut(content, _FINE_LENGTH)] if isinstance(content, str) else _cut_ids(content)
        yield from (Piece(part, ends and index == len(parts)) for index, part in enumerate(parts, 1))


def _cut_ids(ids: np.ndarray) -> list[Content]:
    return [*np.split(ids, range(_FINE_LENGTH, len(ids), _FINE_LENGTH))]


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
