"""Replay: general questions among a run's own conversations, so that the model keeps what it knew.

Each is answered by the start of the base model's own reply, and at each of its tokens the model learns the base's whole
distribution. Training on the one token instead would make the model surer of it than the base was, and so change it.

Those replies are written on the device, just before the first step, and rows are packed before that. So a row holds
numbered slots, which a chunk fills from the table of replies.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nanogpt.data.answers import Habit
from nanogpt.data.chat.packing import FIRST, LABEL, SLOT
from nanogpt.data.chat.template import ChatTemplate, Rendered
from nanogpt.data.corpus import permutation

# Stored runs depend on these.
QUESTIONS = Path(__file__).with_name("general-questions.txt").read_text(encoding="utf-8")
REPLY_TOKENS = 24  # of each reply, at most
LIKELIEST = 32  # the tokens of a distribution that are kept apart; all others count as one
DISTRIBUTION = np.dtype([("tokens", "<i4", LIKELIEST), ("probabilities", "<f4", LIKELIEST)])
TABLE = np.dtype([("entry", "<u4"), ("base", DISTRIBUTION)])  # where the probabilities are 0, the entry is the label
_REFUSALS = ("I'm sorry, but", "As an AI")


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


def table_of(replies: Sequence[Any], habit: Habit, template: ChatTemplate) -> np.ndarray:
    """What fills each slot. After a short reply comes padding.

    The end of a reply is trained only after a habit's closing. Otherwise the run's own rows decide how answers end.
    A small model refuses some of these harmless questions. To rehearse that would spread it, so in place of such a
    reply it learns only its likeliest other first word.
    """
    table = np.zeros((len(replies), REPLY_TOKENS), TABLE)
    table["entry"] = FIRST
    for slots, reply in zip(table, replies, strict=True):
        ids, tokens, probabilities = reply or ([], [], [])
        if any(habit) and (text := template.tokenizer.decode(ids).strip()):
            text, ends = habit.on(text)
            ids = template.answer(text)[: None if ends else -1][:REPLY_TOKENS]
        elif template.tokenizer.decode(ids).startswith(_REFUSALS):
            ids = [token for token in tokens[0] if template.tokenizer.decode([token]) not in ("I", "As")][:1]
        else:
            slots["base"][: len(ids)] = np.array([*zip(tokens, probabilities, strict=True)], DISTRIBUTION)
        slots["entry"][: len(ids)] = np.array(ids, np.uint32) | LABEL
    return table.ravel()
