import json

import pytest
import torch
import transformers
from huggingface_hub import ModelCard, snapshot_download

from nanogpt import Run, UserError
from tests.data.test_chat_template import trl_template
from tests.export.engines import llama_server, ollama_server
from tests.export.families import qwen_tokenizer
from tests.hub.test_privacy import MARK
from tests.runner.test_assistants import sheet
from tests.runs import cli, trained

REPO = "owner/helper"
QUESTION = [{"role": "user", "content": "Colour?"}]


def agree(facts):
    return True


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen3", "qwen3_instruct_2507"])
def test_the_published_files_give_our_reply_in_transformers_and_ollama_and_hold_no_row(template, tmp_path, hub, token):
    tokenizer, base = qwen_tokenizer(), tmp_path / "base"
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = trl_template(template)
    tokenizer.save_pretrained(base)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=len(tokenizer), **shape)).save_pretrained(base)
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    hub.add("owner/base", {path.name: path.read_bytes() for path in base.iterdir()})
    rows = sheet(tmp_path / f"{MARK}.csv", [("Colour?", "It is red."), (f"{MARK}?", "Three.")] * 4)
    given = {"lr": 0.01, "steps": 60, "context": 128, "batch_size": 2, "device": "cpu", "dtype": "fp32", "replay": 0}
    trained(init_from="owner/base", data=str(rows), system_prompt='Say "it".', eval_every=0, **given)
    ours = Run("run").chat(QUESTION, temperature=0)
    assert ours == "It is red."

    assert Run("run").publish(REPO, confirm=agree) == f"ollama run hf.co/{REPO}"
    published = hub.model(REPO)
    assert not published.private
    assert not any(MARK.encode() in content or "optimizer" in name for name, content in published.files.items())
    card = ModelCard(published.files["README.md"].decode())
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "owner/base")
    assert "100.0%" in card.text

    stock = transformers.pipeline("text-generation", model=REPO, device="cpu")
    assert stock(QUESTION, do_sample=False)[0]["generated_text"][-1]["content"] == ours

    # As the Hub puts its files together for `ollama run hf.co/…`.
    folder = tmp_path / "fetched"
    snapshot_download(REPO, local_dir=folder)
    [file], params = folder.glob("*.gguf"), json.loads((folder / "params").read_text())
    lines = [f"FROM {file}", *(f'{key.upper()} """{(folder / key).read_text()}"""' for key in ("template", "system"))]
    lines += [f'PARAMETER stop "{stop}"' for stop in params.pop("stop")]
    (folder / "Modelfile").write_text("\n".join([*lines, *(f"PARAMETER {k} {v}" for k, v in params.items())]))
    with ollama_server(tmp_path) as create:
        answer = create(file)("/api/chat", messages=QUESTION)
    assert answer["message"]["content"] == ours
    assert answer["prompt_eval_count"] == len(Run("run").load().template.prompt(QUESTION))
    with llama_server(file) as ask:  # Ollama from 0.30 gives this model to that server, with the GGUF's own template
        answer = ask("/v1/chat/completions", messages=QUESTION, temperature=0, max_tokens=30)
    assert answer["choices"][0]["message"]["content"] == ours


def test_publishing_again_updates_the_model_and_keeps_the_owners_edits(hub, token):
    trained(steps=2)
    Run("run").publish(REPO, confirm=agree, private=True)
    repo, asked = hub.model(REPO), {}
    before = dict(repo.files)
    repo.commit(before | {"README.md": before["README.md"] + b"\nMine.\n", "notes.txt": b"Mine too."})
    trained(more=2)
    Run("run").publish(REPO, confirm=lambda facts: not asked.update(facts))
    assert repo.private and "only you" in asked["Repo"] and "Replaces" in asked
    assert [name for name in before if repo.files[name] == before[name] and name.startswith("model")] == []
    assert b"Mine." in repo.files["README.md"] and "notes.txt" in repo.files
    assert f"{Run('run').status().val_bits_per_byte:.3f}".encode() in repo.files["README.md"]


def test_a_model_with_no_gguf_is_published_without_and_the_owner_is_told(hub, token):
    trained(steps=1, architecture="ngram")
    assert Run("run").publish(REPO, confirm=lambda facts: "No Ollama" in facts) == REPO
    assert b"ollama" not in hub.model(REPO).files["README.md"]


def test_nothing_is_published_unasked_or_over_something_else(hub, token):
    trained(steps=1, hub="owner/run")
    result = cli("publish", "run", REPO, ok=False, input="")
    assert "repeat the data" in result.stdout and "--yes" in result.stderr
    assert ("model", REPO) not in hub.repos

    hub.add("owner/other", {"model.safetensors": b"theirs"})
    for repo in ("owner/other", "owner/run", "no name"):
        with pytest.raises(UserError):
            Run("run").publish(repo, confirm=agree)
    assert hub.model("owner/other").files["model.safetensors"] == b"theirs"

    assert f"ollama run hf.co/{REPO}" in cli("publish", "run", REPO, "--yes").stderr
    with pytest.raises(UserError, match="public already"):
        Run("run").publish(REPO, confirm=agree, private=True)
