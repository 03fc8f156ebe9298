"""Trains on this machine until the run ends: signals that save first, and the other ranks under `torchrun`."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from nanogpt.backends.events import Controls, Ended, Notice, Saved, Waiting
from nanogpt.backends.local import Backend
from nanogpt.errors import UserError
from nanogpt.runner.monitor import Monitor
from nanogpt.runner.request import TrainRequest
from nanogpt.runner.training import train
from nanogpt.store.checkpoint import step_of
from nanogpt.store.live import Report
from nanogpt.train.chunk import Chunk
from nanogpt.train.distributed import init_distributed
from nanogpt.train.job import Job


class NotPushed(UserError):
    """The last push of a Start failed."""


def train_in_foreground(request: TrainRequest, controls: Controls, monitor: Monitor) -> None:
    """A failure is raised, that of the last push too. SIGINT and SIGTERM are passed on once the run is saved."""
    received: list[int] = []
    in_chunk = False

    def call(chunk: Job) -> Report:
        nonlocal in_chunk
        assert isinstance(chunk, Chunk)
        if monitor.step is None:
            monitor.step = step_of(chunk.checkpoint)
        in_chunk = True
        report = world.broadcast_object(chunk).execute(world=world)
        in_chunk = False
        return report

    def on_signal(number: int) -> None:
        """Interrupts at once if there are no steps to save, or on the second signal."""
        received.append(number)
        report = request.run.live.running_job()
        has_steps = in_chunk and report is not None and report.section not in ("restore", "compile")
        if world.size == 1 and (len(received) > 1 or not has_steps):
            raise KeyboardInterrupt
        request.run.live.request_stop()

    ending = Ended("paused", "Interrupted. The last checkpoint is safe.")
    with init_distributed() as world:
        if not world.is_main:
            with _handling_signals(lambda _: None):  # the main rank saves, and then releases this one
                while chunk := world.receive():
                    chunk.execute(world=world)
            return
        try:
            with (
                _handling_signals(on_signal),
                monitor.watching(),
                closing(train(request, Backend(call), controls)) as events,
            ):
                for event in events:
                    if isinstance(event, Notice | Saved):
                        monitor.say(event.message)
                    elif isinstance(event, Waiting):
                        monitor.wait_for(event.message)
                    elif isinstance(event, Ended):
                        ending = event
        except KeyboardInterrupt:
            if not received:
                raise
        if in_chunk and world.size > 1:  # the other ranks are stuck in that chunk; the launcher ends them
            raise UserError(ending.message)
        world.broadcast_object(None)

    told = str(ending.activity)
    if ending.state == "failed" and not received:
        raise UserError(told) from (None if isinstance(ending.error, UserError) else ending.error)
    if ending.save_point and ending.save_point.push_problem and not received:
        raise NotPushed(f"{told} Train it again to push it.")
    monitor.say(told)
    if received:
        signal.raise_signal(received[-1])
    if monitor.error:
        raise monitor.error


@contextmanager
def _handling_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Does nothing off the main thread, where Python delivers no signals."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old or signal.SIG_DFL)
