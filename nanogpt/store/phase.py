"""A run's length, as a list of phases. Steps, epochs, a budget, an open end and Train more each come down to one."""

import math
import operator
from typing import Annotated, Literal, Self

from pydantic import Field, FiniteFloat

from nanogpt.config.settings import MAX_STEPS, Settings
from nanogpt.data.source import FrozenModel
from nanogpt.model.spec import Shape

# A record may come from anyone, so each number has a range in which it can be computed with and shown.
Count = Annotated[int, Field(ge=0, lt=2**63)]
Seconds = Annotated[float, Field(gt=-1e12, lt=1e12, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]


class Rate(FrozenModel):
    """The learning rate over a phase, as a share of the run's: it rises, stays level, and falls."""

    warmup_steps: Count = 0
    warmup_from: Count = 0  # the run's first step, or that at which its model last grew
    peak: Share = 1
    decay_share: Share = 0  # the last part of the phase, in which it falls
    decay: Literal["linear", "cosine"] = "linear"
    floor: Share = 0  # of the peak

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            warmup_steps=settings.warmup_steps,
            decay_share={"linear": settings.decay_share, "cosine": 1, "constant": 0}[settings.schedule],
            decay="cosine" if settings.schedule == "cosine" else "linear",
            floor=settings.lr_floor,
        )

    def last_at_peak(self, start: int, end: int) -> int:
        return max(self.warmup_from + self.warmup_steps, end - round(self.decay_share * (end - start)))

    def at(self, step: int, start: int, end: int | None) -> float:
        """With no `end`, it does not fall."""
        if step - self.warmup_from < self.warmup_steps:
            return self.peak * (step - self.warmup_from + 1) / self.warmup_steps
        if end is None or step <= (top := self.last_at_peak(start, end)):
            return self.peak
        progress = (step - top) / (end - top)
        left = 0.5 * (1 + math.cos(math.pi * progress)) if self.decay == "cosine" else 1 - progress
        return self.peak * (self.floor + (1 - self.floor) * left)


class Phase(FrozenModel):
    start: Count = 0
    end: Count | None  # None if it is open
    rate: Rate
    is_averaged: bool = False  # the saved model is an average of the weights since `start`
    grown_from: Shape | None = None  # if the model grew at `start`. Its optimizer began anew there.
    has_other_loss: bool = Field(False, exclude_if=operator.not_)  # it went over to DPO at `start`, or back. Likewise.

    # A phase that is limited in device time estimates its end from the measured speed, until the rate must fall.
    seconds: Seconds | None = None
    is_unmetered: bool = False  # those seconds were asked for on a device that spends no quota or credit
    is_estimate: bool = False
    latest_end: Count = MAX_STEPS  # where its passes over the data are over

    held_before: Seconds = 0  # the run's device time at `start`
    val_loss_before: FiniteFloat | None = None

    @property
    def budget(self) -> float:
        """The run's device time at which it must have ended."""
        return self.held_before + self.seconds if self.seconds else math.inf

    @property
    def last_step(self) -> int:
        """That it may come to take."""
        return self.latest_end if self.is_estimate or self.end is None else self.end

    @property
    def fixing_step(self) -> int:
        """The step at which an estimated end becomes final. A rate that falls at once still measures first."""
        start, end = self.start, self.end or MAX_STEPS
        return min(end, max(self.rate.last_at_peak(start, end), start + (end - start) // 20))

    def after_growth(self, old: Shape, warmup_steps: int) -> Self:
        rate = self.rate.model_copy(update={"warmup_from": self.start, "warmup_steps": warmup_steps})
        return self.model_copy(update={"grown_from": old, "rate": rate})

    def lr_scale(self, step: int) -> float:
        """The multiplier of the run's learning rates at `step`. The rate never falls toward an estimate."""
        return self.rate.at(step, self.start, None if self.is_estimate else self.end)
