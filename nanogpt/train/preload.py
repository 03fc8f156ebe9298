"""Imports and probes that a chunk would otherwise pay for on the device's clock."""

import importlib.util

from nanogpt.config.settings import DeviceKind
from nanogpt.model.folder import import_model, read_config
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.record import Record
from nanogpt.train import compiler, estimates


def may_compile(record: Record) -> bool | None:
    """None if the first chunk is still to decide."""
    chosen = record.execution
    return chosen.compile or chosen.compile_failed if chosen else record.settings.compile


def preload(checkpoint: Checkpoint, kind: DeviceKind, *, forks: bool) -> None:
    """Runs no tensor operation. If chunks run in `forks`, what is not loaded here is loaded again by each."""
    record, settings = checkpoint.record, checkpoint.record.settings
    compiles = may_compile(record)
    if compiles is None:
        compiles = forks or estimates.run_repays_compiling(record, kind)
    if compiles:
        compiler.warm_up(kind)
    import_model(read_config(checkpoint.folder))
    if settings.lora_rank:
        importlib.import_module("nanogpt.model.lora")
    if settings.fp8 and importlib.util.find_spec("torchao"):
        importlib.import_module("torchao.float8")
    if settings.tensorboard:
        importlib.import_module("torch.utils.tensorboard")
