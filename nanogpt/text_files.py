"""Opens a text file however it was saved: gzipped or not, in any usual encoding, with any line ending."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from nanogpt.errors import UserError
from nanogpt.units import size

MAX_UNPACKED_BYTES = 50 * 10**9
MAX_PACKING_RATIO = 200  # prose packs about 3 to 1
_RATIO_FREE_BYTES = 256 * 10**6
_READ_BYTES = 2**20

Notify = Callable[[str], None]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# What other code pages look like when read as Windows-1252: runs of accents, capitals or signs inside words.
_NOT_WESTERN = re.compile("[À-ÿ]{4}|[^\\x00-\\x7f\\xa0]{7}|[a-z]{2}[À-ÖØ-ÞŠŽŒŸ]|[a-z][¹³¿¯±¶¼¥£ˆ‡ƒ][a-z]")


def open_text(path: Path, encoding: str | None = None, notify: Notify = lambda _: None) -> IO[str]:
    """The file as text with "\\n" line ends. All of it has been checked, so reading it cannot fail."""
    chosen = _named(encoding) if encoding else _guess(path)
    if (line := _first_bad_line(path, chosen)) is not None:
        if encoding or chosen != "utf-8" or not _is_windows_1252(path):
            raise UserError(
                f"{path.name}, line {line}: this is not {chosen.removesuffix('-sig').upper()} text. "
                "Save the file as UTF-8, or name its encoding, as in --set encoding=cp1251."
            )
        chosen = "cp1252"
        notify(f"{path.name} is not UTF-8, and was read as Windows-1252. If that is wrong, set `encoding`.")
    return io.TextIOWrapper(_unpacked(path), chosen)


def _named(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise UserError(f"There is no encoding {encoding!r}. Examples: utf-8, cp1251, shift_jis.") from None
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


def _guess(path: Path) -> str:
    start = next(_bytes(path), b"")[:4096]
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 20 + 10 * min(even, odd):  # spaces and Latin letters have a zero byte
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for part in _bytes(path):
            text = decoder.decode(part)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise UserError(f"{path.name}, line {line}: a zero byte, so this is no text file. Save it as text.")
            line += text.count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None


def _is_windows_1252(path: Path) -> bool:
    """Nearly any bytes decode as Windows-1252, so look for signs that they are something else."""
    if _first_bad_line(path, "cp1252") is not None:
        return False
    return not any(_UTF8_CHARACTER.search(part) or _NOT_WESTERN.search(part.decode("cp1252")) for part in _bytes(path))


def _unpacked(path: Path) -> io.BufferedReader | gzip.GzipFile:
    try:
        with path.open("rb") as file:
            is_gzip = file.read(2) == b"\x1f\x8b"
        return gzip.GzipFile(path) if is_gzip else path.open("rb")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _bytes(path: Path) -> Iterator[bytes]:
    with _unpacked(path) as file:
        try:
            while part := file.read(_READ_BYTES):
                if isinstance(file, gzip.GzipFile) and file.fileobj:
                    _check_unpacked_size(path, file.tell(), file.fileobj.tell())  # type: ignore[union-attr]
                yield part
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{path.name} is a broken gzip file ({error}). Fetch or pack it again.") from None


def _check_unpacked_size(path: Path, unpacked: int, packed: int) -> None:
    if unpacked > min(MAX_UNPACKED_BYTES, max(_RATIO_FREE_BYTES, MAX_PACKING_RATIO * packed)):
        raise UserError(
            f"{path.name} unpacks to over {size(MAX_UNPACKED_BYTES)}, or to over {MAX_PACKING_RATIO} times "
            "its size. If it really is text, unpack it yourself."
        )
