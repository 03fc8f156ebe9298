"""Packs whole conversations into rows of one length, so that a run compiles one shape and pads little.

An entry of a row is a token id with two flags above it. `Batch.from_packed` reads them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from nanogpt.data.chat.template import ChatTemplate, Rendered
from nanogpt.data.readers.records import Message
from nanogpt.data.tokenizer import Tokens
from nanogpt.errors import Problem, Remedy

LABEL = 1 << 31  # the model is trained to predict this token
FIRST = 1 << 30  # a conversation starts here
SLOT = 1 << 29  # in place of a token id comes a number: that of an entry of replay's table, or of a pair
ID_MASK = FIRST - 1
IGNORED = -100  # in place of a label that adds nothing to the loss, as in `F.cross_entropy` and `transformers`
OPEN_ROWS = 64  # that a conversation may be put in; this bounds the time that packing takes


@dataclass
class Fitter:
    """Renders conversations to at most `row` tokens, and counts those that were longer or teach nothing."""

    template: ChatTemplate
    row: int
    seen: int = 0
    cut: int = 0
    left_out: list[str] = field(default_factory=list)  # how each begins
    untrained: int = 0
    first_untrained: str = ""  # its first question
    sides: ClassVar[int] = 1  # rows that one takes

    def render(self, messages: list[Message], number: int = 0) -> tuple[Rendered | None, bool]:
        return self.template.render_within(messages, self.row)

    def fit(self, conversations: Iterable[list[Message]], first: int = 0) -> Iterator[Rendered]:
        for number, messages in enumerate(conversations, first):
            rendered, is_long = self.render(messages, number)
            self.seen += 1
            question = next((message["content"][:60] for message in messages if message["role"] == "user"), "")
            if rendered is None and not is_long:
                self.untrained += 1
                self.first_untrained = self.first_untrained or question
            elif rendered is None:
                self.left_out.append(question)
            else:
                self.cut += is_long
                yield rendered

    def notices(self, which: str) -> Iterator[str]:
        counts = {"cut after the last answer that fits": self.cut, "left out": len(self.left_out)}
        if parts := [f"{n:,} {'is' if n == 1 else 'are'} {fate}" for fate, n in counts.items() if n]:
            yield Problem(
                f"Of {self.seen:,} {which}, {' and '.join(parts)}, for being longer than the context of "
                f"{self.row - 1:,} tokens.",
                Remedy("A larger $context keeps more."),
            )
        if self.untrained:
            yield (
                f"Of {self.seen:,} {which}, {self.untrained:,} {'is' if self.untrained == 1 else 'are'} left out for "
                f"having no token to train on, such as the one that asks {self.first_untrained!r}. Either every "
                "answer has a weight of 0, or the model's chat template leaves the answers out."
            )


def pack(conversations: Sequence[Rendered], length: int) -> Tokens:
    """Rows (count, length), by first fit in the given order. Each conversation is at most `length` tokens.

    Ids that have several columns fill as many rows, one after another.
    """
    rows: list[Tokens] = []
    free: dict[int, int] = {}  # entries left in each open row
    for ids, is_label, _ in conversations:
        row = next((row for row, left in free.items() if left >= len(ids)), len(rows))
        if row == len(rows):
            if len(free) == OPEN_ROWS:
                del free[min(free, key=free.__getitem__)]
            rows.append(np.full((length, *ids.shape[1:]), FIRST, np.uint32))  # each entry of padding is a sequence
            free[row] = length
        start, free[row] = length - free[row], free[row] - len(ids)
        rows[row][start : start + len(ids)] = ids | is_label * np.uint32(LABEL)
        rows[row][start] |= FIRST
    return np.array([row.T for row in rows], np.uint32).reshape(-1, length)
