"""Formulas that keep their parameters in range, wherever an optimiser has moved them.

A parameter is mirrored at the edge of its range. Unlike a clamp, that leaves it a gradient, and
unlike a change of variable, it leaves every value within the range as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

from sigmatower import backends
from sigmatower.program.formula import Formula
from sigmatower.program.recipes import recipe
from sigmatower.program.values import ZERO, Value, equal, select, stand_in

Mirror = Callable[..., Sequence[Value]]

_MIRRORS: dict[str, Mirror] = {}


def positive(*parameters: Value) -> Sequence[Value]:
    """For a last parameter that is greater than zero."""
    *others, x = parameters
    return *others, stand_in(select(equal(x, 0), 2.0**-30, abs(x)), abs(x))


def not_negative(x: Value) -> Sequence[Value]:
    return (abs(x),)


def ordered(low: Value, high: Value) -> Sequence[Value]:
    return select(low > high, high, low), select(low > high, low, high)


def within(mirror: Mirror) -> Callable[[Formula], Formula]:
    """Declare the range of a formula's parameters."""

    def declare(formula: Formula) -> Formula:
        expand, _MIRRORS[formula.key] = formula.expand, mirror
        formula.expand = lambda z, n, *parameters: expand(z, n, *mirror(*parameters))
        return formula

    return declare


@recipe
def parameter_in_use(formula: Formula, index: int) -> Formula:
    """One mirrored parameter, as a function of them all. z gives only the dtype."""

    def expand(z: Value, n: int, *parameters: Value) -> Value:
        return ZERO if n else _MIRRORS[formula.key](*parameters)[index]

    return Formula(formula.name, expand, formula.parameters)


def in_use(formula: Formula | None, parameters: dict[str, Any]) -> dict[str, Any]:
    """The values that a formula works with. One that is in range stays the same object."""
    given, used = list(parameters.values()), dict(parameters)
    arrays = [value for value in given if not isinstance(value, float)]
    if formula and formula.key in _MIRRORS and arrays:
        for index, (name, value) in enumerate(parameters.items()):
            mirrored = backends.derivative(parameter_in_use(formula, index), 0, arrays[0], given)
            if not backends.all_within(1.0 * (mirrored == value), 0, 2):
                used[name] = mirrored
    return used
