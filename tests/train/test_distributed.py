import json
import socket
import subprocess
import sys

import pytest

from tests.models import llama, save_model
from tests.runs import ROOT, cli, flags, free_port, latest, rows, trained
from tests.train.test_lora import SETTINGS as LORA

pytestmark = pytest.mark.slow


def torchrun(processes):
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *place]


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])


def test_a_run_moves_from_one_process_to_two_and_back_and_tracks_one(hub, token):
    trained("alone", steps=18)
    trained(steps=18, until=4, hub="owner/run")
    result = cli(
        "train", "run", "--until-step=14", "--steps-per-request=6", "--set=micro_batch=1", launcher=torchrun(2)
    )
    assert result.stderr.count("Step 14 is saved to owner/run") == 1
    assert (latest().record.execution.processes, latest().record.execution.micro_batch) == (2, 1)
    assert trained().record.cursor == latest("alone").record.cursor
    for key in ("loss", "grad_norm", "lr"):
        assert [row[key] for row in rows()] == pytest.approx([row[key] for row in rows("alone")], abs=2e-4)


def test_an_adapter_on_two_processes_tracks_one_though_only_the_first_reads_the_base(tmp_path):
    base = save_model(tmp_path / "base", llama(initializer_range=0.3))
    settings = LORA | {"init_from": str(base), "lora_rank": 8}
    trained("alone", **settings)
    trained(**settings, until=0)
    cli("train", "run", launcher=torchrun(2))
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in rows()] == pytest.approx([row[key] for row in rows("alone")], rel=1e-3)


def test_the_loss_is_a_mean_over_the_labels_that_count_on_all_ranks():
    script = """
from nanogpt.train.distributed import init_distributed
from tests.train.test_trainer import MICRO, new_settings, partly_ignored, trainer_for

with init_distributed() as world:
    settings = new_settings(MICRO)
    trainers = trainer_for(settings), trainer_for(settings, world=world, micro_batch=1)
    results = [world.mean(trainer.step(partly_ignored(settings), 0, 1.0)).tolist() for trainer in trainers]
    if world.is_main:
        print(results)
"""
    command = [sys.executable, *torchrun(2), "--no-python", sys.executable, "-c", script]
    alone, shared = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert shared == pytest.approx(alone, rel=1e-5)


def test_a_batch_that_cannot_be_shared_is_named():
    result = cli("train", "run", "--data=sample", *flags(batch_size=3), launcher=torchrun(2), ok=False)
    assert "2 processes cannot share a batch of 3" in result.stderr
