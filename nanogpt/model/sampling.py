"""Text from a model, a token at a time, with a key-value cache."""

import secrets
from collections.abc import Container, Iterator

import torch
from torch import Tensor

from nanogpt.config.settings import Sampling
from nanogpt.model.interface import LanguageModel


@torch.no_grad()
def generate(
    model: LanguageModel, prompt: list[int], sampling: Sampling, *, context: int, vocabulary: int, stop: Container[int]
) -> Iterator[int]:
    """The ids that follow `prompt`, up to an id in `stop`. A model may have more outputs than its `vocabulary`."""
    device = next(model.parameters()).device
    seed = secrets.randbits(32) if sampling.seed is None else sampling.seed
    generator = torch.Generator().manual_seed(seed)  # not the global one, which training uses
    window = prompt[-context:]
    uncached, cache = window, None
    for _ in range(sampling.max_tokens):
        logits, cache = model.next_logits(torch.tensor([uncached], device=device), cache)
        token = choose(logits[0, :vocabulary].cpu(), sampling, generator)
        if token in stop:
            return
        yield token
        window, uncached = [*window, token], [token]
        if len(window) > context:  # the cache is full: start a new one from the later half
            window = window[-(context // 2) :]
            uncached, cache = window, None


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    logits, tokens = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    probs = ((logits - logits[0]).double() / sampling.temperature).softmax(dim=0)
    probs[1:][probs.cumsum(dim=0)[:-1] >= sampling.top_p] = 0
    return int(tokens[torch.multinomial(probs, 1, generator=generator)])
