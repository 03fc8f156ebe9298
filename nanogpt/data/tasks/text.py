"""Running text: every token is a label, and rows are cut from one stream of documents."""

import functools
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np

from nanogpt.config.settings import Settings
from nanogpt.data.chat.packing import IGNORED
from nanogpt.data.chat.template import Segment
from nanogpt.data.corpus import Corpus, Cursor
from nanogpt.data.description import preview
from nanogpt.data.readers import Piece
from nanogpt.data.shards import joined, size_of
from nanogpt.data.split import DatasetStats, overlap, up_to, validation_tokens
from nanogpt.data.stream import Span, measured_tokens, token_stream
from nanogpt.data.tasks.task import Arrays, Measure, Prompt, Survey, Task
from nanogpt.data.tokenizer import Tokenizer, Tokens, trained_tokenizer
from nanogpt.errors import Notify, Problem, Remedy, UserError

_END_MARKERS = re.compile(r"<\|(?:endoftext|end_of_text|im_end|eot_id)\|>|</s>|<eos>")
_FAIR_BYTES_PER_TOKEN = 2.5  # below this, a BPE is tried
_TRIAL_BYTES = 300_000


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
        yield from overlap(self.stats, self.held_out, text)
        yield from _end_markers(self.stats)
        if settings.tokenizer == "gpt2" and not (settings.init_from or "tokenizer" in self.asked):
            yield from _tokenizer_fit(self.stats, self.held_out, text, bytes_per_token, measure.tokenizer.size)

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


def _end_markers(stats: DatasetStats) -> Iterator[str]:
    texts = (content for content, _ in joined(stats.pieces) if isinstance(content, str))
    for marker, count in Counter(marker for text in texts for marker in _END_MARKERS.findall(text)).most_common(1):
        yield (
            f"The text spells out {marker} ({count:,} seen). That is learnt as ordinary characters, and ends no "
            "document. If it separates documents, give each its own row or file."
        )


def _tokenizer_fit(
    stats: DatasetStats, held_out: Sequence[Span], validation: Iterable[Piece], bytes_per_token: float, size: int
) -> Iterator[str]:
    """Compares the default tokenizer with a BPE of the same size that is trained on a little of the text."""
    if bytes_per_token >= _FAIR_BYTES_PER_TOKEN or stats.has_tokens or stats.corpus.source.is_sample:
        return
    trial = trained_tokenizer(up_to(_TRIAL_BYTES, stats.training_texts(held_out, _TRIAL_BYTES), size_of), size)
    texts = list(up_to(_TRIAL_BYTES, (text for text, _ in joined(validation) if isinstance(text, str)), size_of))
    tokens = sum(len(trial.encode(text)) + 1 for text in texts)
    if tokens and (better := sum(map(size_of, texts)) / tokens) >= 1.5 * bytes_per_token:
        yield Problem(
            f"GPT-2's tokenizer suits this text badly: {bytes_per_token:.1f} bytes a token, against about "
            f"{better:.1f} with a BPE that is trained on it.",
            Remedy("Set $tokenizer to bpe to cover that much more text in the same time."),
        )
