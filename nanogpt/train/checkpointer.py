"""Restores a trainer from a checkpoint, and writes all that a chunk leaves in the run's folder."""

from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from nanogpt.errors import UserError
from nanogpt.model.adapter import read_adapter
from nanogpt.model.folder import blank_model, load_model, read_config
from nanogpt.store import checkpoint as store
from nanogpt.store import lock, metrics
from nanogpt.store.checkpoint import BEST, OPTIMIZER, Checkpoint
from nanogpt.store.record import Record
from nanogpt.train import hardware
from nanogpt.train.clock import Clock
from nanogpt.train.distributed import World
from nanogpt.train.trainer import LATEST_WEIGHTS, Trainer


def restore(last: Checkpoint, device: torch.device, world: World) -> Trainer:
    """Only the main rank reads the checkpoint, so several machines need no shared disk."""
    folder, record = last.folder, last.record
    assert record.execution is not None
    config, adapter = world.broadcast_object((read_config(folder), read_adapter(folder)) if world.is_main else None)
    dtype = hardware.DTYPES[record.execution.dtype]
    if world.is_main:
        model = load_model(folder, device, dtype, offline=True)
    else:  # DistributedDataParallel sends it any frozen weights
        model = blank_model(config, adapter, device, dtype)
    phase, starts = record.phase, {"optimizer_from": record.optimizer_from, "phase_start": record.phase.start}
    average_from = phase.start if phase.is_averaged else None
    trainer = Trainer(
        model, record.settings, record.execution, device, world, average_from, pairs=record.data.pairs, **starts
    )
    state = trainer.state()
    if world.is_main and record.step > record.optimizer_from:
        with safe_open(folder / OPTIMIZER, "pt") as file:
            new = {LATEST_WEIGHTS} - {*file.keys()}  # before averaging, the model has them
            new |= trainer.objective.state().keys() if record.step == phase.start else set()
            for name in state.keys() - new:
                state[name].copy_(file.get_tensor(name))
    world.broadcast(trainer.optimizer.weights, *state.values())
    if record.loss_scaler:
        trainer.scaler.load_state_dict(record.loss_scaler)
    return trainer


class Checkpointer(ExitStack):
    """It writes only while the chunk's Start holds the run, because a worker can outlive a killed parent."""

    def __init__(self, last: Checkpoint, trainer: Trainer, clock: Clock, start_id: str, held_before: float) -> None:
        super().__init__()
        self.run, self.last, self.trainer, self.clock = clock.job.run, last, trainer, clock
        self.start_id, self.held_before = start_id, held_before
        self._best: Path | None = None  # holds weights that beat the last checkpoint's best
        self._step_seconds = last.record.step_seconds - clock.spent["steps"]  # a failed attempt's do not count
        self._check_lock()
        metrics.truncate(self.run.metrics, last.record.step)

    def append_metrics(self, rows: list[metrics.Row]) -> None:
        self._check_lock()
        metrics.append(self.run.metrics, rows)

    def keep_best(self) -> None:
        """Set the current weights aside, as the best of the next checkpoint."""
        self.clock.enter("save")
        self.close()  # deletes an earlier best of this chunk
        self._best = self.enter_context(store.scratch(self.run, "best"))
        self._save_weights(self._best)

    def save(self, record: Record, device: hardware.Device) -> Record:
        with store.scratch(self.run, "save") as staging:
            self._write_tensors(staging, record)
            record = record.saved_by(self.start_id).replace(
                loss_scaler=self.trainer.scaler.state_dict(),
                pace=self.clock.pace(record),
                step_seconds=self._step_seconds + self.clock.spent["steps"],
                held_seconds=self.held_before + self.clock.elapsed,
                peak_memory=max(record.peak_memory, hardware.peak_memory(device)),
            )
            self._check_lock()
            self.last, self._best = store.commit(self.run, staging, record), None
        return record

    def _write_tensors(self, staging: Path, record: Record) -> None:
        """Files that have not changed are hard links."""
        weights = self.trainer.model.weights_file
        description = [name for name in self.last.model_files if name != weights]
        store.link(self.last.folder, staging, description)
        if self._best:
            store.link(self.last.folder, staging / BEST, description)
            store.link(self._best, staging / BEST, [weights])
        elif record.best:
            store.link(self.last.folder / BEST, staging / BEST, self.last.model_files)
        if record.best and record.best.step == record.step:
            store.link(staging / BEST, staging, [weights])
        else:
            self._save_weights(staging)
        state = self.trainer.state()
        save_file({name: x.cpu().contiguous() for name, x in state.items()}, staging / OPTIMIZER)

    def _save_weights(self, folder: Path) -> None:
        with self.trainer.averaged():
            self.trainer.model.save_weights(folder / self.trainer.model.weights_file)

    def _check_lock(self) -> None:
        holder = lock.holder(self.run)
        if holder is None or holder.start_id != self.start_id:
            self.clock.reports = False  # another Start holds the run, and its live status
            raise UserError("The process that asked for this chunk is gone, so nothing was saved.")
