"""`torch.compile`, set up to compile once for a shape and a device and to start quickly from its cache."""

import contextvars
import importlib
import importlib.util
import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch

from nanogpt.config.settings import CompileMode, DeviceKind
from nanogpt.model.folder import import_model, read_config
from nanogpt.model.interface import Compiler
from nanogpt.store.checkpoint import Checkpoint
from nanogpt.store.live import LiveStatus
from nanogpt.store.record import Record
from nanogpt.train import container, estimates

TUNED_TORCH = "2.13"  # the GPU options reach into Inductor, and `make test-cuda` checks them on this version

T = TypeVar("T")

_POLL_SECONDS = 0.1
_under_way: set[Future[Any]] = set()

_LAZY = (
    ("torch._dynamo.repro.after_dynamo", None),
    ("torch._inductor.compile_fx", None),
    ("torch.export._trace", None),
    ("torch.distributed.tensor.experimental", None),
    ("torch.fx.experimental.validator", None),
    ("sympy.tensor.tensor", None),
    ("torch._dynamo.dce_extra_outputs", None),
    ("torch._functorch._aot_autograd.subclass_codegen", None),
    ("torch._inductor.codegen.memory_planning", None),
    ("torch._inductor.compiler_bisector", None),
    ("torch._dynamo.backends.registry", "_lazy_import"),
    ("torch._inductor.codegen.common", "init_backend_registration"),
    ("torch._dynamo.trace_rules", "get_legacy_mod_inlinelist"),
    ("torch._dynamo.trace_rules", "get_mod_inlinelist"),
    ("torch._inductor.codecache", "torch_key"),
)
_LAZY_BY_DEVICE = {
    "cpu": (("torch._inductor.cpu_vec_isa", "pick_vec_isa"),),
    "gpu": (
        ("triton.runtime.cache", "triton_key"),  # hashes Triton's own files, some hundreds of megabytes
        ("torch._inductor.runtime.triton_heuristics", None),
        ("nanogpt.train.matmul_fusion", None),
    ),
}
_EMPTY_KERNEL = """#include <torch/csrc/inductor/cpp_prefix.h>
extern "C" void kernel(float* x) { at::vec::Vectorized<float>(0).store(x); }"""


def compiler(device: torch.device, mode: CompileMode = "default") -> Compiler:
    import torch._dynamo.config
    import torch._functorch.config
    import torch._inductor.config

    torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled())  # now the compiler too
    torch._dynamo.config.recompile_limit = 256  # one page may train runs of many shapes
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True  # or each chunk traces them anew
    is_daemon = multiprocessing.current_process().daemon  # such as a ZeroGPU worker, which may start no children
    most = 1 if is_daemon else container.cores()
    torch._inductor.config.compile_threads = min(most, torch._inductor.config.compile_threads or most)
    return partial(torch.compile, dynamic=False, options=_options(device, mode))


def _options(device: torch.device, mode: CompileMode) -> dict[str, Any]:
    if mode == "max-autotune":  # without CUDA graphs: they reuse their outputs' memory, and a block runs once a layer
        return torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    if device.type != "cuda" or torch.version.hip or not torch.__version__.startswith(TUNED_TORCH):
        return {}
    from nanogpt.train.matmul_fusion import FusedMLPChoices

    return {
        "max_autotune_gemm": True,
        "inductor_choices_class": FusedMLPChoices,
        # Autotuning costs GPU time. It stays on for reductions, whose candidates differ severalfold in speed.
        "triton.autotune_pointwise": False,
        "shape_padding": False,
        "triton.descriptive_names": False,  # a kernel with a name of over 150 letters is built again in every chunk
    }


def warm_up(kind: DeviceKind) -> None:
    """Do the imports and probes of a first compile before a GPU is held, so that forked workers inherit them.

    All of it is optional. These are private modules, which move between versions, and there may be no C++
    compiler to probe with; the chunk will then say so.
    """
    for module, function in (*_LAZY, *_LAZY_BY_DEVICE[kind]):
        with suppress(Exception):
            loaded = importlib.import_module(module)
            if function:
                getattr(loaded, function)()
    if kind == "cpu":  # the first kernel that a process loads has the C++ headers checked, or compiled
        with suppress(Exception):
            kernels = importlib.import_module("torch._inductor.codecache").CppPythonBindingsCodeCache
            kernels.load_pybinding(["float*"], _EMPTY_KERNEL)


def may_compile(record: Record) -> bool | None:
    """None if the first chunk is still to decide."""
    chosen = record.execution
    return chosen.compile or chosen.compile_failed if chosen else record.settings.compile


def preload(checkpoint: Checkpoint, kind: DeviceKind, *, forks: bool) -> None:
    """Imports and probes that a chunk would otherwise pay for on the device's clock. It runs no tensor operation.

    If chunks run in `forks`, what is not loaded here is loaded again by each.
    """
    record, settings = checkpoint.record, checkpoint.record.settings
    compiles = may_compile(record)
    if compiles is None:
        compiles = forks or estimates.run_repays_compiling(record, kind)
    if compiles:
        warm_up(kind)
    preload_model(checkpoint)
    if settings.fp8 and importlib.util.find_spec("torchao"):
        importlib.import_module("torchao.float8")
    if settings.tensorboard:
        importlib.import_module("torch.utils.tensorboard")


def preload_model(checkpoint: Checkpoint) -> None:
    import_model(read_config(checkpoint.folder))
    if checkpoint.record.settings.lora_rank:
        importlib.import_module("nanogpt.model.lora")


class Stopped(Exception):
    pass


def unless_stopped(work: Callable[[], T], live: LiveStatus) -> T:
    """Lets Stop through while the compiler warms up or compiles.

    That can take a minute, and cannot be interrupted safely. So it runs in a thread of its own, which Stop does not
    wait for. It writes nothing to the run, and what it compiles stays in the compiler's cache.
    """
    _wait(live)  # for an earlier compile: while the compiler traces, it patches torch for every thread
    thread = ThreadPoolExecutor(1, "compiler")
    future = thread.submit(contextvars.copy_context().run, work)  # the compiler's settings are in the context
    thread.shutdown(wait=False)
    _under_way.add(future)
    _wait(live)
    return future.result()


def is_compiler_running() -> bool:
    return not all(future.done() for future in _under_way)


def _wait(live: LiveStatus) -> None:
    while wait(_under_way, _POLL_SECONDS).not_done:
        if live.stop_requested():
            raise Stopped
    _under_way.clear()
