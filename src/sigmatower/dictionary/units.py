"""Multi-bias units as formulas, made from the formula of their base."""

import functools
import itertools
import math
from collections.abc import Sequence

from sigmatower.program.formula import Formula
from sigmatower.program.recipes import recipe
from sigmatower.program.values import (
    ONE,
    ZERO,
    Value,
    at_least,
    at_most,
    by_precision,
    constant,
    equal,
    node,
    select,
    stand_in,
)

#: Biases count as a stencil within this share of its spacing, and of 1 + |centre|. The second is
#: 256 roundings in float32, and far less than a step of an optimiser.
SPACING_SLACK, CENTRE_SLACK = 2.0**-4, 2.0**-15


def _biased(z: Value, bias: Value) -> Value:
    """z + bias. A zero bias is added as -0, the one number that leaves both zeros as they are."""
    return node("add", z, -node("add", -bias, 0.0))


@recipe
def biased(base: Formula, order: int) -> Formula:
    """σ⁽ᵒʳᵈᵉʳ⁾(z + b), with parameters (b, *the base's)."""

    def expand(z: Value, n: int, bias: Value, *parameters: Value) -> Value:
        return base(_biased(z, bias), n + order, *parameters)

    name = f"order {order} of {base.name}" if order > 0 else base.name
    max_order = None if base.max_order is None else base.max_order - order
    return Formula(name, expand, (0, *base.parameters), max_order)


def _dot(a: Sequence[Value], b: Sequence[Value]) -> Value:
    return sum(map(Value.__mul__, a, b), ZERO)


def _sum(biases: Sequence[Value], signs: Sequence[Value], terms: Sequence[Value]) -> Value:
    """Σ sₖ·termₖ.

    Neighbours with equal biases are one term whose sign is the sum of theirs, and a term of sign
    zero is left out. So terms that cancel do it exactly, even where they overflow.
    """
    total, carried = constant(-0.0), ZERO
    for k, term in enumerate(terms):
        weight = carried + signs[k]
        idle = equal(weight, 0)
        if k + 1 < len(terms):
            tied = equal(biases[k], biases[k + 1])
            idle, carried = idle | tied, select(tied, weight, 0)
        total = select(idle, total, total + weight * term)
    return stand_in(total, _dot(signs, terms))


@recipe
def unit(base: Formula, count: int) -> Formula:
    """Σ sₖ·σ(z + bₖ), with parameters (the stack of b, the stack of s, *the base's)."""

    def expand(z: Value, n: int, *parameters: Value) -> Value:
        biases, signs, rest = _split(parameters, count)
        return _sum(biases, signs, [base(_biased(z, bias), n, *rest) for bias in biases])

    return Formula(base.name, expand, (count, count, *base.parameters), base.max_order)


@recipe
def unit_of_terms(count: int) -> Formula:
    """`unit` for a base with no formula. Its parameters end with each σ(z + bₖ), and z gives only
    the dtype."""

    def expand(z: Value, n: int, *parameters: Value) -> Value:
        return ZERO if n else _sum(*_split(parameters, count))

    return Formula("a unit", expand, (count, count, *(0,) * count))


@recipe
def collapsed(base: Formula, count: int) -> Formula:
    """`unit` for large signs that cancel, with parameters (b, s, spacing, *the base's).

    The sum is Σⱼ mⱼ·σ⁽ʲ⁾(z + b̄)/j! with the moments mⱼ = Σₖ sₖ(bₖ - b̄)ʲ, which does not cancel.

    Biases that lie `spacing` apart, but for rounding, are taken to do so exactly. The sum then
    depends on their mean alone, so they all get one gradient, and training moves the stencil as a
    whole. With a spacing of zero they are always free.
    """
    ideal = [k - (count - 1) / 2 for k in range(count)]

    def expand(z: Value, n: int, *parameters: Value) -> Value:
        biases, signs, (spacing, *rest) = _split(parameters, count)
        centre = sum(biases, ZERO) * (1 / count)
        slack = at_most(SPACING_SLACK * spacing, CENTRE_SLACK * (1 + abs(centre)))
        astray = (abs(b - centre - t * spacing) for b, t in zip(biases, ideal, strict=True))
        rigid = functools.reduce(at_least, astray) < slack
        # Places are in units of the spacing, where the gaps of a stencil are exactly equal.
        places = [_still(select(rigid, t, b)) for b, t in zip(biases, ideal, strict=True)]
        length = _still(select(rigid, spacing, 1))
        offsets = [length * (place - _still(select(rigid, 0, centre))) for place in places]
        held, x = [*map(_still, signs)], z + centre
        terms = [base(x + offset, n, *rest) for offset in offsets]
        moments = _moments(places, length, offsets, held, 2 * count + 6)
        orders = [base(x, n + j, *rest) for j in range(len(moments))]
        value = _best(x, held, terms, moments, orders, 8.0 * (n + 2), base.max_order is None)
        moved = [sign - start for sign, start in zip(signs, held, strict=True)]
        free = _dot(signs, [base(z + bias, n, *rest) for bias in biases])
        return stand_in(value, select(rigid, value + _dot(moved, terms), free))

    return Formula(base.name, expand, (count, count, 0, *base.parameters), base.max_order)


def _split(values: Sequence[Value], count: int) -> tuple[Sequence[Value], ...]:
    return values[:count], values[count : 2 * count], values[2 * count :]


def _still(value: Value) -> Value:
    return stand_in(value, ZERO)


def _moments(
    places: list[Value], length: Value, offsets: list[Value], weights: list[Value], highest: int
) -> list[Value]:
    """mⱼ for j up to `highest`, with the low ones of a stencil exactly zero.

    Summing by parts j times leaves cⱼ, the weight of the divided difference over the first j + 1
    points. That difference of xᵐ is the complete symmetric polynomial of degree m - j in them.
    """
    moments = [ZERO] * (highest + 1)
    symmetric, scales = [ONE] + [ZERO] * highest, list[Value]()
    for j, offset in enumerate(offsets):
        *tails, total = itertools.accumulate(reversed(weights))
        total = functools.reduce(Value.__mul__, scales, total)
        for degree in range(highest + 1 - j):
            if degree:
                symmetric[degree] += offset * symmetric[degree - 1]
            moments[j + degree] += total * symmetric[degree]
        gaps = [high - low for low, high in zip(places, places[j + 1 :], strict=False)]
        widest = functools.reduce(at_least, map(abs, gaps), constant(2.0**-100))
        # A ratio of equal gaps is exactly 1, and the choice keeps a product out of the next sums.
        weights = [
            select(equal(gap, widest), tail, tail * (gap / widest))
            for tail, gap in zip(reversed(tails), gaps, strict=True)
        ]
        scales.append(widest * length)
    return moments


def _best(
    x: Value,
    signs: list[Value],
    terms: list[Value],
    moments: list[Value],
    orders: list[Value],
    ulps: float,
    smooth: bool,
) -> Value:
    """The series where it has converged, and lies within the rounding error of the plain sum.

    One that has missed a kink does not, so no kink has to be known.
    """
    parts = []
    for j, (moment, order) in enumerate(zip(moments, orders, strict=True)):
        # A high order of a steep base may overflow long after it has ceased to matter.
        idle = ~(abs(order) < math.inf) if j > len(signs) else equal(moment, 0)
        parts.append(select(idle, 0, moment * (1 / math.factorial(j)) * order))
    series, plain = sum(reversed(parts), ZERO), _dot(signs, terms)
    epsilon, sizes = by_precision(2.0**-23, 2.0**-52), [*map(abs, signs)]
    rounding = epsilon * _dot(sizes, [abs(term) + abs(x * orders[1]) for term in terms])
    # An expression such as σ(z) - 1/2 has the rounding error of its terms, not of its value.
    hidden = epsilon * sum(sizes, ZERO) * (abs(orders[1]) + abs(orders[2])) if smooth else ZERO
    unfinished = abs(parts[-1]) + abs(parts[-2]) > rounding
    wrong = abs(series - plain) > ulps * (rounding + hidden)
    return select(unfinished | wrong | ~equal(x, x), plain, series)
