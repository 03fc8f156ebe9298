"""scores.json: a run's accuracy on tasks, each with the step that it was measured at."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from nanogpt.data.source import FrozenModel
from nanogpt.io.files import atomic_write
from nanogpt.store.phase import Count
from nanogpt.store.record import Lineage, Record, descends

FILE = "scores.json"
MAX_KEPT = 100
TaskName = Literal["lambada", "blimp", "arc-easy"]
TITLES: dict[TaskName, str] = {"lambada": "LAMBADA", "blimp": "BLiMP", "arc-easy": "ARC-Easy"}
HOW_TO_READ = (
    "Accuracy: higher is better. In brackets is the 95% interval; a difference well inside it may be luck. "
    "GPT-2 (124M) was measured on the same items."
)

Share = Annotated[float, Field(ge=0, le=1)]


def wilson_interval(p: float, items: int) -> tuple[float, float]:
    """At 95%. Unlike two standard errors, it does not shrink to nothing at a share of 0."""
    k = 1.96**2 / items
    middle, half = (p + k / 2) / (1 + k), math.sqrt(k * p * (1 - p) + k**2 / 4) / (1 + k)
    return max(0.0, middle - half), min(1.0, middle + half)


class Accuracy(FrozenModel):
    accuracy: Share
    stderr: Share
    accuracy_norm: Share | None = None  # with each choice's log-likelihood divided by its length
    items: int = Field(ge=1, lt=2**63)

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.accuracy, self.items)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.accuracy:.1%} ({100 * low:.1f} to {100 * high:.1f})"


class TaskScore(Accuracy):
    chance: Share
    gpt2: Accuracy | None = None
    source: str = Field(max_length=300)  # the dataset on the Hub, or the file's name
    digest: str = Field(max_length=64)  # of the items and their prompts; scores that share it can be compared
    step: Count | None = None  # None for a model that is no run


Scores = dict[TaskName, TaskScore]


class Progress(NamedTuple):
    fraction: float  # of the whole job
    text: str


class _Entry(FrozenModel):
    task: TaskName
    score: TaskScore
    run_id: str
    lineage: Lineage


_ENTRIES = TypeAdapter(list[_Entry])


def read(folder: Path, record: Record) -> Scores:
    """The last score of each task. Those of another run, or of a copy that was trained apart, are left out."""
    own = (entry for entry in _entries(folder) if entry.run_id == record.id and descends(record.lineage, entry.lineage))
    last = {entry.task: entry.score for entry in own}
    return {task: last[task] for task in TITLES if task in last}


def add(folder: Path, record: Record, scores: Scores) -> None:
    new = (_Entry(task=task, score=score, run_id=record.id, lineage=record.lineage) for task, score in scores.items())
    _write(folder, [*_entries(folder), *new])


def merge(source: Path, target: Path) -> list[str]:
    """Add the scores in one folder to those in another. Returns the file's name, if there are any."""
    if entries := [*_entries(target), *_entries(source)]:
        _write(target, entries)
    return [FILE] * bool(entries)


def hide_files(folder: Path, name: str, original: Path) -> bool:
    """Call each of the user's files `name`, and if there are any, keep the scores as they were in `original`."""

    def hidden(entry: _Entry) -> _Entry:
        is_on_hub = "/" in entry.score.source
        return (
            entry if is_on_hub else entry.model_copy(update={"score": entry.score.model_copy(update={"source": name})})
        )

    entries = _entries(folder)
    if has_files := any(hidden(entry) != entry for entry in entries):
        (folder / FILE).replace(original)
        _write(folder, map(hidden, entries))
    return has_files


def rows(scores: Mapping[TaskName, TaskScore]) -> list[list[str]]:
    """A table, with its header first."""
    has_steps = any(score.step is not None for score in scores.values())
    table = [["Task", "This model", "Chance", "GPT-2", "Items", *["At step"] * has_steps]]
    for task, score in scores.items():
        cells = [TITLES[task], str(score), f"{score.chance:.1%}", str(score.gpt2 or "not measured"), f"{score.items:,}"]
        table.append(cells + [f"{score.step or 0:,}"] * has_steps)
    return table


def _entries(folder: Path) -> list[_Entry]:
    try:
        return _ENTRIES.validate_json((folder / FILE).read_bytes())
    except (FileNotFoundError, ValidationError):  # scores can be measured again
        return []


def _write(folder: Path, entries: Iterable[_Entry]) -> None:
    """In the order of training. A score replaces an earlier one of the same weights on the same items."""
    kept: dict[object, _Entry] = {}
    for entry in entries:
        key = (entry.run_id, entry.task, entry.score.step, entry.score.digest)
        kept.pop(key, None)
        kept[key] = entry
    ordered = sorted(kept.values(), key=lambda entry: sum(entry.lineage.values()))
    with atomic_write(folder / FILE) as partial:
        partial.write_bytes(_ENTRIES.dump_json(ordered[-MAX_KEPT:], indent=1))
