"""Packs preference pairs into two rows at a time: the chosen conversations, and below them the rejected ones.

Both sides of a pair begin at the same place. After the longer comes a slot with the pair's number, by which its
reference is found again in later epochs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nanogpt.data.chat.packing import FIRST, SLOT, pack
from nanogpt.data.chat.template import ChatTemplate, Rendered, most_characters, within_reach
from nanogpt.data.readers.records import Message
from nanogpt.data.tokenizer import Tokens
from nanogpt.errors import Problem, Remedy

_NAMED = 3


class Pair(NamedTuple):
    number: int
    chosen: Rendered
    rejected: Rendered


def rendered_sides(template: ChatTemplate, messages: list[Message], max_tokens: int) -> list[Rendered]:
    """Only the last answer is trained on. Each side is cut to `max_tokens`, and there are none if no answer fits."""
    *asked, chosen = messages
    if within_reach(asked, max_tokens) != asked:
        return []
    sides, limit = [], most_characters(max_tokens)
    for answer in (chosen, chosen["rejected"]):
        turns = [*(each | {"weight": 0} for each in asked), answer | {"content": answer["content"][:limit]}]
        ids, is_label, size = template.render(turns)
        sides.append(Rendered(ids[:max_tokens], is_label[:max_tokens], size))
    return sides if all(side.is_label.any() for side in sides) else []


@dataclass
class PairFitter:
    """Renders pairs for rows of `row` entries, and notes those that no longer differ."""

    template: ChatTemplate
    row: int
    seen: int = 0
    left_out: list[str] = field(default_factory=list)  # their questions

    def fit(self, conversations: Iterable[list[Message]], first: int = 0) -> Iterator[Pair]:
        for number, messages in enumerate(conversations, first):
            self.seen += 1
            sides = rendered_sides(self.template, messages, self.row - 1)
            if sides and not np.array_equal(sides[0].ids, sides[1].ids):
                yield Pair(number, *sides)
            else:
                self.left_out.append(messages[-2]["content"][:60])

    def notices(self, which: str) -> Iterator[str]:
        if count := len(self.left_out):
            named = ", ".join(map(repr, self.left_out[:_NAMED])) + " and more" * (count > _NAMED)
            yield Problem(
                f"Of {self.seen:,} {which}, {count:,} {'is' if count == 1 else 'are'} left out, because the answers "
                f"differ only past the context of {self.row - 1:,} tokens: {named}.",
                Remedy("A larger $context keeps more."),
            )


def pack_pairs(pairs: Sequence[Pair], length: int) -> Tokens:
    """Rows (2 × count, length). The two sides are padded to one length, so they are packed alike."""

    def padded(side: Rendered, pair: Pair) -> Rendered:
        padding = max(len(pair.chosen.ids), len(pair.rejected.ids)) - len(side.ids)
        tail = np.array([FIRST] * padding + [FIRST | SLOT | pair.number], np.uint32)
        return Rendered(np.concatenate((side.ids, tail)), np.pad(side.is_label, (0, len(tail))), side.label_bytes)

    chosen = pack([padded(pair.chosen, pair) for pair in pairs], length)
    rejected = pack([padded(pair.rejected, pair) for pair in pairs], length)
    return np.stack((chosen, rejected), axis=1).reshape(-1, length)


def numbers_in(rows: np.ndarray) -> np.ndarray:
    """Of the pairs, in their order."""
    return rows[::2][rows[::2] & SLOT > 0] & (SLOT - 1)


def pair_at(rows: np.ndarray) -> np.ndarray:
    """For each input of the chosen rows, the index of its pair in that order. Padding goes with some pair."""
    ends = rows[::2] & SLOT > 0
    return ends.cumsum().reshape(ends.shape)[:, :-1].clip(max=ends.sum() - 1).ravel()
