"""`serve`, `deploy` and `drive`: the page on this machine, and on a Space."""

import sys
from typing import Annotated

import typer
from typer import Option

from nanogpt.cli import options as o
from nanogpt.errors import UserError
from nanogpt.io.terminal import ProgressLine, say, show, suggest
from nanogpt.units import parse_duration


def serve(
    host: Annotated[str, Option(envvar="GRADIO_SERVER_NAME", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int | None, Option(min=1, max=65535, help="By default, the first free one from 7860.")] = None,
) -> None:
    """Serve the page, and train on this machine. Ctrl-C saves first."""
    from nanogpt.web.page import Page

    if host not in ("127.0.0.1", "localhost", "::1"):
        say(f"The page has no login here: anyone who can reach {host} can train, upload and download.")
    Page().serve(host, port)


def deploy(
    space: o.SpaceName,
    run: Annotated[str | None, Option(help="The name of the Space's default run.")] = None,
    preset: o.Preset = None,
    data: Annotated[str | None, Option(metavar="SOURCE", help="A Hub dataset, or `sample`.")] = None,
    steps: o.Steps = None,
    hub: Annotated[str | None, Option(metavar="OWNER/NAME", help="The default run's model repo.")] = None,
    trainers: Annotated[str | None, Option(metavar="A,B", help="Others who may train.")] = None,
    private: Annotated[bool, Option("--private", help="Hide a new Space from others.")] = False,
    store_token: Annotated[bool | None, Option(help="Keep your token as the Space's secret. Asks if unset.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show everything, and change nothing.")] = False,
) -> None:
    """Create or update a ZeroGPU Space that runs this app."""
    chosen = {"RUN": run, "PRESET": preset, "DATA": data, "STEPS": steps, "HUB_REPO": hub, "TRAINERS": trainers}
    variables = {f"NANOGPT_{key}": str(value) for key, value in chosen.items() if value is not None}
    with ProgressLine(f"Looking at {space}"):
        from nanogpt.backends.zerogpu.deploy import EXPIRING_TOKEN, Deployment

        deployment = Deployment.plan(space, variables, is_private=private)
    if store_token and deployment.token_expires:
        raise UserError(f"Nothing was changed. {EXPIRING_TOKEN}")
    show(deployment.facts(store_token))
    if dry_run:
        say("This was a dry run. Nothing was changed. To deploy it, leave out --dry-run.")
        return
    if store_token is None:
        question = "Store your token as the Space's HF_TOKEN secret, so that it can save runs to the Hub?"
        store_token = not deployment.token_expires and sys.stdin.isatty() and typer.confirm(question, err=True)
    with ProgressLine(f"Uploading to {space}"):
        say(deployment.apply(store_token=store_token))
    suggest({"train on it with no browser": f"nanogpt drive {space}"})


def drive(
    space: o.SpaceName,
    steps_per_request: o.StepsPerRequest = None,
    max_gpu_time: Annotated[str, Option(help="Stop after holding the GPU this long.")] = "5m",
    more: o.More = None,
    as_json: o.AsJson = False,
) -> None:
    """Train a Space's default run with no browser, on your own token and quota."""
    from nanogpt.cli.driving import drive_space

    try:
        cap = parse_duration(max_gpu_time)
    except ValueError as error:
        raise UserError(f"--max-gpu-time: {error}.") from None
    status = drive_space(space, steps_per_request, cap, more)
    if as_json:
        show(status, as_json=True)
    elif status["state"] != "failed":
        suggest({"train it further": f"nanogpt drive {space}" + " --more 5m" * (status["state"] == "finished")})
    raise typer.Exit(status["state"] == "failed")
