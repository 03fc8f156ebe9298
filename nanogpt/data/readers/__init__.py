"""Reads users' files as documents. What is ambiguous or broken is refused with its file and line."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nanogpt.data.readers.contents import contents_of
from nanogpt.data.readers.delimited import read_delimited
from nanogpt.data.readers.documents import DOCUMENT_FORMATS, read_document
from nanogpt.data.readers.excel import read_excel
from nanogpt.data.readers.json_records import read_json, read_json_lines
from nanogpt.data.readers.parquet import read_parquet
from nanogpt.data.readers.plain import read_plain
from nanogpt.data.readers.records import Located, Piece, ReadOptions
from nanogpt.data.readers.unread import refuse_unread
from nanogpt.errors import UserError

__all__ = ["DOCUMENT_FORMATS", "FORMATS", "RECORD_FORMATS", "Piece", "ReadOptions", "format_of", "read", "read_records"]

_RECORD_READERS = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".xlsx": read_excel,
    ".parquet": read_parquet,
}
RECORD_FORMATS = tuple(_RECORD_READERS)
FORMATS = (".txt", ".text", ".md", ".markdown", *RECORD_FORMATS, *DOCUMENT_FORMATS)


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def read_records(path: Path, reading: ReadOptions) -> Iterator[Located]:
    """The rows of a table, or the records of a JSON file."""
    if reading.rules >= 3:
        refuse_unread(path, format_of(path))
    return _RECORD_READERS[format_of(path)](path, reading)


def read(path: Path, reading: ReadOptions) -> Iterator[Piece]:
    """The file's documents in order, each as one or more pieces. A file of no other format is plain text."""
    format = format_of(path)
    if reading.rules < 3:  # it was read once, so what is neither Unicode nor in a named encoding is Windows-1252
        reading = replace(reading, encoding=reading.encoding or "cp1252")
    if format in _RECORD_READERS:
        return contents_of(read_records(path, reading), path.name, reading)
    if reading.rules < 3:
        return read_plain(path, reading)
    refuse_unread(path, format)
    if reading.chat:
        raise UserError(
            f"{path.name} is not a table, so it has no columns. Save conversations as .jsonl, .csv or .xlsx."
        )
    return read_document(path, format, reading) if format in DOCUMENT_FORMATS else read_plain(path, reading)
