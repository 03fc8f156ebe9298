import json
import shutil
from functools import partial

import pytest
import torch

from nanogpt import Run
from nanogpt.errors import UserError
from nanogpt.export.folder import check_logits, export_folder
from nanogpt.export.gguf import export_gguf
from nanogpt.model import gpt
from nanogpt.store.checkpoint import MODEL_FILES
from tests.models import llama, save_model
from tests.runs import trained
from tests.train.test_lora import adapted

EXPORTS = pytest.mark.parametrize("export", [export_folder, partial(export_gguf, name="run")], ids=["folder", "gguf"])


@pytest.mark.parametrize("preset", ["tiny", "classic"])
def test_an_unchanged_model_is_exported(tmp_path, preset):
    out = export_folder(trained(steps=5, preset=preset).folder, tmp_path / "out")
    assert {file.name for file in out.iterdir()} == set(MODEL_FILES)


@EXPORTS
def test_a_model_trained_with_another_activation_is_refused_and_nothing_is_written(tmp_path, monkeypatch, export):
    monkeypatch.setattr(gpt.MLP, "forward", lambda self, x: self.fc2(torch.nn.functional.gelu(self.fc1(x))))
    folder = trained(steps=5).folder
    with pytest.raises(UserError, match="logits"):
        export(folder, tmp_path / "exports" / "out")
    assert not (tmp_path / "exports").exists()


def test_a_model_that_transformers_cannot_load_is_refused(tmp_path):
    folder = shutil.copytree(trained(steps=1).folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 8}))
    with pytest.raises(UserError):
        check_logits(folder)


def test_an_export_fills_the_working_folder_without_replacing_it(tmp_path):
    (tmp_path / "out").mkdir()
    inode = (tmp_path / "out").stat().st_ino
    out = export_folder(trained(steps=1).folder, tmp_path / "out")
    assert (out.stat().st_ino, len(list(out.iterdir()))) == (inode, len(MODEL_FILES))


def test_a_merged_models_weights_are_as_readable_as_its_other_files(tmp_path):
    adapted(init_from=save_model(tmp_path / "base", llama()))
    assert len({path.stat().st_mode for path in Run("run").export(tmp_path / "out").iterdir()}) == 1
