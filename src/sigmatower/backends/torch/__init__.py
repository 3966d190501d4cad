"""torch tensors. A program runs through the operator `sigmatower::run`, a chain through `chain`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from sigmatower.backends.torch import chains, onnx
from sigmatower.backends.torch.aten import as_aten
from sigmatower.backends.torch.launch import Turned
from sigmatower.backends.torch.op import is_plain, operator, run, transposed
from sigmatower.program.recipes import build

stack = torch.stack


def evaluate(key: str, z: Tensor, parameters: Sequence[Any], turned: Turned = ()) -> Any:
    """The one result of a program of (z, *parameters). Under `torch.fx` it is one node."""
    if isinstance(z, fx.Proxy):
        return z.tracer.create_proxy("call_function", evaluate, (key, z, parameters, turned), {})
    operands = [z := z if z.dtype.is_floating_point else as_operand(z)]
    for x in parameters:
        operands.append(x if isinstance(x, Tensor) and x.dtype.is_floating_point else as_operand(x))
    if not z.is_sparse and not z.is_contiguous() and is_plain(operands, or_cuda=True):
        return _in_memory_order(key, transposed(operands, turned))
    return run(key, operands, turned)[0]


def _in_memory_order(key: str, operands: Sequence[Tensor]) -> Tensor:
    """With the axes sorted by stride, a transposed or channels-last z needs no copy and keeps its
    format."""
    z, program = operands[0], build(key)
    if any(x.ndim - bool(size) > z.ndim for x, size in zip(operands, program.sizes, strict=True)):
        return run(key, operands)[0]
    order = sorted(range(-z.ndim, 0), key=lambda axis: -z.stride()[axis] or -math.inf)

    def permuted(x: Tensor, stacked: int, axes: Sequence[int]) -> Tensor:
        padded = x[(slice(None),) * stacked + (None,) * (z.ndim + stacked - x.ndim)]
        return padded.permute(*range(stacked), *axes) if x.ndim else x

    moved = [permuted(x, bool(n), order) for x, n in zip(operands, program.sizes, strict=True)]
    back = [order.index(axis) - z.ndim for axis in range(-z.ndim, 0)]
    return permuted(run(key, moved)[0], program.results[0].stacked, back)


def as_operand(x: Any) -> Tensor:
    """A floating-point tensor. A number becomes a float64 scalar on the CPU, fit for any device."""
    if isinstance(x, Tensor) and x.is_floating_point():
        return x
    if isinstance(x, float | int):
        if is_plain(()):
            return _number(x, math.copysign(1, x))
        if torch.onnx.is_in_onnx_export():
            return onnx.full((), x, dtype=torch.float64, device="cpu")
        return torch.scalar_tensor(x, dtype=torch.float64, device="cpu")
    tensor = x if isinstance(x, Tensor) else torch.as_tensor(x, device="cpu")
    if tensor.is_complex():
        raise TypeError("an activation takes real numbers, got complex values")
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


@functools.lru_cache(256)
def _number(x: float, sign: float) -> Tensor:
    """The sign keeps the two zeros apart in the cache."""
    with torch.inference_mode(False):  # it may be saved for a backward pass later
        return torch.tensor(x, dtype=torch.float64, device="cpu")


def is_readable(x: Tensor) -> bool:
    """Reading a tensor of another device would make the host wait for it."""
    return is_plain([x])


def decompositions() -> dict[Any, Any]:
    """For `ExportedProgram.run_decompositions`: the graph then runs without this library."""
    return {operator: as_aten, chains.operator: chains.as_steps}
