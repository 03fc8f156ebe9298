"""One Start, from the page or the terminal: lock the run, open it, train it, push it, and unlock it."""

import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import NoReturn

from nanogpt.backends import events
from nanogpt.backends.events import Controls, Ended, EndOfStart, Event, Notice, Saved, TrainRequest, Waiting
from nanogpt.backends.local import Backend, Booking
from nanogpt.errors import Notify, Unreachable, UserError, explain
from nanogpt.export import card
from nanogpt.hub.mirror import Mirror
from nanogpt.io.files import atomic_write
from nanogpt.plan.estimate import START_CAP, Cost
from nanogpt.runner.prefetch import Prefetcher
from nanogpt.runner.recovery import recover
from nanogpt.runner.resume import open_run, remove_if_empty
from nanogpt.store import checkpoint, lock, metrics
from nanogpt.store.checkpoint import Checkpoint, Damaged
from nanogpt.store.live import Activity, Report, SavePoint
from nanogpt.store.metrics import History, truncate
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder
from nanogpt.train.chunk import Chunk
from nanogpt.train.compiler import Stopped, may_compile, preload, unless_stopped
from nanogpt.train.estimates import CHUNK_SECONDS

FIRST_CHUNK_SECONDS = 15  # short, so that the device waits for few tokens
MAX_CHUNK_TOKENS = 2**28
MAX_IDLE_CHUNKS = 2


def train(request: TrainRequest, backend: Backend, controls: Controls) -> Generator[Event, None, None]:
    """Yields events, the last of them `Ended`. Closing the generator early still pushes and unlocks the run."""
    with lock.hold(request.run, request.who) as holder:
        start, ending = _Start(request.run), None
        try:
            try:
                with closing(start.events(request, backend, controls, holder.start_id)) as events:
                    for event in events:
                        yield from start.publish(event)
            except Exception as error:
                ending = _ending_for(error, request.run)
            if start.mirror:
                yield from start.publish(Waiting(f"Uploading to {start.mirror.repo}"))
        finally:
            ending = start.finish(ending or Ended("paused", request.run.live.stop_reason() or "It was interrupted."))
    yield from start.notices()
    yield ending


def _ending_for(error: Exception, run: RunFolder) -> Ended:
    if isinstance(error, EndOfStart):
        return error.ending
    if isinstance(error, Stopped):
        return Ended("paused", run.live.stop_reason() or "Stopped.")
    if not isinstance(error, UserError):
        run.log(traceback.format_exc())
    return Ended("failed", explain(error), error)


class _Start:
    """Publishes a Start's events to the log, the live status and the Hub."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.mirror: Mirror | None = None
        self.runner: Runner | None = None
        self._notices: list[str] = []

    def events(
        self, request: TrainRequest, backend: Backend, controls: Controls, start_id: str
    ) -> Generator[Event, None, None]:
        self.run.live.clear_stop()
        checkpoint.remove_leftovers(self.run)
        yield Waiting("Starting")
        current, repo = yield from open_run(request, backend, start_id, self.notify)
        self.mirror = Mirror(self.run, repo) if repo else None
        self.runner = Runner(request, backend, controls, start_id, current, self.notify)
        with closing(self.runner):
            yield from self.runner.loop(before_chunk=self.mirror.check if self.mirror else lambda _: None)

    def notify(self, message: str) -> None:
        self.run.log(message)
        self._notices.append(message)

    def notices(self) -> Iterator[Notice]:
        while self._notices:
            yield Notice(self._notices.pop(0))

    def publish(self, event: Event) -> Iterator[Event]:
        yield from self.notices()
        if isinstance(event, Waiting):
            self.run.live.activity.write(
                self._with_seconds(Activity(state="running", message=event.message, written_at=time.time()))
            )
        if isinstance(event, Saved):
            self.run.log(event.message)
            if self.mirror:
                self.mirror.offer()
        yield event

    def finish(self, ending: Ended) -> Ended:
        repo = self.mirror and self.mirror.repo
        if self.mirror:
            step = max(map(checkpoint.step_of, checkpoint.folders(self.run)), default=0)
            if_pushed = replace(ending, save_point=SavePoint(step=max(0, step), repo=repo))
            self.mirror.close(self._with_seconds(if_pushed.activity))
            if (note := self.run.live.hub.read()) and note.exposure:
                self.notify(note.exposure)
        if self.runner and (current := checkpoint.latest(self.run)):
            with suppress(OSError), atomic_write(self.run.folder / "results.json") as partial:
                truncate(self.run.metrics, current.record.step)
                partial.write_text(card.results(current.record, History(self.run.metrics).refresh()))
            problem = self.mirror and self.mirror.problem
            ending = replace(ending, save_point=SavePoint(step=current.record.step, repo=repo, push_problem=problem))
        self.run.log(str(ending.activity))
        self.run.live.activity.write(self._with_seconds(ending.activity))
        self.run.live.clear_stop()
        remove_if_empty(self.run)
        return ending

    def _with_seconds(self, activity: Activity) -> Activity:
        if runner := self.runner:
            cap = runner.session.cap and min(runner.session.cap, 1e9)  # a caller may pass any number
            seconds = {"run_seconds": runner.held_seconds, "start_seconds": runner.session.held, "cap_seconds": cap}
            activity = activity.model_copy(update=seconds)
        return activity


class Runner:
    """The loop: prepare tokens, run a chunk on the back end, and read from the disk how far it came."""

    def __init__(
        self,
        request: TrainRequest,
        backend: Backend,
        controls: Controls,
        start_id: str,
        current: Checkpoint,
        notify: Notify,
    ) -> None:
        self.request, self.run, self.backend, self.controls = request, request.run, backend, controls
        self.start_id, self.current, self.notify = start_id, current, notify
        self.kind = backend.kind(self.record.settings.device)
        self.session = backend.session(controls, request.cap or self._usual_cap(), notify)
        self.prefetcher = Prefetcher(self.run, current)
        self.first_step, self.held_before = self.record.step, self.record.held_seconds
        self.idle_chunks = 0  # in a row, that saved nothing
        self.advised_on: int | None = None  # steps in a chunk
        self.eager = False  # compiling has failed in this Start; the next one tries again

    def loop(self, before_chunk: Callable[[Record], None]) -> Generator[Event, None, NoReturn]:
        """It ends by raising `EndOfStart` or `Stopped`."""
        self._end_if_done()
        self.prefetcher.prepare_until(self._chunk_end(self.record.step))
        yield Waiting("Getting ready")
        unless_stopped(lambda: preload(self.current, self.kind, forks=self.backend.is_metered), self.run.live)
        while True:
            yield from self._repair()
            booking = self._book()
            steps = yield from self._wait_for_tokens(booking.steps)
            self.prefetcher.prepare_until(self._chunk_end(self.record.step + steps))  # while this chunk runs
            before_chunk(self.record)
            if report := (yield from self.session.run(self._chunk(steps, booking.seconds), booking)):
                yield from self._after_chunk(report, booking)
            self._end_if_done()

    def close(self) -> None:
        self.prefetcher.close()
        if self.held_seconds > self.record.held_seconds + 1:  # chunks that saved nothing count too
            self._amend(self.record)

    @property
    def record(self) -> Record:
        return self.current.record

    @property
    def held_seconds(self) -> float:
        return self.held_before + self.session.held

    @property
    def budget_left(self) -> float:
        return self.record.phase.budget - self.held_seconds

    def _usual_cap(self) -> float:
        """Time that the user has asked for may all be spent in one Start."""
        phase = self.record.phase
        if phase.start:
            return max(phase.seconds or 0, START_CAP)
        return phase.seconds if phase.seconds and self.record.asked.get("budget") else START_CAP

    def _end_if_done(self) -> None:
        if self.record.finished:
            raise EndOfStart(Ended("finished", f"Finished. {self.record.finished}"))
        if self.request.until_step is not None and self.record.step >= self.request.until_step:
            raise EndOfStart(Ended("paused", "Paused." if self.record.step else "Ready to train."))
        if self.run.live.stop_requested():
            raise Stopped

    def _chunk_end(self, step: int) -> int:
        """The step at which a chunk that begins at `step` should end."""
        record, seconds = self.record, FIRST_CHUNK_SECONDS if step == self.first_step else CHUNK_SECONDS
        steps = self.controls.steps_per_request or Cost.of(record, self.kind).steps_in(seconds)
        end = step + min(steps, max(1, MAX_CHUNK_TOKENS // record.settings.tokens_per_step))
        return min(end, record.phase.last_step, self.request.until_step or end)

    def _book(self) -> Booking:
        step, cost = self.record.step, Cost.of(self.record, self.kind)
        if step and self.budget_left < cost.seconds_for(1):
            self._finish_at_budget()
        is_cold = step == self.first_step and not self.eager and may_compile(self.record) is not False
        steps, asked = self._chunk_end(step) - step, self.controls.steps_per_request
        if asked and asked != self.advised_on:
            self.advised_on = asked
            if advice := self.backend.advice(asked, cost, self.record.total_steps - step):
                self.notify(advice)
        return self.session.book(steps, cost, self.budget_left, may_compile=is_cold or self.idle_chunks > 0)

    def _wait_for_tokens(self, steps: int) -> Generator[Event, None, int]:
        """The number of steps whose tokens are ready: `steps`, or fewer if the source has failed."""
        first, attempt = self.record.step, 0
        while (ready := self.prefetcher.wait_for(first + steps, events.POLL_SECONDS) - first) < steps:
            self._end_if_done()
            if (error := self.prefetcher.error) is None:
                yield Waiting(f"Preparing tokens: {ready / steps:.0%}")
            elif ready > 0:
                break
            elif isinstance(error, Unreachable) and attempt < len(events.RETRY_WAITS):
                yield from events.back_off(self.run, str(error), attempt, self.notify)
                attempt += 1
                self._restart_prefetcher()
            else:
                raise error
        return min(ready, steps)

    def _chunk(self, steps: int, seconds: float) -> Chunk:
        return Chunk(
            run=self.run,
            start_id=self.start_id,
            checkpoint=self.current.folder,
            windows=self.prefetcher.windows_from(self.record.step),
            token_bytes=self.prefetcher.token_bytes,
            steps=steps,
            seconds=seconds,
            later_steps=self.controls.steps_per_request,
            held_seconds=self.held_seconds,
            eager=self.eager,
        )

    def _after_chunk(self, report: Report, booking: Booking) -> Iterator[Event]:
        """Reread the checkpoint, because a chunk's reply can be lost after it has saved."""
        step_before, self.current = self.record.step, checkpoint.latest(self.run) or self.current
        self.idle_chunks = 0 if self.record.step > step_before else self.idle_chunks + 1
        self.eager |= report.fell_back_to_eager
        for notice in report.notices:
            self.notify(notice)
        if not self.idle_chunks:
            if self.record.settings.tensorboard:
                metrics.copy_to_tensorboard(self.run.metrics, step_before, self.record.step)
            yield Saved(self.record)
        if report.failure:
            raise EndOfStart(Ended("failed", report.failure))
        self._end_if_done()
        if self.idle_chunks and report.ended and booking.is_cut:  # the seconds left were too few for a step
            self.session.end_if_exhausted(self.budget_left)
            self._finish_at_budget()
        if self.idle_chunks >= MAX_IDLE_CHUNKS:
            message = "Two chunks in a row saved nothing, so no more GPU time is spent. See the log."
            raise EndOfStart(Ended("failed", message))

    def _finish_at_budget(self) -> None:
        record = self.record
        if not record.step:
            raise EndOfStart(Ended("failed", "The budget is too short for even one step. Raise it."))
        self._amend(record.with_phase(end=record.step, is_estimate=False).replace(finished="It has used its budget."))
        self._end_if_done()

    def _repair(self) -> Iterator[Event]:
        """A checkpoint that went bad between two chunks must not be trained on and saved as good."""
        try:
            self.current.verify()
        except Damaged:
            lineage = self.record.lineage
            found = yield from recover(replace(self.request, keep=None), self.start_id, self.notify)
            assert found.current is not None
            if found.current.record.data != self.record.data:  # it has not been checked
                raise Damaged("The checkpoint was damaged, and has been restored. Start again to go on.") from None
            self.current = found.current
            # The Hub may yet receive the lost steps. With their lineage, what is trained next stays ahead of it.
            self._amend(self.record.replace(lineage=lineage))
            self._restart_prefetcher()

    def _restart_prefetcher(self) -> None:
        self.prefetcher.close()
        self.prefetcher = Prefetcher(self.run, self.current)

    def _amend(self, record: Record) -> None:
        record = record.replace(held_seconds=self.held_seconds).saved_by(self.start_id)
        self.current = checkpoint.amend(self.run, self.current, record)
