"""Train more, and open-ended runs."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from nanogpt import Run
from nanogpt.data.source import digest
from nanogpt.errors import UserError
from nanogpt.store import stages
from nanogpt.train.optimizers import WeightAverage
from nanogpt.train.trainer import Trainer
from tests.loopback.simulated_clock import SimulatedClock
from tests.runs import MICRO, cli, latest, rows, train, trained, weights

REPO = "owner/run"


@pytest.fixture
def clock(tmp_path, monkeypatch):
    return SimulatedClock(tmp_path / "clock").install(monkeypatch.setattr)


@pytest.fixture
def after_each_step(monkeypatch):
    def install(watch):
        step = Trainer.step

        def watched(trainer, batch, *arguments):
            result = step(trainer, batch, *arguments)
            watch(trainer, batch)
            return result

        monkeypatch.setattr(Trainer, "step", watched)

    return install


def exported(tmp_path, stage):
    return digest(Run("run").export(tmp_path / f"out-{stage}", stage=stage) / "model.safetensors")


def test_stages_see_the_tokens_of_a_run_that_was_planned_whole(after_each_step):
    seen = []
    after_each_step(lambda _, batch: seen.append(batch.inputs.tolist()))
    trained("whole", steps=12)
    trained(steps=4)
    trained(more=5)
    trained(more="3")
    assert seen[12:] == seen[:12]


def test_a_stage_at_a_constant_rate_equals_a_longer_run_so_the_optimizer_is_kept():
    trained("whole", steps=12, schedule="constant")
    trained(steps=4, schedule="constant")
    trained(more=4)
    trained(more=4)
    assert [row["loss"] for row in rows()] == [row["loss"] for row in rows("whole")]


def test_a_chunked_stage_equals_an_unbroken_one_and_its_command_can_be_repeated(home):
    trained(steps=4)
    shutil.copytree(home / "run", home / "whole")
    trained("whole", more=10)
    trained(steps=4, more=10, until=7, per_request=2)
    assert "goes on with the 10 steps added at step 4" in train(steps=4, more=10, until=11)[1]
    assert trained(per_request=2).record.step == 14
    assert weights() == weights("whole")


def test_a_stage_raises_the_rate_again_and_lets_it_fall():
    trained(steps=16, lr=0.02)
    trained(more=4)
    assert [row["lr"] for row in rows()[16:]] == [0.01, 0.00825, 0.0065, 0.00475]


@pytest.mark.parametrize("first", [{"steps": 10}, {"budget": 30}])
def test_a_stage_of_time_uses_that_time_whatever_the_run_began_with(clock, first):
    before = trained(**first, per_request=30).record
    after = trained(**first, more="1m", per_request=30).record
    assert after.finished == "It has taken all its steps."
    assert 54 <= after.held_seconds - before.held_seconds <= 60
    assert rows()[-1]["lr"] < rows()[before.step]["lr"] / 2


def test_a_run_with_a_budget_takes_more_steps(clock):
    before = trained(budget=20).record
    assert trained(more=300).record.step == before.step + 300


def test_a_run_that_stopped_early_gets_its_patience_back():
    stopped = trained(steps=50, lr=0, embedding_lr=0, head_lr=0, eval_every=1, patience=3).record
    assert trained(more=20).record.step == stopped.step + 3


def test_each_finished_model_stays_available_after_the_disk_is_lost(token, hub, home, tmp_path):
    finished = {}
    for request in ({"steps": 2}, {"more": 2}, {"more": 2}):
        step = trained(hub=REPO, is_new=not finished, **request).record.step
        finished[step] = weights()
        shutil.rmtree(home / "run")
    trained(hub=REPO, is_new=False)
    assert {step: exported(tmp_path, step) for step in finished} == finished
    assert transformers.AutoModelForCausalLM.from_pretrained(REPO, subfolder="stages/step-2").config.vocab_size == 512


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"steps": 2}, {"steps": 4}),
        ({"budget": 8}, {"budget": 16}),
        ({"steps": 6, "eval_every": 1, "patience": 1, "lr": 0, "embedding_lr": 0, "head_lr": 0}, {"patience": 0}),
    ],
    ids=str,
)
def test_a_finished_run_that_is_made_longer_in_any_way_keeps_its_model(clock, tmp_path, first, then):
    step, finished = trained(**first).record.step, weights()
    assert trained(**then).record.step > step
    assert exported(tmp_path, step) == finished


def test_only_the_newest_models_that_fit_are_kept_on_disk_and_on_the_hub(token, hub, home, monkeypatch):
    size = (trained(steps=1, hub=REPO).folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(stages, "MAX_BYTES", 2 * size)
    *_, (_, notices) = [train(more=1) for _ in range(3)]
    assert "step 1 is dropped" in notices
    assert {name.split("/")[1] for name in hub.model(REPO).files if name.startswith("stages/")} == {"step-2", "step-3"}
    assert {path.name for path in (home / "run" / "stages").iterdir()} == {"step-2", "step-3"}
    with pytest.raises(UserError, match="it keeps: 2, 3"):
        Run("run").load(stage=1)


def test_a_damaged_stage_is_neither_exported_nor_pushed(token, hub, home, tmp_path):
    trained(steps=1)
    trained(more=2)
    (home / "run/stages/step-1/model.safetensors").write_bytes(b"damaged")
    trained(hub=REPO)
    assert not any(name.startswith("stages/") for name in hub.model(REPO).files)
    with pytest.raises(UserError, match="missing or damaged"):
        exported(tmp_path, 1)


@pytest.mark.parametrize(
    ("first", "then", "reason"),
    [
        *(({"steps": 1}, {"more": bad}, "not an amount") for bad in (0, -5, 1.5, "", "5 days", "0s", True, 10**30)),
        ({"steps": 1}, {"more": 999_999_999, "depth": 3}, "depth is 1"),
        ({"steps": 2}, {"more": 999_999_999}, "at most 1,000,000,000"),
        ({"steps": 1}, {"more": "1s"}, "too short for one step"),
        ({"steps": 9, "until": 1}, {"more": 5}, "at step 1 of 9"),
        ({"open_ended": True, "until": 1}, {"more": 5}, "open-ended"),
        ({"open_ended": True, "until": 1}, {"steps": 5}, "contradict"),
    ],
    ids=str,
)
def test_a_request_that_cannot_be_met_changes_nothing(first, then, reason):
    before = trained(**first)
    assert reason in train(**then)[0].message
    assert latest() == before


def test_more_makes_no_run(home):
    assert "There is no run" in train(more=5)[0].message
    assert not (home / "run").exists()


def test_the_command_says_how_to_go_on_and_goes_on():
    trained(steps=2)
    assert "--more" in cli("train", "run").stderr
    cli("train", "run", "--more", 3)
    assert latest().record.step == 5


def test_an_open_ended_run_has_a_level_rate_and_no_last_step():
    now = Run("run").train(data="sample", open_ended=True, until_step=5, compile=False, progress=False, **MICRO)
    assert (now.state, now.step, now.total_steps) == ("paused", 5, None)
    assert len({row["lr"] for row in rows()}) == 1


@pytest.mark.parametrize(
    ("first", "then"), [({"open_ended": True, "until": 0}, {"until": 12}), ({"steps": 3}, {"more": 12})]
)
def test_the_model_that_is_saved_and_validated_is_the_average_of_the_weights(after_each_step, first, then):
    trained(**first, eval_batches=10**4)
    history = []
    after_each_step(lambda trainer, _: history.append(trainer.model.lm_head.weight.detach().double()))
    saved = trained(**then, per_request=5)
    shares = torch.tensor([float(torch.arange(n + 1, n + 1 + WeightAverage.POWER).prod()) for n in range(12)]).double()
    expected = torch.tensordot(shares / shares.sum(), torch.stack(history), dims=1)
    assert torch.allclose(load_file(saved.folder / "model.safetensors")["lm_head.weight"].double(), expected, atol=1e-6)
    assert saved.record.val_loss == pytest.approx(Run("run").evaluate().loss, abs=1e-4)


@pytest.mark.parametrize("given", [{}, {"preset": "classic", "dropout": 0.1}], ids=str)
def test_an_open_ended_run_resumes_exactly(given):
    whole = trained("whole", open_ended=True, until=12, per_request=12, **given)
    parts = trained(open_ended=True, until=12, per_request=5, eval_every=2, sample_every=3, **given)
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert parts.digests[name] == whole.digests[name]


@pytest.mark.parametrize("other", [{"steps": 5}, {"budget": "1m"}, {"schedule": "cosine"}], ids=str)
def test_an_open_ended_run_takes_no_length_and_no_falling_rate(other):
    assert "open-ended" in train(open_ended=True, **other)[0].message
