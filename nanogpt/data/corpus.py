"""Resolves a name to a `Source` with fixed content, and reads a `Source` block by block."""

import functools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from nanogpt.config.settings import REPO_ID, SAMPLE
from nanogpt.data import hub_datasets, local, selection
from nanogpt.data.readers import FORMATS, Piece, ReadOptions, format_of
from nanogpt.data.readers.columns import MASK
from nanogpt.data.readers.parquet import decoding_parquet
from nanogpt.data.readers.records import ChatColumns
from nanogpt.data.shards import ParquetShard, Shard, holds_conversations, write_shard
from nanogpt.data.source import HUB_PREFIX, File, Source, digest
from nanogpt.io.hub_client import hub_errors

_SMALL_HUB_SPLIT_ROWS = 100


class ShardBlock(NamedTuple):
    shard: int
    number: int


def is_on_hub(name: str) -> bool:
    if name.startswith(HUB_PREFIX):
        return True
    looks_like_file = format_of(Path(name)) in (*FORMATS, ".bin", ".zip") or os.path.isdir(Path(name).parent)  # noqa: PTH112
    return bool(re.fullmatch(REPO_ID + r"(:[\w.-]+)?", name)) and not looks_like_file


def absolute(name: str) -> str:
    """A source's name that means the same from any working folder."""
    return name if name == SAMPLE or is_on_hub(name) else str(Path(os.path.expanduser(name)).absolute())  # noqa: PTH111


def resolve_source(
    name: str, reading: ReadOptions, copy: Path, split: str | None = None, validation: Source | None = None
) -> tuple[Source, Source | None]:
    """The source to train on, and `validation` or else its own validation split, if any.

    A format without random access is converted to `copy`.
    """
    if name == SAMPLE:
        return copy_source(name, local.read_sample(reading), copy), validation
    if is_on_hub(name):
        splits = hub_datasets.find_splits(name, reading)
        train, own = hub_datasets.choose_splits(name, splits, split)
        if own and not validation:
            validation = _resolve_hub(own, reading, copy.with_stem("validation"))
        return _resolve_hub(train, reading, copy), validation
    found = selection.find_splits(name, reading.notify, _paths_of(validation))
    paths, held_out = selection.for_training(found, reading.notify, has_validation=bool(validation))
    if held_out:
        its_name = str(held_out[0]) if len(held_out) == 1 else absolute(name)
        validation = _resolve_local(its_name, held_out, reading, copy.with_stem("validation"))
    return _resolve_local(absolute(name), paths, reading, copy), validation


def resolve_validation(name: str, reading: ReadOptions, copy: Path) -> Source:
    """A source that is named to validate on: its validation split, if it has one."""
    if name == SAMPLE:
        return copy_source(name, local.read_sample(reading), copy)
    if is_on_hub(name):
        train, own = hub_datasets.choose_splits(name, hub_datasets.find_splits(name, reading), None)
        return _resolve_hub(own or train, reading, copy)
    found = selection.find_splits(name, reading.notify)
    return _resolve_local(absolute(name), selection.for_validation(found), reading, copy)


def resolve_uploads(
    uploads: Sequence[Path], reading: ReadOptions, copy: Path, validation: Source | None = None
) -> tuple[Source, Source | None]:
    """As `resolve_source`, for files that will not be there later."""

    def kept(paths: Sequence[Path], copy: Path) -> Source:
        local.check_files(paths)
        names = ", ".join(path.name for path in paths[:3]) + (" and others" if len(paths) > 3 else "")
        return copy_source(selection.printable(f"upload: {names}"), local.read_files(paths, reading), copy)

    found = selection.split_by_name({path: [path.name] for path in uploads})
    paths, held_out = selection.for_training(found, reading.notify, has_validation=bool(validation))
    return kept(paths, copy), kept(held_out, copy.with_stem("validation")) if held_out else validation


def local_files(name: str, reading: ReadOptions) -> list[Path]:
    """The files that a run would train on."""
    paths, _ = selection.for_training(selection.find_splits(name, reading.notify), reading.notify)
    local.check_files(paths)
    return paths


def _paths_of(source: Source | None) -> Collection[Path]:
    return [Path(file.path) for file in source.files] if source and not (source.hub or source.kept) else []


def copy_source(name: str, pieces: Iterator[Piece], copy: Path) -> Source:
    """Store a source that cannot be read again later, such as an upload, in `copy`."""
    write_shard(pieces, copy, name, cut_finer=True)
    file = File(path=copy.name, size=copy.stat().st_size, digest=digest(copy))
    return Source(name=name, files=(file,), copy_name=copy.name, kept=True, chat=_chat_columns(copy, None))


def _chat_columns(copy: Path, asked: ChatColumns | None) -> ChatColumns | None:
    return (asked or ChatColumns()) if holds_conversations(copy) else None


def _resolve_local(name: str, paths: Sequence[Path], reading: ReadOptions, copy: Path) -> Source:
    local.check_files(paths)
    files = tuple(map(File.local, paths))
    source = Source(name=name, files=files, column=reading.column, encoding=reading.encoding, sheet=reading.sheet)
    shards = local.seekable_shards(paths, reading)
    if not shards:
        return _converted(source, local.read_files(paths, reading), reading, copy)
    in_place = (
        file.model_copy(update={"column": shard.column}) if isinstance(shard, ParquetShard) else file
        for file, shard in zip(source.files, shards, strict=True)
    )
    return source.model_copy(update={"files": tuple(in_place), "masked": any(map(_has_mask, shards))})


def _resolve_hub(source: Source, reading: ReadOptions, copy: Path) -> Source:
    assert source.hub is not None
    source = source.model_copy(update={"masked": True})
    is_parquet = all(file.path.endswith(".parquet") for file in source.files)
    if is_parquet and (layout := hub_datasets.layout_of(source, reading)):
        in_place = source.model_copy(update={"chat": reading.chat or ChatColumns(), "layout": layout})
        if len(source.files) > 1 or sum(Corpus(in_place, copy.parent).shard(0).rows) >= _SMALL_HUB_SPLIT_ROWS:
            return in_place
    elif is_parquet and hub_datasets.is_flat(source, reading):
        first = Corpus(source, copy.parent).shard(0)
        assert isinstance(first, ParquetShard)
        if sum(first.rows) >= _SMALL_HUB_SPLIT_ROWS or len(source.files) > 1:
            return source.model_copy(update={"column": first.column, "masked": _has_mask(first)})
    return _converted(source, hub_datasets.read_split(source, reading), reading, copy)


def _has_mask(shard: Shard) -> bool:
    return isinstance(shard, ParquetShard) and MASK in shard.columns


def _converted(source: Source, pieces: Iterator[Piece], reading: ReadOptions, copy: Path) -> Source:
    text_digest = write_shard(pieces, copy, source.name, cut_finer=True)
    column = reading.chosen[0] if len(reading.chosen) == 1 else reading.column
    pinned = {"copy_name": copy.name, "copy_digest": digest(copy), "text_digest": text_digest}
    chat = _chat_columns(copy, reading.chat)
    return source.model_copy(update=pinned | {"chat": chat, "column": column, "masked": reading.masked})


class Corpus:
    """The blocks of a pinned source. `folder` holds the run's copy of it, if it needs one."""

    def __init__(self, source: Source, folder: Path) -> None:
        self.source, self.folder = source, folder
        self.copy = folder / source.copy_name if source.copy_name else None
        self.shard_sizes = [1] if self.copy else [file.size for file in source.files]
        self.shard = functools.lru_cache(maxsize=32)(self._open)

    def blocks(self, shard: int) -> list[ShardBlock]:
        known = None if self.copy else self.source.files[shard].blocks
        return [ShardBlock(shard, number) for number in range(known or len(self.shard(shard).rows))]

    def read(self, block: ShardBlock) -> list[Piece]:
        with self._reading(block.shard):
            return self.shard(block.shard).read(block.number)

    def pieces(self) -> Iterator[Piece]:
        """All of it, in the files' order."""
        for shard in range(len(self.shard_sizes)):
            for block in self.blocks(shard):
                yield from self.read(block)

    def _open(self, shard: int) -> Shard:
        if self.copy:
            return local.local_shard(self.copy, None)
        file = self.source.files[shard]
        with self._reading(shard):
            if self.source.hub:
                return hub_datasets.hub_shard(self.source, file)
            return local.local_shard(Path(file.path), file.column or self.source.column, self.source.masked)

    @contextmanager
    def _reading(self, shard: int) -> Iterator[None]:
        is_remote = self.source.hub and not self.copy
        remote: AbstractContextManager[None] = hub_errors(self.source.name) if is_remote else nullcontext()
        with decoding_parquet(str(self.copy or self.source.files[shard].path)), remote:
            yield
