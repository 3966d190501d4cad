"""Functions along axes of a node. The axes count from the end, and keep a length of 1."""

import math
import operator
from collections.abc import Callable

import numpy as np

from sigmatower.formulas.mathematical import exp, log1p
from sigmatower.jets import functions, graph
from sigmatower.jets.expressions import still
from sigmatower.jets.functions import choose, multiply, raised
from sigmatower.jets.graph import Node, cached, pointwise, reduced
from sigmatower.kernels.layout import Shape
from sigmatower.program.values import Value, equal, keep_nan, select


def count(x: Node, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


@cached
def mean(x: Node, axes: Shape, less: float = 0) -> Node:
    """The sum over `less` fewer than the number of terms."""
    terms = graph.constant(max(count(x, axes) - less, 0), x.dtype)
    return functions.divide(reduced(x, axes), terms)


@cached
def standardised(x: Node, axes: Shape, eps: Node, centre: bool = True) -> Node:
    """x less its mean if `centre`, over the root of its mean square plus `eps`."""
    x = functions.subtract(x, mean(x, axes)) if centre else x
    return multiply(x, raised(functions.add(mean(raised(x, 2), axes), eps), -0.5))


@cached
def extreme(name: str, x: Node, axes: Shape, sign: int = 1) -> Node:
    """The largest, or for a sign of -1 the smallest. Ties share the derivative evenly."""
    signed = x if sign > 0 else functions.negative(x)
    chosen = pointwise(_is_chosen, signed, reduced(signed, axes, "max"))
    total = reduced(pointwise(lambda chosen, x: select(chosen > 0, x, 0), chosen, x), axes)
    return graph.with_kinks(
        functions.divide(total, reduced(chosen, axes)), functions.kink(name, 1, x)
    )


def _is_chosen(x: Value, largest: Value) -> Value:
    return select(equal(x, largest) | ~equal(x, x), 1, 0)


def _top(x: Node, axes: Shape) -> Node:
    """1 at the last of the largest elements, and 0 elsewhere."""
    own = [n if axis - len(x.shape) in axes else 1 for axis, n in enumerate(x.shape)]
    place = graph.constant(np.arange(math.prod(own)).reshape(own), x.dtype)
    tied = pointwise(_is_chosen, x, reduced(x, axes, "max"))
    last = reduced(
        pointwise(lambda tied, place: choose(tied, place, -place - 1), tied, place), axes, "max"
    )
    return pointwise(_is_chosen, place, last)


@cached
def normalised(x: Node, axes: Shape, eps: Node) -> Node:
    """x over its length, or over `eps` if that is more.

    It is divided by its largest element first, whose own term is then ±1 in every derivative. So
    nothing cancels where that one is far above the rest, and no square overflows.
    """
    if not count(x, axes):
        return x
    top = _top(pointwise(lambda x: still(abs(x)), x), axes)
    largest = reduced(pointwise(lambda top, x: select(top > 0, x * _sign(x), 0), top, x), axes)
    over = pointwise(lambda m: 1 / select(m > 0, m, 1), largest)
    scaled = pointwise(lambda top, x, over: choose(top, _sign(x), x * over), top, x, over)
    factor = raised(reduced(raised(scaled, 2), axes), -0.5)
    return pointwise(_unless_short, x, scaled, factor, largest, eps)


def _sign(x: Value) -> Value:
    return select(x < 0, -1, 1)


def _unless_short(x: Value, scaled: Value, factor: Value, largest: Value, eps: Value) -> Value:
    return select(largest <= eps * factor, x / eps, keep_nan(largest, scaled * factor))


@cached
def _from_largest(x: Node, axes: Shape) -> tuple[Node, Node, Node, Node]:
    """(the largest element, x less that, the exponentials of these, their sum but for the largest).

    The whole jet of the largest is taken away, and not only its value. Then its own term is exactly
    1, and the others are as small as they should be in every derivative: nothing cancels.
    """
    top = _top(x, axes)
    largest = reduced(pointwise(lambda top, x: select(top > 0, x, 0), top, x), axes)
    below = pointwise(_less_largest, top, x, largest)
    weights = pointwise(exp, below)
    rest = reduced(pointwise(lambda top, w: select(top > 0, 0, w), top, weights), axes)
    return largest, below, weights, rest


def _less_largest(top: Value, x: Value, largest: Value) -> Value:
    infinite = equal(x, largest) & equal(abs(x), math.inf)
    return select((top > 0) | infinite, 0, x - largest)


def _unless_infinite(y: Value, largest: Value) -> Value:
    return select(abs(largest) < math.inf, y, math.nan)


@cached
def logsumexp(x: Node, axes: Shape) -> Node:
    if not count(x, axes):
        return pointwise(lambda total: total - math.inf, reduced(x, axes))
    largest, _, _, rest = _from_largest(x, axes)
    return functions.add(largest, pointwise(log1p, rest))


@cached
def softmax(x: Node, axes: Shape) -> Node:
    largest, _, weights, rest = _from_largest(x, axes)
    return multiply(
        weights, pointwise(lambda r, m: _unless_infinite(1 / (1 + r), m), rest, largest)
    )


@cached
def log_softmax(x: Node, axes: Shape) -> Node:
    largest, below, _, rest = _from_largest(x, axes)
    total = pointwise(lambda r, m: _unless_infinite(log1p(r), m), rest, largest)
    return pointwise(operator.sub, below, total)


def along(x: Node, axis: int, part: slice) -> Node:
    return graph.take(x, (..., part, *[slice(None)] * (-1 - axis)))


@cached
def product(x: Node, axis: int) -> Node:
    """By halves and with no division, so it is right where a factor is zero."""
    if not x.shape[axis]:
        return pointwise(lambda total: total + 1, reduced(x, (axis,)))
    while half := x.shape[axis] // 2:
        pairs = multiply(along(x, axis, slice(half)), along(x, axis, slice(half, 2 * half)))
        x = graph.concatenate((pairs, along(x, axis, slice(2 * half, None))), axis)
    return x


@cached
def scan(combine: Callable[[Value, Value], Value], x: Node, axis: int) -> Node:
    """The running sum, product or the like. Each pass doubles the terms in every element."""
    done = 1
    while done < x.shape[axis]:
        pairs = pointwise(combine, along(x, axis, slice(-done)), along(x, axis, slice(done, None)))
        x, done = graph.concatenate((along(x, axis, slice(done)), pairs), axis), 2 * done
    return x
