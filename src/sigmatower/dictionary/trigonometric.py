"""The circular and hyperbolic functions, and snake."""

import functools
import math
from typing import Any

from sigmatower.core.ranges import positive, within
from sigmatower.core.registry import built_in
from sigmatower.core.spec import ActivationSpec
from sigmatower.dictionary.smooth import tanh
from sigmatower.dictionary.tanh_factor import hyperbolic, sech_factor, sech_polynomial
from sigmatower.dictionary.tempered import repeated
from sigmatower.program import elementary
from sigmatower.program.elementary import LARGEST, decay_m1, log, log1p, series, sin_cos
from sigmatower.program.formula import Formula, formula
from sigmatower.program.values import Value, clamp, copysign, horner, select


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


@within(positive)
@formula(has_integral=True)
def snake(z: Value, n: int, alpha: Value) -> Value:
    """z + sin²(αz)/α. Its slope 1 + sin 2αz is written as a square, to keep its double roots."""
    x = clamp(alpha * z, LARGEST)
    s, c = sin(x), cos(x)
    if n < 0:
        near = series(x * x, lambda k: 2 * (-4) ** k / math.factorial(2 * k + 3), 0.25) * x * z
        return z * (0.5 * z + select(abs(x) < 0.5, near, (0.5 - 0.5 * s * c / x) / alpha))
    if n == 0:
        return z + s * (s / alpha)
    wave = 2 * s * c if n % 2 else (c - s) * (c + s)
    value = repeated(wave if n % 4 in (1, 2) else -wave, 2 * alpha, n - 1)
    return select(abs(z) < math.inf, (s + c) ** 2 if n == 1 else value, math.nan)


def _entry(function: Formula, role: str, **facts: Any) -> ActivationSpec:
    return built_in(function, "trigonometric", role, **facts)


SIN = _entry(sin, "cos, a shift of phase by a quarter turn", aliases=("sine",))
COS = _entry(cos, "-sin, a shift of phase by a quarter turn", aliases=("cosine",))
TAN = _entry(tan, "sec², with poles", riccati_polynomial=(1.0, 0.0, 1.0))
COT = _entry(
    cot, "-csc², with poles", riccati_polynomial=(-1.0, 0.0, -1.0), aliases=("ctg", "ctan")
)
SINH = _entry(sinh, "cosh, which grows on both sides")
COSH = _entry(cosh, "sinh, which grows on both sides")
SECH = _entry(sech, "-sech·tanh, an edge detector with exponential tails")
COTH = _entry(coth, "-csch², with a pole at 0", riccati_polynomial=(1.0, 0.0, -1.0))
SNAKE = _entry(snake, "periodic gate 1 + sin 2αz", parameters={"alpha": 1.0}, positive=("alpha",))
