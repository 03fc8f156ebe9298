"""Today's families the whole way, as tiny random models with their real chat templates."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from nanogpt import Run
from nanogpt.model.folder import load_model
from nanogpt.train import estimates
from nanogpt.train.trainer import Trainer
from tests.data.test_trl_templates import SOURCES, tokenizer_with
from tests.models import GEMMA4, QWEN3_5, TINY
from tests.runner.test_assistants import ROWS, adapter, sheet
from tests.runs import latest, trained

TEXT = TINY | {"vocab_size": 300, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.2}
SETTINGS = {"device": "cpu", "dtype": "fp32", "context": 192, "batch_size": 2, "steps": 3, "lr": 0.02, "replay": 0}
QUESTION = [{"role": "user", "content": ROWS[0][0]}]


def qwen3_5():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen3_5Config(text_config=TEXT | QWEN3_5, vision_config=vision)
    return transformers.Qwen3_5ForConditionalGeneration(config)


def gemma4():
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "position_embedding_size": 16}
    text = TEXT | GEMMA4 | {"vocab_size_per_layer_input": 300}
    return transformers.Gemma4ForConditionalGeneration(
        transformers.Gemma4Config(text_config=text, vision_config=vision)
    )


FAMILIES = {  # by the name of the template
    "qwen3": lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**TEXT)),
    "qwen3_5_nothink": qwen3_5,
    "lfm2": lambda: transformers.Lfm2ForCausalLM(
        transformers.Lfm2Config(**TEXT, layer_types=["conv", "full_attention"])
    ),
    "gemma4": gemma4,
}


@pytest.fixture
def new(tmp_path, hub):
    def save(family, dtype=torch.float32):
        torch.manual_seed(0)
        (model := FAMILIES[family]().eval()).to(dtype).save_pretrained(tmp_path / "base")
        tokenizer_with(SOURCES[family]).save(tmp_path / "base")
        hub.add("owner/base", {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()})
        return model, SETTINGS | {"init_from": "owner/base", "data": str(sheet(tmp_path / "rows.csv", ROWS[:8]))}

    return save


def logits(model):
    with torch.no_grad():
        return getattr(model, "hf", model).eval()(input_ids=torch.arange(40, 52)[None]).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_each_trains_exactly_reports_and_chats_as_its_export_and_its_card_do(
    family, new, tmp_path, hub, token, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    whole, settings = new(family)
    start = load_model(trained("chunked", until=0, **settings).folder)
    torch.testing.assert_close(logits(start), logits(whole))
    assert not any("vis" in name for name, _ in start.named_parameters())

    trained("chunked", per_request=1)
    trained(hub="owner/run", **settings)
    assert adapter("chunked") == adapter()
    assert Run("run").last_report().items == 8

    ours = logits(load_model(latest().folder))
    assert not torch.allclose(ours, logits(whole), atol=1e-3)
    stock = transformers.AutoModelForCausalLM.from_pretrained(Run("run").export(tmp_path / "out"))
    torch.testing.assert_close(logits(stock), ours, atol=1e-4, rtol=1e-4)
    prompt = torch.tensor([Run("run").load().template.prompt(QUESTION)])
    reply = stock.generate(prompt, max_new_tokens=6, do_sample=False, suppress_tokens=list(range(128, 300)))
    mine = load_model(latest().folder).eval()
    assert mine.next_logits(reply[:, :-1])[0][0, :128].argmax() == reply[0, -1]
    assert isinstance(Run("run").chat(QUESTION, max_tokens=3), str)

    names, card = {}, hub.model("owner/run").files["README.md"].decode()
    exec(re.search(r"(?s)```python\n(.*?)messages =", card)[1], names)
    torch.testing.assert_close(logits(names["generate"].model), ours, atol=1e-4, rtol=1e-4)


def test_the_text_model_of_a_wrapper_can_be_trained_whole(new):
    _, settings = new("gemma4")
    trained("chunked", per_request=1, lora_rank=0, **settings)
    trained(lora_rank=0, **settings)
    assert adapter("chunked") == adapter()


def test_a_large_model_stays_in_16_bits_and_computes_what_it_would_in_32(new, tmp_path, monkeypatch):
    _, settings = new("qwen3", torch.bfloat16)
    folder = trained(**settings).folder
    exact = logits(load_model(folder))
    monkeypatch.setattr("nanogpt.model.hf.LARGE", 0)
    lean = load_model(folder)
    assert lean.hf.get_output_embeddings().weight.dtype == torch.bfloat16
    torch.testing.assert_close(logits(lean), exact, atol=5e-3, rtol=0)  # the turn tokens' trained rows are rounded
    torch.testing.assert_close(lean.next_logits(torch.tensor([[40]]))[0], exact[:, 0], atol=0.05, rtol=0.05)

    out = Run("run").export(tmp_path / "out")
    assert load_file(out / "model.safetensors")["lm_head.weight"].dtype == torch.bfloat16
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    stock = transformers.AutoModelForCausalLM.from_pretrained(out, dtype="float32")
    torch.testing.assert_close(logits(stock), exact, atol=0.05, rtol=0.05)
    monkeypatch.setattr("nanogpt.model.lora.LoraModel.merge", lambda self: self.peft.unload())
    with pytest.raises(Exception, match="logits"):
        Run("run").export(tmp_path / "lost")


def test_activations_are_checkpointed_only_after_one_sequence_has_not_fitted_and_change_nothing(new, monkeypatch):
    settings = new("qwen3")[1] | {"micro_batch": 1}
    assert not trained("plain", **settings).record.execution.checkpoints_activations
    step = Trainer.step

    def cramped(trainer, *arguments):
        if not trainer.execution.checkpoints_activations:
            raise torch.OutOfMemoryError
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", cramped)
    record = trained(**settings).record
    assert record.execution.checkpoints_activations
    assert adapter() == adapter("plain")
    needed = estimates.training_bytes(record.settings, record.parameters, "cpu")
    assert [estimates.needs_checkpointing(record.settings, record.parameters, "cpu", needed + n) for n in (-1, 0)] == [
        1,
        0,
    ]
