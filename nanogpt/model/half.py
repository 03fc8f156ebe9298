"""A large model computes in fp32 from weights that stay in 16 bits, and so takes half the memory.

Its base was stored in 16 bits, so nothing is lost by that. Most CPUs only emulate 16-bit matmuls, many times slower.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TILE = 2**21  # weights that are widened at once; they stay in a CPU's cache


def computing_in_fp32(model: Any) -> Any:
    matrices = {module.weight for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding)}
    for parameter in set(model.parameters()) - matrices:
        parameter.data = parameter.data.float()
    if any(matrix.dtype != torch.float32 for matrix in matrices):
        model.forward = functools.partial(_in_fp32, type(model).forward, model)
    return model


def _in_fp32(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _Widening():
        return function(*args, **kwargs)


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = (_linear if func is F.linear else func)(*args, **kwargs or {})
        return result.float() if func is F.embedding else result


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype == input.dtype:
        return F.linear(input, weight, bias)
    if input.numel() == input.size(-1):  # one token takes as long as reading the weights, and every CPU has its kernel
        y = torch.mv(weight, input.flatten().to(weight.dtype)).float().view(*input.shape[:-1], -1)
    else:
        y = torch.cat([F.linear(input, rows.float()) for rows in weight.split(_TILE // weight.size(1))], dim=-1)
    return y if bias is None else y + bias
