"""Determinants and linear systems, with a matrix on the last two axes of a node.

The front end gives P, the inverse of the matrix's value, as a constant. P·A is then so near the
identity that elimination needs no pivoting, and a constant factor changes no derivative of
log |det A| or of A⁻¹B. Both are exact identities, so gradients of every order are right too.
"""

from itertools import combinations

import numpy as np

from sigmatower.dictionary.mathematical import log
from sigmatower.jets import functions, graph, reductions
from sigmatower.jets.graph import Node, cached, pointwise, take
from sigmatower.jets.products import matmul
from sigmatower.program.values import Value, stand_in

#: Expansion by minors takes n·2ⁿ⁻¹ products.
LARGEST_EXPANSION = 6
_ALL, _FIRST, _REST = slice(None), slice(1), slice(1, None)


def _less_product(x: Value, column: Value, row: Value) -> Value:
    return x - column * row


def _eliminated(matrix: Node) -> tuple[Node, Node, Node]:
    """(the first element, the rest of its row over it, what is left of the other rows)."""
    pivot = take(matrix, (..., _FIRST, _FIRST))
    row = functions.divide(take(matrix, (..., _FIRST, _REST)), pivot)
    parts = take(matrix, (..., _REST, _REST)), take(matrix, (..., _REST, _FIRST))
    return pivot, row, pointwise(_less_product, *parts, row)


@cached
def log_determinant(matrix: Node, inverse: Node, value: Node) -> Node:
    """log |det A|, given its `value` and the `inverse` as constants."""
    matrix = matmul(inverse, matrix)
    pivots = [take(matrix, (..., _FIRST, slice(0)))] if matrix.shape[-1] else [matrix]
    while matrix.shape[-1]:
        pivot, _, matrix = _eliminated(matrix)
        pivots.append(pivot)
    total = graph.reduced(pointwise(log, graph.concatenate(tuple(pivots), -1)), (-2, -1))
    return pointwise(stand_in, value, take(total, (..., 0, 0)))


@cached
def solve(matrix: Node, inverse: Node, right: Node) -> Node:
    """A⁻¹·right, by Gauss–Jordan elimination: each finished row goes to the bottom."""
    right = matmul(inverse, right)
    matrix = graph.broadcast(matmul(inverse, matrix), (*right.shape[:-1], matrix.shape[-1]))
    both = graph.concatenate((matrix, right), -1)
    for _ in range(matrix.shape[-1]):
        _, row, others = _eliminated(both)
        both = graph.concatenate((others, row), -2)
    return both


@cached
def determinant(matrix: Node) -> Node:
    """All minors of the first k rows from those of the first k - 1.

    There is no division, so it is right where the matrix is singular.
    """
    n = matrix.shape[-1]
    if not n:
        return take(reductions.product(graph.reduced(matrix, (-2,)), -1), (..., 0, 0))
    minors = take(matrix, (..., 0, _ALL))
    for k in range(2, n + 1):
        smaller = {columns: i for i, columns in enumerate(combinations(range(n), k - 1))}
        larger = list(combinations(range(n), k))
        rest = np.array([[smaller[c[:i] + c[i + 1 :]] for i in range(k)] for c in larger])
        signs = graph.constant([(-1) ** (k - 1 - i) for i in range(k)], matrix.dtype)
        factors = take(matrix, (..., k - 1, np.array(larger))), take(minors, (..., rest)), signs
        minors = take(
            graph.reduced(pointwise(lambda a, b, c: c * a * b, *factors), (-1,)), (..., 0)
        )
    return take(minors, (..., 0))
