"""huber, arctan and log1pu2: the activations whose derivatives belong to robust estimation."""

import functools
import math
from typing import Any

from sigmatower.core.ranges import positive, within
from sigmatower.core.registry import built_in, register_activation
from sigmatower.core.spec import ActivationSpec
from sigmatower.program.elementary import HUGE, LARGEST, atan, log1p, series
from sigmatower.program.formula import formula
from sigmatower.program.values import Value, clamp, keep_nan, select


@within(positive)
@formula(max_order=2, has_integral=True)
def huber(z: Value, n: int, tau: Value) -> Value:
    clipped = clamp(z, tau)
    if n < 0:
        return clipped**3 * (1 / 6) + 0.5 * abs(clipped) * z * abs(z - clipped)
    if n < 2:
        return clipped if n else clipped * (z - 0.5 * clipped)
    return keep_nan(z, select(abs(z) <= tau, n == 2, 0))


def _pole(z: Value, n: int) -> tuple[Value, Value]:
    """The real and imaginary parts of the n-th derivative of log(z - i), for n ≥ 1.

    That is (-1)ⁿ⁻¹(n - 1)!·wⁿ with w = (z + i)/(1 + z²). Each order is a product of two lower ones,
    with the factorials kept inside so that wⁿ cannot underflow before the result does.
    """

    @functools.cache
    def order(k: int) -> tuple[Value, Value]:
        if k == 1:
            huge = abs(z) > HUGE
            q = 1 / select(huge, z, 1 + z * z)
            return select(huge, q, z * q), select(huge, q * q, q)
        (a, b), (c, d) = order(k // 2), order(k - k // 2)
        ratio = float(-(k // 2) * math.comb(k - 1, k // 2))
        a, b = ratio * a, ratio * b
        return a * c - b * d, a * d + b * c

    return order(n)


@formula(has_integral=True)
def arctan(z: Value, n: int) -> Value:
    if n < 0:
        return z * atan(z) - 0.5 * log1pu2(clamp(z, LARGEST))
    return _pole(z, n)[1] if n else atan(z)


@formula(has_integral=True)
def log1pu2(z: Value, n: int) -> Value:
    if n < 0:
        near = series(z * z, lambda k: (-1) ** k / ((k + 1) * (2 * k + 3)), 0.25) * z**3
        return select(abs(z) < 0.5, near, z * (log1pu2(z) - 2) + 2 * atan(z))
    if n:
        return 2 * _pole(z, n)[0]
    huge = abs(z) > HUGE
    return select(huge, 2, 1) * log1p(select(huge, abs(z), z * z))


HUBER = built_in(
    huber,
    "proximal",
    "projection onto [-τ, τ]; z minus it is ISTA's soft-shrink",
    parameters={"tau": 1.0},
    positive=("tau",),
)
ARCTAN = built_in(arctan, "proximal", "Cauchy IRLS weight 1/(1 + z²)", aliases=("atan",))
LOG1PU2 = built_in(log1pu2, "proximal", "redescending influence function 2z/(1 + z²)")


def make_huber_spec(tau: Any = 1.0, register: bool = False) -> ActivationSpec:
    """The Huber function whose derivative is clip(z, -tau, tau).

    >>> make_huber_spec(2.5).name
    'huber_tau2.5'
    """
    spec = HUBER.with_parameters(tau=tau)
    if isinstance(tau := spec.parameters["tau"], float):
        if tau == 1:
            return HUBER
        spec = spec.variant(f"huber_tau{tau:g}")
    return register_activation(spec) if register else spec
