"""ZeroGPU as a back end: every chunk is booked with the scheduler, spends quota, and may be refused or killed."""

import base64
import json
import math
import os
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

from nanogpt import units
from nanogpt.backends.events import Controls, EndOfStart, Event, HandOver, Waiting, back_off
from nanogpt.backends.local import Backend, Booking, Session
from nanogpt.backends.zerogpu import booking
from nanogpt.backends.zerogpu.queued_call import call_unless_stopped, cancel_abandoned_calls, posted_report
from nanogpt.backends.zerogpu.quota import Quota
from nanogpt.backends.zerogpu.scheduler_errors import Action, SchedulerError, parse_scheduler_error
from nanogpt.backends.zerogpu.unpatch import prepare_fork
from nanogpt.io.hub_client import hub
from nanogpt.io.text_files import Notify
from nanogpt.plan.cost import Cost
from nanogpt.plan.estimate import Machine
from nanogpt.store.live import ChunkReport
from nanogpt.store.record import Record
from nanogpt.train import container
from nanogpt.train.estimates import ZEROGPU_MEMORY
from nanogpt.train.request import ChunkRequest
from nanogpt.train.stoppable import Stopped

TOKEN_LIFE = 170.0  # seconds, by users' reports; used if a token does not tell its own
_TOKEN_MARGIN = 65.0  # a booking may wait a minute in the queue
_GRANT_SECONDS = 1.0  # a GPU is charged from a little before its worker starts; any longer wait was the queue


def backend_for(gpu_function: Callable[[ChunkRequest], ChunkReport]) -> Backend:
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
    default_budget = booking.FIRST_CLICK_BUDGET

    def machine(self, device: str) -> Machine:
        return Machine("gpu", ZEROGPU_MEMORY, container.memory(), default_budget=self.default_budget)

    def advice(self, steps: int, cost: Cost, steps_left: int) -> str | None:
        return booking.waste_warning(steps, cost, steps_left)

    def hand_over_time(self, token: str | None) -> float | None:
        if not token:
            return None
        try:
            life = float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"]) - time.time()
        except (ValueError, LookupError, TypeError):
            life = TOKEN_LIFE
        life = life if life > 0 else TOKEN_LIFE  # a clock is wrong; the scheduler will say if it has expired
        return time.monotonic() + max(life / 2, life - _TOKEN_MARGIN)

    def session(self, record: Record, controls: Controls, cap: float | None, notify: Notify) -> Session:
        chosen_budget = record.phase.seconds if record.asked.get("budget") else None
        if record.phase.start:
            chosen_budget = max(record.phase.seconds or 0, booking.DEFAULT_CAP)
        quota = Quota(cap or chosen_budget or booking.DEFAULT_CAP, self.duration_factor)
        return _Session(self, quota, controls, notify)


class _Session(Session):
    def __init__(self, backend: Backend, quota: Quota, controls: Controls, notify: Notify) -> None:
        super().__init__(backend)
        self.quota, self.cap, self.controls, self.notify = quota, quota.cap, controls, notify

    def book(self, steps: int, cost: Cost, budget_left: float, *, may_compile: bool) -> Booking:
        limit = min(self.quota.limit, max(budget_left, math.ceil(cost.seconds_for(1))))
        if booked := booking.book(steps, cost, allowance=booking.COMPILE_ALLOWANCE * may_compile, limit=limit):
            return booked
        raise EndOfStart(self.quota.used_up())

    def run(self, request: ChunkRequest, booked: Booking) -> Generator[Event, None, ChunkReport | None]:
        yield Waiting("Waiting for a GPU")
        if self.controls.hand_over_at is not None and time.monotonic() >= self.controls.hand_over_at:
            yield HandOver()
        if request.run.live.stop_requested():
            raise Stopped
        prepare_fork()
        called, error = time.monotonic(), None
        try:
            report = call_unless_stopped(self.backend.call, request)
        except Stopped:
            raise
        except Exception as raised:
            error, posted = parse_scheduler_error(raised), posted_report(request)
            if posted is None and error.action is not Action.KILLED:  # no GPU was held
                yield from self._after_refusal(error, request)
                return None
            report = posted or ChunkReport(id=request.id, began=called)
        held = time.monotonic() - max(called, report.began - _GRANT_SECONDS)
        self.quota = self.quota.after_chunk(held)
        self.held = self.quota.held
        return _explain_death(report, error, booked, held) if error and not report.ended else report

    def end_if_exhausted(self, budget_left: float) -> None:
        if self.quota.limit < budget_left:
            raise EndOfStart(self.quota.used_up())

    def _after_refusal(self, error: SchedulerError, request: ChunkRequest) -> Generator[Event, None, None]:
        self.quota = self.quota.after_refusal(error, request.seconds)
        if error.action in (Action.HAND_OVER, Action.VISITOR_LEFT):  # a page that was reloaded comes back
            yield HandOver()
        if error.action is Action.RETRY:
            yield from back_off(request.run, error.reason, self.quota.retries - 1, self.notify)


def _explain_death(report: ChunkReport, error: SchedulerError, booked: Booking, held: float) -> ChunkReport:
    """The report of a worker that never finished its own."""
    if error.action is Action.FAIL:
        return report.model_copy(update={"failure": error.reason})
    notice = f"The GPU worker was killed after {units.duration(held)}. Its steps will be taken again."
    # Running out of the day's last few seconds says nothing about the compiler.
    ran_out = booked.is_cut and held >= booked.seconds - 1 and booked.seconds < booking.COMPILE_ALLOWANCE / 2
    if blames_compiler := report.section == "compile" and not ran_out:
        notice += " It was compiling, so the run goes on eagerly until its next Start."
    eager = report.fell_back_to_eager or blames_compiler
    return report.model_copy(update={"notices": (*report.notices, notice), "fell_back_to_eager": eager})
