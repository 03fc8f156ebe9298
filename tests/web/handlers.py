"""A tab's event handlers, called in this process as Gradio would call them."""

import inspect

import pytest

from nanogpt.backends.local import Backend
from nanogpt.web.page import build_page
from nanogpt.web.state import AppState

OWNER, VISITOR = {"preferred_username": "owner"}, None


class Page:
    """The page of a Space, with no server. Making another one is a restart."""

    def __init__(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("SPACE_ID")  # the button that signs in needs the platform
            self.app = AppState(Backend())
            self.events = [event for event in build_page(self.app).fns.values() if event.fn]
        self.refreshes = [event for event in self.events if event.fn.__name__ == "refresh"]
        self._handlers = [event.fn for event in self.events]
        wrappers = [fn for fn in self._handlers if fn.__module__ == "nanogpt.web.refresh"]
        self._handlers += [inspect.getclosurevars(fn).nonlocals["show"] for fn in wrappers]

    def shown(self, module, *arguments):
        """What a tab's refresh would show, by each part's id or else its label."""
        parts = self.handler(module, "show")(*arguments)
        return {
            part.elem_id or getattr(part, "label", None) or getattr(part, "value", None): value
            for part, value in parts.items()
        }

    def handler(self, module, name):
        return next(fn for fn in self._handlers if (fn.__module__, fn.__name__) == (f"nanogpt.web.{module}", name))
