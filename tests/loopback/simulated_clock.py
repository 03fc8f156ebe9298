"""A clock for the loop and the chunk that moves only when work is done, however busy the machine is."""

import ctypes
import functools
import importlib
import mmap
import struct
import sys
import time
from pathlib import Path

STEP_SECONDS, RESTORE_SECONDS, SAVE_SECONDS = 0.25, 1.0, 0.5
COLD_COMPILE_SECONDS = None  # if set, the first compile takes this long, and nothing is really compiled


class SimulatedClock:
    """Stands in for the `time` module. It is kept in a file, which the app, its workers and the scheduler share."""

    def __init__(self, path):
        self._cache = Path(f"{path}.compiled")
        if not Path(path).exists():
            Path(path).write_bytes(struct.pack("d", 1000))
        with Path(path).open("r+b") as file:
            self._now = ctypes.c_double.from_buffer(mmap.mmap(file.fileno(), 0))

    def __getattr__(self, name):
        return getattr(time, name)

    def monotonic(self):
        return self._now.value

    def sleep(self, seconds):
        self._now.value += seconds

    def install(self, patch):
        """`patch` is `setattr`, or pytest's."""
        for name in ("backends.zerogpu.backend", "runner.training"):
            importlib.import_module(f"nanogpt.{name}")
        for name, module in list(sys.modules.items()):
            if (
                name.startswith(("nanogpt.runner.", "nanogpt.backends.", "nanogpt.store.live", "nanogpt.train."))
                and vars(module).get("time") is time
            ):
                patch(module, "time", self)
        from nanogpt.train import chunk, trainer

        patch(trainer.Trainer, "step", self._taking(STEP_SECONDS, trainer.Trainer.step))
        patch(chunk, "restore", self._taking(RESTORE_SECONDS, chunk.restore))
        patch(chunk.Checkpointer, "_write_tensors", self._taking(SAVE_SECONDS, chunk.Checkpointer._write_tensors))
        if COLD_COMPILE_SECONDS:
            patch(trainer, "compiler", lambda *_: self._compiled)
        return self

    def _compiled(self, function):
        def run(*args):
            if not self._cache.exists():
                self._cache.touch()
                self.sleep(COLD_COMPILE_SECONDS)
            return function(*args)

        return run

    def _taking(self, seconds, work):
        @functools.wraps(work)
        def timed(*args, **kwargs):
            self.sleep(seconds)
            return work(*args, **kwargs)

        return timed
