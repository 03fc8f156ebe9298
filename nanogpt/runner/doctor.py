"""Checks a device with two short jobs, one eager and one compiled. Nothing is downloaded.

Both start from the same weights and read the same tokens, so their losses must agree. They take the steps that a run
would, on the back end that Start uses, and on ZeroGPU each is one call.
"""

import math
import tempfile
import traceback
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

from nanogpt import units
from nanogpt.backends.events import Controls, Ended, EndOfStart, Event, Waiting
from nanogpt.backends.local import Backend
from nanogpt.backends.zerogpu.quota import FREE_CALLS
from nanogpt.config.settings import DeviceKind, Overrides, Sampling, Settings
from nanogpt.data.tasks.text import rows_of, text_prompt
from nanogpt.data.tokenizer import byte_tokenizer
from nanogpt.errors import UserError, explain
from nanogpt.model.folder import config_for, new_model
from nanogpt.model.interface import Batch
from nanogpt.plan.estimate import FREE_SECONDS, Cost
from nanogpt.plan.plan import new_settings
from nanogpt.runner.diagnosis import Diagnosis, TrialResult
from nanogpt.store.live import Report, StatusFile
from nanogpt.store.run import RunFolder
from nanogpt.train import compiler, estimates, execution, hardware
from nanogpt.train.evaluation import evaluating, summed_loss, written
from nanogpt.train.job import Job, Stopwatch
from nanogpt.train.trainer import Trainer

SETTINGS: dict[DeviceKind, Overrides] = {"gpu": {"preset": "small"}, "cpu": {"preset": "tiny"}}
COMPARED_STEPS = 10  # all of the eager job
TIMED_SECONDS = 10  # the compiled job takes as many steps as eager ones would fill this
CAPS = {"eager": 30, "compiled": 120}  # on the seconds that each job holds ZeroGPU

_SLOW = Cost(step=0.5, startup=15, margin=5)  # assumed for a booking, until the step has been measured
_LOG_CHARACTERS = 6000


@dataclass(frozen=True, kw_only=True)
class Trial(Job):
    """Trains a new model on the bytes of Python's help text, validates it, samples from it and saves it."""

    settings: Settings
    steps: int

    @property
    def result(self) -> StatusFile[TrialResult]:
        return StatusFile(self.run.folder / f"{self.id}.json", TrialResult)

    def execute(self, forked_at: float | None = None) -> Report:
        watch = Stopwatch(self, forked_at)
        with watch.running():
            self._train(watch)
        return watch.report

    def _train(self, watch: Stopwatch) -> None:
        s, device, tokenizer = self.settings, hardware.pick(self.settings.device), byte_tokenizer()
        hardware.set_up(device, s)
        parameters = estimates.count_parameters(s)
        chosen = execution.best_for(s, parameters, device, 1, compile=bool(s.compile))
        trainer = Trainer(new_model(config_for(s), s.seed), s, chosen, device.torch)
        rows = rows_of(tokenizer.encode("\n".join(topics.values())), s.context)[:-1]  # the last is padded
        order = np.random.default_rng(0).integers(len(rows), size=(self.steps, s.batch_size))
        on_device, order_on_device = (torch.from_numpy(each).to(device.torch) for each in (rows, order))

        def take_steps(steps: range) -> list[float]:
            hardware.select(device)  # the first step runs in another thread
            results = [trainer.step(Batch.from_rows(on_device[order_on_device[n]]), n, 1.0) for n in steps]
            return torch.stack(results)[:, 0].tolist()

        watch.enter("compile" if s.compile else "steps")
        losses = compiler.unless_stopped(partial(take_steps, range(1)), self.run.live)
        watch.enter("steps")
        while len(losses) < self.steps and self.is_wanted():
            losses += take_steps(range(len(losses), min(self.steps, len(losses) + COMPARED_STEPS)))
            if watch.elapsed + _SLOW.margin > self.seconds:
                break
        step = watch.in_section / max(1, len(losses) - 1)

        watch.enter("validate")
        with evaluating(trainer.model, chosen.dtype):
            nats, _ = summed_loss(trainer.model, rows[order[0]], chosen.micro_batch)
        if not math.isfinite(nats + sum(losses)):
            raise UserError("The loss is not finite.")
        prompt = text_prompt(tokenizer, "The")
        list(written(trainer.model, prompt, Sampling(max_tokens=8, seed=0), s.context, chosen.dtype))
        watch.enter("save")
        trainer.model.save_weights(self.run.folder / trainer.model.weights_file)
        measured = TrialResult(
            execution=chosen,
            steps=len(losses),
            losses=losses[:COMPARED_STEPS],
            step_seconds=step,
            tokens_per_second=s.tokens_per_step / step,
            mfu=estimates.step_flops(s, parameters) / step / chosen.peak_flops,
            peak_memory=hardware.peak_memory(device),
        )
        self.result.write(measured)


def cost_notice(backend: Backend) -> str:
    """What a check will spend, to show before it starts."""
    if not backend.is_metered:
        return "It takes about a minute, most of it compiling."
    return (
        f"It spends {len(CAPS)} GPU requests and about 45 s of your quota, {units.duration(sum(CAPS.values()))} at "
        f"most. A free account has about {FREE_CALLS} requests and {units.duration(FREE_SECONDS)} a day; a paid one "
        "spends credit once its quota is gone."
    )


class Doctor:
    """One check. `diagnosis` is set when `events` ends; another thread may read `progress` or call `stop`."""

    def __init__(self, backend: Backend, device: str = "auto") -> None:
        self.backend, self.controls, self.kind = backend, Controls(), backend.kind(device)
        self.settings = new_settings({**SETTINGS[self.kind], "device": device})
        self.diagnosis: Diagnosis | None = None
        self.stage = "Getting ready"
        self._results: dict[str, TrialResult] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="nanogpt-doctor-", ignore_cleanup_errors=True)
        self._run = RunFolder(Path(self._folder.name))

    @property
    def progress(self) -> str:
        return f"{self.stage}: {self._run.live.describe()}" if self._run.live.running_job() else self.stage

    def stop(self) -> None:
        self._run.live.request_stop()

    def events(self) -> Generator[Event, None, None]:
        """A failure is part of the diagnosis, so the last event always says `finished`."""
        failure, log = "The check was interrupted.", ""
        try:
            yield Waiting(self.stage)
            compiler.unless_stopped(partial(compiler.warm_up, self.kind), self._run.live)
            step = yield from self._try("eager", COMPARED_STEPS, _SLOW.step)
            yield from self._try("compiled", max(COMPARED_STEPS, round(TIMED_SECONDS / step)), step)
            failure = ""
        except compiler.Stopped:
            failure = "The check was stopped."
        except EndOfStart as end:
            failure = f"{self.stage} did not run. {end.ending.activity}"
        except Exception as error:
            failure, log = explain(error), self._run.log_tail(_LOG_CHARACTERS)
            log += "" if isinstance(error, UserError) else traceback.format_exc()
        finally:
            self.diagnosis = Diagnosis.of(self.settings, self.kind, self.backend, self._results, failure or None, log)
            self._folder.cleanup()
        yield Ended("finished", "The check is over.")

    def _try(self, name: str, steps: int, step_seconds: float) -> Generator[Event, None, float]:
        """Returns the seconds of a step. One call holds the device, and never a second: nothing in it is retried."""
        self.stage, compiles, report = f"The {name} job", name == "compiled", None
        session = self.backend.session(self.controls, CAPS[name], self._run.log)
        while report is None:
            booked = session.book(steps, replace(_SLOW, step=step_seconds), math.inf, may_compile=compiles)
            settings = self.settings.changed(compile=compiles)
            trial = Trial(run=self._run, seconds=booked.seconds, settings=settings, steps=booked.steps)
            report = yield from session.run(trial, booked)
        result = (trial.result.read() or TrialResult()).model_copy(update={"seconds": report.seconds})
        self._results[name] = result
        if not trial.is_wanted():
            raise compiler.Stopped
        if report.failure:
            raise UserError(f"{'Compiling' if report.section == 'compile' else self.stage} failed. {report.failure}")
        if not (report.ended and result.step_seconds):
            raise UserError(
                f"{self.stage}'s worker was killed after {units.duration(session.held)}, in {report.section}."
            )
        return result.step_seconds
