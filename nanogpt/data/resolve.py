"""Resolves a name to a `Source` with fixed content, converting it if it cannot be read in place."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from nanogpt.config.settings import REPO_ID, SAMPLE
from nanogpt.data import hub_datasets, selection
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers import FORMATS, Piece, ReadOptions, format_of, read
from nanogpt.data.readers.columns import ENDS, MASK, pieces_of
from nanogpt.data.readers.parquet import chat_layout, check_parquet_size, decoding_parquet, reads_in_place
from nanogpt.data.readers.records import UNNAMED, ChatColumns
from nanogpt.data.selection import find_splits, for_training
from nanogpt.data.shards import (
    SMALL_BYTES,
    ParquetShard,
    Shard,
    TokenShard,
    holds_conversations,
    local_shard,
    write_shard,
)
from nanogpt.data.source import HUB_PREFIX, File, Source, digest
from nanogpt.io.unpacking import unzipped

_SMALL_HUB_SPLIT_ROWS = 100

_FEW_ROWS = 100  # fewer documents than this are cut into pieces, so that a validation share can be taken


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
        return copy_source(name, read_sample(reading), copy), validation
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
        return copy_source(name, read_sample(reading), copy)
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
        check_files(paths)
        names = ", ".join(path.name for path in paths[:3]) + (" and others" if len(paths) > 3 else "")
        return copy_source(selection.printable(f"upload: {names}"), read_files(paths, reading), copy)

    found = selection.split_by_name({path: [path.name] for path in uploads})
    paths, held_out = selection.for_training(found, reading.notify, has_validation=bool(validation))
    return kept(paths, copy), kept(held_out, copy.with_stem("validation")) if held_out else validation


def local_files(name: str, reading: ReadOptions) -> list[Path]:
    """The files that a run would train on."""
    paths, _ = selection.for_training(selection.find_splits(name, reading.notify), reading.notify)
    check_files(paths)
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
    check_files(paths)
    files = tuple(map(File.local, paths))
    source = Source(name=name, files=files, column=reading.column, encoding=reading.encoding, sheet=reading.sheet)
    shards = seekable_shards(paths, reading)
    if not shards:
        return _converted(source, read_files(paths, reading), reading, copy)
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


def check_files(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.suffix == ".bin":
            TokenShard(path).check_width()
        elif path.suffix.lower() == ".parquet":
            check_parquet_size(path)


def seekable_shards(paths: Sequence[Path], reading: ReadOptions) -> list[Shard]:
    """The files as shards, if they can all be read in place, without conversion."""
    if any(path.suffix.lower() not in (".parquet", ".bin") for path in paths):
        return []
    if not all(_is_shard(path, reading) for path in paths):
        return []
    shards = [local_shard(path, reading.column) for path in paths]
    if all(_has_pieces(shard) for shard in shards):
        return shards if sum(path.stat().st_size for path in paths) >= SMALL_BYTES / 2 else []
    is_bounded = all(getattr(shard, "is_bounded", True) for shard in shards)
    return shards if is_bounded and sum(sum(shard.rows) for shard in shards) >= _FEW_ROWS else []


def _is_shard(path: Path, reading: ReadOptions) -> bool:
    if path.suffix.lower() != ".parquet":
        return path.suffix == ".bin"
    with decoding_parquet(path.name), path.open("rb") as file:
        return not chat_layout(path.name, file, reading) and reads_in_place(path.name, file, reading)


def _has_pieces(shard: Shard) -> bool:
    """Whether its rows are pieces of bounded length rather than whole documents."""
    return not isinstance(shard, ParquetShard) or ENDS in shard.columns


def read_files(paths: Sequence[Path], reading: ReadOptions) -> Iterator[Piece]:
    for path in paths:
        if path.suffix.lower() == ".zip":
            yield from _read_zip(path, reading)
        elif _is_shard(path, reading) and _has_pieces(shard := local_shard(path, reading.column)):
            for block in range(len(shard.rows)):
                yield from shard.read(block)
        else:
            yield from read(path, reading)


def _read_zip(path: Path, reading: ReadOptions) -> Iterator[Piece]:
    """The files that a folder of its members would be trained on."""
    with unzipped(path) as folder:
        found = find_splits(str(folder), reading.notify, rules=reading.rules, shown=path.name)
        paths, _ = for_training(found, reading.notify, has_validation=True)
        check_files(paths)
        yield from read_files(paths, reading)


def read_sample(reading: ReadOptions) -> Iterator[Piece]:
    from pydoc_data.topics import topics

    texts = dict.fromkeys(text for _, text in sorted(topics.items()))  # a few topics share one text
    return pieces_of((("a topic", {UNNAMED: text}) for text in texts), "sample", reading)
