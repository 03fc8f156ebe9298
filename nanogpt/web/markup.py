"""Small pieces of HTML. Every text that goes in is escaped here, and nowhere else."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any, Literal

import gradio as gr

from nanogpt.errors import UserError
from nanogpt.web.wording import worded


def note(text: Exception | str, tone: Literal["plain", "warning", "error"] = "plain", *, then: str = "") -> str:
    """With any remedy in the page's words. `then` is HTML already."""
    return f'<p class="note {tone}">{escape(worded(text))}{then and " " + then}</p>'


warning, error = functools.partial(note, tone="warning"), functools.partial(note, tone="error")


def link(text: str, url: str, *, is_download: bool = False) -> str:
    opening = 'class="download" download' if is_download else 'target="_blank" rel="noopener"'
    return f'<a href="{escape(url)}" {opening}>{escape(text)}</a>'


def headline(name: str, state: str, sentence: str) -> str:
    badge = f'<span class="badge {escape(state)}">{escape(state.replace("_", " "))}</span>'
    return f'<h2 class="run">{escape(name)} {badge}</h2><p id="state" role="status">{escape(sentence)}</p>'


def heading(text: str) -> str:
    return f"<h3>{escape(text)}</h3>"


def lead(text: str) -> str:
    return f'<p class="lead">{escape(text)}</p>'


def folded(title: str, html: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{html}</details>"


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


def quote(caption: str, text: str | Iterable[tuple[str, bool]]) -> str:
    """A text, or its parts, each with whether to highlight it."""
    parts = [(text, False)] if isinstance(text, str) else text
    marked = "".join(f"<mark>{escape(part)}</mark>" if is_marked else escape(part) for part, is_marked in parts)
    return f'<figure class="quote"><figcaption>{escape(caption)}</figcaption><pre>{marked}</pre></figure>'


def message(kind: Literal["user", "ours", "base"], speaker: str, text: str) -> str:
    return f'<figure class="said {kind}"><figcaption>{escape(speaker)}</figcaption><p>{escape(text)}</p></figure>'


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = line(header, "th") + "".join(line(row, "td") for row in rows)
    return f'<div class="scrolls" tabindex="0"><table>{lines}</table></div>'


def row(kind: Literal["links", "pair"], *parts: str) -> str:
    """`parts` are HTML already."""
    return f'<div class="{kind}">{"".join(parts)}</div>'


@contextmanager
def toasts() -> Iterator[None]:
    """Show a `UserError` as a toast, which Gradio reads as HTML. It can decorate a plain function."""
    try:
        yield
    except (UserError, OSError) as cause:
        raise gr.Error(escape(worded(cause), quote=False), duration=20, print_exception=False) from None


def toasting(handler: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    """The same for a generator."""

    @functools.wraps(handler)
    def generator(*args: Any) -> Iterator[Any]:
        with toasts():
            yield from handler(*args)

    return generator
