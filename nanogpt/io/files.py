"""Atomic writes."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
