"""Conversations: only the assistant's tokens are labels, and rows are packed with whole conversations."""

import functools
import itertools
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from nanogpt.config.settings import Settings
from nanogpt.data.answers import Example, labels_of, other_habit
from nanogpt.data.chat.packing import Fitter, pack
from nanogpt.data.chat.prefix_tree import PrefixTree
from nanogpt.data.chat.prompts import (
    TURN_TOKENS,
    shared_system_prompt,
    with_fitting_prompt,
    with_plain_template,
    with_system_prompt,
)
from nanogpt.data.chat.template import ChatTemplate, Segment
from nanogpt.data.chat.thoughts import without_empty_thought
from nanogpt.data.corpus import Corpus, Cursor
from nanogpt.data.description import chat_preview
from nanogpt.data.earlier_rules import stored_template
from nanogpt.data.questions import unwritten
from nanogpt.data.readers import Piece
from nanogpt.data.readers.records import Conversation, Message, conversations_in
from nanogpt.data.replay import QUESTIONS, Replay
from nanogpt.data.split import MAX_VALIDATION_TOKENS, MEASURED, ChatStats, ValidationRows, overlap, validation_rows
from nanogpt.data.stream import Span, chat_stream
from nanogpt.data.tasks.task import Arrays, Measure, Prompt, Survey, Task
from nanogpt.data.tokenizer import Tokenizer, Tokens
from nanogpt.errors import Notify, Problem, Remedy, UserError

_SHOWN_CHARACTERS = 300  # of a sample's question
_ROWS_FOR_SHARE = 128
TEST_SHARE = 0.1
SMALL_SHEET = 100  # conversations


class ChatSurvey(Survey):
    has_examples = True
    fitter: ClassVar[type[Fitter]] = Fitter
    always_holds_out: ClassVar[bool] = False  # even of a small sheet

    @functools.cached_property
    def _drawn(self) -> ValidationRows | None:
        share, seed, is_asked = self.settings.val_share, self.settings.seed, "val_share" in self.asked
        if self.always_holds_out and not is_asked:
            share, is_asked = TEST_SHARE, True
        return None if self.validation else validation_rows(self.stats, share, seed, is_asked=is_asked)

    @property
    def validation_rows(self) -> tuple[Span, ...]:
        return self._drawn.rows if self._drawn else ()

    @property
    def held_out(self) -> tuple[Span, ...]:
        return self._drawn.rows if self._drawn and self._drawn.are_held_out else ()

    @functools.cached_property
    def _examples(self) -> list[Example]:
        return [Example.of(messages) for messages in itertools.islice(conversations_in(self.stats.pieces), MEASURED)]

    @property
    def is_small_sheet(self) -> bool:
        return len(self._examples) < SMALL_SHEET

    @functools.cached_property
    def bar_to_replay(self) -> str | None:
        return None if labels_of(self._examples) else other_habit(self._examples, QUESTIONS)

    def measure(self, settings: Settings, tokenizer: Tokenizer | None) -> Measure:
        name = settings.tokenizer
        if tokenizer is None:
            if "vocab_size" in self.asked:  # that size counts the turn tokens
                settings = settings.model_copy(update={"vocab_size": max(257, settings.vocab_size - len(TURN_TOKENS))})
            name, tokenizer = self._new_tokenizer(settings)
        tokenizer = with_fitting_prompt(Chat.fitted(tokenizer), conversations_in(self.stats.pieces))
        prompt = self.asked["system_prompt"] if "system_prompt" in self.asked else self._shared_system_prompt()
        chat = ChatStats(self.stats, self.held_out, ChatTemplate(with_system_prompt(tokenizer, prompt)), self.fitter)

        @functools.cache
        def fit(context: int) -> tuple[int, Tokens]:
            count, rows, notices = chat.fit(context, Replay(chat.template, settings.replay_share, context + 1))
            for notice in notices:
                self.notify(notice)
            return count, rows

        def tokens(context: int) -> int:
            return fit(context)[0] * (context + 1)

        def computed_share(context: int, in_step: int) -> float:
            rows = fit(context)[1][:_ROWS_FOR_SHARE]
            nodes = sum(len(PrefixTree.of(rows[n : n + in_step]).places) for n in range(0, len(rows), in_step))
            return max(0.01, round(nodes / (len(rows) * context), 2))

        is_documents = self.stats.corpus.source.objective == "documents"
        passages = len(unwritten(list(conversations_in(self.stats.corpus.pieces())))) if is_documents else 0
        examples = chat.total, chat.lengths(), prompt, bool(labels_of(self._examples)), computed_share, passages
        return Measure(name, tokenizer, tokens, tokens, *examples)

    def _shared_system_prompt(self) -> str | None:
        pieces = self.stats.corpus.pieces() if self.stats.corpus.copy else self.stats.pieces
        return shared_system_prompt(conversations_in(pieces), self.parent.system_prompt if self.parent else None)

    def notices(self, measure: Measure, settings: Settings, text: list[Piece], bytes_per_token: float) -> Iterator[str]:
        if self.validation_rows == self.held_out:
            yield from overlap(self.stats, self.held_out, text)
        if self._drawn:
            yield self._drawn.notice
        if settings.init_from and settings.sides == 1 and "replay" not in self.asked and self.bar_to_replay:
            yield Problem(
                f"Nearly every answer has {self.bar_to_replay} in it. General questions are not mixed in, since they "
                "would teach the model to answer otherwise, so it may forget some of what it knew.",
                Remedy("To mix them in all the same, set $replay to 0.2."),
            )

    def preview(self, measure: Measure) -> list[Segment]:
        template = ChatTemplate(with_system_prompt(measure.tokenizer, measure.system_prompt))
        return chat_preview(self.stats.pieces, template)


class Chat(Task):
    survey: ClassVar[type[ChatSurvey]] = ChatSurvey
    takes_messages = is_packed = True

    @classmethod
    def fitted(cls, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer if tokenizer.chat_template else with_plain_template(tokenizer)

    @classmethod
    def stop_ids(cls, tokenizer: Tokenizer) -> set[int]:
        return ChatTemplate(tokenizer).stop_ids()

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return stored_template(with_system_prompt(self.tokenizer, self.system_prompt), self.rules)

    @functools.cached_property
    def replay(self) -> Replay:
        return Replay(self.template, self.replay_share, self.context + 1)

    def stream(
        self, corpus: Corpus, held_out: Sequence[Span], seed: int, start: Cursor
    ) -> Generator[tuple[Cursor, Tokens], None, None]:
        return chat_stream(
            corpus, self.template, held_out, seed, self.context + 1, start, self.replay, self.survey.fitter
        )

    def validation(self, text: Iterable[Piece], notify: Notify = lambda _: None) -> tuple[Arrays, float]:
        """Packed rows, and the conversations in them as JSON: samples and other models' scores need the text."""
        fitter, kept, rendered, tokens = Fitter(self.template, self.context + 1), [], [], 0
        for messages in conversations_in(text):
            for each in fitter.fit([messages]):
                kept.append(messages)
                rendered.append(each)
                tokens += len(each.ids)
            if tokens >= MAX_VALIDATION_TOKENS:
                break
        if not (labels := sum(int(each.is_label.sum()) for each in rendered)):
            problem = f"No conversation to validate on fits the context of {self.context:,} tokens."
            raise UserError(problem, Remedy("Raise $context or $val_share, or give $val_data."))
        for notice in fitter.notices("conversations to validate on"):
            notify(notice)
        as_json = np.frombuffer(json.dumps(kept, ensure_ascii=False).encode(), np.uint8)
        size = sum(each.label_bytes for each in rendered)
        return {"rows": pack(rendered, fitter.row), "conversations": as_json}, size / labels

    def validation_rows(self, arrays: Arrays) -> np.ndarray:
        return arrays["rows"].astype(np.int64)

    def validation_text(self, arrays: Arrays) -> list[Piece]:
        return [Piece(Conversation.of(messages), True) for messages in json.loads(arrays["conversations"].tobytes())]

    def rows_to_score(self, text: Iterable[Piece], multiple: int, notify: Notify) -> Iterator[tuple[np.ndarray, float]]:
        fitter = Fitter(self.template, self.context + 1)
        remaining = fitter.fit(conversations_in(text))
        while group := list(itertools.islice(remaining, 1024)):
            yield pack(group, fitter.row).astype(np.int64), sum(each.label_bytes for each in group)
        for notice in fitter.notices("conversations to score"):
            notify(notice)

    def sample_prompt(self, asked: str | None, arrays: Arrays) -> Prompt:
        """The user's own question, or else the conversation to validate on that reaches its first answer soonest."""
        if asked is not None:
            return chat_prompt(self.template, [{"role": "user", "content": asked}])
        openings = (
            messages[: next(n for n, message in enumerate(messages) if n and message["role"] == "assistant")]
            for messages in conversations_in(self.validation_text(arrays))
        )
        return chat_prompt(self.template, min(openings, key=lambda each: sum(len(one["content"]) for one in each)))


def chat_prompt(template: ChatTemplate, messages: Sequence[Message]) -> Prompt:
    """For the assistant's next answer."""
    ids, question = template.prompt(messages), messages[-1]["content"]

    def decode(answer: Iterable[int]) -> Iterator[str]:
        return without_empty_thought(template.tokenizer.continuation(ids, answer), is_open=template.is_open)

    shown = f"{question[:_SHOWN_CHARACTERS]}{' …' * (len(question) > _SHOWN_CHARACTERS)}\n\n"
    return Prompt(ids, template.stop_ids(), template.tokenizer.size, decode, shown)
