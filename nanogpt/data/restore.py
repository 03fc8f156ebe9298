"""Checks that a stored run's source still gives the text that the run began on, and converts it again if need be."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from nanogpt.data import hub_datasets, local
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers import ReadOptions
from nanogpt.data.shards import is_readable, write_shard
from nanogpt.data.source import Source, digest
from nanogpt.errors import Remedy, Unreachable, UserError

Verify = Callable[[Corpus], None]  # raises unless the text agrees with what else the run recorded of it


def restore(source: Source, folder: Path, verify: Verify) -> Source:
    """Make `source` readable from `folder`, and return it, pinned anew if its revision on the Hub is gone.

    Version 0.1 stored no digests of converted text or of a Hub dataset's files. `verify` stands in for them.
    """
    copy = folder / source.copy_name if source.copy_name else None
    if copy and source.kept:
        if not copy.exists() or digest(copy) != source.files[0].digest:
            raise UserError(f"This run's copy of {source.name} is missing or damaged. Restore {copy}.")
        return source
    has_copy = has_intact_copy(source, folder)
    if not source.hub:
        local.check_unchanged(source, has_copy)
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
    masked = source.masked or bool(source.text_digest)
    as_it_was = source.model_dump(include={"column", "encoding", "sheet", "rules"})
    reading = ReadOptions(**as_it_was, may_ask=False, masked=masked, chat=source.chat)
    paths = [Path(file.path) for file in source.files]
    pieces = hub_datasets.read_split(source, reading) if source.hub else local.read_files(paths, reading)
    copy.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=copy.parent, prefix=".convert-") as scratch:
        new = Path(scratch) / copy.name
        try:
            text_digest = write_shard(pieces, new, source.name, cut_finer=bool(source.text_digest))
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
    return UserError(
        f"{source.name} no longer reads as the text that this run began on. The run is untouched.",
        Remedy("Restore its data folder, or start a new run from this one with $init_from."),
    )
