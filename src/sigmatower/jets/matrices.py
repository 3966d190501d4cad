"""Determinants, linear systems and other functions of a matrix on the last two axes of a node.

The front end gives P, the inverse of the matrix's value, as a constant. P·A is then so near the
identity that elimination needs no pivoting, and a constant factor changes no derivative of
log |det A| or of A⁻¹B. Both are exact identities, so gradients of every order are right too.
"""

import math
import operator
from itertools import combinations

import numpy as np

from sigmatower.formulas.mathematical import log
from sigmatower.jets import functions, graph, reductions
from sigmatower.jets.graph import Node, cached, pointwise, take
from sigmatower.jets.products import matmul
from sigmatower.program.values import ZERO, Value, stand_in

#: Expansion by minors takes n·2ⁿ⁻¹ products.
LARGEST_EXPANSION = 6
# Of the exponential's series, for the first that is left out to be below rounding.
_TERMS = {"float32": 11, "float64": 19}
_ALL, _FIRST, _REST = slice(None), slice(1), slice(1, None)


def transposed(matrix: Node) -> Node:
    return graph.gather([matrix], graph.places(matrix).swapaxes(-2, -1))


def diagonal(matrix: Node) -> Node:
    return graph.gather([matrix], graph.places(matrix).diagonal(0, -2, -1))


def identity(like: Node) -> Node:
    return graph.constant(np.eye(like.shape[-1]), like.dtype)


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
    """A⁻¹·right."""
    return solve_in_order(matmul(inverse, matrix), matmul(inverse, right))


@cached
def solve_in_order(matrix: Node, right: Node) -> Node:
    """By Gauss–Jordan elimination with no pivoting: each finished row goes to the bottom."""
    batch = np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    matrix, right = (graph.broadcast(x, (*batch, *x.shape[-2:])) for x in (matrix, right))
    both = graph.concatenate((matrix, right), -1)
    for _ in range(matrix.shape[-1]):
        _, row, others = _eliminated(both)
        both = graph.concatenate((others, row), -2)
    return both


@cached
def cholesky(matrix: Node) -> Node:
    """The lower factor, from the lower triangle: one column at a time."""
    n, columns = matrix.shape[-1], []
    for k in range(n):
        root = functions.raised(take(matrix, (..., _FIRST, _FIRST)), -0.5)
        column = pointwise(operator.mul, take(matrix, (..., _FIRST)), root)
        below = take(column, (..., _REST, _ALL))
        matrix = pointwise(
            _less_product, take(matrix, (..., _REST, _REST)), below, transposed(below)
        )
        above = [(0, 0)] * (len(column.shape) - 2) + [(k, 0), (0, 0)]
        columns.append(
            graph.gather([column], np.pad(graph.places(column), above, constant_values=-1))
        )
    return graph.concatenate(tuple(columns), -1) if n else matrix


@cached
def exponential(matrix: Node, halvings: Node, most: int, order: int) -> Node:
    """exp A = exp(A/2ˢ) squared s times, where s = `halvings` brings the norm of A below 1.

    The series loses a term to each of `order` derivatives. It is summed in blocks of four terms,
    which takes one product a block.
    """
    steps = [functions.subtract(halvings, graph.constant(k, matrix.dtype)) for k in range(most)]
    scale = graph.constant(1, matrix.dtype)
    for more in steps:
        scale = pointwise(lambda more, s: functions.choose(more, 0.5 * s, s), more, scale)
    matrix = functions.multiply(matrix, scale)
    square = matmul(matrix, matrix)
    powers = identity(matrix), matrix, square, matmul(square, matrix)
    fourth, total = matmul(square, square), None
    for first in reversed(range(0, _TERMS[matrix.dtype] + order, 4)):
        factors = (graph.constant(1 / math.factorial(first + k), matrix.dtype) for k in range(4))
        block = pointwise(_block, *powers, *factors)
        total = block if total is None else functions.add(block, matmul(fourth, total))
    assert total is not None
    for more in steps:
        total = pointwise(functions.choose, more, matmul(total, total), total)
    return total


def _block(*terms: Value) -> Value:
    return sum(map(operator.mul, terms[3::-1], terms[:3:-1]), ZERO)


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
