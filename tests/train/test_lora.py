"""LoRA runs on tiny random models, against stock `transformers` and PEFT."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from nanogpt.api import Run
from nanogpt.errors import UserError
from nanogpt.model.adapter import Base
from nanogpt.model.folder import load_model
from tests.models import llama, save_model
from tests.runs import latest, train, trained

SETTINGS = {"data": "sample", "context": 16, "batch_size": 2, "steps": 4, "eval_batches": 1, "warmup_steps": 0}
SETTINGS |= {"device": "cpu", "dtype": "fp32", "compile": False, "lora_rank": 4, "lr": 0.02}
TOKENS = torch.arange(40, 52)[None]


@pytest.fixture
def base(tmp_path, hub):
    return save_model(tmp_path / "base", llama(), hub=hub)


def adapted(name="run", init_from="owner/base", **changes):
    return trained(name, init_from=str(init_from), **SETTINGS | changes)


def logits(model):
    with torch.no_grad():
        return getattr(model, "hf", model).eval()(TOKENS).logits


def tensors(checkpoint):
    return [checkpoint.digests[name] for name in ("adapter_model.safetensors", "optimizer.safetensors")]


def empty_the_hub_cache():
    shutil.rmtree(Path(os.environ["HF_HOME"]) / "hub")


@pytest.mark.parametrize("changes", [{}, {"dtype": "bf16"}, {"dropout": 0.1}], ids=str)
def test_a_chunked_run_equals_an_unbroken_one(base, changes):
    whole = adapted("whole", **changes)
    adapted("chunked", until=1, **changes)
    assert tensors(trained("chunked", per_request=2)) == tensors(whole)


def test_a_checkpoint_holds_the_adapter_alone(base):
    checkpoint = adapted()
    assert {path.name for path in checkpoint.folder.rglob("*.safetensors")} == {
        "adapter_model.safetensors",
        "optimizer.safetensors",
    }
    assert len(load_file(checkpoint.folder / "adapter_model.safetensors")) == 2 * 7 * 2  # layers, matrices, A and B


@pytest.mark.parametrize("loader", [transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM])
def test_stock_libraries_load_the_repo_by_name(base, token, loader):
    ours = logits(load_model(adapted(hub="owner/run").folder))
    assert not torch.allclose(ours, logits(llama()), atol=1e-3)
    torch.testing.assert_close(logits(loader.from_pretrained("owner/run")), ours)


def test_the_base_replies_without_a_second_copy(base):
    model = load_model(adapted().folder)
    before = logits(model)
    with model.base():
        assert torch.equal(logits(model), logits(llama()))
    assert torch.equal(logits(model), before)


def test_a_run_keeps_to_its_revision_after_a_restart_on_an_empty_disk(base, hub, token, home):
    whole = tensors(adapted("whole"))
    adapted(until=2, hub="owner/run")
    other = save_model(base.with_name("other"), llama(initializer_range=0.5))
    hub.repos["model", "owner/base"].commit({"model.safetensors": (other / "model.safetensors").read_bytes()})
    shutil.rmtree(home)
    empty_the_hub_cache()
    assert tensors(trained(hub="owner/run", is_new=False)) == whole


def test_sampling_fetches_the_base(base):
    adapted()
    text = Run("run").generate("a", max_tokens=4, temperature=0)
    empty_the_hub_cache()
    assert Run("run").generate("a", max_tokens=4, temperature=0) == text


def test_a_local_base_outlives_its_folder(base):
    whole = tensors(adapted("whole"))
    adapted(init_from=base, until=2)
    shutil.rmtree(base)
    assert tensors(trained()) == whole


def test_a_lost_local_base_is_read_again_only_when_named(base, home):
    shutil.rmtree(Base.of(adapted(init_from=base, until=2).folder).kept_in(home / "run"))
    assert "--init-from" in train()[0].message
    assert trained(init_from=str(base)).record.step == 4


def test_another_model_cannot_stand_in_for_a_lost_base(base, home):
    shutil.rmtree(Base.of(adapted(init_from=base, until=2).folder).kept_in(home / "run"))
    save_model(base, llama(initializer_range=0.5))
    assert "missing or has changed" in train(init_from=str(base))[0].message
    assert latest().record.step == 2


def test_an_adapter_cannot_name_a_path_as_its_base(base):
    path = adapted().folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(base)}))
    with pytest.raises(UserError, match="neither a Hub model"):
        load_model(path.parent)


@pytest.mark.parametrize("origin", ["first", "owner/first"])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_lora_run_can_be_fine_tuned_further(base, token, origin, rank):
    first = logits(load_model(adapted("first", hub="owner/first").folder))
    torch.testing.assert_close(logits(load_model(adapted(init_from=origin, lora_rank=rank, until=0).folder)), first)


def test_an_export_is_the_merged_model(base, tmp_path):
    ours = logits(load_model(adapted().folder))
    out = Run("run").export(tmp_path / "out")
    assert not list(out.glob("adapter*"))
    torch.testing.assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained(out)), ours)


def test_an_export_that_loses_the_adapter_is_refused(base, tmp_path, monkeypatch):
    adapted()
    monkeypatch.setattr("nanogpt.model.lora.LoraModel.merge", lambda self: self.peft.unload())
    with pytest.raises(UserError, match="logits"):
        Run("run").export(tmp_path / "out")


def test_our_own_gpt_says_that_it_is_fine_tuned_whole():
    trained("first", steps=1)
    assert "fine-tuned whole" in train(init_from="first", lora_rank=4)[0].message
