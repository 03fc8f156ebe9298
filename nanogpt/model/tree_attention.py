"""Attention over the nodes of a prefix tree, in which each node sees only the conversation that leads to it.

There is one layout for a GPU or a compiled step, and one for a CPU. Both are worked out on the host, so no step waits
for the device. `q`, `k` and `v` are (1, heads, nodes, head_width), and the result is (1, nodes, heads, head_width).
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward as sdpa

from nanogpt.data.chat.prefix_tree import PrefixTree
from nanogpt.model.interface import packed_mask, sent

BLOCK = 48  # nodes. A larger block computes more masked scores, and a smaller one copies more keys.
CALL_SCORES = 8000  # for each head, that take as long to compute as one more batch of blocks takes to call
SHORT = 512  # tokens. Up to here plain matmuls beat a CPU's fused kernel, and their scores take little memory.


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

    @classmethod
    def of(cls, tree: PrefixTree, positions: Tensor) -> Self:
        is_unused, slots_of_nodes = np.ones(len(tree.nodes), bool), np.zeros_like(tree.places)
        is_unused[tree.places] = False
        computed = np.concatenate([np.arange(span.start, span.stop) for span in tree.conversations])
        again = computed[is_unused[computed]]
        shared = np.unique(tree.nodes[again])
        slots_of_nodes[shared] = 1 + np.arange(len(shared))
        # Two more entries, for a slot that no node reads, make room for slot 0. A compiler also treats 0 and 1 apart.
        repeats = np.r_[again, 0, 0], np.r_[slots_of_nodes[tree.nodes[again]], [len(again) + 1] * 2], slots_of_nodes
        send = functools.partial(sent, device=positions.device)
        places, nodes, unused = map(send, (tree.places, tree.nodes, is_unused[:, None, None]))
        return cls(places, nodes, unused, Repeats(*map(send, repeats)), packed_mask(positions))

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


class InBlocks:
    """A CPU computes every score, masked or not. So each block of consecutive nodes gets only the keys that it sees.

    Blocks that see about as many keys go through attention as one batch.
    """

    def __init__(self, tree: PrefixTree, outputs: np.ndarray) -> None:
        """`outputs` are the nodes that predict a label."""
        self.outputs, self.longest = torch.from_numpy(np.unique(outputs)), max(map(len, tree.conversations))
        nodes = np.arange(len(tree.places))
        is_on_path = np.zeros((len(tree.conversations), len(nodes)), bool)
        for row, span in zip(is_on_path, tree.conversations, strict=True):
            row[tree.nodes[span]] = True
        # Blocks grow with the longest conversation, so that the copies of its keys stay linear in its length.
        count = -(-len(nodes) // max(BLOCK, self.longest // 8))
        blocks = np.arange(len(nodes) + -len(nodes) % count).clip(max=nodes[-1]).reshape(count, -1)
        sees = is_on_path[is_on_path.argmax(axis=0)[blocks]] & (nodes <= blocks[..., None])  # (blocks, queries, nodes)
        is_key, queries, keys, self.masks = sees.any(axis=1), [], [], []
        for batch, length in _batches(is_key.sum(axis=1), blocks.shape[1]):
            queries.append(blocks[batch])
            keys.append(np.argsort(~is_key[batch], axis=1, kind="stable")[:, :length])
            mask = np.take_along_axis(sees[batch], keys[-1][:, None], axis=2)
            self.masks.append(torch.from_numpy(mask).log()[:, None])
        self.gathers = functools.cache(lambda heads, groups: (_Gather(queries, heads), _Gather(keys, groups)))

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        assert options.get("softcap") is None and options.get("position_bias") is None
        (queries, keys), dropout = self.gathers(q.size(1), k.size(1)), options.get("dropout", 0.0)
        masks, scale = [mask.to(v.dtype) for mask in self.masks], options.get("scaling") or q.size(3) ** -0.5
        q, k, v = (x.transpose(1, 2).to(v.dtype) for x in (q, k, v))
        if self.longest <= SHORT and not dropout:
            return _PlainAttention.apply(q, k, v, queries, keys, masks, scale)
        batches = zip(queries.split(queries(q)), keys.split(keys(k)), keys.split(keys(v)), masks, strict=True)
        ys = [F.scaled_dot_product_attention(*batch, dropout, scale=scale, enable_gqa=True) for batch in batches]
        return queries.first(torch.cat([y.flatten(0, 2) for y in ys]))


def _batches(lengths: np.ndarray, queries: int) -> Iterator[tuple[np.ndarray, int]]:
    """The blocks of each batch, and the number of keys that they are padded to."""
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        length = lengths[left[0]] + -lengths[left[0]] % 16  # whole vectors
        count = max(1, np.sum(queries * (length - lengths[left]).cumsum() <= CALL_SCORES))
        yield left[:count], length
        left = left[count:]


class _Gather:
    """From (1, nodes, heads, head_width) to the rows of each batch's (blocks, heads, time, head_width), and back."""

    def __init__(self, batches: list[np.ndarray], heads: int) -> None:
        indices = [heads * nodes[:, None] + np.arange(heads)[:, None] for nodes in batches]
        self.heads, self.shapes, self.sizes = heads, [x.shape for x in indices], [x.size for x in indices]
        index = np.concatenate(indices, axis=None)
        firsts = np.unique(index, return_index=True)[1]
        repeats = np.setdiff1d(np.arange(len(index)), firsts, assume_unique=True)
        self.index, self.firsts, self.repeats = map(torch.from_numpy, (index, firsts, repeats))

    def __call__(self, x: Tensor) -> Tensor:
        return x.flatten(0, 2).index_select(0, self.index)

    def split(self, rows: Tensor, groups: int = 0) -> list[Tensor]:
        """With `groups`, the heads of each become rows of one matrix: (blocks × groups, rows, head_width)."""
        shapes = [(groups * blocks, -1) for blocks, *_ in self.shapes] if groups else self.shapes
        return [x.view(*shape, rows.size(1)) for x, shape in zip(rows.split(self.sizes), shapes, strict=True)]

    def first(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.firsts).view(1, -1, self.heads, rows.size(1))

    def summed(self, rows: Tensor) -> Tensor:
        sums = rows.new_zeros(len(self.firsts), rows.size(1)).index_add_(0, self.index, rows)
        return sums.view(1, -1, self.heads, rows.size(1))


class _PlainAttention(torch.autograd.Function):
    """Results are written in place. Autograd would copy and join them, and take a quarter longer."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, queries: _Gather, keys: _Gather, masks: list[Tensor], scale: float
    ) -> Tensor:
        q, k, v, weights = queries(q), keys(k), keys(v), []
        y = q.new_empty(len(q), v.size(1))
        batches = [queries.split(x, keys.heads) for x in (y, q)] + [keys.split(x, keys.heads) for x in (k, v)]
        for mask, y_n, q_n, k_n, v_n in zip(masks, *batches, strict=True):
            scores = torch.bmm(q_n, k_n.mT)
            by_head = scores.view(len(mask), -1, *mask.shape[2:])
            torch.add(mask, by_head, alpha=scale, out=by_head)
            weights.append(torch.softmax(scores, dim=2, out=scores))
            torch.bmm(weights[-1], v_n, out=y_n)
        ctx.save_for_backward(q, k, v, *weights)
        ctx.queries, ctx.keys, ctx.scale = queries, keys, scale
        return queries.first(y)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, *weights), queries, keys = ctx.saved_tensors, ctx.queries, ctx.keys
        d_y = queries(d_y).index_fill_(0, queries.repeats, 0)  # those only pad the last block
        d_q = torch.empty_like(q)
        batches = [queries.split(x, keys.heads) for x in (d_y, d_q, q)] + [keys.split(x, keys.heads) for x in (k, v)]
        for p, d_y_n, d_q_n, q_n, k_n, v_n in zip(weights, *batches, strict=True):
            d_scores = torch.bmm(d_y_n, v_n.mT)
            torch.ops.aten._softmax_backward_data.out(d_scores, p, 2, p.dtype, grad_input=d_scores)
            d_q_n.baddbmm_(d_scores, k_n, beta=0, alpha=ctx.scale)
            k_n.baddbmm_(d_scores.mT, q_n, beta=0, alpha=ctx.scale)  # its gradient takes its place, and so does `v`'s
            torch.bmm(p.mT, d_y_n, out=v_n)
        return queries.first(d_q), keys.summed(k), keys.summed(v), None, None, None, None
