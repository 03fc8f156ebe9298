"""The base models that the page offers. All are Apache-2.0, none is gated, and each can be written as GGUF."""

import math
from typing import NamedTuple

from nanogpt import units
from nanogpt.config.settings import DeviceKind, Settings
from nanogpt.plan.estimate import LORA_RANK
from nanogpt.plan.plan import EXAMPLES, MAX_STEP_TOKENS
from nanogpt.train import estimates

EXAMPLE_TOKENS = 100  # that are computed of a question and an answer of a few lines
_Q8_BYTES, _OLLAMA_BYTES = 34 / 32, 0.5e9  # a weight, and besides the weights


class Offer(NamedTuple):
    repo: str
    good_for: str
    parameters: int
    depth: int
    width: int
    mlp_width: int
    vocab_size: int

    def seconds(self, kind: DeviceKind) -> float:
        """Modelled, for a sheet of up to 1,000 such examples. Any smaller one is read more often."""
        shape = {key: getattr(self, key) for key in ("depth", "width", "mlp_width", "vocab_size")}
        s = Settings.model_construct(
            **shape, architecture="pretrained", lora_rank=LORA_RANK, batch_size=MAX_STEP_TOKENS[kind] // 256
        )
        steps = EXAMPLES * EXAMPLE_TOKENS / s.tokens_per_step
        return steps * estimates.step_seconds(s, self.parameters, kind, compiled=False)

    def facts(self, kind: DeviceKind) -> tuple[str, str, str]:
        """What it is good for, the time to train it, and the free memory that it needs in Ollama."""
        memory = math.ceil((_Q8_BYTES * self.parameters + _OLLAMA_BYTES) / 1e9)
        return self.good_for, units.duration(max(10, round(self.seconds(kind), -1))), f"{memory} GB"


OFFERS = {
    "Qwen3 4B": Offer(
        "Qwen/Qwen3-4B-Instruct-2507",
        "Real work: written answers, many languages",
        4_022_468_096,
        36,
        2560,
        9728,
        151_936,
    ),
    "Qwen3 1.7B": Offer("Qwen/Qwen3-1.7B", "Short answers and extraction", 1_720_574_976, 28, 2048, 6144, 151_936),
    "Qwen3 0.6B": Offer("Qwen/Qwen3-0.6B", "Labels, in many languages", 596_049_920, 28, 1024, 3072, 151_936),
    "SmolLM2 360M": Offer(
        "HuggingFaceTB/SmolLM2-360M-Instruct", "Labels and FAQs, in English", 361_821_120, 32, 960, 2560, 49_152
    ),
    "SmolLM2 135M": Offer(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "The same, with no GPU", 134_515_008, 30, 576, 1536, 49_152
    ),
}
DEFAULTS: dict[DeviceKind, str] = {"gpu": "Qwen3 4B", "cpu": "SmolLM2 135M"}
