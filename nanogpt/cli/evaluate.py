"""`eval`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nanogpt.cli import options as o
from nanogpt.errors import UserError
from nanogpt.io.terminal import ProgressLine, say, show, table

if TYPE_CHECKING:
    from nanogpt.store.scores import Scores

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
    if limit is not None and not tasks:
        raise UserError("--limit counts the items of a task. Add --task, or leave it out.")
    with ProgressLine(f"Scoring {name}") as line:
        from nanogpt.api import evaluate_model, open_model, run_or_none
        from nanogpt.evaluate.task_scoring import Request, score_tasks
        from nanogpt.store import scores

        def report(now: scores.Progress) -> None:
            line.show(now.text, now.fraction)

        run, request = run_or_none(name, best=best), Request.of(tasks, limit, baseline)  # refused before any scoring
        if not (run or data or tasks):
            raise UserError(f"{name} is not a run, so it has no validation text. Give --data or --task.")
        if run and against:
            ours, theirs = map(asdict, run.evaluate_against(against, data, best=best, device=device))
        elif run:
            ours, theirs = asdict(run.evaluate(data, best=best, device=device)), {}
        else:
            ours, theirs = (
                asdict(evaluate_model(m, data, device=device)) if m and data else {} for m in (name, against)
            )
        our_tasks: Scores = {}
        their_tasks: Scores = {}
        if tasks and run:
            options: dict[str, Any] = {"limit": limit, "baseline": baseline, "best": best, "device": device}
            our_tasks = run.evaluate_tasks(tasks, **options, on_progress=report)
        elif tasks:
            our_tasks = score_tasks(open_model(name, device=device), request, say, report)
        if tasks and against:
            other = open_model(against, device=device)
            for task, score in zip(tasks, our_tasks.values(), strict=True):  # the same items, whatever its size
                their_tasks |= score_tasks(other, Request.of([task], score.items, baseline=False), say, report)
    if as_json:
        nested = {"against": {"model": against} | theirs | _as_facts(their_tasks)} if against else {}
        show(ours | _as_facts(our_tasks) | nested, as_json=True)
        return
    if ours:
        show(ours | {f"bits per byte of {against}": theirs.get("bits_per_byte")})
    if tasks:
        rows = scores.rows(our_tasks)
        for row, cell in zip(rows, [against, *map(str, their_tasks.values())] if against else [], strict=False):
            row.insert(2, cell)
        print("\n" * bool(ours) + table(rows))
        say(scores.HOW_TO_READ)


def _as_facts(measured: "Scores") -> dict[str, Any]:
    return {"tasks": {task: score.model_dump() for task, score in measured.items()}} if measured else {}
