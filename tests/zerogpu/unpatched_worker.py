"""Goes through the real patch, warm-up, fork and unpatch, and prints as JSON what the worker is left with.

A fake is whatever differs in torch while it is patched, and a stale reference is whatever keeps a fake alive.
"""

import functools
import gc
import json
import multiprocessing
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType, SimpleNamespace

import torch

NAMESPACES = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"] + [torch.Tensor]
fakes = {}


def note_fakes():
    for namespace in NAMESPACES:
        for name, value in vars(namespace).items():
            is_function = issubclass(type(value), FunctionType | type)
            if is_function and before[id(namespace)].get(name, value) is not value:
                fakes[id(value)] = f"{namespace.__name__}.{name}", weakref.ref(value)


cuda, torch.version.cuda = torch.version.cuda, torch.version.cuda or "13.0"
if not hasattr(torch._C, "_cuda_init"):
    torch._C._cuda_init, torch.cuda._is_in_bad_fork = lambda: None, bool
torch.cuda.get_device_name = lambda: "the real card"
before = {id(namespace): dict(vars(namespace)) for namespace in NAMESPACES}

import spaces.zero  # noqa: E402

torch.version.cuda = cuda
note_fakes()

from nanogpt.backends.zerogpu import unpatch  # noqa: E402  # isort: skip
from nanogpt.backends.zerogpu import backend  # noqa: E402, F401  # isort: skip
from nanogpt.train import compiler  # noqa: E402

note_fakes()


def enclose(function):
    return lambda: function


class Library:
    """Binds a fake in each way that code imported in the parent might."""

    attribute = torch.cuda.synchronize
    static = staticmethod(torch.cuda.synchronize)
    partial = functools.partial(torch.cuda.synchronize, 0)
    argument = functools.partial(print, torch.cuda.synchronize, end=torch.cuda.synchronize)
    closure = enclose(torch.cuda.synchronize)
    instance = SimpleNamespace(wait=torch.cuda.synchronize)
    nested = [((torch.cuda.synchronize,),), {torch.cuda.synchronize}, {torch.cuda.synchronize: 1}]

    def __init__(self, default=torch.cuda.synchronize, *, keyword=torch.cuda.synchronize):
        self.default, self.keyword = default, keyword

    @staticmethod
    @functools.cache
    def card():
        return torch.cuda.get_device_name()


def warm_up():
    compiler._LAZY = [entry for entry in compiler._LAZY if "cpu_vec_isa" not in entry[0]]  # slow, and binds nothing
    compiler.warm_up("gpu")
    import transformers.models.gpt2.modeling_gpt2  # noqa: F401


def stale_references():
    """The fakes that outlive `spaces`' own references to them."""
    for name, module in list(sys.modules.items()):
        if name.startswith("spaces.zero.torch.patching"):
            vars(module).clear()
    gc.collect()
    return sorted(name for name, fake in fakes.values() if fake() is not None)


def in_worker(is_prepared):
    spaces.zero.torch.unpatch()
    if is_prepared:
        unpatch.prepare_worker()
    from torch._dynamo.device_interface import CudaInterface

    bound = [Library.attribute, Library.static, Library.partial.func, Library.argument.args[0], Library.closure()]
    bound += [Library.argument.keywords["end"], Library.instance.wait, Library.nested[0][0][0], *Library.nested[1]]
    bound += [*Library.nested[2], Library().default, Library().keyword, library.default, CudaInterface.synchronize]
    facts = {
        "are_real": [function is torch.cuda.synchronize for function in bound],
        "exchange": [
            CudaInterface.exchange_device is torch.cuda._exchange_device,
            CudaInterface.maybe_exchange_device is torch.cuda._maybe_exchange_device,
            CudaInterface.exchange_device is not CudaInterface.maybe_exchange_device,
        ],
        "card": Library.card(),
        "stale": stale_references(),
    }
    print(json.dumps(facts), flush=True)


def fork(is_prepared):
    process = multiprocessing.get_context("fork").Process(target=in_worker, args=[is_prepared], daemon=True)
    process.start()
    process.join()


library = Library()
Library.card()
with ThreadPoolExecutor(1) as thread:  # as in the app: the patch's tensor modes are on in the main thread alone
    thread.submit(warm_up).result()
    thread.submit(fork, False).result()
    thread.submit(fork, True).result()
    unpatch.prepare_fork()
    thread.submit(fork, True).result()
