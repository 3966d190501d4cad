"""Determinants, inverses, factors and the exponential of a matrix at each point."""

from typing import Any

import torch
from torch import Tensor

from sigmatower.backends.torch import onnx
from sigmatower.jets import matrices
from sigmatower.torch.jet.building import apart, elementwise
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet
from sigmatower.torch.rules.special import BACKWARD_PASSES

rule = Section(__name__)
SQUARE = -2, -1
_RESULTS: Any = torch.return_types


def check_square(name: str, matrix: Any) -> None:
    apart(name, matrix, SQUARE)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise RuntimeError(f"{name} needs square matrices, got shape {tuple(matrix.shape)}")


def _inverse(value: Tensor, check: bool) -> Any:
    if torch.onnx.is_in_onnx_export():
        return onnx.inverted(value)[0]
    return torch.linalg.inv_ex(value, check_errors=check).inverse


def _log_determinant(name: str, matrix: Jet) -> tuple[Tensor, Any]:
    check_square(name, matrix)
    value, points = matrix.value, matrix.points.without(SQUARE)
    if torch.onnx.is_in_onnx_export():
        inverted, sign, logarithm = onnx.inverted(value)
    else:
        inverted, (sign, logarithm) = _inverse(value, False), torch.linalg.slogdet(value)
    inverse = matrix.call.placed(inverted, matrix.points).node
    node = matrices.log_determinant(
        matrix.node, inverse, matrix.call.placed(logarithm, points).node
    )
    return sign, matrix.like(node, points)


rule("slogdet")(lambda input: _RESULTS.linalg_slogdet(_log_determinant("slogdet", input)))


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
        return _inverse(A, True) @ B
    if B.shape[-2] != A.shape[-1]:
        raise RuntimeError(f"{name} got shapes {tuple(A.shape)} and {tuple(B.shape)}")
    # A singular matrix is an error where that can be seen without waiting for a device.
    constant = A.call.placed(_inverse(A.value, A.is_cpu), A.points).node
    return elementwise(name, lambda _, b: matrices.solve(A.node, constant, b), A[..., :1], B)


@rule("inv", "inverse")
def inv(A: Any) -> Any:
    check_square("inv", A)
    identity = torch.eye(A.shape[-1], dtype=A.dtype, device=A.device)
    return solve(A, identity[(None,) * (A.ndim - 2)], name="inv")


@rule("inv_ex")
def inv_ex(A: Any, *, check_errors: bool = False) -> Any:
    return _RESULTS.linalg_inv_ex((inv(A), torch.linalg.inv_ex(A.value).info))


@rule("solve_triangular")
def solve_triangular(
    A: Any, B: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    name = "solve_triangular"
    check_square(name, A)
    if not left:
        return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    apart(name, B, [-2])
    if B.shape[-2:-1] != A.shape[-1:]:
        raise RuntimeError(f"{name} got shapes {tuple(A.shape)} and {tuple(B.shape)}")
    identity = torch.eye(A.shape[-1], dtype=A.dtype, device=A.device)
    if type(A) is not Jet:
        inverse = torch.linalg.solve_triangular(
            A, identity, upper=upper, unitriangular=unitriangular
        )
        return inverse @ B
    if upper:  # elimination is substitution for a lower triangle
        return solve_triangular(
            A.flip(SQUARE), B.flip(-2), upper=False, unitriangular=unitriangular
        ).flip(-2)
    lower: Any = A.tril(-1) + identity if unitriangular else A.tril()
    return elementwise(name, lambda _, b: matrices.solve_in_order(lower.node, b), A[..., :1], B)


@rule("cholesky_solve")
def cholesky_solve(input: Any, input2: Any, upper: bool = False) -> Any:
    lower, triangular = input2.mT if upper else input2, torch.linalg.solve_triangular
    return triangular(lower.mT, triangular(lower, input, upper=False), upper=True)


@rule("cholesky_inverse")
def cholesky_inverse(input: Any, upper: bool = False) -> Any:
    identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.device)
    return cholesky_solve(identity, input, upper)


@rule("cholesky")
def cholesky(input: Any, upper: bool = False, *, check: bool = True) -> Any:
    """A matrix that is not positive definite is an error on the CPU, and elsewhere gives NaN."""
    check_square("cholesky", input)
    if check and input.is_cpu:
        torch.linalg.cholesky(input.value, upper=upper)
    factor = input.like(matrices.cholesky(matrices.transposed(input.node) if upper else input.node))
    return factor.mT if upper else factor


@rule("cholesky_ex")
def cholesky_ex(input: Any, *, upper: bool = False, check_errors: bool = False) -> Any:
    _, info = torch.linalg.cholesky_ex(input.value, upper=upper, check_errors=check_errors)
    return _RESULTS.linalg_cholesky_ex((cholesky(input, upper, check=False), info))


@rule("matrix_exp")
def matrix_exp(input: Any) -> Any:
    """The number of squarings depends on the values, so the host reads it, as in torch."""
    check_square("matrix_exp", input)
    if not input.shape[-1]:
        return input.clone()
    norms = input.value.abs().sum(-1, True).amax(-2, True)
    halvings = norms.log2().ceil().nan_to_num(0, 0, 0).clamp_min(0)
    # In steps of two, so that a norm which drifts in training seldom needs a new kernel.
    most = 0 if input.is_meta or not input.numel() else (int(halvings.max()) + 1) // 2 * 2
    node, order = input.call.placed(halvings, input.points).node, input.call.order + BACKWARD_PASSES
    return input.like(matrices.exponential(input.node, node, most, order))


@rule("det")
def det(A: Any) -> Any:
    check_square("det", A)
    k = A.shape[-1] - matrices.LARGEST_EXPANSION
    if k <= 0:
        return A.like(matrices.determinant(A.node), A.points.without(SQUARE))
    # Constant rotations gather the smallest singular values in a corner, and only the rest of the
    # matrix is inverted: det = det(rest)·det(the corner's Schur complement).
    u, _, vh = torch.linalg.svd(A.value.nan_to_num(0, 0, 0))
    rotated = u.mT @ A @ vh.mT
    rest = rotated[..., :k, :k]
    corner = rotated[..., k:, k:] - rotated[..., k:, :k] @ solve(rest, rotated[..., :k, k:])
    sign, logarithm = _log_determinant("det", rest)
    return det(corner) * logarithm.exp() * (sign * torch.linalg.det(u @ vh).sign())
