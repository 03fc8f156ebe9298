"""Checks a device with two real chunks of a throwaway run, one eager and one compiled.

Both start from the same weights and read the same tokens, so their losses must agree. They go through the loop that
Start uses, and on ZeroGPU each is one call. Nothing is downloaded.
"""

import json
import shutil
import tempfile
import traceback
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from nanogpt import units
from nanogpt.backends.events import Controls, Ended, Event, HandOver, Waiting
from nanogpt.backends.local import Backend
from nanogpt.backends.zerogpu import booking
from nanogpt.bench.diagnosis import ChunkResult, Diagnosis
from nanogpt.config.settings import SAMPLE, DeviceKind, Overrides
from nanogpt.errors import UserError, explain
from nanogpt.plan.plan import new_settings
from nanogpt.runner import training
from nanogpt.runner.create import Draft
from nanogpt.runner.request import TrainRequest
from nanogpt.store import checkpoint
from nanogpt.store.live import ChunkReport
from nanogpt.store.record import Pace, Record
from nanogpt.store.run import RunFolder
from nanogpt.train import estimates
from nanogpt_benchmarks.drafts import full_size_draft, save_draft

SETTINGS: dict[DeviceKind, Overrides] = {"gpu": {"preset": "small"}, "cpu": {"preset": "tiny"}}
COMPARED_STEPS = 10  # all of the eager chunk
TIMED_SECONDS = 10  # the compiled chunk takes as many steps as eager ones would fill this
CAPS = {"eager": 30, "compiled": 120}  # on the seconds that each chunk holds ZeroGPU

_SLOW_PACE = Pace(step=0.5, opening=15, closing=2)  # assumed for the first booking, before anything is measured
_LOG_CHARACTERS = 6000


def cost_notice(backend: Backend) -> str:
    """What a check will spend, to show before it starts."""
    if not backend.is_metered:
        return "It takes about a minute, most of it compiling."
    return (
        f"It spends {len(CAPS)} GPU requests and about 45 s of your quota, {units.duration(sum(CAPS.values()))} at "
        f"most. A free account has about {booking.FREE_CALLS} requests and "
        f"{units.duration(booking.FREE_SECONDS)} a day; a paid one spends credit once its quota is gone."
    )


class Doctor:
    """One check. `diagnosis` is set when `events` ends; another thread may read `progress` or call `stop`."""

    def __init__(self, backend: Backend, device: str = "auto") -> None:
        self.backend, self.controls, self.kind = backend, Controls(), backend.kind(device)
        self.overrides = {**SETTINGS[self.kind], "device": device, "data": SAMPLE, "tokenizer": "bpe", "steps": 10**6}
        self.diagnosis: Diagnosis | None = None
        self._chunks: dict[str, ChunkResult] = {}
        self._run: RunFolder | None = None
        self._is_stopped = False

    @property
    def stage(self) -> str:
        return f"The {self._run.name} chunk" if self._run else "Making a throwaway run"

    @property
    def progress(self) -> str:
        return f"{self.stage}: {self._run.live.describe()}" if self._run else self.stage

    def stop(self) -> None:
        self._is_stopped = True
        if run := self._run:
            run.live.request_stop()

    def events(self) -> Generator[Event, None, None]:
        """A failure is part of the diagnosis, so the last event always says `finished`."""
        failure: str | None = "The check was interrupted."
        log = ""
        try:
            yield Waiting(self.stage)
            with tempfile.TemporaryDirectory(prefix="nanogpt-doctor-", ignore_cleanup_errors=True) as folder:
                try:
                    yield from self._take_chunks(Path(folder))
                    failure = None
                except Exception as error:
                    failure = explain(error)
                    log = self._run.log_tail(_LOG_CHARACTERS) if self._run else ""
                    log += "" if isinstance(error, UserError) else traceback.format_exc()
        finally:
            settings = new_settings(self.overrides)
            self.diagnosis = Diagnosis.of(settings, self.kind, self.backend, self._chunks, failure, log)
        yield Ended("finished", "The check is over.")

    def _take_chunks(self, folder: Path) -> Generator[Event, None, None]:
        new = full_size_draft(self.overrides, self.backend, folder / "data", lambda _: None)
        eager = yield from self._take_chunk(folder, "eager", new, COMPARED_STEPS, _SLOW_PACE)
        pace = eager.pace or _SLOW_PACE
        steps = max(COMPARED_STEPS, round(TIMED_SECONDS / pace.step))
        compiled = yield from self._take_chunk(folder, "compiled", new, steps, pace)
        if not (compiled.execution and compiled.execution.compile):
            raise UserError("Compiling failed. Training still works, but eagerly and so more slowly.")

    def _take_chunk(
        self, folder: Path, name: str, new: Draft, steps: int, pace: Pace
    ) -> Generator[Event, None, Record]:
        """One call that holds the device, and never a second: a check does not retry what went wrong in it."""
        run, settings = RunFolder(folder / name), new.record.settings.changed(compile=name == "compiled")
        shutil.copytree(folder / "data", run.data)
        save_draft(run, replace(new, record=new.record.replace(settings=settings, pace=pace)))
        self._run, self.controls.steps_per_request = run, steps
        ending, held = Ended("failed", ""), 0.0
        request = TrainRequest(run, until_step=steps, cap=CAPS[name], who="the check")
        with closing(training.train(request, self.backend, self.controls)) as events:
            for event in events:
                held = activity.start_seconds if (activity := run.live.activity.read()) else 0.0
                if self._is_stopped or held:
                    run.live.request_stop()
                if isinstance(event, Ended):
                    ending = event
                else:
                    yield event if isinstance(event, HandOver) else Waiting(self.stage)

        current, report = checkpoint.latest(run), run.live.report.read()
        assert current is not None
        if report:
            self._chunks[name] = _result(run, current.record, report)
        if self._is_stopped:
            raise UserError("The check was stopped.")
        if held and not (report and report.ended):
            section = report.section if report else "start-up"
            raise UserError(f"The {name} chunk's worker was killed after {units.duration(held)}, in {section}.")
        if ending.state != "paused" or not current.record.step:
            raise UserError(f"The {name} chunk did not train. {ending.message}")
        return current.record


def _result(run: RunFolder, record: Record, report: ChunkReport) -> ChunkResult:
    lines = run.metrics.read_text().splitlines() if record.step else []
    execution, step = record.execution, record.pace.step if record.pace and record.step else None
    flops = estimates.step_flops(record.settings, record.parameters)
    return ChunkResult(
        execution=execution,
        steps=record.step,
        losses=[json.loads(line)["loss"] for line in lines[:COMPARED_STEPS]],
        seconds=report.seconds,
        step_seconds=step,
        tokens_per_second=record.settings.tokens_per_step / step if step else None,
        mfu=flops / step / execution.peak_flops if step and execution else None,
        peak_memory=record.peak_memory,
        notices=report.notices,
    )
