"""Attention over a tree of any shape, against torch's own on one conversation at a time."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.data.chat.packing import pack
from nanogpt.data.chat.prefix_tree import PrefixTree
from nanogpt.data.chat.template import Rendered
from nanogpt.model import tree_attention
from nanogpt.model.tree_attention import InBlocks


def tree_of(texts):
    return PrefixTree.of(pack([Rendered(np.array(ids, np.uint32), np.arange(len(ids)) > 0, 0) for ids in texts], 512))


def inputs_for(tree, heads=4, groups=2):
    """Values are narrower than keys, as in DeepSeek."""
    torch.manual_seed(0)
    shapes = (heads, 6), (groups, 6), (groups, 4)
    return [torch.randn(1, count, len(tree.places), width, requires_grad=True) for count, width in shapes]


def one_at_a_time(tree, q, k, v):
    by_node = {}
    for span in tree.conversations:
        path = tree.nodes[span].tolist()
        y = F.scaled_dot_product_attention(*(x[:, :, path] for x in (q, k, v)), is_causal=True, enable_gqa=True)
        by_node |= zip(path, y.unbind(2), strict=True)
    return torch.stack([by_node[node] for node in sorted(by_node)], dim=1)


@given(
    texts=st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=40), min_size=1, max_size=6),
    block=st.integers(1, 20),
    call_scores=st.sampled_from([0, 50, 10**6]),
    short=st.sampled_from([0, 512]),
    groups=st.sampled_from([1, 2, 4]),
)
def test_blocks_of_any_size_give_the_same_outputs_and_gradients(texts, block, call_scores, short, groups):
    tree = tree_of(texts)
    inputs = inputs_for(tree, groups=groups)
    with patch.multiple(tree_attention, BLOCK=block, CALL_SCORES=call_scores, SHORT=short):
        ours = InBlocks(tree, tree.nodes).attend(None, *inputs)
    expected = one_at_a_time(tree, *inputs)
    d_y = torch.randn_like(expected)
    found = [(y, *torch.autograd.grad(y, inputs, d_y)) for y in (ours, expected)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_dropout_drops_some_weights_and_keeps_their_mean():
    tree = tree_of([range(300)])
    q, k, v = inputs_for(tree)
    y = InBlocks(tree, tree.nodes).attend(None, q, k, torch.ones_like(v), dropout=0.5).detach()
    assert y.std() > 0.05
    assert float(y.mean()) == pytest.approx(1, abs=0.05)


def test_in_bf16_a_key_that_many_blocks_share_keeps_all_of_its_gradient():
    tree = tree_of([[1, 2 + n, 1] for n in range(1000)])
    q, k, v = (torch.zeros_like(x, dtype=torch.bfloat16, requires_grad=True) for x in inputs_for(tree, 1, 1))
    with patch.object(tree_attention, "BLOCK", 1):
        InBlocks(tree, tree.nodes).attend(None, q, k, v).sum().backward()
    assert float(v.grad[0, 0, 0, 0]) == pytest.approx(1 + 1000 / 2, rel=0.01)
