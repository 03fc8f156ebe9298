"""`eval`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nanogpt.cli import options as o
from nanogpt.errors import UserError
from nanogpt.io.terminal import escape_controls, messages, say, show, table

if TYPE_CHECKING:
    from nanogpt.api import Run
    from nanogpt.store.scores import Progress, Scores

Tasks = Annotated[
    list[str] | None, Option("--task", metavar="NAME[=FILE]", help="lambada, blimp or arc-easy. May be repeated.")
]
Limit = Annotated[int | None, Option(min=0, help="Items a task; 0 is all. By default a file whole, or a sample.")]


def evaluate(
    name: o.ModelName,
    data: Annotated[str | None, Option(metavar="SOURCE", help="All of this, not the run's validation text.")] = None,
    against: Annotated[str | None, Option(metavar="MODEL", help="Also score this run or pretrained model.")] = None,
    tasks: Tasks = None,
    limit: Limit = None,
    baseline: Annotated[bool, Option(help="Measure GPT-2 on the same items.")] = True,
    best: o.Best = False,
    device: o.DeviceName = None,
    as_json: o.AsJson = False,
) -> None:
    """Score a model in loss, perplexity and bits per byte, and on tasks."""
    from nanogpt.api import open_model, run_or_none
    from nanogpt.evaluate.task_scoring import Request, score_tasks

    run, tasks = run_or_none(name, best=best), tasks or []
    request = Request.of(tasks, limit, baseline)  # a mistake shows before anything is scored
    if limit is not None and not tasks:
        raise UserError("--limit counts the items of a task. Add --task, or leave it out.")
    if not (run or data or tasks):
        raise UserError(f"{name} is not a run, so it has no validation text. Give --data or --task.")
    ours, theirs = _losses(run, name, data, against, best, device)
    our_tasks: Scores = {}
    their_tasks: Scores = {}
    if tasks:
        with _progress_bar() as on_progress:
            options: dict[str, Any] = {"limit": limit, "baseline": baseline, "on_progress": on_progress}
            if run:
                our_tasks = run.evaluate_tasks(tasks, best=best, device=device, **options)
            else:
                our_tasks = score_tasks(open_model(name, device=device), request, say, on_progress)
            if against:
                other = open_model(against, device=device)
                for task, score in zip(tasks, our_tasks.values(), strict=True):
                    their_tasks |= score_tasks(other, Request.of([task], score.items, False), say, on_progress)
    if as_json:
        nested = {"against": {"model": against} | theirs | _as_facts(their_tasks)} if against else {}
        show(ours | _as_facts(our_tasks) | nested, as_json=True)
        return
    if ours:
        show(ours | {f"bits per byte of {against}": theirs.get("bits_per_byte")})
    if tasks:
        _print_tasks(our_tasks, [against or "", *map(str, their_tasks.values())] * bool(against), after_text=bool(ours))


def _losses(
    run: "Run | None", name: str, data: str | None, against: str | None, best: bool, device: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's and the other's. Empty where there is nothing to score."""
    from nanogpt.api import evaluate_model

    if run and against:
        ours, theirs = run.evaluate_against(against, data, best=best, device=device)
        return asdict(ours), asdict(theirs)
    if run:
        return asdict(run.evaluate(data, best=best, device=device)), {}
    first, second = (asdict(evaluate_model(m, data, device=device)) if m and data else {} for m in (name, against))
    return first, second


def _as_facts(measured: "Scores") -> dict[str, Any]:
    return {"tasks": {task: score.model_dump() for task, score in measured.items()}} if measured else {}


def _print_tasks(measured: "Scores", extra_column: Sequence[str], *, after_text: bool) -> None:
    from nanogpt.store import scores

    rows = [[*row[:2], *extra_column[n : n + 1], *row[2:]] for n, row in enumerate(scores.rows(measured))]
    print("\n" * after_text + table(rows))
    say(scores.HOW_TO_READ)


@contextmanager
def _progress_bar() -> Iterator[Callable[["Progress"], None]]:
    import rich.progress as rich

    columns = (rich.BarColumn(), rich.TaskProgressColumn(), rich.TextColumn("{task.description}", markup=False))
    options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "disable": not messages.is_terminal}
    with rich.Progress(*columns, console=messages, **options) as bar:
        job = bar.add_task("", total=1)
        yield lambda now: bar.update(job, completed=now.fraction, description=escape_controls(now.text))
