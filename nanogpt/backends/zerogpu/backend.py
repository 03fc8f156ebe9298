"""ZeroGPU as a back end: every job is booked with the scheduler, spends quota, and may be refused or killed."""

import base64
import contextvars
import json
import math
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from nanogpt import units
from nanogpt.backends.events import Controls, EndOfStart, Event, HandOver, Waiting, back_off
from nanogpt.backends.local import Backend, Booking, Session
from nanogpt.backends.zerogpu.quota import (
    COMPILE_ALLOWANCE,
    Action,
    Quota,
    SchedulerError,
    book,
    parse_scheduler_error,
    waste_warning,
)
from nanogpt.backends.zerogpu.unpatch import prepare_fork, prepare_worker
from nanogpt.errors import Notify
from nanogpt.io.hub_client import hub
from nanogpt.model.adapter import Base
from nanogpt.plan.estimate import FREE_SECONDS, Cost, Machine
from nanogpt.store import checkpoint
from nanogpt.store.live import Report
from nanogpt.store.record import Record
from nanogpt.train import container
from nanogpt.train.compiler import Stopped, is_compiler_running
from nanogpt.train.estimates import ZEROGPU_MEMORY
from nanogpt.train.job import Job

TOKEN_LIFE = 170.0  # seconds, by users' reports; used if a token does not tell its own
_TOKEN_MARGIN = 65.0  # a booking may wait a minute in the queue
_GRANT_SECONDS = 1.0  # a GPU is charged from a little before its worker starts; any longer wait was the queue
_EXIT_SECONDS = 10  # for the driver to free a killed worker's context
_POLL_SECONDS = 0.1
_abandoned: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("abandoned", default=None)


def backend_for(gpu_function: Callable[[Job], Report]) -> Backend:
    """`gpu_function` is `run_in_worker` under `@spaces.GPU`. Off ZeroGPU, that runs on this machine."""
    if os.environ.get("SPACES_ZERO_GPU", "").lower() not in ("1", "t", "true"):
        return Backend(gpu_function)
    from spaces.zero.config import get_config

    hub()  # from now on the Hub's shared client is safe to fork with, whichever library uses it
    cancel_abandoned_calls()
    return ZeroGPUBackend(gpu_function, get_config()["duration_factor"])


@dataclass(frozen=True)
class ZeroGPUBackend(Backend):
    duration_factor: float = 1.0  # the scheduler counts each booked second this many times

    is_metered = True
    default_budget = float(FREE_SECONDS)

    def machine(self, device: str) -> Machine:
        return Machine("gpu", ZEROGPU_MEMORY, container.memory(), default_budget=self.default_budget, is_metered=True)

    def speedup(self, record: Record) -> float:
        return 1  # the card cannot be measured outside a job

    def advice(self, steps: int, cost: Cost, steps_left: int) -> str | None:
        return waste_warning(steps, cost, steps_left)

    def hand_over_time(self, token: str | None) -> float | None:
        if not token:
            return None
        try:
            life = float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"]) - time.time()
        except (ValueError, LookupError, TypeError):
            life = TOKEN_LIFE
        life = life if life > 0 else TOKEN_LIFE  # a clock is wrong; the scheduler will say if it has expired
        return time.monotonic() + max(life / 2, life - _TOKEN_MARGIN)

    def session(self, controls: Controls, cap: float, notify: Notify) -> Session:
        return _Session(self, Quota(cap, self.duration_factor), controls, notify)


class _Session(Session):
    def __init__(self, backend: Backend, quota: Quota, controls: Controls, notify: Notify) -> None:
        super().__init__(backend, quota.cap)
        self.quota, self.controls, self.notify = quota, controls, notify

    def book(self, steps: int, cost: Cost, budget_left: float, *, may_compile: bool, extra: float = 0) -> Booking:
        limit = min(self.quota.limit, max(budget_left, math.ceil(cost.seconds_for(1))) + extra)
        if booked := book(steps, cost, allowance=COMPILE_ALLOWANCE * may_compile, limit=limit, extra=extra):
            return booked
        raise EndOfStart(self.quota.used_up())

    def run(self, job: Job, booked: Booking) -> Generator[Event, None, Report | None]:
        if (current := checkpoint.latest(job.run)) and current.record.settings.lora_rank:
            yield Waiting("Reading the base model")
            read_base(current)
        yield Waiting("Waiting for a GPU")
        if self.controls.hand_over_at is not None and time.monotonic() >= self.controls.hand_over_at:
            yield HandOver()
        if job.run.live.stop_requested():
            raise Stopped
        prepare_fork()
        called, error = time.monotonic(), None
        try:
            report = call_unless_stopped(self.backend.call, job)
        except Stopped:
            raise
        except Exception as raised:
            error, posted = parse_scheduler_error(raised), posted_report(job)
            if posted is None and error.action is not Action.KILLED:  # no GPU was held
                yield from self._after_refusal(error, job)
                return None
            report = posted or Report(id=job.id, began=called)
        held = time.monotonic() - max(called, report.began - _GRANT_SECONDS)
        self.quota = self.quota.after_job(held)
        self.held = self.quota.held
        return _explain_death(report, error, booked, held) if error and not report.ended else report

    def end_if_exhausted(self, budget_left: float) -> None:
        if self.quota.limit < budget_left:
            raise EndOfStart(self.quota.used_up())

    def _after_refusal(self, error: SchedulerError, job: Job) -> Generator[Event, None, None]:
        self.quota = self.quota.after_refusal(error, job.seconds)
        if error.action in (Action.HAND_OVER, Action.VISITOR_LEFT):  # a page that was reloaded comes back
            yield HandOver()
        if error.action is Action.RETRY:
            yield from back_off(job.run, error.reason, self.quota.retries - 1, self.notify)


def read_base(current: checkpoint.Checkpoint) -> None:
    """Has the system hold a frozen base's files in memory, so that a job copies them to the GPU and reads no disk.

    Unlike a model that this process would hold, that is never stale, and gives way when memory is short.
    """
    buffer = bytearray(2**24)
    for path in Base.of(current.folder).locate(current.folder, offline=True).glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _explain_death(report: Report, error: SchedulerError, booked: Booking, held: float) -> Report:
    """The report of a worker that never finished its own."""
    if error.action is Action.FAIL:
        return report.model_copy(update={"failure": error.reason})
    notice = f"The GPU worker was killed after {units.duration(held)}. Its steps will be taken again."
    # Running out of the day's last few seconds says nothing about the compiler.
    ran_out = booked.is_cut and held >= booked.seconds - 1 and booked.seconds < COMPILE_ALLOWANCE / 2
    if blames_compiler := report.section == "compile" and not ran_out:
        notice += " It was compiling, so the run goes on eagerly until its next Start."
    eager = report.fell_back_to_eager or blames_compiler
    return report.model_copy(update={"notices": (*report.notices, notice), "fell_back_to_eager": eager})


def call_unless_stopped(call: Callable[[Job], Report], job: Job) -> Report:
    """Raises `Stopped` if Stop comes before the job begins. A job that has begun saves and returns by itself.

    A call can wait a minute in the queue, so it runs in a thread of its own, which Stop leaves behind. `spaces` has no
    way to cancel a call, but it leaves the queue, or hands a granted GPU straight back, once the visitor's connection
    is closed. So a call that Stop left behind shows `spaces` a closed connection.
    """
    abandoned, result = threading.Event(), Future[Report]()

    def make_call() -> None:
        _abandoned.set(abandoned)
        try:
            result.set_result(call(job))
        except BaseException as error:
            result.set_exception(error)

    context = contextvars.copy_context()  # holds the visitor's token
    threading.Thread(target=context.run, args=[make_call], name="gpu call", daemon=True).start()
    while wait([result], _POLL_SECONDS).not_done:
        if job.run.live.stop_requested() and not posted_report(job):
            abandoned.set()
            raise Stopped
    return result.result()


def posted_report(job: Job) -> Report | None:
    report = job.run.live.report.read()
    return report if report and report.id == job.id else None


@dataclass(frozen=True)
class _Connection:
    """Stands in for Gradio's event, which must itself stay alive to deliver the Start's last message."""

    event: Any
    abandoned: threading.Event

    @property
    def alive(self) -> bool:
        return not self.abandoned.is_set() and (self.event is None or self.event.alive)


def cancel_abandoned_calls() -> None:
    """Call once, in the parent. Without it an abandoned call stays queued, and its worker returns at once."""
    from spaces.zero import client

    if (get_event := getattr(client, "get_event", None)) is None:
        return

    def get_connection() -> Any:
        abandoned = _abandoned.get()
        return _Connection(get_event(), abandoned) if abandoned else get_event()

    client.get_event = get_connection


# The rest runs in the worker, a fork of the app.


_forked_at: list[float] = []
os.register_at_fork(after_in_child=lambda: _forked_at.append(time.monotonic()))


def run_in_worker(job: Job) -> Report:
    is_worker = multiprocessing.current_process().daemon  # off ZeroGPU, this is the app's own process
    if is_worker and not job.is_wanted():
        return _LastReport(id=job.id, began=time.monotonic(), ended=True)
    prepare_worker()
    granted = _forked_at[-1] if _forked_at else None  # a new worker has been on the clock since its fork
    _forked_at.clear()
    report = job.execute(forked_at=granted)
    may_be_broken = report.failure or report.fell_back_to_eager  # its CUDA context, or its compiler
    if is_worker and (may_be_broken or is_compiler_running()):
        return _LastReport(**dict(report))
    return report


class _LastReport(Report):
    """A report that ends its worker when the parent unpickles it.

    `spaces` releases a worker that raises or exits as failed, which may be charged, and reuses one that returns if it
    is still alive. It unpickles the result just before the release. So the call succeeds, the worker is not reused,
    and a compile that Stop left behind has ended before the GPU is given back.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _end_worker, (os.getpid(), Report(**dict(self)))


def _end_worker(pid: int, report: Report) -> Report:
    for worker in multiprocessing.active_children():
        if worker.pid == pid:
            worker.kill()
            worker.join(_EXIT_SECONDS)
    return report
