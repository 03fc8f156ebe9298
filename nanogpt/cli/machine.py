"""`hardware`, `doctor` and `bench`."""

from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from nanogpt import units
from nanogpt.cli import options as o
from nanogpt.io.terminal import ProgressLine, escape_controls, say, show

_PARTS = "speed, quality, memory, chunk, data, replies, playground, ladder or growth."


def hardware(as_json: o.AsJson = False) -> None:
    """List the devices, best first, with their memory and best precision."""
    with ProgressLine("Loading PyTorch"):
        from nanogpt.train.hardware import devices

    found = devices()
    lines = {d.id: f"{d.backend}, {d.name}, {units.size(d.memory)}, {d.precision}" for d in found}
    show({"devices": [asdict(device) for device in found]} if as_json else lines, as_json=as_json)


def doctor(device: o.DeviceName = None, as_json: o.AsJson = False) -> None:
    """Check this machine's device with a short real run, and print a report. It needs no network."""
    from nanogpt.backends.local import Backend
    from nanogpt.runner.doctor import Doctor, cost_notice

    check, shown_stage = Doctor(Backend(), device or "auto"), ""
    say(cost_notice(check.backend))
    for _ in check.events():
        if check.diagnosis is None and check.stage != shown_stage:
            say(shown_stage := check.stage)
    assert check.diagnosis is not None
    if as_json:
        show(check.diagnosis.model_dump(), as_json=True)
    else:
        print(escape_controls(check.diagnosis.text()))
    raise Exit(not check.diagnosis.ok)


def bench(
    preset: o.Preset = None,
    pairs: o.Pairs = None,
    data: Annotated[str, Option(metavar="SOURCE", help="The text to train on.")] = "sample",
    val_data: o.ValData = None,
    init_from: Annotated[str | None, Option(metavar="MODEL", help="Compare LoRA on conversations with TRL.")] = None,
    seconds: Annotated[float, Option(min=0.1, help="Seconds of steps for each model, in quality and the ladder.")] = 60,
    chunk_seconds: Annotated[float, Option(min=1, help="Length of the chunks that are timed.")] = 20,
    rounds: Annotated[int, Option(min=1, help="Interleaved rounds behind each median.")] = 7,
    only: Annotated[list[str] | None, Option(help=_PARTS)] = None,
    rung: Annotated[list[str] | None, Option(help="A size of the ladder, such as tiny,width=192. Repeatable.")] = None,
    seeds: Annotated[int, Option(min=1, help="Seeds for each model in the ladder, or in growth.")] = 2,
    days: Annotated[int, Option(min=2, help="Equal days of compute, in growth.")] = 16,
    compile: Annotated[
        bool | None, Option(help="On by default. With --init-from, ours chooses, and TRL tries both.")
    ] = None,
    device: o.DeviceName = None,
    as_json: o.AsJson = False,
) -> None:
    """Measure speed, memory and quality on this machine, beside stock baselines."""
    with ProgressLine("Loading PyTorch"):  # and no longer, since drawing it would take time from what is measured
        from nanogpt_benchmarks.report import lines
        from nanogpt_benchmarks.suite import Options, run_suite

    flags = {"preset": preset, "data": data, "val_data": val_data, "init_from": init_from}
    overrides = o.gather(None, pairs, **flags, device=device, compile=compile)
    overrides = overrides if overrides.get("init_from") else {"compile": True} | overrides
    options = Options(seconds, chunk_seconds, rounds, tuple(only or ()), tuple(rung or ()), seeds, days)
    results = run_suite(overrides, options, say)
    if as_json:
        show(results, as_json=True)
    else:
        print("\n".join(lines(results)))
