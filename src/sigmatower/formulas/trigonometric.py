"""The trigonometric and hyperbolic functions."""

import functools
import math

from sigmatower.formulas.smooth import tanh
from sigmatower.formulas.tanh_factor import hyperbolic, sech_factor, sech_polynomial
from sigmatower.program import elementary
from sigmatower.program.elementary import decay_m1, log, log1p, sin_cos
from sigmatower.program.formula import formula
from sigmatower.program.values import Value, copysign, horner, select


@formula(has_integral=True)
def sin(z: Value, n: int) -> Value:
    s, c = sin_cos(z)
    return (s, c, -s, -c)[n % 4]


@formula(has_integral=True)
def cos(z: Value, n: int) -> Value:
    return sin(z, (n + 1) % 4)


@functools.cache
def _tangent_polynomial(n: int) -> tuple[int, ...]:
    """P, ascending, with tan⁽ⁿ⁾ = P(tan), by tan′ = 1 + tan²."""
    if n == 0:
        return 0, 1
    slope = [k * c for k, c in enumerate(_tangent_polynomial(n - 1))][1:]
    return tuple(a + b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True))


def _tangent(s: Value, c: Value, n: int) -> Value:
    """tan⁽ⁿ⁾ at the angle with this sine and cosine. No coefficient is negative, so none cancel."""
    if n < 0:
        return -select(abs(s) < 0.5, 0.5 * log1p(-s * s), log(abs(c)))
    t, size = s / c, math.factorial(n)
    even = horner(t * t, [a / size for a in _tangent_polynomial(n)[1 - n % 2 :: 2]])
    return even * size if n % 2 else even * t * size


@formula(has_integral=True)
def tan(z: Value, n: int) -> Value:
    return _tangent(*sin_cos(z), n)


@formula(has_integral=True)
def cot(z: Value, n: int) -> Value:
    s, c = sin_cos(z)
    return -_tangent(c, s, n) if n % 2 else _tangent(c, s, n)


@formula(has_integral=True)
def sinh(z: Value, n: int) -> Value:
    """(1 ∓ exp(-2|z|))/2 times exp|z|, in two halves because that overflows before the result."""
    m, h = decay_m1(-2 * abs(z)), elementary.exp(0.5 * abs(z))
    return (1 + 0.5 * m if n % 2 else copysign(0.5 * m, z)) * h * h


@formula(has_integral=True)
def cosh(z: Value, n: int) -> Value:
    return sinh(z, (n + 1) % 2)


@formula(has_integral=True)
def sech(z: Value, n: int) -> Value:
    if n < 0:
        return 2 * elementary.atan(tanh(0.5 * z))
    at = hyperbolic(z)
    return sech_factor(at, 1, n) * at.sech


@formula(has_integral=True)
def coth(z: Value, n: int) -> Value:
    """tanh's polynomial with -csch² for sech², which gives all its terms one sign."""
    if n < 0:
        return abs(z) + log(-0.5 * decay_m1(-2 * abs(z)))
    at = hyperbolic(z)
    if n == 0:
        return 1 / at.tanh
    csch = at.sech / at.tanh
    even = -horner(-csch * csch, sech_polynomial(2, n - 1))
    return (even if n % 2 else even / at.tanh) * csch * csch
