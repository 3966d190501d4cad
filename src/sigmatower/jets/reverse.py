"""The gradient of one element as a graph of its own, by reverse mode.

Channels cost a pass for each variable, and this costs two passes for all of them.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from sigmatower.jets import functions, graph
from sigmatower.jets.expressions import FIRST, substituted
from sigmatower.jets.graph import Node
from sigmatower.program.calculus import cotangents, differentiated
from sigmatower.program.programs import operands
from sigmatower.program.values import ZERO, Value, in_order, select, walk


def _moving(node: Node) -> list[Node]:
    return [arg for arg in node.active if arg.variables]


@graph.cached
def is_reversible(node: Node) -> bool:
    return all(item.op != "foreign" for item in walk([node], _moving))


@graph.cached
def gradient(node: Node, element: int) -> list[tuple[Node, Node]]:
    """Each node of variables behind this element, with the element's gradient in it."""
    seed = graph.constant(graph.places(node) == element, node.dtype)
    shares: dict[Node, list[Node]] = defaultdict(list, {node: [seed]})
    # Where a derivative may be infinite, a second pass counts the paths from the element. A part
    # with none adds nothing, but a zero that has been computed must still give NaN.
    paths: dict[Node, list[Node]] = defaultdict(list, {node: [seed]})
    found = []
    for item in reversed(walk([node], _moving)):
        total = functools.reduce(functions.add, shares.pop(item))
        reached = functools.reduce(functions.add, paths.pop(item)) if item.singular else None
        if item.op == "variable":
            found.append((item, total))
        for i, arg in enumerate(item.args):
            if arg not in _moving(item):
                continue
            if item.op == "pointwise":
                slope, count = _through(item.data[0], len(item.args), i, reached is not None)
                args = [*item.args, total, reached or total]
                shares[arg].append(_summed(slope, args, item, arg))
                paths[arg] += [_summed(count, args, item, arg)] if arg.singular else []
            else:
                shares[arg].append(_transposed(item, i, total))
                if reached and item.op != "linear":
                    paths[arg].append(_transposed(item, i, reached))
                elif reached:
                    rows = graph.reduced(reached, (-1,))
                    paths[arg].append(graph.broadcast(rows, arg.shape))
    return found


@functools.lru_cache(256)
def _through(expression: Value, count: int, i: int, masked: bool) -> tuple[Value, Value]:
    """Operand i's gradient and its paths, given those of the expression as two more operands."""
    *symbols, seed, reached = operands((0,) * (count + 2))
    paths = defaultdict(lambda: ZERO, {expression: select(reached > 0, 1, 0)})
    for value in reversed(walk([expression], differentiated)):
        for k, arg in enumerate(differentiated(value)):
            sides = (paths[value], ZERO)[:: -1 if k else 1]
            paths[arg] += select(value.args[0], *sides) if value.op == "select" else paths[value]
    (slope,) = cotangents([(expression, seed)], [symbols[i]])
    return select(paths[symbols[i]] > 0, slope, 0) if masked else slope, paths[symbols[i]]


def _summed(expression: Value, args: Sequence[Node], node: Node, arg: Node) -> Node:
    """An expression at each element of the node, summed over the copies of its argument."""
    terms = graph.broadcast(_of_those_read(expression, args, arg.dtype), node.shape)
    own = (1,) * (len(node.shape) - len(arg.shape)) + arg.shape
    copies = tuple(axis for axis, n in enumerate(own) if n == 1)
    return graph.reshape(graph.reduced(terms, copies), arg.shape)


def _of_those_read(expression: Value, args: Sequence[Node], dtype: str) -> Node:
    """`graph.evaluated`, but what the expression does not read need not be computed."""
    read = sorted(v.data[0] for v in in_order([expression]) if v.op == "operand") or [0]
    symbols = dict(zip(read, operands((0,) * len(read)), strict=True))
    renumbered = substituted(expression, [symbols.get(i, ZERO) for i in range(len(args))])
    kept = [args[i] for i in read]
    return (
        graph.cast(kept[0], dtype)
        if renumbered is FIRST
        else graph.evaluated(renumbered, kept, dtype=dtype)
    )


def _transposed(node: Node, i: int, seed: Node) -> Node:
    """What argument i of a linear primitive receives of its gradient."""
    arg = node.args[i]
    match node.op:
        case "sum":
            return graph.broadcast(seed, arg.shape)
        case "linear":
            return graph.linear(seed, node.args[1], not node.data)
        case "gather":
            places = node.data.array.ravel() - sum(other.width for other in node.args[:i])
            (copies_at,) = np.nonzero((places >= 0) & (places < arg.width))
            copies_at = copies_at[np.argsort(places[copies_at], kind="stable")]
            sources = places[copies_at]
            rank = np.arange(len(sources)) - np.searchsorted(sources, sources)
            index = np.full((arg.width, rank.max(initial=0) + 1), -1)
            index[sources, rank] = copies_at
            return graph.reshape(graph.reduced(graph.gather([seed], index), (-1,)), arg.shape)
    return seed
