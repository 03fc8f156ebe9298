"""Watches a chunk from inside its worker: what the compiler does, and each operation of a step or of replies."""

import ctypes
import time
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters, guard_failures
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

_NO_KERNEL = ("empty", "_unsafe_view", "detach", "promote_types", "_sparse_coo_tensor")
_WRITES_ONLY = ("zeros", "zero_", "ones_like", "new_full", "fill_")


class Operation(NamedTuple):
    name: str
    bytes: int  # of its arguments and results, each moved once
    flops: int = 0


class Operations(TorchDispatchMode):
    """Lists the kernels that run under it, torch's own and Triton's."""

    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):  # or compiled code would run eagerly under this mode
        return True

    def __enter__(self):
        run = CachingAutotuner.run

        def counted(kernel, *arguments, **options):
            named = zip(kernel.triton_meta["signature"], arguments, strict=False)
            size = sum(_size(x) * (2 if name.startswith("in_out") else 1) for name, x in named)
            name = kernel.inductor_meta["kernel_name"]
            flops = _matmul_flops(*arguments[:2]) if name.startswith("triton_tem") else 0
            self.seen.append(Operation(name, size, flops))
            return run(kernel, *arguments, **options)

        self._triton = patch.object(CachingAutotuner, "run", counted)
        self._triton.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._triton.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), str(function)
        if name == "inductor._mm_plus_mm.default":  # cuBLAS adds the second product to the first
            a, b, c, d, out = args
            self.seen.append(Operation(name, _size(a) + _size(b) + _size(out), _matmul_flops(a, b)))
            self.seen.append(Operation(name, _size(c) + _size(d) + 2 * _size(out), _matmul_flops(c, d)))
        if name == "nanogpt.append_h.default":
            both, a = args
            self.seen.append(Operation(name, _size(both) + _size(a), 2 * len(both) * a.numel()))
        if name == "aten.addmm.out" and args[0].dim() == 2:  # the addend is first copied to the result
            self.seen.append(Operation(name, 2 * _size(result)))
        if function.namespace != "aten" or function.is_view or any(word in name for word in _NO_KERNEL):
            return result
        options = {key: value for key, value in (kwargs or {}).items() if key != "out"}
        read = () if any(word in name for word in _WRITES_ONLY) else (args, options)
        moved = args[1:] if "index_put_" in name else (read, result)  # it touches only the places that it is given
        count = flop_registry.get(function.overloadpacket)
        operands = [x for x in args if not isinstance(x, torch.dtype)]
        flops = count(*operands, out_val=result, **options) if count else 0
        if size := sum(map(_size, tree_leaves(moved))):
            self.seen.append(Operation(name, size, flops // 2 if "attention" in name else flops))  # causal
        return result


def host_syncs():
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "host_syncs").value  # counted by driver.c


def _matmul_flops(a, b):
    """The inner dimension is the last of `a`, however the rest is shaped."""
    return 2 * a.numel() * b.numel() // a.size(-1)


def _size(x):
    if not (isinstance(x, torch.Tensor) and x.is_cuda):
        return 0
    if x.is_sparse:
        return _size(x._indices()) + _size(x._values())
    return min(x.numel() * x.element_size(), x.untyped_storage().nbytes())


class Probe:
    def __init__(self, trainer, replies):
        self.steps, self.replies, self.built = [], [], Counter()
        self.operations = Operations()
        step, build, bench = trainer.step, CachingAutotuner._precompile_config, CachingAutotuner.bench

        def watched_step(*arguments):
            syncs, frames, began = host_syncs(), counters["frames"]["total"], time.process_time()
            with self.operations if len(self.steps) == 1 else nullcontext():
                result = step(*arguments)
            compiles, seconds = counters["frames"]["total"] - frames, time.process_time() - began
            self.steps.append({"syncs": host_syncs() - syncs, "compiles": compiles, "host_seconds": seconds})
            return result

        def watched_replies(model, prompts, greedy=replies.greedy, **options):
            if self.replies:
                return greedy(model, prompts, **options)
            syncs, steps = host_syncs(), []
            with Operations() as operations, torch.no_grad():  # inference mode would hide what an operation is made of
                found = greedy.__wrapped__(model, prompts, **options | {"before_step": lambda: steps.append(1)})
            shape = len(prompts), max(map(len, prompts)), len(steps)
            self.replies.append({"shape": shape, "operations": operations.seen, "syncs": host_syncs() - syncs})
            return found

        trainer.step, replies.greedy = watched_step, watched_replies
        CachingAutotuner._precompile_config = self._counting("kernels", build)
        CachingAutotuner.bench = self._counting("autotune trials", bench)

    def _counting(self, name, function):
        def counted(*arguments, **options):
            self.built[name] += 1
            return function(*arguments, **options)

        return counted

    def findings(self):
        return {
            "steps": self.steps,
            "replies": self.replies,
            "operations": self.operations.seen,
            "built": self.built,
            "graph_breaks": list(counters["graph_break"]),
            "recompiles": [str(failure) for failures in guard_failures.values() for failure in failures],
            "compiled_frames": counters["frames"]["ok"],
            "caches": counters["aot_autograd"] | counters["inductor"],
            "peak_memory": torch.cuda.max_memory_allocated(),
        }
