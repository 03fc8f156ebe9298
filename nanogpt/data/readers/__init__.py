"""Reads users' files as documents. What is ambiguous or broken is refused with its file and line."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from nanogpt.data.readers.chat_rows import conversations_of
from nanogpt.data.readers.columns import LOOK_AHEAD, pieces_of
from nanogpt.data.readers.conversations import show_layout
from nanogpt.data.readers.delimited import read_delimited
from nanogpt.data.readers.documents import DOCUMENT_FORMATS, read_document, read_plain
from nanogpt.data.readers.excel import read_excel
from nanogpt.data.readers.json_records import read_json, read_json_lines
from nanogpt.data.readers.pairs import PairRow, holds_pairs, with_prompts_apart
from nanogpt.data.readers.parquet import read_parquet
from nanogpt.data.readers.passages import MOST_PASSAGES, drafts
from nanogpt.data.readers.records import Located, Piece, ReadOptions
from nanogpt.errors import UserError
from nanogpt.io.unpacking import open_bytes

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

_AS_DOCUMENT = "Save it as .docx, .pdf or .txt."
_AS_TABLE = "Save it as .xlsx or .csv."
_KINDS = {
    ".rtf": ("a Rich Text (RTF) document", _AS_DOCUMENT),
    ".doc .docm .dotx .dotm": ("a kind of Word file", _AS_DOCUMENT),
    ".odt .ott .fodt": ("an OpenDocument text", _AS_DOCUMENT),
    ".pages .wpd .wps .one .xps .oxps .djvu": ("a document", _AS_DOCUMENT),
    ".ps .eps": ("a PostScript file", "Convert it to .pdf."),
    ".epub .mobi .azw .azw3 .fb2": ("an e-book", "Convert it to .txt or .docx."),
    ".ppt .pptx .pptm .pps .ppsx .odp .fodp": ("a presentation", "Export it as .pdf."),
    ".xls .xlsb .xlsm .xltx .ods .fods .numbers": ("a kind of spreadsheet", _AS_TABLE),
    ".gdoc .gsheet .gslides": ("a link to a file in Google Drive", "Download that file as .docx, .xlsx or .pdf."),
    ".ipynb": ("a Jupyter notebook", "Export it as Markdown or as a script."),
    ".mht .mhtml .webarchive": ("a web archive", "Save the page as .html."),
    ".eml .mbox .pst": ("e-mail", "Save the messages as .txt or .pdf."),
    ".png .jpg .jpeg .gif .webp .tif .tiff .bmp .heic": ("a picture", "Turn it into text with an OCR program."),
    ".mp3 .wav .m4a .flac .ogg .mp4 .mov .mkv .webm": ("a recording", "Give a transcript of it as .txt."),
    ".7z .rar .tar .tgz .bz2 .xz": ("an archive", "Unpack it, or pack it as .zip."),
    ".sqlite .sqlite3 .mdb .accdb .arrow .feather .npy": ("a data store", "Export its table as .csv."),
}
UNREAD_FORMATS = {suffix: kind for suffixes, kind in _KINDS.items() for suffix in suffixes.split()}

_SIGNATURES = {  # how a file begins whatever it is called: the formats that it is right for, what it is, the way out
    b"%PDF-": ((".pdf",), "a PDF", "End its name with .pdf."),
    b"{\\rtf": ((), *UNREAD_FORMATS[".rtf"]),
    b"PK\3\4": ((".docx", ".xlsx"), "a zip or Office file", "End its name with .zip, .docx or .xlsx."),
    b"\xd0\xcf\x11\xe0": ((), "an old or encrypted Office file", "Save it as .docx or .xlsx, with no password."),
}


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def read_records(path: Path, reading: ReadOptions) -> Iterator[Located]:
    """The rows of a table, or the records of a JSON file."""
    if reading.rules.knows_documents:
        refuse_unread(path, format_of(path))
    return _RECORD_READERS[format_of(path)](path, reading)


def read(path: Path, reading: ReadOptions) -> Iterator[Piece]:
    """The file's documents in order, each as one or more pieces. A file of no other format is plain text."""
    format = format_of(path)
    if format in _RECORD_READERS:
        return contents_of(read_records(path, reading), path.name, reading)
    if not reading.rules.knows_documents:
        return read_plain(path, reading)
    refuse_unread(path, format)
    if reading.chat and reading.passages is None:
        raise UserError(
            f"{path.name} is not a table, so it has no columns. Save conversations as .jsonl, .csv or .xlsx."
        )
    pieces = read_document(path, format, reading) if format in DOCUMENT_FORMATS else read_plain(path, reading)
    if reading.passages is None:
        return pieces
    text = "".join(str(text) for text, _ in itertools.islice(pieces, MOST_PASSAGES))
    if next(pieces, None):
        raise UserError(f"{path.name} is too long to write questions about. Give the parts that matter most.")
    return drafts(text, path.name.encode(errors="replace").decode(), reading.passages)


def contents_of(records: Iterable[Located], file: str, reading: ReadOptions) -> Iterator[Piece]:
    remaining = iter(records)
    first = list(itertools.islice(remaining, LOOK_AHEAD))
    if are_pairs := reading.takes_pairs and holds_pairs(record for _, record in first):
        first, remaining = list(with_prompts_apart(first)), with_prompts_apart(remaining)
    layout, records = show_layout(file, first, reading), itertools.chain(first, remaining)
    if layout:
        yield from conversations_of(records, layout, file, reading, PairRow if are_pairs else None)
    else:
        yield from pieces_of(records, file, reading)


def refuse_unread(path: Path, format: str) -> None:
    if format in UNREAD_FORMATS:
        kind, way_out = UNREAD_FORMATS[format]
        raise UserError(f"{path.name} is {kind}, and {format} files are not read. {way_out}")
    with open_bytes(path) as file:
        start = file.read(8)
    for signature, (formats, kind, way_out) in _SIGNATURES.items():
        if start.startswith(signature) and format not in formats:
            raise UserError(f"{path.name} is {kind}, and cannot be read as {format or 'text'}. {way_out}")
