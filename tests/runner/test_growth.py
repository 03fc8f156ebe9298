"""A model that grows: when it does, and what stays as it was."""

import itertools
import os
import signal
import socket
from contextlib import suppress

import pytest
import torch
import transformers

from nanogpt import Run, UserError
from nanogpt.config import settings
from nanogpt.model.spec import Shape
from nanogpt.plan import growth
from nanogpt.runner import changes
from tests.hub.test_whole import wipe
from tests.models import llama, save_model
from tests.runs import MICRO, cli, latest, rows, train, trained, weights
from tests.train.test_distributed import torchrun

TOKENS = torch.arange(1, 25)[None] % 7
REPO = "owner/nanogpt-run"


def shape(name="run"):
    return str(Shape.of(latest(name).record.settings))


def logits(model):
    with torch.no_grad():
        return model.network.eval().logits_at(TOKENS, TOKENS >= 0)


@pytest.fixture
def small_world(monkeypatch):
    """A default shape that is due to grow after a few steps on the sample. Returns settings that leave it to us."""
    monkeypatch.setitem(settings.PRESETS, "tiny", settings.PRESETS["tiny"] | MICRO)
    monkeypatch.setattr(growth, "TOKENS_PER_PARAMETER", 0.01)
    monkeypatch.setattr(growth, "FEWEST_STEPS", 2)
    monkeypatch.setattr(growth, "FREE_SECONDS", 0.02)
    return {"is_new": False, "data": "sample", "compile": False}


@pytest.mark.parametrize(
    "kind", [{}, {"architecture": "ngram", "ngram_rows": 64}, {"architecture": "gpt2"}, {"kv_heads": 1}]
)
def test_growth_keeps_the_function_and_the_old_model_and_chunks_change_nothing(kind):
    for name in ("run", "whole"):
        trained(name, steps=6, **kind)
    before, old = logits(Run("run").load()), weights()
    trained(more=8, grow=True, until=6)
    assert shape() == "2 × 64"
    for which in ({}, {"best": True}):
        torch.testing.assert_close(logits(Run("run").load(**which)), before, atol=1e-4, rtol=0)
    assert [(model.step, model.digest) for model in latest().record.finished_models] == [(6, old)]

    trained(more=8, grow=True, per_request=3)
    trained("whole", more=8, grow=True)
    assert weights() == weights("whole") and shape() == "2 × 64"
    assert torch.equal(logits(Run("run").load(stage=6)), before)
    lr = latest().record.settings.lr
    assert [row["lr"] for row in rows()[6:]] == pytest.approx([lr * n / 20 for n in range(1, 9)], rel=1e-4)


def test_train_more_grows_a_default_shape_unless_that_is_forbidden(small_world):
    for name, asked in (("run", {}), ("forbidden", {"grow": False})):
        trained(name, **small_world, steps=4)
        trained(name, more=200, until=5, **asked)
    assert latest().record.settings.depth > 1 and shape("forbidden") == "1 × 32"


@pytest.mark.parametrize("chosen", [{"preset": "tiny"}, {"depth": 1}, {"init_from": "first"}])
def test_a_chosen_shape_and_a_fine_tune_grow_only_when_asked(small_world, chosen):
    trained("first", **small_world, steps=1)
    trained(**{"data": "sample", "compile": False} if "init_from" in chosen else small_world, **chosen, steps=4)
    Run("run").fork("asked")
    trained(more=200, until=4)
    trained("asked", more=200, until=4, grow=True)
    assert shape() == "1 × 32" != shape("asked")


def test_little_data_keeps_a_model_small_however_often_growth_is_asked_for():
    trained(steps=2)
    for _ in range(2):
        _, notices = train(more=2, grow=True)
    assert shape() == "2 × 64" and "keeps its shape" in notices


def test_an_open_ended_run_grows_at_the_same_steps_wherever_its_chunks_and_starts_end(small_world):
    trained("whole", **small_world, open_ended=True, until=40)
    trained(**small_world, open_ended=True, until=10)
    trained(until=40, per_request=7)
    record = latest().record
    assert record.growth_marks == latest("whole").record.growth_marks != {}
    assert weights() == weights("whole")
    assert [model.step for model in record.finished_models] == list(record.growth_marks)


def test_another_makers_model_is_refused(tmp_path):
    before = trained(init_from=str(save_model(tmp_path / "base", llama())), data="sample", steps=1, context=32).record
    with pytest.raises(UserError, match="--grow"):
        Run("run").train(more=2, grow=True)
    assert latest().record == before


def test_the_grown_model_and_the_one_before_load_from_the_hub_in_stock_transformers(token, home, tmp_path):
    expected = {}
    trained(steps=2, hub=REPO)
    for step, grow in ((2, None), (4, True)):
        expected[step] = logits(Run("run").load())
        wipe(home)
        trained(is_new=False, hub=REPO, more=2, grow=grow)
    expected[6] = logits(Run("run").load())
    wipe(home)
    for step, wanted in expected.items():
        on_hub = {"subfolder": f"stages/step-{step}"} if step < 6 else {}
        exported = Run("run").export(tmp_path / str(step), stage=step)
        for source, options in ((REPO, on_hub), (exported, {})):
            stock = transformers.AutoModelForCausalLM.from_pretrained(source, **options)
            torch.testing.assert_close(stock(TOKENS).logits[0], wanted, atol=1e-4, rtol=0)
    assert Run("run").export(tmp_path / "grown.gguf", format="gguf").exists()  # an export checks its own logits


@pytest.mark.slow
def test_a_kill_at_any_rename_of_a_growth_loses_nothing(monkeypatch):
    trained("first", steps=2)
    Run("first").fork("whole").train(more=2, grow=True, progress=False)
    save_changes, rename = changes.save_changes, os.rename
    for fatal in itertools.count():
        name, renames = Run("first").fork(f"killed-{fatal}").name, itertools.count()

        def dying(*paths, fatal=fatal, renames=renames):
            if next(renames) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return rename(*paths)

        def watched(*arguments, dying=dying):
            os.rename = os.replace = dying
            save_changes(*arguments)
            os._exit(0)

        if not (child := os.fork()):
            with suppress(BaseException):
                monkeypatch.setattr("nanogpt.runner.resume.save_changes", watched)
                train(name, more=2, grow=True)
            os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert trained(name, more=2, grow=True).record.finished_models == latest("whole").record.finished_models
        assert weights(name) == weights("whole")
        if code != -signal.SIGKILL:
            break
    assert (code, fatal >= 3) == (0, True)


@pytest.mark.slow
def test_two_processes_grow_as_one_does(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    trained(steps=2)
    Run("run").fork("alone").train(more=3, grow=True, progress=False)
    cli("train", "run", "--more=3", "--grow", launcher=torchrun(2))
    assert shape() == "2 × 64"
    assert [row["loss"] for row in rows()] == pytest.approx([row["loss"] for row in rows("alone")], abs=1e-4)
