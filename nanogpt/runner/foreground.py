"""Trains on this machine until the run ends: progress, signals that save first, and the ranks of `torchrun`."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from nanogpt.backends.events import POLL_SECONDS, Controls, Ended, Notice, Saved, TrainRequest, Waiting
from nanogpt.backends.local import Backend
from nanogpt.errors import UserError
from nanogpt.io.terminal import ProgressLine, say
from nanogpt.runner.training import train
from nanogpt.store import checkpoint, metrics
from nanogpt.store.checkpoint import step_of
from nanogpt.store.live import Report
from nanogpt.store.run import RunFolder
from nanogpt.train.chunk import Chunk
from nanogpt.train.distributed import init_distributed
from nanogpt.train.job import Job


class NotPushed(UserError):
    """The last push of a Start failed."""


class Monitor:
    """The progress bar and `on_metrics`. A chunk blocks the calling thread, so a second one tails metrics.jsonl."""

    def __init__(self, run: RunFolder, on_metrics: Callable[[metrics.Row], object] | None, *, visible: bool) -> None:
        self.run, self.on_metrics, self.visible = run, on_metrics, visible
        self.step: int | None = None  # the last one reported; None until the run has been opened
        self.error: BaseException | None = None  # raised by on_metrics
        self._stage, self._line = "Starting", ProgressLine("Starting", visible=visible)

    def say(self, message: str) -> None:
        if self.visible:
            say(message)

    def wait_for(self, stage: str) -> None:
        self._stage = stage
        self._line.show(stage)

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        with self._line:

            def watch() -> None:
                is_last = False
                while not is_last:
                    is_last = done.wait(POLL_SECONDS)
                    self._report_new_steps()
                    self._show_chunk()

            thread = threading.Thread(target=watch, name="monitor", daemon=True)
            thread.start()
            try:
                yield
            finally:
                done.set()
                thread.join()

    def _report_new_steps(self) -> None:
        if self.step is None or self.on_metrics is None or self.error or not self.run.metrics.exists():
            return
        try:
            for row in metrics.rows_after(self.run.metrics, self.step):
                if row["step"] == self.step + 1:  # a line that was read half written comes whole next time
                    self.step += 1
                    self.on_metrics(row)
        except BaseException as error:
            self.error = error
            self.run.live.request_stop()

    def _show_chunk(self) -> None:
        """A chunk sends no events. Only compiling and replies are long and rare enough for a plain line."""
        report = self.run.live.running_job()
        if not (self._line.is_drawn or (report and report.section in ("compile", "reply"))):
            return
        stage, fraction = self.run.live.describe() if report else self._stage, None
        if report and report.section == "reply":
            fraction = report.done
        elif self.step is not None and (row := metrics.last_row(self.run.metrics)):
            current = checkpoint.latest(self.run)
            total = current.record.phase.end if current else None
            fraction = row["step"] / total if total else None
            if stage == "Training" and self._line.is_drawn:
                step = f"{row['step']:,} of {total:,}" if total else f"{row['step']:,}"
                stage = f"Step {step}: loss {row['loss']:.3f}, {row.get('tokens_per_second', 0):,} tokens/s"
        self._line.show(stage, fraction)


def train_in_foreground(request: TrainRequest, controls: Controls, monitor: Monitor) -> None:
    """A failure is raised, that of the last push too. SIGINT and SIGTERM are passed on once the run is saved."""
    received: list[int] = []
    in_chunk = False

    def call(chunk: Job) -> Report:
        nonlocal in_chunk
        if not isinstance(chunk, Chunk):  # the other ranks go on waiting
            return chunk.execute()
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
