"""`train`, `plan` and `status`."""

import importlib
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

import nanogpt
from nanogpt.cli import options as o
from nanogpt.cli.models import command_to_try
from nanogpt.io.terminal import ProgressLine, say, show, suggest


def train(
    name: o.RunName,
    preset: o.Preset = None,
    config: o.ConfigFile = None,
    pairs: o.Pairs = None,
    data: o.Data = None,
    val_data: o.ValData = None,
    steps: o.Steps = None,
    more: o.More = None,
    time: Annotated[str | None, Option("--for", help="Train this long now, even if finished: 90s, 1h.")] = None,
    grow: Annotated[bool | None, Option(help="By default it grows when due, unless you chose its shape.")] = None,
    add: Annotated[list[Path] | None, Option(metavar="FILE", help="Rows, pairs or documents for an assistant.")] = None,
    until_step: Annotated[int | None, Option(min=0, help="Pause at this step.")] = None,
    steps_per_request: o.StepsPerRequest = None,
    budget: o.Budget = None,
    init_from: o.InitFrom = None,
    hub: Annotated[str | None, Option(metavar="OWNER/NAME", help="Mirror the run to this repo.")] = None,
    compile: Annotated[bool | None, Option(help="By default, only if the run is long enough to repay it.")] = None,
    device: o.DeviceName = None,
    pick_device: Annotated[bool, Option("--pick-device", help="Choose the device from a list.")] = False,
    dtype: Annotated[str | None, Option(help="fp32, bf16 or fp16. By default the device's best.")] = None,
    keep: Annotated[Literal["local", "hub"] | None, Option(help="Which copy wins if the two diverged.")] = None,
) -> None:
    """Create a run, or resume it. Ctrl-C saves first."""
    flags = {"preset": preset, "data": data, "val_data": val_data, "steps": steps, "budget": budget, "hub": hub}
    hardware = {"compile": compile, "device": device, "dtype": dtype}
    overrides = o.gather(config, pairs, **flags, **hardware, init_from=init_from, grow=grow)
    for number in (signal.SIGINT, signal.SIGTERM):  # `train` saves before it passes a signal on
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with ProgressLine("Loading PyTorch", visible=_is_first_rank()):
        run = nanogpt.Run(name)
        importlib.import_module("nanogpt.runner.foreground")
    if pick_device:
        overrides["device"] = _ask_for_device()
    try:
        overrides |= {"until_step": until_step, "steps_per_request": steps_per_request, "keep": keep}
        run.train(more=more, time=time, add=add or (), **overrides)
    except SystemExit:
        suggest_for(run)
        raise
    suggest_for(run)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def suggest_for(run: "nanogpt.Run") -> None:
    now, name = run.status(), run.name
    if now.checkpoint is None or not _is_first_rank():
        return
    commands = {"try it": command_to_try(name, Path(now.checkpoint))} if now.step else {}
    if now.state == "finished" and (found := run.last_report()) and found.step == now.step:
        say("\n".join([found.headline, *found.caveats]))
        commands["read its replies"] = f"nanogpt report {name}"
        commands["use it on a table"] = f"nanogpt predict {name} IN.csv OUT.csv"
        commands["export it"] = f"nanogpt export {name} {name}-model"
        suggest(commands | {"teach it more": f"nanogpt train {name} --add FILE"})
    elif now.state == "finished":
        commands["export it"] = f"nanogpt export {name} {name}-model"
        suggest(commands | {"train it further": f"nanogpt train {name} --more 5m"})
    else:
        suggest(commands | {"go on": f"nanogpt train {name}"})


def _ask_for_device() -> str:
    from nanogpt.train.hardware import devices

    found = devices()
    for number, device in enumerate(found, 1):
        say(f"{number}. {device.id}: {device.name}, {device.precision}")
    while not 1 <= (number := typer.prompt("Device", default=1, err=True)) <= len(found):
        say(f"Choose from 1 to {len(found)}.")
    return found[number - 1].id


def plan(
    preset: o.Preset = None,
    config: o.ConfigFile = None,
    pairs: o.Pairs = None,
    data: o.Data = None,
    steps: o.Steps = None,
    budget: o.Budget = None,
    init_from: o.InitFrom = None,
    device: Annotated[str | None, Option(help="A device of this machine, or `zerogpu`.")] = None,
    as_json: o.AsJson = False,
) -> None:
    """Size a run without training it. With --data, it counts the passes over that too."""
    is_zerogpu = device in ("zerogpu", "gpu")
    flags = {"preset": preset, "data": data, "steps": steps, "budget": budget, "init_from": init_from}
    flags["device"] = None if is_zerogpu else device
    overrides = o.gather(config, pairs, **flags)
    with ProgressLine("Planning"):
        from nanogpt.api import planning
        from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
        from nanogpt.runner import create

        backend = ZeroGPUBackend() if is_zerogpu else planning.Backend()
        if "data" in overrides or overrides.get("epochs"):
            planned = planning.plan(overrides, backend, say, uploads=(), is_chat=False).estimate
        else:
            planned = create.plan_without_data(overrides, backend)[0].estimate
    origin = {"Base": overrides["init_from"]} if overrides.get("init_from") else {"Preset": planned.preset}
    show(asdict(planned) if as_json else origin | planned.facts(), as_json=as_json)
    if not as_json:
        on_space = {"make a Space that trains on ZeroGPU": "nanogpt deploy OWNER/SPACE"}
        suggest(on_space if is_zerogpu else {"train it": o.train_command(config, pairs, **flags)})


def status(name: o.RunName, as_json: o.AsJson = False) -> None:
    """Show where a run stands."""
    from nanogpt.store import checkpoint

    run = nanogpt.Run(name)
    is_behind = run.look_at_hub()
    facts, activity = run.status(), run.files.live.activity.read()
    if facts.checkpoint is None and facts.state != "running":
        raise checkpoint.missing(run.files)
    show(facts.model_dump(), as_json=as_json)
    if as_json:
        return
    if facts.training_on:
        say(f"It is being trained on {facts.training_on}.")
    elif is_behind:
        say(f"It has been trained further elsewhere. `nanogpt train {name}` fetches it from {facts.hub_repo}.")
    elif activity and activity.state == facts.state:
        say(str(activity))
