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
    found += [(BEST, "Best", record.best.step, record.best.loss)] if record.best else []
    found += [(f"step-{each.step}", "Finished", each.step, each.val_loss) for each in record.finished_models[::-1]]
    by_step: dict[int, Weights] = {}
    for key, title, step, loss in found:
        bits = None if loss is None else bits_per_byte(loss, record.data.bytes_per_token)
        by_step.setdefault(step, Weights(key, title, step, bits))
    return list(by_step.values())


def recommendation(choices: list[Weights]) -> tuple[Weights, str]:
    """The one that validates best, and a sentence that says so."""
    latest = choices[0]
    better = min(choices, key=lambda each: (each.bits_per_byte is None, each.bits_per_byte))
    if better.bits_per_byte is None:
        return latest, "It has not been validated yet."
    score = f"{better.bits_per_byte:.3f} bits per byte on held-out text, where fewer are better"
    if better is latest:
        return latest, f"The latest model is also the best, with {score}."
    if latest.bits_per_byte is None:
        return better, f"The latest model has not been validated. The best is of step {better.step:,}, with {score}."
    return better, f"The model of step {better.step:,} is better than the latest, with {score}."


def export_options(key: str) -> dict[str, Any]:
    """For `Run.export`."""
    if stage := re.fullmatch(r"step-([0-9]{1,18})", key):
        return {"stage": int(stage[1])}
    if key not in (LATEST, BEST):
        raise UserError(f"The weights are {LATEST}, {BEST}, or step-N for a model that was finished at step N.")
    return {"best": key == BEST}
