"""The loop: prepare tokens, run a chunk on the back end, and read from the disk how far it came."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

from nanogpt.backends import events
from nanogpt.backends.events import Controls, Ended, EndOfStart, Event, Saved, TrainRequest, Waiting
from nanogpt.backends.local import Backend, Booking
from nanogpt.errors import Notify, Problem, Unreachable, UserError
from nanogpt.hub.pull import complete
from nanogpt.plan import growth
from nanogpt.plan.estimate import FREE_SECONDS, START_CAP, Cost
from nanogpt.runner.answering import Answering
from nanogpt.runner.changes import save_changes
from nanogpt.runner.prefetch import Prefetcher
from nanogpt.runner.recovery import recover
from nanogpt.runner.writing import with_more_questions
from nanogpt.store import checkpoint, inventory, metrics
from nanogpt.store import report as reports
from nanogpt.store.checkpoint import Checkpoint, Damaged
from nanogpt.store.live import Report
from nanogpt.store.record import Record
from nanogpt.train.chunk import Chunk
from nanogpt.train.clock import Later
from nanogpt.train.compiler import Stopped, may_compile, preload, unless_stopped
from nanogpt.train.estimates import OVERHEADS
from nanogpt.train.replies import General, Questions

FIRST_CHUNK_SECONDS = 15  # short, so that the device waits for few tokens. A metered one is booked after that wait.
MAX_CHUNK_TOKENS = 2**28
MAX_IDLE_CHUNKS = 2
LAST_SHARE = 0.06  # of a budget


class Runner:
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
        self.machine = backend.machine(self.record.settings.device)
        self.kind = self.machine.kind
        cap = (request.cap or self._usual_cap()) if backend.is_metered else request.time or math.inf
        self.session = backend.session(controls, cap, notify)
        self.prefetcher = Prefetcher(self.run, current)
        # Replies are not part of a budget, unless they spend the same quota.
        session = self.session if backend.is_metered else backend.session(controls, math.inf, notify)
        self.answering = Answering(self.run, backend, session, notify)
        self.first_step, self.held_before = self.record.step, self.record.held_seconds
        self.idle_chunks = 0  # in a row, that saved nothing
        self.advised_on: int | None = None  # steps in a chunk
        self.eager = False  # compiling has failed in this Start; the next one tries again

    def loop(self, before_chunk: Callable[[Record], None]) -> Iterator[Event]:
        """It ends by raising `EndOfStart` or `Stopped`."""
        try:
            with self._finishing_with_the_quota():
                yield from self._train(before_chunk)
        except EndOfStart as end:
            if end.ending.state == "finished" and self._owes_report():
                yield from self._report()
            raise

    @contextmanager
    def _finishing_with_the_quota(self) -> Iterator[None]:
        """A quota's last seconds cannot all be booked, and a budget's last are not worth coming back for."""
        try:
            yield
        except EndOfStart as end:
            seconds = min(self.record.phase.seconds or 0, FREE_SECONDS)
            if end.ending.state == "out_of_quota" and self.budget_left < LAST_SHARE * seconds:
                self._finish_at_budget()
            raise

    def _train(self, before_chunk: Callable[[Record], None]) -> Generator[Event, None, NoReturn]:
        self._end_if_done()
        yield from self._write_questions(before_chunk)
        self.prefetcher.prepare_until(self._chunk_end(self.record.step))
        yield Waiting("Getting ready")
        unless_stopped(lambda: preload(self.current, self.kind, forks=self.backend.is_metered), self.run.live)
        while True:
            yield from self._repair()
            yield from self._grow()
            replay, exam = (yield from self._replay()), self._exam()
            booking = self._book([*exam, replay.questions] if replay else exam)
            steps = yield from self._wait_for_tokens(booking.steps)
            self.prefetcher.prepare_until(self._chunk_end(self.record.step + steps))  # while this chunk runs
            before_chunk(self.record)
            chunk = replace(self._chunk(steps, booking.seconds), replay=replay, exam=exam)
            if report := (yield from self.session.run(chunk, booking)):
                yield from self._after_chunk(report, booking)
            self._end_if_done()

    def _write_questions(self, before_job: Callable[[Record], None]) -> Iterator[Event]:
        while self.record.data.unwritten:
            before_job(self.record)
            self._amend((yield from with_more_questions(self.answering)))
            self._restart_prefetcher()
            del self.answering.asker  # it has read the rows as they were
            yield Saved(self.record, "Its questions about the documents are saved.")

    def _grow(self) -> Iterator[Event]:
        if (larger := growth.with_due_growth(self.record, self.machine)) is not self.record:
            yield Waiting("Growing the model")
            self.current = save_changes(self.run, self.current, larger, self.start_id, self.notify)

    def _replay(self) -> Generator[Event, None, General | None]:
        """The general questions, if their table is still to be made. Under a quota, the chunk answers them."""
        record, part = self.record, inventory.replay_part(self.record)
        if not record.settings.replay_share or (part and not complete(self.run, record, [part])):
            return None
        if part:
            self.notify("The general replies for replay were lost. They are written anew, and may differ a little.")
        general = self.answering.asker.replay()
        if not self.backend.is_metered:
            yield from self.answering.answer([general.questions])
        return general

    def _exam(self) -> list[Questions]:
        """The report's questions, if they can share a request with the last steps."""
        is_last = self._chunk_end(self.record.step) >= self.record.total_steps
        if not (self.backend.is_metered and self.record.task.takes_messages and is_last):
            return []
        return self.answering.own_exam.asked

    def _owes_report(self) -> bool:
        last = reports.read(self.run.folder, self.record)
        is_asked_to_train = self.request.until_step is None or self.record.step > self.first_step
        return self.record.task.takes_messages and is_asked_to_train and not (last and last.step == self.record.step)

    def _report(self) -> Iterator[Event]:
        """The run has finished, whatever becomes of its report."""
        try:
            yield Waiting("Testing its replies")
            yield from self.answering.report(self.answering.own_exam)
        except EndOfStart as end:
            self.notify(Problem(end.ending.message).after("The report is still to be made."))
        except UserError as error:
            self.notify(error.problem.after("The report could not be made."))

    def close(self) -> None:
        self.prefetcher.close()
        self.answering.close()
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
        """Time that the user has asked for may all be spent in one Start, unless they asked for it off the meter."""
        phase = self.record.phase
        if phase.is_unmetered:
            return START_CAP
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
        record, is_short = self.record, step == self.first_step and not self.backend.is_metered
        seconds = FIRST_CHUNK_SECONDS if is_short else self.machine.chunk_seconds
        steps = self.controls.steps_per_request or Cost.of(record, self.kind).steps_in(seconds)
        end = step + min(steps, max(1, MAX_CHUNK_TOKENS // record.settings.tokens_per_step))
        grows_at = growth.next_growth(record, self.machine) or 0
        return min(end, record.phase.last_step, self.request.until_step or end, grows_at if grows_at > step else end)

    def _book(self, questions: list[Questions]) -> Booking:
        step, cost = self.record.step, Cost.of(self.record, self.kind)
        if step and self.budget_left < cost.seconds_for(1):
            self._finish_at_budget()
        has_new_shape = step in (self.first_step, self.record.optimizer_from)
        is_cold = has_new_shape and not self.eager and may_compile(self.record) is not False
        steps, asked = self._chunk_end(step) - step, self.controls.steps_per_request
        if asked and asked != self.advised_on:
            self.advised_on = asked
            if advice := self.backend.advice(asked, cost, self.record.total_steps - step):
                self.notify(advice)
        extra = self.answering.seconds_for(questions) if questions else 0
        return self.session.book(
            steps, cost, self.budget_left, may_compile=is_cold or self.idle_chunks > 0, extra=extra
        )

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
            later=Later(self.controls.steps_per_request, self.machine.chunk_seconds, OVERHEADS[self.kind].spare_share),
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
        if report.failure and not self.record.finished:  # or else it was in the report, which is tried again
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
