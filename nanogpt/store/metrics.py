"""metrics.jsonl: one line for each step, and the bounded summary of it that charts are drawn from."""

import importlib.util
import json
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from nanogpt.errors import Remedy, UserError
from nanogpt.io.files import atomic_write

Row = dict[str, Any]

FILE = "metrics.jsonl"
IS_PUBLIC = "sample_is_public"  # in a row whose sample quotes nothing of the user's
CURVE_POINTS = 250  # a curve has at most twice this many
MAX_CHARTED = 1e9  # far above this, rounding leaves a chart's axis no room between its ticks


def append(path: Path, rows: Iterable[Row]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows))


def last_row(path: Path) -> Row | None:
    return next((row for row, _ in _backwards(path)), None)


def rows_after(path: Path, step: int) -> Iterator[Row]:
    with path.open("rb") as file:
        file.seek(_end_of(path, step))
        yield from filter(None, map(_parse, file))


def truncate(path: Path, step: int) -> None:
    """Drop the rows after `step`: no checkpoint holds those steps, so they will be repeated."""
    if path.exists():
        os.truncate(path, _end_of(path, step))


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise UserError("TensorBoard is not installed.", Remedy("Install it with pip, or turn $tensorboard off."))


def copy_to_tensorboard(path: Path, after_step: int, last_step: int) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(path.with_name("tensorboard")) as writer:
        for row in rows_after(path, after_step):
            if (step := row.pop("step")) > last_step:
                break
            for name, value in row.items():
                if isinstance(value, str):
                    writer.add_text(name, "    " + value.replace("\n", "\n    "), step)  # a Markdown code block
                elif value is not None and name != IS_PUBLIC:
                    writer.add_scalar(name, value, step)


def take_samples(path: Path, samples: Path) -> bool:
    """Take the samples that are not public out of the file, and write their whole rows to `samples`, if any."""
    taken = []
    with atomic_write(path) as partial, path.open("rb") as lines, partial.open("wb") as rest:
        for line in lines:
            if b'"sample"' not in line or ((row := _parse(line)) and row.get(IS_PUBLIC)):
                rest.write(line)
            elif row:
                taken.append(line)
                rest.write(_without_sample(row))
    if taken:
        samples.write_bytes(b"".join(taken))
    return bool(taken)


def put_samples(path: Path, samples: Path) -> None:
    """Undo `take_samples`."""
    whole = {_without_sample(row): line for line in samples.read_bytes().splitlines(True) if (row := _parse(line))}
    with atomic_write(path) as partial, path.open("rb") as lines, partial.open("wb") as merged:
        merged.writelines(whole.get(line, line) for line in lines)


def _without_sample(row: Row) -> bytes:
    return (json.dumps({key: value for key, value in row.items() if key != "sample"}) + "\n").encode()


def _end_of(path: Path, step: int) -> int:
    """The offset just past the row of `step`."""
    return next((end for row, end in _backwards(path) if row["step"] <= step), 0)


def _backwards(path: Path) -> Iterator[tuple[Row, int]]:
    """Whole rows from the last on, each with the offset of its end."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        start, rest = file.seek(0, os.SEEK_END), b""
        while start:
            end, start = start, max(0, start - 2**14)
            file.seek(start)
            lines = (file.read(end - start) + rest).splitlines(keepends=True)
            rest = lines.pop(0) if start and lines else b""
            end = start + len(rest) + sum(map(len, lines))
            for line in reversed(lines):
                if row := _parse(line):
                    yield row, end
                end -= len(line)


def _parse(line: bytes) -> Row | None:
    """None unless it is a whole row, with a step and a loss. The file may come from anyone."""
    try:
        row = from_json(line)
    except ValueError:
        return None
    is_row = line.endswith(b"\n") and isinstance(row, dict) and "loss" in row and type(row.get("step")) is int
    return row if is_row and 0 <= row["step"] < 2**63 and all(map(_fits, row, row.values())) else None


def _fits(key: str, value: object) -> bool:
    if key == "sample":
        return isinstance(value, str)
    if value is None:
        return key not in ("loss", "val_loss", "tokens_per_second")
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


class Point(NamedTuple):
    step: int
    value: float


class Curve:
    """Means over bins that double in width as values come."""

    def __init__(self) -> None:
        self._bins: list[tuple[int, float, int]] = []  # the last step, the sum, the count
        self._width = 1

    def add(self, step: int, value: float) -> None:
        value = max(-MAX_CHARTED, min(value, MAX_CHARTED))
        if self._bins and self._bins[-1][2] < self._width:
            _, total, count = self._bins.pop()
            self._bins.append((step, total + value, count + 1))
            return
        if len(self._bins) == 2 * CURVE_POINTS:
            pairs = zip(self._bins[::2], self._bins[1::2], strict=True)
            self._bins = [(b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]
            self._width *= 2
        self._bins.append((step, value, 1))

    @property
    def points(self) -> list[Point]:
        return [Point(step, round(total / count, 4)) for step, total, count in self._bins]


class History:
    """Follows a metrics file, reading each line once, in memory that does not grow with it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reset()

    def _reset(self) -> None:
        self.training, self.validation = Curve(), Curve()
        self._samples: deque[tuple[int, str]] = deque(maxlen=4)
        self._early_samples: list[tuple[int, str]] = []
        self._offset, self._last_line = 0, b""

    def refresh(self) -> "History":
        if not self.path.exists():
            self._reset()
            return self
        with self.path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # the file was truncated or replaced
                self._reset()
                file.seek(0)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset, self._last_line = self._offset + len(line), line
                if row := _parse(line):
                    self._add(row)
        return self

    def _add(self, row: Row) -> None:
        step = row["step"]
        self.training.add(step, row["loss"])
        if "val_loss" in row:
            self.validation.add(step, row["val_loss"])
        if "sample" in row:
            self._samples.append((step, row["sample"]))
            if not self._early_samples or step >= 3 * self._early_samples[-1][0]:
                self._early_samples.append((step, row["sample"]))

    @property
    def curves(self) -> dict[str, list[Point]]:
        return {"training": self.training.points, "validation": self.validation.points}

    @property
    def samples(self) -> list[tuple[int, str]]:
        """The last few, and earlier ones at growing distances."""
        return sorted({*self._early_samples, *self._samples})
