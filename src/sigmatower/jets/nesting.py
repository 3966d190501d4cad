"""Derivatives of nodes, and of expressions that hold derivatives already.

A node with no derivative behind it is differentiated by carrying channels through it, and that is
left to the planner. An expression in derivatives is differentiated here, by the chain rule, which
only asks for higher derivatives of the same nodes. So there are never jets of jets.
"""

import functools
from collections.abc import Sequence

import numpy as np

from sigmatower.algebra.operators import Monomial, Terms
from sigmatower.jets import functions, graph, kinks
from sigmatower.jets.graph import Node, cached
from sigmatower.program.calculus import tangents
from sigmatower.program.programs import operands
from sigmatower.program.values import ZERO, walk

Shifted = dict[Node, Node]


@cached
def differentiate(node: Node, polynomials: tuple[Terms, ...], strict: bool = True) -> Node:
    """Each polynomial in the partial derivatives applied to the node, along a new last axis.

    Unless `strict`, Dirac terms are left out where they would be an error.
    """
    left = kinks.left(node.kinks, polynomials, strict)
    if not node.derived:
        return graph.with_kinks(graph.derivative(node, polynomials), left)
    columns = []
    for polynomial in polynomials:
        terms = [_scaled(_partial(node, monomial), c) for monomial, c in polynomial]
        total = functools.reduce(functions.add, terms) if terms else _zero(node)
        columns.append(graph.reshape(total, (*node.shape, 1)))
    return graph.with_kinks(graph.concatenate(tuple(columns), -1), left)


def _scaled(node: Node, factor: float) -> Node:
    return node if factor == 1 else functions.multiply(graph.constant(factor, node.dtype), node)


def _zero(node: Node) -> Node:
    return graph.gather([node], np.full(node.shape, -1))


@cached
def _partial(node: Node, monomial: Monomial) -> Node:
    if not monomial:
        return node
    node, v = _partial(node, monomial[:-1]), monomial[-1]

    def moving(node: Node) -> list[Node]:
        args = () if node.op == "derivative" else node.active
        return [arg for arg in args if arg.variables >> v & 1]

    found: Shifted = {}
    for item in walk([node] if node.variables >> v & 1 else [], moving):
        found[item] = _tangent(item, found, v)
    return found.get(node) or _zero(node)


def _tangent(node: Node, found: Shifted, v: int) -> Node:
    """The derivative of one derived node in variable v, given those of its arguments."""
    if node.op == "derivative":
        raised = (tuple((tuple(sorted((*m, v))), c) for m, c in terms) for terms in node.data)
        return graph.derivative(node.args[0], tuple(raised))
    if node.op == "pointwise":
        moved = [i for i, arg in enumerate(node.args) if arg in found]
        symbols = operands((0,) * (len(node.args) + len(moved)))
        seeds = {symbols[i]: symbols[len(node.args) + k] for k, i in enumerate(moved)}
        (slope,) = tangents([node.data[0]], seeds)
        args = *node.args, *(found[node.args[i]] for i in moved)
        return _zero(node) if slope is ZERO else graph.evaluated(slope, args, dtype=node.dtype)
    # Everything else is linear, but for a weight, which is a constant.
    args = tuple(found.get(arg) or _zero(arg) for arg in node.args)
    if node.op == "variable":
        return functions.add(args[0], graph.constant(node.data.array == v, node.dtype))
    return graph.with_args(node, (args[0], node.args[1]) if node.op == "linear" else args)


@cached
def identified(results: tuple[Node, ...], inner: tuple[Node, ...]) -> Sequence[Node]:
    """The results of a nested call, in the outer call's variables if they can be.

    The `inner` variables are new ones, added to the points that the nested call was given. Where
    those points are outer variables that the results see in no other way, the two are the same, and
    the calls share their channels and their work.
    """
    if any(x.op != "variable" or x.args[0].op != "variable" for x in inner):
        return results
    pairs = (zip(x.data.array.flat, x.args[0].data.array.flat, strict=True) for x in inner)
    links = {(int(new), int(old)) for pair in pairs for new, old in pair}
    outer = dict(links)
    taken = set(outer.values())

    def is_inner(node: Node) -> bool:
        return node.op == "variable" and not outer.keys().isdisjoint(node.data.array.flat)

    nodes = walk(results, lambda node: () if is_inner(node) else node.args)
    seen = (v for n in nodes if n.op == "variable" for v in n.data.array.ravel().tolist())
    if not len(taken) == len(outer) == len(links) or -1 in taken or not taken.isdisjoint(seen):
        return results
    # A copy of inner variables may also hold outer ones, which then lie under it.
    for node in filter(is_inner, nodes):
        if node.args[0].op != "variable" or not set(node.data.array.flat) <= {-1, *outer}:
            return results

    def bits(variables: int) -> int:
        return sum(
            {1 << outer.get(v, v) for v in range(variables.bit_length()) if variables >> v & 1}
        )

    def change(node: Node, args: tuple[Node, ...]) -> Node | None:
        if is_inner(node):
            return args[0]
        if node.op == "derivative":
            polynomials = (
                tuple((tuple(sorted(outer.get(v, v) for v in m)), c) for m, c in terms)
                for terms in node.data
            )
            return graph.derivative(args[0], tuple(polynomials))
        if node.op == "pointwise" and node.data[1]:
            at = dict(zip(node.args, args, strict=True))
            own = (
                k._replace(variables=bits(k.variables), at=at.get(k.at, k.at)) for k in node.data[1]
            )
            return graph.evaluated(node.data[0], args, tuple(own), node.dtype)
        return None

    return graph.rebuilt(results, change)


@cached
def marked(at: Node, first: int, count: int) -> Node:
    """`at` holds several points of `count` elements. Give each a variable, numbered from `first`.

    The points of a nested call that lie within one outer point move together, which is right only
    if they do not mix. These variables are never differentiated in, and only tell `mixes` of that.
    """
    numbers = graph.Table.of(first + graph.places(at) // count)
    return graph.make("variable", (at,), at.shape, at.dtype, numbers)


def mixes(node: Node, first: int, points: int) -> bool:
    """Whether an element depends on more than one of the `marked` points."""
    return any(
        (bits >> first & ~(-1 << points)).bit_count() > 1 for bits in set(node.dependence.flat)
    )
