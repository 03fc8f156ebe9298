"""Presets. Each is a shape, with the batch and the length that suit it."""

from typing import Any

LENGTHS = ("steps", "epochs", "budget")


def _shape(depth: int, width: int, heads: int, context: int, vocab_size: int, batch: int) -> dict[str, Any]:
    sizes = {"depth": depth, "width": width, "heads": heads, "context": context}
    return sizes | {"vocab_size": vocab_size, "batch_size": batch}


NANOGPT_RECIPE = {
    "optimizer": "adamw",
    "beta1": 0.9,
    "beta2": 0.95,
    "weight_decay": 0.1,
    "schedule": "cosine",
    "lr_floor": 0.1,
}
_GPT2 = NANOGPT_RECIPE | {"architecture": "gpt2"}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _shape(2, 128, 1, 256, 4096, 8) | {"steps": 2000},
    "mini": _shape(4, 256, 4, 256, 8192, 64) | {"steps": 4000},
    "small": _shape(6, 384, 6, 512, 8192, 128) | {"steps": 4000},
    "medium": _shape(8, 512, 4, 1024, 16_384, 128) | {"steps": 9000},
    "large": _shape(12, 768, 6, 2048, 32_768, 256) | {"steps": 5000},
    "classic": _shape(4, 256, 4, 256, 50_304, 64) | _GPT2 | {"steps": 5000, "warmup_steps": 100},
    "gpt2": _shape(12, 768, 12, 1024, 50_304, 512) | _GPT2 | {"steps": 19_073, "warmup_steps": 715, "lr": 6e-4},
}
SIZES = ("tiny", "mini", "small", "medium", "large")  # what a budget chooses among, smallest first
