"""Packs whole conversations into rows of one length, so that a run compiles one shape and pads little.

An entry of a row is a token id with two flags above it. `Batch.from_packed` reads them.
"""

from collections.abc import Sequence

import numpy as np

from nanogpt.data.chat_template import Rendered
from nanogpt.data.tokenizer import Tokens

LABEL = 1 << 31  # the model is trained to predict this token
FIRST = 1 << 30  # a conversation starts here
ID_MASK = FIRST - 1
OPEN_ROWS = 64  # that a conversation may be put in; this bounds the time that packing takes


def pack(conversations: Sequence[Rendered], length: int) -> Tokens:
    """Rows (count, length), by first fit in the given order. Each conversation is at most `length` tokens."""
    rows: list[Tokens] = []
    free: dict[int, int] = {}  # entries left in each open row
    for ids, is_label, _ in conversations:
        row = next((row for row, left in free.items() if left >= len(ids)), len(rows))
        if row == len(rows):
            if len(free) == OPEN_ROWS:
                del free[min(free, key=free.__getitem__)]
            rows.append(np.full(length, FIRST, np.uint32))  # each entry of padding is a sequence of its own
            free[row] = length
        start, free[row] = length - free[row], free[row] - len(ids)
        rows[row][start : start + len(ids)] = ids | is_label * np.uint32(LABEL)
        rows[row][start] |= FIRST
    return np.array(rows, np.uint32).reshape(-1, length)
