"""Times a chunk: the seconds in each section, the speed of steps, and how many more fit before the deadline."""

import math
import time
from collections import defaultdict

from nanogpt.store.live import ChunkReport, Section
from nanogpt.store.record import Pace, Record
from nanogpt.train import estimates
from nanogpt.train.estimates import CHUNK_SECONDS, closing_margin
from nanogpt.train.request import ChunkRequest

SYNC_SECONDS = 0.25  # of steps between two host syncs, at which Stop and the deadline are checked
_ENOUGH_SECONDS = 2.0  # of steps, to prefer this chunk's measure of their speed to the last one's


class Clock:
    def __init__(self, request: ChunkRequest, began: float, *, reports: bool) -> None:
        self.request, self._reports = request, reports
        self.report = ChunkReport(id=request.id, began=began)
        self._sections: dict[Section, float] = defaultdict(float)
        self._since = began
        self.steps, self.step_seconds = 0, 0.0  # those that were timed
        self._first_step: float | None = None
        self._steps_began = self._steps_ended = 0.0
        self.update()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.report.began

    def update(self, **changes: object) -> ChunkReport:
        self.report = self.report.model_copy(update=changes | {"seconds": dict(self._sections)})
        if self._reports:
            self.request.run.live.report.write(self.report)
        return self.report

    def stop_reporting(self) -> None:
        """Another Start holds the run, and its live status."""
        self._reports = False

    def notice(self, text: str) -> None:
        self.update(notices=(*self.report.notices, text))

    def enter(self, section: Section) -> None:
        now = time.monotonic()
        self._sections[self.report.section] += now - self._since
        self._since = now
        if section != self.report.section:
            self.update(section=section)

    def count(self, steps: int) -> float:
        """Record the steps taken since `enter`, and return the seconds that each took.

        A chunk's first step also loads or compiles kernels, so it does not count toward the measured speed.
        """
        seconds, is_first, self._steps_ended = time.monotonic() - self._since, not self._steps_ended, self.elapsed
        if is_first:
            self._first_step = None if self.report.section == "compile" else seconds
        elif self.report.section != "compile":
            if not self.steps:
                self._steps_began = self._steps_ended - seconds
                compiled_step = min(self._sections["compile"], seconds / steps)  # compiling ended with one step
                self._sections["compile"] -= compiled_step
                self._sections["steps"] += compiled_step
            self.steps, self.step_seconds = self.steps + steps, self.step_seconds + seconds
        return seconds / steps

    def spent(self, section: Section) -> float:
        return self._sections[section]

    def step_time(self, record: Record) -> float | None:
        """The seconds that a step takes, validations and samples on the way included."""
        if record.pace and self.step_seconds < _ENOUGH_SECONDS:
            recent = _ENOUGH_SECONDS - self.step_seconds
            return _ENOUGH_SECONDS / (self.steps + recent / record.pace.step)
        return (self._steps_ended - self._steps_began) / self.steps if self.steps else self._first_step

    def steps_that_fit(self, record: Record) -> int:
        """Before the next host sync."""
        step = max(self.step_time(record) or 0.0, self.step_seconds / (self.steps or 1))  # the slower of the two
        left = self.request.seconds - self.elapsed - closing_margin(record, step)
        if not self.steps:
            return int(left > step)
        return max(0, math.floor(min(left / step, max(1, SYNC_SECONDS / step))))

    def pace(self, record: Record) -> Pace | None:
        if (step := self.step_time(record)) is None:
            return None
        opening = self._sections["restore"] + min(self._sections["compile"], _ENOUGH_SECONDS)
        return Pace(step=step, opening=opening, closing=self.elapsed - self._steps_ended)

    def with_estimated_end(self, record: Record) -> Record:
        """Estimates the end of a timed phase from the measured speed, and fixes it before the rate falls."""
        request, phase, step, step_seconds = self.request, record.phase, record.step, self.step_time(record)
        if step_seconds is None:
            return record.with_phase(end=max(record.total_steps, step + 1))
        margin = closing_margin(record, step_seconds)
        overhead = record.pace.opening + record.pace.closing if record.pace else margin / 2  # of each further chunk
        spare = max((1 - estimates.BUDGET_AIM) * (phase.budget - phase.held_before), margin)
        left = phase.budget - spare - request.held_seconds - self.elapsed - overhead / 2
        chunk_steps = request.later_steps or max(1, round(CHUNK_SECONDS / step_seconds))
        end = step + max(0, math.floor(left / (step_seconds + overhead / chunk_steps)))
        record = record.with_phase(end=min(end, phase.latest_end))
        return record.with_phase(is_estimate=step < record.phase.fixing_step)
