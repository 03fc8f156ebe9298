"""What the Train tab shows, worked out from the selected run."""

import json
import math
import os
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from nanogpt import units
from nanogpt.api import planning
from nanogpt.api.download import why_not_elsewhere
from nanogpt.api.hub import page_of
from nanogpt.api.values import Activity, HubStatus, Record, bits_per_byte, line_chart
from nanogpt.config.files import SPACE_VARIABLE
from nanogpt.errors import Problem, UserError
from nanogpt.web import access, markup
from nanogpt.web.report_panel import result
from nanogpt.web.start import HOW_MUCH, Starts
from nanogpt.web.wording import ending, worded

_DAY = 24 * 3600
_SENTENCES = {
    "new": "Nothing has been trained here yet.",
    "running": "Training.",
    "paused": "Paused. Start goes on from the last checkpoint.",
    "finished": "Finished.",
    "failed": "Stopped by an error.",
}
_WATCHING = (
    "You are watching. To train, sign in as this Space's owner, or duplicate the Space. If signing in leaves you "
    "signed out here, allow third-party cookies for huggingface.co in your browser."
)
_NO_TAB = "Waiting for the tab that pressed Start, which is closed or offline. Press Start to go on from this one."
_CHECKING = "Checking. {}… Stop ends the check."
_CHECK = "A check trains a throwaway model, eagerly and then compiled, and gives a report. Your runs are left alone."


# By the part's id: a text, or whether it is visible, or else its properties. What is empty or left out is hidden.
View = dict[str, str | bool | dict[str, Any]]
_LOCKED: View = {
    "start": {"visible": True, "interactive": False},
    "stop": {"visible": True, "interactive": False},
    "details": {"open": True},
}


def view(starts: Starts, who: str | None = None, tab: str = "", now: datetime | None = None) -> View:
    """`who` is the viewer if they may train, `tab` is their browser's, and `now` is in their time zone.

    Visitors see the state and the curves, and no path, private repo or text from the data.
    """
    try:
        seen = _Seen(starts, is_owner=who is not None)
        return seen.for_owner(who, tab, now or datetime.now(UTC)) if who else seen.for_visitors()
    except (UserError, OSError) as error:  # such as a run of a newer format; the other tabs must still work
        summary = markup.headline(starts.app.run.name, "failed", worded(error) if who else _SENTENCES["failed"])
        return _LOCKED | {"summary": summary, "slider": {"value": json.dumps([planning.MIN_STEPS, 100, False])}}


class _Seen:
    """The selected run, read once."""

    def __init__(self, starts: Starts, *, is_owner: bool) -> None:
        self.starts, self.app, self.is_owner = starts, (app := starts.app), is_owner
        self.run = run = app.run
        self.facts = app.status(run) if is_owner else run.for_visitors(app.status(run))
        self.record, self.live, self.history = run.record(), run.live(), run.history(self.facts)
        self.outlook = planning.outlook(self.record, app.defaults, app.backend, app.controls.steps_per_request)
        self.is_assistant = bool(self.record and self.record.task.takes_messages)
        self.is_running, self.spent = self.facts.state == "running", 0.0
        # It never runs backwards. The runner's count is a little above the checkpoint's, and outlasts a restart.
        if record := self.record:
            app.spent[record.id] = max(app.spent.get(record.id, 0), self.live.seconds)
            self.spent = max(app.spent[record.id], record.held_seconds)

    def for_visitors(self) -> View:
        state = "paused" if self.facts.state == "out_of_quota" else self.facts.state  # a quota is the account's
        return self._view(state, _SENTENCES[state], markup.note(_WATCHING))

    def for_owner(self, who: str, tab: str, now: datetime) -> View:
        app, note, is_busy = self.app, self.live.hub, self.is_running or self.app.is_checking
        app.viewed_at = time.monotonic()
        state, sentence = self._headline(refusal := self.starts.refusal(who), now)
        notes = [*self._start_notes(is_driver=self.starts.is_driven_by(who, tab)), *self._hub_notes()]
        if refusal and state not in ("out_of_quota", "running") and (back := _quota_returns(refusal)) > now:
            when = _clock_time(back, now)
            notes.append(markup.warning(f"Your GPU quota, which all your runs share, is used up until {when}."))
        samples = (markup.quote(f"What it wrote at step {step:,}", text) for step, text in self.history.samples[::-1])
        doctor, check = app.doctor, f"{_CHECK} {planning.cost_notice(app.backend)}"
        finished = self.record if self.facts.state == "finished" and not (is_busy or self.facts.training_on) else None
        can_start = not app.is_checking and (not self.is_running or self.starts.waits_for_tab)
        return self._view(state, sentence, "".join(notes)) | {
            "welcome": self.facts.state == "new" and not is_busy,
            "data": not self.is_running and app.no_default_data is not None,
            "keep": bool(note and note.diverged and not self.is_running),
            "amount": {"visible": True, "info": self._more(finished)} if finished and not self.is_assistant else False,
            "elsewhere": _elsewhere(self.run.name, self.record) if self.record and not is_busy else "",
            "grow": self._grow_box(finished),
            "more": finished is not None and not self.is_assistant,
            "next-steps": finished is not None and self.is_assistant,
            **dict.fromkeys(("predict-tab", "improve-tab"), self.is_assistant),
            "start": {"visible": not finished or self._start_would_act(finished), "interactive": can_start},
            "stop": {"visible": is_busy or not (finished and self.is_assistant), "interactive": is_busy},
            "advice": markup.warning(self.outlook.advice) if self.outlook.advice else "",
            "samples": "".join(samples),
            "log": "".join(reversed(re.split(r"(?m)^(?=\d{4}-\d\d-)", self.history.log))),
            "check": markup.note(_CHECKING.format(doctor.progress) if doctor and app.is_checking else check),
            "run-check": not is_busy,
            "report": doctor.diagnosis.text() if doctor and doctor.diagnosis else "",
        }

    def _view(self, state: str, sentence: str, notes: str) -> View:
        record, curves, step = self.record, self.history.curves, self.facts.live_step
        if self.app.is_fetch_due and self.app.fetch_problem(self.run):
            state, sentence = "waiting", "Waiting for the Hub, which may hold this run. The page keeps trying."
        if record:
            speed = self.history.chunk_speed
            step_seconds = record.settings.tokens_per_step / speed if speed else self.outlook.step_seconds
            notes = markup.progress(step, *progress(record, step, step_seconds, self.spent)) + notes
        return _LOCKED | {
            "summary": markup.headline(self.run.name, state, sentence) + notes,
            "figures": self._figures(record) if record else "",
            "prospects": self._prospects(record) if record and not self.is_running else "",
            "result": result(self.run) if self.is_assistant and not self.is_running else "",
            "details": {"open": not self.is_assistant},
            "chart": line_chart("Loss", curves, record.growth_marks if record else {}) if curves["training"] else "",
            "slider": {"value": json.dumps([self.outlook.steps, self.outlook.most_steps, self.is_owner])},
        }

    def _headline(self, refusal: Activity | None, now: datetime) -> tuple[str, str]:
        """The badge, and the sentence under it."""
        facts, state, live, activity = self.facts, self.facts.state, self.live, self.live.activity
        if state == "running":
            if self.starts.waits_for_tab and not live.is_stopping:
                return state, _NO_TAB
            is_named = live.trained_by and not live.trained_by.startswith(access.LOCAL_USER)
            by = f" Started by {live.trained_by}." if is_named else ""
            return state, f"{'Stopping. ' if live.is_stopping else ''}{live.doing}…{by}"
        if facts.training_on:
            saved = f"Step {facts.hub_step:,} is saved to {facts.hub_repo}."
            return "running", f"Training on {facts.training_on}. {saved} When it ends there, this page fetches it."
        if facts.hub_repo and not facts.checkpoint:
            held = "may still hold it" if facts.hub_step is None else f"still holds step {facts.hub_step:,}"
            return state, f"It was deleted from this disk, but {facts.hub_repo} {held}. Start fetches it from there."
        if state == "new" and (plan := self.outlook.plan):
            size, span = units.count(plan.parameters), f"{units.duration(plan.seconds)} of {plan.device.upper()} time"
            if self.app.no_default_data or "data" in self.app.defaults:  # little text gets a smaller or a shorter run
                size, span = f"up to {size} parameters to fit its text", f"up to about {span}"
                return state, f"Press Start to train a GPT of {size}, in {span}."
            return state, f"Press Start to train a GPT of {size} parameters, in about {span}."
        if state == "out_of_quota":
            if refusal is None or refusal != activity:  # another account's quota, or a later Start knows better
                return "paused", _SENTENCES["paused"]
            return state if _quota_returns(refusal) > now else "paused", _come_back(refusal, now)
        if activity and (state, activity.state) == ("paused", "running"):
            cause = "The last Start was cut off, as by a restart or a crash."
            return state, f"{cause} Start goes on from step {facts.step:,}."
        return state, ending(activity) if activity and activity.state == state else _SENTENCES[state]

    def _more(self, record: Record) -> str:
        more, passes = planning.default_more(record, self.app.backend)
        quota = ", a free day's quota" if self.app.backend.is_metered else ""
        less = f" By then it will have read its data {passes:,.0f} times, so less may do better." if passes else ""
        return f"{HOW_MUCH} If empty: {more}{quota}.{less}"

    def _grow_box(self, finished: Record | None) -> dict[str, Any] | bool:
        if finished is None or self.is_assistant or not planning.can_grow(finished.settings):
            return False
        return {"visible": True, "value": planning.may_grow(finished)}

    def _prospects(self, record: Record) -> str:
        if not (likely := planning.prospects(record, self.app.backend)):
            return ""
        day, titles = units.duration(planning.day_seconds(self.app.backend)), {1: "day", 7: "week", 30: "month"}
        tiles = {
            f"After another {titles[days]}": f"about {bits:.2f}, with {units.count(parameters)} parameters"
            for days, bits, parameters in likely
        }
        now = f"It is at {record.val_bits_per_byte:.2f} bits per byte, where fewer are better."
        return markup.caption(f"{now} With {day} of training a day, this is an estimate:") + markup.tiles(tiles)

    def _start_would_act(self, record: Record) -> bool:
        """On a finished run it may: by corrections, a push that is due, or because the app has more steps set."""
        if self.run.unlearnt_corrections():
            return True
        is_behind = self.facts.hub_step != record.step or (self.live.hub and self.live.hub.problem)
        if is_behind and (record.settings.hub or self.app.repo_for(self.run)):
            return True
        return (
            not record.phase.start and self.app.request(self.run, "")["overrides"].get("steps", 0) > record.total_steps
        )

    def _figures(self, record: Record) -> str:
        facts, row, activity = self.facts, self.history.last_row, self.live.activity
        speed = row and row.get("tokens_per_second")
        figures = {
            "Checkpoint": f"step {record.step:,}",
            "Loss": f"{row['loss']:.3f}" if row else "none yet",
            "Validation": f"{facts.val_bits_per_byte:.3f} bits/byte" if facts.val_bits_per_byte else "none yet",
            "Speed": f"{units.count(speed)} tokens/s" if speed else "none yet",
            "GPU time" if self.app.backend.is_metered else "Time trained": units.duration(self.spent),
        }
        if record.phase.val_loss_before is not None and record.step > record.phase.start:
            before = bits_per_byte(record.phase.val_loss_before, record.data.bytes_per_token)
            figures["Validation"] += f", from {before:.3f} at step {record.phase.start:,}"
        if record.data.trained_rows and facts.val_bits_per_byte:
            figures["Validation"] += ", on rows that it trains on"
        if activity and activity.cap_seconds and self.is_running:
            used = units.duration(self.spent - activity.run_seconds + activity.start_seconds)
            figures["GPU time, this Start"] = f"{used} of {units.duration(activity.cap_seconds)}"
        figures["Hub"] = self._hub_figure(record, self.live.hub)
        download = markup.link("Download the checkpoint", f"download/{self.run.name}/run", is_download=True)
        on_hub = markup.link(f"{facts.hub_repo} on the Hub", page_of(facts.hub_repo)) if facts.hub_repo else ""
        return markup.tiles(figures) + markup.row("links", download if self.is_owner else "", on_hub)

    def _hub_figure(self, record: Record, note: HubStatus | None) -> str:
        if self.facts.hub_step is None:
            return "not uploaded yet" if record.settings.hub else "no repo"
        if note and note.diverged:
            return "diverged"
        behind = record.step - self.facts.hub_step
        return f"{behind:,} steps behind" if behind > 0 else "behind" if note and note.problem else "up to date"

    def _start_notes(self, *, is_driver: bool) -> Iterator[str]:
        app, activity = self.app, self.live.activity
        yield from map(markup.warning, app.notices)
        if app.reopen_problem and not app.fetch_problem(self.run):
            yield markup.warning(Problem(app.reopen_problem).after("This may not be the run last trained."))
        if self.is_running and is_driver:
            yield markup.note("Keep this tab open, in view or not. Reloading is safe; closing it pauses the run.")
        if activity and (self.facts.state, activity.state) == ("finished", "failed"):  # as when Train more was refused
            yield markup.error(activity.message)
        if not self.is_running and (count := len(self.run.unlearnt_corrections())):
            yield markup.note(f"Press Start, and it learns your {count:,} new correction{'s' * (count > 1)}.")
        if (relay := self.starts.relay) and relay.run_name == self.run.name and self.is_assistant and not relay.errand:
            yield markup.folded("What it noted", "".join(map(markup.note, relay.notices))) * bool(relay.notices)
        if problem := app.problem:
            yield markup.error(problem)
        if ignored := ", ".join(f"{name}={os.environ[name]}" for name in access.ignored_variables()):
            yield markup.warning(
                f"This Space ignores {ignored}, which may have been copied from the Space that it was duplicated from. "
                f"In its settings, remove what is not yours, then set {SPACE_VARIABLE} to {os.environ['SPACE_ID']}."
            )
        if reason := app.no_default_data:
            offer = "This new run can train on the built-in sample, Python's documentation, instead."
            yield markup.warning(f"FineWeb-Edu cannot be read from here. {worded(reason)} {offer}")

    def _hub_notes(self) -> Iterator[str]:
        record, note, repo = self.record, self.live.hub, self.record and self.record.settings.hub
        if access.is_space() and not (repo or self.app.repo_for(self.run)):
            loss = "This run has no Hub repo, and a restart of the Space wipes its disk."
            yield markup.warning(f"{loss} Add a write token as the secret HF_TOKEN to keep it.")
        if note and note.problem and self.live.trained_by:
            yield markup.warning(Problem(note.problem).after("The Hub is behind; training goes on."))
        elif record and note and note.problem and not note.diverged and note.repo == repo:
            lost = "the whole run" if note.step is None else "no steps"
            if note.step is not None and note.step < record.step:
                lost = f"steps {note.step + 1:,} to {record.step:,}"
            cause = "A restart of the Space" if access.is_space() else "A failure of this disk"
            then = "The page keeps trying, with no GPU." if self.run.name in self.app.watched else "Start tries again."
            yield markup.warning(f"{repo} is not up to date. {worded(note.problem)} {cause} would lose {lost}. {then}")
        if note and note.exposure and note.repo == repo:
            yield markup.warning(note.exposure)


def progress(record: Record, step: int, step_seconds: float, spent: float) -> tuple[int | None, str]:
    """The run's last step, unless it is open-ended, and a caption."""
    if record.phase.end is None:
        return None, f"Step {step:,}. This run is open-ended: each Start trains it further."
    total = max(record.phase.end, step)
    if record.finished:
        return total, f"Step {step:,} of {total:,}"
    left = max(0, record.phase.budget - spent)
    if not record.phase.is_estimate:
        left, about = min(left, (total - step) * step_seconds), ""
    else:
        left = min(left, max(0, record.phase.latest_end - step) * step_seconds)
        expected = max(1, step + round(left / max(step_seconds, 1e-9)))
        unit = 10 ** max(0, len(str(expected)) - 3)  # rounded up to three digits
        total, about = max(step, min(-(-expected // unit) * unit, record.phase.latest_end)), "about "
    return total, f"Step {step:,} of {about}{total:,}, about {units.duration(left)} of training left"


def zone_named(name: str | None) -> tzinfo:
    try:
        return ZoneInfo(name or "UTC")
    except (ValueError, LookupError, OSError):
        return UTC


def _clock_time(moment: datetime, now: datetime) -> str:
    """As in "14:05 CET tomorrow", in the zone of `now`."""
    then, days = moment.astimezone(now.tzinfo), {-1: "yesterday", 0: "today", 1: "tomorrow"}
    return f"{then:%H:%M %Z} {days.get((then.date() - now.date()).days, f'on {then.day} {then:%B}')}"


def _quota_returns(refusal: Activity) -> datetime:
    """Rounded up to a minute. Where the scheduler did not say, it is a day at the latest."""
    moment = (refusal.written_at or datetime.now(UTC).timestamp()) + min(refusal.wait or _DAY, 30 * _DAY)
    return datetime.fromtimestamp(60 * math.ceil(moment / 60), UTC)


def _elsewhere(name: str, record: Record) -> str:
    if problem := why_not_elsewhere(record):
        return markup.folded("Continue elsewhere", markup.note(Problem(problem).text))
    free = "Colab and Kaggle lend a slower GPU for hours, free. Upload this notebook there, and it says what to do."
    link = markup.link("Download the notebook", f"download/{name}/notebook", is_download=True)
    paid = "Or pay for a fast one on Hugging Face Jobs. This shows the most that it can cost, and asks first:"
    command = markup.quote(paid, f"nanogpt launch {name} --budget 1h")
    return markup.folded("Continue elsewhere", markup.note(free, then=link) + command)


def _come_back(refusal: Activity, now: datetime) -> str:
    """The ending of a Start that ran out of quota, with its wait as a clock time."""
    moment = _quota_returns(refusal)
    at, minutes = _clock_time(moment, now), math.ceil((moment - now).total_seconds() / 60)
    if minutes <= 0:
        return ending(refusal, f"The last Start ran out of quota, which was due back at {at}. Press Start to go on.")
    when = f"at {at}, in {units.duration(60 * minutes)}" if refusal.wait else f"later, by {at} at the latest"
    return ending(refusal, f"{worded(refusal.message)} Come back {when}.")
