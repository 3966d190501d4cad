"""exp, log, sin and their kin as inline polynomials, for back ends with no vector math library.

These are the raw material of formulas. They have no derivative rule: to use one on a parameter,
call the dictionary's formula instead. `scripts/fit_polynomials.py` makes the coefficients.
"""

import itertools
import math
import sys
from collections.abc import Callable

from sigmatower.program import coefficients
from sigmatower.program.values import (
    ONE,
    ZERO,
    Value,
    at_least,
    at_most,
    branch,
    by_precision,
    clamp,
    copysign,
    equal,
    horner,
    native,
    nearest,
    node,
    select,
)

Table = tuple[tuple[float, ...], tuple[float, ...]]

#: From here 1 + z is z in either precision, and before it z² cannot overflow.
HUGE = 2.0**60
LARGEST = by_precision(2.0**128 - 2.0**104, sys.float_info.max)


def polynomial(x: Value, table: Table) -> Value:
    """A fitted polynomial, of the degree that the precision needs."""

    def evaluate(terms: tuple[float, ...]) -> Value:
        if len(terms) < 14:
            return horner(x, terms)
        # A long one is two that do not wait for each other.
        return horner(x * x, terms[::2]) + x * horner(x * x, terms[1::2])

    return by_precision(*map(evaluate, table))


def series(x: Value, coefficient: Callable[[int], float], radius: float) -> Value:
    """Σ coefficient(k)·xᵏ for |x| ≤ radius, with as many terms as the precision needs."""

    def terms(epsilon: float) -> list[float]:
        small = (k for k in itertools.count() if abs(coefficient(k)) * radius**k < epsilon)
        return [coefficient(k) for k in range(next(small))]

    x, first = clamp(x, radius), abs(coefficient(0))
    return by_precision(horner(x, terms(first * 2**-24)), horner(x, terms(first * 2**-53)))


def scale(x: Value, k: Value) -> Value:
    """x·2ᵏ for whole k, in two halves so that neither factor leaves the normal range."""
    half = nearest(0.5 * k)
    return native("scale", x, k, otherwise=x * node("pow2", half) * node("pow2", k - half))


def constant_factor(x: Value) -> tuple[float, Value]:
    """(c, y) with x = c·y, for a caller that can fold c into a constant of its own."""
    if x.op == "neg":
        c, y = constant_factor(x.args[0])
        return -c, y
    return (x.args[0].data, x.args[1]) if x.op == "mul" and x.args[0].op == "constant" else (1, x)


def _exp2_m1(r: Value) -> Value:
    """2ʳ - 1 for |r| ≤ 1/2."""
    return r * polynomial(r, coefficients.EXP2)


def _decay(x: Value) -> tuple[Value, Value]:
    """(p, q) with exp(x) = p(1 + q) and p a power of two, for x ≤ 0.

    Towers spend most of their time here, so log₂ e is taken in one piece. Its rounding moves x by
    a tenth of an epsilon, far less than the rounding of x itself.
    """
    c, y = constant_factor(x)
    bound = by_precision(-110 / c, -760 / c)  # where the result rounds to zero
    exponent = (at_least if c > 0 else at_most)(y, bound) * (c / math.log(2))
    # One sum both rounds the exponent and leaves the bits of 2ᵏ⁺¹⁰⁰ at its low end. That needs a
    # back end which keeps to the arithmetic as it is written.
    shift = 2.0**23 + 127 + 100, 2.0**52 + 1023 + 100
    moved = exponent + by_precision(*shift)
    back = moved + by_precision(-shift[0], -shift[1])
    k = native("as_written", back, otherwise=nearest(exponent))
    raised = native("low_bits", moved, otherwise=node("pow2", k + 100))
    power = native("scale", ONE, k, otherwise=raised * 2.0**-100)
    return power, _exp2_m1(exponent - k)


def decay(x: Value) -> Value:
    """exp(x) for x ≤ 0."""
    p, q = _decay(x)
    return native("exp", x, otherwise=node("fma", p, q, p))


def decay_m1(x: Value) -> Value:
    """exp(x) - 1 for x ≤ 0, sharing its polynomial with `decay`."""
    p, q = _decay(x)
    return native("expm1", x, otherwise=(p - 1) + p * q)


def _exponential(x: Value) -> tuple[Value, Value]:
    """(k, q) with exp(x) = 2ᵏ(1 + q), to the last digit and for either sign."""
    x = clamp(x, by_precision(110, 760))
    high, low = (by_precision(*part) for part in zip(*coefficients.LOG2_E, strict=True))
    k = nearest(x * high)
    return k, _exp2_m1((x * high - k) + x * low)


def exp(x: Value) -> Value:
    k, q = _exponential(x)
    return native("exp", x, otherwise=scale(1 + q, k))


def expm1(x: Value) -> Value:
    k, q = _exponential(x)
    p = scale(ONE, k)
    return native("expm1", x, otherwise=select(x > 40, exp(x), (p - 1) + p * q))


def _logarithm(k: Value, f: Value) -> Value:
    """log(2ᵏ(1 + f)) for 1 + f within √2 of 1, by log(1 + f) = 2·atanh(f/(2 + f))."""
    s = f / (2 + f)
    square = s * s
    return f - s * (f - square * polynomial(square, coefficients.LOG)) + k * math.log(2)


def _edges(x: Value, result: Value) -> Value:
    """`result` where log(x) is finite, and log(x) elsewhere."""
    outside = select(x < 0, math.nan, select(x <= 0, -math.inf, x))
    return select((x > 0) & (x < math.inf), result, outside)


def split(x: Value) -> tuple[Value, Value]:
    """(k, m) with x = 2ᵏ·m and m within √2 of 1, for positive finite x, subnormals included."""
    tiny = x < 2.0**-100
    k = node("exponent", x * select(tiny, 2.0**60.5, math.sqrt(2))) - select(tiny, 60, 0)
    return k, scale(x, -k)


def log(x: Value) -> Value:
    k, m = split(x)
    return native("log", x, otherwise=_edges(x, _logarithm(k, m - 1)))


def log1p(x: Value) -> Value:
    k = node("exponent", (1 + x) * math.sqrt(2))
    f = scale(x, -k) + (scale(ONE, -k) - 1)
    return native("log1p", x, otherwise=_edges(1 + x, _logarithm(k, f)))


def log1p_of_fraction(x: Value) -> Value:
    """log(1 + x) for x from 0 to 1, which takes half the work."""
    large = x > math.sqrt(2) - 1
    result = _logarithm(select(large, 1, 0), select(large, 0.5 * x - 0.5, x))
    return native("log1p", x, otherwise=result)


def power(x: Value, p: Value) -> Value:
    """xᵖ for x ≥ 0, as 2^(kp + p·log₂ m) with x = 2ᵏ·m.

    A fused product takes the whole part out of kp exactly, so the error does not grow with log x.
    """
    k, m = split(x)
    rest = p * _logarithm(ZERO, m - 1) * (1 / math.log(2))
    whole = nearest(rest + k * p)
    fraction = select(abs(whole) < 4000, (k * p - whole) + rest, 0)
    shift, q = _exponential(fraction * math.log(2))
    usual = scale(1 + q, clamp(whole + shift, by_precision(250, 2040)))
    growth = select(x > 1, p, select(x < 1, -p, x - 1))
    limit = select(growth > 0, math.inf, select(growth < 0, 0, 1 + growth))
    ordinary = (x > 0) & (x < math.inf) & (abs(p) < math.inf)
    return native("pow", x, p, otherwise=select(ordinary, usual, select(equal(p, 0), 1, limit)))


def atan(x: Value) -> Value:
    large = abs(x) > 1
    y = select(large, 1 / abs(x), abs(x))
    angle = y + y * (y * y * polynomial(y * y, coefficients.ATAN))
    return native("atan", x, otherwise=copysign(select(large, math.pi / 2 - angle, angle), x))


def sin_cos(x: Value) -> tuple[Value, Value]:
    """Both from one reduction by π/2. Arguments too large for it go to the C library."""
    k = nearest(x * (2 / math.pi))
    r = x
    for part in zip(*coefficients.HALF_PI, strict=True):
        r = r - k * by_precision(*part)
    square = r * r
    s = r + r * (square * polynomial(square, coefficients.SIN))
    c = 1 + square * polynomial(square, coefficients.COS)
    quarter = k - 4 * nearest(0.25 * k)
    odd, sign = equal(abs(quarter), 1), 1 - abs(quarter)
    huge = abs(x) > by_precision(1e5, 1e13)
    sine = branch(huge, node("sin", x), select(odd, c * quarter, s * sign))
    cosine = branch(huge, node("cos", x), select(odd, -s * quarter, c * sign))
    return native("sin", x, otherwise=sine), native("cos", x, otherwise=cosine)


def mills(x: Value) -> Value:
    """Φ(-x)·exp(x²/2) for x ≥ 0: the normal tail without its decaying factor.

    It falls like 1/x, so it is t = 4/(4 + x) times a polynomial in t.
    """
    t = 4 / (4 + x)
    return t * polynomial(t - 0.5, coefficients.MILLS)


def normal_tail(z: Value) -> tuple[Value, Value]:
    """x·Φ(-x) and its derivative at x = |z|, in float32, with less work than `mills` and `decay`.

    The polynomial has only the digits that the rounding of z leaves, and subnormal results are 0.
    """
    x = at_most(abs(z), 13.27)  # here k is -127, and its power of two is 0
    exponent = (x * x) * (-0.5 / math.log(2))
    k = nearest(exponent)
    growth = horner(exponent - k, (1, *coefficients.EXP2[0]))
    bell = native("exp", -0.5 * (z * z), otherwise=growth * node("pow2", k))
    t = 2.5 / (2.5 + x)
    tail = t * horner(t - 0.5, coefficients.NORMAL_TAIL)
    return x * tail * bell, (tail - x * (1 / math.sqrt(2 * math.pi))) * bell


def erf(x: Value) -> Value:
    """Its Taylor series up to 1, and from there one minus the tail."""

    def coefficient(k: int) -> float:
        return 2 / math.sqrt(math.pi) * (-1.0) ** k / (math.factorial(k) * (2 * k + 1))

    y = at_most(abs(x), 10)
    tail = 2 * mills(math.sqrt(2) * y) * decay(-y * y)
    return select(y < 1, x * series(x * x, coefficient, 1), copysign(1 - tail, x))
