"""ZeroGPU's scheduler: admits on the time booked, charges the time held, and kills at the deadline."""

import base64
import json
import math
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.loopback.server import Reply, Server

_QUOTA = "X-Approve-Result"
ERRORS = {
    "no gpu": Reply(status=503),
    "queue timeout": Reply(b"event: failed\n\n", headers={"Content-Type": "text/event-stream"}),
    "broken": Reply(status=500),
    "expired": Reply(status=401),
    "illegal duration": Reply({"left": 0, "wait": -1}, 429, {_QUOTA: "illegal-duration"}),
    "runs limit": Reply({"left": 100, "wait": 0}, 429, {_QUOTA: "runs-exceeded"}),
    "pending credits": Reply({"left": 0, "wait": 1}, 429, {_QUOTA: "pending-overquota-exceeded"}),
    "little left": Reply({"left": 12, "wait": 600}, 429, {_QUOTA: "quota-exceeded"}),
}


def queued(events):
    """The reply to a call that must wait. `events` yields "ping", or the reply that grants the call."""
    lines = (
        "event: ping\n\n" if event == "ping" else f"event: succeeded\ndata: {json.dumps(event.body)}\n\n"
        for event in events
    )
    return Reply((line.encode() for line in lines), headers={"Content-Type": "text/event-stream"})


def visitor_token(life):
    return "e30." + base64.urlsafe_b64encode(json.dumps({"exp": time.time() + life}).encode()).decode() + ".x"


@dataclass
class Grant:
    booked: float  # real seconds
    token: str | None
    began: float
    pid: int | None = None
    held: float | None = None
    killed_at_deadline: bool = False
    failed: bool | None = None  # as it was released
    was_alive: bool | None = None  # its worker, at the release


class Scheduler(Server):
    def __init__(self, quota=math.inf, calls=math.inf, factor=1.0, longest=math.inf, reuses_workers=False, clock=time):
        self.clock = clock
        self.quota, self.calls, self.factor, self.longest = quota, calls, factor, longest
        self.reuses_workers = reuses_workers
        self.grants, self.errors, self.lost_releases = [], [], 0
        self.on_worker = lambda grant: None
        self.on_schedule = lambda grant_now: grant_now()  # gives the reply; a test may delay it, or queue the call
        super().__init__()

    @property
    def held(self):
        return sum(grant.held or 0 for grant in self.grants)

    def queue_after(self, calls):
        """Later calls wait in the queue, so that a Start stays under way without taking the processor."""

        def pings():
            while True:  # until the caller leaves
                yield "ping"
                time.sleep(0.1)

        self.on_schedule = lambda grant_now: grant_now() if len(self.grants) < calls else queued(pings())

    def answer(self, call):
        if call.path == "/schedule":
            return self.on_schedule(lambda: self.schedule(int(call.query["durationSeconds"]), call.query.get("token")))
        if call.path == "/allow":
            grant = self.grants[int(call.query["allowToken"])]
            grant.pid = int(call.query["pid"])
            self.on_worker(grant)
        if call.path == "/release":
            grant = self.grants[int(call.query["allowToken"])]
            grant.failed, grant.was_alive = call.query["fail"] == "true", Path(f"/proc/{grant.pid}").exists()
            grant.held = self.clock.monotonic() - grant.began
            if self.clock is not time:  # no timer runs on simulated time
                grant.killed_at_deadline = grant.held > grant.booked
            if not self.reuses_workers:
                self.kill(grant)
            if self.lost_releases:
                self.lost_releases -= 1
                return Reply(status=500)
        return Reply()

    def schedule(self, seconds, token):
        left = self.quota - self.held
        if self.errors:
            return ERRORS[self.errors.pop(0)]
        if token and json.loads(base64.urlsafe_b64decode(token.split(".")[1]))["exp"] < time.time():
            return ERRORS["expired"]
        if seconds > self.longest:
            return ERRORS["illegal duration"]
        if len(self.grants) >= self.calls:
            return ERRORS["runs limit"]
        if seconds > left:
            return Reply({"left": math.floor(left), "wait": 22_200}, 429, {_QUOTA: "quota-exceeded"})
        is_reused = bool(self.reuses_workers and self.grants)
        grant = Grant(seconds / self.factor, token, self.clock.monotonic(), self.grants[-1].pid if is_reused else None)
        self.grants.append(grant)
        if self.clock is time:
            deadline = threading.Timer(grant.booked, self.enforce, [grant])
            deadline.daemon = True
            deadline.start()
        return Reply(
            {"idle": is_reused, "nvidiaIndex": 0, "nvidiaUUID": "none", "allowToken": str(len(self.grants) - 1)}
        )

    def enforce(self, grant):
        if grant.held is None:
            grant.killed_at_deadline = True
            self.kill(grant)

    def kill(self, grant):
        pid, grant.pid = grant.pid, None
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self):
        for grant in self.grants:
            grant.pid = None  # the app's process group is ended as a whole
        super().close()
