"""What each of ZeroGPU's errors means. They differ only in their title and their words."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from nanogpt.errors import explain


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


_ACTIONS = (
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
