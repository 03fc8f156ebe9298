"""Questions about documents, each answered by its passage. Once they are written they train as any conversations do."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from nanogpt.config.settings import Settings
from nanogpt.data.chat.template import Segment
from nanogpt.data.questions import TEST_ROW, unwritten
from nanogpt.data.readers.records import Piece, conversations_in
from nanogpt.data.split import ValidationRows, first_rows
from nanogpt.data.tasks.chat import Chat, ChatSurvey
from nanogpt.data.tasks.task import Measure
from nanogpt.data.tokenizer import Tokenizer


class DocumentSurvey(ChatSurvey):
    """It sees the rows before the model has written their questions."""

    bar_to_replay = None

    @functools.cached_property
    def _drawn(self) -> ValidationRows | None:
        tests = sum(row[-1]["unwritten"] == TEST_ROW for row in conversations_in(self.stats.corpus.pieces()))
        return None if self.validation else ValidationRows(first_rows(self.stats.corpus, tests), True, self.stats.rows)

    def measure(self, settings: Settings, tokenizer: Tokenizer | None) -> Measure:
        passages = len(unwritten(conversations_in(self.stats.corpus.pieces())))
        return replace(super().measure(settings, tokenizer), passages=passages, has_labels=False)

    def notices(self, measure: Measure, settings: Settings, text: list[Piece], bytes_per_token: float) -> Iterator[str]:
        yield (
            f"The model first writes questions about each of {measure.passages:,} passages, and then learns to answer "
            "them with the passage, word for word."
        )

    def preview(self, measure: Measure) -> list[Segment]:
        answer = next(conversations_in(self.stats.corpus.pieces()))[-1]
        return [Segment(f"A question about {answer['source']}\n", False), Segment(answer["content"], True)]


class Documents(Chat):
    survey = DocumentSurvey
