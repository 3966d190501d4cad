"""The fewest derivatives that must be carried through a network to apply some operators.

An operator is a polynomial P(ξ). Take the span of the requested polynomials and all their
derivatives, and row-reduce it to a basis B₀ = 1, B₁, …, each with a pivot monomial pᵢ that no other
has. Channel k of a value f is Bₖ(∂)f. The channels of a product need no others:

    Bₖ(∂)(f·g) = Σ cₖᵢⱼ·Bᵢ(∂)f·Bⱼ(∂)g
    cₖᵢⱼ = [coefficient of ξ^(pᵢ + pⱼ) in Bₖ]·binom(pᵢ + pⱼ, pᵢ)
"""

import functools
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sigmatower.algebra.operators import (
    HIGHEST_OPERATOR_ORDER,
    Monomial,
    Polynomial,
    Terms,
    check_order,
)
from sigmatower.algebra.squares import lowest_rank
from sigmatower.program.recipes import Keyed, recipe
from sigmatower.program.values import walk

MOST_CHANNELS = 6000
MOST_PRODUCTS = 50_000
# About half a second. Of the powers of Laplacians within the other limits, Δ² in 107 inputs takes
# the most, 0.8 million.
_MOST_STEPS = 1_000_000

#: (k, i, j, multiple, number): cₖᵢⱼ = cₖⱼᵢ is `multiple`, times run-time number `number` unless
#: that is None. Only 0 < i ≤ j are listed, since c₀₀₀ = cₖ₀ₖ = 1 always.
Product: TypeAlias = tuple[int, int, int, int, int | None]
_Exact: TypeAlias = dict[Monomial, int]


@dataclass(eq=False, repr=False)
class Algebra(Keyed):
    """What kernels are generated from. An operator's coefficients are not part of it."""

    size: int
    order: int
    products: tuple[Product, ...]
    #: The channels that are not zero for an input column.
    sloped: tuple[int, ...]

    @functools.cached_property
    def numbers(self) -> int:
        return len({product[4] for product in self.products} - {None})


@recipe
def algebra(
    size: int, order: int, products: tuple[Product, ...], sloped: tuple[int, ...]
) -> Algebra:
    used = {*sloped, *(channel for product in products for channel in product[:3])}
    if not (0 <= order <= HIGHEST_OPERATOR_ORDER and size > 0 and used <= set(range(1, size))):
        raise ValueError(f"this is no algebra of order {order} with {size} channels")
    return Algebra(size, order, products, sloped)


@dataclass(frozen=True, eq=False)
class Channels:
    """Two are equal if they differ only in their coefficients, and so can share their kernels."""

    algebra: Algebra
    #: Each channel's operator by its pivot, in channel order.
    basis: dict[Monomial, Polynomial]
    #: The run-time numbers of the product table.
    numbers: tuple[float, ...]

    def __hash__(self) -> int:
        return hash(self.algebra)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Channels) and self._pattern == other._pattern

    @property
    def _pattern(self) -> object:
        # Which pivot a row has matters only to the weights, which are coefficients too.
        return self.algebra, [polynomial.keys() for polynomial in self.basis.values()]

    @functools.cached_property
    def _index(self) -> dict[Monomial, int]:
        return {pivot: k for k, pivot in enumerate(self.basis)}

    def weights(self, polynomial: Terms) -> list[tuple[int, float]]:
        """A requested polynomial as a combination of channels."""
        return [(self._index[m], c) for m, c in polynomial if m in self._index]

    def slopes(self, variables: Sequence[int], wanted: Container[int]) -> dict[int, list[float]]:
        """The channels of these variables that are not all zero: the coefficient of ξᵥ in Bₖ."""
        basis = list(self.basis.values())
        found = {k: [basis[k].get((v,), 0.0) for v in variables] for k in self.algebra.sloped}
        return {k: slopes for k, slopes in found.items() if k in wanted and any(slopes)}

    def behind(self, wanted: Iterable[int]) -> frozenset[int]:
        """These channels, and those that their products are made of."""
        return _behind(self.algebra, frozenset(wanted))

    def beyond(self, variables: int) -> list[bool]:
        """Which channels are zero for any function of the variables that have a bit here."""
        return [
            not any(all(variables >> v & 1 for v in monomial) for monomial in polynomial)
            for polynomial in self.basis.values()
        ]


@functools.lru_cache(64)
def _behind(algebra: Algebra, wanted: frozenset[int]) -> frozenset[int]:
    factors: dict[int, list[int]] = defaultdict(list)
    for k, i, j, _, _ in algebra.products:
        factors[k] += i, j
    return frozenset(walk([0, *wanted], factors.__getitem__))


def channels(polynomials: Iterable[Terms]) -> Channels:
    return _channels(tuple(polynomials))


@functools.lru_cache(64)
def _channels(requested: tuple[Terms, ...]) -> Channels:
    check_order(max((len(m) for terms in requested for m, _ in terms), default=0))
    rows = _apart([lowest_rank(_whole(terms)) for terms in dict.fromkeys(requested)])
    pivots = sorted(rows, key=lambda m: (len(m), m))
    basis = {p: {m: c / rows[p][p] for m, c in rows[p].items()} for p in pivots}
    index = {pivot: k for k, pivot in enumerate(basis)}
    numbers: dict[object, tuple[int, float]] = {}
    products: list[Product] = []
    arbitrary = {pivot: row.keys() for pivot, row in rows.items() if _is_arbitrary(row)}
    for k, (pivot, polynomial) in enumerate(basis.items()):
        # Which terms of such rows are 0 or 1 is chance, so none is baked into the kernels.
        others = arbitrary.values() if pivot in arbitrary else ()
        alike = (row for row in others if not row.isdisjoint(polynomial))
        for monomial in sorted(set(polynomial).union(*alike)):
            coefficient = polynomial.get(monomial, 0.0)
            name = (k, monomial) if pivot in arbitrary else coefficient
            for left, right, binomial in _splits(tuple(map(monomial.index, monomial))):
                i = index.get(tuple([monomial[place] for place in left]), 0)
                if i and i <= (j := index.get(tuple([monomial[place] for place in right]), 0)):
                    number = (
                        None
                        if name == 1
                        else numbers.setdefault(name, (len(numbers), coefficient))[0]
                    )
                    products.append((k, i, j, binomial, number))
            if len(products) > MOST_PRODUCTS:
                raise _too_large(f"{MOST_PRODUCTS} products of channels")
    order = max(len(monomial) for polynomial in basis.values() for monomial in polynomial)
    sloped = tuple(k for k, p in enumerate(basis.values()) if any(len(m) == 1 for m in p))
    return Channels(
        algebra(len(basis), order, tuple(products), sloped),
        basis,
        tuple(c for _, c in numbers.values()),
    )


def _is_arbitrary(row: _Exact) -> bool:
    """Whether its coefficients look like data, as those of a random direction do."""
    return len(set(row.values())) == len(row) > 1 and max(map(abs, row.values())) > 1 << 16


def _whole(terms: Terms) -> _Exact:
    """A multiple with whole coefficients."""
    ratios = {monomial: float(c).as_integer_ratio() for monomial, c in terms if c}
    scale = max((denominator for _, denominator in ratios.values()), default=1)
    return {monomial: n * (scale // d) for monomial, (n, d) in ratios.items()}


def _apart(requested: list[_Exact]) -> dict[Monomial, _Exact]:
    """A reduced basis in which no operator is made of terms that it has no part in.

    ∂x + ∂y beside ∂y - ∂z⁴ would be the sum of ∂x + ∂z⁴ and ∂y - ∂z⁴, and lose its digits where
    the fourth derivative is large. Such a row is cut in two.
    """
    extra: list[_Exact] = []
    while True:
        basis, count = _reduce(map(dict, requested + extra)), len(extra)
        for pivot, row in basis.items():
            for polynomial in requested if len(row) > 1 and len(requested) > 1 else ():
                if _divides(pivot, polynomial):
                    own = {m: c for m, c in row.items() if _divides(m, polynomial)}
                    extra += [own] * (len(own) < len(row))
        if len(extra) == count:
            return basis


def _divides(monomial: Monomial, polynomial: _Exact) -> bool:
    """Whether the monomial is in the polynomial, or in one of its derivatives."""
    return monomial in polynomial or any(
        len(other) > len(monomial) and all(other.count(v) >= monomial.count(v) for v in monomial)
        for other in polynomial
    )


def _reduce(polynomials: Iterable[_Exact]) -> dict[Monomial, _Exact]:
    """The reduced basis of the span of these polynomials and their derivatives, by pivot."""
    basis: dict[Monomial, _Exact] = {(): {(): 1}}
    mixed: list[_Exact] = []  # only a row of several terms can hold a later pivot
    pending, steps = deque(polynomials), 0
    while pending:
        row = pending.popleft()
        for pivot in [monomial for monomial in row if monomial in basis]:
            steps += _eliminate(row, pivot, basis[pivot])
        if steps > _MOST_STEPS:
            raise _too_large(f"{_MOST_STEPS} steps to find their channels")
        if not row:
            continue
        # The largest coefficient, so that no channel is a huge multiple of what was asked for.
        pivot = max(sorted(row), key=lambda monomial: (abs(row[monomial]), len(monomial)))
        common = math.gcd(*row.values()) * (1 if row[pivot] > 0 else -1)
        row = basis[pivot] = {monomial: c // common for monomial, c in row.items()}
        check_channels(len(basis))
        steps += sum(_eliminate(other, pivot, row) for other in mixed if pivot in other)
        if len(row) > 1:
            mixed.append(row)
        derivatives: dict[int, _Exact] = defaultdict(dict)
        for monomial, coefficient in row.items():
            for at, column in enumerate(monomial):
                if not at or column != monomial[at - 1]:
                    lower = monomial[:at] + monomial[at + 1 :]
                    derivatives[column][lower] = coefficient * monomial.count(column)
                    steps += 4
        pending.extend(derivatives.values())
    return basis


def _eliminate(row: _Exact, pivot: Monomial, by: _Exact) -> int:
    """Take a multiple of `by` from a multiple of the row, and count the steps."""
    if len(by) == 1:
        del row[pivot]
        return 1
    common = math.gcd(row[pivot], by[pivot])
    factor, scale = row[pivot] // common, by[pivot] // common
    for monomial in row if scale != 1 else ():
        row[monomial] *= scale
    for monomial, coefficient in by.items():
        if rest := row.get(monomial, 0) - factor * coefficient:
            row[monomial] = rest
        else:
            del row[monomial]
    if scale != 1 and (common := math.gcd(*row.values())) > 1:
        for monomial in row:
            row[monomial] //= common
    return len(by) + len(row) * (scale != 1)


@functools.lru_cache(1024)
def _splits(monomial: Monomial) -> list[tuple[Monomial, Monomial, int]]:
    """Leibniz's rule: each way to share a derivative between two factors, and its count."""
    powers, found = Counter(monomial), []
    for taken in itertools.product(*(range(power + 1) for power in powers.values())):
        if 0 < 2 * sum(taken) <= len(monomial):
            left = Counter(dict(zip(powers, taken, strict=True)))
            count = math.prod(map(math.comb, powers.values(), taken))
            found.append(((*left.elements(),), (*(powers - left).elements(),), count))
    return found


def check_channels(count: int) -> None:
    if count > MOST_CHANNELS:
        raise _too_large(f"{MOST_CHANNELS} channels")


def _too_large(limit: str) -> ValueError:
    return ValueError(f"these operators need more than the limit of {limit}; ask for fewer at once")
