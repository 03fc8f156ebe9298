"""How much Train more adds when its box is left empty, and what it was asked for when it is not."""

from typing import NamedTuple

from nanogpt import units
from nanogpt.backends.local import Backend
from nanogpt.errors import UserError
from nanogpt.plan.cost import Cost
from nanogpt.plan.estimate import MANY_PASSES
from nanogpt.plan.phases import More
from nanogpt.store import checkpoint
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder

UNMETERED_SECONDS = 240  # where there is no quota to go by
_HOW = "Type a time, such as 90s or 5m, or a number of steps."


class Offer(NamedTuple):
    amount: str
    hint: str


def offer(record: Record, cost: Cost, backend: Backend) -> Offer:
    """A day's quota. An assistant that would only memorise its few conversations in that time gets one more pass."""
    seconds = backend.default_budget or UNMETERED_SECONDS
    in_pass = max(1, round(record.data.tokens / record.settings.tokens_per_step))
    passes = (record.step + cost.steps_in(seconds)) / in_pass
    if record.task.takes_messages and cost.steps_in(seconds) > MANY_PASSES * in_pass:
        return Offer(str(in_pass), f"{_HOW} If empty: {in_pass:,} steps, one more pass over the conversations.")
    hint = f"{_HOW} If empty: {units.duration(seconds)}" + (", a free day's quota." if backend.is_metered else ".")
    if passes > MANY_PASSES:
        hint += f" By then it will have read its data {passes:,.0f} times, so less may do better."
    return Offer(f"{seconds:g}s", hint)


def amount(typed: str | None, run: RunFolder, backend: Backend) -> str:
    if text := (typed or "").strip():
        try:
            More.parse(text)
        except UserError:
            raise UserError(f"“How much more” cannot be {text[:20]!r}. {_HOW}") from None
        return text
    if (current := checkpoint.latest(run)) is None:
        raise UserError("There is no model yet. Press Start first.")
    return offer(current.record, Cost.of(current.record, backend.kind(current.record.settings.device)), backend).amount
