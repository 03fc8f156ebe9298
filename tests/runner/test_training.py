import gc
import shutil
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from nanogpt.backends import events
from nanogpt.backends.events import Controls, Saved, TrainRequest
from nanogpt.backends.local import Backend, run_job
from nanogpt.backends.zerogpu.backend import ZeroGPUBackend
from nanogpt.runner.training import train as training
from nanogpt.store.run import RunFolder
from tests.loopback.hub import Fault
from tests.runs import add_fineweb, cli, cli_json, documents, flags, latest, rows, sample_text, train, trained, weights
from tests.store.test_checkpoint import damage

FINEWEB = "HuggingFaceFW/fineweb-edu:sample-10BT"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["--no-compile", pytest.param("--compile", marks=pytest.mark.full)])
def test_uneven_chunks_across_restarts_and_the_hub_equal_one_chunk(hub, home, token, monkeypatch, how):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    add_fineweb(hub, documents(120, words=20), group=5)
    new = ["--steps=60", how, *flags(context=64)]
    cli("train", "whole", *new, "--steps-per-request=60")
    cli("train", "parts", *new, "--steps-per-request=7", "--until-step=17", "--hub=owner/parts")
    shutil.rmtree(home / "parts")
    cli("train", "parts", "--steps-per-request=13", "--until-step=41", "--hub=owner/parts")
    cli("train", "parts", "--steps-per-request=11")
    assert latest("parts").digests["optimizer.safetensors"] == latest("whole").digests["optimizer.safetensors"]
    assert weights("parts") == weights("whole") and latest("parts").record.cursor.epoch >= 1


def test_settings_that_contradict_a_run_are_all_named_and_change_nothing():
    before = trained(steps=8, until=2)
    ending, _ = train(depth=3, seed=1, steps=4, eval_every=5, data="owner/other")
    assert all(words in ending.message for words in ("depth is 1, not 3", "seed is 0", "steps is 8", "data is sample"))
    assert latest() == before


def test_a_finished_run_can_be_given_more_steps():
    trained(steps=4)
    assert train(backend=Backend(None))[0].state == "finished"
    assert trained(steps=7, eval_every=1).record.step == len(rows()) == 7


def test_a_dropped_stream_is_taken_up_again(hub, monkeypatch):
    add_fineweb(hub, documents(400), group=5)
    trained("expected", data=FINEWEB, steps=40)
    trained(data=FINEWEB, steps=40, until=3)
    monkeypatch.setattr(events, "RETRY_WAITS", (0.01,) * 5)
    monkeypatch.setattr("huggingface_hub.utils._http.time", type("Hurried", (), {"sleep": lambda _: None}))
    hub.faults.append(Fault("GET .*parquet", 0, times=30))
    _, notices = train(per_request=10)
    assert "Trying again" in notices and weights() == weights("expected")


def test_an_existing_run_never_changes_its_data(hub):
    add_fineweb(hub, documents(200))
    before = trained(data=FINEWEB, steps=40, until=3)
    del hub.repos["dataset", "HuggingFaceFW/fineweb-edu"]
    assert train()[0].state == "failed" and latest() == before


def test_a_checkpoint_damaged_between_chunks_is_not_trained_on():
    trained("expected", steps=9)
    trained(steps=9, until=3)
    harmed = []
    for event in training(TrainRequest(RunFolder.named("run")), Backend(), Controls(3)):
        if isinstance(event, Saved) and not harmed:
            harmed.append(damage(latest().folder / "optimizer.safetensors", "flipped"))
    assert weights() == weights("expected") and len(rows()) == 9


@pytest.mark.parametrize(
    ("given", "backend", "state"), [({"budget": 20}, Backend, "finished"), ({"steps": 10**6}, ZeroGPUBackend, "paused")]
)
def test_last_seconds_too_few_for_a_step_are_no_failure(given, backend, state):
    trained(until=3, **given)
    too_late = backend(lambda request: run_job(replace(request, seconds=0)))
    order = TrainRequest(RunFolder.named("run"), cap=20)
    *_, ending = training(order, too_late, Controls(10**5))
    assert ending.state == state and latest().record.step == 3


def test_the_slider_takes_effect_at_the_next_chunk():
    trained(steps=20, until=0)
    controls, steps = Controls(2), []
    for event in training(TrainRequest(RunFolder.named("run")), Backend(), controls):
        if isinstance(event, Saved):
            steps.append(event.record.step)
            controls.steps_per_request *= 2
    assert steps == [2, 6, 14, 20]


@pytest.mark.full
def test_chunk_after_chunk_leaves_memory_files_and_disk_flat(home, hub, token, monkeypatch):
    """A leak shows in every stretch of 20 chunks. The median leaves out a table or an arena that grows once."""
    monkeypatch.setattr("nanogpt.store.run.LOG_BYTES", 1000)
    process, marks = psutil.Process(), []

    def call(request):
        if latest().record.step % 20 == 19:
            gc.collect()
            files = {path.stat().st_ino: path.stat().st_size for path in home.rglob("*") if "metrics" not in path.name}
            memory = process.memory_info().rss, len(gc.get_objects())
            marks.append((*memory, process.num_fds(), process.num_threads(), sum(files.values())))
        return run_job(request)

    monkeypatch.setattr("nanogpt.hub.mirror.PUSH_INTERVAL", 10**6)
    trained(steps=160, per_request=1, backend=Backend(call), hub="owner/run", sample_every=10**6)
    growth = np.diff(marks, axis=0)
    assert all(np.median(growth, axis=0) <= (400_000, 19, 0, 0, 10_000)), growth


def test_fine_tuning_a_run_starts_from_its_weights_at_a_lower_rate(hub, token):
    base = trained("base", steps=30, hub="owner/base")
    for name, origin in (("local", "base"), ("remote", "owner/base")):
        start = trained(name, init_from=origin, data="sample", steps=5, until=0)
        assert start.digests["model.safetensors"] == weights("base")
        assert start.record.settings.lr < base.record.settings.lr and start.record.settings.architecture == "nanochat"
        assert trained(name).record.loss < rows("base")[0]["loss"] - 1
    assert "depth is 1" in train("other", init_from="base", data="sample", depth=2)[0].message


def test_pickles_and_remote_code_are_refused(hub):
    folder = trained(steps=1, preset="classic").folder
    files = {name: (folder / name).read_bytes() for name in ("config.json", "tokenizer.json", "tokenizer_config.json")}
    hub.add("owner/pickled", files | {"pytorch_model.bin": b"never read"})
    config = b'{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}'
    hub.add("owner/coded", files | {"config.json": config, "mine.py": b"raise SystemExit"})
    assert "safetensors" in train("a", init_from="owner/pickled", data="sample")[0].message
    assert "remote code" in train("b", init_from="owner/coded", data="sample")[0].message
    assert not [name for _, name, _ in hub.served if name.endswith((".bin", ".py"))]


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.full
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_fine_tuning_starts_at_the_loss_of_transformers_and_lowers_it(real_model, tmp_path, name):
    folder = real_model(name)
    (tmp_path / "a.txt").write_text(sample_text()[:1500] * 8)
    trained(init_from=name, data=str(tmp_path / "a.txt"), steps=3, until=0, context=32, warmup_steps=0, device="cpu")
    tokens = torch.from_numpy(
        load_file(RunFolder.named("run").data / "validation.safetensors")["tokens"].astype("int64")
    )
    model, rows_of = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens[:-1].split(32)
    with torch.no_grad():
        expected = F.cross_entropy(torch.cat([model(row[None]).logits[0] for row in rows_of]), tokens[1:]).item()
    assert cli_json("eval", "run")["loss"] == pytest.approx(expected, abs=1e-4)
    current = trained()
    assert current.record.val_loss < expected - 0.1
    assert not any(AutoModelForCausalLM.from_pretrained(current.folder, output_loading_info=True)[1].values())
