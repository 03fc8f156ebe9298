"""Parquet files: read through from start to end, or in place by blocks."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from nanogpt.data.readers.chat_rows import Row, conversations_of
from nanogpt.data.readers.columns import ENDS, LOOK_AHEAD, MASK, choose_column, plain_name, show_column
from nanogpt.data.readers.conversations import kind_of, show_layout
from nanogpt.data.readers.pairs import holds_pairs
from nanogpt.data.readers.records import Conversation, Layout, Located, Piece, ReadOptions, Record, Rules
from nanogpt.errors import UserError
from nanogpt.io.unpacking import check_repeats

_CHECKED_BYTES = 50 * 10**6  # a larger file is not read through before a run begins
MAX_BLOCK_BYTES = 16 * 2**20  # a larger row group is read as several blocks
CONVERSATION = "conversation_json"  # the column of conversations in `write_shard`

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def read_parquet(path: Path, reading: ReadOptions) -> Iterator[Located]:
    with _decoding(path.name), path.open("rb") as file:
        yield from _records(_streamed(file), reading)


class ParquetShard:
    """A block is a row group, or an equal part of an oversized one. With a `layout`, its rows are conversations."""

    def __init__(self, name: str, open_file: Opener, reading: ReadOptions, layout: Layout | None = None) -> None:
        self._name, self._open, self._rules, self.layout = name, open_file, reading.rules, layout
        with _decoding(name), open_file() as file:
            parquet = pq.ParquetFile(file)
            self._footer, schema = parquet.metadata, parquet.schema_arrow
        self.column = None if layout else _column_in_place(name, schema, reading.column)
        self._has_tokens = not layout and _holds_tokens(schema.field(self.column).type)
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
        with _decoding(self._name), self._open() as file:
            parquet = pq.ParquetFile(
                file, metadata=self._footer, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True
            )
            batches = parquet.iter_batches(1024, [group], self._columns, use_threads=False)
            pieces = itertools.chain.from_iterable(map(self._pieces, batches))
            return list(itertools.islice(pieces, rows.start, rows.stop))

    def _pieces(self, batch: pa.RecordBatch) -> Iterator[Piece]:
        if self.layout:
            records = _rows_of(batch, self._rules) if self._rules.reads_whole_records else batch.to_pylist()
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
    with _decoding(name), open_file() as file:
        parquet = _streamed(file)
        first, schema = list(itertools.islice(_records(parquet, reading), LOOK_AHEAD)), parquet.schema_arrow
    if reading.takes_pairs and holds_pairs(record for _, record in first):
        return None
    if layout := show_layout(name, first, reading):
        if not takes_chat:
            return None
        sample = name if len(first) < LOOK_AHEAD else f"{name} (its first {LOOK_AHEAD} rows)"
        list(conversations_of(first, layout, sample, reading))  # for its refusals and notices
        return ParquetShard(name, open_file, reading, layout)
    column, is_flat = show_column(name, first, reading) if first else reading.column, False
    with suppress(UserError):
        is_flat = _column_in_place(name, schema, column) == _column_in_place(name, schema, reading.column)
    return ParquetShard(name, open_file, reading) if is_flat else None


def _unmasked(ids: np.ndarray, mask: object, name: str) -> np.ndarray:
    """`ids` without their padding."""
    if mask is None:
        return ids
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise UserError(f"{name} has a row whose {MASK} does not match its token ids. Mend or drop that column.")
    return ids[np.array(mask, bool)]


def check_parquet_size(path: Path) -> None:
    """Measures the text while each repeated value is still held once."""
    if path.stat().st_size > _CHECKED_BYTES:
        return
    with _decoding(path.name), path.open("rb") as file:
        footer, size = pq.read_metadata(file), 0
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        check_repeats(path, sum(group.total_byte_size for group in groups))
        for number, group in enumerate(groups):
            leaves = map(group.column, range(group.num_columns))
            texts = [leaf.path_in_schema for leaf in leaves if _is_dictionary_of_texts(leaf)]
            parquet = pq.ParquetFile(file, metadata=footer, read_dictionary=texts)
            table = parquet.read_row_group(number, texts, use_threads=False)
            size += sum(_text_size(part) for column in table.columns for part in column.chunks)
            check_repeats(path, size)


def _is_dictionary_of_texts(leaf: pq.ColumnChunkMetaData) -> bool:
    is_readable = not any("DELTA" in encoding for encoding in leaf.encodings)  # as a dictionary, by pyarrow
    return leaf.physical_type == "BYTE_ARRAY" and leaf.has_dictionary_page and is_readable


def _text_size(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_text_size, array.flatten()))
    return _text_size(array.values) if pa.types.is_nested(array.type) else 0


def _column_in_place(file: str, schema: pa.Schema, wanted: str | None) -> str:
    """The column that is read in place. The schema alone decides, so that it never changes under a run."""
    flat = [field.name for field in schema if _is_flat(field)]
    column = choose_column(file, [dict.fromkeys(flat, "text")], ReadOptions(wanted, may_ask=False))
    return column if column in flat else next(name for name in flat if plain_name(name) == plain_name(column))


def _holds_tokens(kind: pa.DataType) -> bool:
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and pa.types.is_integer(kind.value_type)


def _is_flat(field: pa.Field) -> bool:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    is_text = kind in (pa.string(), pa.large_string(), pa.string_view()) or (kind, field.name) == (pa.binary(), "text")
    return is_text or _holds_tokens(kind)


def _streamed(file: IO[bytes]) -> pq.ParquetFile:
    return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def _records(file: pq.ParquetFile, reading: ReadOptions) -> Iterator[Located]:
    """The columns that can hold text, and all the others if `reading` may take the file for conversations."""
    schema = file.schema_arrow
    nested = {f.name for f in schema if "string" in str(f.type) and ": binary" not in str(f.type)}
    columns = [field.name for field in schema if _is_flat(field) or field.name in (*nested, MASK)]
    unread: Record = {}
    if reading.may_be_chat and reading.rules.reads_whole_records:
        columns = [f.name for f in schema if f.name in columns or not _is_binary(f) or kind_of(f.name) == "media"]
        unread = dict.fromkeys(name for name in schema.names if name not in columns)  # so that they are named
    elif any(reading.chat or ()):
        columns += [f.name for f in schema if pa.types.is_primitive(f.type) and f.name != MASK]
    batches = file.iter_batches(LOOK_AHEAD, columns=columns, use_threads=False)
    for row, record in enumerate((record for batch in batches for record in _rows_of(batch, reading.rules)), 1):
        yield f"row {row}", record | unread
    if not columns:
        yield "row 1", dict.fromkeys(schema.names)  # so that the refusal lists them


def _rows_of(batch: pa.RecordBatch, rules: Rules) -> list[Record]:
    """A 32-bit 0.1 stays 0.1, and an image is only True."""
    columns = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        is_short = field.type == pa.float32() and rules.reads_whole_records
        values = (column.cast(pa.string()).cast(pa.float64()) if is_short else column).to_pylist()
        if _is_binary(field) and kind_of(field.name) == "media":
            values = [True if value else None for value in values]
        columns[field.name] = [value.decode() if isinstance(value, bytes) else value for value in values]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_binary(field: pa.Field) -> bool:
    return "binary" in str(field.type)


@contextmanager
def _decoding(file: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{file} cannot be read as parquet ({error}). Fetch or write it again.") from None
