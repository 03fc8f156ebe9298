"""Datasets on the Hub. `datasets` resolves their names; parquet is then read directly, by row group."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from types import ModuleType
from typing import IO, Any

from huggingface_hub import DatasetInfo, HfFileSystem
from huggingface_hub.errors import RevisionNotFoundError

from nanogpt.config.settings import HUB_PREFIX
from nanogpt.data.readers import Piece, ReadOptions, contents_of
from nanogpt.data.selection import SPLIT_WORDS
from nanogpt.data.source import DataChanged, File, HubSplit, Source
from nanogpt.errors import Remedy, Unreachable, UserError
from nanogpt.io.hub_client import hub, hub_errors
from nanogpt.units import size

MAX_CONVERTED_BYTES = 20 * 10**9
_NOT_DATA = (".", "readme", "license", "config.", "dataset_info", "dataset_dict", "metadata.")


def _find_splits(name: str, reading: ReadOptions) -> dict[str, Source]:
    """Each split of `OWNER/NAME[:CONFIG]`, pinned at today's revision."""
    name = name.removeprefix(HUB_PREFIX)
    repo, _, config = name.partition(":")
    with hub_errors(f"the dataset {repo}"):
        info = hub().dataset_info(repo, files_metadata=True)
    try:
        with hub_errors(f"the dataset {repo}"):
            builder = _datasets().load_dataset_builder(repo, config or None, revision=info.sha)
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        raise UserError(f"The dataset {name} cannot be used (name a config as OWNER/NAME:CONFIG): {error}") from None
    files, config = _files_of(info), builder.config.name
    licence = info.card_data.get("license") if info.card_data else None
    licence = licence[0] if isinstance(licence, list) and licence else licence
    sources = {}
    for split, urls in builder.config.data_files.items():
        paths = sorted(url.partition(f"@{info.sha}/")[2] for url in urls)
        if not all(paths):
            raise UserError(f"The dataset {name} points to files outside its repo. Download them, and give the folder.")
        pinned = HubSplit(repo=repo, config=config, split=str(split), revision=str(info.sha), licence=licence or None)
        its_files = tuple(files.get(path) or File(path=path, size=0) for path in paths)
        sources[str(split)] = Source(name=name, files=its_files, hub=pinned, column=reading.column)
    is_declared = info.card_data and info.card_data.get("configs")
    return sources if is_declared or "train" in sources else _with_unnamed(sources, files)


def _with_unnamed(sources: dict[str, Source], files: dict[str, File]) -> dict[str, Source]:
    """`datasets` takes `blood test.csv` for a test split and drops the files beside it. Here they are all data."""
    named = {file.path for source in sources.values() for file in source.files}
    places = {(PurePosixPath(path).parent, PurePosixPath(path).suffix) for path in named}
    alike = [path for path in sorted(files) if (PurePosixPath(path).parent, PurePosixPath(path).suffix) in places]
    data = [path for path in alike if not PurePosixPath(path).name.lower().startswith(_NOT_DATA)]
    if named.issuperset(data):
        return sources
    source = next(iter(sources.values()))
    assert source.hub is not None
    split = source.hub.model_copy(update={"config": "", "split": "train"})
    train = source.model_copy(update={"files": tuple(files[path] for path in data), "hub": split})
    return {"train": train} | {name: each for name, each in sources.items() if name == "test"}


def _files_of(info: DatasetInfo) -> dict[str, File]:
    files = ((each.rfilename, each.size, each.lfs.sha256 if each.lfs else each.blob_id) for each in info.siblings or [])
    return {path: File(path=path, size=size or 0, digest=digest or "") for path, size, digest in files}


def choose_splits(name: str, reading: ReadOptions, wanted: str | None) -> tuple[Source, Source | None]:
    """The split to train on, and the one to validate on, if any."""
    splits = _find_splits(name, reading)
    wanted = wanted or ("train" if len(splits) != 1 else next(iter(splits)))
    if wanted not in splits:
        remedy = Remedy("Set $split to one of: $choices.", choices=", ".join(splits))
        raise UserError(f"{name} has no split {wanted!r}.", remedy)
    return splits[wanted], next((splits[k] for k in SPLIT_WORDS["validation"] if k in splits and k != wanted), None)


def repinned(source: Source) -> Source:
    """`source`, at today's revision if its own is gone (as when a repo's history is squashed) but its files are not."""
    split = source.hub
    assert split is not None
    try:
        with hub_errors(f"the dataset {split.repo}"):
            with suppress(RevisionNotFoundError):
                hub().dataset_info(split.repo, revision=split.revision, expand=["sha"])
                return source
            info = hub().dataset_info(split.repo, files_metadata=True)
    except Unreachable:
        return source  # reading it reports the outage
    today = _files_of(info)
    for file in source.files:
        now = today.get(file.path)
        if now is None or now.size != file.size or file.digest not in ("", now.digest):
            raise DataChanged(f"This run's revision of {source.name} is gone, and {file.path} has changed since.")
    return source.model_copy(update={"hub": split.model_copy(update={"revision": str(info.sha)})})


@contextmanager
def open_file(source: Source, file: File) -> Iterator[IO[bytes]]:
    assert source.hub is not None
    path = f"datasets/{source.hub.repo}@{source.hub.revision}/{file.path}"
    # Its read-ahead would fetch six times as much.
    with hub_errors(source.name), HfFileSystem().open(path, cache_type="none") as opened:
        yield opened


def read_split(source: Source, reading: ReadOptions) -> Iterator[Piece]:
    """All of a split that cannot be read in place, through `datasets`."""
    split = source.hub
    assert split is not None
    if (total := sum(file.size for file in source.files)) > MAX_CONVERTED_BYTES:
        raise UserError(
            f"{source.name} is {size(total)}, and at most {size(MAX_CONVERTED_BYTES)} is converted. Only text or "
            "conversations in parquet can be streamed. Choose a smaller config or split, or a parquet copy."
        )

    def values() -> Iterator[tuple[str, Any]]:
        is_plain = all(file.path.removesuffix(".gz").endswith(".txt") for file in source.files)
        options: dict[str, Any] = {"sample_by": "document"} if is_plain else {}  # as for local text: a file, not a line
        options |= {} if split.config else {"data_files": [file.path for file in source.files]}
        rows = load_dataset(
            split.repo, split.config or None, split=split.split, revision=split.revision, streaming=True, **options
        )
        return ((f"row {number}", row) for number, row in enumerate(rows, 1))

    try:
        with hub_errors(f"the dataset {split.repo}"):
            yield from contents_of(values(), source.name, reading)
    except (ValueError, TypeError) as error:
        raise UserError(f"The dataset {source.name} cannot be read: {error}") from None


def load_dataset(*args: Any, **options: Any) -> Any:
    return _datasets().load_dataset(*args, **options)


def _datasets() -> ModuleType:
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # or it asks a second service about every dataset
    datasets.disable_progress_bars()
    return datasets
