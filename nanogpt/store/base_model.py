"""The frozen base of a LoRA run: a copy of it is kept in the run's folder, unless its commit on the Hub will last."""

import shutil
from collections.abc import Callable
from pathlib import Path

from nanogpt.model.adapter import BASE_FILES, BASE_FOLDER, Base
from nanogpt.store import checkpoint
from nanogpt.store.inventory import digest_of
from nanogpt.store.run import RunFolder


def keep(run: RunFolder, write: Callable[[Path], object], expected: Base | None = None) -> Base:
    """Keep the model that `write` puts into a folder: a local one, or else the Hub's that is `expected`."""
    with checkpoint.scratch(run, "save") as staging:
        write(staging)
        base = expected if expected and not expected.is_kept else Base(BASE_FOLDER, digest_of(staging))
        if expected and base != expected:
            raise expected.missing()
        shutil.rmtree(base.kept_in(run.folder), ignore_errors=True)
        staging.rename(base.kept_in(run.folder))
    return base


def link_files(source: Path, target: Path) -> None:
    """Without any symbolic links, of which a folder in the Hub's cache is made."""
    for path in (path for pattern in BASE_FILES for path in source.glob(pattern)):
        if path.suffix == ".json":  # these get edited in place, which a hard link would share
            shutil.copyfile(path, target / path.name)
        else:
            checkpoint.link_files({path.name: path.resolve()}, target)
