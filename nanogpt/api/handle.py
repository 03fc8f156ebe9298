"""What `Run` is built on: its folder, and the methods that only the front ends use."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nanogpt.api.values import History, Live
from nanogpt.backends.events import Controls, Event, TrainRequest
from nanogpt.errors import UserError
from nanogpt.export import card
from nanogpt.hub import catalog, mirror
from nanogpt.hub.pull import rewind, whole_files
from nanogpt.io.terminal import say
from nanogpt.runner.manage import Deletion
from nanogpt.store import checkpoint, corrections, lock, report
from nanogpt.store.corrections import Correction
from nanogpt.store.record import Record
from nanogpt.store.report import AssistantReport
from nanogpt.store.run import RunFolder
from nanogpt.store.status import Status, for_visitors

if TYPE_CHECKING:
    from nanogpt.backends.local import Backend
    from nanogpt.evaluate.inference import Model

PathLike = str | os.PathLike[str]
_THREADED_PARAMETERS = 10**8


class RunHandle:
    """The page picks its own back end, and advances training from one web request to the next. `request` holds fields
    of `TrainRequest`. Only `name` and `path` are part of the stable interface."""

    def __init__(self, name: str, home: PathLike | None = None) -> None:
        self.files = RunFolder.named(name, None if home is None else Path(home).expanduser().absolute())

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def path(self) -> Path:
        return self.files.folder

    @classmethod
    def open(cls, name: str) -> Self:
        """An existing run, by its name or its repo. It is downloaded if only the Hub holds it."""
        return cls(catalog.open_run(name).name)

    @property
    def is_on_disk(self) -> bool:
        """Even if it is damaged."""
        return bool(checkpoint.folders(self.files))

    def record(self) -> Record | None:
        """That of its newest sound checkpoint."""
        current = checkpoint.latest(self.files)
        return current.record if current else None

    def last_report(self) -> AssistantReport | None:
        """At whichever step it was made."""
        return report.read(self.path, record) if (record := self.record()) else None

    def unlearnt_corrections(self) -> list[Correction]:
        return corrections.unlearnt(self.path, record) if (record := self.record()) else []

    def live(self) -> Live:
        return Live.of(self.files)

    def history(self, now: Status) -> History:
        return History.of(self.files, now)

    def for_visitors(self, now: Status) -> Status:
        return for_visitors(self.files, now)

    def deletion(self, *, with_hub: bool = False) -> Deletion:
        return Deletion.of(self.name, self.path.parent, with_hub=with_hub)

    @contextmanager
    def whole(self) -> Iterator[dict[str, Path]]:
        """Every file of the run as it is now, by its place in a copy of the run's folder."""
        with checkpoint.snapshot(self.files) as newest:
            files = whole_files(self.files, newest)
            files |= {name: newest.folder / name for name in card.write(newest.folder, self.name, newest.record)}
            yield {f"{checkpoint.name_of(0)}/{name}": newest.folder / name for name in newest.files} | files

    def load(self, *, best: bool = False, stage: int | None = None, device: str | None = None) -> "Model":
        from nanogpt.evaluate.inference import Model

        with self._snapshot(stage) as newest:
            return Model.from_checkpoint(self.name, newest, best=best).to(device)

    def take_cores(self) -> None:
        """In a process that only replies: every core for a model that gains by them, unless training needs them."""
        import torch

        from nanogpt.train.container import cores

        has_use = (record := self.record()) and record.parameters > _THREADED_PARAMETERS
        torch.set_num_threads(cores() if has_use and not lock.holder(self.files) else 1)

    def load_base(self, ours: "Model", *, device: str | None = None) -> "Model":
        """The model that this run began from, to chat with. With LoRA it shares the weights of `ours`."""
        from nanogpt.evaluate.inference import base_of

        base = replace(ours, without_adapter=True) if ours.network.adapter else base_of(self.files, self.record())
        return base.to(device)

    def events(self, backend: "Backend", controls: Controls, **request: Any) -> Generator[Event, None, None]:
        """Train, yielding events. The last is `Ended`."""
        from nanogpt.runner import training

        return training.train(TrainRequest(self.files, **request), backend, controls)

    def fetch(self, **request: Any) -> bool:
        """Download the run from the Hub, if the Hub's copy is ahead. Returns whether the Hub answered."""
        from nanogpt.runner import resume

        return resume.fetch(TrainRequest(self.files, **request))

    def look_at_hub(self) -> bool:
        """Let `status` know whether another machine trains the run. Returns whether the Hub is ahead of this disk."""
        with suppress(UserError):
            return bool((record := self.record()) and mirror.note_elsewhere(self.files, record))
        return False

    def repo_behind(self) -> str | None:
        """Its repo, if that lacks something that `push` can give it now."""
        record, note = self.record(), self.files.live.hub.read()
        if not (record and note) or note.repo != record.settings.hub or note.diverged or lock.holder(self.files):
            return None
        return note.repo if note.problem or note.is_outdated or note.step != record.step else None

    def push(self, repo: str) -> None:
        from nanogpt.runner import resume

        resume.push_again(self.files, repo)

    def _repo_by_name(self) -> str | None:
        """Its repo, if only the Hub holds a run of this name."""
        return None if self.is_on_disk else catalog.repo_named(self.name, self.path.parent)

    @contextmanager
    def _snapshot(self, stage: int | None = None) -> Iterator[checkpoint.Checkpoint]:
        if repo := self._repo_by_name():
            say(f"Downloading {self.name} from {repo}.")
            catalog.open_run(self.name, self.path.parent)
        claimed = [checkpoint.step_of(folder) for folder in checkpoint.folders(self.files)[:1]]
        with checkpoint.snapshot(self.files) as newest:
            if claimed and not 0 <= claimed[0] <= newest.record.step:
                say(f"The latest checkpoint is damaged, so this is the one before, of step {newest.record.step:,}.")
            newest.add_system_prompt()
            yield newest if stage is None else rewind(self.files, newest, stage)
