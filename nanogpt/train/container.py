"""The memory and cores that this process may use. In a container, the system reports the host's, which are more."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory() -> int:
    """In bytes. A Space gives its size in MEMORY, such as 16G or 15Gi; with no unit, the variable is someone else's."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B?", os.environ.get("MEMORY", "")):
        limits.append(int(float(size[1]) * (1024 if size[3] else 1000) ** (2 + "MGT".index(size[2]))))
    limits += [limit for file in ("memory.max", "memory.limit_in_bytes") for (limit,) in _limits("memory", file)]
    return min(filter(None, limits))


def cores() -> int:
    limits: list[float] = [_visible_cores()]
    if count := re.fullmatch(r"(\d+(?:\.\d+)?)(m?)", os.environ.get("CPU_CORES", "")):
        limits.append(float(count[1]) / (1000 if count[2] else 1))
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        limits += [quota / period for quota, period in _limits("cpu", *files)]
    return max(1, math.floor(min(filter(None, limits))))


def limit_threads() -> None:
    """For torch and the tokenizers, here and in child processes. A count that the user set is kept."""
    if (count := cores()) == _visible_cores():
        return
    if not os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        torch.set_num_threads(min(count, torch.get_num_threads()))  # torch read the variables when it was imported
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    os.environ.setdefault("RAYON_NUM_THREADS", str(count))


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in `files`, for each cgroup from ours up to the root that sets a limit. Version 1 or 2."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        ours = Path(path.lstrip("/"))
        for group in (ours, *ours.parents):
            with suppress(OSError):
                words = " ".join((_CGROUPS / controllers / group / file).read_text() for file in files).split()
                if words and all(map(str.isdigit, words)):  # no limit is "max" or -1
                    yield [int(word) for word in words]
