"""Train more: a finished run gets a new stage, with a length and a learning rate schedule of its own."""

import re
from typing import NamedTuple, Self

from nanogpt import units
from nanogpt.config.settings import MAX_STEPS, DeviceKind
from nanogpt.errors import UserError
from nanogpt.model.spec import spec_for
from nanogpt.plan.cost import Cost
from nanogpt.plan.plan import MEMORISING
from nanogpt.store.record import Record, Stage
from nanogpt.train import execution, schedule


class More(NamedTuple):
    """One of the two is set."""

    steps: int | None
    seconds: float | None

    @classmethod
    def parse(cls, value: object) -> Self:
        """A whole number counts steps, and a number with a unit is device time."""
        text = str(value).strip().lower()
        if re.fullmatch(r"[0-9]{1,9}", steps := units.ungrouped(re.sub(r"\s*steps?$", "", text))) and int(steps):
            return cls(int(steps), None)
        try:
            if text[-1:].isalpha() and 1 <= (seconds := units.parse_duration(text)) <= 10**9:
                return cls(None, seconds)
        except ValueError:
            pass
        raise UserError(f"{text[:40]!r} is not an amount to train more. Give steps, as in 500, or time, as in 5m.")

    def __str__(self) -> str:
        return f"{self.steps:,} steps" if self.steps else units.duration(self.seconds or 0)


def with_stage(record: Record, more: More, kind: DeviceKind) -> Record:
    """Asking again for a stage that is under way only resumes it, so an interrupted command can be repeated."""
    if record.settings.open_ended:
        raise UserError("This run is open-ended, so it has no end to go past. Starting it trains it further.")
    if not record.finished:
        if record.stage and (record.stage.steps, record.stage.seconds) == more:
            return record
        raise UserError(
            f"This run has not finished: it is at step {record.progress}. Nothing was changed. "
            "Train it to its end, and then it can be trained more."
        )

    cost = Cost.of(record, kind)
    if more.seconds and more.seconds < cost.seconds_for(1):
        raise UserError(f"{more} is too short for one step and a save. Give at least {cost.seconds_for(1) + 1:.0f}s.")
    total = record.step + (more.steps or cost.steps_in(more.seconds or 0))
    if total > MAX_STEPS:
        raise UserError(f"That is {units.count(total)} steps, and a run has at most {MAX_STEPS:,}. Ask for less.")
    stage = Stage(
        start=record.step,
        **more._asdict(),
        held_before=record.held_seconds,
        peak=schedule.stage_peak(record.step, total - record.step),
        val_loss=record.val_loss,
    )
    earlier = tuple(old for old in record.stages if old.start < stage.start)  # one that took no step is replaced
    longer = record.replace(
        stages=(*earlier, stage),
        total_steps=total,
        length_is_fixed=more.seconds is None,
        finished=None,
        best=record.best and record.best.model_copy(update={"validations_since": 0}),
    )
    if execution.repays_compiling(longer, kind) > execution.repays_compiling(record, kind):
        longer = longer.replace(execution=None)  # the next chunk chooses again
    return longer


def describe_stage(before: Record, after: Record, more: More) -> str:
    if before.stage and before.stage == after.stage:
        return f"The run goes on with the {more} added at step {before.stage.start:,}."
    notices = [f"Training {more} more."]
    if (passes := after.total_steps * after.settings.tokens_per_step / max(1, after.data.tokens)) > 1:
        notices.append(f"That is more than the data holds: by its end the run will have read it {passes:,.1f} times.")
        if spec_for(after.settings).for_repeated_data(after.settings):
            notices.append(MEMORISING)
    return " ".join(notices)
