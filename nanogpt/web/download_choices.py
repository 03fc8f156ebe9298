"""The models that a run can give: its latest, its best, and each that it finished before it was trained more."""

import re
from typing import Any, NamedTuple

from nanogpt.errors import UserError
from nanogpt.store.record import Record, bits_per_byte

LATEST, BEST = "latest", "best"


class Weights(NamedTuple):
    key: str  # in a download's address and file name
    title: str
    step: int
    bits_per_byte: float | None

    @property
    def label(self) -> str:
        score = "not validated" if self.bits_per_byte is None else f"{self.bits_per_byte:.3f} bits per byte"
        return f"{self.title}: step {self.step:,}, {score}"


def choices_of(record: Record) -> list[Weights]:
    """The latest first, and no step twice."""
    found = [(LATEST, "Latest", record.step, record.val_loss)]
    found += [(BEST, "Best in validation", record.best.step, record.best.loss)] if record.best else []
    found += [(f"step-{each.step}", "Finished", each.step, each.val_loss) for each in record.finished_models[::-1]]
    by_step: dict[int, Weights] = {}
    for key, title, step, loss in found:
        bits = None if loss is None else bits_per_byte(loss, record.data.bytes_per_token)
        by_step.setdefault(step, Weights(key, title, step, bits))
    return list(by_step.values())


def better_than_latest(choices: list[Weights], record: Record) -> str:
    """A sentence, if an earlier model of text validates better. That says little of an assistant's replies."""
    latest, *earlier = choices
    scores = {each: each.bits_per_byte for each in earlier if each.bits_per_byte is not None}
    if record.task.takes_messages or latest.bits_per_byte is None or not scores:
        return ""
    better = min(scores, key=scores.__getitem__)
    if scores[better] >= latest.bits_per_byte:
        return ""
    return (
        f"The model of step {better.step:,} validates better than the latest: {scores[better]:.3f} bits per byte "
        f"against {latest.bits_per_byte:.3f}, where fewer are better."
    )


def export_options(key: str) -> dict[str, Any]:
    """For `Run.export`."""
    if stage := re.fullmatch(r"step-([0-9]{1,18})", key):
        return {"stage": int(stage[1])}
    if key not in (LATEST, BEST):
        raise UserError(f"The weights are {LATEST}, {BEST}, or step-N for a model that was finished at step N.")
    return {"best": key == BEST}
