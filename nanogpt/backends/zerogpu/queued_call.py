"""Lets Stop through while a call waits in ZeroGPU's queue, which can take a minute.

The call runs in a thread of its own, which Stop leaves behind unless the chunk has begun. `spaces` has no way to cancel
a call, but it leaves the queue, or hands a granted GPU straight back, once the visitor's connection is closed. So a
call that Stop left behind shows `spaces` a closed connection.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from nanogpt.store.live import ChunkReport
from nanogpt.train.request import ChunkRequest
from nanogpt.train.stoppable import Stopped

_POLL_SECONDS = 0.1
_abandoned: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("abandoned", default=None)


def call_unless_stopped(call: Callable[[ChunkRequest], ChunkReport], request: ChunkRequest) -> ChunkReport:
    """Raises `Stopped` if Stop comes before the chunk begins. A chunk that has begun saves and returns by itself."""
    abandoned, result = threading.Event(), Future[ChunkReport]()

    def make_call() -> None:
        _abandoned.set(abandoned)
        try:
            result.set_result(call(request))
        except BaseException as error:
            result.set_exception(error)

    context = contextvars.copy_context()  # holds the visitor's token
    threading.Thread(target=context.run, args=[make_call], name="gpu call", daemon=True).start()
    while wait([result], _POLL_SECONDS).not_done:
        if request.run.live.stop_requested() and not posted_report(request):
            abandoned.set()
            raise Stopped
    return result.result()


def posted_report(request: ChunkRequest) -> ChunkReport | None:
    report = request.run.live.report.read()
    return report if report and report.id == request.id else None


@dataclass(frozen=True)
class _Connection:
    """Stands in for Gradio's event, which must itself stay alive to deliver the Start's last message."""

    event: Any
    abandoned: threading.Event

    @property
    def alive(self) -> bool:
        return not self.abandoned.is_set() and (self.event is None or self.event.alive)


def cancel_abandoned_calls() -> None:
    """Call once, in the parent. Without it an abandoned call stays queued, and its worker returns at once."""
    from spaces.zero import client

    if (get_event := getattr(client, "get_event", None)) is None:
        return

    def get_connection() -> Any:
        abandoned = _abandoned.get()
        return _Connection(get_event(), abandoned) if abandoned else get_event()

    client.get_event = get_connection
