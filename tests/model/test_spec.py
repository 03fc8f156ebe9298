import ast
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file

from nanogpt.config.settings import Sampling, Settings
from nanogpt.model.folder import config_for, load_model, new_model, write_config
from nanogpt.model.spec import FILES, SPECS, WEIGHTS
from nanogpt.plan.plan import new_settings
from nanogpt.train.evaluation import generate

PACKAGE = Path(__file__).parents[2] / "nanogpt"
SHAPE = {"depth": 2, "width": 32, "heads": 2, "context": 16, "vocab_size": 300}
FROM_SCRATCH = [name for name in SPECS if name != "pretrained"]


def asks_for_the_architecture(source):
    def asks(node):
        match node:
            case ast.Attribute(attr="architecture" | "model_type") | ast.Constant(value="model_type"):
                return True
            case ast.Subscript(slice=ast.Constant(value="architecture")):
                return True
            case ast.ImportFrom(module="nanogpt.model.gpt"):
                return True
            case ast.alias(name=name):
                return name in {"GPT", "NGRAM", "GPT2", "PRETRAINED"}
        return False

    return any(map(asks, ast.walk(ast.parse(source))))


def test_no_code_outside_model_asks_which_architecture_it_has():
    asking = {
        path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if asks_for_the_architecture(path.read_bytes())
    }
    assert {path.as_posix() for path in asking if path.parts[0] != "model"} <= {"export/gguf/__init__.py"}


@pytest.mark.parametrize(
    "source", ["s.architecture == 'x'", "config.get('model_type')", "from nanogpt.model.spec import NGRAM"]
)
def test_that_check_sees_the_usual_ways_to_ask(source):
    assert asks_for_the_architecture(source)


def test_every_value_of_the_setting_has_a_spec():
    assert set(get_args(Settings.model_fields["architecture"].annotation)) == set(SPECS)


def test_settings_are_made_without_importing_torch():
    script = "import sys; from nanogpt.plan.plan import new_settings; new_settings({}); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_a_saved_model_is_the_files_of_its_spec_and_loads_again(name, tmp_path):
    settings, folder = new_settings(SHAPE | {"architecture": name}), tmp_path / "model"
    model = new_model(config_for(settings), 0)
    folder.mkdir()
    model.save_weights(folder / WEIGHTS)
    write_config(folder, config_for(settings), {"eos_token_id": 0})
    assert {path.name for path in folder.iterdir()} == set(FILES)
    torch.testing.assert_close(load_model(folder).state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", FROM_SCRATCH)
@torch.no_grad()
def test_greedy_text_is_the_same_with_and_without_the_cache(name):
    model = new_model(config_for(new_settings(SHAPE | {"architecture": name})), 0).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    expected = [5, 6, 7]
    for _ in range(10):
        expected.append(int(model.next_logits(torch.tensor([expected]))[0].argmax()))
    ids = generate(model, expected[:3], Sampling(10, temperature=0), context=16, vocabulary=300, stop=())
    assert list(ids) == expected[3:]


def test_a_table_that_its_class_freezes_is_still_saved(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    new_model({"model_type": "roformer", "is_decoder": True, **sizes}, 0).save_weights(tmp_path / WEIGHTS)
    assert "roformer.encoder.embed_positions.weight" in load_file(tmp_path / WEIGHTS)
