"""Windows f(z + w/2) - f(z - w/2), with the relative accuracy that the plain difference loses.

It cancels in a narrow window, in a tail where f saturates or grows like z, and near the centre of
an even f. The commonest bases have products that do not. For any other, the difference is replaced
where it has cancelled by a quadrature of f′, which has nothing to cancel.
"""

import math
from collections.abc import Callable

from numpy.polynomial.legendre import leggauss

from sigmatower.formulas.mathematical import exp, ndtr
from sigmatower.formulas.smooth import gaussian, sigmoid, softplus, tanh
from sigmatower.program.elementary import decay_m1, log1p
from sigmatower.program.formula import Formula
from sigmatower.program.recipes import recipe
from sigmatower.program.values import (
    ZERO,
    Value,
    branch,
    by_precision,
    copysign,
    equal,
    select,
    stand_in,
)

#: f(x, k) is the k-th derivative of the function whose window is wanted.
Tower = Callable[[Value, int], Value]

# How much worse than its inputs' own rounding the plain difference may be. At 8, GELU's band of
# width 1 took the quadrature from z = 4 on, and was four times slower on ordinary inputs.
_TOLERATED_LOSS = 32.0


@recipe
def window(base: Formula) -> Formula:
    """σ(z + w/2) - σ(z - w/2), with parameters (w, *the base's). Order -1 is σ's integral."""

    def expand(z: Value, n: int, width: Value, *parameters: Value) -> Value:
        def f(x: Value, k: int) -> Value:
            return base(x, n + k, *parameters)

        plain = f(z + 0.5 * width, 0) - f(z - 0.5 * width, 0)
        product = _product(base, n, z, abs(width))
        if product is not None:
            return stand_in(copysign(1, width) * product, plain)
        if base is gaussian and n == -1:  # mirrored to the side where Φ does not saturate
            return stand_in(math.sqrt(2 * math.pi) * window(ndtr)(-abs(z), 0, width), plain)
        repaired = _repaired(f, z, width, plain, 8.0 * (n + 2), base.max_order is None)
        # The derivative in the width is a sum, and cheap. That in a parameter is a window again.
        return repaired if parameters else stand_in(repaired, plain)

    name = f"a window of {base.name}"
    return Formula(name, expand, (0, *base.parameters), base.max_order, base.has_integral)


@recipe
def integral_derivatives(base: Formula) -> Formula:
    """Zero, with the derivatives of σ's integral over a window: to be added to that integral's
    value, for a base that has no antiderivative and no parameters."""
    primitive = Formula(base.name, lambda z, n: base(z, n) if n >= 0 else math.nan)

    def expand(z: Value, n: int, width: Value) -> Value:
        if n:
            return window(base)(z, n - 1, width)
        return stand_in(ZERO, primitive(z + 0.5 * width, -1) - primitive(z - 0.5 * width, -1))

    max_order = None if base.max_order is None else base.max_order + 1
    return Formula(f"the integral of {base.name}", expand, (0,), max_order)


def _product(base: Formula, n: int, z: Value, width: Value) -> Value | None:
    """The window as a product, where one is known. The width is not negative."""
    near, far = abs(z) - 0.5 * width, abs(z) + 0.5 * width
    if base is exp:
        return exp(z + 0.5 * width) * -decay_m1(-width)
    if base is gaussian and n == 0:
        return copysign(gaussian(near) * decay_m1(-abs(z) * width), -z)
    if base is softplus and n >= 0:
        return _product(sigmoid, n - 1, z, width)
    if base is tanh and n in (0, 1):
        return 2.0 ** (n + 1) * _logistic(n, 2 * z, 2 * near, 2 * far, 2 * width)
    return _logistic(n, z, near, far, width) if base is sigmoid and n < 2 else None


def _logistic(n: int, z: Value, near: Value, far: Value, width: Value) -> Value:
    """σ(b) - σ(a) = σ(b)·σ(-a)·(1 - exp(a - b)), on the side of zero where the centre is negative.

    Its integral is log1p(σ(a)·expm1(b - a)), and its derivative is itself times σ(-a) - σ(b).
    """
    common = sigmoid(far) * -decay_m1(-width)
    if n == -1:
        left = select(near < -40, -near, log1p(exp(-near) * common))
        return select(z > 0, width - left, left)
    band = common * sigmoid(-near)
    if n == 0:
        return band
    return copysign(band * sigmoid(far) * sigmoid(near) * decay_m1(-2 * abs(z)), -z)


def _repaired(f: Tower, z: Value, width: Value, plain: Value, ulps: float, smooth: bool) -> Value:
    """`plain`, or where it has cancelled, the quadrature if that lies within its rounding error.

    A quadrature that has missed a kink or a jump does not, so neither has to be known.
    """
    low, high = z - 0.5 * width, z + 0.5 * width
    slopes = f(low, 1), f(high, 1)
    trapezoid = 0.5 * width * (slopes[0] + slopes[1])
    rounding = abs(f(low, 0)) + abs(f(high, 0)) + abs(low * slopes[0]) + abs(high * slopes[1])
    inherent = abs(plain) + abs(z * (slopes[1] - slopes[0])) + abs(trapezoid)
    cancelled = ~((rounding <= _TOLERATED_LOSS * inherent) & (rounding < math.inf))

    # An even f has the same window with the centre and the half-width exchanged.
    holds_zero = abs(z) < abs(0.5 * width)
    even = holds_zero & equal(f(-low, 1), -slopes[0])
    centre, span = select(even, 0.5 * width, z), select(even, 2 * z, width)
    rising = abs(slopes[0]) < abs(slopes[1])
    integral = _quadrature(f, centre, select(rising, -span, span)) * select(rising, -1, 1)
    integral = integral + stand_in(ZERO, select(even, f(-low, 0) - f(low, 0), 0))
    if not smooth:  # zero is where most kinks are
        integral = branch(holds_zero & ~even, _from_zero(f, high) - _from_zero(f, low), integral)

    # An expression such as σ(z) - 1/2 has the rounding error of its terms, not of its value.
    hidden = select(abs(integral - trapezoid) < 0.01 * abs(integral), 1, 0)
    bound = (rounding + hidden) * by_precision(ulps * 2.0**-23, ulps * 2.0**-52)
    wrong = abs(integral - plain) > bound + by_precision(2.0**-126, 2.0**-1022)
    return branch(cancelled, select(wrong, plain, integral), plain)


def _quadrature(f: Tower, centre: Value, span: Value) -> Value:
    """The integral of f′ over centre ± span/2, where f′ may decay from the first end.

    Gauss-Legendre nodes u are moved to u/(1 + r(1 - u)), with r in proportion to the number of
    decay lengths in the span. A narrow window keeps them in place, an exponential tail gets them
    where its mass is, and an algebraic one becomes nearly a polynomial.
    """
    start = centre - 0.5 * span
    first, second, third = (abs(f(start, k)) for k in (1, 2, 3))
    lengths = abs(span) * ((second + third) / (first + second))
    lengths = stand_in(select(lengths < math.inf, lengths, 0), ZERO)

    def rule(count: int, reach: float) -> Value:
        r, total = lengths * (1 / reach), ZERO
        for u, weight in gauss_legendre(count):
            q = 1 / (1 + r * (1 - u))
            step = span * q
            total = total + weight * step * ((1 + r) * q) * f(start + u * step, 1)
        return total

    return by_precision(rule(12, 8.0), rule(28, 14.0))


def _from_zero(f: Tower, end: Value) -> Value:
    """The integral of f′ from zero to an end that is near."""
    means = (sum((w * f(u * end, 1) for u, w in gauss_legendre(n)), ZERO) for n in (3, 6))
    return end * by_precision(*means)


def gauss_legendre(count: int) -> list[tuple[float, float]]:
    """The nodes and weights on [0, 1]."""
    return [(float(1 + x) / 2, float(w) / 2) for x, w in zip(*leggauss(count), strict=True)]
