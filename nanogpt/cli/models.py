"""`sample`, `chat`, `export` and `publish`."""

import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import nanogpt
from nanogpt.cli import options as o
from nanogpt.errors import UserError, explain
from nanogpt.io.terminal import ProgressLine, messages, say, stream, suggest


def sample(
    name: o.ModelName,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")] = "",
    max_tokens: o.MaxTokens = 200,
    temperature: o.Temperature = 0.8,
    top_k: o.TopK = 0,
    top_p: o.TopP = 1.0,
    seed: o.Seed = None,
    best: o.Best = False,
    device: o.DeviceName = None,
) -> None:
    """Print a prompt and the model's continuation of it."""
    with ProgressLine(f"Loading {name}"):
        from nanogpt.api import open_model
        from nanogpt.config.settings import Sampling

        sampling = Sampling(max_tokens, temperature, top_k, top_p, seed)
        model = open_model(name, best=best, device=device)
    model.generate(prompt, sampling, stream)
    stream("\n")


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
    with ProgressLine(f"Loading {name}"):
        from nanogpt.api import open_model
        from nanogpt.config.settings import Sampling

        sampling = Sampling(max_tokens, temperature, top_k, top_p, seed)
        model = open_model(name, best=best, device=device)
        model.template  # noqa: B018  (a model without one is refused before anything is typed)
    history = [] if system is None else [{"role": "system", "content": system}]
    is_interactive = prompt is None and sys.stdin.isatty()
    if is_interactive:
        say(f"Talking to {name}. Ctrl-D ends.")
    for line in _lines(is_interactive) if prompt is None else [prompt]:
        asked = [*history, {"role": "user", "content": line}]
        try:
            history = [*asked, {"role": "assistant", "content": model.chat(asked, sampling, stream)}]
            stream("\n")
        except UserError as error:
            if not is_interactive:
                raise
            say(explain(error))  # the conversation goes on without that message


def _lines(is_interactive: bool) -> Iterator[str]:
    while True:
        if is_interactive:
            messages.print("> ", end="")
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def export(
    name: o.RunName,
    out: Annotated[Path, Argument(help="A new folder, or for GGUF a new file.")],
    format: Annotated[Literal["transformers", "gguf"], Option(help="For llama.cpp and Ollama: gguf.")] = "transformers",
    quantize: Annotated[Literal["q8_0", "f16", "f32"], Option(help="How a GGUF file stores the weights.")] = "f32",
    best: o.Best = False,
    stage: Annotated[int | None, Option(metavar="STEP", help="The model finished at this step, before --more.")] = None,
) -> None:
    """Write a run's model, without its optimizer."""
    with ProgressLine(f"Exporting {name}"):
        run = nanogpt.Run(name)
        written = run.export(out, format=format, quantize=quantize, best=best, stage=stage)
    say(f"Wrote {written}.")
    if format == "gguf":
        from nanogpt.export.gguf import modelfile_of, ollama_commands

        say(f"To run it in Ollama:\n{ollama_commands(run.name, modelfile_of(written))}")
    else:
        from nanogpt.export.card import pipeline_line
        from nanogpt.store import checkpoint

        suggest({"try it": command_to_try(str(written), written)})
        if current := checkpoint.latest(run.files):
            say(f"To load it with transformers: {pipeline_line(current.record, json.dumps(str(written))).strip()}")


def publish(
    name: o.RunName,
    repo: Annotated[str, Argument(metavar="OWNER/NAME")],
    private: Annotated[bool, Option("--private", help="Make a new repo private.")] = False,
    yes: Annotated[bool, Option("--yes", help="Publish without asking.")] = False,
) -> None:
    """Make a repo for using the model: its weights, GGUF for Ollama, and a card. It asks first."""
    line = nanogpt.Run(name).publish(repo, private=private, confirm=o.confirming("Publish it?", yes=yes))
    if line is None:
        raise UserError("Nothing was published. To publish without being asked, add --yes.")
    say(f"It is published:\n{line}")


def command_to_try(name: str, folder: Path) -> str:
    from nanogpt.data.tokenizer import Tokenizer

    return shlex.join(["nanogpt", "chat" if Tokenizer.load(folder).chat_template else "sample", name])
