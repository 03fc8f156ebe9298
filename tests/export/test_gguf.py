import json

import pytest

from nanogpt.data.chat.sandbox import TemplateRunaway
from nanogpt.errors import UserError
from nanogpt.export.gguf import export_gguf, modelfile_of, why_not_gguf
from tests.export.families import save_family


@pytest.fixture
def folder(tmp_path):
    return save_family(tmp_path / "model", "qwen2")


def test_an_existing_file_is_refused(tmp_path, folder):
    (tmp_path / "a.gguf").write_text("mine")
    with pytest.raises(UserError, match=r"a\.gguf"):
        export_gguf(folder, tmp_path / "a.gguf", "run")
    assert (tmp_path / "a.gguf").read_text() == "mine"


def test_someones_own_modelfile_is_left_alone(tmp_path, folder):
    (tmp_path / "Modelfile").write_text("mine")
    file = export_gguf(folder, tmp_path / "a.gguf", "run")
    assert (tmp_path / "Modelfile").read_text() == "mine"
    assert modelfile_of(file).read_text().startswith('FROM "./a.gguf"')


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("config.json", {"model_type": "mamba"}, "mamba"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "splits text"),
    ],
)
def test_what_cannot_be_written_exactly_is_refused_with_the_reason(folder, name, change, reason):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | change))
    assert reason in why_not_gguf(folder)


@pytest.mark.parametrize("name", ['a"\nSYSTEM "added', "a\nb", "a\rb", 'a"b'])
def test_a_name_that_a_modelfile_would_not_take_as_text_is_refused(tmp_path, folder, name):
    for out, run in ((tmp_path / f"{name}.gguf", "run"), (tmp_path, name)):
        with pytest.raises(UserError):
            export_gguf(folder, out, run)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_template_that_runs_away_is_stopped(tmp_path, folder):
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    config["chat_template"] = "{% if messages | length > 2 %}{{ 'x' * 10**15 }}{% endif %}" + config["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(TemplateRunaway):
        export_gguf(folder, tmp_path / "a.gguf", "run")
