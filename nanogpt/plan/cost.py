"""How long a chunk of a run takes, and so how many steps to put in one."""

from dataclasses import dataclass

from nanogpt.config.settings import DeviceKind
from nanogpt.store.record import Record
from nanogpt.train import estimates
from nanogpt.train.estimates import CHUNK_SECONDS, closing_margin

MIN_STEPS = 10  # on the slider
MAX_SECONDS = 120  # of steps in one chunk
START_CAP = 300  # seconds of metered GPU time in one Start, unless the user has asked for more
SLACK = 1.15  # steps may be this much slower than measured and still all fit


@dataclass(frozen=True)
class Cost:
    """In seconds: measured if the run has trained, and estimated until then."""

    step: float
    startup: float  # before the first step
    margin: float  # after the last, to validate and save

    @classmethod
    def of(cls, record: Record, kind: DeviceKind) -> "Cost":
        step = record.pace.step if record.pace else estimates.step_seconds(record.settings, record.parameters, kind)
        startup = estimates.STARTUP_SECONDS + estimates.base_seconds(record.settings, record.parameters, kind)
        return cls(step, record.pace.opening if record.pace else startup, closing_margin(record, step))

    def steps_in(self, seconds: float) -> int:
        return max(1, round(seconds / self.step))

    def seconds_for(self, steps: int) -> float:
        return SLACK * (self.startup + steps * self.step) + self.margin


def slider_range(cost: Cost) -> tuple[int, int]:
    """The default number of steps in a chunk, and the maximum, rounded up to two digits."""
    most = max(2 * MIN_STEPS, cost.steps_in(MAX_SECONDS))
    unit = 10 ** max(1, len(str(most)) - 2)
    return max(MIN_STEPS, cost.steps_in(CHUNK_SECONDS)), -(-most // unit) * unit
