"""What training would take on a back end, before any of its time is spent."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nanogpt import units
from nanogpt.backends.local import Backend
from nanogpt.config.settings import Overrides
from nanogpt.data.readers import ReadOptions
from nanogpt.data.resolve import resolve_source, resolve_uploads
from nanogpt.plan import growth
from nanogpt.plan.estimate import FREE_SECONDS, MANY_PASSES, MIN_STEPS, Cost, Estimate, slider_range
from nanogpt.plan.growth import can_grow, may_grow
from nanogpt.plan.phases import More
from nanogpt.plan.plan import plan as plan_for
from nanogpt.runner.create import Draft, NoDefaultData, draft
from nanogpt.runner.doctor import Doctor, cost_notice
from nanogpt.store.record import Record
from nanogpt.train import estimates

__all__ = ["MIN_STEPS", "Backend", "Doctor", "Draft", "More", "NoDefaultData", "can_grow", "cost_notice", "may_grow"]

UNMETERED_SECONDS = 240  # the time to offer where there is no quota to go by
STEP_SHARE = 0.87  # of a day's time


def plan(
    overrides: Overrides, backend: Backend, notify: Callable[[str], None], uploads: Sequence[Path], *, is_chat: bool
) -> Draft:
    """The run that these settings would create. It reads the data, and leaves nothing on the disk."""
    with tempfile.TemporaryDirectory() as folder:
        return draft(overrides, backend, Path(folder), notify, uploads, for_assistant=is_chat)


def time_needed(estimate: Estimate, backend: Backend) -> str:
    time = f"About {units.duration(estimate.seconds)} of {estimate.device.upper()} time"
    if backend.is_metered and estimate.free_days > 1:
        return f"{time}, which takes {estimate.free_days:,} days of free quota."
    return f"{time}, {estimate.seconds / FREE_SECONDS:.0%} of a free day's." if backend.is_metered else f"{time}."


class Outlook(NamedTuple):
    """The next Start of a run."""

    plan: Estimate | None  # if it creates the run. This plan has not seen the data.
    step_seconds: float
    steps: int  # in a chunk
    most_steps: int
    advice: str | None  # if chunks of that size would waste a quota


def outlook(record: Record | None, overrides: Overrides, backend: Backend, steps: int | None) -> Outlook:
    """`overrides` count if there is no `record` yet, and `steps` if the user has set them."""
    kind, first = backend.kind("auto"), None
    if record:
        cost, steps_left = Cost.of(record, kind), record.total_steps - record.step
    else:
        planned = plan_for(overrides, backend.machine("auto"))
        settings, first = planned.settings, planned.estimate
        cost, steps_left = Cost(estimates.step_seconds(settings, first.parameters, kind), 2, 2), first.total_steps
    default, most = slider_range(cost, backend.machine("auto").chunk_seconds)
    steps = steps or default
    return Outlook(first, cost.step, steps, max(most, steps), backend.advice(steps, cost, steps_left))


def day_seconds(backend: Backend) -> float:
    return backend.default_budget or UNMETERED_SECONDS


def default_more(record: Record, backend: Backend) -> tuple[More, float | None]:
    """A day's quota, and the passes over the data by its end if they are too many.

    An assistant that would only memorise its few conversations in that time gets one more pass.
    """
    seconds = day_seconds(backend)
    steps = Cost.of(record, backend.kind("auto")).steps_in(seconds)
    in_pass = max(1, round(record.data.tokens / record.settings.tokens_per_step))
    if record.task.takes_messages and steps > MANY_PASSES * in_pass:
        return More(in_pass, None), None
    passes = (record.step + steps) / in_pass
    return More(None, seconds), passes if passes > MANY_PASSES else None


class Prospect(NamedTuple):
    """What a run is likely to be after more days of training."""

    days: int
    bits_per_byte: float
    parameters: int


def prospects(record: Record, backend: Backend) -> list[Prospect]:
    """After a day, a week and a month. There are none unless it learns text from scratch."""
    is_at_rest = record.finished or record.phase.end is None  # or else its loss has yet to fall with its rate
    if record.settings.init_from or record.task.takes_messages or not (is_at_rest and record.val_bits_per_byte):
        return []
    machine = backend.machine("auto")
    steps = Cost.of(record, machine.kind).steps_in(STEP_SHARE * day_seconds(backend))
    course = list(growth.forecast(record, steps * growth.step_flops(record.settings), 30, machine))
    return [Prospect(n, course[n - 1][1] * record.val_bits_per_byte, course[n - 1][0].parameters) for n in (1, 7, 30)]


def holds_conversations(overrides: Overrides, uploads: Sequence[Path]) -> bool:
    """As an assistant would read the data. False means plain text."""
    reading = replace(ReadOptions.from_settings(overrides, lambda _: None), for_assistant=True, takes_pairs=True)
    if reading.chat:
        return True
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "train.parquet"
        if uploads:
            return bool(resolve_uploads(uploads, reading, copy, None)[0].chat)
        return bool(resolve_source(overrides["data"], reading, copy, overrides.get("split"))[0].chat)
