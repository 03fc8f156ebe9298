"""Which files of this machine a run may read: those that its user named.

run.json may come from anyone, so a path in it is no permission. The run's folder keeps a note of the sources that
were named here. The note is tied to the folder's inode, so a copy of the folder does not inherit it.
"""

import glob
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from nanogpt.config.settings import Overrides
from nanogpt.data.source import File, Source, digest
from nanogpt.errors import Remedy, UserError
from nanogpt.store.live import NamedData
from nanogpt.store.record import VALIDATION_FILE, Record
from nanogpt.store.run import RunFolder


def allow(run: RunFolder, sources: Iterable[Source]) -> None:
    note = run.live.named_data.read() or NamedData()
    run.live.named_data.write(NamedData(keys=note.keys | {_key(run, source) for source in sources}))


def allow_named(run: RunFolder, record: Record, overrides: Overrides) -> None:
    """Note the sources whose files the user names in `overrides`, beside those that the run may read already."""
    places = [Path(name).expanduser().absolute() for key in ("data", "val_data") if (name := overrides.get(key))]
    named = {*places, *(Path(path) for place in places for path in glob.glob(str(place), recursive=True))}  # noqa: PTH207
    named |= {path.with_name("val.bin") for path in named if path.name == "train.bin"}

    def is_inside(name: str) -> bool:
        path = Path(name)
        return any(place in named and ".." not in path.relative_to(place).parts for place in (path, *path.parents))

    def is_named(source: Source) -> bool:
        listed = [source.name] if source is record.data.train else []  # a resume looks there for new files
        return all(map(is_inside, [*listed, *(file.path for file in source.files)]))

    sources = [source for source in record.data.sources if not (source.hub or source.kept)]
    allow(run, [source for source in sources if is_named(source) or may_read(run, source)])


def may_read(run: RunFolder, source: Source) -> bool:
    """Whether the run may go to the source itself, and not only to its own copy."""
    if source.kept:
        return True
    if source.hub:  # `datasets` makes the copy, and would take such a name for files of this machine
        return not source.copy_name or ("/" in source.hub.repo and not Path(source.hub.repo).exists())
    if note := run.live.named_data.read():
        return _key(run, source) in note.keys
    return all(map(_was_pinned_here, source.files))  # a folder with no note, such as an unzipped download


def refusal(source: Source, setting: Literal["data", "val_data"]) -> UserError:
    if source.hub:
        return UserError(
            f"This run's Hub dataset {source.hub.repo} cannot be told from files of this machine, so it was not "
            "read. The run is untouched. If a folder here has that name, work from another one."
        )
    return UserError(
        f"This run's data is local ({source.name}), and nothing shows that you chose it on this machine, so it was "
        "not read. The run is untouched.",
        Remedy(f"If it is yours, train it once in a terminal, with its place as ${setting}."),
    )


def require_for_validation(run: RunFolder, record: Record) -> None:
    """Validation tokens that are lost or damaged are made again from their source."""
    data, path = record.data, run.data / VALIDATION_FILE
    source = data.validation or data.train
    if not (path.exists() and digest(path) == data.validation_digest) and not may_read(run, source):
        raise refusal(source, "val_data" if record.settings.val_data else "data")


def _key(run: RunFolder, source: Source) -> str:
    facts = [run.folder.stat().st_ino, source.name, [file.path for file in source.files]]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _was_pinned_here(file: File) -> bool:
    """Only someone who had this very file knows its time to the nanosecond, and its digest."""
    path = Path(file.path)
    try:
        status = path.stat()
        is_same = path.is_file() and (status.st_size, status.st_mtime_ns) == (file.size, file.modified)
        return is_same and digest(path) == file.digest
    except (OSError, ValueError):
        return False
