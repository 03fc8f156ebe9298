"""Runs the benchmark's parts, and gathers their results in one object."""

import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanogpt.backends.local import Backend
from nanogpt.config.settings import Overrides
from nanogpt.data.corpus import Cursor
from nanogpt.data.stream import token_stream
from nanogpt.data.tokenizer import GPT2_SIZE, gpt2_tokenizer
from nanogpt.errors import Notify, UserError
from nanogpt.model.spec import spec_for
from nanogpt.train import execution as executions
from nanogpt.train import hardware
from nanogpt_benchmarks import compare, growth, isolated, ladder
from nanogpt_benchmarks.compare import BenchData, summarize
from nanogpt_benchmarks.drafts import full_size_draft
from nanogpt_benchmarks.models import GPT2, NANOCHAT, OURS, BenchConfig, bench_config

PARTS = ("speed", "quality", "memory", "chunk", "data")
WARM_CHUNKS = 3


@dataclass(frozen=True)
class Options:
    seconds: float
    chunk_seconds: float
    rounds: int
    only: tuple[str, ...]
    rungs: tuple[str, ...] = ()
    seeds: int = 2
    days: int = 16


def run_suite(overrides: Overrides, options: Options, say: Notify) -> dict[str, Any]:
    if unknown := set(options.only) - set(known := (*PARTS, "replies", "playground", "ladder", "growth")):
        raise UserError(f"The benchmark has no part {min(unknown)!r}. Choose from {', '.join(known)}.")
    if (alone := {"ladder", "growth"} & set(options.only)) or options.rungs:
        is_growth = alone == {"growth"}
        barred = {"init_from", "preset"} | (set() if is_growth else {"architecture"})
        if len({*options.only}) > len(alone) or len(alone) > 1 or overrides.keys() & barred:
            raise UserError(
                "The ladder and growth each run alone, train from scratch, and take their sizes from --rung. "
                "Leave out any other part, --init-from and --preset, and for the ladder the setting architecture."
            )
        if is_growth:
            return growth.run_growth(overrides, options.rungs, options.days, options.seeds, say)
        return ladder.run_ladder(overrides, options.rungs, options.seconds, options.seeds, options.rounds, say)
    parts = set(options.only or PARTS)
    if overrides.get("init_from"):
        from nanogpt_benchmarks.chat import run_chat_suite

        if extra := set(options.only) - {"speed", "quality", "replies", "playground"}:
            raise UserError(f"With --init-from the parts are speed, quality, replies and playground, not {min(extra)}.")
        return run_chat_suite(overrides, set(options.only or ["speed", "replies"]), options.rounds, say)
    if for_chat := parts & {"replies", "playground"}:
        raise UserError(f"The part {min(for_chat)} needs a chat model as --init-from, and conversations as --data.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        new = full_size_draft({**overrides, "steps": 1}, Backend(), folder, say)
        settings = new.record.settings
        if spec_for(settings).uses_transformers:
            raise UserError(
                "The benchmark compares our own architecture with stock ones. Choose a preset from tiny to large."
            )
        device = hardware.pick(settings.device)
        hardware.set_up(device, settings)
        execution = executions.choose(new.record, device, 1)
        execution = execution.model_copy(update={"peak_flops": hardware.matmul_peak(device, execution.dtype, 2)})
        names = (OURS, GPT2, NANOCHAT) if parts & {"speed", "quality"} else (OURS,)
        configs = [bench_config(name, settings, execution, device) for name in names]
        text = BenchData.of(new)
        texts = {OURS: text, NANOCHAT: text, GPT2: _in_gpt2_tokens(text, say) if GPT2 in names else text}
        results = {"preset": settings.preset, "vocab_size": settings.vocab_size} | compare.machine(execution)

        if parts & {"speed", "quality", "chunk"}:
            times = compare.step_seconds(configs, texts, options.rounds, say)
            step = {name: statistics.median(values) for name, values in times.items()}
            results["speed"] = {cfg.name: _speed(cfg, times[cfg.name], times[OURS]) for cfg in configs}
        if "quality" in parts:
            results["quality"] = {"seconds": options.seconds} | compare.quality(
                configs, texts, step, options.seconds, say
            )
        if "memory" in parts:
            say("Measuring memory")
            wide = settings.changed(vocab_size=GPT2_SIZE)
            wide_configs = (bench_config(name, wide, execution, device) for name in (OURS, NANOCHAT))
            results["memory"] = {cfg.name: isolated.in_new_process(isolated.step_memory, cfg) for cfg in wide_configs}
        if "chunk" in parts:
            say("Timing chunks in fresh workers")
            chunk_overrides = {**overrides, "preset": settings.preset, "device": device.id}
            arguments = chunk_overrides, folder, options.chunk_seconds, step[OURS], WARM_CHUNKS
            results["chunk"] = isolated.in_new_process(isolated.chunk_phases, *arguments)
        if "data" in parts:
            rates = [_data_rate(text, settings.context + 1, seed) for seed in range(options.rounds)]
            results["data"] = {"tokens_per_second": summarize(rates)}
    return results


def _in_gpt2_tokens(text: BenchData, say: Notify) -> BenchData:
    if not isinstance(text.validation[0].content, str):
        say("The data is token ids, so the GPT-2 baseline reads the same ids.")
        return text
    try:
        return replace(text, tokenizer=gpt2_tokenizer(GPT2_SIZE))
    except UserError as error:
        say(f"{error} The GPT-2 baseline reads our tokens, which understates its quality.")
        return text


def _speed(cfg: BenchConfig, times: list[float], ours: list[float]) -> dict[str, Any]:
    return {
        "tokens_per_second": summarize([cfg.settings.tokens_per_step / seconds for seconds in times]),
        "share_of_peak": cfg.step_flops / statistics.median(times) / cfg.execution.peak_flops,
        "ours_faster": summarize([theirs / mine for theirs, mine in zip(times, ours, strict=True)]),
    }


def _data_rate(text: BenchData, row: int, seed: int) -> float:
    """One window, read and tokenised with no cache."""
    began = time.perf_counter()
    _, tokens = next(token_stream(text.corpus, text.tokenizer, text.held_out, seed, row, Cursor()))
    return len(tokens) / (time.perf_counter() - began)
