"""The owner's switch at the foot of the Playground tab, which opens a run to visitors."""

import gradio as gr

from nanogpt.store import checkpoint
from nanogpt.web import access, markup
from nanogpt.web.playground_limits import REPLIES_A_MINUTE, Limits
from nanogpt.web.refresh import CONCURRENT, Changes, keep_fresh
from nanogpt.web.state import AppState


def build_switch(app: AppState, tab: gr.Tab, limits: Limits) -> None:
    with gr.Column(visible=False, variant="panel") as panel:
        status = gr.HTML(elem_id="visitors")
        with gr.Row():
            opener, closer = gr.Button("Open to visitors", min_width=140), gr.Button("Close to visitors", min_width=140)

    def show(profile: gr.OAuthProfile | None) -> Changes:
        if not (access.is_space() and access.authorized_user(profile)):
            return {panel: gr.update(visible=False)}
        offered = app.public_playground.run
        can_open = bool(checkpoint.folders(app.run.files)) and not (offered and offered.path == app.run.path)
        return {
            panel: gr.update(visible=True),
            status: _status(app, limits, can_open=can_open),
            opener: gr.update(visible=can_open),
            closer: gr.update(visible=offered is not None),
        }

    @markup.toasting
    def on_open(profile: gr.OAuthProfile | None) -> None:
        access.require_authorized(profile)
        app.public_playground.open(app.run)

    @markup.toasting
    def on_close(profile: gr.OAuthProfile | None) -> None:
        access.require_authorized(profile)
        app.public_playground.close()

    again = keep_fresh(show, [panel, status, opener, closer], tab=tab)
    opener.click(on_open, **CONCURRENT).then(**again)
    closer.click(on_close, **CONCURRENT).then(**again)


def _status(app: AppState, limits: Limits, *, can_open: bool) -> str:
    public, offered = app.public_playground, app.public_playground.run
    state = f"Visitors can try “{offered.name}”." if offered else "The playground is closed to visitors."
    notes = [markup.note(state)]
    if can_open:
        notes.append(
            markup.note(
                f"Open it, and anyone can try “{app.run.name}”{' instead' * bool(offered)}: {REPLIES_A_MINUTE} replies "
                f"a minute in all, of up to {limits.tokens} tokens. That spends no quota, and grants nothing else. "
                "A model can repeat the text that it was trained on."
            )
        )
    if public.problem:
        risk = "If it was open before the restart, it opens again once the Hub answers."
        notes.append(markup.note(f"{public.problem} {risk}", "warning"))
    elif offered and not public.has_repo:
        notes.append(markup.note(f"A restart closes it, since no repo of yours holds “{offered.name}”.", "warning"))
    elif offered:
        notes.append(markup.note("It stays open across an orderly restart. A crash closes it."))
    return "".join(notes)
