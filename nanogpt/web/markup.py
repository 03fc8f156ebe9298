"""Small pieces of HTML. Every text that goes in is escaped here, and nowhere else."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any, Literal, TypeVar, cast

import gradio as gr

from nanogpt.errors import UserError, explain
from nanogpt.web.wording import for_page

Handler = TypeVar("Handler", bound=Callable[..., Any])


def note(text: str, tone: Literal["plain", "warning", "error"] = "plain", *, then: str = "") -> str:
    """`then` is HTML already."""
    return f'<p class="note {tone}">{escape(text)}{then and " " + then}</p>'


def error(cause: Exception | str) -> str:
    """A note in the page's own words."""
    return note(for_page(cause if isinstance(cause, str) else explain(cause)), "error")


def link(text: str, url: str, *, is_download: bool = False) -> str:
    opening = 'class="download" download' if is_download else 'target="_blank" rel="noopener"'
    return f'<a href="{escape(url)}" {opening}>{escape(text)}</a>'


def headline(name: str, state: str, sentence: str) -> str:
    badge = f'<span class="badge {escape(state)}">{escape(state.replace("_", " "))}</span>'
    return f'<h2 class="run">{escape(name)} {badge}</h2><p id="state" role="status">{escape(sentence)}</p>'


def caption(text: str) -> str:
    return f'<p class="caption">{escape(text)}</p>'


def progress(done: int, total: int | None, text: str, label: str = "Steps taken") -> str:
    bar = f'<progress value="{done:d}" max="{total:d}" aria-label="{escape(label)}"></progress>' if total else ""
    return bar + caption(text)


def busy(text: str) -> str:
    """For work whose length is unknown."""
    return f'<progress aria-label="{escape(text)}"></progress>' + caption(text)


def tiles(facts: Mapping[str, str]) -> str:
    cells = (f"<div><dt>{escape(name)}</dt><dd>{escape(value)}</dd></div>" for name, value in facts.items())
    return f'<dl class="tiles">{"".join(cells)}</dl>'


def quote(caption: str, text: str) -> str:
    return f'<figure class="quote"><figcaption>{escape(caption)}</figcaption><pre>{escape(text)}</pre></figure>'


def marked_quote(caption: str, parts: Iterable[tuple[str, bool]]) -> str:
    """Each part is a text, and whether to highlight it."""
    text = "".join(f"<mark>{escape(part)}</mark>" if is_marked else escape(part) for part, is_marked in parts)
    return f'<figure class="quote"><figcaption>{escape(caption)}</figcaption><pre>{text}</pre></figure>'


def message(kind: Literal["user", "ours", "base"], speaker: str, text: str) -> str:
    return f'<figure class="said {kind}"><figcaption>{escape(speaker)}</figcaption><p>{escape(text)}</p></figure>'


def side_by_side(*parts: str) -> str:
    """`parts` are HTML already."""
    return f'<div class="pair">{"".join(parts)}</div>'


def log(*parts: str, is_busy: bool) -> str:
    """`parts` are HTML already."""
    return f'<div role="log" aria-busy="{str(is_busy).lower()}">{"".join(parts)}</div>'


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = line(header, "th") + "".join(line(row, "td") for row in rows)
    return f'<div class="scrolls" tabindex="0"><table>{lines}</table></div>'


def row(*parts: str) -> str:
    """`parts` are HTML already."""
    return f'<div class="links">{"".join(parts)}</div>'


def toasting(handler: Handler) -> Handler:
    """Show the handler's `UserError` as a toast. Gradio reads a toast as HTML."""

    @contextmanager
    def as_toast() -> Iterator[None]:
        try:
            yield
        except (UserError, OSError) as cause:
            raise gr.Error(escape(for_page(explain(cause)), quote=False), duration=20, print_exception=False) from None

    if not inspect.isgeneratorfunction(handler):
        return cast(Handler, as_toast()(handler))

    @functools.wraps(handler)
    def generator(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with as_toast():
            yield from handler(*args, **kwargs)

    return cast(Handler, generator)
