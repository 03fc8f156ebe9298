"""The Score tab: one button that sets a run beside chance and beside GPT-2."""

import threading
from html import escape

import gradio as gr

from nanogpt.api import Run
from nanogpt.errors import UserError
from nanogpt.store import checkpoint, scores
from nanogpt.store.scores import Accuracy, TaskName, TaskScore
from nanogpt.web import markup
from nanogpt.web.access import authorized_user, require_authorized
from nanogpt.web.refresh import CONCURRENT, Changes, keep_fresh
from nanogpt.web.scoring import Scoring
from nanogpt.web.state import AppState

_ASKS: dict[TaskName, str] = {
    "lambada": "Guess the last word of a passage.",
    "blimp": "Tell a grammatical sentence from one that is not.",
    "arc-easy": "Answer a school science question.",
}
_ROUNDING = 1e-9  # the interval round an accuracy of 0 need not begin at exactly 0
_ABOUT = "Three tests in English set it beside chance and GPT-2. They take minutes on the CPU, and spend no quota."


def build_score_tab(app: AppState, tab: gr.Tab) -> None:
    status = gr.HTML(elem_id="scoring")
    start = gr.Button("Score this run", variant="primary", visible=False)
    stop = gr.Button("Stop scoring", variant="stop", visible=False)
    results = gr.HTML(elem_id="scores")
    latest: Scoring | None = None
    starting = threading.Lock()

    def show(profile: gr.OAuthProfile | None) -> Changes:
        run, is_owner = app.run, authorized_user(profile) is not None
        is_running = is_owner and latest is not None and latest.is_running  # first: once it is not, the scores are in
        try:
            current, found = checkpoint.latest(run.files), _results(run)
        except (UserError, OSError) as error:
            current, found = None, markup.error(error) if is_owner else ""
        if not is_owner:
            news = markup.note(f"The scores of “{run.name}”." if found else f"“{run.name}” has not been scored.")
        elif latest and is_running:
            fraction, text = latest.progress
            news = markup.note(f"Scoring “{latest.run.name}”. You can leave this page meanwhile.")
            news += markup.progress(round(100 * fraction), 100, f"{fraction:.0%}: {text}…", label="Scoring")
        elif current:
            news = markup.note(f"Is “{run.name}” any good at step {current.record.step:,}? {_ABOUT}")
            news += _outcome(latest) if latest and latest.run.path == run.path else ""
        else:
            news = markup.note("There is no model yet. Press Start on the Train tab first.")
        can_start = is_owner and current is not None and not is_running
        return {status: news, start: gr.update(visible=can_start), stop: gr.update(visible=is_running), results: found}

    @markup.toasting
    def on_start(profile: gr.OAuthProfile | None) -> None:
        nonlocal latest
        require_authorized(profile)
        with starting:
            if checkpoint.folders(app.run.files) and not (latest and latest.is_running):
                latest = Scoring(app.run)

    @markup.toasting
    def on_stop(profile: gr.OAuthProfile | None) -> None:
        require_authorized(profile)
        if latest:
            latest.stop()

    again = keep_fresh(show, [status, start, stop, results], tab=tab)
    start.click(on_start, **CONCURRENT).then(**again)
    stop.click(on_stop, **CONCURRENT).then(**again)


def _outcome(scoring: Scoring) -> str:
    if scoring.was_stopped:
        return markup.note("Scoring was stopped.")
    notes = [markup.note(notice, "warning") for notice in scoring.notices]
    return "".join(notes) + (markup.error(f"Scoring failed. {scoring.error}") if scoring.error else "")


def _results(run: Run) -> str:
    if not (found := run.task_scores()):
        return ""
    step, measured = run.status().step, min(score.step or 0 for score in found.values())
    stale = f"These are of step {measured:,}, and the run is now at step {step:,}."
    header, *rows = scores.rows(found)
    return (
        (markup.note(stale, "warning") if measured != step else "")
        + markup.note("Longer bars are better. Each whisker is a 95% interval, and the dashed line is chance.")
        + markup.side_by_side(*(_task(run.name, task, score) for task, score in found.items()))
        + markup.table(header, rows)
    )


def _task(name: str, task: TaskName, score: TaskScore) -> str:
    bars = [_bar(name, score, score.chance, "ours")]
    if score.gpt2:
        bars.append(_bar("GPT-2", score.gpt2, score.chance, "other"))
    return (
        f'<figure class="task"><figcaption><b>{scores.TITLES[task]}</b> {_ASKS[task]}</figcaption>'
        f"{''.join(bars)}<p>{verdict(score)}</p></figure>"
    )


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
