"""Checkpoints: written beside the last, synced, then made current by one rename."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic_core import from_json

from nanogpt.data.chat.prompts import with_system_prompt
from nanogpt.data.source import digest
from nanogpt.data.tasks import Task
from nanogpt.data.tokenizer import CONFIG, Tokenizer
from nanogpt.errors import Remedy, UserError
from nanogpt.io.files import atomic_write
from nanogpt.model.spec import ADAPTER_CONFIG, ADAPTER_WEIGHTS, FILES, SPECS, WEIGHTS, spec_for
from nanogpt.store.formats import FORMAT, is_pushed_whole, upgraded
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder, home

MANIFEST = "manifest.json"
RECORD = "run.json"
OPTIMIZER = "optimizer.safetensors"
BEST = "best"
_LATEST_TIME = 2**33  # that can still be shown as a date
MODEL_FILES = (*FILES, "tokenizer.json", "tokenizer_config.json")
DESCRIPTION_FILES = tuple(name for name in MODEL_FILES if name != WEIGHTS)
ADAPTER_FILES = (ADAPTER_WEIGHTS, ADAPTER_CONFIG, *DESCRIPTION_FILES)


def _all_files(model_files: Iterable[str]) -> tuple[str, ...]:
    return (RECORD, OPTIMIZER, *model_files, *(f"{BEST}/{name}" for name in model_files))


_CODE_FILES = tuple(name for spec in SPECS.values() for name in spec.code)
ALL_FILES = _all_files((*MODEL_FILES, ADAPTER_WEIGHTS, ADAPTER_CONFIG, *_CODE_FILES))


class Damaged(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: Record
    digests: dict[str, str]
    trained_at: float | None = None  # Unix time of its last step. An old run may have none.
    is_pushed_whole: bool = False  # saved before there were private repos

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        """Checks the format and the record. `verify` checks the rest."""
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise UserError(
                    f"This run was saved in format {manifest['format']} by a newer nanogpt; this one reads up to "
                    f"format {FORMAT}. The run is untouched. Upgrade nanogpt to open it."
                )
            digests = dict(manifest["files"])
            if digest(folder / RECORD) != digests[RECORD]:
                raise ValueError(f"{RECORD} has changed")
            record = Record.model_validate(upgraded(from_json((folder / RECORD).read_bytes()), manifest["format"]))
            when = manifest.get("trained_at")
            trained_at = when if when and 0 < when < _LATEST_TIME else None
            found = cls(folder, record, digests, trained_at, is_pushed_whole(manifest["format"]))
            if not set(found.model_files) <= digests.keys() <= set(_all_files(found.model_files)):
                raise ValueError(f"{MANIFEST} lists the wrong files")
            return found
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            raise Damaged(f"{folder.name} is damaged ({error})") from None

    def verify(self) -> "Checkpoint":
        for name, expected in self.digests.items():
            if not (self.folder / name).is_file() or digest(self.folder / name) != expected:
                raise Damaged(f"{self.folder.name} is damaged ({name} is not as it was saved)")
        return self

    @property
    def files(self) -> list[str]:
        return [*self.digests, MANIFEST]

    @property
    def model_files(self) -> tuple[str, ...]:
        settings = self.record.settings
        return ADAPTER_FILES if settings.lora_rank else MODEL_FILES + spec_for(settings).code

    @property
    def weights_file(self) -> str:
        return ADAPTER_WEIGHTS if self.record.settings.lora_rank else WEIGHTS

    def model_folder(self, *, best: bool) -> Path:
        return self.folder / BEST if best and self.record.best else self.folder

    def task(self, kind: type[Task] | None = None) -> Task:
        """The run's own, or another `kind` with the run's tokenizer, context and system prompt."""
        record, tokenizer = self.record, Tokenizer.load(self.folder)
        s, rules = record.settings, record.data.train.rules
        return (kind or record.task)(tokenizer, s.context, record.system_prompt, rules, s.replay_share)

    def add_system_prompt(self) -> None:
        """Write it into a snapshot's chat template, for whatever chats with the model or exports it. A run's own files
        lack it, because it is the user's text."""
        if prompt := self.record.system_prompt:
            config = with_system_prompt(Tokenizer.load(self.folder), prompt).files[CONFIG]
            for best in (False, True):
                with atomic_write(self.model_folder(best=best) / CONFIG) as partial:  # the old file is a hard link
                    partial.write_bytes(config)


def name_of(number: int) -> str:
    return f"checkpoint-{number:08d}"


def folders(run: RunFolder) -> list[Path]:
    """Newest first."""
    return sorted(run.folder.glob("checkpoint-" + "[0-9]" * 8), reverse=True)


def latest(run: RunFolder, *, verified: bool = False) -> Checkpoint | None:
    """The newest checkpoint that is not damaged."""
    while True:
        seen = folders(run)
        for folder in seen:
            with suppress(Damaged):
                return Checkpoint.read(folder).verify() if verified else Checkpoint.read(folder)
        if seen == folders(run):  # otherwise a save replaced them meanwhile; list them again
            return None


def missing(run: RunFolder) -> UserError:
    if folders(run):
        repair = Remedy("If the Hub has a copy, training the run repairs it from there; $hub names the repo.")
        return Damaged(f"The run {run.name} is damaged.", repair)
    others = ", ".join(other.name for other in local_runs(run.folder.parent)) or "none"
    return UserError(f"There is no run {run.name} in {run.folder.parent}. The runs there: {others}.")


def local_runs(parent: Path | None = None) -> list[RunFolder]:
    return [run for run in map(RunFolder, sorted((parent or home()).glob("*/"))) if folders(run)]


@contextmanager
def scratch(run: RunFolder, purpose: str) -> Iterator[Path]:
    folder = run.scratch(purpose)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def commit(run: RunFolder, staging: Path, record: Record) -> Checkpoint:
    """Make the files in `staging`, with `record`, the run's current checkpoint."""
    return _commit(run, staging, record, time.time() if record.step else None)


def _commit(run: RunFolder, staging: Path, record: Record, trained_at: float | None) -> Checkpoint:
    for folder in filter(Path.exists, (staging, staging / BEST)):
        spec_for(record.settings).write_code(folder)
    by_inode: dict[int, str] = {}  # best/ is often hard-linked to the latest weights: hash those once
    digests = {}
    for name in ALL_FILES:
        if (path := staging / name).exists():
            inode = path.stat().st_ino
            digests[name] = by_inode[inode] = by_inode.get(inode) or digest(path)
    return install(run, rewrite(Checkpoint(staging, record, digests, trained_at), record))


def rewrite(staged: Checkpoint, record: Record) -> Checkpoint:
    """Give a checkpoint in a scratch folder a new record. Its old one may be a hard link, so is replaced."""
    with atomic_write(staged.folder / RECORD) as partial:
        partial.write_text(record.model_dump_json(indent=1), encoding="utf-8")
    digests = staged.digests | {RECORD: digest(staged.folder / RECORD)}
    manifest = {"format": FORMAT, "files": digests, "trained_at": staged.trained_at}
    with atomic_write(staged.folder / MANIFEST) as partial:
        partial.write_text(json.dumps(manifest, indent=1, sort_keys=True))
    return Checkpoint(staged.folder, record, digests, staged.trained_at)


def install(run: RunFolder, staged: Checkpoint) -> Checkpoint:
    for path in [*staged.folder.rglob("*"), staged.folder, *([run.metrics] if run.metrics.exists() else [])]:
        _sync(path)
    older = folders(run)
    folder = run.folder / name_of(int(older[0].name[-8:]) + 1 if older else 0)
    staged.folder.rename(folder)
    _sync(run.folder)
    # Keep one of an earlier step as a fallback. One of the same step is hard-linked, so would share any damage.
    spare = next((old for old in older if 0 <= step_of(old) < staged.record.step), None)
    for old in older:
        if old != spare:
            discard(run, old)
    return replace(staged, folder=folder)


def amend(run: RunFolder, checkpoint: Checkpoint, record: Record) -> Checkpoint:
    """The same tensors under a new record."""
    with scratch(run, "save") as staging:
        link(checkpoint.folder, staging, checkpoint.digests.keys() - {RECORD})
        return _commit(run, staging, record, checkpoint.trained_at)


def discard(run: RunFolder, folder: Path) -> None:
    trash = run.folder / f".scratch-{os.getpid()}-old-{folder.name}"
    shutil.rmtree(folder.rename(trash), ignore_errors=True)  # renamed first, so no reader sees half of it


@contextmanager
def snapshot(run: RunFolder) -> Iterator[Checkpoint]:
    """The newest verified checkpoint, linked into a scratch folder that later saves do not change."""
    run.check_no_links()
    while True:
        current = latest(run, verified=True)
        if current is None:
            raise missing(run)
        with scratch(run, "snapshot") as folder:
            try:
                link(current.folder, folder, current.files)
            except FileNotFoundError:
                continue  # a save has just replaced it
            yield replace(current, folder=folder)
            return


def keep_milestone(run: RunFolder, checkpoint: Checkpoint) -> None:
    milestone = run.folder / "milestones" / f"step-{checkpoint.record.step}"
    milestone.parent.mkdir(exist_ok=True)
    with scratch(run, "save") as staging:
        link(checkpoint.folder, staging, checkpoint.files)
        shutil.rmtree(milestone, ignore_errors=True)
        staging.rename(milestone)


def link(source: Path, target: Path, names: Iterable[str]) -> None:
    link_files({name: source / name for name in names}, target)


def link_files(files: Mapping[str, Path], target: Path) -> None:
    for name, path in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (target / name).hardlink_to(path)
        except FileNotFoundError:
            raise
        except OSError:  # this file system has no hard links
            shutil.copyfile(path, target / name)


@contextmanager
def scratch_beside(run: RunFolder) -> Iterator[RunFolder]:
    """A place out of sight to build the run in, or to move it to. If its process dies, `sweep` removes it."""
    run.folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch(RunFolder(run.folder.parent), "run") as folder:
        yield RunFolder(folder / run.name)


def sweep(home: Path) -> None:
    """Remove what killed forks and deletions left in the folder of all runs."""
    for folder in home.glob(".scratch-*-run-*"):
        if (made_by := re.match(r"\.scratch-(\d{1,9})-", folder.name)) and not _is_alive(int(made_by[1])):
            shutil.rmtree(folder, ignore_errors=True)


def remove_leftovers(run: RunFolder) -> None:
    """Remove what killed processes left behind, and any save that an orphaned worker has begun."""
    sweep(run.folder.parent)
    for folder in run.folder.glob(".scratch-*"):
        snapshot_of = re.match(r"\.scratch-(\d{1,9})-snapshot-", folder.name)
        if not (snapshot_of and _is_alive(int(snapshot_of[1]))):
            shutil.rmtree(folder, ignore_errors=True)
    for file in [*run.folder.glob(".partial-*"), *run.data.glob(".partial-*")]:
        file.unlink(missing_ok=True)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def step_of(folder: Path) -> int:
    """-1 if its record cannot be read."""
    try:
        return Checkpoint.read(folder).record.step
    except Damaged:
        return -1


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
