"""Pairs of a better and a worse answer, for DPO. Validation and samples read the better one, as for any assistant."""

from collections.abc import Generator, Iterable, Sequence

from nanogpt.data.chat.pairs import Pair, PairFitter, pack_pairs, rendered_sides
from nanogpt.data.corpus import Corpus, Cursor, ShardBlock, shuffled
from nanogpt.data.readers.records import conversations_in
from nanogpt.data.replay import Replay
from nanogpt.data.split import MEASURED_TOKENS, ChatStats
from nanogpt.data.stream import Span, packed_stream, training_pieces
from nanogpt.data.tasks.chat import Chat, ChatSurvey
from nanogpt.data.tokenizer import Tokens
from nanogpt.errors import Remedy, UserError


class PairStats(ChatStats):
    def lengths(self) -> list[int]:
        """Of the longer side, with the pair's number."""
        pairs = (rendered_sides(self.template, messages, MEASURED_TOKENS) for messages in self.conversations)
        return [1 + max((len(side.ids) for side in sides), default=MEASURED_TOKENS) for sides in pairs]

    def fit(self, context: int, replay: Replay) -> tuple[int, Tokens, list[str]]:
        fitter = PairFitter(self.template, context + 1)
        if not (kept := list(fitter.fit(self.conversations))):
            problem = f"No pair has answers that differ within the context of {context:,} tokens."
            raise UserError(problem, Remedy("Raise $context, or shorten the prompts."))
        which = "pairs" if fitter.seen == self.total else f"pairs sampled from {self.total:,}"
        rows = pack_pairs(shuffled(kept, 0), context + 1)
        return round(len(rows) * self.total / fitter.seen), rows, list(fitter.notices(which))


class PairSurvey(ChatSurvey):
    stats_of, always_holds_out = PairStats, True


class Preferences(Chat):
    survey = PairSurvey

    def fitter(self) -> PairFitter:
        return PairFitter(self.template, self.context + 1)

    def stream(
        self, corpus: Corpus, held_out: Sequence[Span], seed: int, start: Cursor
    ) -> Generator[tuple[Cursor, Tokens], None, None]:
        def render(block: ShardBlock) -> Iterable[Pair]:
            conversations = conversations_in(training_pieces(corpus, block, held_out))
            return self.fitter().fit(conversations, first=sum(corpus.shard(0).rows[: block.number]))

        row = self.context + 1
        return packed_stream(corpus, seed, 2 * row, start, render, lambda pairs, _: pack_pairs(pairs, row))
