"""What one Start may still book, as a value that is replaced after each call."""

import math
from dataclasses import dataclass, replace

from nanogpt import units
from nanogpt.backends.events import RETRY_WAITS, Ended, EndOfStart
from nanogpt.backends.zerogpu.scheduler_errors import Action, SchedulerError


@dataclass(frozen=True)
class Quota:
    cap: float = math.inf  # on held seconds
    duration_factor: float = 1.0
    held: float = 0
    quota_left: float = math.inf  # as the scheduler counts; unknown until it refuses
    quota_wait: float | None = None
    longest: float = math.inf  # booking that the scheduler allows
    retries: int = 0  # in a row, as are the expiries
    expiries: int = 0

    @property
    def limit(self) -> float:
        """The most that the next call may book."""
        return min(self.cap - self.held, self.quota_left / self.duration_factor, self.longest)

    def after_chunk(self, held: float) -> "Quota":
        return replace(self, held=self.held + held, quota_left=self.quota_left - held, retries=0, expiries=0)

    def after_refusal(self, error: SchedulerError, booked: float) -> "Quota":
        match error.action:
            case Action.BOOK_WHAT_IS_LEFT:
                left = min(error.seconds_left or 0, (booked - 1) * self.duration_factor)  # always less than before
                return replace(self, quota_left=left, quota_wait=error.wait)
            case Action.BOOK_LESS:
                return replace(self, longest=booked * 2 // 3)
            case Action.RETRY if self.retries < len(RETRY_WAITS):
                return replace(self, retries=self.retries + 1)
            case Action.RETRY:
                raise EndOfStart(
                    Ended("failed", f"{error.reason} That was attempt {self.retries + 1}. Start again later.")
                )
            case Action.HAND_OVER | Action.VISITOR_LEFT if self.expiries < 3:
                return replace(self, expiries=self.expiries + 1)
            case Action.COME_BACK_LATER:
                raise EndOfStart(Ended("out_of_quota", error.reason, wait=error.wait or self.quota_wait))
            case Action.VISITOR_LEFT:
                raise EndOfStart(Ended("paused", error.reason))
        raise EndOfStart(Ended("failed", error.reason))

    def used_up(self) -> Ended:
        """Why `limit` is too short for a chunk."""
        if self.limit == self.longest:
            return Ended("failed", "ZeroGPU allows no request long enough for a step. Train a smaller model.")
        if self.quota_left / self.duration_factor <= self.cap - self.held + 5:
            return Ended("out_of_quota", "Today's GPU quota is used up.", wait=self.quota_wait)
        return Ended(
            "paused",
            f"This Start has used its {units.duration(self.cap)} of GPU time. "
            "Another Start spends more of your quota, or your credit if the quota is gone.",
        )
