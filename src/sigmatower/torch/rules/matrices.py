"""Determinants and inverses of a matrix at each point."""

from typing import Any

import torch
from torch import Tensor

from sigmatower.jets import matrices
from sigmatower.torch.jet.building import apart, elementwise
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet

rule = Section(__name__)
_SQUARE = -2, -1


def check_square(name: str, matrix: Any) -> None:
    apart(name, matrix, _SQUARE)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise RuntimeError(f"{name} needs square matrices, got shape {tuple(matrix.shape)}")


def _log_determinant(name: str, matrix: Jet) -> tuple[Tensor, Any]:
    check_square(name, matrix)
    value, points = matrix.value, matrix.points.without(_SQUARE)
    sign, logarithm = torch.linalg.slogdet(value)
    inverse = matrix.call.placed(torch.linalg.inv_ex(value).inverse, matrix.points).node
    node = matrices.log_determinant(
        matrix.node, inverse, matrix.call.placed(logarithm, points).node
    )
    return sign, matrix.like(node, points)


@rule("slogdet")
def slogdet(input: Any = None, *, A: Any = None) -> Any:
    found = _log_determinant("slogdet", A if input is None else input)
    return torch.return_types.linalg_slogdet(found)  # type: ignore[attr-defined]


@rule("logdet")
def logdet(input: Jet) -> Any:
    sign, logarithm = _log_determinant("logdet", input)
    return logarithm * torch.ones_like(sign).masked_fill(sign < 0, torch.nan)


@rule(torch.linalg.solve)
def solve(A: Any, B: Any, *, left: bool = True, name: str = "solve") -> Any:
    check_square(name, A)
    if not left:
        return solve(A.mT, B.mT).mT
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        apart(name, B, [-1])
        return solve(A, B.unsqueeze(-1).expand(*A.shape[:-1], 1)).squeeze(-1)
    apart(name, B, [-2])
    if type(A) is not Jet:
        return torch.linalg.inv(A) @ B
    if B.shape[-2] != A.shape[-1]:
        raise RuntimeError(f"{name} got shapes {tuple(A.shape)} and {tuple(B.shape)}")
    # A singular matrix is an error where that can be seen without waiting for a device.
    inverse = torch.linalg.inv_ex(A.value, check_errors=A.is_cpu).inverse
    constant = A.call.placed(inverse, A.points).node
    return elementwise(name, lambda _, b: matrices.solve(A.node, constant, b), A[..., :1], B)


@rule("inv", "inverse")
def inv(input: Any = None, *, A: Any = None) -> Any:
    A = A if input is None else input
    check_square("inv", A)
    identity = torch.eye(A.shape[-1], dtype=A.dtype, device=A.device)
    return solve(A, identity[(None,) * (A.ndim - 2)], name="inv")


@rule("matrix_power")
def matrix_power(input: Any, n: int) -> Any:
    check_square("matrix_power", input)
    if n < 0:
        return matrix_power(inv(input), -n)
    if n < 2:
        identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.device)
        return input.clone() if n else torch.zeros_like(input) + identity
    half = matrix_power(input, n // 2)
    return half @ half @ input if n % 2 else half @ half


@rule("det")
def det(input: Any = None, *, A: Any = None) -> Any:
    A = A if input is None else input
    check_square("det", A)
    k = A.shape[-1] - matrices.LARGEST_EXPANSION
    if k <= 0:
        return A.like(matrices.determinant(A.node), A.points.without(_SQUARE))
    # Constant rotations gather the smallest singular values in a corner, and only the rest of the
    # matrix is inverted: det = det(rest)·det(the corner's Schur complement).
    u, _, vh = torch.linalg.svd(A.value.nan_to_num(0, 0, 0))
    rotated = u.mT @ A @ vh.mT
    rest = rotated[..., :k, :k]
    corner = rotated[..., k:, k:] - rotated[..., k:, :k] @ solve(rest, rotated[..., :k, k:])
    sign, logarithm = _log_determinant("det", rest)
    return det(corner) * logarithm.exp() * (sign * torch.linalg.det(u @ vh).sign())
