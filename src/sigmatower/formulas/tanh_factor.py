"""The derivatives of tanh, from which those of the whole logistic family follow.

With t = tanh z, h = sech z and u = h², tanh⁽ⁿ⁾ = t^[n even]·Qₙ(u)·h·h for a polynomial Qₙ with
whole coefficients. Both t and h keep their relative accuracy everywhere, which 1 - t² does not.
tanh′ is sech², and the derivatives of sech itself have the same form.
"""

import functools
from decimal import Decimal, localcontext
from typing import NamedTuple

from sigmatower.program.elementary import constant_factor, decay, decay_m1
from sigmatower.program.values import ONE, Value, copysign, horner, native, select

# Past this order the coefficients of Qₙ cancel, and it is evaluated as a product over its roots.
_HIGHEST_HORNER_ORDER = 8


class Hyperbolic(NamedTuple):
    tanh: Value
    sech: Value
    #: e = exp(-|z|), and 1/(1 + e²).
    decay: Value
    reciprocal: Value


def hyperbolic(z: Value) -> Hyperbolic:
    """tanh and sech from one exponential and one division."""
    c, y = constant_factor(z)
    e, m = decay(-abs(c) * abs(y)), decay_m1(-abs(c) * abs(y))
    reciprocal = 1 / (1 + e * e)
    tanh = native("tanh", z, otherwise=copysign(m * (2 + m) * reciprocal, y if c > 0 else z))
    return Hyperbolic(tanh, (e + e) * reciprocal, e, reciprocal)


def tanh_factor(at: Hyperbolic, n: int, times: float = 1) -> Value:
    """times·tanh⁽ⁿ⁾/sech², for n ≥ 1."""
    return sech_factor(at, 2, n - 1, times)


def sech_factor(at: Hyperbolic, power: int, n: int, times: float = 1) -> Value:
    """times·(sechᵖ)⁽ⁿ⁾/sechᵖ, for p = `power`."""
    t, u = at.tanh, at.sech * at.sech
    odd = t if n % 2 else ONE
    if n < _HIGHEST_HORNER_ORDER:
        return odd * horner(u, [times * c for c in sech_polynomial(power, n)])
    product = odd * (times * (-1.0 * power) ** n)
    square = select(u < 0.25, 1 - u, t * t)  # every factor repeats its rounding error
    for root in _roots(power, n):
        product = product * (square - u * root)
    return product


@functools.cache
def sech_polynomial(power: int, n: int) -> tuple[int, ...]:
    """Q, ascending, with (hᵖ)⁽ⁿ⁾ = t^[n odd]·Q(u)·hᵖ, by t′ = u, h′ = -th and t² = 1 - u."""
    if n == 0:
        return (1,)
    before = sech_polynomial(power, n - 1)
    slope = [-(2 * k + power) * c for k, c in enumerate(before)]
    if n % 2:
        return tuple(slope)
    shifted = [0, *(c - s for c, s in zip(before, slope, strict=True))]
    return tuple(a + b for a, b in zip([*slope, 0], shifted, strict=True))


@functools.cache
def _roots(power: int, n: int) -> tuple[float, ...]:
    """sinh² z at each positive root z of (sechᵖ)⁽ⁿ⁾.

    Reversed, Q is a polynomial in cosh² z whose roots are all real and above 1, so Newton's method
    climbs to the smallest from the left, and dividing that one out is stable.
    """
    with localcontext(prec=40 + n):
        descending = [Decimal(c) for c in sech_polynomial(power, n)]
        roots, x = [], Decimal(1)
        while len(descending) > 1:
            step = x
            while abs(step) > x.scaleb(-20 - n // 2):
                quotient, slope = [descending[0]], Decimal(0)
                for c in descending[1:]:
                    slope = slope * x + quotient[-1]
                    quotient.append(quotient[-1] * x + c)
                step = quotient.pop() / slope
                x -= step
            roots.append(float(x - 1))
            descending = quotient
    return tuple(roots)
