"""Runs jobs in another CPU process, which shares no lock, random state or GPU with training.

It is started as a module because `multiprocessing`'s spawn would import app.py again, and build a second page.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nanogpt.api import Run, first_rows
from nanogpt.api.download import Download
from nanogpt.api.values import Question
from nanogpt.config.settings import Sampling
from nanogpt.errors import Problem, UserError, explain

IDLE_SECONDS = 600  # after which a worker exits, and so frees its model
_MARGIN = 0.9  # of that time, within which a worker is sure to be listening still

Send = Callable[[object], None]
Job = Callable[..., object]  # it is called with a `Send`, for its news
_kept: dict[object, list[Any]] = {}  # one model at most, and then its base, from one job to the next


class Worker:
    def __init__(self) -> None:
        env = os.environ | {
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(IDLE_SECONDS)]
            self.process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], process_group=0)
        self._idle_until = 0.0

    @property
    def is_idle(self) -> bool:
        """False too after a job that was left unfinished."""
        return time.monotonic() < self._idle_until and self.process.poll() is None

    def call(self, job: Job, seconds: float) -> Iterator[Any]:
        """Yields what the job sends."""
        self._idle_until, deadline = 0.0, time.monotonic() + seconds
        try:
            self._connection.send(job)
            while (left := deadline - time.monotonic()) > 0 and self._connection.poll(left):
                ended_at, news = self._connection.recv()
                if ended_at is not None:
                    self._idle_until = ended_at + _MARGIN * IDLE_SECONDS
                    if news:
                        raise UserError(news)
                    return
                yield news
            raise UserError(f"That was stopped at its limit of {seconds:g} s. The run is unchanged.")
        except (EOFError, ConnectionError):
            raise UserError("The process that loads the model died, perhaps out of memory. Try again.") from None

    def close(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # with any process that its job started
        self.process.wait()
        self._connection.close()


class Background(threading.Thread):
    """One job in a worker of its own, begun at once. A thread follows it, so that a closed tab does not end it."""

    def __init__(self, job: Job, seconds: float) -> None:
        super().__init__(daemon=True)
        self.news: list[Any] = []
        self.error: Problem | None = None
        self.was_stopped, self._worker, self._job, self._seconds = False, Worker(), job, seconds
        self.start()

    def run(self) -> None:
        with closing(self._worker):
            try:
                for news in self._worker.call(self._job, self._seconds):
                    self.news.append(news)
            except UserError as error:
                self.error = error.problem

    def stop(self) -> None:
        self.was_stopped = self.is_alive()
        self._worker.process.kill()
        self.join()


class KeptWorker:
    """One process for job after job, so that what one has loaded serves the next."""

    def __init__(self) -> None:
        self._kept: list[Worker] = []  # taken out during a job, so an abandoned job holds up no other

    def stream(self, job: Job, seconds: float) -> Iterator[Any]:
        worker = self._take()
        try:
            yield from worker.call(job, seconds)
        finally:
            if worker.is_idle and not self._kept:
                self._kept.append(worker)
            else:
                worker.close()

    def _take(self) -> Worker:
        with suppress(IndexError):
            if (worker := self._kept.pop()).is_idle:
                return worker
            worker.close()
        return Worker()


def _serve(connection: Connection, idle_seconds: float) -> None:
    """Each job ends with the time, and any problem; the clock is the machine's, and so the parent's too."""
    with suppress(EOFError, ConnectionError):
        while connection.poll(idle_seconds):
            job, problem = connection.recv(), None
            try:
                job(lambda news: connection.send((None, news)))
            except Exception as error:
                problem = explain(error)
            connection.send((time.monotonic(), problem))


# The jobs. They are here, and not with their tabs, so that a worker imports no Gradio.


def _loaded(run: Run, *, best: bool) -> list[Any]:
    run.take_cores()
    key = (run.path, best, repr(run.record()))  # each save changes the record
    if key not in _kept:
        _kept.clear()  # before the next is loaded, so that the two are never in memory together
        _kept[key] = [run.load(best=best, device="cpu")]
    return _kept[key]


def generate(run: Run, prompt: str, options: Sampling, send: Send, *, best: bool) -> None:
    _loaded(run, best=best)[0].generate(prompt, options, send)


def chat(run: Run, messages: Sequence[object], options: Sampling, send: Send, *, best: bool, of_base: bool) -> None:
    models = _loaded(run, best=best)
    if of_base and len(models) == 1:
        models.append(run.load_base(models[0], device="cpu"))
    models[1 if of_base else 0].chat(messages, options, send)


def score(run: Run, send: Send) -> None:
    run.evaluate_tasks(device="cpu", on_progress=send, on_notice=send)


def export(download: Download, out: Path, send: Send) -> None:
    download.write(out)


def publish(run: Run, repo: str, private: bool, agreed: dict[str, str], send: Send) -> None:
    if (line := run.publish(repo, private=private, confirm=agreed.__eq__)) is None:
        raise UserError("The run or the repo has changed since you were asked, so nothing was published. Ask again.")
    send(line)


def look(question: Question, scratch: str, send: Send) -> None:
    """What it unpacks goes to `scratch`, which is removed even if the worker is killed."""
    before, tempfile.tempdir = tempfile.tempdir, scratch
    try:
        send(first_rows(question))
    finally:
        tempfile.tempdir = before


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), float(sys.argv[2]))
