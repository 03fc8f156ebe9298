"""Replay: general questions among a run's own conversations, so that the model keeps what it knew.

Each is answered by the start of the base model's own reply. Those replies are written on the device, just before the
first step, and rows are packed before that. So a row holds numbered slots, which a chunk fills from the table of
replies.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nanogpt.data.answers import Habit
from nanogpt.data.chat.packing import FIRST, LABEL
from nanogpt.data.chat.template import ChatTemplate, Rendered
from nanogpt.data.corpus import permutation
from nanogpt.data.tokenizer import Tokens

# Stored runs depend on these three.
QUESTIONS = Path(__file__).with_name("general-questions.txt").read_text(encoding="utf-8")
REPLY_TOKENS = 24  # of each reply, at most
SLOT = 1 << 29  # flags the index of an entry of the table, in place of a token id


class Replay:
    def __init__(self, template: ChatTemplate, share: float, row: int) -> None:
        """`share` of all conversations are general ones. A question that does not fit a `row` is left out."""
        prompts = (template.prompt([{"role": "user", "content": each}]) for each in QUESTIONS.splitlines() if share)
        self.share, self.prompts = share, [ids for ids in prompts if len(ids) + REPLY_TOKENS <= row]

    def mixed_into(self, own: Sequence[Rendered], *key: int) -> list[Rendered]:
        """`own` in its order, with general conversations evenly in between. `key` seeds which they are."""
        if not self.prompts:
            return list(own)
        numbers, mixed = itertools.cycle(permutation(len(self.prompts), *key).tolist()), []
        for count, conversation in enumerate(own, 1):
            mixed.append(conversation)
            while len(mixed) < round(count / (1 - self.share)):
                mixed.append(self._with_slots(next(numbers)))
        return mixed

    def _with_slots(self, number: int) -> Rendered:
        slots = SLOT | np.arange(number * REPLY_TOKENS, (number + 1) * REPLY_TOKENS)
        ids = np.concatenate((self.prompts[number], slots)).astype(np.uint32)
        return Rendered(ids, ids >= SLOT, label_bytes=0)


def table_of(replies: Sequence[list[int]], habit: Habit, template: ChatTemplate) -> Tokens:
    """The entry of a row for each slot. After a short reply comes padding.

    The end of a reply is trained only after a habit's closing. Otherwise the run's own rows decide how answers end.
    """
    table = np.full((len(replies), REPLY_TOKENS), FIRST, np.uint32)
    for entries, reply in zip(table, replies, strict=True):
        ids = reply
        if any(habit) and (text := template.tokenizer.decode(reply).strip()):
            text, ends = habit.on(text)
            ids = template.answer(text)[: None if ends else -1][:REPLY_TOKENS]
        entries[: len(ids)] = np.array(ids, np.uint32) | LABEL
    return table.ravel()


def fill_slots(rows: Tokens, table: Tokens) -> None:
    is_slot = rows & SLOT > 0
    rows[is_slot] = table[rows[is_slot] & (SLOT - 1)]
