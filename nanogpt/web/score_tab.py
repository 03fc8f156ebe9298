"""The Score tab: an assistant's report, and one button that sets any run beside chance and beside GPT-2."""

from functools import partial
from html import escape

import gradio as gr

from nanogpt.api import Run
from nanogpt.api.values import TITLES, Accuracy, Progress, TaskScore, score_table
from nanogpt.errors import UserError
from nanogpt.web import markup, worker
from nanogpt.web.access import authorized_user, for_owner
from nanogpt.web.refresh import CONCURRENT, QUEUED, Changes, keep_fresh
from nanogpt.web.report_panel import build_report_panel
from nanogpt.web.start import Starts
from nanogpt.web.wording import NO_MODEL

MAX_SECONDS = 2 * 3600
_ASKS = {
    "lambada": "Guess the last word of a passage.",
    "blimp": "Tell a grammatical sentence from one that is not.",
    "arc-easy": "Answer a school science question.",
}
_ROUNDING = 1e-9  # the interval round an accuracy of 0 need not begin at exactly 0
_ABOUT = "Three tests in English set it beside chance and GPT-2. They take minutes on the CPU, and spend no quota."


def build_score_tab(starts: Starts, tab: gr.Tab) -> None:
    app, standard_tests = starts.app, gr.Accordion("Standard tests", render=False)
    build_report_panel(starts, tab, standard_tests)
    with standard_tests.render():
        status = gr.HTML(elem_id="scoring")
        start = gr.Button("Score this run", variant="primary", visible=False)
        stop = gr.Button("Stop scoring", variant="stop", visible=False)
        results = gr.HTML(elem_id="scores")
    latest: worker.Background | None = None
    scored = ""

    def show(profile: gr.OAuthProfile | None) -> Changes:
        run, is_owner = app.run, authorized_user(profile) is not None
        is_running = is_owner and latest is not None and latest.is_alive()  # first: once it is not, the scores are in
        try:
            record, found = run.record(), _results(run)
        except (UserError, OSError) as error:
            record, found = None, markup.error(error) if is_owner else ""
        if not is_owner:
            news = markup.note(f"The scores of “{run.name}”." if found else f"“{run.name}” has not been scored.")
        elif latest and is_running:
            steps = (each for each in latest.news[::-1] if isinstance(each, Progress))
            fraction, text = next(steps, Progress(0.0, "Loading the model"))
            news = markup.note(f"Scoring “{scored}”. You can leave this page meanwhile.")
            news += markup.progress(round(100 * fraction), 100, f"{fraction:.0%}: {text}…", label="Scoring")
        elif record:
            news = markup.note(f"Is “{run.name}” any good at step {record.step:,}? {_ABOUT}")
            news += _outcome(latest) if latest and scored == run.name else ""
        else:
            news = markup.note(NO_MODEL)
        can_start = is_owner and record is not None and not is_running
        return {status: news, start: gr.update(visible=can_start), stop: gr.update(visible=is_running), results: found}

    def on_start(_: str) -> None:
        nonlocal scored, latest
        if (run := app.run).is_on_disk and not (latest and latest.is_alive()):
            scored, latest = run.name, worker.Background(partial(worker.score, run), MAX_SECONDS)

    again = keep_fresh(show, [status, start, stop, results], tab=tab)
    start.click(for_owner(on_start), **QUEUED).then(**again)  # one click at a time
    stop.click(for_owner(lambda _: latest.stop() if latest else None), **CONCURRENT).then(**again)


def _outcome(scoring: worker.Background) -> str:
    if scoring.was_stopped:
        return markup.note("Scoring was stopped.")
    notes = [markup.warning(notice) for notice in scoring.news if isinstance(notice, str)]
    return "".join(notes) + (markup.error(scoring.error.after("Scoring failed.")) if scoring.error else "")


def _results(run: Run) -> str:
    if not (found := run.task_scores()):
        return ""
    step, measured = run.status().step, min(score.step or 0 for score in found.values())
    stale = f"These are of step {measured:,}, and the run is now at step {step:,}."
    tasks = (_task(run.name, f"<b>{TITLES[task]}</b> {_ASKS[task]}", score) for task, score in found.items())
    header, *rows = score_table(found)
    return (
        (markup.warning(stale) if measured != step else "")
        + markup.note("Longer bars are better. Each whisker is a 95% interval, and the dashed line is chance.")
        + markup.row("pair", *tasks)
        + markup.table(header, rows)
    )


def _task(name: str, title: str, score: TaskScore) -> str:
    bars = _bar(name, score, score.chance, "ours")
    bars += _bar("GPT-2", score.gpt2, score.chance, "other") if score.gpt2 else ""
    return f'<figure class="task"><figcaption>{title}</figcaption>{bars}<p>{verdict(score)}</p></figure>'


def _bar(name: str, score: Accuracy, chance: float, kind: str) -> str:
    low, high = (f"{share:.2%}" for share in score.interval)
    return (
        f'<p class="caption">{escape(name)}: {score.accuracy:.1%}</p>'
        f'<svg class="{kind}" width="100%" height="22" aria-hidden="true">'
        '<rect class="track" y="3" width="100%" height="16"/>'
        f'<rect y="3" width="{score.accuracy:.2%}" height="16"/><line x1="{low}" x2="{high}" y1="11" y2="11"/>'
        + "".join(f'<line x1="{end}" x2="{end}" y1="6" y2="16"/>' for end in (low, high))
        + f'<line class="chance" x1="{chance:.2%}" x2="{chance:.2%}" y1="0" y2="22"/></svg>'
    )


def verdict(score: TaskScore) -> str:
    """A difference counts only if the intervals are apart."""

    def against(name: str, low: float, high: float) -> str:
        ours_low, ours_high = score.interval
        if ours_low > high + _ROUNDING:
            return f"Better than {name}."
        return f"Worse than {name}." if ours_high < low - _ROUNDING else f"Cannot be told from {name}."

    chance = against(f"chance ({score.chance:.0%})", score.chance, score.chance)
    return f"{chance} {against('GPT-2', *score.gpt2.interval)}" if score.gpt2 else chance
