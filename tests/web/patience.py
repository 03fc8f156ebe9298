"""The browser tests wait for events. Every time limit is moved far away, so that a busy machine meets none."""

import functools

from tests import runs
from tests.loopback.scheduler import Scheduler

SECONDS = runs.PATIENCE
WAITS = {  # every app that a test launches has these
    "nanogpt.web.start.GRACE_SECONDS": SECONDS,
    "nanogpt.web.start.RETURN_SECONDS": SECONDS,
    "nanogpt.web.state.PROBE_SECONDS": SECONDS,
    "nanogpt.web.new_run_tab.PREVIEW_SECONDS": SECONDS,
    "nanogpt.web.playground_tab.MAX_SECONDS": SECONDS,
    "nanogpt.web.playground_tab.VISITOR_SECONDS": SECONDS,
    "nanogpt.web.state.SYNC_WAIT_SECONDS": SECONDS,
}
LIMITS = WAITS | {
    "nanogpt.plan.estimate.SLACK": 20,
    "nanogpt.backends.zerogpu.quota.COMPILE_ALLOWANCE": SECONDS,
    "nanogpt.runner.loop.START_CAP": 100 * SECONDS,
}

wait_until = functools.partial(runs.wait_until, seconds=SECONDS)


class LenientScheduler(Scheduler):
    """Takes a token of any age, so a fresh one shows that the app handed over by itself. It kills no worker."""

    def __init__(self):
        self.tokens = []
        super().__init__()

    def schedule(self, seconds, token):
        self.tokens.append(token)
        return super().schedule(seconds, None)

    def enforce(self, grant):
        pass
