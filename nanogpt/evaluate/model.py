"""A model that the front ends generate with, chat with and score. Importing it does not import torch."""

import itertools
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from nanogpt.config.settings import is_int
from nanogpt.errors import require
from nanogpt.io.terminal import say
from nanogpt.store.scores import Progress, Scores

if TYPE_CHECKING:
    from nanogpt.evaluate.inference import LoadedModel
    from nanogpt.model.sampling import Sampling


@dataclass(frozen=True)
class Options:
    """How text is sampled, checked before any model is loaded."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None

    def __post_init__(self) -> None:
        are_counts = is_int(self.max_tokens, 0) and is_int(self.top_k, 0)
        is_seed = self.seed is None or (is_int(self.seed, 0) and self.seed < 2**63)
        require(are_counts, "max_tokens and top_k must be integers, 0 or more.")
        require(self.temperature >= 0 and 0 <= self.top_p <= 1, "temperature must be 0 or more, and top_p from 0 to 1.")
        require(is_seed, "seed must be an integer from 0 to 2**63 - 1.")

    def sampling(self) -> "Sampling":
        from nanogpt.model.sampling import Sampling

        return Sampling(**asdict(self) | {"seed": secrets.randbits(32) if self.seed is None else self.seed})


class Model:
    """Weights that stay loaded from one call to the next, for the front ends."""

    def __init__(self, loaded: "LoadedModel", device: str | None) -> None:
        from nanogpt.train.hardware import pick

        self.loaded = loaded
        loaded.model.to(pick(device or "auto").torch)

    def generate(self, prompt: str, options: Options, on_text: Callable[[str], object] | None = None) -> str:
        require(isinstance(prompt, str), "The prompt must be one string.")
        prompt = prompt.encode(errors="replace").decode()  # a shell can pass bytes that are not UTF-8
        return _joined(itertools.chain([prompt], self.loaded.continuation(prompt, options.sampling())), on_text)

    def chat(self, messages: object, options: Options, on_text: Callable[[str], object] | None = None) -> str:
        from nanogpt.evaluate.inference import checked_messages

        return _joined(self.loaded.reply(checked_messages(messages), options.sampling()), on_text)

    def evaluate_tasks(
        self, tasks: Sequence[str], *, limit: int | None, baseline: bool, on_progress: Callable[[Progress], object]
    ) -> Scores:
        from nanogpt.evaluate.task_scoring import Request, score_tasks

        return score_tasks(self.loaded, Request.of(tasks, limit, baseline), say, on_progress)


def _joined(pieces: Iterable[str], on_text: Callable[[str], object] | None) -> str:
    text = ""
    for piece in pieces:
        if on_text:
            on_text(piece)
        text += piece
    return text
