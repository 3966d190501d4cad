"""The logistic and Gaussian functions."""

import functools
import math
import operator

import numpy as np
from numpy.polynomial import HermiteE

from sigmatower.formulas.tanh_factor import hyperbolic, sech_polynomial, tanh_factor
from sigmatower.program import elementary
from sigmatower.program.elementary import decay, decay_m1, log1p, series
from sigmatower.program.formula import formula
from sigmatower.program.values import ONE, ZERO, Value, at_least, clamp, node, select


@formula(has_integral=True)
def tanh(z: Value, n: int) -> Value:
    if n < 0:  # log cosh, from cosh - 1 = (1 - e)²/2e
        e, m = decay(-abs(z)), decay_m1(-abs(z))
        return select(abs(z) > 20, abs(z) - math.log(2), log1p(m * m / (e + e)))
    at = hyperbolic(z)
    return tanh_factor(at, n) * at.sech * at.sech if n else at.tanh


def sigmoid_factor(z: Value, n: int) -> tuple[Value, Value]:
    """(q, h) with σ⁽ⁿ⁾(z) = q·h·h for n ≥ 1, from σ(z) = (1 + tanh(z/2))/2."""
    at = hyperbolic(0.5 * z)
    return tanh_factor(at, n, 0.5 ** (n + 1)), at.sech


def sigmoid_times(factor: Value | float, z: Value) -> Value:
    """factor·σ(z), with the factor inside the tail's two halves."""
    at = hyperbolic(0.5 * z)
    half = select(z < 0, at.decay, 1)
    return factor * half * at.reciprocal * half


@formula(has_integral=True)
def sigmoid(z: Value, n: int) -> Value:
    if n < 0:
        return softplus(z)
    if n == 0:
        return sigmoid_times(1, z)
    q, h = sigmoid_factor(z, n)
    return q * (h * h)  # in the tails q is 1/4, so h·h cannot underflow before the result does


@formula()
def softplus(z: Value, n: int) -> Value:
    if n:
        return sigmoid(z, n - 1)
    half = hyperbolic(0.5 * z).decay
    return at_least(z, 0) + elementary.log1p_of_fraction(half * half)


def gaussian_factor(z: Value, n: int, minus_two_below: bool = False) -> tuple[Value, Value]:
    """(a, h) with g⁽ⁿ⁾(z) = a·h, or with g⁽ⁿ⁾(z) - g⁽ⁿ⁻²⁾(z) = a·h, where h = exp(-z²/4).

    Either is a polynomial with real roots times g. A low order is the product over those roots,
    which takes a quarter of the multiplications. Above, a tower shares Hermite's recurrence.
    """
    z = clamp(z, 60)
    h = decay(-0.25 * (z * z))
    if n <= 8:
        polynomial = HermiteE([0] * (n - 2) + [-1, 0, 1] if minus_two_below else [0] * n + [1])
        roots = np.sort(np.real(polynomial.roots()))[(n + 1) // 2 :]
        roots = roots - polynomial(roots) / polynomial.deriv()(roots)  # or ten ulps are lost
        factors = (node("add", z * z, -(root**2)) for root in roots.tolist())
        return functools.reduce(operator.mul, factors, -z if n % 2 else ONE) * h, h
    orders = [ZERO, h]
    for k in range(n):
        orders.append(-k * orders[-2] - z * orders[-1])
    return orders[-1] - orders[-3] if minus_two_below else orders[-1], h


@formula(has_integral=True)
def gaussian(z: Value, n: int) -> Value:
    if n < 0:
        return math.sqrt(math.pi / 2) * erf(math.sqrt(0.5) * z)
    a, h = gaussian_factor(z, n)
    return a * h


@formula(has_integral=True)
def erf(z: Value, n: int) -> Value:
    """erf′(z) = 2g(√2·z)/√π for the Gaussian g."""
    if n < 0:
        return z * erf(z) + decay_m1(-z * z) * (1 / math.sqrt(math.pi))
    if n == 0:
        return elementary.erf(z)
    a, h = gaussian_factor(math.sqrt(2) * z, n - 1)
    return a * math.sqrt(2 ** (n + 1) / math.pi) * h


@formula()
def logsigmoid(z: Value, n: int) -> Value:
    return softplus(-z, n) if n % 2 else -softplus(-z, n)


@formula(has_integral=True)
def tanhshrink(z: Value, n: int) -> Value:
    """z - tanh z, which cancels near 0: there it is the rest of tanh's Taylor series."""
    if n > 0:
        return -tanh(z, n) if n > 1 else tanh(z) ** 2

    def coefficient(k: int) -> float:
        return -sum(sech_polynomial(2, 2 * k + 2)) / math.factorial(2 * k + 3 - n)

    near = series(z * z, coefficient, 0.25) * z ** (3 - n)
    far = 0.5 * z * z - tanh(clamp(z, 1e30), -1) if n else z - tanh(z)
    return select(abs(z) < 0.5, near, far)
