"""Settings that follow from a new run's data. Each applies only if the user did not set it."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nanogpt.config.settings import DeviceKind, Overrides, Settings
from nanogpt.model.spec import spec_for
from nanogpt.plan.plan import MANY_PASSES, total_steps
from nanogpt.train import estimates
from nanogpt.train.request import CHUNK_SECONDS

CHAT_EPOCHS = 3
# A fact needs a dozen passes or more, and a habit about 3,000 examples. A small sheet may be either.
SMALL_SHEET_EPOCHS, EXAMPLES = 16, 3000
CONTEXTS = {"cpu": (256, 512, 1024), "gpu": (256, 512, 1024, 2048)}  # few, so that compiled kernels are reused
HELD_WHOLE = 0.98  # the share of conversations that the context should hold
MIN_STEPS = 50  # fewer do not teach a habit
MAX_STEP_TOKENS = {"cpu": 2048, "gpu": 8192}  # for conversations
WARMUP_SHARE, MAX_WARMUP_STEPS = 0.05, 100
CURVE_POINTS, MIN_EVAL_EVERY = 20, 5
BUDGET_MARGIN, OPEN_ENDED_MARGIN = 2, 10  # how many times its estimated steps such a run may come to take
SAVING_SECONDS, SAVING_SHARE = 5, 0.1  # setting best weights aside may take the greater, in the whole run


def context_for(lengths: Sequence[int], kind: DeviceKind, limit: int | None) -> int:
    """The smallest that holds nearly all conversations, up to the model's own `limit`."""
    needed = np.quantile(lengths, HELD_WHOLE, method="higher") - 1  # the last token is only a label
    context = next((size for size in CONTEXTS[kind] if size >= needed), CONTEXTS[kind][-1])
    return min(context, limit or context)


def batch_size_for(rows: int, context: int, kind: DeviceKind, multiple: int = 1) -> int:
    """The largest batch that leaves enough steps, given the `rows` of conversations in an epoch."""
    return _batch_within(min(CHAT_EPOCHS * rows // MIN_STEPS, MAX_STEP_TOKENS[kind] // context), multiple)


def batch_multiple(settings: Settings) -> int:
    """What a batch must be a multiple of, to be shared among processes and micro-batches."""
    return (settings.micro_batch or 1) * int(os.environ.get("WORLD_SIZE", "1"))


def _batch_within(most: int, multiple: int) -> int:
    """`multiple` times a power of two."""
    return multiple << max(0, (most // multiple).bit_length() - 1)


@dataclass(frozen=True)
class DataDefaults:
    asked: Overrides
    parameters: int
    kind: DeviceKind
    tokens: int  # in an epoch

    def for_chat(self, settings: Settings, conversations: int) -> Settings:
        epochs = min(SMALL_SHEET_EPOCHS, max(CHAT_EPOCHS, EXAMPLES // conversations))
        epochs = max(epochs, math.ceil(MIN_STEPS / settings.epoch_length(self.tokens)))
        if self._may_end_early(settings) and not (settings.budget and self._passes(settings) < epochs):
            settings = self._in_epochs(settings, epochs)
        return self._without_memorising(self._with_curve(self._with_warmup(settings, MAX_WARMUP_STEPS)))

    def for_text(self, settings: Settings) -> Settings:
        rows = self.tokens // (settings.context + 1)
        settings = self._with_batch(settings, most=rows)
        if self._may_end_early(settings) and self._passes(settings) > MANY_PASSES:
            settings = self._with_batch(self._in_epochs(settings, MANY_PASSES), most=MANY_PASSES * rows // MIN_STEPS)
            settings = self._with_warmup(settings, settings.warmup_steps)
        return self._without_memorising(self._with_curve(settings))

    def _steps(self, settings: Settings) -> int:
        return total_steps(settings, self.parameters, self.kind, self.tokens)

    def _passes(self, settings: Settings) -> float:
        return self._steps(settings) / settings.epoch_length(max(1, self.tokens))

    def _may_end_early(self, settings: Settings) -> bool:
        return not (self.asked.get("steps") or self.asked.get("epochs") or settings.open_ended)

    def _in_epochs(self, settings: Settings, epochs: int) -> Settings:
        """A budget that the user gave still holds, in case the steps are slower than estimated."""
        return settings.changed(steps=None, epochs=epochs, budget=self.asked.get("budget"))

    def _with_batch(self, settings: Settings, most: int) -> Settings:
        if "batch_size" in self.asked or settings.batch_size <= most:
            return settings
        return settings.changed(batch_size=_batch_within(most, batch_multiple(settings)))

    def _with_warmup(self, settings: Settings, most: int) -> Settings:
        warmup = min(most, round(WARMUP_SHARE * self._steps(settings)))
        return settings.changed(warmup_steps=self.asked.get("warmup_steps", warmup))

    def _without_memorising(self, settings: Settings) -> Settings:
        changes = spec_for(settings).for_repeated_data(settings)
        if any(self.asked.get(key) is not None for key in changes):
            return settings
        margin = OPEN_ENDED_MARGIN if settings.open_ended else BUDGET_MARGIN if settings.budget else 1
        return settings.changed(**changes) if margin * self._passes(settings) > 1 else settings

    def _with_curve(self, settings: Settings) -> Settings:
        """A run that repeats its data may be at its best long before a chunk ends, so it validates in between."""
        if "eval_every" in self.asked or self._passes(settings) <= 1:
            return settings
        steps, step_seconds = self._steps(settings), estimates.step_seconds(settings, self.parameters, self.kind)
        best_seconds = estimates.save_seconds(settings, self.parameters) / 4  # the weights alone
        affordable = max(SAVING_SECONDS, SAVING_SHARE * steps * step_seconds) / best_seconds
        wanted = min(steps / CURVE_POINTS, settings.epoch_length(self.tokens))
        every = round(max(wanted, MIN_EVAL_EVERY, steps / affordable))
        return settings.changed(eval_every=every) if every < min(steps, CHUNK_SECONDS / step_seconds) else settings
