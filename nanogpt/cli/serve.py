"""`serve`. It only launches the page, which is why it alone may import `nanogpt.web`."""

from typing import Annotated

from typer import Option

from nanogpt.io.terminal import say


def serve(
    host: Annotated[str, Option(envvar="GRADIO_SERVER_NAME", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int | None, Option(min=1, max=65535, help="By default, the first free one from 7860.")] = None,
) -> None:
    """Serve the page, and train on this machine. Ctrl-C saves first."""
    from nanogpt.web.page import Page

    if host not in ("127.0.0.1", "localhost", "::1"):
        say(f"The page has no login here: anyone who can reach {host} can train, upload and download.")
    Page().serve(host, port)
