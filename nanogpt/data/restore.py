"""Checks that a stored run's source still gives the text that the run began on, and converts it again if need be."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from nanogpt.data import hub_datasets
from nanogpt.data.corpus import Corpus
from nanogpt.data.earlier_rules import stored_reading
from nanogpt.data.resolve import read_files
from nanogpt.data.selection import list_files, printable
from nanogpt.data.shards import is_readable, write_shard
from nanogpt.data.source import DataChanged, File, Source, digest
from nanogpt.errors import Remedy, Unreachable, UserError

Verify = Callable[[Corpus], None]  # raises unless the text agrees with what else the run recorded of it


def restore(source: Source, folder: Path, verify: Verify) -> Source:
    """Make `source` readable from `folder`, and return it, pinned anew if its revision on the Hub is gone.

    `verify` stands in for the digests of converted text or of a Hub dataset's files, if the run recorded none.
    """
    copy = folder / source.copy_name if source.copy_name else None
    if copy and source.kept:
        if not copy.exists() or digest(copy) != source.files[0].digest:
            raise UserError(f"This run's copy of {source.name} is missing or damaged. Restore {copy}.")
        return source
    has_copy = has_intact_copy(source, folder)
    for file in () if source.hub else source.files:
        _check_unchanged(file, has_copy)
    if has_copy:
        return source
    current = hub_datasets.repinned(source) if source.hub else source
    if copy:
        return _convert_again(current, copy, verify)
    if current != source and not all(file.digest for file in source.files):
        verify(Corpus(current, folder))
    return current


def has_intact_copy(source: Source, folder: Path) -> bool:
    if not source.copy_name or not (copy := folder / source.copy_name).exists():
        return False
    return digest(copy) == source.copy_digest if source.copy_digest else is_readable(copy)


def _convert_again(source: Source, copy: Path, verify: Verify) -> Source:
    """The new copy takes its place only once it has passed."""
    reading, paths = stored_reading(source), [Path(file.path) for file in source.files]
    pieces = hub_datasets.read_split(source, reading) if source.hub else read_files(paths, reading)
    copy.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=copy.parent, prefix=".convert-") as scratch:
        new = Path(scratch) / copy.name
        try:
            text_digest, _ = write_shard(pieces, new, source.name, cut_finer=bool(source.text_digest))
        except UserError as error:
            problem = error.problem.after(f"This run's {copy} is lost or damaged, and cannot be made again.")
            raise (Unreachable if isinstance(error, Unreachable) else UserError)(problem) from None
        if not source.text_digest:
            verify(Corpus(source, new.parent))
        elif text_digest != source.text_digest:
            raise other_text(source)
        new.replace(copy)
    # Another version of pyarrow writes the same text as other bytes.
    return source.model_copy(update={"copy_digest": digest(copy)}) if source.copy_digest else source


def other_text(source: Source) -> UserError:
    return DataChanged(f"{source.name} no longer reads as the text that this run began on.")


def _check_unchanged(file: File, has_copy: bool) -> None:
    """A file may be gone if the run has its own copy, but never different."""
    if (path := Path(file.path)).is_file():
        status = path.stat()
        if (status.st_size, status.st_mtime_ns) != (file.size, file.modified) and digest(path) != file.digest:
            raise DataChanged(f"{path} has changed since this run began.")
    elif not has_copy:
        raise UserError(f"This run's data {path} is gone.", Remedy("Put it back, or give its new place with $data."))


def moved(source: Source, name: str) -> Source | None:
    """`source` in its new place, if `name` holds all of its files."""
    if source.hub or source.kept:
        return None
    sizes, places = {file.size for file in source.files}, defaultdict(list)
    for path in list_files(name):
        if path.stat().st_size in sizes and printable(str(path)) == str(path) and os.access(path, os.R_OK):
            place = File.local(path)
            places[place.digest].append(place)
    files = []
    for file in source.files:
        if not places[file.digest]:
            return None
        place = places[file.digest].pop(0)
        files.append(file.model_copy(update={"path": place.path, "modified": place.modified}))
    return source.model_copy(update={"name": name, "files": tuple(files)})
