"""Parquet files, read through from start to end."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from nanogpt.data.readers.columns import LOOK_AHEAD, MASK, choose_column, plain_name
from nanogpt.data.readers.conversations import kind_of
from nanogpt.data.readers.records import Located, ReadOptions, Record, Rules
from nanogpt.errors import UserError
from nanogpt.io.unpacking import check_repeats

_CHECKED_BYTES = 50 * 10**6  # a larger file is not read through before a run begins


def read_parquet(path: Path, reading: ReadOptions) -> Iterator[Located]:
    with decoding_parquet(path.name), path.open("rb") as file:
        yield from parquet_records(streamed(file), reading)


def check_parquet_size(path: Path) -> None:
    """Measures the text while each repeated value is still held once."""
    if path.stat().st_size > _CHECKED_BYTES:
        return
    with decoding_parquet(path.name), path.open("rb") as file:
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


def parquet_column(file: str, schema: pa.Schema, wanted: str | None) -> str:
    """The column that is read in place. The schema alone decides, so that it never changes under a run."""
    flat = [field.name for field in schema if _is_flat(field)]
    column = choose_column(file, [dict.fromkeys(flat, "text")], ReadOptions(wanted, may_ask=False))
    return column if column in flat else next(name for name in flat if plain_name(name) == plain_name(column))


def holds_tokens(kind: pa.DataType) -> bool:
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and pa.types.is_integer(kind.value_type)


def _is_flat(field: pa.Field) -> bool:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    is_text = kind in (pa.string(), pa.large_string(), pa.string_view()) or (kind, field.name) == (pa.binary(), "text")
    return is_text or holds_tokens(kind)


def streamed(file: IO[bytes]) -> pq.ParquetFile:
    return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def parquet_records(file: pq.ParquetFile, reading: ReadOptions) -> Iterator[Located]:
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
    for row, record in enumerate((record for batch in batches for record in rows_of(batch, reading.rules)), 1):
        yield f"row {row}", record | unread
    if not columns:
        yield "row 1", dict.fromkeys(schema.names)  # so that the refusal lists them


def rows_of(batch: pa.RecordBatch, rules: Rules) -> list[Record]:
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
def decoding_parquet(file: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{file} cannot be read as parquet ({error}). Fetch or write it again.") from None
