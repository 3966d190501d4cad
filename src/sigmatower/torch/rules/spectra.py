"""Eigenvalues of symmetric matrices, and singular values. They must not repeat at a point."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sigmatower.jets import graph, spectra
from sigmatower.jets.matrices import transposed
from sigmatower.torch.jet.building import apart
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet
from sigmatower.torch.rules.matrices import SQUARE, check_square
from sigmatower.torch.rules.special import BACKWARD_PASSES, right_through

rule = Section(__name__)
_RESULTS: Any = torch.return_types


def _spectrum(
    name: str,
    build: Callable[..., tuple[graph.Node, ...]],
    matrix: Jet,
    values: Tensor,
    start: Tensor,
    vectors: bool,
) -> list[Any]:
    """`values` are those that must differ, and `start` the vectors, both for the matrix's value."""
    call, points, n = matrix.call, matrix.points, start.shape[-1]
    rounding = 8 * n * torch.finfo(values.dtype).eps * values.abs().sum(-1)[..., None, None]
    distinct = (values[..., None] - values[..., None, :]).abs() > rounding
    # torch's own decomposition has waited for the device already.
    if call.strict and call.order and not values.is_meta:
        repeated = (~distinct).sum(SQUARE) > values.shape[-1]
        if (repeated & matrix.value.isfinite().all(SQUARE)).any():
            raise NotImplementedError(
                f"{name} has no derivative where values are repeated (or a singular value is 0), "
                "as they are at one of these points; use invariants such as traces and det, move "
                "the point, or pass almost_everywhere=True to leave out the terms that couple them"
            )
    order = call.order + BACKWARD_PASSES
    constants = (call.placed(x, points, matrix.dtype).node for x in (start, distinct[..., :n, :n]))
    first, *others = (
        right_through(x, order) for x in build(matrix.node, *constants, order, vectors)
    )
    return [matrix.like(first, points.without([-1])), *map(matrix.like, others)]


def _eigh(name: str, matrix: Any, triangle: str, vectors: bool) -> list[Any]:
    check_square(name, matrix)
    values, start = torch.linalg.eigh(matrix.value.nan_to_num(0, 0, 0), triangle)
    lower = matrix if triangle.upper() == "L" else matrix.like(transposed(matrix.node))
    return _spectrum(name, spectra.eigh, lower, values, start, vectors)


rule("eigvalsh")(lambda input, UPLO="L": _eigh("eigvalsh", input, UPLO, False)[0])
rule("eigh")(lambda input, UPLO="L": _RESULTS.linalg_eigh(_eigh("eigh", input, UPLO, True)))


def _svd(name: str, matrix: Any, vectors: bool) -> list[Any]:
    apart(name, matrix, SQUARE)
    u, values, vh = torch.linalg.svd(matrix.value.nan_to_num(0, 0, 0), full_matrices=False)
    values = torch.nn.functional.pad(values, (0, 1))  # a singular value turns back at 0
    if matrix.shape[-2] >= matrix.shape[-1]:
        return _spectrum(name, spectra.svd, matrix, values, vh.mT, vectors)
    tall = matrix.like(transposed(matrix.node))
    values, *sides = _spectrum(name, spectra.svd, tall, values, u, vectors)
    return [values, *sides[::-1]]


rule("svdvals")(lambda A, *, driver=None: _svd("svdvals", A, False)[0])


@rule(torch.linalg.svd)
def svd(A: Any, full_matrices: bool = True, *, driver: Any = None) -> Any:
    values, u, v = _svd("svd", A, True)
    if full_matrices and u.shape != v.shape:
        raise NotImplementedError(
            "the extra vectors of a full svd have no derivative; pass full_matrices=False"
        )
    return _RESULTS.linalg_svd((u, values, v.mT))
