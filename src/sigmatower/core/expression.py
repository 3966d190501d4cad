"""A formula of every order from an expression in z, written with arithmetic and other formulas.

`program.calculus` gives each operation's first derivative, and Leibniz's rule carries that to any
order. Only the terms that are not zero are made, so order n of z·σ(1.7z) is two calls. A network's
jets would cost n³ operations for the same, and differentiating n times over, 2ⁿ.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from sigmatower.formulas.mathematical import exp, log, power
from sigmatower.program.calculus import PIECEWISE_CONSTANT, tangent
from sigmatower.program.formula import Formula
from sigmatower.program.programs import operand
from sigmatower.program.recipes import recipe
from sigmatower.program.serial import Serial, deserialise, serialise
from sigmatower.program.values import (
    CONDITIONS,
    CONDITIONS_TAKEN,
    ONE,
    ZERO,
    Value,
    as_value,
    equal,
    in_order,
    keep_nan,
    node,
    select,
)

(VARIABLE,) = operand(0)

_POLYNOMIAL = {"operand", "constant", "add", "neg", "mul", "fma"}
_SUPPORTED = _POLYNOMIAL | CONDITIONS | {"div", "sqrt", "abs", "select", "call"}


class Derivatives:
    """The derivatives of `root`, when those of its variable follow from VARIABLE′ = `rate`."""

    def __init__(self, root: Value, rate: Value = ONE) -> None:
        self._root, self._rate = root, rate
        self._graph = in_order([root, rate])
        self._of = functools.cache(self._step)
        self._polynomials: set[Value] = set()
        self._divides: set[Value] = set()
        self._piecewise: set[Value] = set()
        for value in self._graph:
            if value.op in _POLYNOMIAL and self._polynomials.issuperset(value.args):
                self._polynomials.add(value)
            power = value.op == "call" and value.data[0].name == "power"
            if power or value.op == "div" or self._divides.intersection(value.args):
                self._divides.add(value)
            kinked = value.op == "call" and value.data[0].max_order is not None
            if kinked or value.op == "select" or self._piecewise.intersection(value.args):
                self._piecewise.add(value)

    def order(self, n: int) -> Value:
        for k in range(n + 1):  # from the bottom up, to keep the recursion shallow
            for value in self._graph:
                self._of(value, k)
        return self._of(self._root, n)

    def _leibniz(self, a: Value, b: Value, n: int, terms: Iterable[int], shift: int = 0) -> Value:
        """Σ binom(n, j)·a⁽ʲ⁺ˢʰⁱᶠᵗ⁾·b⁽ⁿ⁻ʲ⁾ over j in `terms`. With a shift, b is a slope at a."""
        total = ZERO
        # Every slope that vanishes far out does so faster than its argument grows, but a log's.
        faded = shift and b.data[0].name not in ("power", "log", "log1pu2")
        for j in terms:
            if (left := self._of(a, j + shift)) is not ZERO:
                right = self._of(b, n - j)
                factors = [left, right]
                if (self._absorbs(b, a) or (faded and a not in self._divides)) and _varies(left):
                    factors[0] = select(equal(right, 0), 0, left)
                if self._absorbs(a, b) and _varies(right):
                    factors[1] = select(equal(left, 0), 0, right)
                total += math.comb(n, j) * factors[0] * factors[1]
        return total

    def _absorbs(self, a: Value, b: Value) -> bool:
        """Whether a zero of a makes their product zero, even where b is not finite.

        It does where a is switched off, like a mask, or is a tail and b a polynomial.
        """
        tail = a not in self._polynomials and self._divides.isdisjoint([a, *a.args])
        return a in self._piecewise or (tail and b in self._polynomials)

    def _step(self, value: Value, n: int) -> Value:
        of, args = self._of, value.args
        if value.op in ("mul", "fma"):
            product = self._leibniz(args[0], args[1], n, range(n + 1))
            return product + of(args[2], n) if args[2:] else product
        if n == 0:
            return node(value.op, *(of(arg, 0) for arg in args), data=value.data)
        if value is VARIABLE:
            return of(self._rate, n - 1)
        if value.op == "div":  # the product rule solved for the quotient; 1/b² might overflow
            return (of(args[0], n) - self._leibniz(value, args[1], n, range(n))) / of(args[1], 0)
        if value.op == "call":
            slope = tangent(value, [ONE, *(ZERO for _ in args[1:])])
            return self._leibniz(args[0], slope, n - 1, range(n), shift=1)
        if value.op in PIECEWISE_CONSTANT:
            return ZERO
        if value.op == "sqrt":
            return tangent(
                of(value, 0), [of(args[0], n) - self._leibniz(value, value, n, range(1, n))]
            )
        # What is left is linear in its arguments, piece by piece.
        slope = tangent(of(value, 0), [of(arg, n) for arg in args])
        return select(equal(of(value, 0), 0), 0, slope) if value.op == "abs" else slope


def _varies(value: Value) -> bool:
    return value.op != "constant"


def formula_of(name: str, root: Value, max_order: int | None = None) -> Formula:
    """The formula whose order 0 is `root`, a function of VARIABLE."""
    derivatives = Derivatives(root)

    def expand(z: Value, n: int) -> Value:
        found = {VARIABLE: z}
        for value in in_order([result := derivatives.order(n)]):
            if value is not VARIABLE:
                found[value] = node(value.op, *(found[arg] for arg in value.args), data=value.data)
        return keep_nan(z, found[result])

    return Formula(name, expand, max_order=max_order)


@recipe
def expression(name: str, serial: Serial) -> Formula:
    root, limits, moving = deserialise(serial), [], {VARIABLE}
    for value in in_order([root]):
        if moving.intersection(value.args):
            moving.add(value)
            if value.op == "call" and value.data[0].max_order is not None:
                limits.append(max(value.data[0].max_order - value.data[1], 0))
            elif value.op in ("abs", "select"):
                limits.append(int(value.op == "abs"))
        if value.op == "operand" and value is not VARIABLE:
            raise ValueError(f"the expression of {name!r} has a variable other than z")
        if value.op not in _SUPPORTED or (value.op == "call" and moving & {*value.args[1:]}):
            raise ValueError(
                f"the expression of {name!r} has no derivative rule for its {value.op!r}; use "
                "arithmetic and dictionary entries whose parameters are numbers"
            )
    return formula_of(name, root, min(limits, default=None))


def is_expression(formula: Formula) -> bool:
    return formula.key.startswith("expression(")


def traced(name: str, function: Callable[[Any], Any]) -> Formula:
    """The formula of a Python function, which is called once, on a symbol."""
    try:
        result = as_value(function(VARIABLE))
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"the expression of {name!r} runs on a symbol, so it takes numbers, arithmetic and "
            "dictionary entries (st.sigmoid(z), st.get_activation('sin')(z)), but no torch, NumPy, "
            "JAX or math functions and no `if`; ActivationSpec(name, forward) takes any function. "
            f"The cause: {error}"
        ) from error
    return expression(name, serialise(_in_formulas(result)))


def _in_formulas(root: Value) -> Value:
    """A power becomes a call, and a comparison used as a number, as in z * (z > 0), 1 or 0."""
    found: dict[Value, Value] = {}

    def number(value: Value) -> Value:
        return select(found[value], 1, 0) if value.op in CONDITIONS else found[value]

    for value in in_order([root]):
        conditions = CONDITIONS_TAKEN.get(value.op, 0)
        args = [*(found[a] for a in value.args[:conditions]), *map(number, value.args[conditions:])]
        found[value] = (
            _power(*args) if value.op == "power" else node(value.op, *args, data=value.data)
        )
    return number(root)


def _power(base: Value, exponent: Value) -> Value:
    if exponent.op == "constant":
        return power(base, 0, exponent)
    return exp(math.log(base.data) * exponent if base.op == "constant" else exponent * log(base))
