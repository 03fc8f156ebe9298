"""The reports on preferred answers and on documents, and which report an assistant gets."""

import statistics
from typing import Any

from nanogpt.data.answers import Example, are_short
from nanogpt.data.questions import Index
from nanogpt.data.readers.records import Message, Rows
from nanogpt.data.tasks.preferences import sides_of
from nanogpt.errors import Remedy, UserError
from nanogpt.evaluate.asking import Asker
from nanogpt.evaluate.report import BRIEFLY, OWN_TEXT_ITEMS, TEXT_TOKENS, Exam, Scores, Speakers, Texts
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.train.replies import Questions

ANSWER_TOKENS = 40  # within which a reply about a document has to give the answer
OPEN_BOOK_PASSAGES = 2


def exam_for(asker: Asker, speakers: Speakers, test: Rows | None = None) -> Exam:
    """On the rows of `test`, or else on the run's own."""
    rows, is_of_file = test or asker.validation(), test is not None
    kind: type[Exam] = PairExam if all("rejected" in row[-1] for row in rows) else Exam
    if kind is Exam and asker.record.settings.objective == "documents":
        rows = [[*row[:-1], row[-1] | {"content": row[-1]["short"]}] for row in rows if "short" in row[-1]] or rows
        kind = DocumentExam if are_short(list(map(Example.of, rows))) else Exam
    return kind(asker, speakers, rows, is_of_file=is_of_file)


class DocumentExam(Exam):
    """The base model answers twice: as it is, and with the passages that best match each question in its prompt."""

    def _ask(self, speakers: Speakers) -> None:
        self.metric, asker, index = "contains", self.asker, Index(self.asker.rows)

        def prompt(asked: list[Message], who: str) -> list[int]:
            question = asked[-1]["content"]
            if who == "open_book":
                found = "\n".join(index.best(question, OPEN_BOOK_PASSAGES))
                question = f"{found}\n\nAnswer from the text above. {question}"
            return asker.prompt([*asked[:-1], asked[-1] | {"content": BRIEFLY * (who == "base") + question}])

        readers = {"open_book": speakers["base"]} if "base" in speakers and index.passages else {}
        for who, speaker in {**speakers, **readers}.items():
            prompts = [prompt(example.asked, who) for example in self.examples]
            self.tests[who] = asker.questions(speaker, prompts, ANSWER_TOKENS)


class PairExam(Exam):
    """A pair is ranked rightly if the chosen answer is the likelier, token for token. The first few get replies too."""

    def _ask(self, speakers: Speakers) -> None:
        self.metric, asker = "ranking", self.asker
        pairs = [sides_of(asker.template, row, asker.record.settings.context) for row in self.rows]
        self.examples = [example for example, sides in zip(self.examples, pairs, strict=True) if sides]
        if not self.examples:
            raise UserError("No pair to test on fits the run's context.", Remedy("Give shorter ones as $data."))
        self._sides = [side for sides in pairs for side in sides]
        self._likelihoods = {who: asker.likelihoods(speaker, self._sides) for who, speaker in speakers.items()}
        prompts = [asker.prompt(example.asked) for example in self.examples[:OWN_TEXT_ITEMS]]
        self.tests = {who: asker.like_its_own(speaker, prompts, TEXT_TOKENS) for who, speaker in speakers.items()}

    @property
    def asked(self) -> list[Questions]:
        return [*super().asked, *self._likelihoods.values()]

    def _margins(self, current: Checkpoint, who: str, *, per_token: bool) -> list[float]:
        sums = zip(self._likelihoods[who].replies(current), self._sides, strict=True)
        sides = [total / (side.is_label.sum() if per_token else 1) for total, side in sums]
        return [chosen - rejected for chosen, rejected in zip(sides[::2], sides[1::2], strict=True)]

    def _scores(self, current: Checkpoint, replies: Texts) -> Scores:
        return {who: [float(x > 0) for x in self._margins(current, who, per_token=True)] for who in replies}

    def _more_figures(self, current: Checkpoint, replies: Texts) -> dict[str, Any]:
        figures: dict[str, Any] = {"lengths": {who: statistics.fmean(map(len, each)) for who, each in replies.items()}}
        if earlier := next((who for who in ("before", "base") if who in replies), None):
            now, then = (self._margins(current, who, per_token=False) for who in ("model", earlier))
            figures["moved"] = sum(new > old for new, old in zip(now, then, strict=True))
        return figures
