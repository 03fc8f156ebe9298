"""Where jobs run, and for how long. These classes are this machine; `zerogpu/` subclasses them."""

import math
import os
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import ClassVar

from nanogpt import units
from nanogpt.backends.events import Controls, Ended, EndOfStart, Event, Waiting
from nanogpt.config.settings import DeviceKind
from nanogpt.errors import Notify
from nanogpt.plan.estimate import Cost, Machine
from nanogpt.store.live import Report
from nanogpt.store.record import Record
from nanogpt.train import container, hardware
from nanogpt.train.job import Job


@dataclass(frozen=True)
class Booking:
    """The limits of one job."""

    steps: int
    seconds: float
    is_cut: bool  # the seconds are fewer than the steps need


def run_job(job: Job) -> Report:
    return job.execute()


@dataclass(frozen=True)
class Backend:
    call: Callable[[Job], Report] = run_job

    is_metered: ClassVar[bool] = False  # if so, jobs run in forked workers and spend a quota
    default_budget: ClassVar[float | None] = None  # seconds, for a new run that names no length

    def kind(self, device: str) -> DeviceKind:
        return self.machine(device).kind

    def machine(self, device: str) -> Machine:
        found = hardware.pick(device)
        return Machine(found.kind, found.memory, container.memory(), int(os.environ.get("WORLD_SIZE", "1")))

    def speedup(self, record: Record) -> float:
        """Roughly, over the devices on which the run's pace was measured."""
        old, device = record.execution, hardware.pick(record.settings.device)
        processes = self.machine(record.settings.device).processes
        if old is None or (old.device, old.processes) == (device.name, processes):
            return 1
        return processes * hardware.matmul_peak(device, device.precision) / (old.processes * old.peak_flops)

    def advice(self, steps: int, cost: Cost, steps_left: int) -> str | None:
        """A warning, if chunks of `steps` would waste a quota."""
        return None

    def hand_over_time(self, token: str | None) -> float | None:
        """When, by `time.monotonic`, the visitor's `token` must be replaced by a fresh one."""
        return None

    def session(self, controls: Controls, cap: float, notify: Notify) -> "Session":
        return Session(self, cap)


class Session:
    """One Start's use of a back end. Any method may raise `EndOfStart`."""

    def __init__(self, backend: Backend, cap: float) -> None:
        self.backend = backend
        self.held = 0.0  # seconds on the device so far
        self.cap = cap if math.isfinite(cap) else None  # on those seconds

    def book(self, steps: int, cost: Cost, budget_left: float, *, may_compile: bool, extra: float = 0) -> Booking:
        """`extra` seconds are for other work in the same job, and are booked if there is room."""
        seconds = min(budget_left, self._cap_left)
        if self.held and seconds < cost.seconds_for(1):
            self.end_if_exhausted(budget_left)
        return Booking(steps, seconds, is_cut=seconds < cost.seconds_for(steps))

    @property
    def _cap_left(self) -> float:
        return (self.cap or math.inf) - self.held

    def run(self, job: Job, booked: Booking) -> Generator[Event, None, Report | None]:
        """None if the job did not run, and the runner should book again."""
        yield Waiting(job.title)
        began = time.monotonic()
        report = self.backend.call(job)
        self.held += time.monotonic() - began
        return report

    def end_if_exhausted(self, budget_left: float) -> None:
        """A booking was too short for one step. End the Start if the back end's own limit cut it, not the budget."""
        if self._cap_left < budget_left - 1e-6:  # the two may be the same time, summed in another order
            raise EndOfStart(Ended("paused", f"It has trained for the {units.duration(self.cap or 0)} asked for."))
