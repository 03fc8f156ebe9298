"""The first click on the loopback scheduler, on simulated time."""

import pytest

from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.plan.estimate import FREE_SECONDS
from nanogpt.plan.plan import plan
from nanogpt.store import checkpoint
from nanogpt.store.record import Pace
from nanogpt.store.run import RunFolder
from nanogpt.train import estimates
from tests.loopback import simulated_clock as times
from tests.loopback.scheduler import Scheduler
from tests.runs import latest, rows, trained
from tests.zerogpu.test_space import start

FIRST_CLICK = plan({}, ZeroGPUBackend().machine("auto"))


def test_the_first_click_plans_a_fifth_more_than_216m_tokens_within_a_free_day():
    assert (FIRST_CLICK.settings.preset, FIRST_CLICK.estimate.free_days) == ("small", 1)
    assert FIRST_CLICK.estimate.tokens >= 1.2 * 216e6


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1.0, 1.5])
def test_it_finishes_in_that_day_and_spends_most_of_it_on_steps(launch, simulated_clock, factor):
    """A micro model stands in for it, with the modelled time of its compile."""
    new = trained("default", until=0, backend=ZeroGPUBackend(), compile=True, epochs=10**4, budget=FREE_SECONDS)
    known = Pace(step=times.STEP_SECONDS, opening=2, closing=times.SAVE_SECONDS)  # as the plan models it
    checkpoint.amend(RunFolder.named("default"), new, new.record.replace(pace=known))
    scheduler = Scheduler(FREE_SECONDS, calls=8, factor=factor, clock=simulated_clock)
    scheduler.on_worker = lambda _: simulated_clock.sleep(1)  # CUDA starts
    compiling = {"simulated_clock.COLD_COMPILE_SECONDS": estimates.OVERHEADS["gpu"].compile_seconds}
    status = start(launch(scheduler, token_life=170, constants=compiling))
    in_steps = status["step"] * times.STEP_SECONDS
    print(f"held {scheduler.held:.1f} s in {len(scheduler.grants)} requests, {in_steps:.1f} s in steps")
    assert status["state"] == "finished" and scheduler.held <= FREE_SECONDS
    assert not any(grant.killed_at_deadline for grant in scheduler.grants)
    assert in_steps >= 0.87 * FREE_SECONDS
    assert rows("default")[-1]["lr"] < 0.1 * latest("default").record.settings.lr
