"""The benchmark's results as plain tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nanogpt import units
from nanogpt.io.terminal import table
from nanogpt_benchmarks.models import GPT2, NANOCHAT, OURS

_NAMES = {OURS: "ours", GPT2: "(a) GPT-2", NANOCHAT: "(b) NanoChat"}


def lines(results: Mapping[str, Any]) -> Iterator[str]:
    how, peak = "compiled" if results["compile"] else "eager", units.count(results["peak_flops"])
    model = results.get("preset") or results.get("init_from") or ("Growth" if "growth" in results else "The ladder")
    yield f"{model} on {results['device']}, {results['dtype']}, {how}, torch {results['torch']}."
    yield f"{results['threads']} threads. The fastest matrix multiplication ran at {peak} FLOP/s."
    yield "Figures are medians, with the lowest and highest in brackets."
    if chat := results.get("chat_speed"):
        ways = [
            (
                name if name == OURS else f"TRL, {name}",
                _range(of["examples_per_second"]),
                _range(of["ours_faster"]),
            )
            for name, of in chat.items()
        ]
        yield from _section(
            ("LoRA", f"{'pairs' if results.get('objective') == 'dpo' else 'examples'} a second", "ours is faster by"),
            ways,
        )
    if replies := results.get("replies"):
        rows = [
            (
                name if name == OURS else f"generate, {name}",
                _range(of["replies_per_second"]),
                _range(of["ours_faster"]),
                f"{of['same_text']:.0%}",
            )
            for name, of in replies.items()
        ]
        yield from _section(("Greedy replies, eager fp32", "replies a second", "ours is faster by", "same text"), rows)
    if playground := results.get("playground"):
        speeds = [
            (name, _range(of["prompt"]), _range(of["reply"])) for name, of in playground["tokens_per_second"].items()
        ]
        yield from _section(("One reply on the CPU", "prompt tokens a second", "reply tokens a second"), speeds)
        sizes = [(stage, units.size(size)) for stage, size in playground["peak_memory"].items()]
        yield from _section(("Ours, to", "peak host memory"), sizes)
    if losses := results.get("chat_loss"):
        yield from _section(
            ("After training", "loss on held-out answers"), [(k, f"{v:.4f}") for k, v in losses.items()]
        )
    if speed := results.get("speed"):
        rows = [
            (
                _NAMES[name],
                _range(of["tokens_per_second"], ",.0f"),
                f"{of['share_of_peak']:.0%}",
                _range(of["ours_faster"]),
            )
            for name, of in speed.items()
        ]
        yield from _section(("Speed", "tokens a second", "of peak", "ours is faster by"), rows)
    if quality := results.get("quality"):
        rows = [
            (
                label,
                f"{of['steps']:,}",
                f"{of['bits_per_byte']:.3f}",
                f"{of['ours_sooner']:.2f}" if of.get("ours_sooner") else "",
            )
            for label, of in ((label, quality[name]) for name, label in _NAMES.items())
        ]
        yield from _section(
            (f"After {quality['seconds']:g} s", "steps", "bits per byte", "ours is there sooner by"), rows
        )
    if (memory := results.get("memory")) and all(memory.values()):
        peaks = [(_NAMES[name], units.size(size), f"{size / memory[NANOCHAT]:.2f}") for name, size in memory.items()]
        yield from _section(("Vocabulary 50,257", "peak memory of a step", "against (b)"), peaks)
    if chunk := results.get("chunk"):
        phases = [(phase, f"{seconds:.2f}", _range(chunk["warm"][phase])) for phase, seconds in chunk["cold"].items()]
        phases += [("share in steps", "", _range(chunk["step_share"], ".1%"))]
        phases += [("between chunks, data included", "", _range(chunk["seconds_between_chunks"]))]
        yield from _section(("A chunk in a fresh worker", "cold cache, s", "warm cache, s"), phases)
    if data := results.get("data"):
        yield from _section(
            ("Data", "tokens a second"), [("read and tokenise", _range(data["tokens_per_second"], ",.0f"))]
        )
    if ladder := results.get("ladder"):
        yield from _ladder(ladder)
    if trials := results.get("growth"):
        yield from _growth(trials)


def _growth(trials: Sequence[Mapping[str, Any]]) -> list[str]:
    rows = [
        (
            f"{each['shapes'][0]} to {each['shapes'][-1]}, seed {each['seed']}",
            *(f"{x:.3f}" for x in (each["growing"][0], each["fixed"], each["growing"][-1], each["planned"])),
            f"{each['gap_closed']:.0%}",
            f"{each['compute_to_match']:.0%}" if each["compute_to_match"] else "",
            f"{each['forecast']:.3f}",
        )
        for each in trials
    ]
    header = ("Bits per byte", "day 1", "fixed", "growing", "planned", "gap closed", "compute to match", "forecast")
    return _section(header, rows)


def _ladder(ladder: Mapping[str, Any]) -> Iterator[str]:
    for clock, title in (("measured", "Measured seconds"), ("modelled", "Modelled GPU seconds")):
        rows = [
            (
                f"{budget['seconds']:.3g}",
                f"{row['family']} at {row['rung']}",
                _range(row["bits_per_byte"], ".3f"),
                "yes" if row["is_best"] else "",
                _range(row["sooner"]) if row["sooner"] else "",
            )
            for budget in ladder[clock]
            for row in budget["rows"]
        ]
        yield from _section(
            (title, "model", "bits per byte", "best of its kind", "sooner than the best nanochat"), rows
        )


def _range(spread: Mapping[str, float], form: str = ".2f") -> str:
    return f"{spread['median']:{form}} ({spread['low']:{form}} to {spread['high']:{form}})"


def _section(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return ["", table([header, *rows])]
