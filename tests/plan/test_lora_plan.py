"""What the plan and a booking count for a frozen base."""

import peft
import pytest
import torch
import transformers

from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.errors import UserError
from nanogpt.hub.pretrained import load_pretrained
from nanogpt.plan.estimate import Cost, DoesNotFit
from nanogpt.runner import create
from nanogpt.store.record import Record
from nanogpt.train import estimates
from tests.loopback.hub import refusal
from tests.models import llama, save_model

SMOLLM2_1_7B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 24}


@pytest.fixture
def planned(tmp_path):
    """Of a model that is only a config, since planning reads no weights."""

    def plan(layers=24, **overrides):
        folder = save_model(tmp_path / "base", llama())
        shape = SMOLLM2_1_7B | {"num_hidden_layers": layers, "vocab_size": 49152, "tie_word_embeddings": True}
        transformers.LlamaConfig(**shape).save_pretrained(folder)
        found, _ = create.plan_without_data({"init_from": str(folder)} | overrides, ZeroGPUBackend())
        return found.settings, found.estimate

    return plan


def test_the_adapters_size_is_what_peft_makes(planned):
    with torch.device("meta"):
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2_1_7B))
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    assert planned(lora_rank=16)[1].trained_parameters == model.get_nb_trainable_parameters()[0]


def test_a_first_booking_has_time_to_load_the_base_and_saves_only_the_adapter(planned):
    settings, plan = planned(lora_rank=16)
    cost = Cost.of(Record.model_construct(settings=settings, parameters=plan.parameters), "gpu")
    assert cost.startup > 3.4e9 / estimates.HOST_TO_GPU_BYTES_PER_SECOND
    assert cost.margin - 3 * cost.step < 4


def test_a_model_too_large_to_train_whole_gets_an_adapter(planned):
    settings, plan = planned(layers=48)
    assert (settings.lora_rank, settings.optimizer, settings.lr) == (16, "adamw", 1e-3)
    assert 2 * plan.parameters < plan.memory_bytes < 48e9


def test_asking_to_train_it_whole_is_refused_with_the_way_out(planned):
    with pytest.raises(DoesNotFit) as refusal:
        planned(layers=48, lora_rank=0)
    assert "lora_rank" in refusal.value.problem.remedy.names


def test_a_base_that_cannot_fit_even_frozen_is_refused(planned):
    with pytest.raises(DoesNotFit) as refusal:
        planned(layers=200, dtype="fp32")
    assert "lora_rank" not in refusal.value.problem.remedy.names


def test_a_gated_model_says_where_to_accept_its_licence(tmp_path, hub, monkeypatch):
    save_model(tmp_path / "base", llama(), hub=hub)
    monkeypatch.setattr(hub, "read_resolve", lambda *_: refusal(403, "Access is restricted", "GatedRepo"))
    with pytest.raises(UserError, match=r"accept its licence on http://\S+/owner/base\. "):
        load_pretrained("owner/base")


def test_planning_on_data_reads_no_weights(tmp_path):
    folder = save_model(tmp_path / "base", llama())
    (folder / "model.safetensors").unlink()
    new = create.draft({"init_from": str(folder), "data": "sample"}, ZeroGPUBackend(), tmp_path / "data", print)
    assert new.estimate.parameters == llama().num_parameters()
