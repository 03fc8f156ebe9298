"""How packed conversations go through a `transformers` model, so that each is computed as if it were alone.

If all its layers are plain attention, the model reads the nodes of their prefix tree as one sequence. Only attention
has to know of that. Any other layer, such as a recurrent one, a convolution or a sliding window, is right only with a
row for each conversation.

Layouts are worked out on the host, so no step waits for the device.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward as sdpa

from nanogpt.data.chat.prefix_tree import PrefixTree, conversations, label_places
from nanogpt.model.interface import packed_mask, sent

MOST_PADDING = 0.25  # of a pass that has a row for each conversation
# Up to this many scores a head, plain matmuls beat a CPU's fused kernel, which does much of its work in fp32.
FEW_SCORES = {torch.float32: 2**14, torch.bfloat16: 2**17}


class Repeats(NamedTuple):
    """Where nodes occur again. Each that does has a slot, for the sum of its gradients there. Slot 0 stays empty."""

    places: Tensor  # (repeats,)
    slots: Tensor  # (repeats,)
    slots_of_nodes: Tensor  # (nodes,)


class InRows(NamedTuple):
    """Attention lays the nodes out as the packed rows again. That is one kernel, of a shape that never changes."""

    places: Tensor  # (nodes,), where each first occurs
    nodes: Tensor  # (batch × time,)
    is_unused: Tensor  # (batch × time, 1, 1): no node first occurs there
    repeats: Repeats
    mask: Tensor

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        def in_rows(x: Tensor, *repeats: Tensor) -> Tensor:
            gathered = _ToRows.apply(x.squeeze(0).transpose(0, 1).to(v.dtype), self.nodes, self.places, *repeats)
            return gathered.unflatten(0, (len(self.mask), -1)).transpose(1, 2)

        # A repeated query's output is unused, so it has no gradient.
        y, _ = sdpa(module, in_rows(q), in_rows(k, *self.repeats), in_rows(v, *self.repeats), self.mask, **options)
        return _FromRows.apply(y.flatten(0, 1), self.places, self.nodes, self.is_unused)[None]


class _ToRows(torch.autograd.Function):
    """Autograd would scatter a gather's gradient into zeros. Most nodes occur once, so here that is a gather too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, nodes: Tensor, places: Tensor, *repeats: Tensor) -> Tensor:
        ctx.save_for_backward(places, *repeats)
        return x.index_select(0, nodes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        places, *repeats = ctx.saved_tensors
        d_x = grad.index_select(0, places)
        if repeats:  # a shared key's gradient is a sum over the conversations, and 16 bits would lose most of its terms
            again, slots, slots_of_nodes = repeats
            terms = grad.index_select(0, again).float()
            d_x += torch.zeros_like(terms).index_add_(0, slots, terms).to(grad.dtype).index_select(0, slots_of_nodes)
        return d_x, None, None, *(None for _ in repeats)


class _FromRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, places: Tensor, nodes: Tensor, is_unused: Tensor) -> Tensor:
        ctx.save_for_backward(nodes, is_unused)
        return y.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        nodes, is_unused = ctx.saved_tensors
        return grad.index_select(0, nodes).masked_fill_(is_unused, 0), None, None, None


class OneByOne(NamedTuple):
    """A CPU computes every score, masked or not, and calls cost it little. So each conversation attends by itself."""

    paths: Tensor  # the nodes of each conversation in turn
    added: list[int]
    lengths: list[int]
    masks: list[Tensor | None]

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        keys, values = (x.index_select(2, self.paths).split(self.lengths, dim=2) for x in (k, v))
        parts = zip(q.split(self.added, dim=2), keys, values, self.masks, strict=True)
        return torch.cat([_attend_on_cpu(module, *part, **options) for part in parts], dim=1)


def _attend_on_cpu(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    (_, heads, new, width), (_, groups, length, _) = q.shape, k.shape
    is_plain = not options.get("dropout") and options.get("softcap") is None and options.get("position_bias") is None
    if mask is None or not is_plain or new * length > FEW_SCORES.get(v.dtype, 0):
        return sdpa(module, q, k, v, mask, **options)[0]
    # The heads that share a key are rows of one matmul.
    bias, scale = mask[0].to(v.dtype).repeat(1, heads // groups, 1), options.get("scaling") or width**-0.5
    scores = torch.baddbmm(bias, q.reshape(groups, -1, width), k.squeeze(0).mT, alpha=scale)
    return (scores.softmax(dim=2) @ v.squeeze(0)).view(1, heads, new, -1).transpose(1, 2)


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
    tree: InRows | OneByOne | None = None


def as_tree(rows: np.ndarray, positions: Tensor, *, is_compiled: bool) -> Iterator[Pass]:
    tree, labelled, device = PrefixTree.of(rows), label_places(rows), positions.device
    if not len(labelled):
        return
    attends = _one_by_one(tree) if device.type == "cpu" and not is_compiled else _in_rows(tree, positions)
    yield Pass(sent(tree.places[None], device), sent(labelled, device), sent(tree.nodes[labelled], device), attends)


def _in_rows(tree: PrefixTree, positions: Tensor) -> InRows:
    is_unused, slots_of_nodes = np.ones(len(tree.nodes), bool), np.zeros_like(tree.places)
    is_unused[tree.places] = False
    computed = np.concatenate([np.arange(span.start, span.stop) for span in tree.conversations])
    again = computed[is_unused[computed]]
    shared = np.unique(tree.nodes[again])
    slots_of_nodes[shared] = 1 + np.arange(len(shared))
    # Two more entries, for a slot that no node reads, make room for slot 0. A compiler would also treat 0 or 1 apart.
    repeats = np.r_[again, 0, 0], np.r_[slots_of_nodes[tree.nodes[again]], [len(again) + 1] * 2], slots_of_nodes
    send = partial(sent, device=positions.device)
    places, nodes, unused = map(send, (tree.places, tree.nodes, is_unused[:, None, None]))
    return InRows(places, nodes, unused, Repeats(*map(send, repeats)), packed_mask(positions))


def _one_by_one(tree: PrefixTree) -> OneByOne:
    paths = [tree.nodes[span] for span, added in zip(tree.conversations, tree.added, strict=True) if added]
    added, lengths = [count for count in tree.added if count], list(map(len, paths))
    masks = [
        torch.full((1, 1, new, length), -torch.inf).triu(length - new + 1)
        if new < length or new * length <= max(FEW_SCORES.values())
        else None
        for new, length in zip(added, lengths, strict=True)
    ]
    return OneByOne(torch.from_numpy(np.concatenate(paths)), added, lengths, masks)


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
