"""`sample` and `export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import nanogpt
from nanogpt.cli import options as o
from nanogpt.io.terminal import say, stream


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
    from nanogpt.api import open_model
    from nanogpt.config.sampling import Sampling

    options = Sampling(max_tokens, temperature, top_k, top_p, seed)
    open_model(name, best=best, device=device).generate(prompt, options, stream)
    stream("\n")


def export(
    name: o.RunName,
    out: Annotated[Path, Argument(help="A new folder, or for GGUF a new file.")],
    format: Annotated[Literal["transformers", "gguf"], Option(help="For llama.cpp and Ollama: gguf.")] = "transformers",
    quantize: Annotated[Literal["q8_0", "f16", "f32"], Option(help="How a GGUF file stores the weights.")] = "f32",
    best: o.Best = False,
    stage: Annotated[int | None, Option(metavar="STEP", help="The model finished at this step, before --more.")] = None,
) -> None:
    """Write a run's model, without its optimizer."""
    run = nanogpt.Run(name)
    written = run.export(out, format=format, quantize=quantize, best=best, stage=stage)
    say(f"Wrote {written}.")
    if format == "gguf":
        from nanogpt.export.gguf import modelfile_of, ollama_commands

        say(f"To run it in Ollama:\n{ollama_commands(run.name, modelfile_of(written))}")
