"""What passes between a front end and the runner: a request and controls go in, and events come out."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nanogpt import units
from nanogpt.config.settings import Overrides
from nanogpt.errors import Notify
from nanogpt.hub.choice import Side
from nanogpt.store.live import Activity, SavePoint, State
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder

POLL_SECONDS = 0.25
RETRY_WAITS = (2, 4, 8, 16, 30)  # seconds


@dataclass(frozen=True)
class Assess:
    """Make an assistant's report."""

    test: Sequence[Path] = ()  # files of examples, in place of its own


@dataclass(frozen=True)
class Predict:
    source: Path
    out: Path
    column: str | None = None  # of the questions


Errand = Assess | Predict


@dataclass(frozen=True)
class TrainRequest:
    run: RunFolder
    overrides: Overrides = field(default_factory=dict)
    default_hub: str | None = None  # for a run that has no repo yet
    uploads: Sequence[Path] = ()
    for_assistant: bool = False  # a new run's tables hold conversations
    must_be_new: bool = False
    until_step: int | None = None
    more: int | str | None = None  # steps or time, for a finished run
    time: float | None = None  # seconds to train now, at most. A finished run gets that many more.
    add: Sequence[Path] = ()  # files of new rows for an assistant
    errand: Errand | None = None  # to do in place of training
    keep: Side | None = None  # the copy that wins if the two have diverged
    cap: float | None = None  # on the seconds that ZeroGPU is held
    who: str = ""


@dataclass
class Controls:
    """What a front end may change during a Start."""

    steps_per_request: int | None = None  # None fills the machine's `chunk_seconds` at the measured speed
    hand_over_at: float | None = None  # by time.monotonic


@dataclass(frozen=True)
class Waiting:
    """What the runner is about to spend time on."""

    message: str


@dataclass(frozen=True)
class Notice:
    """Something that the user should know. It is in the run's log too."""

    message: str


@dataclass(frozen=True)
class Saved:
    record: Record
    news: str = ""  # if it is not of steps

    @property
    def message(self) -> str:
        record = self.record
        return self.news or (
            f"Step {record.progress} saved: loss {record.loss:.3f}, "
            f"validation {record.val_loss:.3f} ({record.val_bits_per_byte:.3f} bits per byte)."
        )


@dataclass(frozen=True)
class HandOver:
    """The visitor's token is about to expire. Ask for the next event from a fresh HTTP request."""


@dataclass(frozen=True)
class Ended:
    state: State
    message: str
    error: Exception | None = None
    wait: float | None = None  # seconds until there is quota again, if the scheduler has told
    save_point: SavePoint | None = None

    @property
    def activity(self) -> Activity:
        told = {"state": self.state, "message": self.message, "wait": self.wait, "save_point": self.save_point}
        return Activity(**told, written_at=time.time())


Event = Waiting | Notice | Saved | HandOver | Ended


class EndOfStart(Exception):
    def __init__(self, ending: Ended) -> None:
        self.ending = ending


def back_off(run: RunFolder, reason: str, attempt: int, notify: Notify) -> Iterator[Waiting]:
    """Wait before a retry. Unlike a retry library's sleep, it yields a countdown, and ends at Stop."""
    notify(f"{reason} Trying again in {units.duration(RETRY_WAITS[attempt])}.")
    end = time.monotonic() + RETRY_WAITS[attempt]
    while (left := end - time.monotonic()) > 0 and not run.live.stop_requested():
        yield Waiting(f"{reason} Trying again in {math.ceil(left)} s")
        time.sleep(min(left, POLL_SECONDS))
