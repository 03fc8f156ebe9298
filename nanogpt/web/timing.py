"""The Train tab's times: how much was spent, how much is left, and when to come back."""

import math
import statistics
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from nanogpt import units
from nanogpt.store import checkpoint, metrics
from nanogpt.store.live import Activity
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder

RECENT_STEPS = 20
_DAY = 24 * 3600


class SpentTime:
    """A run's device time, which never runs backwards.

    The worker counts a chunk's seconds while it runs, and the runner afterwards. In between, neither has them.
    The runner's count is a little above the checkpoint's, and outlasts a restart.
    """

    def __init__(self) -> None:
        self._highest: dict[str, float] = {}  # by the run's id

    def of(self, run: RunFolder, record: Record, *, is_running: bool) -> float:
        activity, chunk = run.live.activity.read(), run.live.chunk_seconds() if is_running else 0
        if activity and activity == run.live.activity.read():  # or else it may count that chunk too
            self._highest[record.id] = max(self._highest.get(record.id, 0), activity.run_seconds + chunk)
        return max(self._highest.get(record.id, 0), record.held_seconds)


class Quotas:
    """A quota is an account's, so what the last Start of that account found holds for every run."""

    def __init__(self) -> None:
        self.started_by: dict[str, str] = {}  # by the run's name; a Start before the launch counts as anyone's
        self._latest: dict[str, Activity] = {}  # by account; it outlasts the run's next activity, and its deletion

    def refusal(self, who: str) -> Activity | None:
        """The ending of their last Start that asked for a GPU, if it ran out of quota."""
        runs = (run for run in checkpoint.local_runs() if self.started_by.get(run.name, who) == who)
        found = (*(run.live.activity.read() for run in runs), self._latest.get(who))
        if not (telling := [each for each in found if each and (each.state == "out_of_quota" or each.start_seconds)]):
            return None
        latest = self._latest[who] = max(telling, key=lambda each: each.written_at or 0)
        return latest if latest.state == "out_of_quota" else None


def live_step_seconds(run: RunFolder, record: Record, live_step: int) -> float | None:
    """The speed of the running chunk, which no checkpoint has yet. Its first step, which may compile, is left out."""
    if live_step < record.step + 2:
        return None
    rows = metrics.rows_after(run.metrics, max(record.step + 1, live_step - RECENT_STEPS))
    speeds = [speed for row in rows if (speed := row.get("tokens_per_second", 0)) >= 1]
    return record.settings.tokens_per_step / statistics.median(speeds) if speeds else None


def progress(record: Record, step: int, step_seconds: float, spent: float) -> tuple[int | None, str]:
    """The run's last step, unless it is open-ended, and a caption."""
    if record.phase.end is None:
        return None, f"Step {step:,}. This run is open-ended: each Start trains it further."
    total = max(record.phase.end, step)
    if record.finished:
        return total, f"Step {step:,} of {total:,}"
    left = max(0, record.phase.budget - spent)
    if not record.phase.is_estimate:
        left, about = min(left, (total - step) * step_seconds), ""
    else:
        left = min(left, max(0, record.phase.latest_end - step) * step_seconds)
        expected = max(1, step + round(left / max(step_seconds, 1e-9)))
        unit = 10 ** max(0, len(str(expected)) - 3)  # rounded up to three digits
        total, about = max(step, min(-(-expected // unit) * unit, record.phase.latest_end)), "about "
    return total, f"Step {step:,} of {about}{total:,}, about {units.duration(left)} of training left"


def zone_named(name: str | None) -> tzinfo:
    try:
        return ZoneInfo(name or "UTC")
    except (ValueError, LookupError, OSError):
        return UTC


def clock_time(moment: float, now: datetime) -> str:
    """As in "14:05 CET tomorrow", in the zone of `now`."""
    then = datetime.fromtimestamp(moment, now.tzinfo)
    days = {-1: "yesterday", 0: "today", 1: "tomorrow"}
    return f"{then:%H:%M %Z} {days.get((then.date() - now.date()).days, f'on {then.day} {then:%B}')}"


def quota_returns(activity: Activity) -> float | None:
    """In Unix time, rounded up to a minute. Where the scheduler did not say, it is a day at the latest."""
    return activity.written_at and 60 * math.ceil((activity.written_at + min(activity.wait or _DAY, 30 * _DAY)) / 60)


def is_out_of_quota(refusal: Activity | None, now: datetime) -> bool:
    return refusal is not None and now.timestamp() < (quota_returns(refusal) or math.inf)


def come_back(activity: Activity, now: datetime) -> str:
    """The message of a Start that ran out of quota, with its wait as a clock time."""
    reason, saved = f"{activity.message} ", activity.save_point or ""
    if not (moment := quota_returns(activity)):
        return str(activity)
    at, minutes = clock_time(moment, now), math.ceil((moment - now.timestamp()) / 60)
    if minutes <= 0:
        return f"The last Start ran out of quota, which was due back at {at}. Press Start to go on. {saved}"
    when = f"at {at}, in {units.duration(60 * minutes)}" if activity.wait else f"later, by {at} at the latest"
    return f"{reason}Come back {when}. {saved}"
