"""Serves the page: guards the routes that move files, and saves before it exits."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

import gradio as gr
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from nanogpt.store.run import home
from nanogpt.train.request import is_compiling
from nanogpt.web import access
from nanogpt.web.desk import Desk
from nanogpt.web.downloads import DOWNLOAD_ROUTE
from nanogpt.web.new_run_tab import MAX_UPLOAD_BYTES

_EXIT_SECONDS = 120  # for the last save and upload

# What a visitor needs under /gradio_api/ to watch. Events pass, since each handler checks its caller.
_OPEN = {
    "run",
    "api",
    "call",
    "queue",
    "heartbeat",
    "info",
    "openapi.json",
    "startup-events",
    "app_id",
    "cancel",
}


class TrainersOnly:
    """Gradio lets anyone upload to its cache and read from it. This closes those routes, and our downloads."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        parts = [part for part in scope.get("path", "").split("/") if part]
        under_api = parts[parts.index("gradio_api") + 1 :] if "gradio_api" in parts else None
        is_guarded = "download" in parts or (under_api and under_api[0] not in _OPEN)
        sign_in = scope.get("session", {}).get("oauth_info") or {}
        profile = sign_in.get("userinfo") if sign_in.get("expires_at", 0) > time.time() else None
        if is_guarded and not access.trainer(profile):
            await PlainTextResponse("Sign in as this Space's owner first.", 403)(scope, receive, send)
        else:
            await self.app(scope, receive, send)


def serve(page: gr.Blocks, desk: Desk) -> NoReturn:
    desk.catch_up()
    page.launch(
        theme=gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css_paths=Path(__file__).with_name("style.css"),
        app_kwargs={"routes": [DOWNLOAD_ROUTE], "middleware": [Middleware(TrainersOnly)]},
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
    _finish_training(desk, impatient=signalled)
    for worker in multiprocessing.active_children():
        worker.kill()
    sys.stdout.flush()
    os._exit(0)  # a thread that waits on the network must not hold us


def _finish_training(desk: Desk, impatient: threading.Event) -> None:
    relay = desk.relay
    if relay is None or relay.wait(0):
        return
    print("Saving. Press Ctrl-C again to leave at once.", flush=True)
    desk.run.stop_flag.touch()
    relay.hurry()
    for _ in range(_EXIT_SECONDS // 2):
        if relay.wait(2) or impatient.is_set() or is_compiling(desk.run):  # a compiling chunk has nothing to save
            return
