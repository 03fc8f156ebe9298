"""Running text: every token is a label, and rows are cut from one stream of documents."""

import functools
from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np

from nanogpt.config.settings import Settings
from nanogpt.data import advice
from nanogpt.data.chat.packing import IGNORED
from nanogpt.data.chat.template import Segment
from nanogpt.data.corpus import Corpus, Cursor
from nanogpt.data.description import preview
from nanogpt.data.readers import Piece
from nanogpt.data.split import validation_tokens
from nanogpt.data.stream import Span, measured_tokens, token_stream
from nanogpt.data.tasks.task import Arrays, Measure, Prompt, Survey, Task
from nanogpt.data.tokenizer import Tokenizer, Tokens
from nanogpt.errors import Notify, Remedy, UserError


class TextSurvey(Survey):
    has_examples = False

    @functools.cached_property
    def validation_rows(self) -> tuple[Span, ...]:
        return () if self.validation else self.stats.hold_out(self.settings.val_share)

    def measure(self, settings: Settings, tokenizer: Tokenizer | None) -> Measure:
        if settings.system_prompt:
            problem = f"A system prompt is for conversations, and {self.stats.corpus.source.name} reads as text."
            raise UserError(problem, Remedy("Leave out $system_prompt."))
        name, chosen = (settings.tokenizer, tokenizer) if tokenizer else self._new_tokenizer(settings)
        count = functools.cache(functools.partial(self.stats.training_tokens, chosen, self.held_out))
        return Measure(name, chosen, lambda _: count(exact=False), lambda _: count(exact=self.stats.scale > 1))

    def notices(self, measure: Measure, settings: Settings, text: list[Piece], bytes_per_token: float) -> Iterator[str]:
        yield from advice.overlap(self.stats, self.held_out, text)
        yield from advice.end_markers(self.stats)
        if settings.tokenizer == "gpt2" and not (settings.init_from or "tokenizer" in self.asked):
            yield from advice.tokenizer_fit(self.stats, self.held_out, text, bytes_per_token, measure.tokenizer.size)

    def preview(self, measure: Measure) -> list[Segment]:
        return [Segment(preview(self.stats.pieces), is_trained=True)]


class Text(Task):
    survey, takes_messages, is_packed = TextSurvey, False, False

    def stream(
        self, corpus: Corpus, held_out: Sequence[Span], seed: int, start: Cursor
    ) -> Generator[tuple[Cursor, Tokens], None, None]:
        return token_stream(corpus, self.tokenizer, held_out, seed, self.context + 1, start)

    def validation(self, text: Iterable[Piece], notify: Notify = lambda _: None) -> tuple[Arrays, float]:
        tokens, bytes_per_token = validation_tokens(text, self.tokenizer)
        return {"tokens": tokens}, bytes_per_token

    def validation_rows(self, arrays: Arrays) -> np.ndarray:
        return rows_of(arrays["tokens"], self.context)

    def validation_text(self, arrays: Arrays) -> Iterator[Piece]:
        tokens = arrays["tokens"][1:]
        for document in np.split(tokens, np.flatnonzero(tokens == self.tokenizer.end_of_text) + 1):
            yield Piece(document, self.tokenizer.ends_document(document))

    def rows_to_score(self, text: Iterable[Piece], multiple: int, notify: Notify) -> Iterator[tuple[np.ndarray, float]]:
        buffer, size, group = self.tokenizer.separator[-1:], 0, multiple * self.context
        for tokens, token_bytes in measured_tokens(text, self.tokenizer):
            buffer, size = np.concatenate((buffer, tokens)), size + token_bytes
            if whole := (len(buffer) - 1) // group * group:
                yield rows_of(buffer[: whole + 1], self.context), size
                buffer, size = buffer[whole:], 0
        yield rows_of(buffer, self.context), size

    def sample_prompt(self, asked: str | None, arrays: Arrays) -> Prompt:
        return text_prompt(self.tokenizer, Settings.model_fields["sample_prompt"].default if asked is None else asked)


def text_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    ids = tokenizer.prompt(text)
    return Prompt(ids, tokenizer.stop_ids, tokenizer.size, functools.partial(tokenizer.continuation, ids), text)


def rows_of(tokens: Tokens, context: int) -> np.ndarray:
    """Rows of context + 1 in which every token but the first is a label once."""
    count = -(-(len(tokens) - 1) // context)
    padded = np.full(count * context + 1, IGNORED, np.int64)
    padded[: len(tokens)] = tokens
    return padded[context * np.arange(count)[:, None] + np.arange(context + 1)]
