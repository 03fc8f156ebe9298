"""Writes files atomically, and reads text however it was saved: packed or not, in any usual encoding."""

import codecs
import io
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from charset_normalizer import from_bytes

from nanogpt.errors import Notify, Problem, Remedy, UserError
from nanogpt.io.unpacking import open_bytes

_BLOCK = 2**20
_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff]{5}")  # no word in Windows-1252 has so many accented letters in a row


codecs.register_error("zero", lambda error: ("\0", error.end))


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A temporary path at which to make a file or a folder. It becomes `path` on success, and is removed otherwise."""
    partial = path.absolute().parent / f".partial-{uuid.uuid4().hex}"
    try:
        yield partial
        if partial.is_dir() and path.is_dir():  # replacing it would strand a shell inside it, or fail on a mount
            for file in partial.iterdir():
                shutil.move(file, path / file.name)
        else:
            partial.replace(path)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


def read_text(
    path: Path, encoding: str | None = None, notify: Notify = lambda _: None, longest_line: int = 0
) -> Iterator[str]:
    """The text in blocks, with "\\n" line ends. No line of up to `longest_line` characters is split."""
    try:
        b"plain text".decode(encoding or "utf-8", "ignore")
    except (LookupError, ValueError):
        raise UserError(f"There is no encoding {encoding!r}. Examples: utf-8, cp1251, shift_jis.") from None
    chosen, line = _encoding_of(path, encoding), 1
    if chosen == "cp1252" and not encoding:
        notice = f"{path.name} is not UTF-8, and was read as Windows-1252."
        notify(Problem(notice, Remedy("If that is wrong, set $encoding.")))
    with io.TextIOWrapper(open_bytes(path), chosen, errors="zero") as file:
        file_mark = "\ufeff"
        while text := file.read(_BLOCK) + file.readline(longest_line):
            good, zero, _ = text.partition("\0")  # a zero byte, or bytes that did not decode
            line += good.count("\n")
            if zero:
                raise UserError(
                    f"{path.name}, line {line}: this is not {chosen.upper().replace('_', '-')} text.",
                    Remedy("Save the file as UTF-8 text, or set $encoding to its own, such as cp1251."),
                )
            yield text.removeprefix(file_mark)
            file_mark = ""


def _encoding_of(path: Path, named: str | None) -> str:
    """`named`, or else Windows-1252 where it gives sensible text, is for the files that are not Unicode."""
    with open_bytes(path) as file:
        blocks = iter(lambda: file.read(_BLOCK), b"")
        block = next((each for each in blocks if not each.isascii() or b"\0" in each), b"")
    end = next((n for n in range(_BLOCK, 0, -4) if block[n - 2 : n].isascii()), _BLOCK)  # not inside a character
    unicode = ["utf_8", "utf_16", "utf_32"] + ["utf_16_le", "utf_16_be"] * (b"\0" in block)
    for allowed in [unicode] if named or _OTHER_SCRIPT.search(block) else [unicode, ["cp1252"]]:
        if block and (best := from_bytes(block[:end], cp_isolation=allowed, preemptive_behaviour=False).best()):
            return best.encoding
    name = codecs.lookup(named or "utf-8").name
    return f"{name}-le" if name in ("utf-16", "utf-32") else name  # there is no mark to tell the order
