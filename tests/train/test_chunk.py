import errno
import json
import math
import threading
from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nanogpt.backends.local import Backend, run_job
from nanogpt.evaluate.scoring import score_run
from nanogpt.store import checkpoint
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.run import RunFolder
from nanogpt.store.status import status
from nanogpt.train import checkpointer, compiler
from nanogpt.train.optimizers import Optimizer
from nanogpt.train.trainer import Trainer
from tests.loopback.simulated_clock import SimulatedClock
from tests.runs import PATIENCE, cli, flags, latest, rows, sample_text, train, trained, weights


@pytest.fixture
def clock(tmp_path, monkeypatch):
    return SimulatedClock(tmp_path / "clock").install(monkeypatch.setattr)


def losses(name):
    return [(row["step"], row["loss"], row["lr"]) for row in rows(name)]


@pytest.mark.parametrize(
    "given",
    [
        {"optimizer": "muon", "dropout": 0.1, "micro_batch": 2},
        {"optimizer": "adamuon", "kv_heads": 1},
        {"optimizer": "adamw", "schedule": "cosine", "warmup_steps": 3},
        {"preset": "classic", "dropout": 0.1},
        {"preset": "classic", "optimizer": "muon"},
        {"architecture": "ngram", "micro_batch": 2},
        {"dtype": "bf16"},
        {"dtype": "fp16"},
        {"fp8": True},
        pytest.param({"compile": True, "dropout": 0.1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_chunked_run_equals_unbroken_run(given):
    trained("whole", steps=20, per_request=20, **given)
    trained("parts", steps=20, per_request=3, until=7, eval_every=4, sample_every=2, keep_every=5, **given)
    torch.manual_seed(99)
    execution = trained("parts", per_request=6).record.execution
    assert weights("whole") == weights("parts") and losses("whole") == losses("parts")
    assert execution.compile == given.get("compile", False)


def test_the_loss_scale_is_saved_and_an_overflow_only_skips_its_step(monkeypatch):
    real = torch.GradScaler
    monkeypatch.setattr(torch, "GradScaler", lambda *a, **k: real(*a, init_scale=2.0**30, **k))
    record = trained(steps=30, dtype="fp16", per_request=4).record
    skipped = sum(row["grad_norm"] is None for row in rows())
    assert 4 < skipped < 25 and record.loss_scaler["scale"] == 2.0 ** (30 - skipped)


def test_a_chunk_ends_at_its_deadline_and_at_stop(clock):
    held, steps = [], []

    def call(request):
        if held:
            request.run.live.request_stop()
        began, report = clock.monotonic(), run_job(replace(request, seconds=20))
        held.append(clock.monotonic() - began)
        steps.append(latest().record.step)
        return report

    ending, _ = train(steps=10**6, per_request=500, backend=Backend(call))
    assert 16 < held[0] <= 20
    assert steps == [len(rows())] * 2
    assert ending.state == "paused"


def test_a_chunk_leaves_time_to_hash_and_sync_its_checkpoint(clock, monkeypatch):
    bytes_per_second, commit, held = 1e5, checkpoint.commit, []  # as slow for this model as a disk is for a large one

    def slow_commit(run, staging, record):
        clock.sleep(sum(path.stat().st_size for path in staging.glob("*.safetensors")) / bytes_per_second)
        return commit(run, staging, record)

    def call(request):
        began, report = clock.monotonic(), run_job(replace(request, seconds=20))
        held.append(clock.monotonic() - began)
        return report

    monkeypatch.setattr("nanogpt.train.estimates.DISK_BYTES_PER_SECOND", bytes_per_second)
    monkeypatch.setattr(checkpoint, "commit", slow_commit)
    trained(steps=120, per_request=120, backend=Backend(call))
    assert len(held) > 1
    assert max(held) <= 20


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "slow_work"), [(compiler, "warm_up"), (Trainer, "step")], ids=["warm-up", "compile"])
def test_stop_does_not_wait_for_the_compiler_and_the_next_start_does(monkeypatch, owner, slow_work):
    trained("expected", steps=4, compile=True)
    real, may_end = getattr(owner, slow_work), threading.Event()

    def stopped_meanwhile(*arguments):
        RunFolder.named("run").live.request_stop()
        may_end.wait(PATIENCE)
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, slow_work, stopped_meanwhile)
        assert trained(steps=4, compile=True).record.step == 0 and compiler.is_compiler_running()

    def restore_alone(*arguments):
        assert not compiler.is_compiler_running()
        return checkpointer.restore(*arguments)

    monkeypatch.setattr("nanogpt.train.chunk.restore", restore_alone)
    threading.Timer(1, may_end.set).start()
    assert trained().digests["model.safetensors"] == weights("expected")


def test_out_of_memory_halves_the_micro_batch_and_keeps_the_step(monkeypatch):
    trained("expected", steps=6, micro_batch=1)
    real = Trainer.step

    def step(self, *arguments):
        if self.execution.micro_batch > 1:
            torch.empty(2**60, dtype=torch.uint8)
        return real(self, *arguments)

    monkeypatch.setattr(Trainer, "step", step)
    _, notices = train(steps=6, per_request=2)
    assert notices.count("Out of memory") == 2 and weights() == weights("expected")


@pytest.mark.slow
def test_with_no_compiler_the_run_goes_on_eagerly_and_says_so(tmp_path, monkeypatch):
    trained("expected", steps=4)
    monkeypatch.setenv("CXX", str(tmp_path / "nothing"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    result = cli("train", "run", "--data=sample", "--steps=4", "--steps-per-request=2", "--compile", *flags())
    assert result.stderr.count("goes on eagerly") == 1 and weights() == weights("expected")


@pytest.mark.parametrize(("step", "words"), [(6, "loss at step 8"), (9, "update at step 10")])
def test_what_is_not_finite_never_reaches_a_checkpoint(monkeypatch, step, words):
    real = Optimizer.step

    def poisoned(self, number, rate):
        real(self, number, rate)
        if number == step:
            self.weights.fill_(math.nan)

    monkeypatch.setattr(Optimizer, "step", poisoned)
    ending, _ = train(steps=20, per_request=5)
    assert ending.state == status(RunFolder.named("run")).state == "failed" and words in ending.message
    assert words in RunFolder.named("run").log_tail(1000) and latest().record.step == len(rows()) == 5


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch, home):
    trained("expected", steps=8)
    before = trained(steps=8, until=3)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "save_file", full)
        assert "The disk is full" in train()[0].message
    after = latest()  # its record may have gained the seconds that were spent
    assert (after.record.step, after.digests | {"run.json": ""}) == (
        before.record.step,
        before.digests | {"run.json": ""},
    )
    assert not list(home.glob("run/.scratch*"))
    assert trained().digests["model.safetensors"] == weights("expected")


def test_a_chunk_whose_parent_is_gone_writes_nothing():
    before = trained(steps=8, until=3)
    ending, _ = train(backend=Backend(lambda request: run_job(replace(request, start_id="a dead process"))))
    assert "is gone" in ending.message and latest() == before and len(rows()) == 3


def test_early_stopping_keeps_the_best_wherever_chunks_end(tmp_path):
    (tmp_path / "a.txt").write_text(sample_text()[:3000])
    given = {"data": str(tmp_path / "a.txt"), "steps": 900, "eval_every": 5, "patience": 3, "val_share": 0.3}
    whole, parts = trained("whole", **given), trained("parts", per_request=7, keep_every=10, **given)
    best = min((row for row in rows("whole") if "val_loss" in row), key=lambda row: row["val_loss"])
    assert whole.record.best == parts.record.best and whole.record.step == parts.record.step == best["step"] + 15
    assert whole.digests["best/model.safetensors"] == parts.digests["best/model.safetensors"] != weights("whole")
    scores = [score_run(RunFolder.named("whole"), whole, print, best=is_best)[0].loss for is_best in (True, False)]
    assert scores[0] < scores[1]
    assert Checkpoint.read(RunFolder.named("parts").folder / "milestones" / "step-10").verify().record.step == 10


def test_a_run_keeps_its_metrics_results_and_events(home):
    trained(steps=6, per_request=4, eval_every=3, sample_every=2, tensorboard=True, sample_prompt="Hi")
    assert {"loss", "lr", "grad_norm", "tokens_per_second", "mfu", "val_perplexity"} <= rows()[2].keys()
    results = json.loads((home / "run" / "results.json").read_text())
    assert [sample["step"] for sample in results["samples"]] == [2, 4, 6] and results["samples"][0]["text"][:2] == "Hi"
    assert results["peak_memory"] > 0 and results["held_seconds"] > results["step_seconds"] > 0
    events = EventAccumulator(str(home / "run" / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows()])


def test_a_budget_fixes_the_length_before_the_rate_falls_and_bounds_the_time(clock):
    fixed = []

    def call(request):
        report = run_job(request)
        fixed.append(latest().record)
        return report

    record = trained(budget=60, per_request=30, backend=Backend(call)).record
    assert record.finished == "It has taken all its steps."
    assert 54 <= record.held_seconds <= 60
    last_estimate = max(r.step for r in fixed if r.phase.is_estimate)
    assert {row["lr"] for row in rows()[:last_estimate]} == {record.settings.lr}
    assert rows()[-1]["lr"] < record.settings.lr
    assert len({r.total_steps for r in fixed if not r.phase.is_estimate}) == 1
