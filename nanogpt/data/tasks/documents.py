"""Questions about documents, each answered by its passage. Once they are written they train as any conversations do."""

from collections.abc import Iterator

from nanogpt.config.settings import Settings
from nanogpt.data.chat.template import Segment
from nanogpt.data.readers.records import Piece, conversations_in
from nanogpt.data.tasks.chat import Chat, ChatSurvey
from nanogpt.data.tasks.task import Measure


class DocumentSurvey(ChatSurvey):
    """It sees the drafts, before the model has written any question."""

    bar_to_replay = None

    def notices(self, measure: Measure, settings: Settings, text: list[Piece], bytes_per_token: float) -> Iterator[str]:
        yield f"The model first writes questions about {measure.passages:,} passages, and then learns to answer them."

    def preview(self, measure: Measure) -> list[Segment]:
        answer = next(conversations_in(self.stats.corpus.pieces()))[-1]
        return [Segment("Asked about this, it replies:\n", False), Segment(answer["content"], True)]


class Documents(Chat):
    survey = DocumentSurvey
