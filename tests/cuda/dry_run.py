"""Runs start.py on the stand-in driver, Hub and scheduler, and reads what its workers found."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel

from tests import HUB
from tests.cuda import driver
from tests.loopback.scheduler import Scheduler

ROOT = Path(__file__).parents[2]


@dataclass
class DryRun:
    folder: Path  # of the run
    output: str
    workers: list
    hub_calls_in_workers: list

    @property
    def log(self):
        return (self.folder / "log.txt").read_text() + self.output


def dry_run(folder, card, settings, memory_taken=0, package=ROOT, calls_in_parent=()):
    HUB.add("openai-community/gpt2", _tokenizer_of_gpt2s_size())
    (folder / "cgroup").write_text("0::/loopback\n")
    with closing(Scheduler()) as scheduler:
        hub_calls = []
        HUB.on_call = lambda call: any(grant.held is None for grant in scheduler.grants) and hub_calls.append(call.path)
        environment = os.environ | driver.environment(driver.build(folder), card, memory_taken)
        environment |= {
            "SPACES_ZERO_GPU": "true",
            "SPACES_ZERO_DEVICE_API_URL": scheduler.url,
            "ZEROGPU_PROC_SELF_CGROUP_PATH": str(folder / "cgroup"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TRITON_HOME": str(folder),
            "PYTHONPATH": str(package),
        }
        command = [
            sys.executable,
            Path(__file__).with_name("start.py"),
            folder,
            json.dumps({"data": "sample", "steps": 4000, "eval_every": 0} | settings),  # as on plenty of data
            *calls_in_parent,
        ]
        result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    found = folder / "workers.jsonl"
    lines = found.read_text().splitlines() if found.exists() else []
    return DryRun(folder / "run", result.stdout, [json.loads(line) for line in lines], hub_calls)


def _tokenizer_of_gpt2s_size():
    letters = sorted(ByteLevel.alphabet())
    pairs = list(itertools.islice(itertools.product(letters, repeat=2), 50_000))
    tokens = [*letters, *map("".join, pairs), "<|endoftext|>"]
    return {
        "vocab.json": json.dumps({token: rank for rank, token in enumerate(tokens)}).encode(),
        "merges.txt": "".join(f"{left} {right}\n" for left, right in pairs).encode(),
    }
