"""The progress bar and `on_metrics`. A chunk blocks the calling thread, so a second one tails metrics.jsonl."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nanogpt.io.terminal import ProgressLine, say
from nanogpt.store import checkpoint, metrics
from nanogpt.store.run import RunFolder

POLL_SECONDS = 0.25


class Monitor:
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
        """A chunk sends no events. Of its parts, only compiling is long and rare enough for a plain line."""
        report = self.run.live.running_job()
        if not (self._line.is_drawn or (report and report.section == "compile")):
            return
        stage, fraction = self.run.live.describe() if report else self._stage, None
        if self.step is not None and (row := metrics.last_row(self.run.metrics)):
            current = checkpoint.latest(self.run)
            total = current.record.phase.end if current else None
            fraction = row["step"] / total if total else None
            if stage == "Training" and self._line.is_drawn:
                step = f"{row['step']:,} of {total:,}" if total else f"{row['step']:,}"
                stage = f"Step {step}: loss {row['loss']:.3f}, {row.get('tokens_per_second', 0):,} tokens/s"
        self._line.show(stage, fraction)
