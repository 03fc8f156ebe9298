"""Has questions answered on a back end, in as many jobs as it takes: for replay, documents, the report and predict."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from functools import cached_property

from nanogpt.backends.events import Ended, EndOfStart, Errand, Event, Predict, Waiting
from nanogpt.backends.local import Backend, Session
from nanogpt.data.examples import read_examples
from nanogpt.data.readers.pairs import takes_pairs
from nanogpt.errors import Notify
from nanogpt.evaluate.asking import Asker
from nanogpt.evaluate.exams import exam_for
from nanogpt.evaluate.prediction import Prediction
from nanogpt.evaluate.report import Exam, Speakers, speakers_of
from nanogpt.plan.estimate import Cost
from nanogpt.store import checkpoint, report
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.run import RunFolder
from nanogpt.train import estimates
from nanogpt.train.compiler import Stopped, preload_model
from nanogpt.train.replies import SPARE_SECONDS, Questions, Replies

MAX_IDLE_JOBS = 2
HEADROOM = 2  # the time of replies is only modelled, and what a job does not use of its booking is not charged


class Answering(ExitStack):
    """The replies that one Start needs. It keeps the other models of a report on the disk until it is closed."""

    def __init__(self, run: RunFolder, backend: Backend, session: Session, notify: Notify) -> None:
        super().__init__()
        self.run, self.backend, self.session, self.notify = run, backend, session, notify

    @property
    def current(self) -> Checkpoint:
        if (found := checkpoint.latest(self.run)) is None:
            raise checkpoint.missing(self.run)
        return found

    @cached_property
    def asker(self) -> Asker:
        machine = self.backend.machine(self.current.record.settings.device)
        return Asker(self.run, self.current, machine.kind, machine.memory)

    @cached_property
    def own_exam(self) -> Exam:
        return exam_for(self.asker, self.speakers)

    @cached_property
    def speakers(self) -> Speakers:
        return self.enter_context(speakers_of(self.run, self.current, self.notify))

    def has_own_report(self) -> bool:
        found = report.read(self.run.folder, record := self.current.record)
        return bool(found and found.step == record.step and found.rows and not found.is_of_file)

    def do(self, errand: Errand) -> Generator[Event, None, str]:
        """Returns the sentence that the Start ends with."""
        yield Waiting("Reading the questions")
        if isinstance(errand, Predict):
            prediction = Prediction(self.asker, errand.source, errand.out, errand.column, self.notify)
            yield from self.answer(prediction.asked)
            prediction.write(self.current)
            self.forget(prediction.asked)
            return f"It has replied to {len(prediction.rows):,} rows."
        if errand.test:
            record = self.current.record
            test = read_examples(errand.test, record.settings, self.notify, takes_pairs=takes_pairs(record.asked))
            yield from self.report(exam_for(self.asker, self.speakers, test))
        elif not self.has_own_report():
            yield from self.report(self.own_exam)
        return "The report is ready."

    def report(self, exam: Exam) -> Generator[Event, None, None]:
        yield from self.answer(exam.asked)
        report.file_in(self.run.folder).write(exam.report(self.current))
        self.forget(exam.asked)

    def forget(self, asked: Sequence[Questions]) -> None:
        for questions in asked:
            questions.forget(self.current)

    def answer(self, asked: Sequence[Questions]) -> Generator[Event, None, None]:
        """Ends when all are answered, or else raises `EndOfStart` or `Stopped`."""
        idle = 0
        preload_model(self.current)
        while batches := self._batch_seconds(asked):
            if self.run.live.stop_requested():
                raise Stopped
            if idle == MAX_IDLE_JOBS:
                raise EndOfStart(Ended("failed", "Two jobs in a row wrote no reply, so no more GPU time is spent."))
            cost = Cost(HEADROOM ** (1 + idle) * sum(batches) / len(batches), self._loading(asked), SPARE_SECONDS)
            booked = self.session.book(len(batches), cost, math.inf, may_compile=False)
            outcome = yield from self.session.run(Replies(run=self.run, seconds=booked.seconds, asked=asked), booked)
            if outcome and outcome.failure:
                raise EndOfStart(Ended("failed", outcome.failure))
            if outcome:
                idle = idle + 1 if len(self._batch_seconds(asked)) == len(batches) else 0
            if idle and booked.is_cut and not self.run.live.stop_requested():
                self.session.end_if_exhausted(math.inf)

    def seconds_for(self, asked: Sequence[Questions]) -> float:
        """To book on top of a chunk that answers them too."""
        batches = self._batch_seconds(asked)
        return self._loading(asked) + HEADROOM * sum(batches) if batches else 0

    def _loading(self, asked: Sequence[Questions]) -> float:
        models = len({questions.speaker.folder for questions in asked})
        record = self.asker.record
        rate = estimates.HOST_TO_GPU_BYTES_PER_SECOND if record.settings.lora_rank else estimates.DISK_BYTES_PER_SECOND
        return estimates.STARTUP_SECONDS + models * 4 * record.parameters / rate

    def _batch_seconds(self, asked: Sequence[Questions]) -> list[float]:
        """Of each that is still to be answered."""
        record, current = self.asker.record, self.current
        shapes = (
            (len(batch) * each.variants, len(each.prompts[batch[-1]]), max(1, each.max_tokens), each.variants)
            for each in asked
            for batch in map(each.batches.__getitem__, each.unanswered(current))
        )
        return [estimates.reply_seconds(record.settings, record.parameters, self.asker.kind, *each) for each in shapes]
