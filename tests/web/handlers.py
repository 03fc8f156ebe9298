"""A tab's event handlers, called in this process as Gradio would call them."""

import inspect

import pytest

from nanogpt.backends.local import Backend
from nanogpt.web import page
from nanogpt.web.start import Starts
from nanogpt.web.state import AppState
from nanogpt.web.view import view

OWNER, VISITOR = {"preferred_username": "owner"}, None


def starts_on(backend=None):
    return Starts(AppState(backend or Backend()))


def owners_view(starts=None, **options):
    return view(starts or starts_on(), "owner", **options)


def _inside(fn, name):
    return inspect.getclosurevars(inspect.unwrap(fn)).nonlocals.get(name, fn)


class Page(page.Page):
    """The page of a Space, with no server. Making another one is a restart."""

    def __init__(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("SPACE_ID")  # the button that signs in needs the platform
            super().__init__()
        self.events = [event for event in self.blocks.fns.values() if event.fn]
        self.refreshes = [event for event in self.events if event.fn.__name__ == "refresh"]

    def shown(self, module, *arguments):
        """What a tab's refresh would show, by each part's id or else its label."""
        parts = self.handler(module, "show")(*arguments)
        return {
            part.elem_id or getattr(part, "label", None) or getattr(part, "value", None): value
            for part, value in parts.items()
        }

    def handler(self, module, name):
        """With its check of the caller, whose profile comes first. Of two with that name, the later."""
        for event in reversed(self.events):
            fn = _inside(event.fn, "show")
            if ((own := _inside(fn, "handler")).__module__, own.__name__) == (f"nanogpt.web.{module}", name):
                return fn
        raise LookupError(name)

    def click(self, label):
        [button] = (key for key, part in self.blocks.blocks.items() if getattr(part, "value", None) == label)
        return next(event.fn for event in self.events if (button, "click") in event.targets)
