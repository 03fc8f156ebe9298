"""Serves the page: guards the routes that move files, and saves before it exits."""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

import gradio as gr
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanogpt.backends.local import Backend
from nanogpt.store.run import home
from nanogpt.web import access
from nanogpt.web.exports import download_route
from nanogpt.web.new_run_tab import MAX_UPLOAD_BYTES
from nanogpt.web.page import build_page
from nanogpt.web.state import AppState

_VISITOR_BYTES = 2**16
_EXIT_SECONDS = 120  # for the last save and upload
_MARK_SECONDS = 20  # for telling the Hub that the playground is open

# What a visitor needs under /gradio_api/ to watch. Events pass, since each handler checks its caller.
_OPEN = {"run", "api", "call", "queue", "heartbeat", "info", "openapi.json", "startup-events", "app_id", "cancel"}


class AuthorizedOnly:
    """Gradio lets anyone upload to its cache, read from it, and fill it from a URL named in any event's input.

    This closes all three, and our downloads.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sign_in = scope.get("session", {}).get("oauth_info") or {}
        profile = sign_in.get("userinfo") if sign_in.get("expires_at", 0) > time.time() else None
        if profile and access.role_is_unknown(profile):
            profile = await run_in_threadpool(access.with_role, profile, sign_in["access_token"])
            scope["session"]["oauth_info"] = sign_in | {"userinfo": profile}  # for the handlers, and the next request
        if scope["type"] != "http" or access.authorized_user(profile):
            return await self.app(scope, receive, send)
        body = None if _moves_files(scope["path"]) else await _plain_body(Request(scope, receive))
        if body is None:
            return await PlainTextResponse("Sign in as this Space's owner first.", 403)(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self.app(scope, replay, send)


def _moves_files(path: str) -> bool:
    parts = [part for part in path.split("/") if part]
    under_api = parts[parts.index("gradio_api") + 1 :] if "gradio_api" in parts else []
    return "download" in parts or bool(under_api and under_api[0] not in _OPEN)


async def _plain_body(request: Request) -> bytes | None:
    """None unless it is empty, or short JSON that names no file."""
    body, keys = b"", set[str]()
    try:
        async for part in request.stream():
            if len(body := body + part) > _VISITOR_BYTES:
                return None
        json.loads(body or b"0", object_hook=keys.update)
    except (ValueError, RecursionError, ClientDisconnect):
        return None
    return None if "path" in keys else body


def serve_locally(host: str, port: int | None) -> NoReturn:
    app = AppState(Backend())
    serve(build_page(app), app, host, port)


def serve(page: gr.Blocks, app: AppState, host: str | None = None, port: int | None = None) -> NoReturn:
    app.restore_from_hub()
    page.launch(
        server_name=host,
        server_port=port,
        theme=gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css_paths=Path(__file__).with_name("style.css"),
        head=f"<script>{Path(__file__).with_name('page.js').read_text(encoding='utf-8')}</script>",
        app_kwargs={"routes": [download_route(lambda: app.export)], "middleware": [Middleware(AuthorizedOnly)]},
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
    _finish_training(app, second_signal=signalled)
    marking = threading.Thread(target=app.public_playground.shut_down, daemon=True)
    marking.start()
    marking.join(_MARK_SECONDS)
    for worker in multiprocessing.active_children():
        worker.kill()
    app.export = None  # which removes its files
    sys.stdout.flush()
    os._exit(0)  # does not wait for threads that are blocked on the network


def _finish_training(app: AppState, second_signal: threading.Event) -> None:
    relay = app.relay
    if relay is None or relay.wait(0):
        return
    print("Saving. Press Ctrl-C again to leave at once.", flush=True)
    app.stop("Paused, because the app was shut down or restarted.")
    for _ in range(_EXIT_SECONDS // 2):
        if relay.wait(2) or second_signal.is_set():
            return
