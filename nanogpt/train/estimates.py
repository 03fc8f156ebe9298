"""What a run will cost, guessed from its settings before anything has been measured."""

from typing import Literal, NamedTuple

from nanogpt.config.settings import Settings

DeviceKind = Literal["cpu", "gpu"]


class Guess(NamedTuple):
    flops: float  # sustained in compiled steps
    shortest_step: float  # seconds; launching the kernels takes this long however small they are
    compile_seconds: float  # from cold
    compile_saving: float  # the share of an eager step's time


GUESSES: dict[DeviceKind, Guess] = {
    "cpu": Guess(flops=1e11, shortest_step=0.002, compile_seconds=30, compile_saving=0.3),
    "gpu": Guess(flops=1e14, shortest_step=0.005, compile_seconds=40, compile_saving=0.5),
}


def count_parameters(settings: Settings) -> int:
    width, kv_width = settings.width, settings.width // settings.heads * settings.kv_heads
    block = 2 * width * (width + kv_width + settings.mlp_width)
    if settings.architecture == "nanochat":
        return settings.depth * block + 2 * settings.vocab_size * width
    block += 9 * width + settings.mlp_width  # biases and norms
    return settings.depth * block + (settings.vocab_size + settings.context + 2) * width


def step_flops(settings: Settings, parameters: int) -> float:
    """Counted as in appendix B of the PaLM paper, the usual basis of MFU."""
    looked_up = settings.vocab_size * settings.width if settings.architecture == "nanochat" else 0
    attention = 12 * settings.depth * settings.width * settings.context
    return settings.tokens_per_step * (6 * (parameters - looked_up) + attention)


def step_seconds(settings: Settings, parameters: int, kind: DeviceKind) -> float:
    guess = GUESSES[kind]
    return max(guess.shortest_step, step_flops(settings, parameters) / guess.flops)


def repays_compiling(settings: Settings, parameters: int, total_steps: int, kind: DeviceKind) -> bool:
    guess = GUESSES[kind]
    eager_step = step_seconds(settings, parameters, kind) / (1 - guess.compile_saving)
    return (settings.budget or total_steps * eager_step) * guess.compile_saving > guess.compile_seconds
