"""`torch.compile`, set up to compile once for a shape and a device and to start quickly from its cache."""

import multiprocessing
import sys
from contextlib import suppress
from functools import partial

from nanogpt.config.settings import CompileMode
from nanogpt.model.interface import Compiler

# CUDA graphs reuse their outputs' memory, which a block that is called once a layer cannot allow.
_MODES = {"default": None, "max-autotune": "max-autotune-no-cudagraphs"}


def compiler(mode: CompileMode = "default") -> Compiler:
    import torch._dynamo.config
    import torch._inductor.config

    torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled())  # now the compiler too
    torch._dynamo.config.recompile_limit = 256  # one page may train runs of many shapes
    if multiprocessing.current_process().daemon:  # such as a ZeroGPU worker, which may start no children
        torch._inductor.config.compile_threads = 1
    return partial(torch.compile, dynamic=False, mode=_MODES[mode])


def is_compile_failure(error: BaseException) -> bool:
    kinds = sys.modules.get("torch._dynamo.exc")
    return kinds is not None and isinstance(error, kinds.TorchDynamoException)


def warm_up() -> None:
    """Do now, off the GPU's clock, what a first compile in each forked worker would otherwise do."""
    from torch._inductor import codecache, cpu_vec_isa

    with suppress(Exception):  # there may be no C++ compiler, and the chunk will say so
        codecache.torch_key()
        cpu_vec_isa.pick_vec_isa()
