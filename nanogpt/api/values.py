"""What the API returns to a front end, and the tables and charts that show it."""

import functools
import statistics
import threading
from dataclasses import dataclass
from typing import Self

from nanogpt.backends.events import Assess, Controls, Ended, Errand, Event, HandOver, Notice, Predict, Saved
from nanogpt.data.first_rows import FirstRows, Question
from nanogpt.data.readers import FORMATS
from nanogpt.data.readers.columns import ColumnNeeded
from nanogpt.data.readers.excel import SheetNeeded
from nanogpt.data.tables import WRITTEN_FORMATS, write_table
from nanogpt.export.chart import line_chart
from nanogpt.hub.catalog import Listing, Summary
from nanogpt.runner.comparison import LIST_HEADER, Comparison, list_row
from nanogpt.runner.manage import Deletion, OnlyOnHub
from nanogpt.store import lock, metrics
from nanogpt.store.corrections import Correction
from nanogpt.store.live import Activity, HubStatus
from nanogpt.store.record import Record, bits_per_byte
from nanogpt.store.report import AssistantReport
from nanogpt.store.run import RunFolder
from nanogpt.store.scores import TITLES, Accuracy, Progress, TaskScore
from nanogpt.store.scores import rows as score_table
from nanogpt.store.status import Status

__all__ = ["Controls", "Ended", "Event", "HandOver", "Notice", "Saved"]
__all__ += ["Activity", "HubStatus", "Record", "Status", "bits_per_byte", "line_chart"]
__all__ += ["LIST_HEADER", "Comparison", "Deletion", "Listing", "OnlyOnHub", "Summary", "list_row"]
__all__ += ["TITLES", "Accuracy", "Progress", "TaskScore", "score_table"]
__all__ += ["FORMATS", "ColumnNeeded", "FirstRows", "Question", "SheetNeeded"]
__all__ += ["WRITTEN_FORMATS", "Assess", "AssistantReport", "Correction", "Errand", "Predict", "write_table"]

RECENT_STEPS = 20
_LOG_CHARACTERS = 6000
_followed, _reading = functools.lru_cache(maxsize=32)(metrics.History), threading.Lock()


@dataclass(frozen=True)
class Live:
    """What is happening to a run, whichever process trains it."""

    trained_by: str | None
    is_stopping: bool
    doing: str
    done: float  # of the replies that the running job writes
    activity: Activity | None
    seconds: float  # of device time with the running chunk's, or 0 while that is being handed to the runner
    hub: HubStatus | None

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        live, holder = run.live, lock.holder(run)
        activity, chunk = live.activity.read(), live.chunk_seconds() if holder else 0
        is_steady = activity == live.activity.read()  # or else it may count that chunk too
        seconds = activity.run_seconds + chunk if activity and is_steady else 0
        who = holder.who if holder else None
        done = job.done if (job := live.running_job()) else 0
        return cls(who, live.stop_requested(), live.describe(), done, activity, seconds, live.hub.read())


@dataclass(frozen=True)
class History:
    """How training has gone. Its size is bounded, however long the run."""

    curves: dict[str, list[metrics.Point]]
    samples: list[tuple[int, str]]
    last_row: metrics.Row | None
    chunk_speed: float | None  # tokens a second in the running chunk, whose first step may compile and is left out
    log: str

    @classmethod
    def of(cls, run: RunFolder, now: Status) -> Self:
        with _reading:
            followed = _followed(run.metrics).refresh()
            curves, samples = followed.curves, followed.samples
        since = max(now.step + 1, now.live_step - RECENT_STEPS)
        rows = metrics.rows_after(run.metrics, since) if now.live_step > since else ()
        speeds = [speed for row in rows if (speed := row.get("tokens_per_second", 0)) >= 1]
        speed = statistics.median(speeds) if speeds else None
        return cls(curves, samples, metrics.last_row(run.metrics), speed, run.log_tail(_LOG_CHARACTERS))
