"""What a run will cost, estimated from its settings before anything has been measured."""

from typing import NamedTuple

from nanogpt.config.settings import DeviceKind, Settings
from nanogpt.model.spec import spec_for
from nanogpt.store.record import Record


class Card(NamedTuple):
    """A roofline model. The rates are assumed, not measured: 85% of the bandwidth and 70% of the bf16 peak."""

    name: str
    bytes_per_second: float
    flops: float

    def kernel_seconds(self, traffic: float, flops: float) -> float:
        return max(traffic / self.bytes_per_second, flops / self.flops, _LAUNCH_SECONDS)


CARDS = {
    "sm_120": Card("half an RTX PRO 6000", 0.85 * 0.8e12, 0.7 * 240e12),
    "sm_90": Card("an H200 slice", 0.85 * 2.4e12, 0.7 * 450e12),
}
ZEROGPU_CARD = CARDS["sm_120"]
ZEROGPU_MEMORY = 48 * 10**9  # of that card, the smaller of the two
CPU_FLOPS = 1e11
DISK_BYTES_PER_SECOND = 200e6
STARTUP_SECONDS = 2.0  # of a chunk, before it has read any weights
BUDGET_AIM = 0.96  # the share of a budget that is planned for; the rest is for steps that turn out slower
_LAUNCH_SECONDS = 3e-6


class Overheads(NamedTuple):
    shortest_step: float  # seconds; launching the kernels takes this long however small they are
    compile_seconds: float  # from cold
    compile_saving: float  # the share of an eager step's time


OVERHEADS: dict[DeviceKind, Overheads] = {
    "cpu": Overheads(shortest_step=0.002, compile_seconds=30, compile_saving=0.3),
    "gpu": Overheads(shortest_step=0.007, compile_seconds=20, compile_saving=0.65),
}


def count_parameters(settings: Settings) -> int:
    return spec_for(settings).parameter_count(settings)


def step_flops(settings: Settings, parameters: int) -> float:
    return spec_for(settings).step_flops(settings, parameters)


def roofline_seconds(settings: Settings, parameters: int) -> float:
    """A step on ZeroGPU's card, if its kernels are large enough to hide their launches."""
    flops, traffic = step_flops(settings, parameters), spec_for(settings).step_traffic(settings, parameters)
    return flops / ZEROGPU_CARD.flops + traffic / ZEROGPU_CARD.bytes_per_second


def step_seconds(settings: Settings, parameters: int, kind: DeviceKind) -> float:
    seconds = step_flops(settings, parameters) / CPU_FLOPS if kind == "cpu" else roofline_seconds(settings, parameters)
    return max(OVERHEADS[kind].shortest_step, seconds)


def training_bytes(settings: Settings, parameters: int, kind: DeviceKind, sequences: int = 1) -> int:
    return spec_for(settings).training_bytes(settings, parameters, kind, sequences)


def trained_parameters(settings: Settings, parameters: int) -> int:
    return spec_for(settings).trained_parameters(settings, parameters)


def frozen_bytes(settings: Settings, parameters: int, kind: DeviceKind) -> int:
    return spec_for(settings).frozen_bytes(settings, parameters, kind)


def checkpoint_bytes(settings: Settings, parameters: int) -> int:
    """The latest weights, the best ones, two moments and any average, in fp32. A sparse table has no moments."""
    each = 20 if settings.open_ended else 16
    return each * trained_parameters(settings, parameters) - 8 * spec_for(settings).sparse_parameters(settings)


def save_seconds(settings: Settings, parameters: int) -> float:
    return checkpoint_bytes(settings, parameters) / DISK_BYTES_PER_SECOND


def base_seconds(settings: Settings, parameters: int, kind: DeviceKind) -> float:
    """To read a frozen base, which every chunk does before its first step."""
    return frozen_bytes(settings, parameters, kind) / DISK_BYTES_PER_SECOND


def repays_compiling(settings: Settings, parameters: int, kind: DeviceKind, steps: int, seconds: float | None) -> bool:
    """Over that many `seconds`, or else that many `steps`."""
    overheads = OVERHEADS[kind]
    eager_step = step_seconds(settings, parameters, kind) / (1 - overheads.compile_saving)
    return (seconds or steps * eager_step) * overheads.compile_saving > overheads.compile_seconds


def run_repays_compiling(record: Record, kind: DeviceKind) -> bool:
    phase, steps = record.phase, record.total_steps
    seconds = phase.budget if phase.seconds and steps < phase.latest_end else None
    return repays_compiling(record.settings, record.parameters, kind, steps, seconds)
