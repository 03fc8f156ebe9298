"""Runs side by side: their figures, their curves, and the settings in which they differ."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from nanogpt import units
from nanogpt.data.source import FrozenModel
from nanogpt.errors import Problem, UserError
from nanogpt.hub import catalog
from nanogpt.hub.catalog import Entry, Summary
from nanogpt.store.metrics import MAX_CHARTED, History, Point
from nanogpt.store.phase import Count
from nanogpt.store.record import Record, bits_per_byte

LIST_HEADER = ("Run", "State", "Step", "Bits per byte", "Time", "Where")


class _Results(BaseModel):
    """Of a repo's results.json, which may come from anyone."""

    history: dict[str, list[tuple[Count, Annotated[float, Field(ge=-MAX_CHARTED, le=MAX_CHARTED)]]]]


class Compared(Summary):
    settings: dict[str, Any]  # those in which the runs differ
    curves: dict[str, list[Point]]  # training and validation, in bits per byte


class Comparison(FrozenModel):
    """The object of `nanogpt compare --json`."""

    runs: list[Compared]
    same_validation: bool
    best: str | None  # the run with the fewest bits per byte, if all were validated on the same text

    def table(self) -> list[list[str]]:
        """A column for each run, under a header."""
        columns = [_column(run) for run in self.runs]
        return [[label, *(column[label] for column in columns)] for label in columns[0]]

    def verdict(self) -> str:
        if not self.same_validation:
            return (
                "Fewer bits per byte are better, but these runs validate on different text, so that does not rank them."
            )
        lowest = f" {self.best} has the fewest, on the same validation text." if self.best else ""
        return f"Fewer bits per byte are better.{lowest}"


def compare(names: Sequence[str], home: Path | None = None) -> Comparison:
    """A run that only the Hub holds is read there, without its weights."""
    entries = {entry.summary.run: entry for entry in catalog.find(names, home)}.values()
    if not entries:
        raise UserError("Name one or more runs to compare.")
    if unread := next((entry.summary for entry in entries if entry.record is None), None):
        raise UserError(Problem(unread.problem or "").after(f"{unread.run} cannot be compared."))
    records = [entry.record for entry in entries if entry.record]
    settings = [record.settings.model_dump(exclude={"hub"}) for record in records]
    differing = [key for key in settings[0] if any(each[key] != settings[0][key] for each in settings)]
    runs = [
        Compared(**dict(entry.summary), settings={key: own[key] for key in differing}, curves=_curves(entry, record))
        for entry, record, own in zip(entries, records, settings, strict=True)
    ]
    is_same = len(set(map(_validation_text, records))) == 1
    ranked = sorted((run.val_bits_per_byte, run.run) for run in runs if run.val_bits_per_byte is not None)
    has_best = is_same and len(ranked) > 1 and ranked[0][0] < ranked[1][0]
    return Comparison(runs=runs, same_validation=is_same, best=ranked[0][1] if has_best else None)


def _validation_text(record: Record) -> tuple[object, ...]:
    """Equal for runs that hold out the same text, whatever their tokenizers."""
    source = record.data.validation or record.data.train
    files = tuple((file.digest or file.path, file.size) for file in source.files)
    return files, source.text_digest or (source.column, source.chat), record.data.held_out, record.data.trained_rows


def _curves(entry: Entry, record: Record) -> dict[str, list[Point]]:
    losses: Mapping[str, Sequence[tuple[int, float]]] = {}
    if entry.folder:
        losses = History(entry.folder.metrics).refresh().curves
    elif entry.remote:
        with suppress(ValidationError):  # the repo has lost them
            losses = _Results.model_validate_json(entry.remote.model.read("results.json")).history
    scale = record.data.bytes_per_token
    return {
        kind: [Point(step, round(bits_per_byte(loss, scale), 4)) for step, loss in losses.get(kind, ())]
        for kind in ("training", "validation")
    }


def list_row(run: Summary) -> list[str]:
    """The cells under `LIST_HEADER`."""
    where = run.hub_repo and (f"here and {run.hub_repo}" if run.is_on_disk else f"only on the Hub: {run.hub_repo}")
    figures = (
        ["", "", ""] if run.problem else [_step(run), _score(run.val_bits_per_byte), units.duration(run.held_seconds)]
    )
    return [run.run, run.state.replace("_", " "), *figures, where or "here"]


def _column(run: Compared) -> dict[str, str]:
    best = "none yet" if run.best_step is None else f"{run.best_bits_per_byte:.3f} at step {run.best_step:,}"
    return {
        "Run": run.run,
        "Bits per byte": _score(run.val_bits_per_byte),
        "At its best": best,
        "Step": _step(run),
        "Tokens": units.count(run.tokens),
        "Parameters": units.count(run.parameters or 0),
        "Time": units.duration(run.held_seconds),
        **{key: _setting(value) for key, value in run.settings.items()},
    }


def _step(run: Summary) -> str:
    return f"{run.step:,}" + (f" of {run.total_steps:,}" if run.total_steps else "")


def _score(bits: float | None) -> str:
    return "none yet" if bits is None else f"{bits:.3f}"


def _setting(value: object) -> str:
    return "unset" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
