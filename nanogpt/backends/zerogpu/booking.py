"""How many seconds to book for a chunk's steps. Pure functions."""

import math

from nanogpt import units
from nanogpt.backends.local import Booking
from nanogpt.plan.cost import MAX_SECONDS, SLACK, Cost, slider_range
from nanogpt.plan.estimate import FREE_SECONDS

COMPILE_ALLOWANCE = 90  # seconds added to a booking that may meet a cold cache
DEFAULT_CAP = 300  # seconds of GPU time in one Start
FIRST_CLICK_BUDGET = 240.0  # a free day, less a margin: its last seconds cannot all be booked
FREE_CALLS = 8  # in a free account's day. For advice only: decisions follow the scheduler's replies.


def book(steps: int, cost: Cost, *, allowance: float, limit: float) -> Booking | None:
    """Whole seconds for `steps`, or for as many as `limit` holds. None if it holds too few to be worth a call."""
    wanted = math.ceil(min(cost.seconds_for(steps), max(MAX_SECONDS, cost.seconds_for(1))) + allowance)
    seconds = min(wanted, math.floor(min(limit, 10**9)))
    if seconds < cost.seconds_for(1):
        return None
    return Booking(min(steps, cost.steps_in(SLACK * seconds)), seconds, is_cut=seconds < wanted)


def waste_warning(steps: int, cost: Cost, steps_left: int) -> str | None:
    """Free accounts run out of calls before seconds if each call is short."""
    trained = FREE_CALLS * steps * cost.step
    if FREE_CALLS * steps >= steps_left or trained >= 0.9 * FREE_SECONDS:
        return None
    return (
        f"A free account has about {FREE_CALLS} GPU requests a day. At {steps:,} steps each they would train for "
        f"only {units.duration(trained)} of its {units.duration(FREE_SECONDS)}. "
        f"Raise the slider to about {slider_range(cost)[0]:,}."
    )
