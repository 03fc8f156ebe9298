"""Memory and threads follow the container, whatever the host has."""

import json
import os
import subprocess
import sys

import pytest

from nanogpt.train import container
from tests.runs import ROOT, train

HOST = (64 * 2**30, 32)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """On a large host. Files written to this folder are its cgroups, and `self` names ours."""
    for name in ("MEMORY", "CPU_CORES"):
        monkeypatch.delenv(name, raising=False)
    host, sysconf = {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": HOST[0] // 4096}, os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: host.get(name) or sysconf(name))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(HOST[1]), raising=False)
    monkeypatch.setattr(container, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(container, "_CGROUPS", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("memory", "cores", "expected"),
    [
        ("16G", "2", (16 * 10**9, 2)),
        ("15Gi", "3.5", (15 * 2**30, 3)),
        ("512.0Mi", "500m", (2**29, 1)),
        ("1T", "192", HOST),
        ("4096", "many", HOST),
        ("0G", "0", HOST),
    ],
)
def test_a_spaces_variables_give_its_size(cgroups, monkeypatch, memory, cores, expected):
    monkeypatch.setenv("MEMORY", memory)
    monkeypatch.setenv("CPU_CORES", cores)
    assert (container.memory(), container.cores()) == expected


VERSION_2 = {"self": "0::/pod/app", "pod/app/memory.max": "max", "pod/app/cpu.max": "max 100000"}
VERSION_1 = {"self": "4:memory:/not/mounted\n2:cpu,cpuacct:/\n0::/", "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (VERSION_2, HOST),
        (VERSION_2 | {"pod/memory.max": "8000", "pod/cpu.max": "400000 100000"}, (8000, 4)),
        (VERSION_1 | {"memory/memory.limit_in_bytes": str(2**63 - 4096), "cpu,cpuacct/cpu.cfs_quota_us": "-1"}, HOST),
        (VERSION_1 | {"memory/memory.limit_in_bytes": "8000", "cpu,cpuacct/cpu.cfs_quota_us": "250000"}, (8000, 2)),
    ],
)
def test_the_tightest_cgroup_gives_the_size(cgroups, files, expected):
    for name, text in files.items():
        (cgroups / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroups / name).write_text(text + "\n")
    assert (container.memory(), container.cores()) == expected


def test_a_model_that_fits_only_the_host_is_refused(monkeypatch):
    monkeypatch.setenv("MEMORY", "1M")
    assert train(steps=1, width=256)[0].state == "failed"
    monkeypatch.delenv("MEMORY")
    assert train(steps=1, width=256)[0].state == "finished"


_COUNT_THREADS = """
import json, os, torch, torch._inductor.config
from concurrent.futures import ThreadPoolExecutor
from nanogpt.data.tokenizer import byte_tokenizer
from nanogpt.train import compiler, hardware

before = len(os.listdir("/proc/self/task"))
byte_tokenizer().encode("text")
tokenizer = len(os.listdir("/proc/self/task")) - before
compiler.compiler(torch.device("cpu"))
chunk = ThreadPoolExecutor().submit(torch.get_num_threads).result()
print(json.dumps([chunk, tokenizer, torch._inductor.config.compile_threads]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or container.cores() < 2, reason="needs /proc, and cores to leave unused")
def test_torch_the_tokenizer_and_the_compiler_keep_to_the_containers_cores():
    env = {name: value for name, value in os.environ.items() if not name.endswith("_THREADS")} | {"CPU_CORES": "1"}
    found = subprocess.run([sys.executable, "-c", _COUNT_THREADS], env=env, cwd=ROOT, stdout=subprocess.PIPE)
    assert max(json.loads(found.stdout)) == 1
