"""How packed conversations go through a `transformers` model, so that each is computed as if it were alone.

If all its layers are plain attention, the model reads the nodes of their prefix tree as one sequence. Only attention
has to know of that. Any other layer, such as a recurrent one, a convolution or a sliding window, is right only with a
row for each conversation.

Layouts are worked out on the host, so no step waits for the device.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward as sdpa

from nanogpt.data.chat.prefix_tree import PrefixTree, conversations, label_places
from nanogpt.model.interface import sent
from nanogpt.model.tree_attention import InBlocks, InRows

MOST_PADDING = 0.25  # of a pass that has a row for each conversation


def attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, tree: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """For `transformers`' `AttentionInterface`. `q`, `k` and `v` are (batch, heads, time, head_width)."""
    if tree:
        return tree.attend(module, q, k, v, **options), None
    if q.size(2) == 1 and attention_mask is not None:
        # A step of decoding. With a mask, `sdpa` would copy each cached key for every head that shares it.
        grouped = q.reshape(len(q), k.size(1), -1, q.size(3))
        y = F.scaled_dot_product_attention(grouped, k, v, attention_mask, scale=options.get("scaling"))
        return y.reshape(len(q), 1, q.size(1), -1), None
    return sdpa(module, q, k, v, attention_mask, **options)


class Pass(NamedTuple):
    """One call of the model. Places are those of `prefix_tree`."""

    places: Tensor  # (rows, time), of its inputs
    label_places: Tensor  # (labels,)
    outputs: Tensor  # (labels,): which of its inputs predicts each
    tree: InRows | InBlocks | None = None


def as_tree(rows: np.ndarray, positions: Tensor, *, is_compiled: bool) -> Iterator[Pass]:
    tree, labelled, device = PrefixTree.of(rows), label_places(rows), positions.device
    if not len(labelled):
        return
    outputs = tree.nodes[labelled]
    attends = InBlocks(tree, outputs) if device.type == "cpu" and not is_compiled else InRows.of(tree, positions)
    yield Pass(sent(tree.places[None], device), sent(labelled, device), sent(outputs, device), attends)


def as_padded_rows(rows: np.ndarray, device: torch.device) -> Iterator[Pass]:
    """Conversations of like length go together. Their padding comes last, where a causal model cannot see it."""
    spans, labelled = sorted(conversations(rows), key=len, reverse=True), label_places(rows)
    while spans:
        lengths, time = np.array(list(map(len, spans))), np.arange(len(spans[0]))
        count = int(np.sum(lengths.cumsum() >= (1 - MOST_PADDING) * len(time) * np.arange(1, len(spans) + 1)))
        starts, is_real = np.array([span.start for span in spans[:count]]), time < lengths[:count, None]
        places = starts[:, None] + time * is_real
        outputs = np.flatnonzero(is_real & np.isin(places, labelled))
        yield Pass(sent(places, device), sent(places.ravel()[outputs], device), sent(outputs, device))
        del spans[:count]
