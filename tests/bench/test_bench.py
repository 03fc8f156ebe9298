import json
import math

import pytest
from typer.testing import CliRunner

from nanogpt.cli.main import app
from nanogpt.plan.plan import new_settings
from nanogpt.store.record import Execution
from nanogpt.train import hardware
from nanogpt_benchmarks import suite
from nanogpt_benchmarks.compare import next_lr, steps_to_reach
from nanogpt_benchmarks.models import GPT2, NANOCHAT, OURS, bench_config
from nanogpt_benchmarks.report import lines
from tests.runs import MICRO, cli_json, flags


@pytest.mark.parametrize(
    ("given", "compiles"),
    [("", True), ("--no-compile", False), ("--set compile=false", False), ("--set compile=false --compile", True)],
)
def test_bench_compiles_unless_told_not_to_and_the_flag_wins(monkeypatch, given, compiles):
    monkeypatch.setattr(suite, "run_suite", lambda overrides, *_: overrides)
    result = CliRunner().invoke(app, f"bench --json {given}", catch_exceptions=False)
    assert json.loads(result.stdout)["compile"] is compiles


@pytest.mark.parametrize("name", [OURS, GPT2, NANOCHAT])
def test_every_model_gets_the_same_allocator(monkeypatch, name):
    tuned = []
    monkeypatch.setattr(hardware, "keep_freed_memory", lambda: tuned.append(name))
    execution = Execution(device="cpu", processes=1, dtype="fp32", micro_batch=4, compile=False, peak_flops=1)
    bench_config(name, new_settings(MICRO), execution, hardware.cpu()).build()
    assert tuned == [name]


def test_steps_to_reach_interpolates_and_never_extrapolates():
    curve = {100: 3.0, 400: 2.0}
    assert steps_to_reach(curve, 2.5) == pytest.approx(200)
    assert steps_to_reach(curve, 1.9) is None and steps_to_reach(curve, 3.1) is None


@pytest.mark.parametrize("best", [0.25, 1, 8])
def test_a_baselines_rate_is_tuned_until_its_best_lies_between_two_worse(best):
    scores, rate = {}, 1
    while rate:
        scores[rate] = abs(math.log(rate / best))
        rate = next_lr(scores)
    assert {best / 2, best, 2 * best} <= scores.keys()


@pytest.mark.slow
def test_bench_sets_our_speed_beside_the_baselines():
    results = cli_json("bench", "--only=speed", "--rounds=1", *flags(compile=False, tokenizer="bytes"))
    assert set(results["speed"]) == {"ours", "gpt2", "nanochat"}
    assert "tokens a second" in "\n".join(lines(results))


@pytest.mark.full
def test_bench_reports_every_part_with_no_hub_gradio_or_datasets(hub, tmp_path, monkeypatch):
    for name in ("gradio", "spaces", "datasets"):  # on the path, so that the benchmark's own processes lack them too
        (tmp_path / "hidden" / name).mkdir(parents=True)
        (tmp_path / "hidden" / name / "__init__.py").write_text("raise ModuleNotFoundError(__name__)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hidden"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    results = cli_json("bench", "--seconds=0.3", "--chunk-seconds=2", "--rounds=1", *flags(compile=False))
    assert not results["compile"]
    assert not hub.calls
    assert results["vocab_size"] == MICRO["vocab_size"]
    assert set(results["speed"]) == {"ours", "gpt2", "nanochat"} and len(results["quality"]["gpt2"]["by_rate"]) >= 3
    assert 0 < results["chunk"]["step_share"]["median"] < 1 and results["memory"].keys() == {"ours", "nanochat"}
    table = "\n".join(lines(results))
    assert all(words in table for words in ("tokens a second", "bits per byte", "peak memory", "restore", "tokenise"))
