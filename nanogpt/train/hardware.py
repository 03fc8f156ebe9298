"""The devices at hand, and how to compute on one."""

import ctypes
import os
import platform
import resource
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nanogpt.config.settings import DeviceKind, Precision, Settings
from nanogpt.errors import UserError
from nanogpt.train import container

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

container.limit_threads()  # on import, because a pool of threads keeps the size that it had at its first use


@dataclass(frozen=True)
class Device:
    id: str  # as --device takes it
    backend: str
    name: str
    memory: int
    precision: Precision  # the best that it does natively

    @property
    def kind(self) -> DeviceKind:
        return "cpu" if self.id == "cpu" else "gpu"

    @property
    def torch(self) -> torch.device:
        return torch.device(self.id)


def devices() -> list[Device]:
    """Best first. On ZeroGPU, call this only in a worker: in the parent, torch.cuda is patched."""
    found = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        is_rocm = torch.version.hip is not None
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if is_rocm else card.major >= 8
        precision: Precision = "bf16" if has_bf16 else "fp16" if card.major >= 7 else "fp32"
        found.append(Device(f"cuda:{index}", "ROCm" if is_rocm else "CUDA", card.name, card.total_memory, precision))
    for index in range(torch.xpu.device_count() if torch.xpu.is_available() else 0):
        xpu = torch.xpu.get_device_properties(index)
        precision = "bf16" if torch.xpu.is_bf16_supported(including_emulation=False) else "fp32"
        found.append(Device(f"xpu:{index}", "XPU", xpu.name, xpu.total_memory, precision))
    if torch.backends.mps.is_available():
        found.append(Device("mps", "MPS", "Apple GPU", torch.mps.recommended_max_memory(), "fp32"))
    return [*found, cpu()]


def cpu() -> Device:
    description = Path("/proc/cpuinfo")
    facts = description.read_text().partition("\n\n")[0].splitlines() if description.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in facts)}
    has_bf16 = {"avx512_bf16", "amx_bf16"} & set(fields.get("flags", "").split())  # emulated bf16 is far slower
    name = fields.get("model name", platform.machine())
    return Device("cpu", "CPU", name, container.memory(), "bf16" if has_bf16 else "fp32")


def pick(wanted: str, local_rank: int = 0) -> Device:
    """With several processes on a machine, `local_rank` selects the card."""
    found = devices()
    family = found[0].id.partition(":")[0] if wanted == "auto" else wanted
    for device in found:
        if device.id in (family, f"{family}:{local_rank}"):
            return device
    raise UserError(f"There is no device {wanted} here. Choose from: {', '.join(device.id for device in found)}.")


def select(device: Device) -> None:
    """Make `device` the current device of this thread."""
    if device.backend in ("CUDA", "ROCm"):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this
        torch.cuda.set_device(device.torch)
        torch.set_float32_matmul_precision("high")  # TF32
        # cuDNN's attention, the default on an H200, builds a plan for each new shape: in every fresh worker, and for
        # every sampled token. Flash attention needs none.
        torch.backends.cuda.enable_cudnn_sdp(False)


def set_up(device: Device, settings: Settings) -> None:
    select(device)
    # The public switch imports the compiler, which an eager run has no other use for; see compiler.py.
    torch._C._set_deterministic_algorithms(settings.deterministic or device.kind == "cpu")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.kind == "cpu":
        keep_freed_memory()


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


def is_out_of_memory(error: BaseException) -> bool:
    # On a MIG slice, the CUDA allocator fails an assertion while it gathers the facts for its own message.
    signs = ("out of memory", "can't allocate memory", "NVML_SUCCESS == r", "CUBLAS_STATUS_ALLOC_FAILED")
    is_allocator = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_allocator or isinstance(error, torch.OutOfMemoryError | MemoryError)


def synchronize(device: Device) -> None:
    if device.kind == "gpu":
        torch.accelerator.synchronize()


def matmul_peak(device: Device, precision: Precision, seconds: float = 0.05) -> float:
    """FLOP/s of the fastest of some large matrix multiplications."""
    is_emulated = device.kind == "cpu" and precision not in ("fp32", device.precision)
    size = 4096 if device.kind == "gpu" else 128 if is_emulated else 768
    a = torch.linspace(-1, 1, size * size, device=device.torch).sin().view(size, size).to(DTYPES[precision])
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < seconds:
        synchronize(device)
        began = time.perf_counter()
        a @ a
        synchronize(device)
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def peak_memory(device: Device) -> int:
    if device.backend in ("CUDA", "ROCm", "XPU"):
        return torch.get_device_module(device.torch).max_memory_allocated(device.torch)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


# Torch caches no CPU memory, so malloc decides what a step's tensors cost. These tune glibc's, if it is present.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def keep_freed_memory() -> None:
    """Otherwise each step returns its memory to the system, and the next step page-faults it in again."""
    if _GLIBC:
        _GLIBC.mallopt(_TRIM_THRESHOLD, 2**29)
        _GLIBC.mallopt(_MMAP_THRESHOLD, 2**25)  # glibc's maximum


def give_back_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
