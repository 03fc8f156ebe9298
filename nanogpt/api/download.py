"""A run, or one of its models, as one file."""

import re
import zipfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, cast

from nanogpt.api.run import Run
from nanogpt.backends.elsewhere import script
from nanogpt.errors import UserError
from nanogpt.export import card, gguf
from nanogpt.model.spec import spec_for
from nanogpt.store import checkpoint
from nanogpt.store.record import Record, bits_per_byte

LATEST, BEST = "latest", "best"
_FILE_NAMES = {"model": "{}.zip", "run": "{}-run.zip", "gguf": "{}.gguf", "notebook": "{}.ipynb"}
_FILE_NAMES |= {kind: f"{{}}-{kind}.zip" for kind in gguf.QUANTIZATIONS}  # a GGUF file with its Modelfile


class Weights(NamedTuple):
    key: str  # in a download's address and file name
    step: int
    bits_per_byte: float | None


def weights_of(record: Record) -> list[Weights]:
    """The latest, the best, and each that was finished before the run was trained more. No step comes twice."""
    found = [(LATEST, record.step, record.val_loss)]
    found += [(BEST, record.best.step, record.best.loss)] if record.best else []
    found += [(f"step-{each.step}", each.step, each.val_loss) for each in record.finished_models[::-1]]
    by_step: dict[int, Weights] = {}
    for key, step, loss in found:
        bits = None if loss is None else bits_per_byte(loss, record.data.bytes_per_token)
        by_step.setdefault(step, Weights(key, step, bits))
    return list(by_step.values())


def why_not_gguf(run: Run) -> str | None:
    current = checkpoint.latest(run.files)
    return gguf.why_not_gguf(current.folder) if current else None


def why_not_elsewhere(record: Record) -> str | None:
    try:
        script.repo_to_go_on_from(record)
    except UserError as error:
        return error.problem
    return None


class Download:
    """One process can `write` it, and another send it."""

    def __init__(self, run: Run, kind: str, key: str) -> None:
        if kind not in _FILE_NAMES:
            raise UserError(f"The downloads are: {', '.join(_FILE_NAMES)}.")
        if (record := run.record()) is None:
            raise checkpoint.missing(run.files)
        self.run, self.record, self.kind, self.key = run, record, kind, LATEST if kind == "run" else key
        if not (match := re.fullmatch(rf"{LATEST}|{BEST}|step-([0-9]{{1,18}})", self.key)):
            raise UserError(f"The weights are {LATEST}, {BEST}, or step-N for a model that was finished at step N.")
        self._which: dict[str, Any] = {"stage": int(match[1])} if match[1] else {"best": self.key == BEST}
        self.stem = run.name if self.key == LATEST else f"{run.name}-{self.key}"
        self.file_name = _FILE_NAMES[kind].format(self.stem)

    def scratch(self) -> AbstractContextManager[Path]:
        """A folder to write to, on the run's disk. It is removed afterwards, and not by a Start meanwhile."""
        return checkpoint.scratch(self.run.files, "snapshot")

    def write(self, folder: Path) -> None:
        """Makes `file_name` in `folder`."""
        out = folder / (self.stem if self.kind in ("model", "run") else f"{self.stem}-{self.kind}")
        if self.kind == "run":
            with self.run.whole() as files:
                checkpoint.link_files(files, out)
        elif self.kind == "model":
            self.run.export(out, **self._which)
        elif self.kind == "notebook":
            (folder / self.file_name).write_text(self.run.notebook(), encoding="utf-8")
            return
        elif self.kind == "gguf":
            self.run.export(folder / self.file_name, format="gguf", **self._which)
            return
        else:
            self.run.export(out / f"{self.stem}.gguf", format="gguf", quantize=cast(Any, self.kind), **self._which)
        with zipfile.ZipFile(folder / self.file_name, "w") as archive:  # not compressed: weights barely shrink
            for file in sorted(filter(Path.is_file, out.rglob("*"))):
                archive.write(file, file.relative_to(folder))
                file.unlink()

    def python(self) -> tuple[str, str]:
        """Which `transformers` the unzipped model needs, and lines that generate with it."""
        load = "from transformers import pipeline\n" + card.pipeline_line(self.record, f'"./{self.stem}"')
        return spec_for(self.record.settings).transformers_note, load + card.generating_lines(self.record)

    def ollama(self) -> str:
        return f"unzip {self.file_name}\ncd {self.stem}-{self.kind}\n{gguf.ollama_commands(self.stem)}"
