"""report.json: how good an assistant's replies are. Its figures may go on the card; its labels and rows are private."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from nanogpt.data.source import FrozenModel
from nanogpt.store.live import StatusFile
from nanogpt.store.phase import Count, Share
from nanogpt.store.record import Record

FILE = "report.json"
Metric = Literal["accuracy", "exact_match", "chrf", "contains", "ranking"]
METRICS: dict[Metric, str] = {"accuracy": "Right label", "exact_match": "Exact match", "chrf": "Likeness (chrF)"}
METRICS |= {"contains": "Holds the answer", "ranking": "Pairs ranked rightly"}


class Results(FrozenModel):
    """The mean score of each model on the same items."""

    items: Count
    model: Share
    base: Share | None = None  # if there is a base model to ask
    before: Share | None = None  # of the model that was finished before the run trained more
    open_book: Share | None = None  # of the base model, with the documents' best-matching passages in its prompt

    def count(self, share: float) -> int:
        return round(share * self.items)

    def others(self, form: str = "{count:,}") -> str:
        """A sentence for each of the other models, after a space."""
        shares = {"Before its last lesson": self.before, "Before any training": self.base}
        figures = {when: form.format(count=self.count(x), share=x) for when, x in shares.items() if x is not None}
        return "".join(f" {when}: {figure}." for when, figure in figures.items())


class Figures(Results):
    run_id: str
    step: Count
    written_at: float = Field(allow_inf_nan=False)
    metric: Metric
    interval: tuple[Share, Share]  # round `model`, at 95%
    seen: Count  # of the items, whose question was trained on
    unseen: bool  # none was
    is_of_file: bool  # the items are a test file's, and not the run's own
    is_model_written: bool = False
    general: Results
    moved: Count | None = None  # pairs whose chosen answer has gained on the rejected one, since the model before
    lengths: dict[Literal["model", "base", "before"], Annotated[float, Field(ge=0, le=1e9)]] = {}  # mean characters

    @property
    def headline(self) -> str:
        right, of = self.count(self.model), f"{self.items:,} question{'s' * (self.items != 1)}"
        if self.metric == "chrf":
            likeness = f"On {of}, its replies are {self.model:.0%} like your answers"
            return f"{likeness}.{self.others('{share:.0%}')}"
        if self.metric == "ranking":
            return f"It prefers the better answer in {right:,} of {of.replace('question', 'pair')}.{self.others()}"
        gives = {"accuracy": "the right label for", "contains": "the answer to"}.get(self.metric, "your answer to")
        return f"It gives {gives} {right:,} of {of}.{self.others()}"

    @property
    def caveats(self) -> list[str]:
        """What the headline does and does not show."""
        low, high = math.floor(100 * self.interval[0]), math.ceil(100 * self.interval[1])
        if self.unseen:
            told = [f"It was not trained on these questions. On others like them, expect {low}% to {high}%."]
        else:
            some = "these questions" if self.seen == self.items else f"{self.seen:,} of these questions"
            told = [f"It was trained on {some}, so this shows what it has learnt, and not how new ones go."]
        if self.is_model_written:
            told[0] += " A model wrote them from the passages, so people's own questions will be harder."
        if self.open_book is not None:
            verdict = " That does better than training: to get the most right, search the documents for each question."
            told.append(
                f"With the best-matching passages in its prompt, the untrained model answers "
                f"{self.count(self.open_book):,}.{verdict * (self.open_book > self.model)}"
            )
        if self.moved is not None:
            told.append(f"Training moved it towards the better answer in {self.moved:,} of {self.items:,}.")
        if self.lengths:
            was = self.lengths.get("before", self.lengths.get("base"))
            then = "" if was is None else f" Before, {was:,.0f}."
            told.append(f"Its replies are {self.lengths['model']:,.0f} characters long on average.{then}")
        if self.metric == "chrf":
            told.append("Likeness compares the wording. A good reply in other words scores low too, so read some.")
        if general := self.general if self.general.items else None:
            right = general.count(general.model)
            told.append(f"Of {general.items} general questions, it answers {right}.{general.others()}")
        return told


class Row(FrozenModel):
    question: str
    wanted: str
    model: str
    base: str | None = None
    before: str | None = None
    open_book: str | None = None
    score: Share  # of `model`


class Label(FrozenModel):
    label: str
    items: Count  # that should get it
    right: Count
    given: Count  # times, rightly or not


class Confusion(FrozenModel):
    wanted: str
    given: str
    count: Count


class AssistantReport(Figures):
    """The object of `nanogpt report --json`. Pulled from a public repo alone, it has only its figures."""

    labels: list[Label] = []
    confusions: list[Confusion] = []  # the commonest first
    rows: list[Row] = []  # the worst first

    def figures(self) -> Figures:
        return Figures(**{key: getattr(self, key) for key in Figures.model_fields})

    def tables(self, most_rows: int) -> dict[str, list[list[str]]]:
        """By their titles, each with its header first."""
        labels = [[x.label, f"{x.right:,} of {x.items:,}", f"{x.given - x.right:,}"] for x in self.labels if x.items]
        confusions = [[each.wanted, each.given, f"{each.count:,}"] for each in self.confusions]
        columns = {"question": "Question", "wanted": "Your answer", "model": "Its reply"}
        columns |= {"before": "Before its last lesson"} if self.before is not None else {}
        columns |= {"base": "Before any training"} if self.base is not None else {}
        columns |= {"open_book": "Untrained, given the passages"} if self.open_book is not None else {}
        columns |= {"wanted": "The answer"} if self.is_model_written else {}
        rows = [[getattr(row, key) or "" for key in columns] for row in self.rows[:most_rows]]
        tables = {
            "Each label": [["Label", "Right", "Given wrongly"], *labels],
            "Commonest mix-ups": [["Should be", "It said", "Times"], *confusions],
            "Replies, worst first": [list(columns.values()), *rows],
        }
        return {title: table for title, table in tables.items() if len(table) > 1}


def file_in(folder: Path, name: str = FILE) -> StatusFile[AssistantReport]:
    return StatusFile(folder / name, AssistantReport)


def read(folder: Path, record: Record) -> AssistantReport | None:
    """The last one of this run, at whichever step."""
    found = file_in(folder).read()
    return found if found and found.run_id == record.id and found.step <= record.step else None


def merge(source: StatusFile[AssistantReport], folder: Path) -> None:
    """Keep the later report in `folder`, and of one report the copy that has its rows."""
    if reports := [each for each in (file_in(folder).read(), source.read()) if each]:
        file_in(folder).write(max(reports, key=lambda each: (each.written_at, len(each.rows))))
