"""Symbolic scalars, and the dozen operations that every back end implements.

Python arithmetic on a `Value` records a graph. Equal terms are one object, so formulas share
whatever they have in common without knowing of each other.

A product is fused into the sum that uses it when the sum is written, and never by a compiler.
The rounding of a term therefore depends on that term alone, not on the program around it.
"""

from __future__ import annotations

import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Container, Iterable, Sequence
from numbers import Real
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

Scalar: TypeAlias = "Value | float"
Node = TypeVar("Node")

#: The operations whose value is true or false.
CONDITIONS = frozenset({"less", "less_equal", "equal", "and", "or", "not"})
#: How many of an operation's first arguments are such conditions.
CONDITIONS_TAKEN = {"select": 1, "branch": 1, "not": 1, "and": 2, "or": 2}


class Value:
    """One operation on earlier values. Make them with arithmetic and the functions below."""

    __slots__ = ("__weakref__", "args", "data", "expansion", "op")
    __array_ufunc__ = None  # NumPy scalars defer to the reflected operators

    def __init__(self, op: str, args: tuple[Value, ...], data: Any) -> None:
        self.op, self.args, self.data = op, args, data
        self.expansion: Value | None = None

    def __bool__(self) -> bool:
        raise TypeError("a symbolic value has no truth value; use `select` in place of `if`")

    def __neg__(self) -> Value:
        if self.op == "constant":
            return constant(0.0 - self.data)
        if self.op == "mul":
            return -self.args[0] * self.args[1]
        return self.args[0] if self.op == "neg" else _interned("neg", (self,))

    def __add__(self, other: Scalar) -> Value:
        a, b = self, as_value(other)
        if a is ZERO or b is ZERO:
            return b if a is ZERO else a
        if a.op == b.op == "constant":
            return constant(a.data + b.data)
        if b.op == "mul":
            return _interned("fma", (*b.args, a))
        return _interned("fma", (*a.args, b)) if a.op == "mul" else _interned("add", (a, b))

    def __mul__(self, other: Scalar) -> Value:
        a, b = self, as_value(other)
        if b.op == "constant":
            if a.op == "constant":
                return constant(a.data * b.data + 0.0)
            a, b = b, a
        if a.op == "constant" and a.data in (0, 1, -1):
            return ZERO if a.data == 0 else b if a.data == 1 else _interned("neg", (b,))
        return _interned("mul", (a, b))

    def __truediv__(self, other: Scalar) -> Value:
        return self if self is ZERO or as_value(other) is ONE else node("div", self, other)

    def __pow__(self, exponent: Scalar) -> Value:
        """A whole power by repeated squaring. Only a user's expression may hold any other."""
        if isinstance(exponent, Value) or as_value(exponent).data % 1:
            return node("power", self, exponent)
        if exponent < 0:
            return (1 / self) ** -exponent
        if exponent < 2:
            return self if exponent else ONE
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def __rpow__(self, base: float) -> Value:
        if not as_value(base).data > 0:
            raise ValueError(f"the base of a symbolic exponent must be positive, got {base}")
        return node("power", base, self)

    def __pos__(self) -> Value:
        return self

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Scalar) -> Value:
        return self + -as_value(other)

    def __rsub__(self, other: float) -> Value:
        return as_value(other) + -self

    def __rtruediv__(self, other: float) -> Value:
        return as_value(other) / self

    def __abs__(self) -> Value:
        return node("abs", self)

    def __lt__(self, other: Scalar) -> Value:
        return node("less", self, other)

    def __le__(self, other: Scalar) -> Value:
        return node("less_equal", self, other)

    def __gt__(self, other: Scalar) -> Value:
        return node("less", other, self)

    def __ge__(self, other: Scalar) -> Value:
        return node("less_equal", other, self)

    def __eq__(self, other: Any) -> Any:
        """Against a number it is a condition, where a plain False would be a silent wrong mask."""
        return equal(self, other) if isinstance(other, float | int) else self is other

    def __ne__(self, other: Any) -> Any:
        return ~equal(self, other) if isinstance(other, float | int) else self is not other

    __hash__ = object.__hash__

    def __and__(self, other: Value) -> Value:
        return node("and", self, other)

    def __or__(self, other: Value) -> Value:
        return node("or", self, other)

    def __invert__(self) -> Value:
        return node("not", self)


class _Entry(weakref.ref[Value]):
    __slots__ = ("key",)
    key: Any


# A WeakValueDictionary would triple the cost of a node, and need a lock that a fork could inherit.
_INTERNED: dict[Any, _Entry] = {}


def _forget(entry: _Entry, table: Any = _INTERNED, remove: Any = _remove_dead_weakref) -> None:
    remove(table, entry.key)  # defaults, since a value may outlive this module's globals


def _interned(op: str, args: tuple[Value, ...], data: Any = None) -> Value:
    # hex() tells -0.0 from 0.0 and makes NaN equal to itself.
    key = op, args, data.hex() if op == "constant" else data
    entry = _INTERNED.get(key)
    while entry is None or (found := entry()) is None:
        if entry is not None:
            _forget(entry)
        made = Value(op, args, data)
        entry = _Entry(made, _forget)
        entry.key = key
        # Another thread's twin wins if it came first: two would each have half the derivatives.
        entry = _INTERNED.setdefault(key, entry)
    return found


def node(op: str, *args: Scalar, data: Any = None) -> Value:
    """The one value that is `op` of `args`, with no simplification."""
    return _interned(op, tuple(map(as_value, args)), data)


def constant(number: float) -> Value:
    return _interned("constant", (), float(number))


def as_value(x: Scalar) -> Value:
    if isinstance(x, Value):
        return x
    if not isinstance(x, (float, int, Real)):  # the first two are ten times quicker to test
        raise TypeError(f"a formula takes symbolic values and real numbers, got {type(x).__name__}")
    return constant(x)


ZERO, ONE = constant(0), constant(1)


def equal(a: Scalar, b: Scalar) -> Value:
    return node("equal", a, b)


def select(condition: Value, yes: Scalar, no: Scalar) -> Value:
    yes, no = as_value(yes), as_value(no)
    return yes if yes is no else node("select", condition, yes, no)


def branch(condition: Value, rare: Scalar, usual: Scalar) -> Value:
    """`select`, but a kernel may skip the work of `rare` for a vector that has no use for it."""
    rare, usual = as_value(rare), as_value(usual)
    return rare if rare is usual else node("branch", condition, rare, usual)


def at_most(x: Value, bound: Scalar) -> Value:
    """The smaller of the two. A NaN in `x` stays."""
    return select(x > bound, bound, x)


def at_least(x: Value, bound: Scalar) -> Value:
    """The larger of the two. A NaN in `x` stays."""
    return select(x < bound, bound, x)


def clamp(x: Value, bound: Scalar) -> Value:
    """`x` held within ±bound. A NaN stays."""
    return at_most(at_least(x, -as_value(bound)), bound)


def keep_nan(x: Value, result: Scalar) -> Value:
    """`result`, or NaN where `x` is NaN: for results that arithmetic does not tie to `x`."""
    return select(equal(x, x), result, x)


def copysign(magnitude: Scalar, sign: Value) -> Value:
    return node("copysign", magnitude, sign)


def sqrt(x: Value) -> Value:
    return node("sqrt", x)


def nearest(x: Value) -> Value:
    """The nearest whole number, ties to even."""
    return node("round", x)


def by_precision(single: Scalar, double: Scalar) -> Value:
    """The first in a float32 program and the second in a float64 one."""
    return node("by_precision", single, double)


def native(name: str, *args: Value, otherwise: Value) -> Value:
    """The back end's own function `name` where it has a good one."""
    return node("native", otherwise, *args, data=name)


def stand_in(value: Value, like: Value, tag: object = None) -> Value:
    """Evaluates as `value` and differentiates as `like`, another form of the same function."""
    return node("stand_in", value, like, data=tag)


def horner(x: Value, coefficients: Sequence[Scalar]) -> Value:
    """The polynomial with these ascending coefficients."""
    total = ZERO
    for coefficient in reversed(coefficients):
        total = coefficient + total * x
    return total


def walk(
    roots: Iterable[Node], children: Callable[[Node], Sequence[Node]], known: Container[Node] = ()
) -> list[Node]:
    """Every node under `roots`, once, each after its children, with no look under `known` ones.

    It does not recurse, since graphs outgrow Python's stack.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    pending = [iter(roots)]
    while True:
        for item in pending[-1]:
            if item not in seen and item not in known:
                seen.add(item)
                path.append(item)
                pending.append(iter(children(item)))
                break
        else:
            if not path:
                return order
            pending.pop()
            order.append(path.pop())


def in_order(roots: Iterable[Value]) -> list[Value]:
    return walk(roots, attrgetter("args"))


def usual_order(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """`in_order`, less the `known` values and whatever only the rare side of a branch needs."""
    return walk(roots, lambda v: v.args[::2] if v.op == "branch" else v.args, known)


def most_live(order: Sequence[Value]) -> int:
    """The most values that wait in registers at one time, when computed in this order."""
    live: set[Value] = set()
    most = 1
    for value in reversed(order):
        live.discard(value)
        live.update(arg for arg in value.args if arg.op != "constant")
        most = max(most, len(live))
    return most
