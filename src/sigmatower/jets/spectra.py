"""Eigenvalues and singular values of a matrix on the last two axes of a node.

The front end gives the vectors of the matrix's value as constants. Each step of Ogita and Aishima's
refinement then doubles the order through which they are right. It divides by the gaps between the
values, so `distinct` is positive at (i, j) where values i and j differ.
"""

import numpy as np

from sigmatower.jets import functions, graph
from sigmatower.jets.graph import Node, cached, pointwise, take
from sigmatower.jets.matrices import diagonal, identity, transposed
from sigmatower.jets.products import matmul
from sigmatower.program.values import Value, select


def _correction(s: Value, g: Value, one: Value, row: Value, column: Value, apart: Value) -> Value:
    return select(apart > 0, (s - column * g) / select(apart > 0, column - row, 1), 0.5 * (one - g))


def _refined(matrix: Node, distinct: Node, order: int, vectors: bool) -> tuple[Node, Node]:
    """The values and vectors of a nearly diagonal matrix. The values are always a step ahead."""
    x = gram = one = identity(matrix)
    rotated, values = matrix, diagonal(matrix)
    for step in range(order.bit_length() - (not vectors)):
        row, column = take(values, (..., None)), take(values, (..., None, slice(None)))
        change = pointwise(_correction, rotated, gram, one, row, column, distinct)
        x = functions.add(x, matmul(x, change) if step else change)
        gram, rotated = matmul(transposed(x), x), matmul(transposed(x), matmul(matrix, x))
        values = functions.divide(diagonal(rotated), diagonal(gram))
    return values, x


@cached
def eigh(matrix: Node, start: Node, distinct: Node, order: int, vectors: bool) -> tuple[Node, ...]:
    """(values,) or (values, vectors), right through this order. It reads the lower triangle."""
    places = graph.places(matrix)
    lower = np.tri(matrix.shape[-1], dtype=bool)
    matrix = graph.gather([matrix], np.where(lower, places, places.swapaxes(-2, -1)))
    values, x = _refined(matmul(transposed(start), matmul(matrix, start)), distinct, order, vectors)
    return (values, matmul(start, x)) if vectors else (values,)


@cached
def svd(matrix: Node, start: Node, distinct: Node, order: int, vectors: bool) -> tuple[Node, ...]:
    """(S,) or (S, U, V) of a tall matrix. Squaring loses nothing once it has been rotated."""
    rotated = matmul(matrix, start)
    squares, x = _refined(matmul(transposed(rotated), rotated), distinct, order, vectors)
    values = functions.raised(squares, 0.5)
    if not vectors:
        return (values,)
    left = functions.divide(matmul(rotated, x), take(values, (..., None, slice(None))))
    return values, left, matmul(start, x)
