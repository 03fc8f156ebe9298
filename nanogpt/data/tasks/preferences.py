"""Pairs of a better and a worse answer, for DPO. Validation and samples read the better one, as for any assistant.

Rows come two at a time: chosen conversations, and at the same places below them the rejected ones. After the longer
side of a pair comes a slot with the pair's number, by which its reference is found again in later epochs.
"""

from collections.abc import Iterator

import numpy as np

from nanogpt.data.chat.packing import FIRST, SLOT, Fitter
from nanogpt.data.chat.template import ChatTemplate, Rendered, most_characters, within_reach
from nanogpt.data.readers.records import Message
from nanogpt.data.tasks.chat import Chat, ChatSurvey
from nanogpt.errors import Problem, Remedy


def sides_of(template: ChatTemplate, messages: list[Message], max_tokens: int) -> list[Rendered]:
    """Only the last answer is trained on. Both are cut to `max_tokens`, and there are none if they then agree."""
    asked, sides = [each | {"weight": 0} for each in messages[:-1]], []
    for answer in (messages[-1], messages[-1]["rejected"]) if within_reach(asked, max_tokens) == asked else ():
        whole = template.render([*asked, answer | {"content": answer["content"][: most_characters(max_tokens)]}])
        sides.append(whole._replace(ids=whole.ids[:max_tokens], is_label=whole.is_label[:max_tokens]))
    differ = sides and not np.array_equal(sides[0].ids, sides[1].ids)
    return sides if differ and all(side.is_label.any() for side in sides) else []


class PairFitter(Fitter):
    sides = 2

    def render(self, messages: list[Message], number: int = 0) -> tuple[Rendered | None, bool]:
        """With a column for each side."""
        if not (sides := sides_of(self.template, messages, self.row - 1)):
            return None, True
        ids = np.full((max(len(side.ids) for side in sides) + 1, 2), FIRST, np.uint32)
        ids[-1], is_label = FIRST | SLOT | number, np.zeros(ids.shape, bool)
        for column, side in enumerate(sides):
            ids[: len(side.ids), column], is_label[: len(side.ids), column] = side.ids, side.is_label
        return Rendered(ids, is_label, 0), len(ids) == self.row

    def notices(self, which: str) -> Iterator[str]:
        if count := len(self.left_out):
            yield Problem(
                f"Of {self.seen:,} {which}, {count:,} {'is' if count == 1 else 'are'} left out, because the answers "
                f"differ only past the context of {self.row - 1:,} tokens: {str(self.left_out[:3])[1:-1]}.",
                Remedy("A larger $context keeps more."),
            )


class PairSurvey(ChatSurvey):
    fitter, always_holds_out = PairFitter, True


class Preferences(Chat):
    survey = PairSurvey
