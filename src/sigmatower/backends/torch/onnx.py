"""What `torch.onnx.export` makes of a program.

The operator turns into this while `torch.onnx.is_in_onnx_export()`. An entry in torch's table of
decompositions would do the same, but then Inductor refuses the operator wherever CI is set.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sigmatower.backends.torch.aten import as_aten


def for_onnx(key: str, operands: Sequence[Tensor]) -> list[Tensor]:
    return as_aten(key, operands, _Functions())


def full(shape: Sequence[int], number: float, dtype: torch.dtype, device: Any) -> Tensor:
    """The exporter rounds numbers to float32, but keeps whole ones and powers of two."""
    kept = ctypes.c_float(number).value == number or math.isnan(number)
    if kept or dtype != torch.float64:
        return torch.full(shape, number, dtype=dtype, device=device)
    fraction, exponent = math.frexp(number)
    tensor = torch.full(shape, int(fraction * 2**53), dtype=torch.int64, device=device).double()
    steps, rest = divmod(abs(exponent - 53), 100)
    for step in [100] * steps + [rest]:
        tensor = tensor * 2.0 ** math.copysign(step, exponent - 53)
    return tensor


class _Functions:
    """torch's functions, less those that ONNX lacks, or that the exporter writes so that they
    cancel."""

    full = staticmethod(full)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def copysign(size: Tensor, sign: Tensor) -> Tensor:
        return torch.where(sign + 1 / sign < 0, -size.abs(), size.abs())

    @staticmethod
    def expm1(x: Tensor) -> Tensor:
        """The rounding of u cancels between u - 1 and log u."""
        u = x.exp()
        return torch.where(x.abs() < 1, torch.where(u == 1, x, (u - 1) * (x / u.log())), u - 1)

    @staticmethod
    def log1p(x: Tensor) -> Tensor:
        u = 1 + x
        return torch.where((u == 1) | (u == math.inf), x, u.log() * (x / (u - 1)))

    @staticmethod
    def atan(x: Tensor) -> Tensor:
        """ONNX Runtime has it in float32 only, which one step of Newton's method makes up for."""
        angle = x.float().atan().to(x.dtype)
        if x.dtype == torch.float32:
            return angle
        x, sine, cosine = x.clamp(-1e30, 1e30), angle.sin(), angle.cos()
        return angle + (x * cosine - sine) / (cosine + x * sine)
