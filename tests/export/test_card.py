import re

import pytest
import torch

from nanogpt import Run
from nanogpt.config.settings import PRESETS
from nanogpt.model.folder import load_model
from nanogpt.store import checkpoint
from tests.models import llama, save_model
from tests.runner.test_chat_runs import file_of, sums
from tests.runs import trained
from tests.train.test_lora import adapted, logits


def the_cards_lines(tmp_path):
    """Of a download in `tmp_path`. The model is kept from stopping, so that it takes all the tokens it may."""
    with Run("run").whole() as files:
        checkpoint.link_files(files, folder := tmp_path / "run")
    lines = re.search(r"(?s)```python\n(.*?)```", (folder / "README.md").read_text())[1]
    return lines.replace("max_new_tokens", "eos_token_id=-1, max_new_tokens")


def run_the_cards_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(the_cards_lines(tmp_path), names := {})
    return names["generate"]


@pytest.mark.parametrize("preset", ["tiny", "classic"])
@pytest.mark.parametrize("context", [32, min(values["context"] for values in PRESETS.values())])
def test_the_cards_lines_run_within_the_context(tmp_path, monkeypatch, capsys, preset, context):
    trained(steps=1, preset=preset, context=context, tokenizer="bytes")
    run_the_cards_lines(tmp_path, monkeypatch)
    assert capsys.readouterr().out.startswith("Once upon a time")


def test_the_cards_lines_chat_within_the_context(tmp_path, monkeypatch, capsys):
    trained(steps=1, preset="classic", context=64, tokenizer="bytes", data=file_of(tmp_path, sums(40)))
    run_the_cards_lines(tmp_path, monkeypatch)
    assert capsys.readouterr().out.strip()


def test_the_cards_lines_merge_an_adapter_exactly_into_a_base_stored_in_bf16(tmp_path, monkeypatch, hub):
    save_model(tmp_path / "base", llama().bfloat16(), hub=hub)
    ours = logits(load_model(adapted().folder))
    torch.testing.assert_close(logits(run_the_cards_lines(tmp_path, monkeypatch).model), ours)


def test_the_card_names_the_folder_of_an_earlier_finished_model(hub, token):
    first = trained(steps=2, hub="owner/run").record
    Run("run").train(more=2, progress=False)
    files = hub.model("owner/run").files
    folder, bits = re.search(r'- `subfolder="(.*)"`: (\S+) bits', files["README.md"].decode()).groups()
    assert f"{folder}/model.safetensors" in files
    assert bits == f"{first.val_bits_per_byte:.3f}"


def test_the_card_says_how_to_export_an_earlier_adapter(tmp_path, hub, token):
    save_model(tmp_path / "base", llama(), hub=hub)
    first = logits(load_model(adapted(hub="owner/run").folder))
    Run("run").train(more=2, progress=False)
    stage = re.search(rb"`nanogpt export run FOLDER --stage (\d+)`", hub.model("owner/run").files["README.md"])[1]
    torch.testing.assert_close(logits(load_model(Run("run").export(tmp_path / "out", stage=int(stage)))), first)


def test_an_open_ended_runs_card_gives_no_last_step(hub, token):
    trained(open_ended=True, until=2, hub="owner/run")
    assert b"| Steps | 2 |" in hub.model("owner/run").files["README.md"]


def test_the_card_follows_a_run_that_finishes_and_is_trained_more(hub, token):
    def says():
        text = hub.model("owner/run").files["README.md"].decode()
        return re.search(r"\| Steps \| (.*) \|", text)[1], "--more" in text, "averaged" in text

    trained(steps=2, hub="owner/run")
    assert says() == ("2 of 2", True, False)
    Run("run").train(more=2, until_step=3, progress=False)
    assert says() == ("3 of 4", False, True)
    Run("run").train(progress=False)
    assert says() == ("4 of 4", True, True)
