"""The tasks, and their items from the Hub or from a file. The prompts and the metrics are lm-eval's."""

import importlib.util
import json
import reprlib
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
import yaml

from nanogpt.data.hub_datasets import load_dataset
from nanogpt.data.readers import RECORD_FORMATS, ReadOptions, format_of, read_records
from nanogpt.data.readers.columns import check_text, plain_name
from nanogpt.data.readers.records import Located, Record
from nanogpt.errors import Notify, Remedy, UserError
from nanogpt.io.hub_client import hub_errors
from nanogpt.store.scores import TITLES, TaskName


class Task(NamedTuple):
    definition: str  # the file among lm-eval's tasks
    on_hub: dict[str, str]  # the arguments of `datasets.load_dataset`
    item: Callable[[Record], Record]  # a row, checked and laid out as that definition expects
    chance: Callable[[Record], float]
    tokens: int  # about what a model reads for one item, to weigh progress


def _passage(row: Record) -> Record:
    text = _text(row, "text").rstrip()
    if " " not in text.lstrip():
        raise ValueError("'text' must be a passage, whose last word is to be guessed")
    return {"text": text}


def _pair(row: Record) -> Record:
    return {key: _text(row, key) for key in ("sentence_good", "sentence_bad")}


def _question(row: Record) -> Record:
    choices, gold = row.get("choices"), row.get("gold")
    if isinstance(choices, dict):  # as on the Hub
        question, labels, choices = _text(row, "question"), choices.get("label"), choices.get("text")
        gold = labels.index(row["answerkey"]) if isinstance(labels, list) and row.get("answerkey") in labels else None
    else:
        question = _text(row, "query").removeprefix("Question: ").removesuffix("\nAnswer:")
    if not (isinstance(choices, list) and len(choices) > 1 and all(isinstance(c, str) and c.strip() for c in choices)):
        raise ValueError("'choices' must be a list of two or more texts")
    if type(gold) is not int or not 0 <= gold < len(choices):
        raise ValueError(f"'gold' must be the right choice's index, 0 to {len(choices) - 1}, not {reprlib.repr(gold)}")
    labels = [str(index) for index in range(len(choices))]
    return {"question": question, "choices": {"text": choices, "label": labels}, "answerKey": labels[gold]}


def _text(row: Record, key: str) -> str:
    if not (isinstance(text := row.get(key), str) and text.strip()):
        raise ValueError(f"there is no text under {key!r}")
    return text


TASKS: dict[TaskName, Task] = {
    "lambada": Task(
        "lambada/lambada_openai.yaml",
        {"path": "EleutherAI/lambada_openai", "name": "default", "split": "test"},
        _passage,
        lambda item: 0.0,
        tokens=80,
    ),
    "blimp": Task(
        "blimp/_template_yaml",
        {"path": "nyu-mll/blimp", "data_files": "*/train-*.parquet", "split": "train"},  # all 67 configs at once
        _pair,
        lambda item: 0.5,
        tokens=25,
    ),
    "arc-easy": Task(
        "arc/arc_easy.yaml",
        {"path": "allenai/ai2_arc", "name": "ARC-Easy", "split": "test"},
        _question,
        lambda item: 1 / len(item["choices"]["text"]),
        tokens=130,
    ),
}


@dataclass(frozen=True)
class Items:
    """What one task is scored on."""

    task: TaskName
    source: str
    rows: list[Record]

    @property
    def definition(self) -> dict[str, Any]:
        """Read by its path, because lm-eval's own lookup first parses its thousands of tasks."""
        package = importlib.util.find_spec("lm_eval")
        if package is None or package.origin is None:
            raise UserError("Scoring on tasks needs lm-eval.", Remedy("Install the package lm-eval."))
        return dict(yaml.safe_load((Path(package.origin).parent / "tasks" / TASKS[self.task].definition).read_bytes()))

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps([self.definition, self.rows]).encode())

    @property
    def chance(self) -> float:
        return statistics.fmean(map(TASKS[self.task].chance, self.rows))


def parse(names: Iterable[str]) -> dict[TaskName, Path | None]:
    """Each is NAME, or NAME=FILE."""
    chosen: dict[TaskName, Path | None] = {}
    for text in names:
        name, has_file, file = text.partition("=")
        task = next((task for task in TASKS if task == name.strip().lower().replace("_", "-")), None)
        if task is None:
            raise UserError(f"There is no task {name!r}.", Remedy("The tasks are: $tasks.", tasks=", ".join(TASKS)))
        if task in chosen:
            raise UserError(f"The task {task} is named twice.", Remedy("Name it once."))
        if has_file and not Path(file).expanduser().is_file():
            raise UserError(f"There is no file {file!r} for {task}.", Remedy("Name the task alone to use the Hub's."))
        chosen[task] = Path(file).expanduser() if has_file else None
    return chosen


def load_items(task: TaskName, file: Path | None, limit: int, notify: Notify) -> Items:
    """`limit` items, or all with 0. The choice depends on their text alone, and a larger sample holds a smaller."""
    source = file.name if file else TASKS[task].on_hub["path"]
    if file is None:
        with hub_errors(f"the dataset {source}"):
            table = load_dataset(**TASKS[task].on_hub).to_list()
        records: Iterable[Located] = ((f"row {number}", row) for number, row in enumerate(table, 1))
    elif format_of(file) in RECORD_FORMATS:
        records = read_records(file, ReadOptions(notify=notify))
    else:
        raise UserError(f"{source} cannot hold a task's items.", Remedy("Save them as .jsonl, one a line."))
    rows = [_checked(task, record, f"{source}, {place}") for place, record in records if record]
    if not rows:
        raise UserError(f"{source} holds no items.")
    rows.sort(key=lambda row: xxhash.xxh3_64_intdigest(json.dumps(row).encode()))
    return Items(task, source, rows[: limit or None])


def _checked(task: TaskName, record: Record, where: str) -> Record:
    try:
        item = TASKS[task].item({plain_name(key): value for key, value in record.items()})
    except ValueError as error:
        raise UserError(f"{where} is no item of {TITLES[task]}: {error}.", Remedy("Mend or remove it.")) from None
    check_text(json.dumps(item, ensure_ascii=False), where)
    return item
