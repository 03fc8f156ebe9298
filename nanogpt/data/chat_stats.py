"""Measures a new run's conversations, from a seeded sample of them."""

from collections.abc import Sequence
from functools import cached_property

from nanogpt.data.chat_stream import Fitter, conversations_in
from nanogpt.data.chat_template import ChatTemplate, Rendered
from nanogpt.data.order import shuffled
from nanogpt.data.packing import pack
from nanogpt.data.readers.records import LONG_CONVERSATION, Message
from nanogpt.data.split import DatasetStats
from nanogpt.data.stream import Span, without
from nanogpt.errors import UserError

MEASURED = 5000  # conversations, at most
_MEASURED_CHARACTERS = 4 * 10**6
_MEASURED_MESSAGES = 20_000
_MEASURED_TOKENS = 2049  # a row of the largest context that a run gets by default


class ChatStats:
    def __init__(self, stats: DatasetStats, held_out: Sequence[Span], template: ChatTemplate) -> None:
        self.template = template
        pieces = [piece for block, pieces in stats.sample.items() for piece in without(held_out, block, pieces)]
        pieces = [piece for piece in pieces if len(piece.content)]
        if not pieces:
            raise UserError(
                f"{stats.corpus.source.name} has too few conversations: none is left once some are set aside to "
                "validate on. Give at least two; a habit takes about 150."
            )
        characters = sum(min(len(piece.content), LONG_CONVERSATION) for piece in pieces)
        count = min(MEASURED, max(1, len(pieces) * _MEASURED_CHARACTERS // characters))
        self.conversations: list[list[Message]] = []
        seen = 0
        for messages in conversations_in(shuffled(pieces, 0)[:count]):
            self.conversations.append(messages)
            if (seen := seen + min(len(messages), _MEASURED_TOKENS)) >= _MEASURED_MESSAGES:
                break
        self.total = round(stats.scale * len(pieces))  # to train on

    @cached_property
    def _whole(self) -> list[Rendered | None]:
        """None for one that is over `_MEASURED_TOKENS`."""
        fitted = (self.template.render_within(messages, _MEASURED_TOKENS) for messages in self.conversations)
        return [None if is_cut else rendered for rendered, is_cut in fitted]

    def lengths(self) -> list[int]:
        """In tokens, up to one more than `_MEASURED_TOKENS`."""
        return [len(each.ids) if each else _MEASURED_TOKENS + 1 for each in self._whole]

    def fit(self, context: int) -> tuple[int, list[str]]:
        """The rows in an epoch, and a notice of the conversations that are too long."""
        row = context + 1
        whole = {n: each for n, each in enumerate(self._whole) if each and len(each.ids) <= row}
        fitter = Fitter(self.template, row, seen=len(whole))
        kept = [*whole.values(), *fitter.fit(each for n, each in enumerate(self.conversations) if n not in whole)]
        if not kept:
            raise UserError(
                f"No conversation fits the context of {context:,} tokens: the shortest has at least "
                f"{max(row + 1, min(self.lengths())):,}, with any system prompt. Raise context, or shorten them."
            )
        if not any(each.is_label.any() for each in kept):
            raise UserError("The model's chat template leaves the answers out. Choose another model.")
        which = "conversations" if fitter.seen == self.total else f"conversations sampled from about {self.total:,}"
        return round(len(pack(shuffled(kept, 0), row)) * self.total / fitter.seen), list(fitter.notices(which))
