"""Reads local files and the built-in sample."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from nanogpt.data.readers import Piece, ReadOptions, read
from nanogpt.data.readers.columns import ENDS, UNNAMED, pieces_of
from nanogpt.data.readers.parquet import chat_layout, check_parquet_size, decoding_parquet, reads_in_place
from nanogpt.data.selection import find_splits, for_training, list_files, printable
from nanogpt.data.shards import SMALL_BYTES, ParquetShard, Shard, TokenShard
from nanogpt.data.source import File, Source, digest
from nanogpt.errors import Remedy, UserError
from nanogpt.io.unpacking import unzipped

_FEW_ROWS = 100  # fewer documents than this are cut into pieces, so that a validation share can be taken


def local_shard(path: Path, column: str | None, masked: bool = True) -> Shard:
    if path.suffix == ".bin":
        return TokenShard(path)
    with decoding_parquet(path.name):
        return ParquetShard(path.name, lambda: path.open("rb"), column, masked)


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


def check_unchanged(source: Source, has_copy: bool) -> None:
    """Files may be gone if the run has its own copy, but never different."""
    for file in source.files:
        path = Path(file.path)
        if not path.is_file():
            if has_copy:
                continue
            raise UserError(
                f"This run's data {path} is gone.", Remedy("Put it back, or give its new place with $data.")
            )
        status = path.stat()
        if (status.st_size, status.st_mtime_ns) != (file.size, file.modified) and digest(path) != file.digest:
            raise _changed(str(path))


def _changed(what: str) -> UserError:
    return UserError(
        f"{what} has changed since this run began. The run is untouched.",
        Remedy("Restore the data, or start a new run from this one with $init_from."),
    )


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
