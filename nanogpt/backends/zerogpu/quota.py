"""What ZeroGPU's refusals mean, what a Start may still book after them, and how much to book. Pure functions."""

import math
import re
from dataclasses import dataclass, replace
from enum import Enum, auto

from nanogpt import units
from nanogpt.backends.events import RETRY_WAITS, Ended, EndOfStart
from nanogpt.backends.local import Booking
from nanogpt.errors import explain
from nanogpt.plan.estimate import FREE_SECONDS, MAX_SECONDS, SLACK, Cost, slider_range

COMPILE_ALLOWANCE = 90  # seconds added to a booking that may meet a cold cache
FREE_CALLS = 8  # in a free account's day. For advice only: decisions follow the scheduler's replies.


class Action(Enum):
    BOOK_WHAT_IS_LEFT = auto()
    BOOK_LESS = auto()
    RETRY = auto()
    HAND_OVER = auto()
    COME_BACK_LATER = auto()
    KILLED = auto()
    VISITOR_LEFT = auto()
    FAIL = auto()


@dataclass(frozen=True)
class SchedulerError:
    action: Action
    reason: str
    seconds_left: int | None = None  # as the scheduler counts them
    wait: float | None = None  # seconds until there is more


_ACTIONS = (  # the errors differ only in their title and their words
    ("No GPU was available|queue timeout", Action.RETRY, "No GPU was free."),
    (r"requested vs\. -?\d+s left", Action.BOOK_WHAT_IS_LEFT, "Today's GPU quota is used up."),
    ("runs limit", Action.COME_BACK_LATER, "Today's GPU requests are used up."),
    (
        "reached its GPU limit",
        Action.COME_BACK_LATER,
        "ZeroGPU saw no visitor's token, and the Space's own quota is used up.",
    ),
    ("pending credits exceeded", Action.COME_BACK_LATER, "Other running tasks hold all your ZeroGPU credit."),
    ("ZeroGPU quota exceeded", Action.COME_BACK_LATER, "ZeroGPU has no more time for you now."),
    ("illegal duration", Action.BOOK_LESS, "ZeroGPU allows no request long enough for one step."),
    ("Expired ZeroGPU proxy token", Action.HAND_OVER, "ZeroGPU takes even a fresh visitor's token for expired."),
    ("GPU task aborted", Action.KILLED, "The GPU worker was killed."),
    ("Connection closed by visitor", Action.VISITOR_LEFT, "The page that started it was closed."),
    (
        "ZeroGPU API /|end of stream|re-trying after queue|^(Connect|Read|Write|RemoteProtocol)(Error|Timeout)",
        Action.RETRY,
        "ZeroGPU's scheduler is not answering.",
    ),
)


def parse_scheduler_error(error: Exception) -> SchedulerError:
    title = getattr(error, "title", None)
    text = f"{title}: {getattr(error, 'message', '')}" if title else explain(error)
    for pattern, action, reason in _ACTIONS:
        if re.search(pattern, text):
            left = re.search(r"vs\. (-?\d+)s left", text)
            return SchedulerError(action, reason, int(left[1]) if left else None, _wait(text))
    return SchedulerError(Action.FAIL, f"The GPU call failed: {text}.")


def _wait(text: str) -> float | None:
    found = re.search(r"Try again in (?:(\d+) days?, )?(\d+):(\d\d):(\d\d)", text)
    return found and sum(
        int(part or 0) * unit for part, unit in zip(found.groups(), (86_400, 3600, 60, 1), strict=True)
    )


@dataclass(frozen=True)
class Quota:
    """It is replaced after each call."""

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

    def after_job(self, held: float) -> "Quota":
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


def book(steps: int, cost: Cost, *, allowance: float, limit: float, extra: float = 0) -> Booking | None:
    """Whole seconds for `steps`, or for as many as `limit` holds. None if it holds too few to be worth a call.

    In a long chunk, steps make way for the `allowance` to compile, so that one that hangs costs no more of the day.
    """
    longest = max(MAX_SECONDS, cost.seconds_for(1) + allowance)
    wanted = math.ceil(min(cost.seconds_for(steps) + allowance, longest) + extra)
    seconds = min(wanted, math.floor(min(limit, 10**9)))
    if seconds < cost.seconds_for(1):
        return None
    return Booking(min(steps, cost.steps_in(SLACK * seconds)), seconds, is_cut=seconds < wanted)


def waste_warning(steps: int, cost: Cost, steps_left: int) -> str | None:
    """Free accounts run out of calls before seconds if each call is short."""
    trained = FREE_CALLS * steps * cost.step
    if FREE_CALLS * steps >= steps_left or trained >= 0.9 * FREE_SECONDS:
        return None
    return (
        f"A free account has about {FREE_CALLS} GPU requests a day. At {steps:,} steps each they would train for "
        f"only {units.duration(trained)} of its {units.duration(FREE_SECONDS)}. "
        f"Raise the slider to about {slider_range(cost)[0]:,}."
    )
