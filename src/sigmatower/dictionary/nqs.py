"""log_cosh, smooth_sign, softabs and mish: smooth choices, as for neural quantum states."""

import functools
import math
from typing import Any

from sigmatower.core.ranges import positive, within
from sigmatower.core.registry import built_in
from sigmatower.dictionary.tempered import BETA, tempered_tail
from sigmatower.formulas.mathematical import asinh, factorial_power, gegenbauer
from sigmatower.formulas.smooth import tanh
from sigmatower.formulas.tanh_factor import hyperbolic, tanh_factor
from sigmatower.program.elementary import HUGE, decay, series
from sigmatower.program.formula import formula
from sigmatower.program.values import (
    ONE,
    ZERO,
    Value,
    at_least,
    clamp,
    copysign,
    select,
    sqrt,
    stand_in,
)

Series = tuple[Value, ...]


@formula()
def log_cosh(z: Value, n: int) -> Value:
    return tanh(z, n - 1)


@within(positive)
@formula(has_integral=True)
def smooth_sign(z: Value, n: int, beta: Value) -> Value:
    x = beta * z
    if n < 0:
        return select(abs(x) > HUGE, z * tanh(x), tanh(x, -1) / beta)
    at = hyperbolic(x)
    return tempered_tail(tanh(x, n), (tanh_factor(at, n), at.sech), beta, n) if n else tanh(x)


@within(positive)
@formula(has_integral=True)
def softabs(z: Value, n: int, eps: Value) -> Value:
    """r - ε = z²/(r + ε) with r = √(z² + ε²). From order 2 it follows from r″ = ε²/r³."""
    x = clamp(z / eps, HUGE)
    root = sqrt(1 + x * x)
    if n < 0:

        def coefficient(k: int) -> float:
            return math.comb(2 * k + 2, k + 1) * (-0.25) ** k / (8 * k + 12)

        excess = select(abs(x) < 0.5, series(x * x, coefficient, 0.25) * x**3, x - asinh(x))
        return 0.5 * z * softabs(z, 0, eps) - 0.5 * eps * (eps * excess)
    if n < 2:
        # Far from zero, the derivatives of these forms in ε cancel, and those in ε/z do not.
        far = abs(x) > 1
        ratio = eps / select(far, z, eps)
        stretch = sqrt(1 + ratio * ratio)
        value = x / root if n else z * (x / (1 + root))
        like = copysign(1, z) / stretch if n else abs(z) * stretch - eps
        return stand_in(value, select(far, like, value))
    inverse = 1 / select(abs(x) < HUGE, eps * root, abs(z))
    start = gegenbauer(n - 2, 1.5, x / root, 1) * inverse * (eps * inverse) * (eps * inverse)
    return factorial_power(start, inverse, n - 2)


def _product(a: Series, b: Series, k: int) -> Value:
    return sum((a[j] * b[k - j] for j in range(k + 1)), ZERO)


@functools.lru_cache(256)
def _gate_series(start: Series, k: int) -> tuple[Series, Series, Series, Series]:
    """Taylor coefficients 0 to k of g, σ/σ₀, v/v₀ and g′/g′₀, from the values (g, g′, σ, 1 - σ)."""
    gate, slope, sigma, complement = start
    if k == 0:
        return (gate,), (ONE,), (ONE,), (ONE,)
    g, s, v, rates = _gate_series(start, k - 1)
    inner = _product(s[1:], s, k - 2)
    s += ((complement * s[-1] - sigma * inner) * (1 / k),)
    v += (_product(g, rates, k - 1) * sigma * (-2 / k),)
    return (*g, rates[-1] * (1 / k) * slope), s, v, (*rates, _product(v, s, k))


@formula()
def mish(z: Value, n: int) -> Value:
    """z·g with g = tanh(softplus z), a rational function of e = exp(-|z|).

    Taylor coefficients follow from g′ = vσ, v′ = -2gg′ and σ′ = σ(1 - σ), where v = 1 - g². They
    are carried divided by g′ = q·h·h, which leaves the tail to be multiplied in last.
    """
    left, half = z < 0, decay(-0.5 * abs(z))
    e = half * half
    inverse = 1 / select(left, e * (e + 2) + 2, e * (2 * e + 2) + 1)
    ratio, side = select(left, e + 2, 2 * e + 1) * inverse, select(left, half, 1)
    if n == 0:
        return at_least(z, -2000) * ratio * side * side
    gate, x = ratio * side * side, clamp(z, 2000)
    q, h = 4 * (1 + e) * inverse * inverse, select(left, half, e)
    if n == 1:
        return gate + x * q * h * h
    share = 1 / (1 + e)
    start = gate, q * h * h, select(left, e, 1) * share, select(left, 1, e) * share
    rates = _gate_series(start, n - 1)[3]
    coefficient = x * (1 / n) * rates[n - 1] + (1 / (n - 1)) * rates[n - 2]
    return coefficient * math.factorial(n) * q * h * h


def _smooth_sign_facts(beta: Any) -> dict[str, Any]:
    return {"riccati_polynomial": (beta, 0.0, -beta)} if isinstance(beta, float) else {}


LOG_COSH = built_in(
    log_cosh,
    "nqs",
    "tanh, the mean of a ±1 Bernoulli variable",
    noise_model="symmetric_bernoulli",
    aliases=("logcosh",),
)
SMOOTH_SIGN = built_in(
    smooth_sign,
    "nqs",
    "sech² bump of width 1/β",
    facts_for=_smooth_sign_facts,
    aliases=("soft_sign",),
    **BETA,
)
SOFTABS = built_in(
    softabs,
    "nqs",
    "smooth sign z/√(z² + ε²), the pseudo-Huber influence function",
    parameters={"eps": 1e-3},
    positive=("eps",),
    aliases=("soft_abs",),
)
MISH = built_in(mish, "nqs", "smooth gate with overshoot")
