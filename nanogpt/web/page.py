"""The page: six tabs and three API routes."""

import json
import os

import gradio as gr

from nanogpt.io.hub_client import page_of
from nanogpt.web import access, markup
from nanogpt.web.downloads import build_download_tab
from nanogpt.web.new_run_tab import build_new_run_tab
from nanogpt.web.playground_tab import build_playground_tab
from nanogpt.web.routes import add_routes
from nanogpt.web.runs_tab import build_runs_tab
from nanogpt.web.score_tab import build_score_tab
from nanogpt.web.state import AppState
from nanogpt.web.train_tab import build_train_tab

_UPLOAD_LIFE = 6 * 3600  # seconds; a run keeps its own copy
_SLEEPS = (
    "A free Space sleeps after about 48 hours without a visit. The next visit wakes it with an empty disk, and it "
    "fetches your runs from the Hub."
)


def build_page(app: AppState) -> gr.Blocks:
    with gr.Blocks(title="nanogpt", analytics_enabled=False, delete_cache=(3600, _UPLOAD_LIFE)) as page:
        with gr.Row(elem_id="top"):
            gr.HTML("<h1>nanogpt</h1><p>Train a GPT or an assistant on borrowed GPU time.</p>")
            if access.is_space():  # anywhere else this button needs a token even to be built
                gr.LoginButton(icon=None, size="sm", scale=0, min_width=200)
        if access.is_space() and app.backend.is_metered:
            _warn_outside_frame(page)
        with gr.Tabs(overflow_behavior="wrap") as tabs:
            with gr.Tab("Train", id="train"):
                shortcuts = build_train_tab(app, page)
            with gr.Tab("New run", id="new"):
                build_new_run_tab(app, tabs, shortcuts)
            with gr.Tab("Runs", elem_id="runs-tab") as tab:
                build_runs_tab(app, tabs, tab)
            with gr.Tab("Score", elem_id="score-tab") as tab:
                build_score_tab(app, tab)
            with gr.Tab("Playground", elem_id="playground-tab") as tab:
                build_playground_tab(app, tab)
            with gr.Tab("Download", elem_id="download-tab") as tab:
                build_download_tab(app, tab)
        if access.is_space():
            gr.HTML(markup.caption(_SLEEPS), elem_id="sleeps")
        add_routes(app)
    return page.queue(max_size=64)  # ZeroGPU's default of 1 would let any visitor break a hand-over


def _warn_outside_frame(page: gr.Blocks) -> None:
    """Only the Hub's page passes the visitor's quota to the app. Signing in can land on the bare address instead."""
    home = page_of(f"spaces/{os.environ['SPACE_ID']}")
    warning = markup.note(
        "Your ZeroGPU quota is not in use here, outside the Space's page on Hugging Face, so GPU requests may soon "
        "be refused. If you are signed out there, your browser blocks third-party cookies: allow them for "
        f"huggingface.co and sign in again, or train from a terminal with “nanogpt drive {os.environ['SPACE_ID']}”.",
        "warning",
        then=markup.link("Open the Space on Hugging Face", home),
    )
    script = f"""() => {{
        const hub = new URL({json.dumps(home)}).origin;
        const parent = window.parent === window ? null : location.ancestorOrigins?.[0] ?? hub;  // not in all browsers
        return parent === hub ? "" : {json.dumps(warning)};
    }}"""
    page.load(None, None, gr.HTML(elem_id="outside"), js=script)
