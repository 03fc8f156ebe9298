"""Resolves a name to a `Source` with fixed content, converting it if it cannot be read in place."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nanogpt.config.settings import HUB_PREFIX, REPO_ID, SAMPLE
from nanogpt.data import hub_datasets, selection
from nanogpt.data.readers import FORMATS, Piece, ReadOptions, format_of, read
from nanogpt.data.readers.columns import pieces_of
from nanogpt.data.readers.parquet import check_parquet_size, shard_in_place
from nanogpt.data.readers.records import UNNAMED, ChatColumns
from nanogpt.data.selection import find_splits, for_training
from nanogpt.data.shards import SMALL_BYTES, Shard, TokenShard, write_shard
from nanogpt.data.source import File, Source, digest
from nanogpt.io.unpacking import unzipped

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
        return keep_source(name, read_sample(reading), copy), validation
    if is_on_hub(name):
        train, own = hub_datasets.choose_splits(name, reading, split)
        if own and not validation:
            validation = _resolve_hub(own, reading, copy.with_stem("validation"))
        return _resolve_hub(train, reading, copy), validation
    its_files = validation.files if validation and not (validation.hub or validation.kept) else ()
    found = find_splits(name, reading.notify, [Path(file.path) for file in its_files])
    paths, held_out = for_training(found, reading.notify, has_validation=bool(validation))
    if held_out:
        its_name = str(held_out[0]) if len(held_out) == 1 else absolute(name)
        validation = _resolve_local(its_name, held_out, reading, copy.with_stem("validation"))
    return _resolve_local(absolute(name), paths, reading, copy), validation


def resolve_validation(name: str, reading: ReadOptions, copy: Path) -> Source:
    """A source that is named to validate on: its validation split, if it has one."""
    if name == SAMPLE:
        return keep_source(name, read_sample(reading), copy)
    if is_on_hub(name):
        train, own = hub_datasets.choose_splits(name, reading, None)
        return _resolve_hub(own or train, reading, copy)
    return _resolve_local(absolute(name), selection.for_validation(find_splits(name, reading.notify)), reading, copy)


def resolve_uploads(
    uploads: Sequence[Path], reading: ReadOptions, copy: Path, validation: Source | None = None
) -> tuple[Source, Source | None]:
    """As `resolve_source`, for files that will not be there later."""

    def kept(paths: Sequence[Path], copy: Path) -> Source:
        check_files(paths)
        return keep_source(selection.printable(f"upload: {selection.some(paths)}"), read_files(paths, reading), copy)

    found = selection.split_by_name({path: [path.name] for path in uploads})
    paths, held_out = for_training(found, reading.notify, has_validation=bool(validation))
    return kept(paths, copy), kept(held_out, copy.with_stem("validation")) if held_out else validation


def local_files(name: str, reading: ReadOptions) -> list[Path]:
    """The files that a run would train on."""
    paths, _ = for_training(find_splits(name, reading.notify), reading.notify)
    check_files(paths)
    return paths


def keep_source(name: str, pieces: Iterator[Piece], copy: Path) -> Source:
    """Store a source that cannot be read again later, such as an upload, in `copy`."""
    _, objective = write_shard(pieces, copy, name, cut_finer=True)
    file = File(path=copy.name, size=copy.stat().st_size, digest=digest(copy))
    chat = ChatColumns() if objective else None
    return Source(name=name, files=(file,), copy_name=copy.name, kept=True, chat=chat, objective=objective or "sft")


def _converted(source: Source, pieces: Iterator[Piece], reading: ReadOptions, copy: Path) -> Source:
    text_digest, objective = write_shard(pieces, copy, source.name, cut_finer=True)
    column = reading.chosen[0] if len(reading.chosen) == 1 else reading.column
    pinned = {"copy_name": copy.name, "copy_digest": digest(copy), "text_digest": text_digest}
    chat = (reading.chat or ChatColumns()) if objective else None
    read = {"chat": chat, "objective": objective or "sft", "column": column, "masked": reading.masked}
    return source.model_copy(update=pinned | read)


def _resolve_hub(source: Source, reading: ReadOptions, copy: Path) -> Source:
    if all(file.path.endswith(".parquet") for file in source.files):
        first = source.files[0]
        shard = shard_in_place(source.name, lambda: hub_datasets.open_file(source, first), reading, takes_chat=True)
        if shard and (len(source.files) > 1 or sum(shard.rows) >= _FEW_ROWS):
            chat = {"chat": reading.chat or ChatColumns(), "layout": shard.layout} if shard.layout else {}
            return source.model_copy(update=chat or {"column": shard.column, "masked": shard.has_mask})
    return _converted(source, hub_datasets.read_split(source, reading), reading, copy)


def _resolve_local(name: str, paths: Sequence[Path], reading: ReadOptions, copy: Path) -> Source:
    check_files(paths)
    files = tuple(map(File.local, paths))
    source = Source(name=name, files=files, column=reading.column, encoding=reading.encoding, sheet=reading.sheet)
    shards = [shard for path in paths if (shard := _local_shard(path, reading))]
    if all(shard.has_pieces for shard in shards):
        is_fit = sum(file.size for file in files) >= SMALL_BYTES / 2
    else:
        is_fit = all(shard.is_bounded for shard in shards) and sum(sum(shard.rows) for shard in shards) >= _FEW_ROWS
    if len(shards) < len(paths) or not is_fit:
        return _converted(source, read_files(paths, reading), reading, copy)
    files = tuple(file.model_copy(update={"column": shard.column}) for file, shard in zip(files, shards, strict=True))
    return source.model_copy(update={"files": files, "masked": any(shard.has_mask for shard in shards)})


def _local_shard(path: Path, reading: ReadOptions) -> Shard | None:
    if path.suffix.lower() == ".parquet":
        return shard_in_place(path.name, lambda: path.open("rb"), reading, takes_chat=False)
    return TokenShard(path) if path.suffix == ".bin" else None


def check_files(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.suffix == ".bin":
            TokenShard(path).check_width()
        elif path.suffix.lower() == ".parquet":
            check_parquet_size(path)


def read_files(paths: Sequence[Path], reading: ReadOptions) -> Iterator[Piece]:
    for path in paths:
        if path.suffix.lower() == ".zip":
            with zip_members(path, reading) as members:
                yield from read_files(members, reading)
        elif (shard := _local_shard(path, reading)) and shard.has_pieces:
            for block in range(len(shard.rows)):
                yield from shard.read(block)
        else:
            yield from read(path, reading)


@contextmanager
def zip_members(path: Path, reading: ReadOptions) -> Iterator[list[Path]]:
    """The files that a folder of its members would be trained on."""
    with unzipped(path) as folder:
        found = find_splits(str(folder), reading.notify, rules=reading.rules, shown=path.name)
        paths, _ = for_training(found, reading.notify, has_validation=True)
        check_files(paths)
        yield paths


def read_sample(reading: ReadOptions) -> Iterator[Piece]:
    from pydoc_data.topics import topics

    texts = dict.fromkeys(text for _, text in sorted(topics.items()))  # a few topics share one text
    return pieces_of((("a topic", {UNNAMED: text}) for text in texts), "sample", reading)
