"""What `doctor` found, as JSON or as text for a bug report."""

import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Self

import torch

import nanogpt
from nanogpt import units
from nanogpt.backends.local import Backend
from nanogpt.config.settings import DeviceKind, Settings
from nanogpt.data.source import FrozenModel
from nanogpt.errors import redact
from nanogpt.io.terminal import table
from nanogpt.store.live import Section
from nanogpt.store.record import Execution
from nanogpt.train import estimates

LOSS_TOLERANCE = 0.1  # nats, between a compiled step and the same eager one
_SECTIONS: tuple[Section, ...] = ("restore", "compile", "steps", "validate", "save")
_LIBRARIES = ("triton", "transformers", "huggingface_hub", "gradio", "spaces")


class TrialResult(FrozenModel):
    """It has only its seconds if the job did not reach its end."""

    execution: Execution | None = None
    steps: int = 0
    losses: list[float] = []  # of its first steps
    seconds: dict[Section, float] = {}
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None  # against the matrix multiplication measured on this device
    peak_memory: int = 0  # of its process, which may have run the other job too


class Diagnosis(FrozenModel):
    ok: bool
    failure: str | None
    device: str | None
    zerogpu: bool
    versions: dict[str, str]
    preset: str
    planned_step_seconds: float  # what `plan` expects of a compiled step
    chunks: dict[str, TrialResult]  # "eager" and "compiled", as far as the check came
    loss_difference: float | None  # the largest, over the steps that both took
    log: str  # its end, after a failure

    @classmethod
    def of(
        cls,
        settings: Settings,
        kind: DeviceKind,
        backend: Backend,
        chunks: Mapping[str, TrialResult],
        failure: str | None,
        log: str,
    ) -> Self:
        difference = _loss_difference(chunks)
        if failure is None and difference is not None and difference > LOSS_TOLERANCE:
            failure = f"Compiled and eager losses differ by {difference:.3f}. Train with compile=false on this device."
        return cls(
            ok=failure is None,
            failure=failure and _anonymize(failure),
            device=next((chunk.execution.device for chunk in chunks.values() if chunk.execution), None),
            zerogpu=backend.is_metered,
            versions=_versions(),
            preset=settings.preset,
            planned_step_seconds=estimates.step_seconds(settings, estimates.count_parameters(settings), kind),
            chunks=dict(chunks),
            loss_difference=difference,
            log=_anonymize(log),
        )

    def text(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield "nanogpt doctor: all is well." if self.ok else f"nanogpt doctor: FAILED. {self.failure}"
        yield f"Device: {self.device or 'unknown'}{', on ZeroGPU' * self.zerogpu}"
        yield "Versions: " + ", ".join(f"{name} {version}" for name, version in self.versions.items())
        yield f"Preset: {self.preset}, planned at {1000 * self.planned_step_seconds:.1f} ms a compiled step"
        if self.loss_difference is not None:
            yield f"Compiled against eager loss: at most {self.loss_difference:.4f} apart (limit {LOSS_TOLERANCE})"
        if self.chunks:
            columns = [_figures(chunk) for chunk in self.chunks.values()]
            rows = [(key, *(column[key] for column in columns)) for key in columns[0]]
            yield from ("", table([("", *self.chunks), *rows]), "")
        if self.log:
            yield from ("", "Log:", self.log.rstrip())


def _figures(chunk: TrialResult) -> dict[str, str]:
    def shown(value: float | None, form: Callable[[float], str]) -> str:
        return form(value) if value else "-"

    return {
        "steps": f"{chunk.steps:,}",
        "first and last compared loss": f"{chunk.losses[0]:.4f}, {chunk.losses[-1]:.4f}" if chunk.losses else "-",
        "ms a step": shown(chunk.step_seconds, lambda seconds: f"{1000 * seconds:.1f}"),
        "tokens a second": shown(chunk.tokens_per_second, "{:,.0f}".format),
        "MFU": shown(chunk.mfu, "{:.1%}".format),
        "measured peak, TFLOP/s": shown(
            chunk.execution.peak_flops / 1e12 if chunk.execution else None, "{:.3g}".format
        ),
        "peak memory so far": shown(chunk.peak_memory, units.size),
    } | {f"seconds in {section}": shown(chunk.seconds.get(section), "{:.2f}".format) for section in _SECTIONS}


def _loss_difference(chunks: Mapping[str, TrialResult]) -> float | None:
    eager, compiled = chunks.get("eager"), chunks.get("compiled")
    if not (eager and compiled):
        return None
    return max((abs(one - other) for one, other in zip(eager.losses, compiled.losses, strict=False)), default=None)


def _versions() -> dict[str, str]:
    found = {"nanogpt": nanogpt.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {"system": f"{platform.system()} {platform.machine()}"}


def _anonymize(text: str) -> str:
    """With no token, and no user's name from the paths in a traceback."""
    return redact(text).replace(f"{Path.home()}/", "~/")
