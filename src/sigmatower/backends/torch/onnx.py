"""What `torch.onnx.export` makes of a program, and of what else ONNX lacks.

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


def unstrided(view: Tensor) -> Tensor:
    """Reshaping a view would fix the number of rows if the example has one. ONNX drops the copy."""
    exporting = torch.onnx.is_in_onnx_export()
    return view.clone(memory_format=torch.contiguous_format) if exporting else view


def inverted(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(inverse, sign of det, log |det|), by Gauss–Jordan elimination with row exchanges.

    ONNX has no inverse, and its determinant overflows.
    """
    n = matrix.shape[-1]
    rows = torch.arange(n, device=matrix.device)[:, None]
    both = torch.cat([matrix, (rows == rows.T).to(matrix.dtype).expand_as(matrix)], -1)
    sign, logarithm = matrix.new_ones(matrix.shape[:-2]), matrix.new_zeros(matrix.shape[:-2])
    for k in range(n):
        best = k + both[..., k:, k : k + 1].abs().argmax(-2, keepdim=True)
        row = both.gather(-2, best.expand(*best.shape[:-1], 2 * n))
        both, pivot = torch.where(rows == best, both[..., k : k + 1, :], both), row[..., k : k + 1]
        # After a pivot of zero the other rows stay finite, so that the logarithm is -inf.
        others = both - both[..., k : k + 1] * (row / pivot.masked_fill(pivot == 0, 1))
        both = torch.where(rows == k, row / pivot, others)
        sign = sign * torch.where(best == k, pivot, -pivot).sign()[..., 0, 0]
        logarithm = logarithm + pivot.abs().log()[..., 0, 0]
    return both[..., n:], sign, logarithm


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
