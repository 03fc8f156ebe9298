"""Cuts documents into passages of about a sentence, and finds those that best match a question."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

SHORTEST, LONGEST = 30, 320  # characters
FULL_LINE = 0.7  # of a paragraph's longest. A shorter line was ended on purpose, and not by the page's edge.

_ITEM = re.compile(r"\s*([-*•#|]|\d+[.)]\s)")
_NOT_ABBREVIATION = r"(?<!\b\w\.)(?<!\b[A-Z][a-z]\.)(?<!\b[A-Z][bcdf-hj-np-tv-z][a-z]\.)"  # J. and e.g., Dr., Mrs.
_SENTENCE_END = re.compile(rf"{_NOT_ABBREVIATION}(?:(?<=[.!?])|(?<=[.!?][\"”')]))\s+(?![a-z])|(?<=[。！？])")
_FINER_BREAKS = tuple(map(re.compile, (r"(?<=[;；])", r"(?<=[,，])(?!\d)", r"(?= )", r"")))
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_]+")  # Chinese and Japanese have no spaces


class Passage(NamedTuple):
    text: str
    before: str  # the passage that it follows in its paragraph, or else the heading above it
    paragraph: int  # from 1


def passages_of(document: str) -> Iterator[Passage]:
    """Every word is in one. What is too short to stand alone, such as a heading, goes with what follows."""
    short, before, paragraph = "", "", 0
    for paragraph, block in enumerate(filter(str.strip, re.split(r"\n\s*\n", document)), 1):
        for sentence in (each for line in _unwrapped(block) for each in _SENTENCE_END.split(line)):
            for part in _parts(sentence):
                if len(text := f"{short}\n{part}".strip()) < SHORTEST or part.startswith("#"):
                    short = text
                else:
                    yield Passage(text, before, paragraph)
                    short, before = "", text
        before = ""
    if short:
        yield Passage(short, "", paragraph)


def _unwrapped(block: str) -> list[str]:
    lines = block.strip().splitlines()
    full, joined = FULL_LINE * max(map(len, lines)), lines[:1]
    for above, line in zip(lines, lines[1:]):  # noqa: B905, RUF007
        if line[:1].islower() or (len(above) >= full and not _ITEM.match(line) and not above.startswith("#")):
            joined[-1] += f" {line}"
        else:
            joined.append(line)
    return [" ".join(line.split()) for line in joined]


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


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def holds(text: str, answer: str) -> bool:
    """Whether it has the answer's words in a row, whatever their case and the marks between them."""
    return f" {' '.join(words(answer))} " in f" {' '.join(words(text))} "


class Index:
    """Okapi BM25, with its usual constants. A word's first five letters stand for its stem."""

    def __init__(self, texts: Sequence[str]) -> None:
        counts = [Counter(word[:5] for word in words(text)) for text in texts]
        mean = sum(each.total() for each in counts) / max(1, len(counts))
        self._weights: dict[str, dict[int, float]] = defaultdict(dict)
        for number, each in enumerate(counts):
            for stem, count in each.items():
                self._weights[stem][number] = 2.2 * count / (count + 0.3 + 0.9 * each.total() / mean)
        self._size = len(texts)

    def best(self, question: str, count: int) -> list[int]:
        """The numbers of the texts, the best first. One that shares no word with the question is never among them."""
        scores: dict[int, float] = defaultdict(float)
        for stem in sorted({word[:5] for word in words(question)} & self._weights.keys()):
            found = self._weights[stem]
            rarity = math.log((self._size + 1) / (len(found) + 0.5))
            for number, weight in found.items():
                scores[number] += rarity * weight
        return sorted(scores, key=lambda number: (-scores[number], number))[:count]
