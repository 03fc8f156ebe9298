"""Cuts a document into passages of about a sentence, and drafts rows that are answered by them, word for word.

A draft asks with a few of the passage's own words, so a run can be planned before any model has written a question.
Its answer has the keys `source`, which says where it stands, `draft`, its number, and `before`, the text before it.
"""

import itertools
import random
import re
from collections.abc import Iterator

from nanogpt.data.readers.records import Conversation, Piece
from nanogpt.errors import UserError

ROWS_PER_PASSAGE, MOST_PASSAGES = 16, 4000  # the second is about 150 pages, whose rows are all held in memory
SHORTEST, LONGEST = 30, 240  # characters
FULL_LINE = 0.7  # of a paragraph's longest. A shorter line was ended on purpose, and not by the page's edge.

_ITEM = re.compile(r"\s*([-*•#|]|\d+[.)]\s)")
_NOT_ABBREVIATION = r"(?<!\b\w\.)(?<!\b[A-Z][a-z]\.)(?<!\b[A-Z][bcdf-hj-np-tv-z][a-z]\.)"  # J. and e.g., Dr., Mrs.
_SENTENCE_END = re.compile(rf"{_NOT_ABBREVIATION}(?:(?<=[.!?])|(?<=[.!?][\"”')]))\s+(?![a-z])|(?<=[。！？])")
_FINER_BREAKS = tuple(map(re.compile, (r"(?<=[;；])", r"(?<=[,，])(?!\d)", r"(?= )", r"")))


def drafts(document: str, name: str, known: set[str]) -> Iterator[Piece]:
    """A passage that is `known` is left out, and the others become known."""
    for text, before, paragraph in passages_of(document):
        for number in range(ROWS_PER_PASSAGE * (text not in known)):
            answer = {"content": text, "source": f"{name}, paragraph {paragraph}", "draft": number, "before": before}
            asked = {"role": "user", "content": _keywords(text, number)}
            yield Piece(Conversation.of([asked, {"role": "assistant"} | answer]), True)
        known.add(text)
        if len(known) > MOST_PASSAGES:
            raise UserError(f"With {name} there are over {MOST_PASSAGES:,} sentences. Give those that matter most.")


def _keywords(text: str, number: int) -> str:
    """Most of the words in a stretch of the text. People's questions borrow from any part of it."""
    draw, space = random.Random(f"{number} {text}").random, " " * (text.count(" ") > len(text) / 20)
    tokens, length = text.split() if space else list(text), 6 + int(7 * draw())  # Chinese and Japanese have no spaces
    start = max(0, min(int((len(tokens) + 3) * draw()) - 3, len(tokens) - length))
    return space.join([x for x in tokens[start : start + length] if draw() > 0.25] or tokens[:1]).strip(",.;:") + "?"


def passages_of(document: str) -> Iterator[tuple[str, str, int]]:
    """Each with the one before it in its paragraph, and that paragraph's number. A heading goes with what follows."""
    short, paragraph = "", 0
    for paragraph, block in enumerate(filter(str.strip, re.split(r"\n\s*\n", document)), 1):
        before, sentences = "", (each for line in _unwrapped(block) for each in _SENTENCE_END.split(line))
        for part in (part for sentence in sentences for part in _parts(sentence)):
            if len(short := f"{short}\n{part}".strip()) >= SHORTEST and not part.startswith("#"):
                yield short, before, paragraph
                short, before = "", short
    yield from [(short, "", paragraph)] * bool(short)


def _unwrapped(block: str) -> list[str]:
    lines = block.strip().splitlines()
    full, joined = FULL_LINE * max(map(len, lines)), lines[:1]
    for above, line in itertools.pairwise(lines):
        is_wrapped = len(above) >= full and not _ITEM.match(line) and not above.startswith("#")
        joined.append((" " if is_wrapped or line[:1].islower() else "\n") + line)
    return [" ".join(line.split()) for line in "".join(joined).splitlines()]


def _parts(text: str, level: int = 0) -> Iterator[str]:
    """A long sentence is cut at semicolons if it can be, or else at commas, or else anywhere."""
    if len(text) <= LONGEST:
        yield from [text.strip()] * bool(text.strip())
        return
    part = ""
    for piece in _FINER_BREAKS[level].split(text):
        if part and len(part) + len(piece) > LONGEST // 2:
            yield from _parts(part, level + 1)
            part = ""
        part += piece
    yield from _parts(part, level + 1)
