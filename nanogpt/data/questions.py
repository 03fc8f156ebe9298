"""The questions that a model writes about passages. Those that pass the checks take the place of their drafts."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from nanogpt.data.answers import holds, plain, words
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.readers.records import Message, Rows
from nanogpt.data.split import MOST_ROWS

WORDINGS, QUESTION_TOKENS, PROMPT_TOKENS = 10, 32, 200  # for each passage. The last is only for estimates.
INSTALMENT = 250  # passages. Their questions are then saved in the run, so that a wiped disk loses little.

_SHOTS = (  # a text and its answer, in turn
    "Write one quiz question about each text, and then its short answer.\n\n"
    "The ferry to Holm Island has run since 1962. It leaves Pier 4 every hour.",
    "Where does the ferry to Holm Island leave from? Pier 4",
    "Staff get 25 days of paid leave a year, which their team lead must approve.",
    "Who must approve paid leave? their team lead",
    "The X2 pump weighs 14 kg, and its filter is changed every six months.",
    "How often is the filter of the X2 pump changed? every six months",
)
_REFERS_BACK = re.compile(r"(It|Its|They|Their|This|These|He|His|She|Her)\b")
_QUESTION = re.compile(r"(.+?[?？؟])\s*(.*)")


class Index:
    """Finds passages by Okapi BM25, with its usual constants. A word's first five letters stand for its stem."""

    def __init__(self, rows: Rows) -> None:
        self.passages = sorted({row[-1]["content"] for row in rows if "source" in row[-1]})
        counts = {text: Counter(word[:5] for word in words(text)) for text in self.passages}
        mean = sum(each.total() for each in counts.values()) / max(1, len(counts))
        self._weights: dict[str, dict[str, float]] = defaultdict(dict)
        for text, each in counts.items():
            for stem, count in each.items():
                self._weights[stem][text] = 2.2 * count / (count + 0.3 + 0.9 * each.total() / mean)

    def best(self, question: str, count: int) -> list[str]:
        """One that shares no word with the question is never among them."""
        scores: dict[str, float] = defaultdict(float)
        for found in map(self._weights.__getitem__, sorted({word[:5] for word in words(question)})):
            rarity = math.log((len(self.passages) + 1) / (len(found) + 0.5))
            for text, weight in found.items():
                scores[text] += rarity * weight
        return sorted(scores, key=lambda text: (-scores[text], text))[:count]


def unwritten(rows: Rows) -> dict[str, str]:
    """The passages that wait for questions, each with what it follows."""
    return {row[-1]["content"]: row[-1]["before"] for row in rows if "draft" in row[-1]}


def writer_prompt(template: ChatTemplate, passage: str, before: str) -> list[int]:
    """Up to the first word of the answer, and so past the empty thought of a model that thinks."""
    texts = [*_SHOTS, f"{before} {passage}".strip() if _REFERS_BACK.match(passage) else passage]
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    answered = (template.render([*turns, {"role": "assistant", "content": each}]).ids.tolist() for each in "AB")
    return list(os.path.commonprefix(list(answered)))  # noqa: RUF071


def with_questions(tests: Rows, rows: Rows, replies: Mapping[str, Sequence[str]]) -> tuple[Rows, Rows]:
    """The rows to test on and those to train on, given the model's `replies` to some passages.

    A test is a question whose `short` answer the passage holds, and the question does not. No draft stays a test.
    """
    tests, rows = [row for row in tests if "draft" not in row[-1]], rows + [row for row in tests if "draft" in row[-1]]
    index, sources = Index(rows), {row[-1]["content"]: row[-1]["source"] for row in rows if "draft" in row[-1]}
    tested, written = set(index.passages[:: math.ceil(len(index.passages) / MOST_ROWS)]), dict[tuple[str, int], str]()
    for passage, texts in replies.items():
        found = (match.groups() for text in texts if (match := _QUESTION.match(text.strip())))
        # A question that is vague, or about something else, does not lead back to its passage.
        kept = list({plain(each[0]): each for each in found if index.best(each[0], 1) == [passage]}.values())
        fair = [(q, x) for q, x in kept if 0 < len(words(x)) <= 6 and holds(passage, x) and not holds(q, x)]
        for question, short in fair[: passage in tested]:
            kept.remove((question, short))
            tests.append(_row(question, passage, sources[passage], short=short))
        written |= {(passage, number): question for number, (question, _) in enumerate(kept)}
    for n, (*_, asked, answer) in enumerate(rows):
        if "draft" in answer and (passage := answer["content"]) in replies:
            rows[n] = _row(written.get((passage, answer["draft"])) or asked["content"], passage, sources[passage])
    return tests, rows


def _row(question: str, passage: str, source: str, **more: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": passage, "source": source, **more}]


def as_table(rows: Rows) -> list[dict[str, str]]:
    """Without the drafts, and in the order of their sources."""
    cells = {
        (row[-1].get("source", ""), row[-1]["content"], row[-2]["content"]) for row in rows if "draft" not in row[-1]
    }
    in_order = sorted(cells, key=lambda each: (re.sub(r"\d+", lambda number: number[0].zfill(9), each[0]), each))
    return [{"question": question, "answer": answer, "source": source} for source, answer, question in in_order]
