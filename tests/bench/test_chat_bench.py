import json
import math

import pytest
import torch

from nanogpt.data.chat.packing import IGNORED
from nanogpt.model.folder import load_model
from nanogpt.model.interface import Batch
from nanogpt.store.run import RunFolder
from nanogpt.train.checkpointer import restore
from nanogpt.train.distributed import SINGLE_PROCESS
from nanogpt_benchmarks import chat, playground, trl_baseline
from nanogpt_benchmarks.report import lines
from tests.export.engines import program
from tests.export.families import save_family
from tests.models import TEMPLATE, llama, save_model
from tests.runner.test_assistants import sheet
from tests.runner.test_preferences import COLUMNS
from tests.runs import documents

SETTINGS = {"device": "cpu", "dtype": "fp32", "compile": False, "val_share": 0.3}


@pytest.fixture
def pairs(tmp_path):
    texts = [text.strip() for text in documents(24, words=8)]
    rows = (json.dumps({"question": q, "answer": a}) for q, a in zip(texts[::2], texts[1::2], strict=True))
    (tmp_path / "pairs.jsonl").write_text("\n".join(rows))
    return str(tmp_path / "pairs.jsonl")


@pytest.mark.slow
@pytest.mark.pretrained
def test_ids_labels_and_loss_agree_with_trls_sft_trainer(real_model, pairs, tmp_path):
    base = str(real_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    task = chat._task(SETTINGS | {"init_from": base, "data": pairs}, RunFolder(tmp_path / "run"), print)
    conversations = task.conversations[:3]
    trl = trl_baseline.trainer_for(task.start.record, conversations, task.device)
    theirs = trl.data_collator(list(trl.train_dataset))
    for index, conversation in enumerate(conversations):
        ours, length = Batch.from_packed(task.rows([conversation])[:, 0]), int(theirs["attention_mask"][index].sum())
        assert ours.inputs[0, :length].tolist() == theirs["input_ids"][index, :length].tolist()
        assert ours.labels[0, :length].tolist() == [*theirs["labels"][index, 1:length].tolist(), IGNORED]
    packed = Batch.from_packed(task.rows(conversations)[:, 0])
    with torch.no_grad():
        loss = load_model(task.start.folder).eval()(packed) / packed.label_count()
        assert loss.item() == pytest.approx(trl.compute_loss(trl.model.eval(), theirs).item(), abs=1e-4)


def test_dpos_loss_and_gradients_agree_with_trls_dpo_trainer(tmp_path):
    texts = [text.strip() for text in documents(18, words=6)]
    data = sheet(tmp_path / "pairs.csv", zip(texts[::3], texts[1::3], texts[2::3], strict=True), COLUMNS)
    base = str(save_model(tmp_path / "base", llama(initializer_range=0.2), TEMPLATE))
    given = {"init_from": base, "data": str(data), "context": 512, "batch_size": 4, "lr": 0.01, "clip": 0}
    task = chat._task(SETTINGS | given, RunFolder(tmp_path / "run"), print)
    ours, trl = restore(task.start, task.device.torch, SINGLE_PROCESS), task.trl_trainer()
    batch, theirs = Batch.from_packed(task.rows(task.conversations).flatten(0, 1)), dict(trl.model.named_parameters())
    assert ours.step(batch, 0, 1.0)[0].item() == pytest.approx(math.log(2), abs=1e-6)

    weights = {f"base_model.model.{name}": x for name, x in ours.model.hf.named_parameters() if x.requires_grad}
    for name, x in weights.items():
        theirs[name].data.copy_(x)
    loss = ours.objective.loss(ours.model, batch) / ours.objective.count(batch)
    expected = trl.compute_loss(trl.model, trl.data_collator(list(trl.train_dataset)))
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5) and abs(loss.item() - math.log(2)) > 0.05
    (loss + expected).backward()
    for name, x in weights.items():
        torch.testing.assert_close(x.grad, theirs[name].grad, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
def test_the_benchmark_sets_lora_beside_trl(pairs, tmp_path, monkeypatch):
    ways = trl_baseline.ways_to_batch
    monkeypatch.setattr(trl_baseline, "ways_to_batch", lambda settings: {"unpadded": ways(settings)["unpadded"]})
    monkeypatch.setattr(chat, "in_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(chat, "ROUND_SECONDS", 0.1)
    base = str(save_model(tmp_path / "base", llama(), TEMPLATE))
    results = chat.run_chat_suite(SETTINGS | {"init_from": base, "data": pairs}, {"speed", "quality"}, 2, print)
    assert results["chat_speed"]["unpadded"]["ours_faster"]["median"] > 0
    before, *after = results["chat_loss"].values()
    assert max(after) < before
    assert "TRL, unpadded" in "\n".join(lines(results))


@pytest.mark.slow
def test_the_playground_is_timed_beside_llama_cpp(pairs, tmp_path, monkeypatch):
    program("llama-bench")
    monkeypatch.setattr(playground, "in_new_process", lambda function, *arguments: function(*arguments))
    base = str(save_family(tmp_path / "base", "qwen3"))
    results = chat.run_chat_suite(SETTINGS | {"init_from": base, "data": pairs}, {"playground"}, 1, print)
    assert [way["reply"]["median"] > 0 for way in results["playground"]["tokens_per_second"].values()] == [True, True]
    assert "merge and export" in "\n".join(lines(results))


def test_replies_are_timed_beside_generate_which_writes_the_same_text(pairs, tmp_path):
    base = str(save_model(tmp_path / "base", llama(initializer_range=0.5), TEMPLATE))
    results = chat.run_chat_suite(SETTINGS | {"init_from": base, "data": pairs}, {"replies"}, 1, print)
    assert [way["same_text"] for way in results["replies"].values()] == [1, 1, 1, 1]
    assert "generate, 16 at a time" in "\n".join(lines(results))


@pytest.mark.full
def test_a_way_to_batch_that_dies_is_left_out_with_a_notice(pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(trl_baseline, "ways_to_batch", lambda settings: {"unknown to TRL": {"no_such_option": 1}})
    monkeypatch.setattr(chat, "ROUND_SECONDS", 0.1)
    base, notices = str(save_model(tmp_path / "base", llama(), TEMPLATE)), []
    results = chat.run_chat_suite(SETTINGS | {"init_from": base, "data": pairs}, {"speed"}, 2, notices.append)
    assert list(results["chat_speed"]) == ["ours"]
    assert "It is left out" in notices[-1]
