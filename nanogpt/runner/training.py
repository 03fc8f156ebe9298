"""One Start, from the page or the terminal: lock the run, open it, train it, push it, and unlock it."""

import time
import traceback
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace

from nanogpt.backends.events import Controls, Ended, EndOfStart, Event, Notice, Saved, TrainRequest, Waiting
from nanogpt.backends.local import Backend
from nanogpt.errors import UserError, explain
from nanogpt.export import card
from nanogpt.hub.mirror import Mirror
from nanogpt.io.files import atomic_write
from nanogpt.runner.loop import Runner
from nanogpt.runner.resume import open_run, remove_if_empty
from nanogpt.store import checkpoint, lock
from nanogpt.store.live import Activity, SavePoint
from nanogpt.store.metrics import History, truncate
from nanogpt.store.run import RunFolder
from nanogpt.train.compiler import Stopped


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
            if request.errand:
                raise EndOfStart(Ended("finished", (yield from self.runner.answering.do(request.errand))))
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
