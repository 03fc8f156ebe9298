"""The chunk is the job that trains: (checkpoint, prepared tokens, limits) to (checkpoint, metrics)."""

import gc
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.replay import TABLE, table_of
from nanogpt.data.source import digest
from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import UserError
from nanogpt.io.files import atomic_write
from nanogpt.store import checkpoint as store
from nanogpt.store import lock
from nanogpt.store.live import Report
from nanogpt.store.record import REPLAY_FILE, Record
from nanogpt.train import execution as executions
from nanogpt.train import hardware
from nanogpt.train.batches import Batches, Window
from nanogpt.train.checkpointer import Checkpointer, restore
from nanogpt.train.clock import Clock, Later
from nanogpt.train.compiler import unless_stopped
from nanogpt.train.distributed import SINGLE_PROCESS, World
from nanogpt.train.job import Job
from nanogpt.train.logger import MetricsLogger
from nanogpt.train.replies import General, Questions, answer

_LOGGED_FRAMES = 8  # of an error that the chunk works around


@dataclass(frozen=True, kw_only=True)
class Chunk(Job):
    start_id: str  # of the Start that holds the run's lock; once that is gone, the chunk may write nothing
    checkpoint: Path
    windows: tuple[Window, ...]
    token_bytes: int
    steps: int  # at most
    later: Later
    held_seconds: float  # by the run so far, counting chunks that saved nothing
    eager: bool = False  # compiling has failed in this Start, so this chunk does not try it
    # Questions that share its request for a GPU:
    replay: General | None = None  # before the first step
    exam: Sequence[Questions] = ()  # after the run's last step, as far as there is time

    def execute(self, forked_at: float | None = None, world: World = SINGLE_PROCESS) -> Report:
        clock = Clock(self, forked_at, reports=world.is_main)
        with clock.running():
            if world.broadcast_object(world.is_main and self._has_replay(clock)):
                _train_with_fallbacks(self, world, clock)
            if self.exam and (saved := store.latest(self.run)) and saved.record.finished:
                gc.collect()  # the trainer's tensors
                answer(self.exam, clock)
        if clock.report.failure and world.size > 1:  # the others may wait in a collective; only the launcher ends them
            raise UserError(clock.report.failure)
        if not forked_at:
            hardware.give_back_freed_memory()
        return clock.report

    def _has_replay(self, clock: Clock) -> bool:
        """Writes the table of general replies, if that is due. False if there was no time for all of them."""
        if self.replay is None:
            return True
        questions, habit = self.replay
        if is_answered := answer([questions], clock):
            current = store.Checkpoint.read(self.checkpoint)
            template = ChatTemplate(Tokenizer.load(current.folder))
            table = table_of(questions.replies(current), habit, template)
            with atomic_write(self.run.data / REPLAY_FILE) as partial:
                partial.write_bytes(table.tobytes())
            questions.forget(current)
            clock.enter("restore")
        return is_answered

    def is_wanted(self) -> bool:
        holder = lock.holder(self.run)
        return super().is_wanted() and holder is not None and holder.start_id == self.start_id


def train_loop(chunk: Chunk, last: store.Checkpoint, device: hardware.Device, world: World, clock: Clock) -> None:
    record, settings = last.record, last.record.settings
    trainer = restore(last, device.torch, world)
    replay = None
    if settings.replay_share and world.is_main:
        replay = np.fromfile(file := chunk.run.data / REPLAY_FILE, TABLE)
        record = record.with_data(replay_digest=digest(file))
    replay = world.broadcast_object(replay)
    batches = Batches(chunk.windows, chunk.token_bytes, chunk.steps, record, device.torch, world, replay)
    end = record.step + chunk.steps

    def take_steps(lr_scales: dict[int, float]) -> list[list[float]]:
        hardware.select(device)  # the first compiled step runs in another thread
        results = [trainer.step(batches[step], step, lr_scale) for step, lr_scale in lr_scales.items()]
        return world.mean(torch.stack(results)).tolist()  # the only host sync

    def save(record: Record, *, ends_chunk: bool) -> Record:
        record = logger.before_save(record, ends_chunk=ends_chunk)
        return checkpointer.save(record.replace(cursor=batches.cursor_after(record.step)), device)

    if not world.is_main:  # the main rank alone decides, validates and saves
        while lr_scales := world.receive():
            take_steps(lr_scales)
        return

    with Checkpointer(last, trainer, clock, chunk.start_id, chunk.held_seconds) as checkpointer:
        logger = MetricsLogger(checkpointer)
        while lr_scales := world.broadcast_object(_next_steps(record, end, clock)):
            logger.flush()
            compiles = trainer.execution.compile and record.step == last.record.step
            clock.enter("compile" if compiles else "steps")
            if compiles and world.size == 1:
                results = unless_stopped(partial(take_steps, lr_scales), chunk.run.live)
            else:
                results = take_steps(lr_scales)
            record = logger.log_steps(record, lr_scales, results)

            if was_estimate := record.phase.is_estimate:
                record = clock.with_estimated_end(record, chunk.held_seconds, chunk.later)
            if record.step == record.phase.end and not record.phase.is_estimate:
                record = record.replace(finished="It has taken all its steps.")
            if _is_due(record, settings.eval_every):
                record = logger.validate(record)
            if _is_due(record, settings.sample_every):
                logger.sample()
            if _is_due(record, settings.keep_every) or (was_estimate and not record.phase.is_estimate):
                record = save(record, ends_chunk=bool(record.finished) or record.step == end)
            if _is_due(record, settings.keep_every):
                store.keep_milestone(chunk.run, checkpointer.last)
        if record.step > checkpointer.last.record.step:
            save(record, ends_chunk=True)


def _next_steps(record: Record, end: int, clock: Clock) -> dict[int, float]:
    """The steps to queue on the device before the next host sync, each with its share of the peak learning rate."""
    settings, phase = record.settings, record.phase
    if record.finished or clock.job.run.live.stop_requested():
        return {}
    intervals = [every for every in (settings.eval_every, settings.sample_every, settings.keep_every) if every]
    due = ((record.step // every + 1) * every for every in intervals)
    last = max(record.step + 1, phase.fixing_step) if phase.is_estimate else end
    stop = min(record.step + clock.steps_that_fit(record), end, record.total_steps, last, *due)
    return {step: phase.lr_scale(step) for step in range(record.step, stop)}


def _is_due(record: Record, every: int) -> bool:
    return every > 0 and record.step % every == 0


def _train_with_fallbacks(chunk: Chunk, world: World, clock: Clock) -> None:
    """Out of memory retries with half the micro-batch, and a failed compile retries eagerly."""
    last = world.broadcast_object(store.Checkpoint.read(chunk.checkpoint) if world.is_main else None)
    record, end = last.record, last.record.step + chunk.steps
    device = hardware.pick(record.settings.device, world.local_rank)
    hardware.set_up(device, record.settings)
    execution = world.broadcast_object(executions.choose(record, device, world.size) if world.is_main else None)
    if chunk.eager:
        execution = executions.without_compiling(execution)
    if execution != record.execution:
        change = " Rounding will differ from here on; tokens and rates do not." if record.step else ""
        clock.notice(f"Training on {executions.describe(execution)}.{change}")
    while True:
        if execution != last.record.execution:
            last = replace(last, record=last.record.replace(execution=execution, pace=None))
        try:
            return train_loop(replace(chunk, steps=end - last.record.step), last, device, world, clock)
        except Exception as error:
            compiling = execution.compile and clock.report.section == "compile"
            if compiling and chunk.run.live.stop_requested():
                return None  # Stop, or a Ctrl-C that reached the C++ compiler too: the compiler is not at fault
            if not (fallback := executions.fall_back(execution, error, compiling=compiling)):
                raise
            chunk.run.log(traceback.format_exc(limit=-_LOGGED_FRAMES))
        execution, notice = fallback
        clock.update(fell_back_to_eager=execution.compile_failed)
        clock.notice(notice)
        clock.enter("restore")
        gc.collect()  # the failed attempt's tensors
        last = world.broadcast_object(store.latest(chunk.run) if world.is_main else None)  # it may have saved
