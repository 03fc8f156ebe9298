"""A model that grows by the default rule, beside one that keeps its first shape and one that is planned whole.

All three get the same FLOPs. The fixed and the growing one get them a day at a time, as from Train more. The
planned one is the better of the growing one's last two shapes.
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from nanogpt.backends.local import Backend
from nanogpt.config.files import parse_pairs
from nanogpt.config.settings import Overrides, Settings, typed
from nanogpt.errors import Notify, UserError
from nanogpt.model.folder import config_for, new_model
from nanogpt.model.growth import grown
from nanogpt.model.interface import Batch, LanguageModel, trainable_state
from nanogpt.model.spec import Shape, spec_for
from nanogpt.plan import growth
from nanogpt.plan.estimate import Machine
from nanogpt.plan.phases import More, first_phase, with_more
from nanogpt.plan.plan import new_settings
from nanogpt.store.record import Record
from nanogpt.train import estimates, execution, hardware
from nanogpt.train.optimizers import WeightAverage
from nanogpt.train.trainer import Trainer
from nanogpt_benchmarks import compare
from nanogpt_benchmarks.compare import BenchData
from nanogpt_benchmarks.drafts import full_size_draft

_MICRO = "tiny,vocab_size=512,context=64,batch_size=32,depth=2,heads=2"
RUNGS = {"cpu": (f"{_MICRO},width=32,mlp_width=64", f"{_MICRO},width=48,mlp_width=96"), "gpu": ("mini",)}
DAY_TOKENS = 20  # for each parameter of the first shape: the usual meaning of a model that is sized for its compute


@dataclass(frozen=True)
class Trial:
    """One size and one seed."""

    first: Record  # at step 0
    text: BenchData
    device: hardware.Device
    machine: Machine

    @property
    def day(self) -> float:
        """In FLOPs."""
        s = self.first.settings
        return DAY_TOKENS * estimates.count_parameters(s) / s.tokens_per_step * growth.step_flops(s)

    def day_by_day(self, days: int, *, grows: bool) -> Iterator[tuple[Record, Trainer]]:
        record, trainer = self._begin(self.first.settings, self.day)
        rows = self.text.batches(record.settings, days * record.total_steps + days)
        for day in range(days):
            if day and grows and (s := growth.shape_for(record, self.day, self.machine)):
                record = growth.with_shape(record, s)
                model = new_model(config := config_for(s), s.seed)
                with trainer.averaged():
                    model.load_state_dict(grown(trainable_state(trainer.model), config, s.seed + record.step))
                trainer = self._trainer(model, record)
            if day:
                record = with_more(record, More(self._steps(record.settings, self.day), None), self.machine)
                trainer.average = WeightAverage(trainer.optimizer.weights, record.step)
            record = self._finish(record, trainer, rows)
            yield record, trainer

    def planned(self, shape: Shape, days: int) -> float:
        asked = {key: value for key, value in self.first.asked.items() if key != "steps"} | dict(shape)
        s = self.first.settings.changed(**dict(shape), **new_settings(asked).model_dump(include={"lr", "head_lr"}))
        record, trainer = self._begin(s, days * self.day)
        self._finish(record, trainer, self.text.batches(s, record.total_steps))
        return self.bits_per_byte(trainer)

    def bits_per_byte(self, trainer: Trainer) -> float:
        with trainer.averaged():
            return self.text.bits_per_byte(trainer.model, trainer.settings, trainer.execution)

    def _steps(self, s: Settings, flops: float) -> int:
        return max(1, round(flops / growth.step_flops(s)))

    def _begin(self, s: Settings, flops: float) -> tuple[Record, Trainer]:
        phase = first_phase(s, self._steps(s, flops), self.first.data.tokens)
        record = self.first.replace(settings=s, parameters=estimates.count_parameters(s), phases=(phase,))
        return record, self._trainer(new_model(config_for(s), s.seed), record)

    def _trainer(self, model: LanguageModel, record: Record) -> Trainer:
        how = execution.choose(record, self.device, 1)
        return Trainer(model, record.settings, how, self.device.torch, optimizer_from=record.step)

    def _finish(self, record: Record, trainer: Trainer, rows: Tensor) -> Record:
        for step in range(record.step, record.total_steps):
            trainer.step(Batch.from_rows(rows[step].to(self.device.torch).long()), step, record.phase.lr_scale(step))
        return record.replace(step=record.total_steps, finished="Done.")


def run_growth(overrides: Overrides, rungs: Sequence[str], days: int, seeds: int, say: Notify) -> dict[str, Any]:
    device, results = hardware.pick(overrides.get("device", "auto")), []
    for rung in rungs or RUNGS[device.kind]:
        preset, *pairs = rung.split(",")
        asked = typed({**overrides, "preset": preset, **parse_pairs(pairs), "steps": 1, "grow": True})
        with tempfile.TemporaryDirectory() as folder:
            new = full_size_draft(asked, Backend(), Path(folder), say)
            if spec_for(s := new.record.settings).uses_transformers:
                raise UserError(f"A rung is a preset from tiny to large, with any settings after commas, not {rung!r}.")
            hardware.set_up(device, s)
            for seed in range(s.seed, s.seed + seeds):
                first = new.record.replace(settings=s.changed(seed=seed))
                trial = Trial(first, BenchData.of(new), device, Backend().machine(s.device))
                results.append({"rung": rung, "seed": seed} | _compare(trial, days, say))
    return compare.machine(execution.choose(new.record, device, 1)) | {"growth": results}


def _compare(trial: Trial, days: int, say: Notify) -> dict[str, Any]:
    say(f"Training {Shape.of(trial.first.settings)} for {days} days, growing, fixed and planned")
    course = [(record, trial.bits_per_byte(trainer)) for record, trainer in trial.day_by_day(days, grows=True)]
    growing, shapes = [score for _, score in course], [Shape.of(record.settings) for record, _ in course]
    if shapes[0] == shapes[-1]:
        raise UserError(f"A model of {shapes[0]} does not grow in {days} days on this much text. Give more of either.")
    *_, (_, trainer) = trial.day_by_day(days, grows=False)
    fixed = trial.bits_per_byte(trainer)
    planned, best = min((trial.planned(shape, days), str(shape)) for shape in [*dict.fromkeys(shapes)][-2:])
    *_, (_, share) = growth.forecast(course[0][0], trial.day, days - 1, trial.machine)
    matched = compare.steps_to_reach(dict(enumerate(growing, 1)), fixed)
    return {
        "shapes": list(map(str, shapes)),
        "growing": growing,
        "fixed": fixed,
        "planned": planned,
        "planned_shape": best,
        "forecast": share * growing[0],
        "gap_closed": (fixed - growing[-1]) / (fixed - planned),
        "compute_to_match": matched and matched / days,
    }
