"""A text file is one document. So is a PDF, a Word file or a web page: its words, without its markup."""

import codecs
import itertools
import json
import subprocess
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from nanogpt.data.readers import extraction
from nanogpt.data.readers.records import PIECE_LENGTH, Piece, ReadOptions, cut_up
from nanogpt.data.tokenizer import cut
from nanogpt.errors import UserError
from nanogpt.io.files import read_text
from nanogpt.io.unpacking import open_bytes
from nanogpt.units import size

WEB_FORMATS = (".html", ".htm", ".xhtml")
DOCUMENT_FORMATS = (".pdf", ".docx", *WEB_FORMATS)
MAX_BYTES = 256 * 10**6
MAX_SECONDS = 300
MAX_MEMORY = 2 * 10**9

_SPLIT = "Split it, or save it as .txt."
_OCR = "Turn it into text with an OCR program."


def read_plain(path: Path, reading: ReadOptions) -> Iterator[Piece]:
    blocks = read_text(path, reading.encoding, reading.notify)
    rest = next(blocks, "") + next(blocks, "")
    if not rest.strip() and len(rest) < 2**20:
        reading.notify(f"{path.name} has no text in it.")
        return
    for text in itertools.chain([""], blocks):
        *whole, rest = cut(rest + text, PIECE_LENGTH)
        yield from (Piece(piece, False) for piece in whole)
    yield Piece(rest.removesuffix("\x1a"), True)  # DOS's end-of-file mark


def read_document(path: Path, format: str, reading: ReadOptions) -> Iterator[Piece]:
    with open_bytes(path) as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"{path.name} is over {size(MAX_BYTES)}. {_SPLIT}")
    if format in WEB_FORMATS:
        content = _as_utf8(path, content, reading)
    pages = _pages(path.name, "html" if format in WEB_FORMATS else format[1:], content)
    text = "\n\n".join(filter(None, pages))
    if not text and format in WEB_FORMATS:
        reading.notify(f"{path.name} has no text in it.")
        return
    if not text:
        raise UserError(f"{path.name} has no text in it. It may be a scan, or hold only pictures. {_OCR}")
    if format == ".pdf" and _is_garbled(text):
        raise UserError(f"{path.name} has fonts that do not say which letters they draw. {_OCR}")
    if blank := [number for number, page in enumerate(pages, 1) if not page]:
        reading.notify(
            f"{path.name}: no text on {len(blank):,} of {len(pages):,} pages, first on page {blank[0]}. "
            "Scanned pages and pictures are not read."
        )
    yield from cut_up(text)


def _as_utf8(path: Path, page: bytes, reading: ReadOptions) -> bytes:
    """A page may name its own encoding. As in browsers, Latin-1 means Windows-1252."""
    from bs4.dammit import EncodingDetector

    try:
        declared = codecs.lookup(EncodingDetector.find_declared_encoding(page, is_html=True) or "utf-8").name
    except (LookupError, ValueError):
        declared = "utf-8"
    named = None if declared.startswith(("utf", "ascii")) else "cp1252" if declared == "iso8859-1" else declared
    return "".join(read_text(path, reading.encoding or named, reading.notify)).encode()


def _pages(name: str, kind: str, content: bytes) -> list[str]:
    """A small file can keep a parser busy without end, or crash it, so it runs in a process of its own."""
    command = [sys.executable, "-P", extraction.__file__, kind, str(MAX_MEMORY)]
    try:
        done = subprocess.run(command, input=content, capture_output=True, timeout=MAX_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise UserError(f"{name} takes over {MAX_SECONDS} seconds to read. {_SPLIT}") from None
    if done.returncode == 0:
        return list(json.loads(done.stdout))
    if done.returncode == extraction.ENCRYPTED:
        raise UserError(f"{name} is encrypted. Save a copy with no password.")
    if done.returncode == extraction.DAMAGED:
        cause = done.stdout.decode(errors="replace")
        raise UserError(f"{name} cannot be read as {kind.upper()} ({cause}). Save it again, or as .txt.")
    raise UserError(f"{name} is too large or too intricate to read in {size(MAX_MEMORY)} of memory. {_SPLIT}")


def _is_garbled(text: str) -> bool:
    letters = "".join(text[:100_000].split())
    return sum(each == "\ufffd" or unicodedata.category(each) in ("Cc", "Co") for each in letters) > len(letters) / 4
