"""Unpacks gzip, Zstandard and zip files, within limits."""

import gzip
import io
import lzma
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanogpt.errors import UserError
from nanogpt.units import size

MAX_UNPACKED_BYTES = 50 * 10**9
MAX_PACKING_RATIO = 200  # prose packs about 3 to 1
_RATIO_FREE_BYTES = 256 * 10**6


def open_bytes(path: Path) -> io.BufferedReader:
    """The file's content, unpacked if it is gzip or Zstandard."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if file.peek().startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):
        return io.BufferedReader(_Unpacked(path, file))
    return file


class _Unpacked(io.RawIOBase):
    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        import pyarrow as pa

        self._path, self._file, self._size = path, file, 0
        is_gzip = file.peek().startswith(b"\x1f")
        self._stream = gzip.open(file) if is_gzip else pa.input_stream(file, "zstd")  # noqa: SIM115

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _unpacking(self._path):
            count: int = self._stream.readinto(buffer)
        self._size += count
        _check_size(self._path, self._size, self._file.tell())
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


def check_zip(path: Path) -> None:
    """zipfile reads no more of a member than its stated size. Workbooks are zip files too."""
    with _unpacking(path), zipfile.ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()), path.stat().st_size)


@contextmanager
def unzipped(path: Path) -> Iterator[Path]:
    """A temporary folder that holds the zip file's members."""
    check_zip(path)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / path.name
        with _unpacking(path), zipfile.ZipFile(path) as archive:
            if inner := [name for name in archive.namelist() if name.lower().endswith(".zip")]:
                raise UserError(f"{path.name} holds another zip file, {inner[0]}. Unpack it yourself.")
            folder.mkdir()
            archive.extractall(folder)  # which writes nothing outside it
        yield folder


@contextmanager
def _unpacking(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{path.name} cannot be unpacked ({error}). Fetch or pack it again.") from None


def check_repeats(path: Path, text_size: int) -> None:
    """A workbook or a Parquet file stores a text once, however many cells hold it."""
    _check_size(path, text_size, path.stat().st_size, "remove the text that its rows repeat, or save it as CSV")


def _check_size(path: Path, unpacked: int, packed: int, way_out: str = "unpack it yourself") -> None:
    if unpacked > min(MAX_UNPACKED_BYTES, max(_RATIO_FREE_BYTES, MAX_PACKING_RATIO * packed)):
        raise UserError(
            f"{path.name} unpacks to over {size(MAX_UNPACKED_BYTES)}, or to over {MAX_PACKING_RATIO} times "
            f"its size. If it really is text, {way_out}."
        )
