"""What a run consists of beside its checkpoint and its metrics, and which of that is private.

Push, pull, fork, download and delete all go by this list.
"""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from nanogpt.data.source import digest
from nanogpt.model.adapter import BASE_FOLDER, Base
from nanogpt.model.spec import Shape
from nanogpt.store import corrections, metrics, report, scores, stages
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import REPLAY_FILE, VALIDATION_FILE, FinishedModel, Record
from nanogpt.store.run import RunFolder

Files = dict[str, Path]  # by their names in a run's folder, which are also their names on the Hub


@dataclass(frozen=True)
class Part:
    """A file or a folder that never changes once it is made."""

    name: str
    title: str  # what a message calls it
    digest: str
    is_private: bool
    is_needed: bool = False  # the run cannot go on without it, and it cannot be made again
    is_lazy: bool = False  # a pull leaves it on the Hub until it is used
    companions: tuple[str, ...] = ()  # files of the checkpoint that are copied beside it
    shape: Shape | None = None  # for the config.json among them, if the model has grown since

    def is_sound(self, folder: Path) -> bool:
        """A damaged copy must never replace a sound one, in either direction."""
        return (folder / self.name).exists() and digest_of(folder / self.name) == self.digest

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if f"{name}/".startswith(f"{self.name}/")]

    def files_in(self, folder: Path) -> Files:
        return {path.relative_to(folder).as_posix(): path for path in _files(folder / self.name)}

    def companions_in(self, snapshot: Checkpoint) -> Files:
        """A config.json of another shape is written into the snapshot."""
        folder = self.name.rpartition("/")[0]
        files = {f"{folder}/{name}": snapshot.folder / name for name in self.companions}
        if self.shape:
            self.shape.write_config(snapshot.folder, snapshot.folder / folder)
            files |= named(snapshot.folder, [f"{folder}/config.json"])
        return files


def parts(current: Checkpoint) -> list[Part]:
    record = current.record
    models = [model_part(current, model) for model in record.finished_models]
    copies = [Part(name, "set-aside copy", each, is_private=True) for name, each in record.set_aside.items()]
    return [*data_parts(record), *filter(None, [replay_part(record), base_part(current)]), *models, *copies]


def replay_part(record: Record) -> Part | None:
    """The base model's replies to general questions. They may echo the system prompt, or how the answers begin."""
    digest = record.data.replay_digest
    return Part(f"data/{REPLAY_FILE}", "replay", digest, not record.settings.share_data) if digest else None


def base_part(current: Checkpoint) -> Part | None:
    """The run's own copy of its base model. It may have learnt private text, or have a licence that forbids sharing."""
    base = Base.of(current.folder) if current.record.settings.lora_rank else None
    if base and (expected := base.revision if base.is_kept else current.record.base_digest):
        return Part(f"{BASE_FOLDER}-{base.revision}", "base model", expected, is_private=True, is_needed=True)
    return None


def data_parts(record: Record) -> list[Part]:
    """Data that has no other source, and the validation tokens, which are slow to fetch."""
    data, is_withheld = record.data, not record.settings.share_data
    is_private = is_withheld and not (data.validation or data.train).is_sample
    return [
        Part(f"data/{VALIDATION_FILE}", "validation text", data.validation_digest, is_private),
        *(
            Part(f"data/{each.copy_name}", "data", each.files[0].digest, is_withheld and each.is_upload, is_needed=True)
            for each in data.sources
            if each.kept
        ),
    ]


def model_part(current: Checkpoint, model: FinishedModel) -> Part:
    """A finished model's weights. With its companions it is a folder that `transformers` loads."""
    name = f"{stages.folder_of(model)}/{current.weights_file}"
    shared = tuple(file for file in current.model_files if file != current.weights_file)
    shape = current.record.shape_at(model.step) if model.step <= current.record.grown_at else None
    return Part(name, "finished model", model.digest, is_private=False, is_lazy=True, companions=shared, shape=shape)


def on_disk(run: RunFolder, snapshot: Checkpoint, wanted: Iterable[Part]) -> Files:
    """The files of those parts that this disk has undamaged."""
    files: Files = {}
    for part in wanted:
        if part.is_sound(run.folder):
            files |= part.files_in(run.folder) | part.companions_in(snapshot)
    return files


def add_results(run: RunFolder, snapshot: Checkpoint) -> Files:
    """Copy the metrics up to a snapshot's step, the scores, the report and the corrections into its folder."""
    copy = snapshot.folder / run.metrics.name
    if run.metrics.exists():
        shutil.copyfile(run.metrics, copy)
    copy.touch()
    metrics.truncate(copy, snapshot.record.step)
    report.merge(report.file_in(run.folder), snapshot.folder)
    merged = [*scores.merge(run.folder, snapshot.folder), *corrections.merge(run.folder, snapshot.folder)]
    return named(snapshot.folder, [copy.name, *merged, *[report.FILE] * (snapshot.folder / report.FILE).exists()])


def named(folder: Path, names: Iterable[str]) -> Files:
    return {name: folder / name for name in names}


def digest_of(path: Path) -> str:
    """Of a file, or of a folder's files with their names."""
    if path.is_file():
        return digest(path)
    listing = "".join(f"{file.relative_to(path).as_posix()} {digest(file)}\n" for file in _files(path))
    return xxhash.xxh3_128_hexdigest(listing.encode())


def _files(path: Path) -> list[Path]:
    found = () if path.is_symlink() else (path, *path.rglob("*"))
    return sorted(file for file in found if file.is_file() and not file.is_symlink())
