"""What the Train tab shows, worked out from the run's folder."""

import functools
import os
import re
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from nanogpt import units
from nanogpt.config.files import SPACE_VARIABLE
from nanogpt.errors import UserError, explain
from nanogpt.export.chart import line_chart
from nanogpt.io.hub_client import page_of
from nanogpt.plan import plan as planning
from nanogpt.plan.cost import MIN_STEPS, Cost, slider_range
from nanogpt.plan.estimate import Estimate
from nanogpt.runner.doctor import cost_notice
from nanogpt.store import checkpoint, lock, metrics
from nanogpt.store.live import Activity, HubStatus
from nanogpt.store.metrics import History, Point
from nanogpt.store.record import Record, bits_per_byte
from nanogpt.store.run import RunFolder
from nanogpt.store.status import Status, for_visitors
from nanogpt.train import estimates
from nanogpt.web import access, markup, timing, train_more
from nanogpt.web.state import AppState
from nanogpt.web.wording import for_page, reworded

_SENTENCES = {
    "paused": "Paused. Start goes on from the last checkpoint.",
    "finished": "Finished.",
    "failed": "Stopped by an error.",
}
_reading = threading.Lock()


@dataclass(frozen=True)
class View:
    summary: str  # HTML, as is each text but the log and the report
    figures: str = ""
    advice: str = ""
    samples: str = ""
    log: str = ""
    chart: str = ""
    slider: tuple[int, int, bool] = (MIN_STEPS, 100, False)  # its value, its maximum, whether it moves
    start: tuple[bool, bool] = (True, False)  # whether it is shown, and whether it can be pressed
    more: str = ""  # what Train more does by default, in plain text; empty if it is not on offer
    can_train_more: bool = False
    can_stop: bool = False
    is_first_visit: bool = False
    offers_sample: bool = False
    is_diverged: bool = False
    check: str = ""  # what a check costs, or how far it is; empty for those who may not run one
    can_check: bool = False
    report: str = ""


@functools.lru_cache(maxsize=32)
def _history(path: Path) -> History:
    return History(path)


def history_of(run: RunFolder) -> tuple[dict[str, list[Point]], list[tuple[int, str]]]:
    """Its curves and its samples."""
    with _reading:
        history = _history(run.metrics).refresh()
        return history.curves, history.samples


def view(
    app: AppState, *, is_authorized: bool, who: str = "", is_driver: bool = False, now: datetime | None = None
) -> View:
    """Visitors who may not train see the state and the curves, and no path, private repo or text from the data.

    `who` is the viewer's account, and `now` is in their time zone.
    """
    try:
        return _view(app, who, now or datetime.now(UTC), is_authorized=is_authorized, is_driver=is_driver)
    except (UserError, OSError) as error:  # such as a run of a newer format; the other tabs must still work
        sentence = for_page(explain(error)) if is_authorized else _SENTENCES["failed"]
        return View(markup.headline(app.run.name, "failed", sentence))


def _view(app: AppState, who: str, now: datetime, *, is_authorized: bool, is_driver: bool) -> View:
    run = app.run.files
    facts, current, note = app.status(app.run), checkpoint.latest(run), run.live.hub.read()
    facts = facts if is_authorized else for_visitors(run, facts)
    curves, texts = history_of(run)
    record = current.record if current else None
    cost, steps_left, plan = _estimate(app, record)
    default, most = slider_range(cost)
    steps = app.controls.steps_per_request or default
    is_running = facts.state == "running"
    is_busy = is_running or app.is_checking
    diagnosis = app.doctor.diagnosis if app.doctor else None
    is_diverged = bool(note and note.diverged and not is_running)
    wasteful = app.backend.advice(steps, cost, steps_left)
    samples = (markup.quote(f"What it wrote at step {step:,}", text) for step, text in reversed(texts))
    activity, spent = run.live.activity.read(), app.spent.of(run, record, is_running=is_running) if record else 0
    refusal = app.quotas.refusal(who) if is_authorized else None
    state, sentence = _headline(app, facts, plan, activity, refusal, now, is_authorized=is_authorized)
    notes = (
        _start_notes(app, facts, activity, is_driver=is_driver) + _notes(app, record, note)
        if is_authorized
        else [markup.note(_WATCHING)]
    )
    if refusal and timing.is_out_of_quota(refusal, now) and state not in ("out_of_quota", "running"):
        when = timing.clock_time(timing.quota_returns(refusal) or now.timestamp(), now)
        notes.append(markup.note(f"Your GPU quota, which all your runs share, is used up until {when}.", "warning"))
    offers_more = is_authorized and facts.state == "finished" and record is not None and not is_busy
    is_done = facts.state == "finished" and record is not None and not _start_would_act(app, record, facts)
    log = reworded(run.log_tail(6000)) if is_authorized else ""
    return View(
        summary=markup.headline(run.name, state, sentence)
        + (_progress(run, facts, record, cost, spent) if record else "")
        + "".join(notes),
        figures=_figures(app, facts, record, note, activity, spent) + _links(run, facts, is_authorized=is_authorized)
        if record
        else "",
        advice=markup.note(wasteful, "warning") if wasteful and is_authorized else "",
        samples="".join(samples) if is_authorized else "",
        log="".join(reversed(re.split(r"(?m)^(?=\d{4}-\d\d-)", log))),
        chart=line_chart("Loss", curves) if curves["training"] else "",
        slider=(steps, max(most, steps), is_authorized),
        start=(
            not (is_done and offers_more),
            is_authorized and not app.is_checking and (not is_running or app.waits_for_tab),
        ),
        more=train_more.offer(record, cost, app.backend).hint if record and offers_more else "",
        can_train_more=offers_more,
        can_stop=is_authorized and is_busy,
        is_first_visit=is_authorized and facts.state == "new" and not is_busy,
        offers_sample=is_authorized and not is_running and app.no_default_data is not None,
        is_diverged=is_authorized and is_diverged,
        check=_check_note(app) if is_authorized else "",
        can_check=is_authorized and not is_busy,
        report=diagnosis.text() if diagnosis and is_authorized else "",
    )


def _check_note(app: AppState) -> str:
    if app.doctor and app.is_checking:
        return markup.note(f"Checking. {app.doctor.progress}… Stop ends the check.")
    what = "A check trains a throwaway model, eagerly and then compiled, and gives a report. Your runs are left alone."
    return markup.note(f"{what} {cost_notice(app.backend)}")


_WAITING = "Waiting for the Hub, which may hold this run. The page keeps trying."
_WATCHING = (
    "You are watching. To train, sign in as this Space's owner, or duplicate the Space. If signing in leaves you "
    "signed out here, allow third-party cookies for huggingface.co in your browser."
)


def _estimate(app: AppState, record: Record | None) -> tuple[Cost, int, Estimate | None]:
    """What a chunk costs, the steps that are left, and the plan if the run does not exist yet."""
    if record:
        return Cost.of(record, app.kind), record.total_steps - record.step, None
    planned = planning.plan(app.defaults, app.backend.machine("auto"))
    settings, plan = planned.settings, planned.estimate
    return Cost(estimates.step_seconds(settings, plan.parameters, app.kind), 2, 2), plan.total_steps, plan


def _headline(
    app: AppState,
    facts: Status,
    plan: Estimate | None,
    activity: Activity | None,
    refusal: Activity | None,
    now: datetime,
    *,
    is_authorized: bool,
) -> tuple[str, str]:
    """The badge, and the sentence under it."""
    state = facts.state
    if app.hub_sync.is_waiting and app.hub_sync.fetch_problem(app.run):
        return "waiting", _WAITING
    if state == "running":
        return state, _doing(app) if is_authorized else "Training."
    if is_authorized and facts.hub_repo and not facts.checkpoint:
        held = "may still hold it" if facts.hub_step is None else f"still holds step {facts.hub_step:,}"
        return state, f"It was deleted from this disk, but {facts.hub_repo} {held}. Start fetches it from there."
    if plan and state == "new":
        return state, _invitation(app, plan, is_authorized=is_authorized)
    if state == "out_of_quota":
        if refusal is None or refusal != activity:  # another account's quota, or a later Start knows better
            return "paused", _SENTENCES["paused"]
        return state if timing.is_out_of_quota(refusal, now) else "paused", for_page(timing.come_back(refusal, now))
    if is_authorized and activity and (state, activity.state) == ("paused", "running"):
        return state, f"The last Start was cut off, as by a restart or a crash. Start goes on from step {facts.step:,}."
    is_told = is_authorized and activity and activity.state == state
    return state, for_page(str(activity)) if activity and is_told else _SENTENCES[state]


def _doing(app: AppState) -> str:
    live, holder = app.run.files.live, lock.holder(app.run.files)
    if app.waits_for_tab and not live.stop_requested():
        return "Waiting for the tab that pressed Start, which is closed or offline. Press Start to go on from this one."
    by = f" Started by {holder.who}." if holder and not holder.who.startswith(access.LOCAL_USER) else ""
    return f"{'Stopping. ' if live.stop_requested() else ''}{live.describe()}…{by}"


def _invitation(app: AppState, plan: Estimate, *, is_authorized: bool) -> str:
    """The plan has not seen the text, and little text gets a smaller or a shorter run."""
    if not is_authorized:
        return "Nothing has been trained here yet."
    size, time = units.count(plan.parameters), f"{units.duration(plan.seconds)} of {plan.device.upper()} time"
    if app.no_default_data or "data" in app.defaults:
        return f"Press Start to train a GPT of up to {size} parameters to fit its text, in up to about {time}."
    return f"Press Start to train a GPT of {size} parameters, in about {time}."


def _start_notes(app: AppState, facts: Status, activity: Activity | None, *, is_driver: bool) -> list[str]:
    notes = [markup.note(for_page(notice), "warning") for notice in app.notices]
    if app.reopen_problem and not app.hub_sync.fetch_problem(app.run):
        notes.append(markup.note(for_page(f"This may not be the run last trained. {app.reopen_problem}"), "warning"))
    if facts.state == "running" and is_driver:
        notes.append(markup.note("Keep this tab open, in view or not. Reloading is safe; closing it pauses the run."))
    if activity and (facts.state, activity.state) == ("finished", "failed"):  # as when Train more was refused
        notes.append(markup.error(activity.message))
    return notes


def _start_would_act(app: AppState, record: Record, facts: Status) -> bool:
    """On a finished run it may: by a push that is due, or because the app was launched with more steps."""
    request, note = app.request_defaults(app.run, ""), app.run.files.live.hub.read()
    has_repo = record.settings.hub or request["default_hub"] or request["overrides"].get("hub")
    if has_repo and (facts.hub_step != record.step or (note and note.problem)):
        return True
    return not record.phase.start and request["overrides"].get("steps", 0) > record.total_steps


def _progress(run: RunFolder, facts: Status, record: Record, cost: Cost, spent: float) -> str:
    step_seconds = timing.live_step_seconds(run, record, facts.live_step) or cost.step
    return markup.progress(facts.live_step, *timing.progress(record, facts.live_step, step_seconds, spent))


def _figures(
    app: AppState, facts: Status, record: Record, note: HubStatus | None, activity: Activity | None, spent: float
) -> str:
    row = metrics.last_row(app.run.files.metrics)
    figures = {
        "Checkpoint": f"step {record.step:,}",
        "Loss": f"{row['loss']:.3f}" if row else "none yet",
        "Validation": f"{facts.val_bits_per_byte:.3f} bits/byte" if facts.val_bits_per_byte else "none yet",
        "Speed": f"{units.count(speed)} tokens/s" if (speed := row and row.get("tokens_per_second")) else "none yet",
    }
    if record.phase.val_loss_before is not None and record.step > record.phase.start:
        before = bits_per_byte(record.phase.val_loss_before, record.data.bytes_per_token)
        figures["Validation"] += f", from {before:.3f} at step {record.phase.start:,}"
    if record.data.trained_rows and facts.val_bits_per_byte:
        figures["Validation"] += ", on rows that it trains on"
    figures["GPU time" if app.backend.is_metered else "Time trained"] = units.duration(spent)
    if activity and activity.cap_seconds and facts.state == "running":
        used = units.duration(spent - activity.run_seconds + activity.start_seconds)
        figures["GPU time, this Start"] = f"{used} of {units.duration(activity.cap_seconds)}"
    if not record.settings.hub:
        figures["Hub"] = "no repo"
    elif facts.hub_step is None:
        figures["Hub"] = "not uploaded yet"
    elif note and note.diverged:
        figures["Hub"] = "diverged"
    else:
        behind = record.step - facts.hub_step
        figures["Hub"] = (
            f"{behind:,} steps behind" if behind > 0 else "behind" if note and note.problem else "up to date"
        )
    return markup.tiles(figures)


def _links(run: RunFolder, facts: Status, *, is_authorized: bool) -> str:
    repo = facts.hub_repo
    return markup.row(
        markup.link("Download the checkpoint", f"download/{run.name}/run", is_download=True) if is_authorized else "",
        markup.link(f"{repo} on the Hub", page_of(repo)) if repo else "",
    )


def _notes(app: AppState, record: Record | None, note: HubStatus | None) -> list[str]:
    notes = [markup.error(app.problem)] if app.problem else []
    if ignored := ", ".join(f"{name}={os.environ[name]}" for name in access.ignored_variables()):
        cause = f"This Space ignores {ignored}, which may have been copied from the Space that it was duplicated from."
        remedy = f"In its settings, remove what is not yours, then set {SPACE_VARIABLE} to {os.environ['SPACE_ID']}."
        notes.append(markup.note(f"{cause} {remedy}", "warning"))
    if app.no_default_data:
        offer = "This new run can train on the built-in sample, Python's documentation, instead."
        notes.append(
            markup.note(f"FineWeb-Edu cannot be read from here. {reworded(app.no_default_data)} {offer}", "warning")
        )
    request = app.request_defaults(app.run, "")
    if access.is_space() and not (
        (record and record.settings.hub) or request["default_hub"] or request["overrides"].get("hub")
    ):
        loss = "This run has no Hub repo, and a restart of the Space wipes its disk."
        notes.append(markup.note(f"{loss} Add a write token as the secret HF_TOKEN to keep it.", "warning"))
    if note and note.problem and lock.holder(app.run.files):
        notes.append(markup.note(f"The Hub is behind; training goes on. {reworded(note.problem)}", "warning"))
    elif record and note and note.problem and not note.diverged and note.repo == record.settings.hub:
        notes.append(markup.note(reworded(_unpushed(app, record, note)), "warning"))
    if record and note and note.exposure and note.repo == record.settings.hub:
        notes.append(markup.note(note.exposure, "warning"))
    return notes


def _unpushed(app: AppState, record: Record, note: HubStatus) -> str:
    if note.step is None:
        lost = "the whole run"
    elif note.step < record.step:
        lost = f"steps {note.step + 1:,} to {record.step:,}"
    else:
        lost = "no steps"
    cause = "A restart of the Space" if access.is_space() else "A failure of this disk"
    then = "The page keeps trying, with no GPU." if app.hub_sync.watches(app.run.files) else "Start tries again."
    return f"{note.repo} is not up to date. {note.problem} {cause} would lose {lost}. {then}"
