"""Someone else's PEFT adapter as the model that a run starts from."""

import json

import peft
import pytest
import torch

from nanogpt.errors import UserError
from nanogpt.hub.pretrained import load_pretrained
from nanogpt.model.folder import load_model
from tests.models import llama, save_model
from tests.runs import trained

TOKENS = torch.tensor([[40, 41, 42, 43]])


def save_adapter(folder, base, base_name, edits=(), hub=None, **options):
    """Returns its logits. Given a `hub`, it is also owner/adapter there."""
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options)).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=base.config.vocab_size != 264)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base_name} | dict(edits)))
    if hub:
        hub.add("owner/adapter", {path.name: path.read_bytes() for path in folder.iterdir()})
    return model(TOKENS).logits.detach()


@pytest.mark.parametrize(
    ("is_on_hub", "size", "options"),
    [(True, 264, {"use_rslora": True, "modules_to_save": ["lm_head"]}), (False, 270, {"use_dora": True})],
)
def test_a_run_starts_from_the_model_that_peft_computes(tmp_path, hub, is_on_hub, size, options):
    folder = save_model(tmp_path / "base", base := llama(tie_word_embeddings=is_on_hub), hub=hub)
    base.resize_token_embeddings(size, mean_resizing=False)
    edits = {"megatron_config": {"a": 1}, "megatron_core": "no_such_module"}  # PEFT would import it
    theirs = save_adapter(tmp_path / "adapter", base, "owner/base" if is_on_hub else str(folder), edits, hub, **options)
    origin = "owner/adapter" if is_on_hub else str(tmp_path / "adapter")
    given = {"data": "sample", "context": 16, "batch_size": 2, "steps": 1, "lora_rank": 2, "device": "cpu"}
    start = trained(init_from=origin, until=0, **given)
    torch.testing.assert_close(load_model(start.folder).hf.eval()(TOKENS).logits, theirs)


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("is_relative", [False, True])
def test_a_hub_adapter_cannot_name_a_folder_of_this_machine(tmp_path, hub, monkeypatch, is_relative, has_config):
    monkeypatch.chdir(tmp_path)
    folder = save_model(tmp_path / "private" / "base", llama())
    if has_config:
        (save_model(tmp_path / "adapter", llama()) / "model.safetensors").unlink()
    save_adapter(tmp_path / "adapter", llama(), "private/base" if is_relative else str(folder), hub=hub)
    assert load_pretrained(str(tmp_path / "adapter")).load().model
    with pytest.raises(UserError):
        load_pretrained("owner/adapter").load()


@pytest.mark.parametrize(
    "edits",
    [
        {"peft_type": "PREFIX_TUNING"},
        {"init_lora_weights": "pissa"},
        {"r": 3},
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "down_proj", "up_proj"]},
    ],
)
def test_an_adapter_that_would_be_merged_wrongly_is_refused(tmp_path, edits):
    save_adapter(tmp_path / "adapter", llama(), str(save_model(tmp_path / "base", llama())), edits)
    with pytest.raises(UserError):
        load_pretrained(str(tmp_path / "adapter")).load()
