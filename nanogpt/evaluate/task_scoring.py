"""Scores a model on tasks, beside GPT-2 on the same items."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from huggingface_hub import cached_assets_path
from pydantic import ValidationError

from nanogpt.config.settings import HUB_PREFIX, is_int
from nanogpt.data.tokenizer import GPT2_REPO
from nanogpt.errors import Notify, UserError, require
from nanogpt.evaluate.inference import Model
from nanogpt.evaluate.tasks import TASKS, Items, load_items, parse
from nanogpt.hub import mirror
from nanogpt.io.files import atomic_write
from nanogpt.store import lock, scores
from nanogpt.store.record import Record
from nanogpt.store.run import RunFolder
from nanogpt.store.scores import TITLES, Accuracy, Progress, Scores, TaskName, TaskScore

# Of each task from the Hub, so that a CPU takes minutes.
SAMPLE_ITEMS, LARGE_SAMPLE_ITEMS, LARGE_PARAMETERS = 500, 100, 200 * 10**6
GPT2_PARAMETERS = 124 * 10**6  # only to weigh its share of the progress


class Request(NamedTuple):
    tasks: dict[TaskName, Path | None]  # each from a file, or else from the Hub
    limit: int | None  # 0 is all; None is all of a file, and a sample from the Hub
    baseline: bool

    @classmethod
    def of(cls, names: Sequence[str] | None, limit: int | None, baseline: bool) -> Self:
        require(limit is None or is_int(limit, 0), "limit must be an integer, 0 or more.")
        return cls(parse([names] if isinstance(names, str) else names or TASKS), limit, baseline)


def score_tasks(
    model: Model,
    request: Request,
    notify: Notify,
    on_progress: Callable[[Progress], object] | None,
    earlier: Iterable[TaskScore] = (),
) -> Scores:
    """GPT-2 is measured only on items for which neither the `earlier` scores nor the cache have its own."""
    (tasks, limit, baseline), report = request, on_progress or (lambda _: None)
    parameters = sum(weight.numel() for weight in model.network.parameters())
    sample = SAMPLE_ITEMS if parameters <= LARGE_PARAMETERS else LARGE_SAMPLE_ITEMS
    chosen = []
    for task, file in tasks.items():
        report(Progress(0.0, f"Reading {TITLES[task]}"))
        chosen.append(load_items(task, file, (0 if file else sample) if limit is None else limit, notify))
    stored = {score.digest: score.gpt2 for score in earlier}
    gpt2 = {items.task: stored.get(items.digest) or _cached(items) for items in chosen}
    missing = [items for items in chosen if baseline and gpt2[items.task] is None]
    # Progress is counted in parameters times tokens.
    done, total = 0, parameters * sum(map(_size, chosen)) + GPT2_PARAMETERS * sum(map(_size, missing))

    def measure(model: Model, parameters: int, items: Items) -> Accuracy:
        from nanogpt.evaluate.harness import accuracy_on

        nonlocal done
        text, work = f"{model.name} on {TITLES[items.task]}", parameters * _size(items)
        report(Progress(done / total, text))
        accuracy = accuracy_on(items, model, notify, lambda part: report(Progress((done + part * work) / total, text)))
        done += work
        return accuracy

    ours = {items.task: measure(model, parameters, items) for items in chosen}
    if missing:
        try:
            report(Progress(done / total, "Loading GPT-2"))
            other = replace(Model.from_pretrained(HUB_PREFIX + GPT2_REPO), name="GPT-2")
        except UserError as error:
            notify(error.problem.after("GPT-2 was not measured."))
        else:
            other.network.to(next(model.network.parameters()).device)
            gpt2 |= {items.task: _cache(items, measure(other, GPT2_PARAMETERS, items)) for items in missing}
    report(Progress(1.0, "Done"))
    return {
        items.task: TaskScore(
            **dict(ours[items.task]),
            chance=items.chance,
            gpt2=gpt2[items.task],
            source=items.source,
            digest=items.digest,
        )
        for items in chosen
    }


def keep(run: RunFolder, record: Record, measured: Scores, step: int, notify: Notify) -> Scores:
    """Store the scores, and update the card in a repo that this disk mirrors to. A training run pushes by itself."""
    new = {task: score.model_copy(update={"step": step}) for task, score in measured.items()}
    scores.add(run.folder, record, new)
    repo, seen = record.settings.hub, run.live.hub.read()
    if repo and seen and seen.repo == repo and mirror.has_token() and not lock.holder(run):
        try:
            mirror.push(run, repo)
        except UserError as error:
            notify(error.problem.after(f"The scores are saved in the run, and will reach {repo} with its next push."))
    return new


def _size(items: Items) -> int:
    return len(items.rows) * TASKS[items.task].tokens


def _cache_file(items: Items) -> Path:
    return cached_assets_path("nanogpt", "scores", GPT2_REPO) / f"{items.digest}.json"


def _cached(items: Items) -> Accuracy | None:
    try:
        return Accuracy.model_validate_json(_cache_file(items).read_bytes())
    except (OSError, ValidationError):
        return None


def _cache(items: Items, accuracy: Accuracy) -> Accuracy:
    with suppress(OSError), atomic_write(_cache_file(items)) as partial:
        partial.write_text(accuracy.model_dump_json())
    return accuracy
