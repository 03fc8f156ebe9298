"""The Train tab's layout. Every browser tab refreshes its view of the run for itself."""

import json
from datetime import datetime
from typing import Any

import gradio as gr

from nanogpt.api.planning import MIN_STEPS
from nanogpt.web.access import authorized_user, for_owner, is_space
from nanogpt.web.new_run_form import ASSISTANT, SCRATCH
from nanogpt.web.refresh import DIRECT, QUEUED, Changes, keep_fresh
from nanogpt.web.start import ON_FINEWEB, ON_SAMPLE, Starts, steps_from
from nanogpt.web.view import view, zone_named

_STEPS = "Each request ends with a checkpoint. Until you set this, it is chosen for you."
_GROW = "When it has had enough training for its size, it gets larger. It keeps what it has learnt."
_NEXT_STEPS = {
    "score": "Read its replies",
    "playground": "Try it",
    "predict": "Use it on a table",
    "improve": "Teach it more",
}
_READ_ONLY: dict[str, Any] = {"interactive": False, "autoscroll": False}


def build_train_tab(
    starts: Starts, page: gr.Blocks, tabs: gr.Tabs, for_assistants: list[gr.Tab]
) -> dict[str, gr.Button]:
    """Returns the first visit's button for each goal."""
    app = starts.app
    with gr.Column(visible=False, variant="panel", elem_id="welcome") as welcome:
        gr.HTML("<h2>What do you want to make?</h2><p>Choose one, or press Start below for the default GPT.</p>")
        with gr.Row(equal_height=True):
            shortcuts = {goal: gr.Button(goal, min_width=140) for goal in (SCRATCH, ASSISTANT)}
    summary = gr.HTML(elem_id="summary")
    result = gr.HTML(elem_id="result", visible=False)
    with gr.Row(visible=False, elem_id="next-steps") as next_steps:
        for tab_id, label in _NEXT_STEPS.items():
            gr.Button(label, min_width=140).click(lambda tab_id=tab_id: gr.Tabs(selected=tab_id), None, tabs, **DIRECT)
    data = gr.Radio([ON_SAMPLE, ON_FINEWEB], value=ON_SAMPLE, label="Text for this run", visible=False, elem_id="data")
    with gr.Row(visible=False, elem_id="keep") as choice:
        keep_local, keep_hub = gr.Button("Keep this disk's copy"), gr.Button("Keep the Hub's copy")
    amount = gr.Textbox(label="How much more", max_lines=1, max_length=20, visible=False, elem_id="amount")
    grow = gr.Checkbox(label="Let the model grow", info=_GROW, visible=False, interactive=True, elem_id="grow")
    with gr.Row():
        more = gr.Button("Train more", variant="primary", min_width=120, visible=False, elem_id="more")
        start = gr.Button("Start", variant="primary", min_width=120, elem_id="start")
        stop = gr.Button("Stop", variant="stop", min_width=120, interactive=False, elem_id="stop")
    prospects, elsewhere = gr.HTML(elem_id="prospects", visible=False), gr.HTML(elem_id="elsewhere", visible=False)
    steps, most, _ = json.loads(_update(view(starts)["slider"])["value"])
    send_steps = gr.Button(visible="hidden", elem_id="send-steps")  # page.js clicks it when an edit is over
    with gr.Accordion("Details", elem_id="details") as details:
        slider = gr.Slider(
            MIN_STEPS, most, steps, step=1, label="Steps per GPU request", info=_STEPS, buttons=[], elem_id="steps"
        )
        advice, figures = gr.HTML(elem_id="advice", visible=False), gr.HTML(elem_id="figures", visible=False)
        chart, samples = gr.HTML(elem_id="chart", visible=False), gr.HTML(elem_id="samples", visible=False)
        label = f"Log, newest first, in {datetime.now().astimezone():%Z}"
        log = gr.Textbox(label=label, lines=6, max_lines=6, elem_id="log", **_READ_ONLY)
        check_note = gr.HTML(elem_id="check", visible=False)
        check = gr.Button(
            "Check this Space" if is_space() else "Check this machine", visible=False, elem_id="run-check"
        )
        label = "Report, to paste into a bug report"
        report = gr.Textbox(label=label, max_lines=30, visible=False, buttons=["copy"], elem_id="report", **_READ_ONLY)
    slider_state = gr.Textbox(visible=False, elem_id="slider")  # page.js passes it on, but not during an edit
    spare_ticket, tab, zone = (gr.Textbox(visible=False) for _ in range(3))
    parts: list[Any] = [welcome, summary, data, choice, amount, more, start, stop, slider_state, advice, figures, chart]
    parts += [
        samples,
        log,
        check_note,
        check,
        report,
        result,
        next_steps,
        details,
        grow,
        prospects,
        elsewhere,
        *for_assistants,
    ]

    def show(profile: gr.OAuthProfile | None, tab_id: str | None, zone_name: str | None) -> Changes:
        """With a ticket, if this tab's Start has stalled."""
        who, tab_id = authorized_user(profile), tab_id or ""
        now = view(starts, who, tab_id, datetime.now(zone_named(zone_name)))
        shown = {part: _update(now.get(part.elem_id, False)) for part in parts}
        is_stalled = starts.is_driven_by(who, tab_id) and starts.waits_for_tab
        return shown | ({spare_ticket: starts.pick_up()} if is_stalled else {})

    def on_slide(_: str, steps: Any) -> None:
        if isinstance(steps, int | float) and steps >= MIN_STEPS:  # or else a number is still being typed
            app.controls.steps_per_request = steps_from(steps)

    again = keep_fresh(show, [*parts, spare_ticket], [tab, zone])
    loaded = page.load(None, None, [tab, zone], js="() => nanogpt.browser()")
    starts.connect({part.elem_id: part for part in parts}, tab, spare_ticket, loaded, again)
    gr.on([gr.Timer(1).tick, slider_state.change], None, slider_state, slider, js="(state) => nanogpt.slider(state)")
    # Gradio would check the value against the slider's first range, which follows the measured speed.
    send_steps.click(for_owner(on_slide), slider, preprocess=False, trigger_mode="always_last", **DIRECT)
    keep_local.click(for_owner(lambda who: app.open(app.run, who, keep="local")), **QUEUED)
    keep_hub.click(for_owner(lambda who: app.open(app.run, who, keep="hub")), **QUEUED)
    return shortcuts


def _update(shown: str | bool | dict[str, Any]) -> Any:
    if isinstance(shown, dict):
        return gr.update(**shown)
    return gr.update(value=shown, visible=bool(shown)) if isinstance(shown, str) else gr.update(visible=shown)
