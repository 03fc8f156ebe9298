"""Drives a Space from outside: calls its /train route again whenever it asks for a fresh event."""

import html
import signal
import time
from typing import Any

import httpx
from gradio_client import Client
from gradio_client.exceptions import AppError
from huggingface_hub import get_token

from nanogpt.errors import UserError, explain
from nanogpt.io.hub_client import hub
from nanogpt.io.terminal import ProgressLine, say


def drive_space(space: str, steps_per_request: int | None, cap: float, more: str | None = None) -> dict[str, Any]:
    """Returns the run's last status. Ctrl-C stops the run, and waits for its save."""
    if (token := get_token()) is None:
        raise UserError("There is no token to say whose quota to use. Set HF_TOKEN, or run `hf auth login`.")
    hub()  # puts a time limit on the client's calls to the Hub
    try:
        # The platform counts quota by `token`, and the app checks the owner by `oauth_token`.
        with ProgressLine(f"Connecting to {space}"):
            client = Client(space, token=token, oauth_token=token, verbose=False, analytics_enabled=False)
    except Exception as error:
        raise UserError(
            f"The Space {space} cannot be reached. Check its name, and that it runs. {explain(error)}"
        ) from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ProgressLine(f"Training on {space}"):
            return _drive(client, steps_per_request, cap, more)
    except AppError as error:
        raise UserError(html.unescape(str(error))) from None
    except (httpx.HTTPError, ConnectionError) as error:
        raise UserError(
            f"The connection to {space} was lost. Saved steps are safe; drive it again. {explain(error)}"
        ) from None


def _drive(client: Client, steps_per_request: int | None, cap: float, more: str | None) -> dict[str, Any]:
    before, spent = client.predict(api_name="/status")["held_seconds"], 0.0
    try:
        while True:
            # A hand-over that comes late begins a new Start, which must get only what is left.
            status = _follow(client.submit(steps_per_request, cap - spent, more, api_name="/train"))
            more = None  # it has been added
            spent = max(status["start_seconds"], status["held_seconds"] - before)
            if status["state"] != "running":
                return status
            if spent >= cap:
                return _stop(client)
    except KeyboardInterrupt:
        return _stop(client)


def _stop(client: Client) -> dict[str, Any]:
    say("Stopping.")
    status = client.predict(api_name="/stop")
    while status["state"] == "running":
        time.sleep(0.5)
        status = client.predict(api_name="/status")
    say(f"Stopped. Step {status['step']:,} is saved.")
    return status


def _follow(job: Any) -> dict[str, Any]:
    """Show an event's messages as they come, and return its last output."""
    shown, last = 0, None
    while True:
        is_done, outputs = job.done(), job.outputs()
        for output in outputs[shown:]:
            if output["message"] and output["message"] != last:
                say(last := output["message"])
        shown = len(outputs)
        if is_done:
            job.result()
            return {key: value for key, value in outputs[-1].items() if key != "message"}
        time.sleep(0.1)
