"""Run a program as ordinary torch operations: on a device with no kernels, or for an exporter."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sigmatower.backends.torch.launch import on_cpu
from sigmatower.kernels import portable
from sigmatower.program.programs import program_for


def as_aten(key: str, operands: Sequence[Tensor], namespace: Any = torch) -> list[Tensor]:
    """The portable path, and the decomposition of `sigmatower::run` for exported graphs."""
    program, first = program_for(key, operands), operands[0]
    double, device = first.dtype == torch.float64 or program.needs_double, first.device
    likes = [operands[result.like or 0] for result in program.results]
    if double and device.type == "mps":  # Apple's GPUs have no float64
        found = on_cpu(key, [x.cpu() for x in operands])
        return [y.to(like.device) for y, like in zip(found, likes, strict=True)]
    dtype = torch.float64 if double else torch.float32
    traced = type(first) not in (Tensor, torch.nn.Parameter)
    # A CUDA graph must own what it reads, and a fill is ordered only within its own stream.
    fresh = traced or (first.is_cuda and torch.cuda.is_current_stream_capturing())
    stream = None if fresh or not first.is_cuda else torch.cuda.current_stream(device)

    def constant(number: float) -> Tensor:
        if fresh:
            return namespace.full((), number, dtype=dtype, device=device)  # type: ignore[no-any-return]
        return _filled(number, math.copysign(1, number), dtype, device, stream)

    def working(x: Tensor) -> Any:
        if x.is_cpu and not (x.ndim or first.is_cpu):  # a copy would make the host wait
            return constant(1.0) * x.to(dtype) if traced else np.float64(x.item())
        return x.to(dtype).to(device)

    results = []
    computed = portable.run(program, [*map(working, operands)], double, namespace, constant)
    for result, tensor, like in zip(program.results, computed, likes, strict=True):
        if result.like is not None:
            padding = (1,) * (tensor.ndim - like.ndim)
            shape = (*like.shape[: result.stacked], *padding, *like.shape[result.stacked :])
            tensor = tensor.sum_to_size(shape).reshape(like.shape)
        # Unless it was stacked, a result may be an operand, and the operator promises no alias.
        tensor = tensor.to(like.device).to(like.dtype, copy=not result.stacked)
        results.append(tensor.contiguous())
    return results


@functools.lru_cache(1024)
def _filled(
    number: float, sign: float, dtype: torch.dtype, device: torch.device, stream: Any
) -> Tensor:
    """A fill takes its number by value, so nothing is copied. The sign keeps the zeros apart."""
    return torch.full((), number, dtype=dtype, device=device)
