import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from nanogpt.data.tokenizer import Tokenizer
from nanogpt.errors import UserError
from nanogpt.model.folder import load_model
from nanogpt.store import checkpoint, lock, metrics
from nanogpt.store.run import RunFolder
from nanogpt.store.status import status
from tests.runs import latest, rows, sample_text, train, trained, weights


def damage(path, how):
    content = bytearray(path.read_bytes())
    path.unlink()  # other checkpoints may share it
    if how == "flipped":
        content[len(content) // 2] ^= 1
    if how != "missing":
        path.write_bytes(content[: len(content) // 2] if how == "cut" else content)


@pytest.mark.parametrize("preset", ["tiny", "classic"])
@pytest.mark.parametrize("place", ["folder", "hub", "best on the hub"])
def test_transformers_loads_a_checkpoint_as_it_is(place, preset, token):
    current = trained(steps=15, hub="owner/run", preset=preset)
    name, options = (
        current.folder if place == "folder" else "owner/run",
        {"subfolder": "best"} if "best" in place else {},
    )
    model, report = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True, **options)
    text = sample_text()[:3000] + " <|endoftext|> é"
    ids = AutoTokenizer.from_pretrained(name, **options)(text).input_ids
    assert not any(report.values()) and ids == Tokenizer.load(current.folder).encode(text).tolist()
    assert model.config.eos_token_id == model.config.pad_token_id == 511 and model.dtype == torch.float32
    tokens = torch.tensor([ids[:32]])
    with torch.no_grad():
        ours, _ = load_model(current.folder).eval().next_logits(tokens)
    torch.testing.assert_close(ours, model(tokens).logits[:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("how", ["cut", "flipped", "missing"])
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "run.json", "manifest.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(name, how):
    trained("expected", steps=8)
    folder = trained(steps=8, per_request=3, until=6).folder
    damage(folder / name, how)
    _, notices = train()
    assert folder.name in notices and "step 3" in notices
    assert weights() == weights("expected") and [row["step"] for row in rows()] == list(range(1, 9))


def test_a_damaged_checkpoint_is_repaired_from_the_hub(token):
    before = trained(steps=8, per_request=3, until=6, hub="owner/run")
    damage(before.folder / "model.safetensors", "flipped")
    _, notices = train(until=6)
    assert before.folder.name in notices and "owner/run" in notices and latest().digests == before.digests


def test_with_no_sound_copy_nothing_is_replaced():
    folder = trained(steps=8, until=0).folder
    damage(folder / "model.safetensors", "cut")
    assert folder.name in train()[0].error.problem and checkpoint.folders(RunFolder.named("run")) == [folder]


def test_a_newer_format_is_left_alone():
    path = trained(steps=8, until=2).folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": checkpoint.FORMAT + 1}))
    assert f"format {checkpoint.FORMAT + 1}" in train()[0].error.problem
    assert path.exists()


@pytest.mark.parametrize("name", ["", "..", "a/b", "a b", "-a", ".a", "<b>", "é", "a\n", "a" * 65])
def test_a_name_cannot_be_a_path_or_markup(name):
    with pytest.raises(UserError):
        RunFolder.named(name)


def test_one_trainer_a_run_and_a_dead_one_frees_it():
    run = RunFolder.named("run")
    trained(steps=4, until=1)
    code = (
        "import nanogpt.store.lock as l\nwith l.hold(l.RunFolder.named('run'), 'someone'): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert status(run).state == "running"
        with pytest.raises(lock.Busy, match="someone"):
            train()
        other.kill()
    assert status(run).state == "paused"
    with lock.hold(run, "a tab"):
        assert status(run).state == "running"  # looking must not free the lock
        assert (
            "a tab" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, input="\n").stderr
        )
        with pytest.raises(lock.Busy, match="a tab"):
            train()


@given(st.integers(0, 400), st.integers(0, 400), st.sampled_from([b"", b'{"step": 9', b"\0\0\0\n"]))
def test_metrics_are_cut_back_to_whole_rows(tmp_path, count, step, torn):
    path, written = (
        tmp_path / "m",
        [{"step": n, "loss": 1.0, "sample": "é\r\n" * (n % 90)} for n in range(1, count + 1)],
    )
    path.write_bytes(b"")
    metrics.append(path, written)
    path.write_bytes(path.read_bytes() + torn)
    assert metrics.last_row(path) == (written[-1] if written else None)
    metrics.truncate(path, step)
    assert [json.loads(line) for line in path.read_bytes().splitlines()] == written[:step]


def test_a_long_history_is_a_short_curve_that_follows_a_cut(tmp_path):
    metrics.append(tmp_path / "m", ({"step": n, "loss": float(n)} for n in range(1, 100_001)))
    history = metrics.History(tmp_path / "m").refresh()
    assert 250 <= len(history.training.points) <= 500 and history.training.points[0] == (256, 128.5)
    metrics.truncate(tmp_path / "m", 2)
    assert history.refresh().training.points == [(1, 1), (2, 2)]
