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
from nanogpt.errors import Remedy, UserError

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
    def _fitted(self) -> list[tuple[Rendered | None, bool]]:
        return [self.template.render_within(messages, _MEASURED_TOKENS) for messages in self.conversations]

    def lengths(self) -> list[int]:
        """In tokens, up to one more than `_MEASURED_TOKENS`. One that is not trained on has none."""
        return [_MEASURED_TOKENS + 1 if is_cut else len(each.ids) if each else 0 for each, is_cut in self._fitted]

    def fit(self, context: int) -> tuple[int, list[str]]:
        """The rows in an epoch, and a notice of the conversations that are too long."""
        row = context + 1
        whole = {n: each for n, (each, cut) in enumerate(self._fitted) if each and not cut and len(each.ids) <= row}
        fitter = Fitter(self.template, row, seen=len(whole))
        kept = [*whole.values(), *fitter.fit(each for n, each in enumerate(self.conversations) if n not in whole)]
        if fitter.untrained == fitter.seen:
            raise UserError(" ".join(fitter.notices("conversations")))
        if not kept:
            shortest = min(filter(None, self.lengths()))
            raise UserError(
                f"No conversation fits the context of {context:,} tokens: the shortest has at least "
                f"{max(row + 1, shortest):,}, with any system prompt.",
                Remedy("Raise $context, or shorten them."),
            )
        which = "conversations" if fitter.seen == self.total else f"conversations sampled from about {self.total:,}"
        return round(len(pack(shuffled(kept, 0), row)) * self.total / fitter.seen), list(fitter.notices(which))
