"""An adapter for conversations: new turn tokens, the defaults, and the card's lines."""

import json
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from nanogpt.api import Run
from nanogpt.data.tasks import Chat
from nanogpt.hub.pretrained import load_pretrained
from nanogpt.model.folder import load_model
from tests.models import TEMPLATE, TINY, llama, save_model
from tests.runs import train, trained

SETTINGS = {"context": 64, "batch_size": 2, "steps": 3, "eval_batches": 1, "device": "cpu", "dtype": "fp32"}
SETTINGS |= {"compile": False, "lr": 0.02}
TOKENS = torch.tensor([[257, 40, 41, 258, 42]])  # with the turn tokens


@pytest.fixture
def pairs(tmp_path):
    path = tmp_path / "pairs.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"{n}+1", "completion": str(n + 1)}) + "\n" for n in range(200)))
    return str(path)


def logits(model):
    with torch.no_grad():
        return getattr(model, "hf", model).eval()(TOKENS).logits


@pytest.mark.parametrize("is_tied", [False, True])
def test_new_turn_tokens_are_trained_as_rows_of_the_adapter(tmp_path, hub, token, pairs, is_tied):
    save_model(tmp_path / "base", llama(vocab_size=257, tie_word_embeddings=is_tied), hub=hub)
    given = SETTINGS | {"init_from": "owner/base", "data": pairs}

    def rows(checkpoint):
        return [x for name, x in load_file(checkpoint.folder / "adapter_model.safetensors").items() if "token" in name]

    before = rows(trained("chunked", until=0, **given))
    whole = trained(hub="owner/run", **given)
    assert [x.shape for x in before] == [(2, 16)] * (1 if is_tied else 2)
    assert not any(map(torch.equal, before, rows(whole)))
    assert all(map(torch.equal, rows(trained("chunked", per_request=1)), rows(whole)))
    assert 258 in json.loads((whole.folder / "generation_config.json").read_text())["eos_token_id"]

    ours = logits(load_model(whole.folder))
    torch.testing.assert_close(logits(peft.AutoPeftModelForCausalLM.from_pretrained("owner/run")), ours)
    exported = transformers.AutoModelForCausalLM.from_pretrained(Run("run").export(tmp_path / "out"))
    torch.testing.assert_close(logits(exported), ours)


def test_the_rows_of_a_templates_tokens_are_trained_only_if_the_model_cannot_end_a_turn(tmp_path, pairs):
    fluent = llama(attention_bias=True)
    with torch.no_grad():  # every hidden state points to the row of the end of a turn
        fluent.model.layers[-1].self_attn.o_proj.bias.fill_(100)
        fluent.lm_head.weight[258] = 1
    for name, model, rows in (("base", llama(), [[257, 258]] * 2), ("instruct", fluent, [])):
        origin = str(save_model(tmp_path / name, model, TEMPLATE))
        adapter = load_model(trained(f"on-{name}", init_from=origin, data=pairs, until=0, **SETTINGS).folder).adapter
        assert list((adapter["trainable_token_indices"] or {}).values()) == rows


def test_the_plan_says_when_experts_stay_frozen(tmp_path, pairs):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "num_key_value_heads": 1}
    mixture = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**TINY | experts))
    for name, model in (("mixture", mixture), ("dense", llama())):
        origin = str(save_model(tmp_path / "models" / name, model, TEMPLATE))
        _, notices = train(name, init_from=origin, data=pairs, until=0, **SETTINGS)
        assert ("experts" in notices.replace(origin, "")) == (model is mixture)


def test_a_model_that_overflows_fp16_names_it_and_goes_on_in_fp32(tmp_path, pairs):
    model = llama()
    model.model.norm.weight.data.fill_(6e4)
    origin = str(save_model(tmp_path / "base", model, TEMPLATE))
    ending, _ = train(init_from=origin, data=pairs, **SETTINGS | {"dtype": "fp16"})
    assert ending.state == "failed" and ending.message.remedy.names == ["dtype"]
    assert trained(dtype="fp32").record.step == 3


@pytest.mark.parametrize(
    ("origin", "template", "rank"), [("owner/base", None, 4), ("base", TEMPLATE, 4), ("owner/base", TEMPLATE, 0)]
)
def test_the_card_chats_as_shown(tmp_path, hub, token, pairs, monkeypatch, origin, template, rank):
    monkeypatch.chdir(tmp_path)
    folder = save_model(tmp_path / "base", llama(vocab_size=264 if template else 257), template)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    hub.add("owner/base", {path.name: path.read_bytes() for path in folder.iterdir()})
    trained(init_from=origin, data=pairs, hub="owner/run", lora_rank=rank, **SETTINGS)
    card = hub.model("owner/run").files["README.md"].decode()
    assert (f"| Base model | `{origin}`" in card) == (origin != "base")  # a folder's name is private
    assert "| Base model's licence | `apache-2.0` |" in card
    names = {}
    exec(re.search(r"(?s)```python\n(.*?)```", card)[1], names)
    assert 258 in names["generate"].model.generation_config.eos_token_id
    ours = Run("run").chat(names["messages"], temperature=0, max_tokens=4)
    theirs = names["generate"](names["messages"], max_new_tokens=4, do_sample=False)
    assert theirs[0]["generated_text"][-1]["content"] == ours


def test_our_own_gpt_gains_turn_tokens():
    trained("first", steps=1)
    pretrained = load_pretrained("first").for_task(Chat)
    model, config, generation = pretrained.load()
    assert config["vocab_size"] == model.config.vocab_size == 514
    assert pretrained.parameters == sum(x.numel() for x in model.parameters())
    assert generation["eos_token_id"] == [511, 513]
