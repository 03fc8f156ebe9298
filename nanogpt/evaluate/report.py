"""An assistant's report: its replies to examples and to general questions, beside those of the models before it."""

import csv
import functools
import math
import re
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from nanogpt.data.answers import Example, holds, plain
from nanogpt.data.chat.thoughts import split_thought
from nanogpt.data.readers.records import Message, Rows
from nanogpt.errors import Notify, UserError
from nanogpt.evaluate.asking import LATEST, Asker
from nanogpt.evaluate.inference import base_of
from nanogpt.hub.pull import rewind
from nanogpt.store import checkpoint
from nanogpt.store.checkpoint import DESCRIPTION_FILES, Checkpoint
from nanogpt.store.report import AssistantReport, Confusion, Label, Metric, Results, Row
from nanogpt.store.run import RunFolder
from nanogpt.store.scores import wilson_interval
from nanogpt.train.replies import Questions, Speaker

MOST_ITEMS = 10_000  # of a test file
OWN_TEXT_ITEMS, TEXT_TOKENS = 50, 256  # free text is slow to write, and the run's own report is made unasked
GENERAL_TOKENS = 32
BRIEFLY = "Answer in a few words, with no explanation.\n\n"
_MOST_SHOTS, _SHOT_CHARACTERS = 20, 300
_CONFUSIONS, _SHOWN_CHARACTERS = 5, 2000

Speakers = Mapping[str, Speaker]  # by their field of `Results`
Texts = Mapping[str, Sequence[str]]  # likewise
Scores = Mapping[str, Sequence[float]]


class Exam:
    """Its questions can be put before the run's last step is taken."""

    def __init__(self, asker: Asker, speakers: Speakers, rows: Rows, *, is_of_file: bool) -> None:
        if len(rows) > MOST_ITEMS:
            raise UserError(
                f"The test file has {len(rows):,} rows, and a report takes {MOST_ITEMS:,}. Give a part of it."
            )
        self.asker, self.metric, self.rows, self.examples = asker, asker.metric, rows, list(map(Example.of, rows))
        self.is_of_file, self.tests = is_of_file, dict[str, Questions]()
        self._ask(speakers)
        with Path(__file__).with_name("general-check.csv").open(encoding="utf-8") as file:
            general = {row["question"]: row["answers"] for row in csv.DictReader(file)}
        checks = [asker.prompt([{"role": "user", "content": question}]) for question in general]
        self.patterns = list(general.values())
        self.checks = {who: asker.questions(speaker, checks, GENERAL_TOKENS) for who, speaker in speakers.items()}

    def _ask(self, speakers: Speakers) -> None:
        """Fills `tests`."""
        asker = self.asker
        if not self.is_of_file and self.metric == "chrf":
            self.examples = self.examples[:: math.ceil(len(self.examples) / OWN_TEXT_ITEMS)]
        own = [asker.prompt(example.asked) for example in self.examples]
        explained = (asker.prompt(self._explained(example.asked)) for example in self.examples)
        room = asker.context - asker.max_tokens
        fair = [ids if 0 < len(ids) < room else plainly for ids, plainly in zip(explained, own, strict=True)]
        for who, speaker in speakers.items():
            self.tests[who] = asker.like_its_own(speaker, fair if who == "base" else own, TEXT_TOKENS)

    def _scores(self, current: Checkpoint, replies: Texts) -> Scores:
        wanted = [example.answer for example in self.examples]
        return {who: [*map(_SCORES[self.metric], texts, wanted)] for who, texts in replies.items()}

    def _more_figures(self, current: Checkpoint, replies: Texts) -> dict[str, Any]:
        return {}

    def _explained(self, asked: list[Message]) -> list[Message]:
        """For the base model, which has not learnt what kind of answer is wanted."""
        if self.metric == "exact_match":
            return [*asked[:-1], asked[-1] | {"content": BRIEFLY + asked[-1]["content"]}]
        start = int(asked[0]["role"] == "system")
        return [*asked[:start], *self._shots, *asked[start:]]

    @functools.cached_property
    def _shots(self) -> list[Message]:
        """The list of labels, and an example of each. A small model makes little of the list alone."""
        labels, turns = self.asker.labels, list[Message]()
        questions = {each.answer: each.asked[-1]["content"][:_SHOT_CHARACTERS] for each in self.asker.examples}
        for label in [label for label in labels if label in questions][:_MOST_SHOTS]:
            task = "" if turns else f"Reply to each text with its label. The labels are: {', '.join(labels)}.\n\n"
            turns.append({"role": "user", "content": task + questions[label]})
            turns.append({"role": "assistant", "content": label})
        return turns

    @property
    def asked(self) -> list[Questions]:
        return [*self.tests.values(), *self.checks.values()]

    def report(self, current: Checkpoint) -> AssistantReport:
        """Once all that is `asked` has been answered."""
        asker, examples, record = self.asker, self.examples, current.record
        replies = {who: asker.texts(questions, current) for who, questions in self.tests.items()}
        scores = self._scores(current, replies)
        rows = [
            Row(
                question=split_thought(example.asked[-1]["content"])[1][:_SHOWN_CHARACTERS],
                wanted=example.answer[:_SHOWN_CHARACTERS],
                score=scores["model"][n],
                **{who: texts[n] for who, texts in replies.items()},
            )
            for n, example in enumerate(examples[: len(replies["model"])])
        ]
        seen, labels = self._count_seen(), asker.labels if self.metric == "accuracy" else []
        return AssistantReport(
            **dict(_results(scores)),
            **self._more_figures(current, replies),
            is_model_written="short" in self.rows[0][-1],
            run_id=record.id,
            step=record.step,
            written_at=time.time(),
            metric=self.metric,
            interval=_interval(self.metric, scores["model"]),
            seen=seen,
            unseen=not seen,
            is_of_file=self.is_of_file,
            general=self._general(current),
            labels=_by_label(labels, rows),
            confusions=_confusions(rows) if labels else [],
            rows=sorted(rows, key=lambda row: row.score),
        )

    def _count_seen(self) -> int:
        asker, record = self.asker, self.asker.record
        if not self.is_of_file and record.data.trained_rows:
            return len(self.examples)
        known = asker.examples if asker.knows_its_data or record.data.trained_rows else ()
        trained = {example.key(record.system_prompt) for example in known}
        return sum(example.key(record.system_prompt) in trained for example in self.examples)

    def _general(self, current: Checkpoint) -> Results:
        """A reply is right if it holds one of the question's answers as a word."""
        asked = sorted(index for batch in self.checks["model"].batches for index in batch)
        replies = {who: self.asker.texts(questions, current) for who, questions in self.checks.items()}
        return _results(
            {
                who: [bool(re.search(rf"\b({self.patterns[n]})\b", texts[n], re.IGNORECASE)) for n in asked]
                for who, texts in replies.items()
            }
        )


def is_same(reply: str, wanted: str) -> float:
    return plain(reply) == plain(wanted)


def chrf(reply: str, wanted: str) -> float:
    """Popović 2015: the F-score of the runs of up to six characters that the two share. It suits any language."""
    from sacrebleu import sentence_chrf

    return sentence_chrf(reply, [wanted]).score / 100


_SCORES = {"accuracy": is_same, "exact_match": is_same, "chrf": chrf, "contains": holds}


def _results(scores: Scores) -> Results:
    means = {who: statistics.fmean(each or [0]) for who, each in scores.items()}
    return Results(items=len(scores["model"]), **means)


def _interval(metric: Metric, scores: Sequence[float]) -> tuple[float, float]:
    mean = statistics.fmean(scores)
    if metric != "chrf" or len(scores) < 2:
        return wilson_interval(mean, len(scores))
    half = 1.96 * statistics.stdev(scores) / math.sqrt(len(scores))
    return max(0, mean - half), min(1, mean + half)


def _by_label(labels: Sequence[str], rows: Sequence[Row]) -> list[Label]:
    """With any that only the test file has."""
    names = {plain(name): name for name in (*(row.wanted for row in rows), *labels)} if labels else {}
    wanted, given = Counter(plain(row.wanted) for row in rows), Counter(plain(row.model) for row in rows)
    right = Counter(plain(row.wanted) for row in rows if row.score)
    return [Label(label=names[key], items=wanted[key], right=right[key], given=given[key]) for key in sorted(names)]


def _confusions(rows: Sequence[Row]) -> list[Confusion]:
    pairs = Counter((row.wanted, row.model) for row in rows if not row.score).most_common(_CONFUSIONS)
    return [Confusion(wanted=wanted, given=given, count=count) for (wanted, given), count in pairs]


@contextmanager
def speakers_of(run: RunFolder, current: Checkpoint, notify: Notify) -> Iterator[Speakers]:
    """The latest model, the one before it and the base model, on this disk for as long as they are needed."""
    record, speakers = current.record, {"model": LATEST}
    with ExitStack() as folders:
        try:
            if record.settings.lora_rank:
                speakers["base"] = Speaker("base", without_adapter=True)
            elif record.settings.init_from:
                base, folder = base_of(run, record), folders.enter_context(checkpoint.scratch(run, "base"))
                base.network.save_weights(folder / base.network.weights_file)
                for name in DESCRIPTION_FILES:
                    shutil.copyfile(current.folder / name, folder / name)
                speakers["base"] = Speaker("base", folder)
                del base
            for model in record.finished_models[-1:]:
                earlier = rewind(run, folders.enter_context(checkpoint.snapshot(run)), model.step)
                speakers["before"] = Speaker(model.digest, earlier.folder)
        except UserError as error:
            notify(error.problem.after("The report lacks a model to compare with."))
        yield speakers
