"""Arguments that several commands share."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from nanogpt.io.terminal import show

RunName = Annotated[str, Argument(metavar="RUN", help="The run's name.")]
ModelName = Annotated[str, Argument(metavar="MODEL", help="A run, a folder or a Hub model.")]
SourceName = Annotated[str, Argument(metavar="SOURCE", help="A file, folder, glob, Hub dataset, or `sample`.")]
SpaceName = Annotated[str, Argument(metavar="OWNER/SPACE")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Best = Annotated[bool, Option("--best", help="Use the weights that validated best, not the latest.")]

Preset = Annotated[str | None, Option(help="tiny, mini, small, medium, large, classic or gpt2.")]
ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="Settings in TOML or JSON.")]
Pairs = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. May be repeated.")]
Data = Annotated[str | None, Option(metavar="SOURCE", help="A file, folder, glob, Hub dataset, or `sample`.")]
Steps = Annotated[str | None, Option(metavar="INTEGER", help="Steps in the whole run. Overrides a budget.")]
Budget = Annotated[str | None, Option(help="Device time for the whole run: 90s, 5m, 2h. It picks the size too.")]
More = Annotated[str | None, Option(metavar="AMOUNT", help="Train a finished run further: 500 steps, or 5m.")]
InitFrom = Annotated[str | None, Option(metavar="MODEL", help="A run, a folder or a Hub model to fine-tune.")]
ValData = Annotated[str | None, Option(metavar="SOURCE", help="Validate on this, not on a share.")]
StepsPerRequest = Annotated[int | None, Option(min=1, help="Steps in a chunk. A minute's or two by default.")]
DeviceName = Annotated[str | None, Option(help="cpu, cuda, cuda:1, mps or xpu.")]

MaxTokens = Annotated[int, Option(min=0)]
Temperature = Annotated[float, Option(min=0, help="0 is greedy.")]
TopK = Annotated[int, Option(min=0, help="Draw from this many tokens. 0 is all.")]
TopP = Annotated[float, Option(min=0, max=1, help="Draw from tokens that add up to this probability.")]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="By default, a new one each time.")]


def gather(config: Path | None, pairs: list[str] | None, **flags: Any) -> dict[str, Any]:
    """The file, then --set, then the flags; a later one wins. A length replaces an earlier one of another kind."""
    from nanogpt.config.files import parse_pairs, read_settings
    from nanogpt.config.settings import LENGTHS, typed

    overrides = read_settings(config) if config else {}
    later = parse_pairs(pairs or []) | {key: value for key, value in flags.items() if value is not None}
    if later.keys() & LENGTHS:
        overrides = {key: value for key, value in overrides.items() if key not in LENGTHS}
    return typed(overrides | later)


def train_command(config: Path | None, pairs: list[str] | None, **flags: Any) -> str:
    """The command for a new run of the settings that `gather` gives for the same arguments."""
    given = [("config", config), *flags.items(), *(("set", pair) for pair in pairs or ())]
    words = [f"--{key.replace('_', '-')} {shlex.quote(str(value))}" for key, value in given if value is not None]
    return " ".join(["nanogpt train NAME", *words])


def confirming(question: str, *, yes: bool) -> Callable[[dict[str, str]], bool]:
    """It shows the facts and asks. With nobody to ask, the answer is no."""

    def confirm(facts: dict[str, str]) -> bool:
        show(facts)
        return yes or (sys.stdin.isatty() and typer.confirm(question, err=True))

    return confirm
