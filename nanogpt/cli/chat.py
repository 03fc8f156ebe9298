"""`chat`."""

import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from nanogpt.cli import options as o
from nanogpt.errors import UserError, explain
from nanogpt.io.terminal import messages as console
from nanogpt.io.terminal import say, stream


def chat(
    name: o.ModelName,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Print the reply to this alone, and exit.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")] = None,
    max_tokens: o.MaxTokens = 200,
    temperature: o.Temperature = 0.8,
    top_k: o.TopK = 0,
    top_p: o.TopP = 1.0,
    seed: o.Seed = None,
    best: o.Best = False,
    device: o.DeviceName = None,
) -> None:
    """Talk to a model: each line is a message, and Ctrl-D ends."""
    from nanogpt.api import open_model
    from nanogpt.config.sampling import Sampling

    options = Sampling(max_tokens, temperature, top_k, top_p, seed)
    model = open_model(name, best=best, device=device)
    model.template  # noqa: B018  (a model without one is refused before anything is typed)
    history = [] if system is None else [{"role": "system", "content": system}]
    is_interactive = prompt is None and sys.stdin.isatty()
    if is_interactive:
        say(f"Talking to {name}. Ctrl-D ends.")
    for line in _lines(is_interactive) if prompt is None else [prompt]:
        asked = [*history, {"role": "user", "content": line}]
        try:
            history = [*asked, {"role": "assistant", "content": model.chat(asked, options, stream)}]
            stream("\n")
        except UserError as error:
            if not is_interactive:
                raise
            say(explain(error))  # the conversation goes on without that message


def _lines(is_interactive: bool) -> Iterator[str]:
    while True:
        if is_interactive:
            console.print("> ", end="")
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
