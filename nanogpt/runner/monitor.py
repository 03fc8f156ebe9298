"""The progress bar and `on_metrics`. A chunk blocks the calling thread, so a second one tails metrics.jsonl."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from nanogpt.io.terminal import escape_controls, messages, say
from nanogpt.store import checkpoint, metrics
from nanogpt.store.run import RunFolder

POLL_SECONDS = 0.25


class Monitor:
    def __init__(self, run: RunFolder, on_metrics: Callable[[metrics.Row], object] | None, *, visible: bool) -> None:
        self.run, self.on_metrics, self.visible = run, on_metrics, visible
        self.step: int | None = None  # the last one reported; None until the run has been opened
        self.error: BaseException | None = None  # raised by on_metrics

    def say(self, message: str) -> None:
        if self.visible:
            say(message)

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        with self._bar() if self.visible else nullcontext(lambda: None) as redraw:

            def watch() -> None:
                is_last = False
                while not is_last:
                    is_last = done.wait(POLL_SECONDS)
                    self._report_new_steps()
                    redraw()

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

    @contextmanager
    def _bar(self) -> Iterator[Callable[[], object]]:
        """Yields the function that redraws it."""
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
        )
        bar = Progress(
            *columns, console=messages, transient=True, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
        )
        task = bar.add_task("", total=None)

        def update() -> None:
            current = None if self.step is None else checkpoint.latest(self.run)
            row, text = metrics.last_row(self.run.metrics), self.run.live.describe()
            if row and text == "Training":
                text = f"loss {row['loss']:.3f}, {row.get('tokens_per_second', 0):,} tokens/s"
            total, step = current.record.phase.end if current else None, row["step"] if row else 0
            bar.update(task, total=total, completed=step, description=escape_controls(text), refresh=True)

        if Console().is_jupyter:  # rich's own live display would need ipywidgets
            from IPython.display import display

            output = display(bar.make_tasks_table(bar.tasks), display_id=True)

            def redraw() -> None:
                update()
                output.update(bar.make_tasks_table(bar.tasks))

            yield redraw
        elif messages.is_terminal:
            with bar:
                yield update
        else:
            yield lambda: None
