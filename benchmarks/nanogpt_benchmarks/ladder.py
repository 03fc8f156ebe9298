"""The ladder: the portable model beside `ngram` at several sizes, at equal measured time and equal modelled GPU time.

Each point of a curve is a whole run, with its schedule fitted to its length. Scoring one long run as it goes would be
cheaper, but its later points lag further behind whole runs, which flatters whichever model is ahead.
"""

import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nanogpt.backends.local import Backend
from nanogpt.config.files import parse_pairs
from nanogpt.config.settings import Overrides, typed
from nanogpt.errors import Notify, UserError
from nanogpt.model.spec import spec_for
from nanogpt.plan.plan import new_settings
from nanogpt.train import estimates, execution, hardware
from nanogpt_benchmarks import compare
from nanogpt_benchmarks.compare import BenchData, summarize
from nanogpt_benchmarks.drafts import full_size_draft
from nanogpt_benchmarks.models import BenchConfig

PORTABLE, NGRAM = "nanochat", "ngram"
RUNGS = {"cpu": ("tiny", "tiny,depth=3,width=192,heads=2"), "gpu": ("mini", "small", "medium")}
LENGTHS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # of the runs in a curve, as shares of the longest
BUDGETS = (1 / 4, 1 / 2, 1)  # shares of the time that every contender had

Curve = dict[int, float]  # bits per byte by step


@dataclass(frozen=True)
class Contender:
    rung: str
    family: str  # its architecture
    step_seconds: Mapping[str, float]  # by clock: "measured" or "modelled"
    curves: Sequence[Curve]  # one for each seed

    def scores(self, clock: str, seconds: float) -> list[float]:
        """Each seed's bits per byte after that time, interpolated on a logarithmic scale."""
        step = np.log(seconds / self.step_seconds[clock])
        return [float(np.interp(step, np.log(list(curve)), list(curve.values()))) for curve in self.curves]


def run_ladder(
    overrides: Overrides, rungs: Sequence[str], seconds: float, seeds: int, rounds: int, say: Notify
) -> dict[str, Any]:
    device = hardware.pick(overrides.get("device", "auto"))
    wanted = {
        (rung, family): _overrides_of(rung, family, overrides)
        for rung in rungs or RUNGS[device.kind]
        for family in (PORTABLE, NGRAM)
    }
    with tempfile.TemporaryDirectory() as folder:
        configs, texts, tokens = {}, {}, {}
        for number, ((rung, family), asked) in enumerate(wanted.items()):
            new = full_size_draft(asked | {"steps": 1}, Backend(), Path(folder, str(number)), say)
            name = f"{family} at {rung}"
            hardware.set_up(device, new.record.settings)
            configs[rung, family] = BenchConfig(
                name, new.record.settings, execution.choose(new.record, device, 1), device
            )
            texts[name], tokens[name] = BenchData.of(new), new.record.data.tokens
        times = compare.step_seconds(list(configs.values()), texts, rounds, say)

        contenders = []
        for (rung, family), cfg in configs.items():
            measured = statistics.median(times[cfg.name])
            modelled = estimates.roofline_seconds(cfg.settings, estimates.count_parameters(cfg.settings))
            steps = max(1, round(seconds / measured))
            if (passes := steps / cfg.settings.epoch_length(tokens[cfg.name])) > 1:
                say(f"{cfg.name} passes over the data {passes:.1f} times, so it will memorise it. Give more data.")
            curves = [_train(cfg, texts[cfg.name], steps, cfg.settings.seed + n, say) for n in range(seeds)]
            contenders.append(Contender(rung, family, {"measured": measured, "modelled": modelled}, curves))
    first = next(iter(configs.values()))
    ladder = {
        "contenders": [vars(each) for each in contenders],
        **{clock: standings(contenders, clock) for clock in ("measured", "modelled")},
    }
    return compare.machine(first.execution) | {"ladder": ladder}


def _overrides_of(rung: str, family: str, common: Overrides) -> dict[str, Any]:
    preset, *pairs = rung.split(",")
    asked = typed({**common, "preset": preset, **parse_pairs(pairs)})
    asked = {key: value for key, value in asked.items() if family == NGRAM or not key.startswith("ngram_")}
    if spec_for(new_settings({"preset": preset})).uses_transformers:
        raise UserError(f"A rung is a preset from tiny to large, with any settings after commas, not {rung!r}.")
    return asked | {"architecture": family}


def _train(cfg: BenchConfig, text: BenchData, steps: int, seed: int, say: Notify) -> Curve:
    cfg, curve = replace(cfg, settings=cfg.settings.changed(seed=seed)), Curve()
    for length in sorted({max(1, round(share * steps)) for share in LENGTHS}):
        curve[length] = compare.train_and_score(cfg, text, length)
        say(f"{cfg.name}, seed {seed}: {curve[length]:.4f} bits per byte after {length:,} steps")
    return curve


def standings(contenders: Sequence[Contender], clock: str) -> list[dict[str, Any]]:
    longest = min(max(each.curves[0]) * each.step_seconds[clock] for each in contenders)
    return [{"seconds": share * longest, "rows": _standing(contenders, clock, share * longest)} for share in BUDGETS]


def _standing(contenders: Sequence[Contender], clock: str, seconds: float) -> list[dict[str, Any]]:
    """Each one's score, and how much sooner an `ngram` has the best portable one's, if its curve crosses that."""

    def best(family: str) -> Contender:
        rivals = (each for each in contenders if each.family == family)
        return min(rivals, key=lambda each: statistics.median(each.scores(clock, seconds)))

    def sooner(each: Contender) -> dict[str, float] | None:
        needed = list(map(compare.steps_to_reach, each.curves, best(PORTABLE).scores(clock, seconds)))
        ratios = [seconds / (steps * each.step_seconds[clock]) for steps in needed if steps]
        return summarize(ratios) if each.family == NGRAM and len(ratios) == len(needed) else None

    return [
        {
            "rung": each.rung,
            "family": each.family,
            "bits_per_byte": summarize(each.scores(clock, seconds)),
            "is_best": each is best(each.family),
            "sooner": sooner(each),
        }
        for each in contenders
    ]
