"""exp, relu, silu and the two GELUs."""

import math

from sigmatower.core.registry import built_in
from sigmatower.formulas.mathematical import exp
from sigmatower.formulas.smooth import gaussian_factor, sigmoid, sigmoid_factor, sigmoid_times
from sigmatower.formulas.tanh_factor import hyperbolic
from sigmatower.program import elementary
from sigmatower.program.formula import formula
from sigmatower.program.values import (
    ONE,
    ZERO,
    Value,
    at_least,
    by_precision,
    clamp,
    keep_nan,
    select,
)

# Every tail here is zero by this point, and an infinite z would turn that zero into NaN.
_FAR = 2000.0
_DENSITY = 1 / math.sqrt(2 * math.pi)


@formula(max_order=1, has_integral=True)
def relu(z: Value, n: int) -> Value:
    if n < 0:
        return 0.5 * relu(z) * relu(z)
    return keep_nan(z, select(z > 0, n == 1, 0)) if n else at_least(z, 0)


def silu_factor(z: Value, n: int) -> tuple[Value, Value]:
    """(q, h) with silu⁽ⁿ⁾(z) = z·σ⁽ⁿ⁾ + n·σ⁽ⁿ⁻¹⁾ = q·h·h, for n ≥ 2."""
    q, h = sigmoid_factor(z, n)
    return clamp(z, _FAR) * q + n * sigmoid_factor(z, n - 1)[0], h


@formula()
def silu(z: Value, n: int) -> Value:
    if n == 0:
        return sigmoid_times(at_least(z, -_FAR), z)
    if n == 1:
        q, h = sigmoid_factor(z, n)
        return sigmoid(z) + clamp(z, _FAR) * q * h * h
    q, h = silu_factor(z, n)
    return q * h * h


@formula(has_integral=True)
def gelu(z: Value, n: int) -> Value:
    """z·Φ(z). From order 2 it is (g⁽ⁿ⁻²⁾ - g⁽ⁿ⁾)/√(2π) for the Gaussian g.

    Below that, each side is written from the tail Φ(-|z|), since 1 + erf cancels on the left.
    """
    a, h = gaussian_factor(z, max(n, 2), minus_two_below=True)
    if n >= 2:
        return a * -_DENSITY * h
    x = abs(clamp(z, 60))
    tail = elementary.mills(x)
    if n < 0:
        left = 0.5 * ((x * x - 1) * tail - _DENSITY * x) * h * h
        return select(z < 0, left, (0.5 * z * z - 0.5) - left)
    single = elementary.normal_tail(z)[n]
    if n == 0:
        return by_precision(at_least(z, 0) - single, at_least(z, 0) - x * tail * h * h)
    left = by_precision(single, (tail - _DENSITY * x) * h * h)
    return select(z < 0, left, 1 - left)


@formula()
def gelu_tanh(z: Value, n: int) -> Value:
    """z(1 + T)/2 with T = tanh y and y = √(2/π)(z + 0.044715z³).

    Taylor coefficients follow from T′ = y′U and U′ = -2TT′. U = sech² y is carried divided by its
    value, which leaves the tail to be multiplied in last.
    """
    a = math.sqrt(2 / math.pi)
    b = 0.044715 * a
    far = by_precision(15, 30)
    x = clamp(z, far)
    y = x * (a + b * (x * x))
    if n == 0:
        return sigmoid_times(at_least(z, -far), 2 * y)
    at = hyperbolic(0.5 * (2 * y))
    h = at.sech
    slope = a + 3 * b * (x * x), 6 * b * x, 3 * b
    series, relative = [at.tanh], [ONE]  # T and U/U₀
    rates: list[Value] = []  # T′/U₀
    for k in range(n):
        if k:
            series.append(rates[-1] * (1 / k) * (h * h))
            terms = (series[j] * rates[k - 1 - j] for j in range(k))
            relative.append(sum(terms, ZERO) * (-2 / k))
        rates.append(sum((slope[j] * relative[k - j] for j in range(min(k + 1, 3))), ZERO))
    if n == 1:
        return sigmoid(2 * y) + 0.5 * x * rates[0] * h * h
    coefficient = x * (1 / n) * rates[n - 1] + (1 / (n - 1)) * rates[n - 2]
    return coefficient * h * (0.5 * math.factorial(n)) * h


EXP = built_in(
    exp,
    "classical",
    "exp, the mean of Poisson regression",
    riccati_polynomial=(0.0, 1.0),
    noise_model="poisson",
)
RELU = built_in(relu, "classical", "Heaviside step, 0 at 0")
SILU = built_in(silu, "classical", "smooth gate with overshoot, σ + zσ′", aliases=("swish",))
GELU = built_in(gelu, "classical", "smooth gate with overshoot, Φ + zφ")
GELU_TANH = built_in(
    gelu_tanh, "classical", "smooth gate with overshoot, near GELU's", aliases=("gelu_new",)
)
