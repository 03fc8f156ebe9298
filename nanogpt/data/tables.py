"""Writes records as a table. No text in it can become a formula."""

import codecs
import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanogpt.data.readers.records import Record
from nanogpt.errors import UserError
from nanogpt.io.files import atomic_write

WRITTEN_FORMATS = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet")
_FORMULA = re.compile(r"(?![+-]?[\d.,]*\s*$)\s*[=+@-]|[\t\r]")  # as a spreadsheet reads a CSV's cell; not a number
_NUMBER = re.compile(r"0|-?[1-9]\d{0,9}(\.\d{0,4}[1-9])?|-?0\.\d{0,3}[1-9]")  # that a sheet shows as it is written
_MAX_CELL = 32_767  # characters, in Excel


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in WRITTEN_FORMATS:
        raise UserError(f"{path.name} cannot be written. End its name with one of: {' '.join(WRITTEN_FORMATS)}.")
    if path.exists():
        raise UserError(f"{path} already exists, and was left alone. Name a new file.")


def write_table(records: Sequence[Record], path: Path, like: Path | None = None) -> None:
    """Excel needs a byte-order mark in a CSV, and scripts trip on it. It gets one unless it is `like` plain text."""
    format, columns = path.suffix.lower(), list({key: None for record in records for key in record})
    rows = [columns, *([_text(record.get(key)) for key in columns] for record in records)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as partial:
        if format == ".xlsx":
            _write_workbook(rows, partial)
        elif format == ".parquet":
            _write_parquet(records, rows, partial)
        elif format in (".json", ".jsonl"):
            lines = [json.dumps(record, ensure_ascii=False, default=str) for record in records]
            text = "\n".join(lines) if format == ".jsonl" else "[\n" + ",\n".join(lines) + "\n]"
            partial.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
        else:
            encoding = "utf-8" if like and not _is_for_excel(like) else "utf-8-sig"
            with partial.open("w", encoding=encoding, errors="replace", newline="") as file:
                writer = csv.writer(file, delimiter="\t" if format == ".tsv" else ",")
                writer.writerows([f"'{cell}" if _FORMULA.match(cell) else cell for cell in row] for row in rows)


def _is_for_excel(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, b"PK"))


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _write_workbook(rows: Sequence[Sequence[str]], path: Path) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    def cell(text: str) -> Any:
        if not text or _NUMBER.fullmatch(text):
            return json.loads(text or "null")
        made = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("", text))
        made.data_type = "s"  # openpyxl takes text that starts with = for a formula
        return made

    if any(len(text) > _MAX_CELL for row in rows for text in row):
        raise UserError(f"A workbook's cell holds at most {_MAX_CELL:,} characters. Write the table as .csv.")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in rows:
        sheet.append(list(map(cell, row)))
    book.save(path)


def _write_parquet(records: Sequence[Record], rows: Sequence[Sequence[str]], path: Path) -> None:
    """A column of mixed types is written as text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(name: str, *texts: str) -> Any:
        try:
            return pa.array([record.get(name) for record in records])
        except (pa.ArrowException, OverflowError):
            return pa.array(texts)

    pq.write_table(pa.table({each[0]: column(*each) for each in zip(*rows, strict=True)}), path)
