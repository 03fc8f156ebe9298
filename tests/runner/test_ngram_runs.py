"""A run of `architecture=ngram`, from its defaults to its export."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nanogpt import Run, UserError
from nanogpt.data.source import digest
from nanogpt.model import modeling_ngram
from nanogpt.model.folder import load_model
from nanogpt.plan.plan import MEMORISING, new_settings
from nanogpt.train.estimates import checkpoint_bytes, count_parameters
from tests.export.test_card import the_cards_lines
from tests.runner.test_chat_runs import file_of, sums
from tests.runner.test_data_defaults import drafted, text_file
from tests.runs import latest, rows, train, trained, weights

NGRAM = {"architecture": "ngram"}
CODE = "modeling_ngram.py"


def tables(checkpoint):
    return load_file(checkpoint.folder / "model.safetensors")["ngrams.tables"]


def test_it_resumes_from_the_hub_and_trains_more_exactly(hub, token, home):
    trained("whole", steps=6, **NGRAM)
    trained("whole", more=4)
    trained(steps=6, until=3, hub="owner/run", **NGRAM)
    shutil.rmtree(home / "run")
    trained(hub="owner/run", is_new=False)
    assert tables(trained(more=4, per_request=3)).any()
    assert weights() == weights("whole")
    assert {CODE, f"best/{CODE}", f"stages/step-6/{CODE}"} <= hub.model("owner/run").files.keys()


@pytest.mark.slow
def test_the_cards_lines_load_a_download_without_nanogpt_and_give_our_logits(tmp_path):
    ours = load_model(trained(steps=10, tokenizer="bytes", **NGRAM).folder)
    tokens = torch.randint(20, (2, 32), generator=torch.Generator().manual_seed(0))
    script = f"""
import sys, torch
sys.modules["nanogpt"] = None
{the_cards_lines(tmp_path)}
torch.save(generate.model(torch.tensor({tokens.tolist()})).logits, "logits.pt")
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert printed.startswith(b"Once upon a time")
    expected = ours.logits_at(tokens, torch.ones_like(tokens, dtype=torch.bool))
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt").flatten(0, 1), expected, atol=1e-4, rtol=0)


def test_gguf_is_refused_with_the_reason(tmp_path):
    trained(steps=1, **NGRAM)
    with pytest.raises(UserError, match="n-gram memory cannot be written as GGUF"):
        Run("run").export(tmp_path / "run.gguf", format="gguf")


def test_other_code_in_a_run_is_neither_run_nor_passed_on(tmp_path):
    folder, mark = trained(steps=4, until=2, **NGRAM).folder, tmp_path / "ran"
    (folder / CODE).write_text(f"open({str(mark)!r}, 'w')")
    named = {
        "auto_map": {"AutoTokenizer": ["other/repo--code.A", None]},
        "custom_pipelines": {"a": "other/repo--code.B"},
    }
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | named))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"] = {name: digest(folder / name) for name in manifest["files"]}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert latest().folder == folder

    Run("run").generate("The", max_tokens=2)
    tuned = trained("tuned", init_from="run", data="sample", steps=1, device="cpu")
    for out in (Run("run").export(tmp_path / "out"), tuned.folder, trained().folder, latest().folder / "best"):
        assert digest(out / CODE) == digest(Path(modeling_ngram.__file__))
        assert not any("other/repo" in path.read_text() for path in out.glob("*config.json"))
    assert not mark.exists()


@pytest.mark.parametrize("origin", ["run", "folder", "hub"])
def test_it_goes_on_to_chat_with_its_tables_fixed(tmp_path, hub, token, origin):
    base = trained("base", steps=5, context=128, tokenizer="bytes", hub="owner/base", **NGRAM)
    name = {"run": "base", "hub": "owner/base"}.get(origin) or str(Run("base").export(tmp_path / "base"))
    ending, said = train(init_from=name, data=file_of(tmp_path, sums(30)), batch_size=4, device="cpu")
    assert ending.state == "finished", ending.message
    assert "tables are not trained" in said
    assert rows()[-1]["loss"] < rows()[0]["loss"]
    assert torch.equal(tables(latest()), tables(base))
    assert Run("run").chat([{"role": "user", "content": "What is 2 plus one?"}], max_tokens=5, temperature=0)
    assert (Run("run").export(tmp_path / "out") / CODE).exists()


@pytest.mark.parametrize(
    ("given", "has_tables", "words"),
    [
        ({"steps": 10}, True, None),
        ({}, False, "no n-gram tables"),
        ({"open_ended": True}, False, "no n-gram tables"),
        ({"ngram_rows": 1000}, True, MEMORISING),
        ({"ngram_rows": 0}, False, None),
    ],
    ids=str,
)
def test_a_small_upload_gets_no_tables_to_memorise_it_with(tmp_path, given, has_tables, words):
    new, said = drafted(tmp_path, 300_000, **NGRAM, **given)
    assert bool(new.record.settings.ngram_rows) == has_tables
    assert words in said if words else "gram" not in said


def test_training_more_past_the_data_warns_of_the_tables(tmp_path):
    trained(steps=2, data=text_file(tmp_path, 3000), **NGRAM)
    assert MEMORISING in train(more=20)[1]


def test_the_plan_counts_the_parameters_and_the_checkpoint():
    saved = trained(steps=4, **NGRAM)
    settings = saved.record.settings
    assert count_parameters(settings) == sum(x.numel() for x in load_model(saved.folder).parameters())
    on_disk = sum(path.stat().st_size for path in saved.folder.rglob("*.safetensors"))
    assert checkpoint_bytes(settings, saved.record.parameters) == pytest.approx(on_disk, rel=0.05)


@pytest.mark.parametrize("key", ["ngram_rows", "ngram_lr"])
def test_its_settings_are_refused_for_another_architecture(key):
    with pytest.raises(UserError, match=f"{key} needs architecture=ngram"):
        new_settings({key: 1})
