"""Every order of a function that solves σ′ = P(σ).

The textbook tower, a polynomial in σ for each order, has lost the tails with σ's own rounding. So,
in order of preference: an expression is differentiated as it stands; up to degree 2 the equation is
solved in dictionary entries; only what remains gets its orders from σ's value.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sigmatower import backends
from sigmatower.core.expression import VARIABLE, Derivatives, formula_of, traced
from sigmatower.formulas.mathematical import exp
from sigmatower.formulas.smooth import sigmoid, tanh
from sigmatower.formulas.trigonometric import cot, coth, tan
from sigmatower.program.formula import Formula, Order
from sigmatower.program.recipes import recipe
from sigmatower.program.values import Value, horner

Function = Callable[[Any], Any]
Polynomial = tuple[float, ...]


def checked_polynomial(name: str, polynomial: Iterable[float]) -> Polynomial:
    given = list(polynomial) if isinstance(polynomial, Iterable) else []
    if not given or not all(isinstance(c, Real) and math.isfinite(c) for c in given):
        raise ValueError(
            f"the polynomial of {name!r} must be finite ascending coefficients, got {polynomial!r}"
        )
    return tuple(map(float, given))


def solve(name: str, forward: Function, polynomial: Polynomial) -> Formula | None:
    """A formula for `forward` if there is one, after checking that it has this polynomial."""
    formula = None
    with contextlib.suppress(TypeError):
        formula = traced(name, forward)
    _check(name, _function(formula) if formula else forward, polynomial)
    if formula or any(polynomial[3:]):
        return formula
    z = np.outer([-1, 1], [0, *np.geomspace(0.01, 100, 25)]).ravel()
    given = _sample(forward, z)
    with np.errstate(all="ignore"):
        solved = traced(name, lambda z: _solution(z, given[0], *(*polynomial, 0, 0)[:3]))
        # σ(0) fixes the solution, unless it has rounded away in a tail or to float32.
        same = np.isclose(_function(solved)(z), given, rtol=1e-11, atol=1e-14)
    return solved if given.dtype == np.float64 and same[np.isfinite(given)].all() else None


def _function(formula: Formula) -> Function:
    return lambda z: backends.derivative(formula, 0, z, ())


def _sample(forward: Function, z: NDArray[Any]) -> NDArray[Any]:
    """Nothing says which kind of array the function takes: torch's refuse NumPy's."""
    torch, jax = map(sys.modules.get, ("torch", "jax"))
    with np.errstate(all="ignore"), jax.enable_x64(True) if jax else contextlib.nullcontext():
        try:
            return np.asarray(forward(z))
        except (TypeError, AttributeError, ValueError) as error:
            if torch:
                with contextlib.suppress(TypeError, AttributeError, ValueError, RuntimeError):
                    return np.asarray(forward(torch.from_numpy(z)).detach())
            raise TypeError(
                "from_riccati needs a function of float64 NumPy, torch or JAX arrays, so none from "
                f"`math` and no `if`. The cause: {error}"
            ) from error


def _check(name: str, forward: Function, polynomial: Polynomial) -> None:
    """Compare P(σ) with central differences. A few points may lie beside a pole."""
    z = np.outer([-1, 1], np.geomspace(0.03, 30, 16)).ravel()
    value = _sample(forward, z)
    epsilon = float(np.finfo(np.result_type(value, np.float32)).eps)
    step = epsilon ** (1 / 3) / 4
    with np.errstate(all="ignore"):
        slope = (_sample(forward, z + step) - _sample(forward, z - step)) / (2 * step)
        claimed = np.polyval(polynomial[::-1], value)
        noise = 16 * epsilon / step * (abs(value) + abs(z * slope))
        excess = abs(slope - claimed) - noise - math.sqrt(step) * abs(slope) / 8
        # Where σ is flat, any polynomial with a root there would pass.
        telling = abs(slope) + abs(claimed) > 4 * noise
    if not np.isfinite(value).any() or 4 * (excess[telling] > 0).sum() > telling.sum():
        i = np.nan_to_num(excess, nan=-math.inf).argmax()
        raise ValueError(
            f"{name!r} does not solve σ′ = P(σ) with the ascending coefficients {polynomial}: "
            f"at z = {z[i]:.3g}, σ′ is {slope[i]:.6g} and P(σ) is {claimed[i]:.6g}"
        )


def _solution(z: Value, start: np.float64, a: float, b: float, c: float) -> Any:
    """The solution of σ′ = a + bσ + cσ² with σ(0) = start."""
    if c == 0:
        return (start + a / b) * exp(b * z) - a / b if b else start + a * z
    middle, square = -b / (2 * c), (b * b - 4 * a * c) / (4 * c * c)
    r, y = math.sqrt(abs(square)), start - middle
    rate = -c * r
    if square == 0:
        return middle + 1 / (1 / y - c * z)
    if abs(y) > r:
        function, inverse = (coth, np.arctanh) if square > 0 else (cot, np.arctan)
        return middle + r * function(rate * z + inverse(r / y))
    if square < 0:
        return middle + r * tan(np.arctan(y / r) - rate * z)
    if a == 0:  # one asymptote is zero, and that tail keeps its relative accuracy
        shift = np.log(start / (2 * middle - start))
        return 2 * middle * sigmoid(b * z + shift)
    return middle + r * tanh(rate * z + np.arctanh(y / r))


@recipe
def riccati_order(polynomial: Polynomial, n: Order) -> Formula:
    """σ⁽ⁿ⁾ as a function of σ, by Leibniz's rule on P(σ), which cancels far less than Horner's."""
    name = f"order {n} of a Riccati equation"

    @functools.cache
    def expanded() -> Formula:
        return formula_of(name, Derivatives(VARIABLE, horner(VARIABLE, polynomial)).order(n))

    return Formula(name, lambda value, k: expanded().expand(value, k))
