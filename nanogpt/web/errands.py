"""What a tab shows of a report or a prediction that it has set off: its progress, Stop, and how it ended."""

import gradio as gr

from nanogpt.api import Run
from nanogpt.api.values import Errand
from nanogpt.errors import UserError
from nanogpt.web import markup
from nanogpt.web.access import for_owner
from nanogpt.web.refresh import DIRECT, Changes
from nanogpt.web.start import Starts
from nanogpt.web.wording import worded


def is_assistant(run: Run) -> bool:
    try:
        return bool((record := run.record()) and record.task.takes_messages)
    except (UserError, OSError):
        return False


class ErrandStatus:
    def __init__(self, starts: Starts, kind: type[Errand], elem_id: str) -> None:
        self._starts, self._kind = starts, kind
        self.parts = self._status, self._stop = (
            gr.HTML(elem_id=elem_id),
            gr.Button("Stop", variant="stop", visible=False),
        )
        self._stop.click(for_owner(lambda _: starts.stop()), **DIRECT)

    @property
    def cost(self) -> str:
        return "It takes a GPU request and a few seconds of your quota." if self._starts.app.backend.is_metered else ""

    @property
    def errand(self) -> Errand | None:
        """The latest Start's, if that is of this kind and of the selected run."""
        relay = self._starts.relay
        is_ours = relay and relay.run_name == self._starts.app.run.name and isinstance(relay.errand, self._kind)
        return relay.errand if relay and is_ours else None

    def show(self, *, is_owner: bool) -> Changes:
        relay, news, is_running = self._starts.relay, "", False
        if relay and is_owner and self.errand:
            ending, is_running = relay.ending, not relay.is_over.is_set()
            news = "".join(map(markup.note, relay.notices))
            if is_running:
                live = self._starts.app.run.live()
                news += markup.progress(round(100 * live.done), 100, f"{live.doing}…", label="Replies written")
            elif ending and ending.state == "failed":
                news += markup.error(ending.message)
            elif not (ending and ending.state == "finished"):
                why = worded(ending.message) if ending else "It was interrupted."
                news += markup.warning(f"{why} Press the button again, and it goes on from where it was.")
        return {self._status: news, self._stop: gr.update(visible=is_running)}
