"""Turns documents into rows: a question, and for its answer the passage that it asks about, word for word.

A passage has a fixed number of rows. At first each asks with a few of the passage's own words, so a run can be planned
before any model has run. Then the base model writes questions, and those that pass the checks take their places.

An answer has more keys than its text. `source` says where it stands. `unwritten` numbers a row that still waits for
the model, and `before` is then what its passage follows. `short` is the model's own short answer, in a test row.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from nanogpt.config.settings import SAMPLE
from nanogpt.data.answers import plain
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.passages import Index, Passage, holds, passages_of, words
from nanogpt.data.readers import ReadOptions
from nanogpt.data.readers.records import Conversation, Message, Piece
from nanogpt.data.resolve import absolute, check_files, is_on_hub, keep_source, local_files, read_files
from nanogpt.data.selection import printable, some
from nanogpt.data.shards import joined
from nanogpt.data.source import Source
from nanogpt.data.split import MOST_ROWS, up_to
from nanogpt.errors import Remedy, UserError
from nanogpt.units import size

ROWS_PER_PASSAGE = 12  # to train on
WORDINGS, QUESTION_TOKENS = 10, 32  # that the model writes for each passage, and the most that each takes
PROMPT_TOKENS = 200  # about, for estimates
INSTALMENT = 250  # passages. Their questions are then saved in the run, so that a wiped disk loses little.
TEST_ROW = 0  # the number of the row that is held out
MAX_BYTES = 2 * 10**6  # of text, or about 700 pages

_TASK = "Write one quiz question about each text, and then its short answer.\n\n"
_SHOTS = (  # a text and its answer, in turn
    "The ferry to Holm Island has run since 1962. It leaves Pier 4 every hour.",
    "Where does the ferry to Holm Island leave from? Pier 4",
    "Staff get 25 days of paid leave a year, which their team lead must approve.",
    "Who must approve paid leave? their team lead",
    "The X2 pump weighs 14 kg, and its filter is changed every six months.",
    "How often is the filter of the X2 pump changed? every six months",
)
_REFERS_BACK = re.compile(r"(It|Its|They|Their|This|These|He|His|She|Her)\b")
_QUESTION = re.compile(r"(.+?[?？؟])\s*(.*)")

Rows = list[list[Message]]


def read_passages(paths: Sequence[Path], reading: ReadOptions) -> Iterator[tuple[str, Passage]]:
    """Each with its place."""
    left = MAX_BYTES
    for path in paths:
        pieces = list(up_to(left, read_files([path], reading), lambda piece: len(piece.content)))
        if (left := left - sum(len(piece.content) for piece in pieces)) <= 0:
            raise UserError(f"The documents have over {size(MAX_BYTES)} of text. Give those that matter most.")
        if any(isinstance(piece.content, Conversation | np.ndarray) for piece in pieces):
            raise UserError(f"{path.name} holds no document.", Remedy("For examples, leave out $objective."))
        documents = [str(piece.content) for piece in joined(pieces)]
        for number, document in enumerate(documents, 1):
            name = printable(path.name) + f", text {number}" * (len(documents) > 1)
            yield from ((f"{name}, paragraph {each.paragraph}", each) for each in passages_of(document))


def resolve_documents(name: str, uploads: Sequence[Path], reading: ReadOptions, copy: Path) -> Source:
    """The run keeps its rows, which will be no copy of the files."""
    if not uploads and (name == SAMPLE or is_on_hub(name)):
        raise UserError("Questions are written only about your own files.", Remedy("Give a file or a folder as $data."))
    check_files(uploads)
    tests, rows = draft_rows(read_passages(uploads or local_files(name, reading), reading))
    name = printable(f"upload: {some(uploads)}") if uploads else absolute(name)
    return keep_source(name, (Piece(Conversation.of(row), True) for row in tests + rows), copy)


def draft_rows(passages: Iterable[tuple[str, Passage]], known: Iterable[str] = ()) -> tuple[Rows, Rows]:
    """Those to test on, and those to train on. A passage that is `known` or repeated is left out."""
    seen, new = set(known), []
    for source, passage in passages:
        if passage.text not in seen:
            seen.add(passage.text)
            new.append((source, passage))

    def row(source: str, passage: Passage, number: int) -> list[Message]:
        answer = {"role": "assistant", "content": passage.text, "source": source}
        asked = {"role": "user", "content": _keywords(passage.text, number)}
        return [asked, answer | {"unwritten": number, "before": passage.before}]

    tests = [row(*each, TEST_ROW) for each in new[:: -(-len(new) // MOST_ROWS) or 1]]
    return tests, [row(*each, number) for each in new for number in range(1, ROWS_PER_PASSAGE + 1)]


def _keywords(text: str, number: int) -> str:
    """Most of the words in a stretch of the text. People's questions borrow from any part of it."""
    random, tokens = np.random.RandomState([xxhash.xxh32_intdigest(text.encode()), number]), text.split()
    space = " " if len(tokens) > len(text) / 20 else ""  # Chinese and Japanese have none
    tokens, length = tokens if space else list(text), random.randint(6, 13)
    start = max(0, min(random.randint(-3, len(tokens)), len(tokens) - length))
    kept = [token for token in tokens[start : start + length] if random.rand() > 0.25] or tokens[:1]
    return space.join(kept).strip(",.;:") + "?"


def unwritten(rows: Iterable[list[Message]]) -> dict[str, str]:
    """The passages that wait for questions, each with what it follows."""
    return {row[-1]["content"]: row[-1]["before"] for row in rows if "unwritten" in row[-1]}


def passages_in(rows: Iterable[list[Message]]) -> list[str]:
    return sorted({row[-1]["content"] for row in rows if "source" in row[-1]})


def as_table(rows: Iterable[list[Message]]) -> list[dict[str, str]]:
    """In the order of their sources."""
    written = ((row[-2]["content"], row[-1]) for row in rows if "unwritten" not in row[-1])
    cells = {(answer.get("source", ""), answer["content"], question) for question, answer in written}
    in_order = sorted(cells, key=lambda each: (re.sub(r"\d+", lambda number: number[0].zfill(9), each[0]), each))
    return [{"question": question, "answer": answer, "source": source} for source, answer, question in in_order]


def writer_prompt(template: ChatTemplate, passage: str, before: str) -> list[int]:
    """Up to the first word of the answer, and so past the empty thought of a model that thinks."""
    texts = [*_SHOTS, f"{before} {passage}".strip() if _REFERS_BACK.match(passage) else passage]
    turns = [{"role": ("user", "assistant")[n % 2], "content": _TASK * (n == 0) + text} for n, text in enumerate(texts)]
    answered = (template.render([*turns, {"role": "assistant", "content": each}]).ids.tolist() for each in "AB")
    return list(os.path.commonprefix(list(answered)))  # noqa: RUF071


def with_questions(rows: Rows, replies: Mapping[str, Sequence[str]]) -> Rows:
    """`replies` are the model's, by their passage. A test row that gets no question stays, without a `short`."""
    passages = passages_in(rows)
    index, tested = Index(passages), {row[-1]["content"] for row in rows if row[-1].get("unwritten") == TEST_ROW}
    written: dict[tuple[str, int], tuple[str, str]] = {}
    for passage, texts in replies.items():
        found = (match.groups() for text in texts if (match := _QUESTION.match(text.strip())))
        # A question that is vague, or about something else, does not lead back to its passage.
        kept = {plain(q): (q, short) for q, short in found if [passages[n] for n in index.best(q, 1)] == [passage]}
        tests = (key for key, (q, short) in kept.items() if _is_supported(q, short, passage))
        if passage in tested and (test := next(tests, None)):
            written[passage, TEST_ROW] = kept.pop(test)
        written |= {(passage, number): (question, "") for number, (question, _) in enumerate(kept.values(), 1)}

    def filled(row: list[Message]) -> list[Message]:
        if "unwritten" not in (answer := row[-1]) or answer["content"] not in replies:
            return row
        question, short = written.get((answer["content"], answer["unwritten"]), (row[0]["content"], ""))
        answer = {key: answer[key] for key in ("role", "content", "source")} | ({"short": short} if short else {})
        return [{"role": "user", "content": question}, answer]

    return list(map(filled, rows))


def _is_supported(question: str, short: str, passage: str) -> bool:
    """The passage says that answer, and the question does not give it away."""
    return 0 < len(words(short)) <= 6 and holds(passage, short) and not holds(question, short)
