"""Linear differential operators with constant coefficients, written as polynomials."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

#: The columns to differentiate in, sorted: (0, 1, 1) is ∂₀∂₁².
Monomial: TypeAlias = tuple[int, ...]
Polynomial: TypeAlias = dict[Monomial, float]
#: A polynomial's items, which can be hashed.
Terms: TypeAlias = tuple[tuple[Monomial, float], ...]

HIGHEST_OPERATOR_ORDER = 16
_MOST_TERMS = 300_000
_ARITHMETIC = {"add": "__add__", "sub": "__sub__", "mul": "__mul__", "__rsub__": "__rsub__"}


@dataclass(frozen=True, eq=False)
class Operator:
    """A sum of polynomials in the partial derivatives, each times some tensors.

    Tensors are kept as they are and read when the operator is applied, so an operator built once
    follows a coefficient that is being learned.
    """

    #: The number of input columns; None for a plain multiple of the value.
    dimension: int | None
    terms: tuple[tuple[tuple[Any, ...], Polynomial], ...]

    __array_ufunc__ = None  # NumPy defers to the reflected operators

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        """Arithmetic with a tensor. torch's compiler tries this, and no reflected operator."""
        name = function.__name__
        if name in _ARITHMETIC and not kwargs:
            return getattr(as_operator(args[0]), _ARITHMETIC[name])(args[1])
        if name in ("__rdiv__", "__rtruediv__"):
            return args[1].__truediv__(args[0])
        return NotImplemented

    @property
    def frozen(self) -> list[tuple[tuple[Any, ...], Terms]]:
        return [(factors, tuple(polynomial.items())) for factors, polynomial in self.terms]

    @property
    def order(self) -> int:
        return max([0, *[len(m) for _, polynomial in self.terms for m in polynomial]])

    def __add__(self, other: Any) -> Operator:
        other = as_operator(other)
        return _collect(_dimension(self, other), [*self.terms, *other.terms])

    def __mul__(self, other: Any) -> Operator:
        other = as_operator(other)
        check_order(self.order + other.order)
        sizes = [sum(len(polynomial) for _, polynomial in o.terms) for o in (self, other)]
        if math.prod(sizes) > _MOST_TERMS:
            raise ValueError(f"this product of operators has more than {_MOST_TERMS} terms")
        products = [
            (left + right, {tuple(sorted(m + n)): a * b for n, b in q.items()})
            for left, p in self.terms
            for right, q in other.terms
            for m, a in p.items()
        ]
        return _collect(_dimension(self, other), products)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Operator:
        return self * -1

    def __pos__(self) -> Operator:
        return self

    def __sub__(self, other: Any) -> Operator:
        return self + -as_operator(other)

    def __rsub__(self, other: Any) -> Operator:
        return -self + as_operator(other)

    def __truediv__(self, other: Any) -> Operator:
        if isinstance(other, Operator):
            raise TypeError("an operator can be divided by a number only")
        if isinstance(other, Real):
            return self * (1 / other)
        as_operator(other)
        return self * Operator(None, (((_Reciprocal(other),), {(): 1.0}),))

    def __pow__(self, exponent: int) -> Operator:
        if not isinstance(exponent, Real) or exponent < 0 or exponent % 1:
            raise ValueError(f"an operator's power must be a whole number ≥ 0, got {exponent!r}")
        check_order(max(self.order, 1) * exponent)
        result = Operator(self.dimension, (((), {(): 1.0}),))
        for _ in range(int(exponent)):
            result = result * self
        return result

    def __repr__(self) -> str:
        texts = ["tensor·" * len(factors) + f"({describe(p)})" for factors, p in self.terms]
        return " + ".join(texts) if len(texts) != 1 or self.terms[0][0] else texts[0][1:-1]


@dataclass(frozen=True, eq=False)
class _Reciprocal:
    """A factor that divides by a tensor, which like any other is read at each use."""

    divisor: Any

    def reshape(self, shape: tuple[int, ...]) -> Any:
        return 1 / self.divisor.reshape(shape)


def partials(dimension: int) -> tuple[Operator, ...]:
    """One symbol per input column. They combine with +, -, * and ** into operators.

    >>> dt, dx = partials(2)
    >>> dt - 0.01 * dx**2
    ∂0 - 0.01·∂1^2
    """
    if not isinstance(dimension, Integral) or dimension < 1:
        raise ValueError(f"the number of input columns must be at least 1, got {dimension!r}")
    return tuple(Operator(dimension, (((), {(d,): 1.0}),)) for d in range(dimension))


def as_operator(x: Any) -> Operator:
    """A number or a tensor of one number is that multiple of the value."""
    if isinstance(x, Operator):
        return x
    if isinstance(x, Real):
        if not abs(float(x)) < math.inf:
            raise ValueError(f"a coefficient must be finite, got {x}")
        return Operator(None, (((), {(): float(x)}),))
    if not hasattr(x, "shape") or "complex" in str(x.dtype):
        raise TypeError(f"an operator is made of st.partials, real numbers and tensors, got {x!r}")
    if math.prod(x.shape) != 1:
        raise ValueError(
            f"a coefficient is one number, got shape {tuple(x.shape)}; for one that varies, ask "
            "for the derivative alone and multiply the result"
        )
    return Operator(None, (((x,), {(): 1.0}),))


def describe(polynomial: Polynomial) -> str:
    def term(monomial: Monomial, coefficient: float) -> str:
        powers = [f"∂{d}" + f"^{e}" * (e > 1) for d, e in Counter(monomial).items()]
        number = [f"{float(coefficient):g}"] * (coefficient != 1 or not monomial)
        return "·".join(number + powers)

    return " + ".join(term(*item) for item in polynomial.items()).replace("+ -", "- ") or "0"


def _collect(dimension: int | None, terms: list[tuple[tuple[Any, ...], Polynomial]]) -> Operator:
    """Add up the polynomials that have the same tensors."""
    groups: dict[object, tuple[tuple[Any, ...], Polynomial]] = {}
    for factors, polynomial in terms:
        # In any order. A compiler cannot sort identities.
        key = frozenset([(id(a), sum([a is b for b in factors])) for a in factors])
        _, total = groups.setdefault(key, (factors, {}))
        for monomial, coefficient in polynomial.items():
            total[monomial] = total.get(monomial, 0.0) + coefficient
            if not abs(total[monomial]) < math.inf:
                raise ValueError("a coefficient of this operator overflows; rescale it")
            if not total[monomial]:
                del total[monomial]
    return Operator(dimension, tuple(groups.values()))


def _dimension(a: Operator, b: Operator) -> int | None:
    if a.dimension and b.dimension and a.dimension != b.dimension:
        raise ValueError(
            f"cannot combine symbols of partials({a.dimension}) and of partials({b.dimension})"
        )
    return a.dimension or b.dimension


def check_order(order: float) -> None:
    if order > HIGHEST_OPERATOR_ORDER:
        raise ValueError(f"operators go up to order {HIGHEST_OPERATOR_ORDER}, got order {order}")
