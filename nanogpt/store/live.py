"""Live status and Stop: the dot files through which the runner, its worker, and every tab and terminal talk.

They hold no training state, and one that does not fit its schema counts as absent.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import ConfigDict, Field, PlainSerializer, PlainValidator, ValidationError

from nanogpt import units
from nanogpt.data.source import FrozenModel
from nanogpt.errors import Problem, Remedy
from nanogpt.io.files import atomic_write
from nanogpt.store.phase import Count, Seconds, Share

State = Literal["new", "running", "paused", "out_of_quota", "finished", "failed"]
Section = Literal["restore", "compile", "steps", "validate", "save", "reply"]

_SECTION_LABELS: dict[Section, str] = {
    "restore": "Loading the checkpoint",
    "compile": "Compiling, which can take a minute the first time",
    "steps": "Training",
    "validate": "Validating",
    "save": "Saving",
    "reply": "Writing replies",
}


class _ProblemAsJson(FrozenModel):
    text: str
    template: str = ""
    values: dict[str, str] = {}

    @classmethod
    def of(cls, text: str) -> "_ProblemAsJson":
        problem = Problem(text)
        return cls(text=problem.text, **vars(problem.remedy) if problem.remedy else {})

    @classmethod
    def parse(cls, value: object) -> str:
        if isinstance(value, str):
            return value
        stored = cls.model_validate(value)
        return Problem(stored.text, Remedy(stored.template, **stored.values) if stored.template else None)


# Text that keeps any remedy on the disk, so that whichever front end reads it can word that.
Told = Annotated[str, PlainValidator(_ProblemAsJson.parse), PlainSerializer(_ProblemAsJson.of)]


class Holder(FrozenModel):
    """Who holds the run's lock."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    start_id: str = Field(alias="start")
    who: str


class SavePoint(FrozenModel):
    """Where a Start left its run."""

    step: Count
    repo: str | None = None
    push_problem: Told | None = None  # why that repo lacks the step

    def __str__(self) -> str:
        if self.push_problem:
            return f"Step {self.step:,} is saved on disk, but not yet to {self.repo}."
        return f"Step {self.step:,} is saved{f' to {self.repo}' if self.repo else ''}."


class Activity(FrozenModel):
    """What the runner is doing, or how its Start ended."""

    state: State
    message: Told
    save_point: SavePoint | None = None  # once the Start has ended
    posted: Seconds = Field(default_factory=lambda: time.monotonic())
    written_at: float | None = Field(None, gt=0, lt=1e11)  # Unix time, which outlasts a restart
    wait: Seconds | None = None  # seconds from then until there is quota again
    run_seconds: Seconds = 0  # of device time in the whole run
    start_seconds: Seconds = 0  # of device time since Start
    cap_seconds: Seconds | None = None

    def __str__(self) -> str:
        """As the log and the terminal word it."""
        sentences, saved = [self.message], self.save_point
        if self.state == "out_of_quota":
            when = f"in {units.duration(self.wait)}" if self.wait else "later: quotas renew within a day"
            sentences.append(f"Start again {when}.")
        if saved:
            sentences += [str(saved), *filter(None, {saved.push_problem} - {self.message})]
        return " ".join(sentences)


class Report(FrozenModel):
    """How far a job has come. It is written as the job goes, because a return value can be lost."""

    id: str
    began: Seconds  # time.monotonic()
    section: Section = "restore"
    done: Share = 0  # of its replies
    ended: bool = False
    seconds: dict[Section, float] = {}
    notices: tuple[Told, ...] = ()
    failure: Told | None = None
    fell_back_to_eager: bool = False


class HubStatus(FrozenModel):
    """What the Hub was last seen to hold."""

    repo: str
    step: Count | None = None
    problem: Told | None = None
    diverged: bool = False
    created: bool = False  # by this run
    is_public: bool = False
    owes_push: bool = False  # until the push that ends a Start, or one after it, has worked
    is_outdated: bool = False  # a push has work to do, though the repo has the last step
    exposure: Told | None = None  # what the repo's history holds of the user's, in words


class Elsewhere(FrozenModel):
    """Where another machine was last seen to train the run."""

    place: str
    step: Count  # on the Hub
    until: float  # the Unix time at which its claim lapses


class NamedData(FrozenModel):
    """The local sources that the user has named for this run."""

    keys: frozenset[str] = frozenset()


T = TypeVar("T", bound=FrozenModel)


@dataclass(frozen=True)
class StatusFile(Generic[T]):
    path: Path
    schema: type[T]

    def read(self) -> T | None:
        try:
            return self.schema.model_validate_json(self.path.read_bytes())
        except (OSError, ValidationError):
            return None

    def write(self, value: T) -> None:
        with suppress(OSError), atomic_write(self.path) as partial:  # a full disk must not fail a status update
            partial.write_text(value.model_dump_json(), encoding="utf-8")


class LiveStatus:
    def __init__(self, folder: Path) -> None:
        self.lock_file = folder / ".lock"
        self.lock_guard_file = folder / ".lock-guard"
        self.holder = StatusFile(folder / ".holder.json", Holder)
        self.activity = StatusFile(folder / ".activity.json", Activity)
        self.report = StatusFile(folder / ".report.json", Report)
        self.hub = StatusFile(folder / ".hubnote.json", HubStatus)
        self.elsewhere = StatusFile(folder / ".elsewhere.json", Elsewhere)
        self.named_data = StatusFile(folder / ".named-data.json", NamedData)
        self._stop_file = folder / ".stop"

    def request_stop(self, reason: str = "") -> None:
        """`reason` is the sentence that the Start ends with. The first request's stands."""
        with suppress(FileNotFoundError, FileExistsError):  # without the run's folder, nothing is running
            self._stop_file.touch(exist_ok=False)
            with suppress(OSError):  # a full disk loses only the reason
                self._stop_file.write_text(reason, encoding="utf-8")

    def stop_reason(self) -> str | None:
        """None unless Stop was requested."""
        try:
            return self._stop_file.read_text(encoding="utf-8", errors="replace") or "Stopped."
        except OSError:
            return None

    def stop_requested(self) -> bool:
        return self._stop_file.exists()

    def clear_stop(self) -> None:
        self._stop_file.unlink(missing_ok=True)

    def running_job(self) -> Report | None:
        """A killed job leaves its report behind, but the runner then writes a newer activity."""
        activity, report = self.activity.read(), self.report.read()
        since = activity.posted if activity else 0
        is_current = report and not report.ended and since <= report.began <= time.monotonic()
        return report if is_current else None

    def trained_elsewhere(self) -> Elsewhere | None:
        seen = self.elsewhere.read()
        return seen if seen and time.time() < seen.until else None

    def describe(self) -> str:
        """What a running run is busy with."""
        if report := self.running_job():
            return _SECTION_LABELS[report.section] + f": {report.done:.0%}" * (report.section == "reply")
        activity = self.activity.read()
        return activity.message if activity else "Starting"

    def chunk_seconds(self) -> float:
        """How long the running chunk has held its device."""
        report = self.running_job()
        return time.monotonic() - report.began if report else 0.0
