"""Other people's models, as tiny random ones of the real classes."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from nanogpt import Run
from nanogpt.data import tokenizer as our_tokenizers
from nanogpt.data.tokenizer import Tokenizer, hf_tokenizer
from nanogpt.model.folder import load_model, read_config
from tests.models import TEMPLATE, TINY, llama, save_model
from tests.runs import sample_text, train, trained

QUICK = {"data": "sample", "steps": 2, "context": 16, "device": "cpu", "dtype": "fp32", "eval_batches": 1}


def test_a_fine_tune_keeps_its_bases_template_special_tokens_and_generation_settings(hub, tmp_path):
    model = llama()
    model.generation_config.update(eos_token_id=[256, 258], do_sample=True, temperature=0.6, repetition_penalty=1.1)
    base = save_model(tmp_path / "base", model, TEMPLATE, hub=hub)
    trained(init_from="owner/base", **QUICK)
    out = Run("run").export(tmp_path / "out")
    before, after = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (base, out))
    messages = [{"role": "user", "content": "Hi"}]
    assert after.apply_chat_template(messages)["input_ids"] == before.apply_chat_template(messages)["input_ids"]
    assert after.all_special_tokens == before.all_special_tokens
    assert transformers.GenerationConfig.from_pretrained(out) == transformers.GenerationConfig.from_pretrained(base)
    assert json.loads((out / "config.json").read_text())["pad_token_id"] is None
    assert Tokenizer.load(out).stop_ids == {256, 258}
    assert 258 not in Tokenizer.load(out).encode("<|im_end|>")  # in a document it is still text


@pytest.mark.parametrize(
    "model",
    [
        lambda: transformers.BertForMaskedLM(transformers.BertConfig(**TINY)),
        lambda: llama(is_causal=False),
    ],
    ids=["bert", "a llama that looks ahead"],
)
def test_a_model_that_is_not_causal_is_refused(model, tmp_path):
    assert "is not causal" in train(init_from=str(save_model(tmp_path / "base", model())), **QUICK)[0].message


def test_a_bert_that_is_causal_trains(tmp_path):
    model = transformers.BertLMHeadModel(transformers.BertConfig(**TINY, is_decoder=True))
    assert trained(init_from=str(save_model(tmp_path / "base", model)), **QUICK).record.step == 2


def test_a_model_that_predicts_no_next_token_gets_a_reason(tmp_path):
    transformers.T5Config().save_pretrained(tmp_path)
    assert "a t5 model" in train(init_from=str(tmp_path), **QUICK)[0].message


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "experts_implementation"])
def test_a_config_that_names_a_kernel_gets_none_fetched(hub, tmp_path, key):
    asked = []
    hub.on_call = lambda call: asked.append(call.path)
    base = save_model(tmp_path / "base", llama())
    (base / "config.json").write_text(json.dumps(read_config(base) | {key: "kernels-community/anything"}))
    assert trained(init_from=str(base), **QUICK).record.step == 2
    assert load_model(base).hf.config._attn_implementation == "nanogpt_causal"
    assert not asked


def test_a_model_with_a_nested_text_config_trains_and_loads_again(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=TINY | {"head_dim": 8, "num_key_value_heads": 1},
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    trained(init_from=str(save_model(tmp_path / "base", transformers.Gemma3ForConditionalGeneration(config))), **QUICK)
    out = Run("run").export(tmp_path / "out")
    assert not any(transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)[1].values())


def test_a_preset_that_the_base_overrules_is_refused_and_one_that_fits_is_obeyed():
    trained("base", depth=2, width=128, heads=1, until=0)
    assert "not the preset small" in train(init_from="base", preset="small", **QUICK)[0].message
    assert trained(init_from="base", preset="tiny", data="sample", until=0).record.total_steps == 2000


def test_a_base_that_cannot_fit_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    save_model(tmp_path / "base", llama(), hub=hub)
    files = hub.model("owner/base").files
    huge = {"hidden_size": 16_384, "head_dim": 8192, "intermediate_size": 65_536, "num_hidden_layers": 100}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | huge).encode()
    assert "does not fit" in train(init_from="owner/base", **QUICK)[0].message
    assert not [name for _, name, _ in hub.served if name.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"epochs": 1e308}, "too large"),
        ({"epochs": 1e12}, "at most 1,000,000,000"),
        ({"budget": "1" * 400 + "h"}, "cannot work"),
        ({"mlp_width": 10**400}, "too large"),
        ({"lr": 1e300}, "too large"),
        ({"context": 2**20, "batch_size": 2**20}, "does not fit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_absurd_setting_gets_a_message(settings, words):
    assert words in train(**settings)[0].message


def test_the_memory_guard_counts_twenty_bytes_a_parameter(monkeypatch):
    parameters = trained("fits", width=256, until=0).record.parameters
    monkeypatch.setattr("nanogpt.train.container.memory", lambda: 19 * parameters)
    assert "does not fit" in train(width=256)[0].message


@pytest.fixture(scope="module", params=["metaspace", "prepend"])
def sentencepiece(request, tmp_path_factory):
    """Llama 2's tokenizer has been published in both forms."""
    model = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    model.pre_tokenizer, model.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    model.train_from_iterator(
        sample_text().split()[:9000], trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>"])
    )
    if request.param == "prepend":
        model.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        model.pre_tokenizer = None
    folder = tmp_path_factory.mktemp("sentencepiece")
    transformers.PreTrainedTokenizerFast(tokenizer_object=model, eos_token="</s>").save_pretrained(folder)
    return model, hf_tokenizer(str(folder))


@given(st.integers(0, 20_000), st.integers(40, 200))
def test_cutting_a_long_document_adds_no_space(sentencepiece, monkeypatch, start, limit):
    theirs, ours = sentencepiece
    text = "The " + " ".join(sample_text()[start : start + 900].split()[:80]).replace("---", "").replace(". ", ".\n")
    monkeypatch.setattr(our_tokenizers, "LONGEST_PIECE", limit)
    spelled = "".join(theirs.encode(text).tokens)
    assert "".join(map(theirs.id_to_token, ours.encode(text))) == spelled
    middle = text.index(" ", 20)  # as at the end of a block
    assert "".join(map(theirs.id_to_token, [*ours.encode(text[:middle]), *ours.encode(text[middle:])])) == spelled
