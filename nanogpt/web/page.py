"""The page: its tabs and three API routes, served until a signal comes and the run is saved."""

import json
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

import gradio as gr
from starlette.middleware import Middleware
from starlette.routing import Route

from nanogpt.api import home
from nanogpt.api.hub import page_of
from nanogpt.api.planning import Backend
from nanogpt.web import access, markup
from nanogpt.web.downloads import Downloads
from nanogpt.web.improve_tab import build_improve_tab
from nanogpt.web.new_run_tab import build_new_run_tab
from nanogpt.web.playground_tab import build_playground_tab
from nanogpt.web.predict_tab import build_predict_tab
from nanogpt.web.runs_tab import build_runs_tab
from nanogpt.web.score_tab import build_score_tab
from nanogpt.web.start import Starts
from nanogpt.web.state import AppState
from nanogpt.web.train_tab import build_train_tab

MAX_UPLOAD_BYTES = 2 * 10**9
_EXIT_SECONDS = 120  # for the last save and upload
_MARK_SECONDS = 20  # for telling the Hub that the playground is open
_UPLOAD_LIFE = 6 * 3600  # seconds; a run keeps its own copy
_SLEEPS = (
    "A free Space sleeps after about 48 hours without a visit. The next visit wakes it with an empty disk, and it "
    "fetches your runs from the Hub."
)


class Page:
    def __init__(self, backend: Backend | None = None) -> None:
        """Chunks run on this machine, unless there is another `backend`."""
        self.app = app = AppState(backend or Backend())
        self.starts, self.downloads = Starts(app), Downloads(app)
        with gr.Blocks(title="nanogpt", analytics_enabled=False, delete_cache=(3600, _UPLOAD_LIFE)) as page:
            with gr.Row(elem_id="top"):
                gr.HTML("<h1>nanogpt</h1><p>Train a GPT or an assistant on borrowed GPU time.</p>")
                if access.is_space():  # anywhere else this button needs a token even to be built
                    gr.LoginButton(icon=None, size="sm", scale=0, min_width=200)
            if access.is_space() and app.backend.is_metered:
                _warn_outside_frame(page)
            with gr.Tabs(overflow_behavior="wrap") as tabs:
                # These two are only for an assistant. The Train tab's refresh shows them.
                predict = gr.Tab("Predict", id="predict", elem_id="predict-tab", visible=False, render=False)
                improve = gr.Tab("Improve", id="improve", elem_id="improve-tab", visible=False, render=False)
                with gr.Tab("Train", id="train"):
                    shortcuts = build_train_tab(self.starts, page, tabs, [predict, improve])
                with gr.Tab("New run", id="new"):
                    build_new_run_tab(app, tabs, shortcuts)
                with gr.Tab("Runs", elem_id="runs-tab") as tab:
                    build_runs_tab(app, tabs, tab)
                with gr.Tab("Score", id="score", elem_id="score-tab") as tab:
                    build_score_tab(self.starts, tab)
                with gr.Tab("Playground", id="playground", elem_id="playground-tab") as tab:
                    build_playground_tab(app, tab)
                with predict.render():
                    build_predict_tab(self.starts, predict)
                with improve.render():
                    build_improve_tab(self.starts, tabs, improve)
                with gr.Tab("Download", elem_id="download-tab") as tab:
                    self.downloads.build_tab(tab)
            if access.is_space():
                gr.HTML(markup.caption(_SLEEPS), elem_id="sleeps")
            self.starts.add_routes()
        self.blocks = page.queue(max_size=64)  # ZeroGPU's default of 1 would let any visitor break a hand-over

    def serve(self, host: str | None = None, port: int | None = None) -> NoReturn:
        self.app.restore_from_hub()
        routes = [Route("/download/{run}/{kind}", self.downloads.route)]
        self.blocks.launch(
            server_name=host,
            server_port=port,
            theme=gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"]),
            css_paths=Path(__file__).with_name("style.css"),
            head=f"<script>{Path(__file__).with_name('page.js').read_text(encoding='utf-8')}</script>",
            app_kwargs={"routes": routes, "middleware": [Middleware(access.AuthorizedOnly)]},
            blocked_paths=[str(home())],
            max_file_size=MAX_UPLOAD_BYTES,
            footer_links=["api"],
            enable_monitoring=False,
            ssr_mode=False,
            prevent_thread_lock=True,
        )
        signalled = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: signalled.set())
        signalled.wait()
        signalled.clear()
        if (relay := self.starts.relay) and not relay.is_over.is_set():
            print("Saving. Press Ctrl-C again to leave at once.", flush=True)
            self.starts.stop("Paused, because the app was shut down or restarted.")
            for _ in range(_EXIT_SECONDS // 2):
                if relay.is_over.wait(2) or signalled.is_set():
                    break
        marking = threading.Thread(target=self.app.public_playground.shut_down, daemon=True)
        marking.start()
        marking.join(_MARK_SECONDS)
        for worker in multiprocessing.active_children():
            worker.kill()
        self.downloads.latest = None  # which removes its files
        sys.stdout.flush()
        os._exit(0)  # does not wait for threads that are blocked on the network


def _warn_outside_frame(page: gr.Blocks) -> None:
    """Only the Hub's page passes the visitor's quota to the app. Signing in can land on the bare address instead."""
    space = page_of(f"spaces/{os.environ['SPACE_ID']}")
    warning = markup.warning(
        "Your ZeroGPU quota is not in use here, outside the Space's page on Hugging Face, so GPU requests may soon "
        "be refused. If you are signed out there, your browser blocks third-party cookies: allow them for "
        f"huggingface.co and sign in again, or train from a terminal with “nanogpt drive {os.environ['SPACE_ID']}”.",
        then=markup.link("Open the Space on Hugging Face", space),
    )
    script = f"""() => {{
        const hub = new URL({json.dumps(space)}).origin;
        const parent = window.parent === window ? null : location.ancestorOrigins?.[0] ?? hub;  // not in all browsers
        return parent === hub ? "" : {json.dumps(warning)};
    }}"""
    page.load(None, None, gr.HTML(elem_id="outside"), js=script)
