"""Conversations as rows of packed tokens: measured for a new run, and as its endless stream."""

import functools
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from nanogpt.data.chat_template import ChatTemplate, Rendered
from nanogpt.data.corpus import Corpus, ShardBlock
from nanogpt.data.order import WINDOW_BLOCKS, Cursor, permutation, shuffled, windows
from nanogpt.data.packing import pack
from nanogpt.data.readers import Piece
from nanogpt.data.readers.records import Conversation, Message
from nanogpt.data.stream import Span, training_pieces
from nanogpt.data.tokenizer import Tokens
from nanogpt.errors import Problem, Remedy


def conversations_in(pieces: Iterable[Piece]) -> Iterator[list[Message]]:
    return (piece.content.messages for piece in pieces if isinstance(piece.content, Conversation))


@dataclass
class Fitter:
    """Renders conversations to at most `row` tokens, and counts those that were longer or teach nothing."""

    template: ChatTemplate
    row: int
    seen: int = 0
    cut: int = 0
    left_out: int = 0
    untrained: int = 0
    first_untrained: str = ""  # its first question

    def fit(self, conversations: Iterable[list[Message]]) -> Iterator[Rendered]:
        for messages in conversations:
            rendered, is_long = self.template.render_within(messages, self.row)
            self.seen += 1
            if rendered is None and not is_long:
                self.untrained += 1
                question = next((message["content"] for message in messages if message["role"] == "user"), "")
                self.first_untrained = self.first_untrained or question[:60]
            elif rendered is None:
                self.left_out += 1
            else:
                self.cut += is_long
                yield rendered

    def notices(self, which: str) -> Iterator[str]:
        counts = {"cut after the last answer that fits": self.cut, "left out": self.left_out}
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


def chat_stream(
    corpus: Corpus, template: ChatTemplate, held_out: Sequence[Span], seed: int, row: int, start: Cursor
) -> Generator[tuple[Cursor, Tokens], None, None]:
    """As `token_stream`. A window's conversations are shuffled and packed into whole rows, and the rows shuffled."""

    @functools.lru_cache(maxsize=WINDOW_BLOCKS)  # a small corpus is a single window, repeated each epoch
    def conversations(block: ShardBlock) -> list[Rendered]:
        return list(Fitter(template, row).fit(conversations_in(training_pieces(corpus, block, held_out))))

    skip = start.offset
    with ThreadPoolExecutor(WINDOW_BLOCKS) as pool:
        for cursor, blocks in windows(corpus, seed, start):
            list(pool.map(corpus.shard, {block.shard for block in blocks}))  # each footer once, not once a block
            key = (seed, *cursor[:3])
            rows = pack(shuffled([each for block in pool.map(conversations, blocks) for each in block], *key), row)
            yield cursor._replace(offset=skip), rows[permutation(len(rows), *key, 1)].ravel()[skip:]
            skip = 0
