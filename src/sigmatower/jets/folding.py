"""Multiply two matrices once, where one linear layer follows another at every point.

W·(V·a + h) is (W·V)·a + W·h. That saves work in a residual block that ends in a layer, in a
DeepONet, and wherever only sums, scalings and concatenations lie between two layers.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from sigmatower.jets import expressions, functions, graph
from sigmatower.jets.graph import Node
from sigmatower.program.calculus import tangents
from sigmatower.program.programs import operand, operands
from sigmatower.program.values import ZERO, Value, walk

# A plan serves many numbers of points, so a fold must pay at this few.
_POINTS = 256
#: Below this many points, large matrices cost more to multiply than they save.
FEW_POINTS = 128
# The elements of a large matrix. Networks with none have one plan for any number of points.
_LARGE = 1 << 14
# In multiplications of a fused layer: what a shared one costs on one lane, and the most that it
# costs to hand it to the framework instead.
_ONE_LANE, _HANDING_OVER = 32, 1 << 19
# The most nodes that one matrix is moved through, and the most folds. Each rebuilds the graph, so
# without a limit 300 layers in a row would take 16 s to plan.
_LONGEST_MOVE, _MOST_FOLDS = 32, 32


def folded(
    roots: Sequence[Node], channels: int, known: Mapping[Node, Node], few_points: bool
) -> tuple[tuple[Node, ...], dict[Node, Node]]:
    """The roots with every fold that saves work, and `known` by what its nodes have become."""
    roots, known, tried = list(roots), dict(known), set[Node]()
    for _ in range(_MOST_FOLDS):
        layers = (node for node in reversed(graph.in_order(roots)) if _is_layer(node))
        cost = _cost(roots, channels, {})
        for layer in itertools.filterfalse(tried.__contains__, layers):
            tried.add(layer)
            if few_points and layer.args[1].width >= _LARGE:
                continue
            new = _moved(layer.args[0], _matrix(layer), iter(range(_LONGEST_MOVE)))
            if new and _cost(roots, channels, {layer: new}) < cost:
                break
        else:
            break
        every = _replaced([*roots, *known], layer, new)
        roots, known = (
            every[: len(roots)],
            dict(zip(every[len(roots) :], known.values(), strict=True)),
        )
    return tuple(roots), known


def _replaced(roots: Sequence[Node], old: Node, new: Node) -> list[Node]:
    return graph.rebuilt(roots, lambda node, _: new if node is old else None)


def _is_fixed(node: Node) -> bool:
    return node.rows is None and not node.variables


def _is_layer(node: Node) -> bool:
    return node.op == "linear" and node.rows is not None and min(node.width, node.args[0].width) > 0


def _matrix(layer: Node) -> Node:
    """Of shape (outputs, inputs)."""
    return graph.transpose(layer.args[1], (1, 0)) if layer.data else layer.args[1]


def _cost(roots: Sequence[Node], channels: int, instead: Mapping[Node, Node]) -> int:
    total = 0
    for node in walk(roots, lambda node: (instead[node],) if node in instead else node.args):
        if node.op == "linear" and node not in instead:
            work = node.width * (node.args[0].shape[-1] + 4)  # each result is stored and added too
            if node.rows is None:
                total += work + min(_ONE_LANE * work, _HANDING_OVER)
            else:
                total += work * _POINTS * (channels if node.variables and not node.derived else 1)
    return total


def _moved(x: Node, matrix: Node, steps: Iterator[int]) -> Node | None:
    """matrix·x, with the matrix moved into the layers that x is made of. None if it meets none."""
    if x.dtype != matrix.dtype or next(steps, None) is None:
        return None
    if _is_layer(x):
        return graph.linear(x.args[0], graph.linear(matrix, x.args[1], not x.data))
    terms = _terms(x, matrix)
    moved = [_moved(arg, own, steps) for arg, own in terms]
    if not any(moved):
        return None
    shape = (*x.shape[:-1], matrix.shape[0])
    parts = [new or graph.linear(*term) for new, term in zip(moved, terms, strict=True)]
    fitted = (part if _is_fixed(part) else graph.reshape(part, shape) for part in parts)
    return functools.reduce(functions.add, fitted)


def _terms(x: Node, matrix: Node) -> list[tuple[Node, Node]]:
    """Nodes with a matrix for each, whose products add up to matrix·x; none unless x is affine."""
    if _is_fixed(x) or not all(_is_fixed(arg) or arg.rows == x.rows for arg in x.args):
        return []
    if x.op == "gather":
        return _pieces(x, matrix) if _is_vector(x) else []
    return _summands(x, matrix) if x.op == "pointwise" else []


def _is_vector(node: Node) -> bool:
    return node.shape[-1:] == (node.width,)


def _pieces(x: Node, matrix: Node) -> list[tuple[Node, Node]]:
    """An element that x leaves out may be NaN, so it gets no column, not even one of zeros."""
    index, terms = x.data.array.ravel(), []
    for arg in x.args:
        (columns,) = np.nonzero((index >= 0) & (index < arg.width))
        whole = _is_vector(arg) and np.array_equal(index[columns], range(arg.width))
        piece = arg if whole else graph.gather([arg], index[columns])
        if piece.width and piece is not x:
            terms.append((piece, graph.take(matrix, np.s_[:, columns])))
        index = index - arg.width
    return terms


def _summands(x: Node, matrix: Node) -> list[tuple[Node, Node]]:
    expression = x.data[0]
    moving = {operand(i)[0]: arg for i, arg in enumerate(x.args) if not _is_fixed(arg)}
    fixed = {operand(i)[0]: arg for i, arg in enumerate(x.args) if _is_fixed(arg)}
    degrees = expressions.degrees(expression, moving)
    if not (
        degrees <= {0, 1}
        and all((arg.shape, arg.dtype) == (x.shape, x.dtype) for arg in moving.values())
        and all(_is_vector(arg) or not arg.shape for arg in fixed.values())
    ):
        return []
    seed = operand(len(x.args))[0]

    def at_zero(value: Value, last: Node) -> Node:
        """With a zero for each moving operand, and `last` for the seed."""
        kept = dict(zip([*fixed, seed], operands((0,) * (len(fixed) + 1)), strict=True))
        symbols = [kept.get(symbol, ZERO) for symbol in operands((0,) * (len(x.args) + 1))]
        args = [graph.reshape(arg, arg.shape[-1:]) for arg in fixed.values()]
        return graph.evaluated(
            expressions.substituted(value, symbols), [*args, last], dtype=x.dtype
        )

    terms = []
    for symbol, arg in moving.items():
        (slope,) = tangents([expression], {symbol: seed})
        terms.append((arg, matrix if slope is seed else at_zero(slope, matrix)))
    if 0 in degrees:
        terms.append((at_zero(expression, graph.constant(np.zeros(x.shape[-1]), x.dtype)), matrix))
    return terms
