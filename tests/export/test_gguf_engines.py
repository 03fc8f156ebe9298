"""What real llama.cpp and real Ollama make of an export."""

import json
import math
import re
import shutil
import subprocess

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nanogpt.api import Run
from nanogpt.config.settings import Sampling
from nanogpt.data.chat.packing import IGNORED
from nanogpt.data.chat.prompts import with_plain_template
from nanogpt.data.chat.template import ChatTemplate
from nanogpt.data.tasks.chat import chat_prompt
from nanogpt.data.tasks.text import text_prompt
from nanogpt.data.tokenizer import Tokenizer, byte_tokenizer
from nanogpt.export.gguf import QUANTIZATIONS, export_gguf
from nanogpt.model.folder import load_model
from nanogpt.model.interface import Batch
from nanogpt.train.evaluation import written
from tests.data.test_chat_template import trl_template
from tests.export.engines import llama_server, ollama_server, program
from tests.export.families import FAMILIES, qwen_tokenizer, save_family
from tests.runs import documents, trained, wait_until

pytestmark = pytest.mark.slow

GREEDY = Sampling(30, temperature=0)
PROMPT = "The value of the café's 12 objects is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CONVERSATION = [
    {"role": "system", "content": "Answer in a word."},
    {"role": "user", "content": "It's 12345  cafés,\n\nisn't it? 🙂"},
    {"role": "assistant", "content": "Yes."},
    *QUESTION,
]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as create:
        yield create


def trained_on_text(tmp_path, **given):
    (tmp_path / "a.txt").write_text(" ".join(documents(60) * 9))
    shape = {"steps": 150, "depth": 2, "width": 64, "context": 96}
    return trained(data=str(tmp_path / "a.txt"), **shape | given).folder


def assert_both_chat_as_we_do(folder, file, ollama, messages, ending="stop"):
    """The prompts are compared for several conversations, and the reply for `messages`."""
    template, model = ChatTemplate(Tokenizer.load(folder)), load_model(folder)
    ours = "".join(written(model, chat_prompt(template, messages), GREEDY, 512, "fp32"))
    assert len(ours) > 10
    with llama_server(file) as ask:
        for conversation in (QUESTION, CONVERSATION, CONVERSATION[1:]):
            text = ask("/apply-template", messages=conversation)["prompt"]
            assert ask("/tokenize", content=text, add_special=True)["tokens"] == template.prompt(conversation)
            answer = (ask_ollama := ollama(file))("/api/chat", messages=conversation, _debug_render_only=True)
            assert answer["_debug_info"]["rendered_template"] == text
        [choice] = ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=30)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (ours, ending)
    answer = ask_ollama("/api/chat", messages=messages)
    assert answer["prompt_eval_count"] == len(template.prompt(messages))
    assert (answer["message"]["content"], answer["done_reason"]) == (ours, ending)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_our_reply_and_stops(tmp_path, ollama, family):
    folder = save_family(
        tmp_path / "model", family, CONVERSATION, torch.bfloat16 if "qwen" in family else torch.float32
    )
    assert_both_chat_as_we_do(folder, export_gguf(folder, tmp_path / "my model.gguf", "run"), ollama, CONVERSATION)


def test_smollm2_gives_our_reply_and_stops(tmp_path, ollama, real_model):
    folder = shutil.copytree(real_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "model")
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)  # as a run stores it
    file = export_gguf(folder, tmp_path / "a.gguf", "run", quantize="f16")  # q8_0 flips near ties
    assert_both_chat_as_we_do(folder, file, ollama, QUESTION)


@pytest.mark.parametrize("thinks", [False, True], ids=["no thoughts", "some thoughts"])
def test_no_reply_shows_an_empty_thought(tmp_path, ollama, thinks):
    tokenizer = qwen_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = trl_template("qwen3")
    tokenizer.save_pretrained(tmp_path / "base")
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=len(tokenizer), **shape))
    model.save_pretrained(tmp_path / "base")
    colour, count = ([{"role": "user", "content": question}] for question in ("Colour?", "Add one and two"))
    answers = [(colour, "It is red."), (count, "<think>\nCount.\n</think>\n\n" * thinks + "Three.")]
    rows = [{"messages": [*question, {"role": "assistant", "content": answer}]} for question, answer in answers]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows * 10)))
    given = {"lora_rank": 0, "lr": 0.01, "steps": 80, "context": 128, "batch_size": 2, "device": "cpu", "dtype": "fp32"}
    given |= {"compile": False, "eval_every": 0, "system_prompt": 'Say "it".'}
    trained(init_from=str(tmp_path / "base"), data=str(tmp_path / "a.jsonl"), **given)

    assert [Run("run").chat(question, temperature=0) for question, _ in answers] == [answer for _, answer in answers]
    file = Run("run").export(tmp_path / "a.gguf", format="gguf")
    with llama_server(file) as ask:
        [choice] = ask("/v1/chat/completions", messages=colour, temperature=0, max_tokens=30)["choices"]
        prompt = ask("/apply-template", messages=colour)["prompt"]
    assert choice["message"]["content"] == "It is red."
    assert 'Say "it".' in prompt and ("</think>" in prompt) != thinks
    ask = ollama(file)
    assert ask("/api/chat", messages=colour, _debug_render_only=True)["_debug_info"]["rendered_template"] == prompt
    plain, thoughtful = (ask("/api/chat", messages=question)["message"] for question in (colour, count))
    assert (plain["content"], thoughtful["content"]) == ("It is red.", "Three.")
    assert ("Count." in thoughtful.get("thinking", "")) == thinks


def test_our_own_model_with_a_chat_template_gives_our_reply(tmp_path, ollama):
    with_plain_template(byte_tokenizer()).save(tmp_path)
    folder = trained_on_text(tmp_path, tokenizer=str(tmp_path), context=256, steps=60)
    assert_both_chat_as_we_do(folder, export_gguf(folder, tmp_path / "a.gguf", "run"), ollama, QUESTION, "length")


@pytest.mark.parametrize(
    "given", [{"kv_heads": 1, "depth": 6}, {"preset": "classic", "lr": 3e-3, "warmup_steps": 5}], ids=["ours", "gpt2"]
)
def test_a_base_model_gives_the_same_tokens_and_the_same_greedy_text(tmp_path, ollama, given):
    folder = trained_on_text(tmp_path, **given)
    file, tokenizer = export_gguf(folder, tmp_path / "a.gguf", "run"), Tokenizer.load(folder)
    ours = "".join(written(load_model(folder), text_prompt(tokenizer, PROMPT), GREEDY, 96, "fp32"))
    assert len(ours.strip()) > 10
    with llama_server(file) as ask:
        assert ask("/tokenize", content=PROMPT, add_special=True)["tokens"] == tokenizer.prompt(PROMPT)
        assert ask("/completion", prompt=PROMPT, n_predict=30, temperature=0)["content"] == ours
    assert ollama(file)("/api/generate", prompt=PROMPT)["response"] == ours


def test_in_ollama_a_shallow_text_model_stops_within_its_context_and_survives_a_full_one(tmp_path, ollama):
    ask = ollama(export_gguf(trained_on_text(tmp_path, steps=20), tmp_path / "a.gguf", "run"))
    varied = {"temperature": 1, "seed": 1, "num_thread": 1}  # Ollama gives up on a token that repeats
    assert ask("/api/generate", prompt=PROMPT, options=varied)["eval_count"] == 48
    assert ask("/api/generate", prompt=PROMPT, options=varied | {"num_predict": 200})["eval_count"] == 200


def llama_perplexity(model, text):
    """Runs it until the result is there: its logging thread may drop the last lines at exit."""
    options = ["-m", model, "-f", text, "-c", "256", "--chunks", "4", "-t", "1", "--no-escape"]

    def result():
        log = subprocess.run([program("llama-perplexity"), *options], check=True, capture_output=True).stderr
        return re.search(rb"PPL = ([\d.]+) ", log)

    return float(wait_until(result, 600)[1])


def test_our_own_model_keeps_its_perplexity_in_every_type_even_with_grown_weights(tmp_path):
    folder = shutil.copytree(trained_on_text(tmp_path, context=256, steps=80), tmp_path / "model")
    text = " ".join(documents(60, seed=1))
    (tmp_path / "held-out.txt").write_text(text)
    rows = torch.tensor(Tokenizer.load(folder).prompt(text)[: 4 * 256]).view(4, 256)
    labels = rows[:, 1:].masked_fill(torch.arange(255) < 128, IGNORED)  # llama.cpp scores a row's second half
    weights = load_file(folder / "model.safetensors")
    for growth in (1, 20):
        grown = {name: tensor * (growth if ".layers." in name else 1) for name, tensor in weights.items()}
        save_file({name: tensor.clone() for name, tensor in grown.items()}, tmp_path / "grown")
        (tmp_path / "grown").replace(folder / "model.safetensors")
        ours = math.exp(load_model(folder).eval()(Batch(rows[:, :-1], labels)).item() / (labels != IGNORED).sum())
        for quantize in QUANTIZATIONS:
            file = export_gguf(folder, tmp_path / f"{growth}-{quantize}.gguf", "run", quantize=quantize)
            assert llama_perplexity(file, tmp_path / "held-out.txt") == pytest.approx(ours, rel=0.01)


def test_an_added_token_that_is_not_special_stays_visible(tmp_path):
    byte_tokenizer().save(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<think>"])
    tokenizer.init_kwargs.pop("ids_are_merge_ranks")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    file = export_gguf(trained(steps=1, tokenizer=str(tmp_path / "tokenizer")).folder, tmp_path / "a.gguf", "run")
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.token_type"].contents()[256:] == [3, 4]  # control, user-defined
    with llama_server(file) as ask:
        assert ask("/tokenize", content="a<think>", parse_special=False)["tokens"] == [97, 257]
