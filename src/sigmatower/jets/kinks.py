"""How often a value can be differentiated before a kink or a jump gives Dirac terms.

A kink travels with the values that are made from it, so it counts only if it reaches a result. A
factor that vanishes at the kink smooths it: relu(z)³ has three derivatives where relu has one.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from sigmatower.algebra.operators import Terms
from sigmatower.dictionary.mathematical import power
from sigmatower.program.calculus import differentiated
from sigmatower.program.values import ZERO, Value, walk


class Kink(NamedTuple):
    #: The operation that made it, for the error.
    name: str
    #: A bit for each variable that can move a point across it.
    variables: int
    #: The highest order of derivative that is free of Dirac terms, once rounded up.
    order: float
    #: The order to which the value vanishes at the kink.
    vanishing: float = 0
    #: What is zero at the kink, element by element, if that is known.
    at: Hashable = None
    #: How often the operation has been differentiated already, for the error.
    taken: int = 0


def mixed(kink: Kink) -> Kink:
    """Once elements have been added up, nothing is known to vanish."""
    return kink._replace(vanishing=0, at=None)


def merged(kinks: Iterable[Kink]) -> tuple[Kink, ...]:
    """The worst of those that lie in the same place."""
    found: dict[tuple[Hashable, int], Kink] = {}
    for kink in kinks:
        other = found.setdefault((kink.at, kink.variables), kink)
        worst = kink if kink.order < other.order else other
        found[kink.at, kink.variables] = worst._replace(
            vanishing=min(kink.vanishing, other.vanishing)
        )
    return tuple(kink for kink in found.values() if kink.order < math.inf and kink.variables)


def through(expression: Value, args: Sequence[tuple[Hashable, Sequence[Kink]]]) -> list[Kink]:
    """The kinks of an expression, given each operand and its kinks."""
    found = []
    for kink in merged(kink for _, kinks in args for kink in kinks):
        known = []
        for arg, kinks in args:
            same = [k for k in kinks if (k.at, k.variables) == (kink.at, kink.variables)]
            known.append((same[0].order, same[0].vanishing) if same else (math.inf, arg is kink.at))
        order, vanishing = _smoothness(expression, known)
        kink = kink._replace(order=order, vanishing=vanishing)
        found.append(kink if kink.at else mixed(kink))
    return found


def _smoothness(expression: Value, known: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """(order, vanishing) at one kink, given those of the operands."""

    def product(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
        return min(a[0] + b[1], b[0] + a[1]), a[1] + b[1]

    found: dict[Value, tuple[float, float]] = {}
    for value in walk([expression], differentiated):
        args = [found[arg] for arg in differentiated(value)]
        if value.op == "operand":
            args = [known[value.data[0]]]
        elif value.op in ("mul", "fma"):
            args = [product(*args[:2]), *args[2:]]
        elif value.op == "div":
            args = [product(args[0], (args[1][0], 0))]
        elif (p := exponent(value)) and p > 0:
            order, vanishing = args[0]
            args = [(order + vanishing * (p - 1), vanishing * p)]
        elif value.op not in ("add", "neg", "select") and value is not ZERO:
            args.append((math.inf, 0))
        orders, vanishings = zip(*args, (math.inf, 1e9), strict=True)
        found[value] = min(orders), min(vanishings)
    return found[expression]


def exponent(value: Value) -> float | None:
    """p, if the value is its first argument to a constant power p that need not be whole."""
    if value.op == "call" and value.data == (power, 0) and value.args[1].op == "constant":
        return float(value.args[1].data)
    if value.op == "call" and not value.data[1]:
        return value.data[0].exponent  # type: ignore[no-any-return]
    return 0.5 if value.op == "sqrt" else None


def left(kinks: Iterable[Kink], polynomials: Sequence[Terms], strict: bool) -> tuple[Kink, ...]:
    """The kinks of these derivatives. If `strict`, one that holds Dirac terms is an error."""
    found = []
    for kink in kinks:
        orders = (sum(kink.variables >> v & 1 for v in m) for p in polynomials for m, _ in p)
        order = max(orders, default=0)
        if strict and order > math.ceil(kink.order):
            raise dirac_terms(kink.name, math.ceil(kink.order) + kink.taken, order + kink.taken)
        lower = mixed(kink)._replace(order=kink.order - order, taken=kink.taken + order)
        found += [lower] * strict if order else [kink]
    return tuple(found)


def dirac_terms(name: str, highest: int, order: int) -> Exception:
    return NotImplementedError(
        f"{name} has derivatives up to order {highest}, and order {order} holds Dirac terms; use a "
        "smooth function (tanh, GELU, SiLU or softplus in place of ReLU), detach() its argument "
        "(stop_gradient in JAX) if the result is meant as a constant, or pass "
        "almost_everywhere=True to leave those terms out"
    )
