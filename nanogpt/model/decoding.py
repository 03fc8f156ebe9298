"""Greedy replies to a batch of prompts, with a key-value cache.

It gives the text of `transformers`' `generate`, with less work: the start that all prompts share is read once, a reply
that has ended leaves the batch, and a reply that can only be one of the choices is finished without the model.
"""

import itertools
from collections.abc import Callable, Container, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanogpt.model.interface import LanguageModel

Ids = list[int]
_ROWS_OF_LOGITS = 16  # replies whose logits are held at once


@torch.inference_mode()
def greedy(
    model: LanguageModel,
    prompts: Sequence[Ids],
    *,
    max_tokens: int,
    stop_ids: Container[int],
    vocabulary: int,
    choices: Sequence[Ids] = (),
    variants: int = 1,
    before_step: Callable[[], object] = lambda: None,
) -> list[Ids]:
    """Each reply, without its stop id. Given `choices`, which each end with a stop id, a reply is one of them.

    A prompt gets as many replies in a row as there are `variants`. They begin with its likeliest first tokens.
    """
    device, cache = next(model.parameters()).device, None
    shared = _shared_length(prompts) if model.pads_anywhere else 0
    if shared:
        _, cache = model.next_logits(torch.tensor([prompts[0][:shared]], device=device))
        cache = model.select_rows(cache, torch.zeros(len(prompts), dtype=torch.long, device=device))
    rests = [torch.tensor(prompt[shared:]) for prompt in prompts]
    padded = pad_sequence(rests, batch_first=True, padding_value=-1, padding_side="left").to(device)
    tokens, is_real = padded.clamp(min=0), F.pad(padded >= 0, (shared, 0), value=True)

    replies: list[Ids] = [[] for _ in range(len(prompts) * variants)]
    running = replies  # those in the batch
    while running:
        before_step()
        logits, cache = model.next_logits(tokens, cache, is_real)
        if choices:
            _extend_within(choices, running, logits)
        else:
            picked = logits[:, :vocabulary].argmax(dim=1)
            if len(running) > len(logits):
                picked = logits[:, :vocabulary].topk(variants).indices.flatten()
                copies = torch.arange(len(logits), device=device).repeat_interleave(variants)
                cache, is_real = model.select_rows(cache, copies), is_real[copies]
            for reply, token in zip(running, picked.tolist(), strict=True):
                reply.append(token)
        rows = [row for row, reply in enumerate(running) if reply[-1] not in stop_ids and len(reply) < max_tokens]
        if 0 < len(rows) < len(running):
            kept = torch.tensor(rows, device=device)
            cache, is_real = model.select_rows(cache, kept), is_real[kept]
        running = [running[row] for row in rows]
        tokens = torch.tensor([reply[-1:] for reply in running], device=device)
        is_real = F.pad(is_real, (0, 1), value=True)
    return [reply[:-1] if reply[-1] in stop_ids else reply for reply in replies]


@torch.inference_mode()
def log_probabilities(model: LanguageModel, sequences: Sequence[tuple[Ids, np.ndarray]]) -> list[float]:
    """For ids and whether each is a label: that of all the labels together."""
    device, found = next(model.parameters()).device, []
    for start in range(0, len(sequences), _ROWS_OF_LOGITS):
        columns = zip(*sequences[start : start + _ROWS_OF_LOGITS], strict=True)
        ids, is_label = (pad_sequence([*map(torch.tensor, x)], batch_first=True) for x in columns)
        ids, mask = ids.to(device), is_label[:, 1:]
        losses = F.cross_entropy(model.logits_at(ids[:, :-1], mask), ids[:, 1:][mask], reduction="none")
        found += (-losses.new_zeros(mask.shape).masked_scatter(mask.to(device), losses).sum(dim=1)).tolist()
    return found


@torch.inference_mode()
def likeliest(model: LanguageModel, prompts: Sequence[Ids], replies: Sequence[Ids], k: int) -> tuple[Tensor, Tensor]:
    """For each token of each reply, the `k` greatest probabilities in its place, and their tokens, on the host."""
    device, found = next(model.parameters()).device, []
    for start in range(0, len(prompts), _ROWS_OF_LOGITS):
        pairs = [*zip(prompts, replies, strict=True)][start : start + _ROWS_OF_LOGITS]
        tokens = pad_sequence([torch.tensor(prompt + reply) for prompt, reply in pairs], batch_first=True)
        is_reply = pad_sequence([torch.tensor([False] * len(a) + [True] * len(b)) for a, b in pairs], batch_first=True)
        found.append(model.logits_at(tokens[:, :-1].to(device), is_reply[:, 1:]).softmax(dim=1).topk(k))
    return torch.cat([each.values for each in found]).cpu(), torch.cat([each.indices for each in found]).cpu()


def _shared_length(prompts: Sequence[Ids]) -> int:
    """Of the start that they all have. Each keeps its last token, whose logits are needed."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns))


def _extend_within(choices: Sequence[Ids], replies: Sequence[Ids], logits: Tensor) -> None:
    """Add to each reply the likeliest token that leads to a choice, and the rest of that if it is the only one."""
    length = len(replies[0])
    tokens = sorted({choice[length] for choice in choices if len(choice) > length})
    for reply, row in zip(replies, logits[:, tokens].tolist(), strict=True):
        logit, possible = dict(zip(tokens, row, strict=True)), [each for each in choices if each[:length] == reply]
        best = max((choice[length] for choice in possible), key=logit.__getitem__)
        first, *others = (choice for choice in possible if choice[length] == best)
        reply += [best] if others else first[length:]
