"""Times a chunk's steps: their speed, and how many more fit before the deadline and within the budget."""

import math
from typing import NamedTuple

from nanogpt.store.record import Pace, Record
from nanogpt.train.estimates import closing_margin
from nanogpt.train.job import Stopwatch

SYNC_SECONDS = 0.25  # of steps between two host syncs, at which Stop and the deadline are checked
_ENOUGH_SECONDS = 2.0  # of steps, to prefer this chunk's measure of their speed to the last one's


class Later(NamedTuple):
    """How the rest of a budget will be spent."""

    steps: int | None  # in each chunk
    seconds: float  # of steps in each, if that is None
    spare_share: float


class Clock(Stopwatch):
    steps, step_seconds = 0, 0.0  # those that were timed
    _first_step: float | None = None
    _steps_began = _steps_ended = 0.0

    def count(self, steps: int) -> float:
        """Record the steps taken since `enter`, and return the seconds that each took.

        A chunk's first step also loads or compiles kernels, so it does not count toward the measured speed.
        """
        seconds, is_first, self._steps_ended = self.in_section, not self._steps_ended, self.elapsed
        if is_first:
            self._first_step = None if self.report.section == "compile" else seconds
        elif self.report.section != "compile":
            if not self.steps:
                self._steps_began = self._steps_ended - seconds
                compiled_step = min(self.spent["compile"], seconds / steps)  # compiling ended with one step
                self.spent["compile"] -= compiled_step
                self.spent["steps"] += compiled_step
            self.steps, self.step_seconds = self.steps + steps, self.step_seconds + seconds
        return seconds / steps

    def step_time(self, record: Record) -> float | None:
        """The seconds that a step takes, validations and samples on the way included."""
        if record.pace and self.step_seconds < _ENOUGH_SECONDS:
            recent = _ENOUGH_SECONDS - self.step_seconds
            return _ENOUGH_SECONDS / (self.steps + recent / record.pace.step)
        return (self._steps_ended - self._steps_began) / self.steps if self.steps else self._first_step

    def steps_that_fit(self, record: Record) -> int:
        """Before the next host sync."""
        step = max(self.step_time(record) or 0.0, self.step_seconds / (self.steps or 1))  # the slower of the two
        left = self.job.seconds - self.elapsed - closing_margin(record, step)
        if not self.steps:
            return int(left > step)
        return max(0, math.floor(min(left / step, max(1, SYNC_SECONDS / step))))

    def pace(self, record: Record) -> Pace | None:
        if (step := self.step_time(record)) is None:
            return None
        opening = self.spent["restore"] + min(self.spent["compile"], _ENOUGH_SECONDS)
        return Pace(step=step, opening=opening, closing=self.elapsed - self._steps_ended)

    def with_estimated_end(self, record: Record, held_before: float, later: Later) -> Record:
        """Estimates the end of a timed phase from the measured speed, and fixes it before the rate falls."""
        phase, step, step_seconds = record.phase, record.step, self.step_time(record)
        if step_seconds is None:
            return record.with_phase(end=max(record.total_steps, step + 1))
        margin = closing_margin(record, step_seconds)
        overhead = record.pace.opening + record.pace.closing if record.pace else margin / 2  # of each further chunk
        spare = max(later.spare_share * (phase.budget - phase.held_before), margin)
        left = phase.budget - spare - held_before - self.elapsed - overhead / 2
        chunk_steps = later.steps or max(1, round(later.seconds / step_seconds))
        end = step + max(0, math.floor(left / (step_seconds + overhead / chunk_steps)))
        record = record.with_phase(end=min(end, phase.latest_end))
        return record.with_phase(is_estimate=step < record.phase.fixing_step)
