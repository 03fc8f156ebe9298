"""A chunk's metrics: each step's loss, and the validations and samples between steps."""

import math
from functools import cached_property

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import Tensor

from nanogpt.config.sampling import Sampling
from nanogpt.config.settings import Settings
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.readers.records import Message
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import UserError
from nanogpt.model.spec import spec_for
from nanogpt.store.metrics import IS_PUBLIC, Row
from nanogpt.store.privacy import has_public_samples
from nanogpt.store.prompting import chat_template_for
from nanogpt.store.record import VALIDATION_FILE, Best, Record, bits_per_byte, perplexity
from nanogpt.store.validation import validation_conversations
from nanogpt.train.checkpointer import Checkpointer
from nanogpt.train.evaluation import continuation, evaluating, reply, rows_of, spread, summed_loss

SAMPLE = Sampling(max_tokens=32)


class MetricsLogger:
    def __init__(self, checkpointer: Checkpointer) -> None:
        self.checkpointer, self.trainer, self.clock = checkpointer, checkpointer.trainer, checkpointer.clock
        self.settings, self.execution = self.trainer.settings, self.trainer.execution
        self.is_chat = checkpointer.last.record.is_chat
        self.rows: list[Row] = []  # not yet written, so that a validation or a sample can join the last

    def flush(self) -> None:
        self.checkpointer.append_metrics(self.rows)
        self.rows = []

    def log_steps(self, record: Record, lr_scales: dict[int, float], results: list[list[float]]) -> Record:
        settings, steps_per_second = self.settings, 1 / self.clock.count(len(results))
        flops = steps_per_second * spec_for(settings).step_flops(settings, record.parameters)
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
            nats, tokens = summed_loss(self.trainer.model, rows, micro_batch, packed=self.is_chat)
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
        prompt, context = self.settings.sample_prompt, self.settings.context
        model, dtype = self.trainer.model, self.execution.dtype
        if self.is_chat:
            question = self._question[-1]["content"]
            prompt = f"{question[:300]}{' …' * (len(question) > 300)}\n\n"
            pieces = reply(model, self._template, self._question, SAMPLE, context, dtype)
        else:
            pieces = continuation(model, self._tokenizer, prompt, SAMPLE, context, dtype)
        with self.trainer.averaged():  # the pieces are generated as they are read
            self.rows[-1]["sample"] = prompt + "".join(pieces)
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
    def _validation_rows(self) -> Tensor:
        tensors = load_file(self.checkpointer.run.data / VALIDATION_FILE)
        limit = self.settings.eval_batches * self.settings.batch_size
        if self.is_chat:
            return spread(torch.from_numpy(tensors["rows"].astype(np.int64)), limit)
        return rows_of(tensors["tokens"], self.settings.context, limit)

    @cached_property
    def _question(self) -> list[Message]:
        """The user's own, or else the held-out conversation that reaches its first answer soonest."""
        if self.settings.sample_prompt != Settings.model_fields["sample_prompt"].default:
            return [{"role": "user", "content": self.settings.sample_prompt}]
        openings = (
            messages[: next(n for n, message in enumerate(messages) if n and message["role"] == "assistant")]
            for messages in validation_conversations(self.checkpointer.run)
        )
        return min(openings, key=lambda messages: sum(len(message["content"]) for message in messages))

    @cached_property
    def _template(self) -> ChatTemplate:
        return chat_template_for(self.checkpointer.last.record, self._tokenizer)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.checkpointer.last.folder)

    def _check_finite(self, step: int, what: str, value: float) -> None:
        if not math.isfinite(value):
            way_out = "Start a new run with a lower lr, from this one with --init-from."
            if self.execution.dtype == "fp16":
                way_out = (
                    "This run computes in fp16, whose range is too small for some models, such as Gemma. "
                    "Go on with dtype=bf16, or with dtype=fp32 on a GPU that has no bf16."
                )
            raise UserError(
                f"The {what} at step {step:,} is not finite ({value}). Step {self.checkpointer.last.record.step:,} "
                f"is the last good checkpoint, and is safe. {way_out}"
            )
