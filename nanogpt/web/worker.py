"""Runs jobs in another CPU process, which shares no lock, random state or GPU with training.

It is started as a module because `multiprocessing`'s spawn would import app.py again, and build a second page.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from nanogpt.errors import UserError, explain

IDLE_SECONDS = 600  # after which a worker exits, and so frees its model
_MARGIN = 0.9  # of that time, within which a worker is sure to be listening still

Job = Callable[..., object]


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

    def call(self, job: Job, seconds: float, *, streams: bool) -> Iterator[str]:
        """Call `job`. If it `streams`, yield what it passes to `on_text`."""
        self._idle_until, deadline = 0.0, time.monotonic() + seconds
        try:
            self._connection.send((job, streams))
            while (left := deadline - time.monotonic()) > 0 and self._connection.poll(left):
                if isinstance(reply := self._connection.recv(), str):
                    yield reply
                    continue
                error, ended = reply
                self._idle_until = ended + _MARGIN * IDLE_SECONDS
                if error:
                    raise error
                return
            raise UserError(f"That was stopped at its limit of {seconds:g} s. The run is unchanged.")
        except (EOFError, ConnectionError):
            raise UserError("The process that loads the model died, perhaps out of memory. Try again.") from None

    def close(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # with any process that its job started
        self.process.wait()
        self._connection.close()


def in_worker(job: Job, seconds: float, *, streams: bool = False) -> Iterator[str]:
    """One job in a process of its own. Closing ends the process."""
    with closing(Worker()) as worker:
        yield from worker.call(job, seconds, streams=streams)


class KeptWorker:
    """One process for job after job, so that what one has loaded serves the next."""

    def __init__(self) -> None:
        self._kept: list[Worker] = []  # taken out during a job, so an abandoned job holds up no other

    def stream(self, job: Job, seconds: float) -> Iterator[str]:
        worker = self._take()
        try:
            yield from worker.call(job, seconds, streams=True)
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
    """Each job ends with its error or None, and the time; the clock is the machine's, and so the parent's too."""
    with suppress(EOFError, ConnectionError):
        while connection.poll(idle_seconds):
            job, streams = connection.recv()
            try:
                job(**({"on_text": connection.send} if streams else {}))
                connection.send((None, time.monotonic()))
            except Exception as error:
                connection.send((UserError(explain(error)), time.monotonic()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), float(sys.argv[2]))
