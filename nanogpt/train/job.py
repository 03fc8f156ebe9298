"""A job is what a borrowed GPU does: from files and a time limit to files."""

import gc
import time
import traceback
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from nanogpt.errors import UserError, explain
from nanogpt.store.live import Report, Section
from nanogpt.store.run import RunFolder


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """It holds only paths and plain values, because it crosses a fork. It touches no network, ends before its
    deadline, and leaves on the disk all that a later job needs to go on, because its reply can be lost."""

    run: RunFolder  # gets its report and its log, and has the file by which it is told to stop
    seconds: float  # at most, from the moment the device is granted
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    title: ClassVar[str] = "Training"

    @abstractmethod
    def execute(self, forked_at: float | None = None) -> Report:
        """A failure is returned in the report, since an exception may not survive the way back from a worker."""

    def is_wanted(self) -> bool:
        """It may have waited long in a queue."""
        return not self.run.live.stop_requested()


class Stopwatch:
    """Counts a job's seconds in each section, and writes its report as it goes."""

    def __init__(self, job: Job, forked_at: float | None, *, reports: bool = True) -> None:
        if forked_at:  # collecting the parent's objects would copy every page that they are on
            gc.freeze()
        self.job, self.reports, self._since = job, reports, forked_at or time.monotonic()
        self.report = Report(id=job.id, began=self._since)
        self.spent: dict[Section, float] = defaultdict(float)
        self.update()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Ends the report, with any error as its failure."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = explain(error)
            if not isinstance(error, UserError):
                self.job.run.log(traceback.format_exc())
        self.enter(self.report.section)
        self.update(ended=True, failure=failure)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.report.began

    @property
    def in_section(self) -> float:
        """The seconds since `enter`."""
        return time.monotonic() - self._since

    def enter(self, section: Section) -> None:
        now = time.monotonic()
        self.spent[self.report.section] += now - self._since
        self._since = now
        if section != self.report.section:
            self.update(section=section)

    def update(self, **changes: object) -> None:
        self.report = self.report.model_copy(update=changes | {"seconds": dict(self.spent)})
        if self.reports:
            self.job.run.live.report.write(self.report)

    def notice(self, text: str) -> None:
        self.update(notices=(*self.report.notices, text))
