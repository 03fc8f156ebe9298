"""Keeps what a tab shows of the server's state up to date, in whatever order replies arrive.

Each such part has one event that writes it, and that event waits for its last reply before it asks again. A button's
handler changes the server's state and returns nothing; the refresh that follows shows the result.
"""

import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

# These events skip the queue, so that other visitors cannot delay them, and are not listed in the API.
# Gradio shows no toast for their errors, so an event that a user can get wrong is queued.
DIRECT: dict[str, Any] = {"queue": False, "show_progress": "hidden", "api_visibility": "private"}
QUEUED: dict[str, Any] = DIRECT | {"queue": True}
CONCURRENT: dict[str, Any] = QUEUED | {"concurrency_limit": None}

Changes = dict[Any, Any]  # values or updates, by component


def keep_fresh(
    show: Callable[..., Changes], parts: Sequence[Any], inputs: Sequence[Any] = (), *, tab: gr.Tab | None = None
) -> dict[str, Any]:
    """Calls `show(profile, *inputs)` every second, or only while `tab` is in view, and sends the parts that changed.

    Returns the arguments of an event that asks for a refresh at once, as in `button.click(...).then(**again)`.
    """
    # A checksum for each part, written only together with it, so that no reply can vouch for what another one wrote.
    checksums, request = [gr.Textbox(visible=False) for _ in parts], gr.Textbox(visible=False)

    def refresh(profile: gr.OAuthProfile | None, *values: Any) -> Changes:
        shown, changes = show(profile, *values[: len(inputs)]), {checksums[0]: gr.skip()}  # Gradio takes no empty dict
        for part, checksum, old in zip(parts, checksums, values[len(inputs) :], strict=True):
            if part in shown and (new := str(zlib.crc32(json.dumps(shown[part]).encode()))) != old:
                changes |= {part: shown[part], checksum: new}
        return changes

    request.change(refresh, [*inputs, *checksums], [*parts, *checksums], trigger_mode="always_last", **DIRECT)
    again: dict[str, Any] = {"fn": None, "outputs": request, "js": "() => nanogpt.refresh()"}
    gr.Timer(1).tick(None, None, request, js=f"() => nanogpt.refresh({json.dumps(tab and tab.elem_id)})")
    if tab:
        tab.select(**again)
    return again


def follow(show: Callable[..., Changes], parts: Sequence[Any], inputs: Sequence[Any], triggers: Sequence[Any]) -> None:
    """Calls `show(profile, *inputs)` after each of `triggers`. The browser drops a reply that is not to the last."""
    request, reply = gr.Textbox(visible=False), gr.Textbox(visible=False)

    def answer(profile: gr.OAuthProfile | None, number: str, *values: Any) -> str:
        shown = show(profile, *values)
        return json.dumps([number, [shown[part] for part in parts]])

    gr.on(triggers, None, None, request, js="() => nanogpt.refresh()", trigger_mode="multiple")
    request.change(answer, [request, *inputs], reply, trigger_mode="always_last", **DIRECT)
    reply.change(
        None, [request, reply], list(parts), js="(...sent) => nanogpt.ifLatest(...sent)", trigger_mode="multiple"
    )
