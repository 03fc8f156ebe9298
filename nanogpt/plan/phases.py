"""The phase that a new run begins with, and those that make a run longer."""

import math
import re
from typing import Any, NamedTuple, Self

from nanogpt import units
from nanogpt.config.settings import LENGTHS, MAX_STEPS, Objective, Settings
from nanogpt.errors import UserError
from nanogpt.plan.estimate import Cost, Machine, total_steps
from nanogpt.plan.plan import DPO_RATE, MEMORISING, MIN_STEPS, REPLAY_SHARE, lora_lr
from nanogpt.store.phase import Phase, Rate
from nanogpt.store.record import Record
from nanogpt.train import estimates

MORE_FLOOR = 0.3  # of a later phase's peak. Averaging its weights does the rest, and leaves the next more to gain.


def first_phase(settings: Settings, steps: int, data_tokens: int, *, is_unmetered: bool = False) -> Phase:
    if settings.open_ended:
        return Phase(end=None, rate=Rate.of(settings), is_averaged=True)
    return Phase(
        end=steps,
        rate=Rate.of(settings),
        seconds=settings.budget,
        is_unmetered=is_unmetered,
        is_estimate=settings.budget is not None,
        latest_end=settings.steps_in_epochs(data_tokens) or MAX_STEPS,
    )


def with_length(record: Record, key: str, value: Any) -> Record | None:
    """The run with one of `LENGTHS` set anew. None unless it is in its first phase, and that gets no shorter."""
    old = record.phase
    if old.start or old.end is None:
        return None
    settings = record.settings.changed(**dict.fromkeys(LENGTHS) | {key: value})
    if key == "budget":
        if not old.seconds or value < old.seconds:
            return None
        steps = max(record.step + 1, round(old.end * value / old.seconds))
    else:
        steps = total_steps(settings, record.parameters, "cpu", record.data.tokens)
    is_same = steps == old.end and key != "budget" and not old.is_estimate
    if key != "budget" and not is_same and steps <= (record.step if old.seconds else old.end):
        return None
    phase = first_phase(settings, steps, record.data.tokens, is_unmetered=old.is_unmetered)
    return record.replace(settings=settings, phases=(phase,), finished=record.finished if is_same else None)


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

    def made(self, phase: Phase) -> bool:
        """Whether `phase` is what asking for this amount added."""
        steps = None if phase.seconds or phase.end is None else phase.end - phase.start
        return phase.start > 0 and (steps, phase.seconds) == self

    def __str__(self) -> str:
        return f"{self.steps:,} steps" if self.steps else units.duration(self.seconds or 0)


def with_more(record: Record, more: More, machine: Machine) -> Record:
    """Asking again for a phase that is under way only resumes it, so an interrupted command can be repeated."""
    if record.phase.end is None:
        raise UserError("This run is open-ended, so it has no end to go past. Starting it trains it further.")
    if not record.finished:
        if more.made(record.phase):
            return record
        raise UserError(
            f"This run has not finished: it is at step {record.progress}. Nothing was changed. "
            "Train it to its end, and then it can be trained more."
        )

    cost = Cost.of(record, kind := machine.kind)
    if more.seconds and more.seconds < cost.seconds_for(1):
        raise UserError(f"{more} is too short for one step and a save. Give at least {cost.seconds_for(1) + 1:.0f}s.")
    start, steps = record.step, more.steps or cost.steps_in(more.seconds or 0)
    if (total := start + steps) > MAX_STEPS:
        raise UserError(f"That is {units.count(total)} steps, and a run has at most {MAX_STEPS:,}. Ask for less.")
    # A phase that is short beside the training of this shape could not undo the noise of the full rate.
    falling = Rate(peak=math.sqrt(steps / max(start - record.grown_at, steps)), decay_share=1, floor=MORE_FLOOR)
    phase = Phase(
        start=start,
        end=total,
        rate=Rate.of(record.settings) if record.settings.schedule == "constant" else falling,
        is_averaged=True,
        seconds=more.seconds,
        is_unmetered=not machine.is_metered,
        is_estimate=more.seconds is not None,
        held_before=record.held_seconds,
        val_loss_before=record.val_loss,
    )
    best = record.best and record.best.model_copy(update={"validations_since": 0})
    longer = record.with_next(phase).replace(best=best)
    if estimates.run_repays_compiling(longer, kind) > estimates.run_repays_compiling(record, kind):
        longer = longer.replace(execution=None)  # the next chunk chooses again
    return longer


def with_objective(record: Record, objective: Objective) -> Record:
    """Between DPO and the others, the rates and the size of a step change, and no file to validate on suits both."""
    s, is_dpo = record.settings, objective == "dpo"
    if is_dpo != (s.objective == "dpo"):
        factor = DPO_RATE if is_dpo else 1 / DPO_RATE
        s = s.changed(val_data=None, **{key: factor * getattr(s, key) for key in ("lr", "embedding_lr", "head_lr")})
        s = s.changed(ngram_lr=s.ngram_lr and 0.0)  # the reference keeps no copy of the tables
        if s.lora_rank and record.optimizer_from == 0 and not is_dpo and "replay" not in record.asked:
            s = s.changed(replay=REPLAY_SHARE)  # it began with pairs, and so without
        asked = {key: value for key, value in record.asked.items() if key != "val_data"}
        record = record.with_data(validation=None).replace(asked=asked, execution=None, pace=None)
    s, train = s.changed(objective=objective), record.data.train.model_copy(update={"objective": objective})
    if objective == "documents" and s.lora_rank and "lr" not in record.asked:
        s = s.changed(lr=lora_lr(s))
    offset = record.tokens - record.step * s.tokens_per_step
    return record.with_data(train=train).replace(settings=s, token_offset=offset)


def with_new_rows(record: Record, epochs: float, *, has_other_loss: bool = False) -> Record:
    """A phase on data that has just changed, at the first one's rates. It takes in any steps that were left."""
    record = record.replace(best=None)  # of other validation rows
    if record.phase.end is None:
        phase = record.phase.model_copy(update={"start": record.step, "has_other_loss": has_other_loss})
        return record.with_next(phase) if has_other_loss or record.settings.objective == "dpo" else record
    steps = max(MIN_STEPS, math.ceil(epochs * record.settings.epoch_length(record.data.tokens)))
    end = record.step + max(steps, 0 if record.finished else record.phase.end - record.step)
    rate = Rate.of(record.settings).model_copy(update={"warmup_from": record.step} if has_other_loss else {})
    phase = Phase(start=record.step, end=end, rate=rate, held_before=record.held_seconds, has_other_loss=has_other_loss)
    return record.with_next(phase)


def describe_more(before: Record, after: Record, more: More) -> str:
    if before.phase == after.phase:
        return f"The run goes on with the {more} added at step {before.phase.start:,}."
    notices = [f"Training {more} more."]
    if (passes := after.total_steps * after.settings.tokens_per_step / max(1, after.data.tokens)) > 1:
        notices.append(f"That is more than the data holds: by its end the run will have read it {passes:,.1f} times.")
        if after.settings.ngram_rows and after.settings.ngram_lr:
            notices.append(MEMORISING)
    return " ".join(notices)
