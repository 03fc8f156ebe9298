"""The public routes /train, /stop and /status."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gradio as gr

from nanogpt.backends.events import Ended, Notice, Saved
from nanogpt.errors import Unreachable, UserError
from nanogpt.store.status import Status, for_visitors
from nanogpt.web.access import authorized_user, require_authorized
from nanogpt.web.markup import toasting
from nanogpt.web.state import AppState, Driver
from nanogpt.web.train_tab import steps_from


def add_routes(app: AppState) -> None:
    def default_status() -> dict[str, Any]:
        return app.status(app.default_run).model_dump()

    @toasting
    def on_status(profile: gr.OAuthProfile | None, token: gr.OAuthToken | None) -> dict[str, Any]:
        """Where the default run stands. A visitor gets the run that the page shows."""
        is_authorized = False
        with suppress(Unreachable):  # the token cannot be checked now
            is_authorized = authorized_user(profile, token) is not None
        if is_authorized:
            return default_status()
        run = app.run
        try:
            return for_visitors(run.files, app.status(run)).model_dump()
        except (UserError, OSError):  # its message may name a path
            return Status(run=run.name, state="failed").model_dump()

    @toasting
    def on_train(
        request: gr.Request,
        profile: gr.OAuthProfile | None,
        token: gr.OAuthToken | None,
        steps_per_request: int | None = None,
        max_gpu_seconds: float | None = None,
        more: int | str | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Train the default run for one event. While the last output says `running`, call again at once.

        `more` trains a finished run further, by steps or by a time such as "5m".
        """
        who, relay = require_authorized(profile, token), app.relay
        steps = None if steps_per_request is None else steps_from(steps_per_request)
        if max_gpu_seconds is not None and not (isinstance(max_gpu_seconds, int | float) and max_gpu_seconds > 0):
            raise UserError("max_gpu_seconds must be a number above 0.")
        if not (relay and app.driver == Driver(who) and relay.claim(relay.ticket)):
            relay = app.start(app.default_run, who, cap=max_gpu_seconds, more=more)
            relay.claim(relay.ticket)
        app.controls.steps_per_request = steps
        last_message = None
        for event in relay.advance(app.backend.hand_over_time(request.headers.get("x-ip-token"))):
            if isinstance(event, Ended) and event.state == "failed" and app.default_run.status().state == "new":
                raise UserError(event.message)
            last_message = str(event.activity) if isinstance(event, Ended) else None
            yield default_status() | {"message": event.message if isinstance(event, Notice | Saved) else None}
        yield default_status() | {"message": last_message}

    @toasting
    def on_stop(profile: gr.OAuthProfile | None, token: gr.OAuthToken | None) -> dict[str, Any]:
        """Stop training. It saves within a step or half a second."""
        require_authorized(profile, token)
        app.stop()
        return default_status()

    gr.api(on_train, api_name="train", concurrency_limit=None)
    gr.api(on_stop, api_name="stop", queue=False)
    gr.api(on_status, api_name="status", queue=False)
