"""Exponentials, logarithms, powers, inverse functions and their kin. All have every order.

They follow the torch functions of the same names, so `sinc` is sin(πz)/πz.
"""

import math

from sigmatower.formulas.smooth import erf, gaussian_factor
from sigmatower.program import elementary
from sigmatower.program.elementary import HUGE
from sigmatower.program.formula import formula
from sigmatower.program.values import (
    ONE,
    ZERO,
    Scalar,
    Value,
    clamp,
    copysign,
    equal,
    nearest,
    select,
    sqrt,
    stand_in,
)


def factorial_power(x: Value, base: Value, n: int) -> Value:
    """x·n!·baseⁿ, one factor at a time, so that it leaves the range only if the result does."""
    for k in range(1, n + 1):
        x = x * (k * base)
    return x


def gegenbauer(n: int, exponent: float, a: Scalar, b: Scalar) -> Value:
    """The coefficient of δⁿ in (1 + 2aδ + bδ²)^-exponent, by the three-term recurrence."""
    before, current = ZERO, ONE
    for k in range(1, n + 1):
        first, second = 2 * (k - 1 + exponent) / k, (k - 2 + 2 * exponent) / k
        before, current = current, -first * a * current - second * b * before
    return current


@formula(has_integral=True)
def exp(z: Value, n: int) -> Value:
    return elementary.exp(z)


@formula()
def log(z: Value, n: int) -> Value:
    return factorial_power(1 / z, -(1 / z), n - 1) if n else elementary.log(z)


@formula()
def log1p(z: Value, n: int) -> Value:
    return log(1 + z, n) if n else elementary.log1p(z)


@formula(has_integral=True)
def expm1(z: Value, n: int) -> Value:
    if n < 0:
        near = z * z * elementary.series(z, lambda k: 1 / math.factorial(k + 2), 0.5)
        return select(abs(z) < 0.5, near, expm1(z) - select(z > 1000, 0, z))
    return exp(z) if n else elementary.expm1(z)


def _falling(p: Value, n: int) -> Value:
    return math.prod((p - k for k in range(n)), start=ONE)


@formula()
def fixed_power(z: Value, n: int, p: Value) -> Value:
    """`power` without a derivative in p."""
    x, q, whole = abs(z), p - n, nearest(p)
    coefficient = _falling(p, n)
    if n < 2:
        size = coefficient * elementary.power(x, q)
    else:
        half = elementary.power(x, 0.5 * q)
        size = select(equal(half, 0), 0, coefficient) * half * half
    if n:  # what rounding took from p - n would cost a factor of log z in accuracy
        lost = (p - whole) - (q - (whole - n))
        size = size * (1 + lost * clamp(elementary.log(x), 1000))
        vanishes = equal(p, whole) & (p >= 0) & (p < n)
        size = select(vanishes & equal(z, z), 0, size)
    odd = equal(abs(q - 2 * nearest(0.5 * q)), 1)
    signed = select(odd & equal(p, whole), size * copysign(1, z), size)
    return select((z < 0) & (x < math.inf) & ~equal(p, whole), math.nan, signed)


@formula()
def power(z: Value, n: int, p: Value) -> Value:
    """zᵖ. It differentiates in p as z^p₀·exp((p - p₀)·log z), where p₀ is p held still."""
    still = stand_in(p, ZERO)
    at_zero = equal(z, 0)
    logarithm = log(select(at_zero, 1, z))
    size = fixed_power(select(at_zero & (p <= n) & (p >= 0), 1, z), 0, still - n)
    return stand_in(fixed_power(z, n, still), _falling(p, n) * size * exp((p - still) * logarithm))


def _inverse_power(n: int, exponent: float, w: Value, half_slope: Value) -> Value:
    """The n-th derivative of w^-exponent, for an exponent of ½ or 1 and a parabola with w″ = -2."""
    start = 1 / (w if exponent == 1 else sqrt(w))
    return factorial_power(gegenbauer(n, exponent, half_slope, -w) * start, 1 / w, n)


@formula()
def asin(z: Value, n: int) -> Value:
    w = (1 - z) * (1 + z)
    return _inverse_power(n - 1, 0.5, w, -z) if n else elementary.atan(z / sqrt(w))


@formula()
def acos(z: Value, n: int) -> Value:
    return -asin(z, n) if n else 2 * elementary.atan(sqrt(1 - z) / sqrt(1 + z))


@formula()
def atanh(z: Value, n: int) -> Value:
    if n:
        return _inverse_power(n - 1, 1, (1 - z) * (1 + z), -z)
    return copysign(0.5 * elementary.log1p(2 * abs(z) / (1 - abs(z))), z)


@formula()
def logit(z: Value, n: int) -> Value:
    if n == 0:
        return elementary.log(z / (1 - z))
    return select((z < 0) | (z > 1), math.nan, _inverse_power(n - 1, 1, z * (1 - z), 0.5 - z))


def _log_of_sum(x: Value, usual: Value) -> Value:
    """log(1 + usual), where 1 + usual tends to 2x and may overflow."""
    huge = x >= HUGE
    return elementary.log1p(select(huge, x, usual)) + select(huge, math.log(2), 0)


@formula()
def asinh(z: Value, n: int) -> Value:
    x = clamp(z, HUGE)
    root = sqrt(1 + x * x)
    if n == 0:
        return copysign(_log_of_sum(abs(z), abs(x) + x * x / (1 + root)), z)
    inverse = 1 / select(abs(z) < HUGE, root, abs(z))
    return factorial_power(gegenbauer(n - 1, 0.5, x / root, 1) * inverse, inverse, n - 1)


@formula()
def acosh(z: Value, n: int) -> Value:
    root = sqrt(z - 1) * sqrt(z + 1)
    if n == 0:
        return _log_of_sum(z, (z - 1) + root)
    u = 1 / (z + 1)
    return factorial_power(gegenbauer(n - 1, 0.5, 1 - u, 1 - 2 * u) / root, 1 / (z - 1), n - 1)


@formula()
def ndtr(z: Value, n: int) -> Value:
    """Φ, the normal distribution function, with each side written from the tail Φ(-|z|)."""
    a, h = gaussian_factor(z, n - 1)
    if n:
        return a * (1 / math.sqrt(2 * math.pi)) * h
    tail = elementary.mills(abs(clamp(z, 60))) * h * h
    return select(z < 0, tail, 1 - tail)


@formula()
def erfc(z: Value, n: int) -> Value:
    return -erf(z, n) if n else 2 * ndtr(-math.sqrt(2) * z)


@formula()
def sinc(z: Value, n: int) -> Value:
    """With x = πz, the derivatives fₖ of sin(x)/x obey x·fₖ + k·fₖ₋₁ = sin⁽ᵏ⁾ x.

    That is stable upwards while k < |x|. Otherwise it is run downwards, from so high an order that
    the start is forgotten.
    """
    bounded = clamp(z, HUGE)
    s, c = elementary.sin_cos(math.pi * (bounded - 2 * nearest(0.5 * bounded)))
    waves, x = (s, c, -s, -c), math.pi * z
    upwards = ZERO
    for k in range(n + 1):
        upwards = (math.pi ** (k - 1) * waves[k % 4] - k * upwards) / z
    border, top, memory = max(n, 1), n + 2, 1.0
    while memory > 2**-56:
        top += 1
        memory *= border / top
    downwards = ZERO
    for k in range(top, n, -1):
        downwards = (waves[k % 4] - x * downwards) * (1 / k)
    return select(abs(x) < border, math.pi**n * downwards, upwards)
