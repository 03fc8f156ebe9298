"""When a model grows, to which shape, and what more time is likely to give.

The rule is the one that sizes a new run: the largest shape that all the run's compute, past and asked for, would train
on `TOKENS_PER_PARAMETER` tokens a parameter, looking ahead by `LOOKAHEAD`. docs/growth.md has the measurements.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

from nanogpt import units
from nanogpt.config.settings import MAX_DEPTH, Settings
from nanogpt.errors import Remedy, UserError
from nanogpt.model.spec import Shape, spec_for
from nanogpt.plan.estimate import FREE_SECONDS, MANY_PASSES, DoesNotFit, Machine, check_memory
from nanogpt.plan.plan import rates
from nanogpt.plan.shape import TOKENS_PER_PARAMETER
from nanogpt.store.phase import Phase
from nanogpt.store.record import Pace, Record
from nanogpt.train import estimates

LOOKAHEAD = 1.7  # a shape is taken this many times sooner than it would suit a new run, since it takes time to fill
LEAST_GROWTH = 1.3  # in parameters. Less would not repay a new optimizer, a new compile and one more model to keep.
WARMUP_STEPS, FEWEST_STEPS = 20, 40  # after a growth
LOSS_EXPONENT = 0.1  # a loss goes as (1 / parameters + TOKENS_PER_PARAMETER / tokens) to this power


def can_grow(s: Settings) -> bool:
    return not (s.lora_rank or spec_for(s).is_foreign)


def require_possible(s: Settings) -> None:
    if not can_grow(s):
        problem = "Only a model of nanogpt's own architectures can grow, and this run fine-tunes another."
        raise UserError(f"{problem} Nothing was changed.", Remedy("Leave out $grow."))


def may_grow(record: Record) -> bool:
    s = record.settings
    is_ours_to_size = not (s.init_from or record.asked.keys() & {"preset", *Shape.model_fields})
    return can_grow(s) and (is_ours_to_size if s.grow is None else s.grow)


def rungs(record: Record) -> Iterator[Settings]:
    """The larger shapes. Each has one more layer, and the first shape's proportions as far as whole heads allow."""
    s, first = record.settings, record.shape_at(0)
    for depth in range(s.depth + 1, MAX_DEPTH + 1):
        groups = first.kv_heads * depth // first.depth  # of heads that share their keys and values
        sizes = first.model_dump(include={"width", "heads", "kv_heads", "mlp_width"})
        yield s.model_copy(update={"depth": depth} | {key: n * groups // first.kv_heads for key, n in sizes.items()})


def step_flops(s: Settings) -> float:
    return estimates.step_flops(s, estimates.count_parameters(s))


def flops_so_far(record: Record) -> float:
    ends = [0, *(phase.start for phase in record.growths), record.step]
    shaped = (record.settings.model_copy(update=dict(record.shape_at(end))) for end in ends[1:])
    return sum((end - start) * step_flops(s) for (start, end), s in zip(itertools.pairwise(ends), shaped, strict=True))


def shape_for(record: Record, flops: float, machine: Machine) -> Settings | None:
    """The shape to grow to before `flops` more are spent, if any."""
    total = flops_so_far(record) + flops
    due = itertools.takewhile(lambda s: _flops_needed(record, s, machine) <= total, _candidates(record, machine))
    return next((s for s in reversed([*due]) if flops >= FEWEST_STEPS * step_flops(s)), None)


def next_rung(record: Record, machine: Machine) -> Settings:
    """For a user who asks for growth before the rule does."""
    require_possible(record.settings)
    s = next(rungs(record), record.settings)
    check_memory(s, estimates.count_parameters(s), machine)
    return s


def day_flops(record: Record, machine: Machine) -> float:
    """What an open-ended run counts as asked for. It is modelled, so that no growth depends on a measured time."""
    first = record.settings.model_copy(update=dict(record.shape_at(0)))
    step_seconds = estimates.step_seconds(first, estimates.count_parameters(first), machine.kind)
    return FREE_SECONDS / step_seconds * step_flops(first)


def next_growth(record: Record, machine: Machine) -> int | None:
    """The step at which an open-ended run grows. It keeps its first shape for its first day."""
    if record.phase.end is not None or not may_grow(record) or not (s := next(_candidates(record, machine), None)):
        return None
    if (day := day_flops(record, machine)) < FEWEST_STEPS * step_flops(s):
        return None
    at_start = record.replace(step=record.phase.start)
    lacking = max(day, _flops_needed(record, s, machine) - day) - flops_so_far(at_start)
    return at_start.step + max(FEWEST_STEPS, math.floor(lacking / step_flops(record.settings)) + 1)


def with_due_growth(record: Record, machine: Machine) -> Record:
    """An open-ended run at or past its `next_growth`, and any other as it is."""
    if (step := next_growth(record, machine)) is None or record.step < step:
        return record
    return with_shape(
        record, shape_for(record, day_flops(record, machine), machine) or next(_candidates(record, machine))
    )


def _candidates(record: Record, machine: Machine) -> Iterator[Settings]:
    """The rungs that are worth a growth, as far as the data and the memory go."""
    with suppress(DoesNotFit):
        for s in rungs(record):
            if TOKENS_PER_PARAMETER * _size(s) > record.data.tokens:
                return
            check_memory(s, estimates.count_parameters(s), machine)
            if _size(s) >= LEAST_GROWTH * _size(record.settings):
                yield s


def _flops_needed(record: Record, s: Settings, machine: Machine) -> float:
    """A larger checkpoint takes more of every chunk, so it must be called for by that much more."""
    steps = TOKENS_PER_PARAMETER * _size(s) / s.tokens_per_step / LOOKAHEAD
    return steps * step_flops(s) * _share_in_steps(record.settings, machine) / _share_in_steps(s, machine)


def _share_in_steps(s: Settings, machine: Machine) -> float:
    overhead = estimates.chunk_overhead(s, estimates.count_parameters(s), machine.kind)
    return machine.chunk_seconds / (machine.chunk_seconds + overhead)


def _size(s: Settings) -> int:
    """Its parameters, less any n-gram tables."""
    return estimates.count_parameters(s.model_copy(update={"ngram_rows": None}))


def with_shape(record: Record, s: Settings) -> Record:
    """The record just after a growth. Its new phase is open if the last one was, and is else still to get steps."""
    old, last, step = record.settings, record.phase, record.step
    before, after = (rates(Settings.model_construct(**each.model_dump(exclude={"lr"}))) for each in (old, s))
    s = s.changed(**{key: getattr(old, key) * after[key] / before[key] for key in before})
    slower = step_flops(s) / step_flops(old)
    phase = Phase(start=step, end=last.end and step, rate=last.rate, is_averaged=True)
    phase = phase.model_copy(update={"held_before": record.held_seconds, "val_loss_before": record.val_loss})
    return record.with_next(phase.after_growth(Shape.of(old), WARMUP_STEPS)).replace(
        settings=s,
        parameters=estimates.count_parameters(s),
        finished=record.finished,
        execution=None,
        pace=record.pace and Pace(**{key: slower * seconds for key, seconds in record.pace}),
    )


def describe(before: Settings, after: Settings) -> str:
    old, new = (units.count(estimates.count_parameters(s)) for s in (before, after))
    return f"The model grows from {old} to {new} parameters, in {after.depth} layers. It keeps all that it has learnt."


def forecast(record: Record, day: float, days: int, machine: Machine) -> Iterator[tuple[Record, float]]:
    """After each further day of that many FLOPs: the run, and its likely loss as a share of today's."""
    now, share = _loss(record), _share_in_steps(record.settings, machine)
    for _ in range(days):
        if may_grow(record) and (s := shape_for(record, day, machine)):
            record = with_shape(record, s)
        flops = day * _share_in_steps(record.settings, machine) / share
        record = record.replace(step=record.step + math.ceil(flops / step_flops(record.settings)))
        yield record, min(1, _loss(record) / now)


def _loss(record: Record) -> float:
    """Up to a factor, in the form of Kaplan et al. 2020. A grown model counts as if it had always had its shape."""
    s = record.settings
    tokens = min(flops_so_far(record) / step_flops(s) * s.tokens_per_step, MANY_PASSES * record.data.tokens)
    return (1 / _size(s) + TOKENS_PER_PARAMETER / max(1, tokens)) ** LOSS_EXPONENT
