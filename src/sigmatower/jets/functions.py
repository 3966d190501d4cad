"""Pointwise functions of nodes: arithmetic, the dictionary's formulas, and choices."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sigmatower.dictionary import classical, mathematical, piecewise, proximal, smooth
from sigmatower.jets import graph, kinks
from sigmatower.jets.expressions import FIRST, SECOND, still
from sigmatower.jets.graph import Node, cached, evaluated, pointwise
from sigmatower.jets.kinks import Kink
from sigmatower.program.formula import Formula
from sigmatower.program.programs import operands
from sigmatower.program.recipes import recipe
from sigmatower.program.values import (
    Scalar,
    Value,
    as_value,
    at_least,
    copysign,
    equal,
    select,
    sqrt,
    stand_in,
)

# The formulas whose only kink is at 0, where they are 0.
_KINKED_AT_ZERO = {classical.relu, piecewise.abs_, piecewise.leaky_relu, piecewise.softsign}
# Whole and half powers up to this one become products.
_HIGHEST_BAKED_POWER = 8
# Operations that may lie between a root and its even power.
_DEEPEST_ROOT = 6


@cached
def call(formula: Formula, n: int, z: Node, *parameters: Node, name: str = "") -> Node:
    """Order n of a formula, with its kink if it has one."""
    first, *others = operands((0,) * (1 + len(parameters)))
    own: tuple[Kink, ...] = ()
    if formula.max_order is not None:
        kink = Kink(name or formula.name, z.variables, formula.max_order - n, taken=n)
        at_zero = formula in _KINKED_AT_ZERO and not n
        own = (kink._replace(vanishing=1, at=z) if at_zero else kink,)
    return evaluated(formula(first, n, *others), (z, *parameters), own)


@cached
def almost_everywhere(formula: Formula, n: int, *args: Node) -> Node:
    """`call`, for a caller who has asked to leave its Dirac terms out."""
    return evaluated(call(formula, n, *args).data[0], args)


@cached
def kinked(name: str, order: int, function: Callable[..., Scalar], *args: Node) -> Node:
    """`pointwise`, for a function whose derivatives past this order hold Dirac terms."""
    return graph.with_kinks(pointwise(function, *args), kink(name, order, *args))


def kink(name: str, order: int, *args: Node) -> tuple[Kink, ...]:
    """What `graph.with_kinks` takes, for a value that has a kink as these arguments move."""
    return kinks.merged(Kink(name, arg.variables, order) for arg in args)


@cached
def rectified(name: str, z: Node, sign: int, share: float) -> Node:
    """The larger of z and 0, or for a sign of -1 the smaller. At 0 it has this share of z."""
    tie = share * FIRST
    own = Kink(name, z.variables, 1, 1, z)
    return evaluated(select(sign * FIRST < 0, 0, select(equal(FIRST, 0), tie, FIRST)), [z], (own,))


def choose(mask: Value, yes: Value, no: Value) -> Value:
    return select(mask > 0, yes, no)


def larger(a: Value, b: Value) -> Value:
    """A tie takes half of each, as the frameworks' own derivatives do. So a NaN stays."""
    return select(a > b, a, select(b > a, b, 0.5 * a + 0.5 * b))


def smaller(a: Value, b: Value) -> Value:
    return select(a < b, a, select(b < a, b, 0.5 * a + 0.5 * b))


def atan2(y: Value, x: Value) -> Value:
    """The arctangent of the smaller over the larger, plus a multiple of π/2."""
    flat = abs(y) <= abs(x)
    angle = proximal.arctan(select(flat, y, -x) / select(flat, x, y))
    turn = select(flat, select(copysign(1, x) < 0, math.pi, 0), math.pi / 2)
    return stand_in(select(flat & equal(x, 0), 0, angle) + copysign(turn, y), angle)


def logaddexp(a: Value, b: Value) -> Value:
    high, low = select(a > b, a, b), select(a > b, b, a)
    infinite = equal(a, b) & equal(abs(a), math.inf)
    return high + smooth.softplus(select(infinite, 0, low - high))


@cached
def hypot(a: Node, b: Node) -> Node:
    """Scaled by the larger, held still, so that no square overflows."""

    def size(a: Value, b: Value) -> Value:
        high = at_least(abs(a), abs(b))
        return still(select((high > 0) & (high < math.inf), high, 1))

    scale = pointwise(size, a, b)
    squares = pointwise(lambda a, b, s: (a / s) ** 2 + (b / s) ** 2, a, b, scale)
    return multiply(scale, raised(squares, 0.5))


def add(a: Node, b: Node) -> Node:
    return pointwise(operator.add, a, b)


def negative(z: Node) -> Node:
    return pointwise(operator.neg, z)


@cached
def subtract(a: Node, b: Node) -> Node:
    """An element less itself is a constant zero, so a particle's distance to itself is too."""
    difference = pointwise(operator.sub, a, b)
    (left, here), (right, there) = map(_copied, (a, b))
    if left == right and a is not b and (same := here == there).any():
        return graph.gather([difference], np.where(same, -1, graph.places(difference)))
    return difference


def _copied(node: Node) -> tuple[object, np.ndarray]:
    """`graph.origin`, which also sees through variables. Equal elements have equal numbers."""
    if node.op != "variable":
        return graph.origin(node)
    sources, places = graph.origin(node.args[0])
    return (node.op, sources), places + 1j * node.data.array


@cached
def multiply(a: Node, b: Node) -> Node:
    left, right = _as_root(a), _as_root(b)
    both = left.times(right) if left and right and left.base is right.base else None
    return (both and _without_root(both, bool(a.kinks or b.kinks))) or pointwise(operator.mul, a, b)


def divide(a: Node, b: Node) -> Node:
    return pointwise(operator.truediv, a, b)


@recipe
def half_power(halves: int) -> Formula:
    """Each order as its own power of √z, so that those which are finite at 0 come out so."""

    def expand(z: Value, n: int) -> Value:
        return math.prod(halves / 2 - k for k in range(n)) * sqrt(z) ** (halves - 2 * n)

    return Formula("pow", expand, exponent=halves / 2)


def is_baked(z: Node, p: float) -> bool:
    """Whether zᵖ needs `raised`. Any other exponent should be a run-time argument of `power`."""
    usual = abs(p) <= _HIGHEST_BAKED_POWER and p % 0.5 == 0
    return usual or (p > 0 and (p % 2 == 0 or any(kink.vanishing for kink in z.kinks)))


def power(z: Node, p: Node) -> Node:
    return call(mathematical.power, 0, z, p)


@cached
def raised(z: Node, p: float) -> Node:
    """zᵖ. A power of a distance is as smooth as it should be, since the root is never taken."""
    if p % 1 == 0 and p > 1 and (root := _as_root(z)):
        whole = _Root(root.base, root.p * p, root.factor and raised(root.factor, p))
        if direct := _without_root(whole, bool(z.kinks)):
            return direct
    return evaluated(_power(p), [z])


def _power(p: float) -> Value:
    if p % 0.5 or abs(p) > 64:
        return mathematical.power(FIRST, 0, p)
    if p % 1:
        return half_power(int(2 * p))(FIRST) if p > 1 else sqrt(FIRST) ** int(2 * p)
    return as_value(FIRST ** int(p))


class _Root(NamedTuple):
    """factor·baseᵖ, for a base that must not be negative."""

    base: Node
    p: float
    factor: Node | None = None

    def times(self, other: "_Root") -> "_Root":
        return _Root(self.base, self.p + other.p, _times(self.factor, other.factor))


def _without_root(root: _Root, has_kinks: bool) -> Node | None:
    """The same as a power of the base, if that is smoother. An odd power of |z| keeps its kink."""
    if root.p < 1 or (root.p % 1 and has_kinks):
        return None
    base = root.base if root.p % 1 else pointwise(_radicand, root.base)
    return _times(root.factor, evaluated(_power(root.p), [base]) if root.p > 1 else base)


def _radicand(s: Value) -> Value:
    return s * select(s < 0, math.nan, 1)


def _times(a: Node | None, b: Node | None) -> Node | None:
    return multiply(a, b) if a and b else a or b


def _as_root(z: Node, depth: int = _DEEPEST_ROOT) -> _Root | None:
    """z as a multiple of a square root or an absolute value, or of an odd power of one."""
    if not depth or not (z.singular or z.kinks) or z.op not in ("pointwise", "gather"):
        return None
    roots = [_as_root(arg, depth - 1) for arg in z.args]
    if z.op == "gather":
        return _gathered_root(z, roots)
    expression, (first, *others) = z.data[0], z.args
    if expression is piecewise.abs_(FIRST):
        return _Root(raised(first, 2), 0.5)
    if expression.args[:1] == (FIRST,) and (p := kinks.exponent(expression)) and p % 1 == 0.5:
        return _Root(first, p)
    if expression is _radicand(FIRST):
        return _Root(first, 1)
    if expression is FIRST * SECOND and any(roots):
        if roots[0] and roots[1] and roots[0].base is roots[1].base:
            return roots[0].times(roots[1])
        root, other = (roots[0], others[0]) if roots[0] else (roots[1], first)
        return root and root._replace(factor=_times(root.factor, other))
    if root := roots[0]:
        if expression is FIRST / SECOND:
            return root._replace(factor=_times(root.factor, raised(others[0], -1)))
        if expression is FIRST and not z.data[1]:  # a cast
            return root._replace(base=graph.cast(root.base, z.dtype))
        if expression is -FIRST:
            return root._replace(factor=_times(root.factor, graph.constant(-1, z.dtype)))
        if expression is _power(3):  # of an absolute value
            return _Root(root.base, 3 * root.p, root.factor and raised(root.factor, 3))
    return None


def _gathered_root(z: Node, roots: list[_Root | None]) -> _Root | None:
    found = [root for root in roots if root and root.p == (roots[0] or root).p > 0]
    if len(found) < len(roots):
        return None

    def alike(nodes: list[Node]) -> Node:
        pairs = zip(nodes, z.args, strict=True)
        whole = (graph.broadcast(graph.cast(node, z.dtype), arg.shape) for node, arg in pairs)
        return graph.with_args(z, tuple(whole))

    factors = [root.factor or graph.constant(1, z.dtype) for root in found]
    factor = alike(factors) if any(root.factor for root in found) else None
    return _Root(alike([root.base for root in found]), found[0].p, factor)
