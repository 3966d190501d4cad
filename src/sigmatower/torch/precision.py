"""The precision of what units and blocks compute outside the kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_WITHOUT_DOUBLE = {"mps"}  # Apple's GPUs


def result_dtype(z: Tensor, bias: Tensor) -> torch.dtype:
    return z.dtype if z.dtype.is_floating_point else bias.dtype


def plus(z: Tensor, bias: Tensor) -> Tensor:
    """z + bias in z's precision. Subtracting +0 leaves -0 as it is, which adding it does not."""
    return z - (0.0 - bias.to(result_dtype(z, bias)))


def double_device(device: torch.device) -> torch.device:
    """Where the work of a device is done if it needs float64."""
    return torch.device("cpu") if device.type in _WITHOUT_DOUBLE else device


def in_double(function: Callable[..., Any], z: Tensor, *parameters: Tensor) -> Any:
    """The function on float64 copies, with its result in z's precision and on z's device."""
    device = double_device(z.device)
    result = function(*(x.to(device).double() for x in (z, *parameters)))
    return result.to(result_dtype(z, parameters[0])).to(z.device)
