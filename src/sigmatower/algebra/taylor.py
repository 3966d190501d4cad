"""Carry channels through a symbolic expression.

Here a jet is a list of values, one per channel. With δ = z - z₀ its part past channel 0, δ vanishes
beyond the algebra's order, so σ(z) = Σ σ⁽ᵐ⁾(z₀)·δᵐ/m! is a finite sum.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from sigmatower.algebra.channels import Algebra
from sigmatower.program.calculus import PIECEWISE_CONSTANT, tangent
from sigmatower.program.formula import expansion
from sigmatower.program.values import (
    ONE,
    ZERO,
    Scalar,
    Value,
    equal,
    node,
    select,
    stand_in,
    walk,
)

#: The value of each channel.
Series: TypeAlias = Sequence[Value]


class Taylor:
    """Arithmetic on jets. `numbers` are the run-time numbers of the algebra's product table."""

    def __init__(self, algebra: Algebra, numbers: Sequence[Value] = ()) -> None:
        self._algebra, self._numbers = algebra, numbers

    def constant(self, value: Value) -> Series:
        return [value] + [ZERO] * (self._algebra.size - 1)

    def lift(self, values: Sequence[Value], inputs: Mapping[Value, Series]) -> list[Series]:
        """The jets of `values`, given those of their `inputs`."""
        jets = dict(inputs)
        for value in walk(values, lambda v: () if v in inputs else v.args):
            if value not in jets:
                jets[value] = self._step(value, [jets[arg] for arg in value.args])
        return [jets[value] for value in values]

    def multiply(self, a: Series, b: Series, over: int = 1) -> Series:
        """a·b/over. Only jets that are zero in channel 0 may have a divisor."""
        # Terms with the same coefficient are added first, and multiplied by it once.
        groups: dict[tuple[int, int, int | None], Value] = defaultdict(lambda: ZERO)
        square = all(x is y for x, y in zip(a, b, strict=True))
        for k, i, j, multiple, number in self._algebra.products:
            group = k, multiple * (2 if square and i != j else 1), number
            groups[group] += a[i] * b[j]
            if i != j and not square:
                groups[group] += a[j] * b[i]
        product = [a[0] * b[0]]
        product += [
            2 * a[0] * x if square else a[0] * y + x * b[0]
            for x, y in zip(a[1:], b[1:], strict=True)
        ]
        for (k, multiple, number), total in groups.items():
            product[k] += (
                multiple / over * (ONE if number is None else self._numbers[number]) * total
            )
        return product

    def series(self, z: Series, derivative: Callable[[int], Scalar], exponent: float = 0) -> Series:
        """Σ derivative(m)·δᵐ/m! over m ≥ 1. Within δᵐ, the factorial cancels the binomials.

        For zᵖ, give the `exponent`. Where a smooth z ≥ 0 is 0, δ is of second order, so zᵖ has
        every derivative below 2p although its own past p are infinite.
        """
        powers = [self.constant(ONE), [ZERO, *z[1:]]]
        total = list(self.constant(ZERO))
        for m in range(1, self._algebra.order + 1):
            if m > 1:
                half = m // 2
                powers.append(self.multiply(powers[half], powers[m - half], math.comb(m, half)))
            factor = derivative(m)
            for k, power in enumerate(powers[m]):
                idle = exponent < m < 2 * exponent and power is not ZERO
                total[k] += (
                    select(equal(power, 0) & equal(z[0], 0), 0, factor) if idle else factor
                ) * power
        return total

    def _step(self, value: Value, args: list[Series]) -> Series:
        """One operation. Channel 0 is always the operation itself, on the arguments' channel 0."""
        at = node(value.op, *(jet[0] for jet in args), data=value.data)
        if value.op == "without":  # a mask of channels that are zero whatever the tower gives
            return [x if m is ZERO else select(m > 0, 0, x) for x, m in zip(*args, strict=True)]
        moving = [any(channel is not ZERO for channel in jet[1:]) for jet in args]
        if not any(moving) or value.op in PIECEWISE_CONSTANT:
            return self.constant(at)
        a, b = args[0], args[min(1, len(args) - 1)]
        jet: Series
        match value.op:
            case "mul":
                jet = self.multiply(a, b)
            case "fma":
                jet = _add(args[2], self.multiply(a, b))
            case "div":
                # a/b = q + (δa - q·δb)/b. Powers of δb/b₀ stay in range; those of 1/b₀ may not.
                inverse = 1 / b[0]
                rest = [ZERO, *_times(inverse, _add(a, _times(-at, b)))[1:]]
                geometric = self.series(_times(inverse, b), lambda m: _falling(-1, m))
                jet = self.multiply(rest, [ONE, *geometric[1:]])
            case "sqrt":
                jet = self.series(_times(1 / a[0], a), lambda m: at * _falling(0.5, m))
            case "call" if any(moving[1:]):
                # Each argument is sealed, or a sum in the formula would fuse with its factors.
                sealed = {stand_in(x[0], x[0], tag=object()): x for x in args}
                jet = self.lift([expansion(node("call", *sealed, data=value.data))], sealed)[0]
            case "call":
                function, n = value.data
                jet = self.series(
                    a,
                    lambda m: function(a[0], n + m, *at.args[1:]),
                    (function.exponent or 0) * (not n),
                )
            case _:  # the others are linear wherever they have a derivative
                jet = [tangent(at, moved) for moved in zip(*args, strict=True)]
        return [at, *jet[1:]]


def _add(a: Series, b: Series) -> Series:
    return [x + y for x, y in zip(a, b, strict=True)]


def _times(factor: Value, jet: Series) -> Series:
    return [factor * channel for channel in jet]


def _falling(p: float, m: int) -> float:
    """The m-th derivative of zᵖ at 1."""
    return math.prod(p - i for i in range(m))
