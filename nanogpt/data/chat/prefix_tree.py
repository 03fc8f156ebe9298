"""The tokens of packed rows that a step has to compute.

Conversations that begin alike have the same hidden states for as long as they do, and most of a short one is its
template and system prompt. So each distinct prefix is computed once. Padding, and whatever follows a conversation's
last label, is not computed at all.

A place is an index into the flattened inputs of the rows, which lack each row's last entry.
"""

from typing import NamedTuple, Self

import numpy as np

from nanogpt.data.chat.packing import FIRST, ID_MASK, LABEL


def label_places(rows: np.ndarray) -> np.ndarray:
    """Those of the inputs that are followed by a label."""
    return np.flatnonzero(rows[:, 1:] & LABEL)


def conversations(rows: np.ndarray) -> list[range]:
    """The places of each, through the input before its last label."""
    starts, labelled = np.flatnonzero(rows[:, :-1] & FIRST), label_places(rows)
    lasts = dict(zip(starts[starts.searchsorted(labelled, "right") - 1].tolist(), labelled.tolist(), strict=True))
    return [range(start, last + 1) for start, last in lasts.items()]


class PrefixTree(NamedTuple):
    """A node is a token with all that came before it. Nodes are numbered in the order in which they first occur."""

    places: np.ndarray  # for each node, where it first occurs
    nodes: np.ndarray  # for each place, its node, or 0 if it is not computed
    conversations: list[range]
    added: list[int]  # for each of those, how many of its last tokens are new nodes

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        ids, spans = (rows[:, :-1] & ID_MASK).ravel().tolist(), conversations(rows)
        children: dict[tuple[int, int], int] = {}
        places, nodes, added = list[int](), [0] * len(ids), []
        for span in spans:
            node, known = -1, len(places)
            for place in span:
                node = nodes[place] = children.setdefault((node, ids[place]), len(places))
                if node == len(places):
                    places.append(place)
            added.append(len(places) - known)
        return cls(np.array(places, np.int64), np.array(nodes, np.int64), spans, added)
