"""Exports a model as a `transformers` folder, and streams files as a zip archive."""

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nanogpt.errors import UserError
from nanogpt.export.verify import check_logits
from nanogpt.io.files import atomic_write
from nanogpt.model.adapter import read_adapter
from nanogpt.model.folder import spec_for_config
from nanogpt.store.checkpoint import DESCRIPTION_FILES, MODEL_FILES


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which appears at `path` only if that succeeds."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists, and was left alone. Name a new or empty folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as partial:
        partial.mkdir()
        yield partial


@contextmanager
def merged(model: Path) -> Iterator[Path]:
    """A stock model's folder: `model` itself, or a temporary one with its adapter merged into the base, and checked."""
    if read_adapter(model) is None:
        yield model
        return
    # On the run's disk, and named so that the next Start removes it if this process dies.
    with tempfile.TemporaryDirectory(prefix=f".scratch-{os.getpid()}-snapshot-", dir=model.parent) as folder:
        _merge(model, Path(folder))
        yield Path(folder)


def _merge(adapter: Path, out: Path) -> None:
    from nanogpt.model.folder import load_merged

    load_merged(adapter).save_pretrained(out, max_shard_size="10000GB")
    for name in DESCRIPTION_FILES:
        shutil.copyfile(adapter / name, out / name)
    shutil.copymode(out / "config.json", out / "model.safetensors")  # safetensors writes for its owner alone
    check_logits(out, original=adapter)


def export_folder(model: Path, out: Path, *, check: Callable[[Path], None] = check_logits) -> Path:
    """A caller that must not run torch in its own process passes a `check` that runs `check_logits` in another."""
    if read_adapter(model) is not None:
        with new_folder(out) as folder:
            _merge(model, folder)
        return out
    from nanogpt.model.folder import read_config

    check(model)
    with new_folder(out) as folder:
        for name in MODEL_FILES:
            shutil.copyfile(model / name, folder / name)  # not linked: an edit must not reach the run
        spec_for_config(read_config(model)).write_code(folder)
    return out


class _Pipe(io.RawIOBase):
    def __init__(self) -> None:
        self.buffer = bytearray()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.buffer += data
        return len(data)

    def take(self) -> bytes:
        taken, self.buffer = bytes(self.buffer), bytearray()
        return taken


def zipped(files: Iterable[tuple[str, Path]]) -> Iterator[bytes]:
    """A zip archive of files by name, made as it is read, so that a download needs no copy on disk."""
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, path in files:
            with archive.open(zipfile.ZipInfo.from_file(path, name), "w") as member:
                for part in parts_of(path):
                    member.write(part)
                    yield pipe.take()
    yield pipe.take()


def parts_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while part := file.read(2**20):
            yield part
