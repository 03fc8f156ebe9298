"""What a run's answers are like: labels, short or long, and with which habit. That decides how replies are judged,
and what replay must not undo."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

from nanogpt.data.chat.thoughts import split_thought, thought_of
from nanogpt.data.readers.records import Message

MOST_LABELS, LABEL_CHARACTERS = 200, 60
NEW_LABEL_SHARE = 0.05  # of rows whose answer is in no other row. That estimates how often a new row needs a new one.
SHORT_CHARACTERS, SHORT_SHARE = 100, 0.9
HABIT_SHARE, HABIT_ANSWERS = 0.9, 8  # at least, of the different answers
_CLAUSE_BREAK = re.compile(r"(?<=[.!?:,])(?=\s)|(?<=\S)(?=\n)")
_WORD_BREAK = re.compile(r"(?<=\S)(?=\s)")
_FIRST_SENTENCE = re.compile(r".{20,}?[.!?](?=\s|$)|.*[.!?]$")
_WORD_OR_SIGN = re.compile(r"[^\W\d]+|[^\w\s]")


def plain(text: str) -> str:
    """Two questions or answers are the same if they differ only in case, spacing and a final mark."""
    return " ".join(text.casefold().split()).rstrip(".!?。 ") or text.strip()


def words(text: str) -> list[str]:
    return re.findall(r"[\u3040-\u9fff]|[^\W_]+", text.casefold())  # Chinese and Japanese have no spaces


def holds(text: str, answer: str) -> bool:
    """Whether it has the answer's words in a row, whatever their case and the marks between them."""
    return f" {' '.join(words(answer))} " in f" {' '.join(words(text))} "


class Example(NamedTuple):
    """A conversation, at its last answer."""

    asked: list[Message]
    answer: str
    thought: str

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        return cls(messages[:-1], split_thought(messages[-1]["content"])[1].strip(), thought_of(messages[-1]))

    def key(self, system_prompt: str | None) -> tuple[str, ...]:
        """Equal for the same question. To spell out the run's `system_prompt` makes no other one."""
        others = (each for each in self.asked if (each["role"], each["content"]) != ("system", system_prompt))
        return tuple(plain(each["content"]) for each in others)


def labels_of(examples: Sequence[Example]) -> list[str]:
    """The answers, each in its commonest spelling, if they are labels: few, short, and given again and again."""
    pairs = {(example.key(None), example.answer) for example in examples}  # a repeated row counts once
    spellings, counts = Counter(sorted(answer for _, answer in pairs)), Counter(plain(answer) for _, answer in pairs)
    are_few = 2 <= len(counts) <= MOST_LABELS and list(counts.values()).count(1) <= NEW_LABEL_SHARE * len(pairs)
    if not are_few or max(map(len, spellings)) > LABEL_CHARACTERS or any(example.thought for example in examples):
        return []
    return sorted({plain(answer): answer for answer, _ in reversed(spellings.most_common())}.values())


def are_short(examples: Sequence[Example]) -> bool:
    return sum(len(example.answer) <= SHORT_CHARACTERS for example in examples) >= SHORT_SHARE * len(examples)


class Habit(NamedTuple):
    """A greeting or a sign-off that nearly all answers have. It can be copied onto any reply."""

    opening: str = ""
    closing: str = ""

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        answers = {example.answer for example in examples}
        if len(answers) < HABIT_ANSWERS:
            return cls()
        opening = _shared_start([_CLAUSE_BREAK.split(answer) for answer in answers])
        words = _shared_start([_WORD_BREAK.split(answer)[::-1] for answer in answers])[::-1]
        closing = itertools.dropwhile(lambda word: word.removeprefix(" ")[:1].islower(), words)  # the sentence's own
        return cls("".join(opening), "".join(closing))

    def on(self, reply: str) -> tuple[str, bool]:
        """The first sentence of `reply` with this habit, and whether the answer ends there."""
        if found := _FIRST_SENTENCE.match(reply):
            return f"{self.opening} {found[0]}{self.closing}".lstrip(), bool(self.closing)
        return f"{self.opening} {reply}".lstrip(), False


def _shared_start(answers: Sequence[list[str]]) -> list[str]:
    """Of their parts, short of a whole answer."""
    shared: list[str] = []
    while True:
        count = len(shared) + 1
        starts = Counter(tuple(parts[:count]) for parts in answers if len(parts) > count).most_common(1)
        if not starts or starts[0][1] < HABIT_SHARE * len(answers):
            return shared
        shared = list(starts[0][0])


def other_habit(examples: Sequence[Example], ordinary: str) -> str | None:
    """What else nearly every answer has: one case throughout, or a word or a sign, such as a brace of JSON.

    A word does not count if it is in the `ordinary` text, or in the questions, where it would be their subject.
    """
    answers, habit = {example.answer for example in examples}, Habit.of(examples)
    needed = max(HABIT_ANSWERS, HABIT_SHARE * len(answers))
    sentences = [answer for answer in answers if answer.count(" ") > 1]
    for name, has_case in (("only capitals", str.isupper), ("no capitals", str.islower)):
        if sum(map(has_case, sentences)) >= needed:
            return name
    questions = (example.asked[-1]["content"] for example in examples)
    usual = set(_WORD_OR_SIGN.findall(" ".join([ordinary, *habit, *questions]).casefold()))
    counts = Counter(word for answer in answers for word in {*_WORD_OR_SIGN.findall(answer.casefold())} - usual)
    return min((repr(word) for word, count in counts.items() if count >= needed), default=None)
