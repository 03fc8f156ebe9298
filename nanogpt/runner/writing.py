"""Has the base model write the questions about a run's documents."""

import itertools
from collections.abc import Generator

from nanogpt.backends.events import Event, Waiting
from nanogpt.data import questions
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.errors import UserError
from nanogpt.runner.additions import read_rows, with_rows
from nanogpt.runner.answering import Answering
from nanogpt.store.record import Record


def with_more_questions(answering: Answering) -> Generator[Event, None, Record]:
    """The run's record, with the next instalment in its rows."""
    run, current, asker = answering.run, answering.current, answering.asker
    tests, rows = read_rows(run, current)
    waiting = questions.unwritten(rows + tests)
    yield Waiting(f"Writing questions: {len(waiting):,} passages to go")
    if (base := answering.speakers.get("base")) is None:
        raise UserError("The base model writes the questions, and it cannot be had. The run is untouched.")
    passages = dict(itertools.islice(waiting.items(), questions.INSTALMENT))
    template = ChatTemplate(asker.task.tokenizer)
    prompts = [questions.writer_prompt(template, *each) for each in passages.items()]
    asked = asker.questions(base, prompts, questions.QUESTION_TOKENS, variants=questions.WORDINGS)
    yield from answering.answer([asked])

    texts = iter(map(asker.task.tokenizer.decode, asked.replies(current)))
    replies = {passage: list(itertools.islice(texts, questions.WORDINGS)) for passage in passages}
    record = with_rows(run, current, *questions.with_questions(tests, rows, replies))
    answering.forget([asked])
    return record
