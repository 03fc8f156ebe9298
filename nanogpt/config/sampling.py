"""How text is drawn from a model. It is checked before any model is loaded, and needs no torch."""

from dataclasses import dataclass

from nanogpt.config.settings import is_int
from nanogpt.errors import require


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int | None = 0  # None draws a new one for each text

    def __post_init__(self) -> None:
        are_counts = is_int(self.max_tokens, 0) and is_int(self.top_k, 0)
        is_seed = self.seed is None or (is_int(self.seed, 0) and self.seed < 2**63)
        require(are_counts, "max_tokens and top_k must be integers, 0 or more.")
        require(self.temperature >= 0 and 0 <= self.top_p <= 1, "temperature must be 0 or more, and top_p from 0 to 1.")
        require(is_seed, "seed must be an integer from 0 to 2**63 - 1.")
