"""Keeps the fakes of the `spaces` torch patch out of the worker.

In the parent, `spaces` replaces parts of torch with fakes, and in the worker it puts the originals back. That misses
every other reference to a fake. Dynamo, for one, binds `torch.cuda.synchronize` when it is imported, and would time
kernels without waiting for them. So the parent finds those references, and the worker points them at the originals.

Import this module in the parent, right after `spaces`.
"""

import functools
import gc
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

_PATCHED_NAMESPACES = (torch, torch._C, torch.cuda, torch.cuda.memory, torch.Tensor, torch.UntypedStorage)


@dataclass(frozen=True, slots=True)
class _Fake:
    value: object
    namespace: object
    name: str


@dataclass(frozen=True)
class _StaleState:
    holders: list[Any]  # objects that refer to a fake
    caches: list[Any]  # `functools` caches of functions that asked a fake about the card
    modules: int  # how many had been imported


_fakes: list[_Fake] = []
_asked_about_card: set[CodeType] = set()
_stale: _StaleState | None = None


def prepare_fork() -> None:
    """In the parent: search the heap now, off the GPU's clock, if anything was imported since the last search."""
    global _stale
    if _fakes and (_stale is None or _stale.modules != len(sys.modules)):
        _stale = _find_stale_state()


def prepare_worker() -> None:
    """In the worker, after the unpatch. It does nothing off ZeroGPU, or in a worker that is being reused."""
    global _stale
    if not _fakes:
        return
    _separate_exchange_functions()
    stale = _stale or _find_stale_state()
    originals = {id(fake.value): getattr(fake.namespace, fake.name) for fake in _fakes}
    for holder in stale.holders:
        _rebind(holder, originals)
    for cache in stale.caches:
        cache.cache_clear()
    _fakes.clear()
    _stale = None


def _separate_exchange_functions() -> None:
    """Unpatching leaves these two the same function, and dynamo then refuses to register its handlers."""
    exchange = torch.cuda._exchange_device
    if torch.cuda._maybe_exchange_device is exchange:
        torch.cuda._maybe_exchange_device = getattr(
            torch._C, "_cuda_maybeExchangeDevice", lambda device: exchange(device)
        )


def _find_stale_state() -> _StaleState:
    holders = found = gc.get_referrers(*(fake.value for fake in _fakes))
    dicts = [holder for holder in holders if type(holder) is dict]
    classes = [owner for owner in gc.get_referrers(*dicts) if issubclass(type(owner), type)]
    while tuples := [holder for holder in found if type(holder) is tuple]:  # these are replaced in their own holders
        found = [holder for holder in gc.get_referrers(*tuples) if holder is not tuples and holder is not found]
        holders = holders + found
    askers = [asker for asker in gc.get_referrers(*_asked_about_card) if type(asker) is FunctionType]
    caches = [cache for cache in gc.get_referrers(*askers) if hasattr(type(cache), "cache_clear")]
    return _StaleState(classes + holders, caches, len(sys.modules))  # classes first: they must see `setattr`


def _rebind(holder: Any, originals: dict[int, Any]) -> None:
    def real(value: Any) -> Any:
        if type(value) is tuple and any(real(item) is not item for item in value):
            return tuple(map(real, value))
        return originals.get(id(value), value)

    if isinstance(holder, dict):
        for key, value in list(holder.items()):
            if real(key) is not key:
                del holder[key]
            if real(key) is not key or real(value) is not value:
                holder[real(key)] = real(value)
    elif isinstance(holder, list):
        holder[:] = map(real, holder)
    elif isinstance(holder, set):
        stale = {item for item in holder if real(item) is not item}
        holder.difference_update(stale)
        holder.update(map(real, stale))
    elif isinstance(holder, CellType):
        holder.cell_contents = real(holder.cell_contents)
    elif isinstance(holder, staticmethod | classmethod):
        holder.__init__(real(holder.__func__))  # type: ignore[misc]
    elif isinstance(holder, functools.partial):
        state = real(holder.func), real(holder.args), holder.keywords, vars(holder)
        holder.__setstate__(state)  # type: ignore[attr-defined]
    elif isinstance(holder, FunctionType):
        holder.__defaults__ = real(holder.__defaults__)
    elif isinstance(holder, type):
        for name, value in list(vars(holder).items()):
            if real(value) is not value:
                setattr(holder, name, real(value))
    elif hasattr(holder, "__dict__"):
        _rebind(vars(holder), originals)


def _note_fakes() -> None:
    _fakes.extend(
        _Fake(value, namespace, name)
        for namespace in _PATCHED_NAMESPACES
        for name, value in vars(namespace).items()
        if type(value) is FunctionType or issubclass(type(value), type)
        if value.__module__ and value.__module__.startswith("spaces.")
    )
    if not _fakes:
        return
    # These only emulate CUDA tensors, of which this parent makes none, and the originals need no driver. Restoring
    # them now keeps them out of places that cannot be changed later: union types, and dynamo's tables of `id`s.
    vars(torch).update(device=torch._C.device, asarray=torch._C._VariableFunctions.asarray)
    torch.Tensor._make_subclass = torch._C.TensorBase._make_subclass  # type: ignore[method-assign]
    for fake in [fake for fake in _fakes if fake.namespace is torch.cuda]:
        wrapper = _wrapped(getattr(torch.cuda, fake.name), notes_callers=fake.name.startswith("get_device_"))
        setattr(torch.cuda, fake.name, wrapper)
        _fakes.append(_Fake(wrapper, torch.cuda, fake.name))


def _wrapped(fake: Callable[..., Any], *, notes_callers: bool) -> Callable[..., Any]:
    """`spaces` uses one fake for two functions. A wrapper for each name tells which original a reference stands for."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if notes_callers:
            _asked_about_card.update(frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        return fake(*args, **kwargs)

    return wrapper


_note_fakes()
