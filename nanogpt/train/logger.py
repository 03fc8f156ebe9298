"""A chunk's metrics: each step's loss, and the validations and samples between steps."""

import math
from functools import cached_property

import numpy as np

from nanogpt.config.settings import Sampling, Settings
from nanogpt.data.tasks.task import Arrays, Prompt, Task
from nanogpt.errors import Remedy, UserError
from nanogpt.store.metrics import IS_PUBLIC, Row
from nanogpt.store.privacy import has_public_samples
from nanogpt.store.record import Best, Record, bits_per_byte, perplexity
from nanogpt.store.validation import read_validation
from nanogpt.train import estimates
from nanogpt.train.checkpointer import Checkpointer
from nanogpt.train.evaluation import evaluating, spread, summed_loss, written

SAMPLE = Sampling(max_tokens=32)


class MetricsLogger:
    def __init__(self, checkpointer: Checkpointer) -> None:
        self.checkpointer, self.trainer, self.clock = checkpointer, checkpointer.trainer, checkpointer.clock
        self.settings, self.execution = self.trainer.settings, self.trainer.execution
        self.rows: list[Row] = []  # not yet written, so that a validation or a sample can join the last

    def flush(self) -> None:
        self.checkpointer.append_metrics(self.rows)
        self.rows = []

    def log_steps(self, record: Record, lr_scales: dict[int, float], results: list[list[float]]) -> Record:
        settings, steps_per_second = self.settings, 1 / self.clock.count(len(results))
        flops = steps_per_second * estimates.step_flops(settings, record.parameters)
        speed = {
            "tokens_per_second": round(steps_per_second * settings.tokens_per_step),
            "mfu": round(flops / (self.execution.peak_flops * self.execution.processes), 4),
        }
        for (step, lr_scale), (loss, norm) in zip(lr_scales.items(), results, strict=True):
            overflowed = self.execution.dtype == "fp16" and not math.isfinite(norm)  # the loss scaler skipped the step
            self._check_finite(step + 1, "loss", loss)
            self._check_finite(step + 1, "gradient", 0 if overflowed else norm)
            row = {"step": step + 1, "loss": round(loss, 6), "lr": float(f"{lr_scale * settings.lr:.6g}")}
            self.rows.append(row | {"grad_norm": None if overflowed else round(norm, 5)} | speed)
        return record.replace(step=record.step + len(results), loss=results[-1][0])

    def validate(self, record: Record, *, can_be_best: bool = True) -> Record:
        self.clock.enter("validate")
        with self.trainer.averaged(), evaluating(self.trainer.model, self.execution.dtype):
            rows, micro_batch = self._validation_rows, self.execution.micro_batch
            nats, tokens = summed_loss(self.trainer.model, rows, micro_batch, packed=record.task.is_packed)
        loss, best = nats / tokens, record.best
        self._check_finite(record.step, "validation loss", loss)
        self.rows[-1] |= {
            "val_loss": round(loss, 6),
            "val_perplexity": round(perplexity(loss), 3),
            "val_bits_per_byte": round(bits_per_byte(loss, record.data.bytes_per_token), 6),
        }
        if can_be_best and (best is None or loss < best.loss):
            best = Best(step=record.step, loss=loss)
            self.checkpointer.keep_best()
        elif can_be_best and best:
            best = best.model_copy(update={"validations_since": best.validations_since + 1})
            if 0 < self.settings.patience <= best.validations_since:
                record = record.replace(finished=f"It stopped early: step {best.step:,} validated best.")
        return record.replace(val_loss=loss, best=best)

    def sample(self) -> None:
        self.clock.enter("validate")
        pieces = written(self.trainer.model, self._prompt, SAMPLE, self.settings.context, self.execution.dtype)
        with self.trainer.averaged():  # the pieces are generated as they are read
            self.rows[-1]["sample"] = self._prompt.shown + "".join(pieces)
        if has_public_samples(self.checkpointer.last.record):
            self.rows[-1][IS_PUBLIC] = True

    def before_save(self, record: Record, *, ends_chunk: bool) -> Record:
        """Every checkpoint has finite weights and a validation loss, and a chunk ends with a sample."""
        optimizer, settings = self.trainer.optimizer, self.settings
        for tensor in (optimizer.weights, *optimizer.state().values()):
            self._check_finite(record.step, "update", tensor.sum().item())
        if "val_loss" not in self.rows[-1]:  # with eval_every set, where chunks end must not decide which is best
            record = self.validate(record, can_be_best=not settings.eval_every or bool(record.finished))
        if ends_chunk and not (settings.sample_every or self.checkpointer.run.live.stop_requested()):
            self.sample()
        self.clock.enter("save")
        self.flush()
        return record

    @cached_property
    def _task(self) -> Task:
        return self.checkpointer.last.task()

    @cached_property
    def _validation(self) -> Arrays:
        return read_validation(self.checkpointer.run)

    @cached_property
    def _validation_rows(self) -> np.ndarray:
        limit = self.settings.eval_batches * self.settings.batch_size
        return spread(self._task.validation_rows(self._validation), limit)

    @cached_property
    def _prompt(self) -> Prompt:
        asked, default = self.settings.sample_prompt, Settings.model_fields["sample_prompt"].default
        return self._task.sample_prompt(None if asked == default else asked, self._validation)

    def _check_finite(self, step: int, what: str, value: float) -> None:
        if not math.isfinite(value):
            way_out = "Start a new run with a lower $lr, from this one with $init_from."
            if self.execution.dtype == "fp16":
                way_out = (
                    "This run computes in fp16, whose range is too small for some models, such as Gemma. "
                    "Go on with $dtype set to bf16, or to fp32 on a GPU that has no bf16."
                )
            raise UserError(
                f"The {what} at step {step:,} is not finite ({value}). Step {self.checkpointer.last.record.step:,} "
                "is the last good checkpoint, and is safe.",
                Remedy(way_out),
            )
