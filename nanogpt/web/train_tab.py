"""The Train tab: Start, Stop, the slider, the check, and a view of the run that every tab refreshes for itself."""

import json
import secrets
from collections.abc import Callable, Iterator
from dataclasses import fields
from datetime import datetime
from typing import Any

import gradio as gr

from nanogpt.errors import UserError
from nanogpt.hub.choice import Side
from nanogpt.plan.cost import MIN_STEPS
from nanogpt.web import train_more
from nanogpt.web.access import authorized_user, is_space, require_authorized
from nanogpt.web.markup import toasting
from nanogpt.web.new_run_form import ASSISTANT, SCRATCH
from nanogpt.web.refresh import CONCURRENT, DIRECT, QUEUED, Changes, keep_fresh
from nanogpt.web.state import AppState, Driver
from nanogpt.web.timing import zone_named
from nanogpt.web.view import View, view

_SAMPLE, _FINEWEB = "The built-in sample", "Try FineWeb-Edu again"
_STEPS = "Each request ends with a checkpoint. Until you set this, it is a minute of steps, and the first is shorter."


def _unless_empty(text: str) -> Any:
    return gr.update(value=text, visible=bool(text))


def steps_from(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value <= 10**9:
        raise UserError("Steps per GPU request must be a number, 1 or more.")
    return round(value)


def build_train_tab(app: AppState, page: gr.Blocks) -> dict[str, gr.Button]:
    """Returns the first visit's button for each goal."""
    with gr.Column(visible=False, variant="panel", elem_id="welcome") as welcome:
        gr.HTML("<h2>What do you want to make?</h2><p>Choose one, or press Start below for the default GPT.</p>")
        with gr.Row(equal_height=True):
            shortcuts = {goal: gr.Button(goal, min_width=140) for goal in (SCRATCH, ASSISTANT)}
    summary = gr.HTML(elem_id="summary")
    data = gr.Radio([_SAMPLE, _FINEWEB], value=_SAMPLE, label="Text for this run", visible=False)
    with gr.Row(visible=False) as choice:
        keep_local, keep_hub = gr.Button("Keep this disk's copy"), gr.Button("Keep the Hub's copy")
    amount = gr.Textbox(label="How much more", max_lines=1, max_length=20, visible=False)
    with gr.Row():
        more = gr.Button("Train more", variant="primary", min_width=120, visible=False)
        start = gr.Button("Start", variant="primary", min_width=120)
        stop = gr.Button("Stop", variant="stop", min_width=120, interactive=False)
    first = view(app, is_authorized=False).slider
    slider = gr.Slider(
        MIN_STEPS, first[1], first[0], step=1, label="Steps per GPU request", info=_STEPS, buttons=[], elem_id="steps"
    )
    send_steps = gr.Button(visible="hidden", elem_id="send-steps")  # page.js clicks it when an edit is over
    advice, figures = gr.HTML(visible=False), gr.HTML(elem_id="figures", visible=False)
    chart, samples = gr.HTML(elem_id="chart", visible=False), gr.HTML(elem_id="samples", visible=False)
    log = gr.Textbox(
        label=f"Log, newest first, in {datetime.now().astimezone():%Z}",
        lines=6,
        max_lines=6,
        interactive=False,
        autoscroll=False,
        elem_id="log",
    )
    check_note = gr.HTML(elem_id="check", visible=False)
    check = gr.Button("Check this Space" if is_space() else "Check this machine", visible=False)
    report = gr.Textbox(
        label="Report, to paste into a bug report",
        max_lines=30,
        interactive=False,
        autoscroll=False,
        visible=False,
        buttons=["copy"],
        elem_id="report",
    )
    ticket, slider_state, tab, zone = (gr.Textbox(visible=False) for _ in range(4))
    spare_ticket = gr.Textbox(visible=False)  # the refresh's own, so that a late reply cannot replace a newer ticket

    updates: dict[str, tuple[Any, Callable[[Any], Any]]] = {  # for each field of a View
        "summary": (summary, str),
        "figures": (figures, _unless_empty),
        "advice": (advice, _unless_empty),
        "samples": (samples, _unless_empty),
        "log": (log, _unless_empty),
        "chart": (chart, _unless_empty),
        "slider": (slider_state, json.dumps),  # page.js passes it on, unless the user is typing or dragging
        "start": (start, lambda how: gr.update(visible=how[0], interactive=how[1])),
        "more": (amount, lambda hint: gr.update(info=hint, visible=bool(hint))),
        "can_train_more": (more, lambda can: gr.update(visible=can)),
        "can_stop": (stop, lambda can: gr.update(interactive=can)),
        "is_first_visit": (welcome, lambda is_first: gr.update(visible=is_first)),
        "offers_sample": (data, lambda offers: gr.update(visible=offers)),
        "is_diverged": (choice, lambda is_diverged: gr.update(visible=is_diverged)),
        "check": (check_note, _unless_empty),
        "can_check": (check, lambda can: gr.update(visible=can)),
        "report": (report, _unless_empty),
    }
    assert list(updates) == [field.name for field in fields(View)]

    def show(profile: gr.OAuthProfile | None, tab_id: str | None, zone_name: str | None) -> Changes:
        """With a ticket, if this tab's Start has stalled."""
        who, clock = authorized_user(profile), datetime.now(zone_named(zone_name))
        is_driver = app.driver == (who, tab_id or "")
        now = view(app, is_authorized=who is not None, who=who or "", is_driver=is_driver, now=clock)
        shown = {part: update(getattr(now, name)) for name, (part, update) in updates.items()}
        return shown | ({spare_ticket: pick_up()} if is_driver and app.waits_for_tab else {})

    def pick_up() -> Any:
        """The tab may hold this ticket already, and have failed to use it. A suffix makes it a change all the same."""
        offered = app.relay and app.relay.offer()
        return f"{offered} {secrets.token_hex(4)}" if offered else gr.skip()

    def on_load(tab_id: str | None, profile: gr.OAuthProfile | None) -> Any:
        if who := authorized_user(profile):
            app.probe_default_data()
        return pick_up() if app.driver == (who, tab_id or "") else gr.skip()

    @toasting
    def on_start(text: str, tab_id: str | None, profile: gr.OAuthProfile | None) -> Any:
        who = require_authorized(profile)
        if app.waits_for_tab and not app.is_checking:
            app.driver = Driver(who, tab_id or "")
            return pick_up()
        return app.start(app.run, who, tab_id or "", with_sample=text == _SAMPLE).ticket

    @toasting
    def on_more(typed: str | None, tab_id: str | None, profile: gr.OAuthProfile | None) -> str | None:
        who, run = require_authorized(profile), app.run
        return app.start(run, who, tab_id or "", more=train_more.amount(typed, run.files, app.backend)).ticket

    @toasting
    def on_check(tab_id: str | None, profile: gr.OAuthProfile | None) -> str | None:
        return app.check(require_authorized(profile), tab_id or "").ticket

    @toasting
    def on_ticket(given: str, request: gr.Request, profile: gr.OAuthProfile | None) -> Iterator[Any]:
        """Advances a Start or a check. Its last output is the next ticket, whose change calls this again."""
        require_authorized(profile)
        if (relay := app.relay) and relay.claim((given or "").partition(" ")[0]):
            for _ in relay.advance(app.backend.hand_over_time(request.headers.get("x-ip-token"))):
                yield gr.skip()
            yield relay.ticket or gr.skip()

    @toasting
    def on_stop(profile: gr.OAuthProfile | None) -> None:
        require_authorized(profile)
        app.stop()

    @toasting
    def on_slide(steps: Any, profile: gr.OAuthProfile | None) -> None:
        require_authorized(profile)
        if isinstance(steps, int | float) and steps >= MIN_STEPS:  # or else a number is still being typed
            app.controls.steps_per_request = steps_from(steps)

    def keeping(side: Side) -> Callable[..., None]:
        @toasting
        def on_keep(profile: gr.OAuthProfile | None) -> None:
            app.open(app.run, require_authorized(profile), keep=side)

        return on_keep

    again = keep_fresh(show, [*(part for part, _ in updates.values()), spare_ticket], [tab, zone])
    loaded, timer = page.load(None, None, [tab, zone], js="() => nanogpt.browser()"), gr.Timer(1)
    loaded.then(on_load, tab, ticket, **DIRECT).then(**again)
    gr.on([timer.tick, slider_state.change], None, slider_state, slider, js="(state) => nanogpt.slider(state)")
    start.click(on_start, [data, tab], ticket, **CONCURRENT).then(**again)
    more.click(on_more, [amount, tab], ticket, **CONCURRENT).then(**again)
    check.click(on_check, tab, ticket, **CONCURRENT).then(**again)
    for box in (ticket, spare_ticket):
        box.change(on_ticket, box, ticket, trigger_mode="multiple", **CONCURRENT)
    stop.click(on_stop, **DIRECT).then(**again)
    # Gradio would check the value against the slider's first range, which follows the measured speed.
    send_steps.click(on_slide, slider, preprocess=False, trigger_mode="always_last", **DIRECT)
    keep_local.click(keeping("local"), **QUEUED)
    keep_hub.click(keeping("hub"), **QUEUED)
    return shortcuts
