import itertools
import math
import random

import pytest

import sigmatower as st
from sigmatower.algebra.channels import channels
from sigmatower.algebra.operators import as_operator


def carried(*operators):
    return channels(terms for o in operators for _, terms in as_operator(o).frozen)


def laplace(dimension):
    return sum(d**2 for d in st.partials(dimension))


def test_only_the_needed_channels_are_carried():
    dt, dx = st.partials(2)
    assert carried(1).algebra.size == 1
    assert carried(1, dx, dt - 0.01 * dx**2).algebra.size == 3
    assert carried(1, dx, dt + dx**2 + dx**4).algebra.size == 5
    assert [carried(laplace(d)).algebra.size for d in (1, 3, 100)] == [3, 5, 102]
    assert [carried(laplace(d) ** 2).algebra.size for d in (2, 5)] == [9, 27]


def test_a_coefficient_is_no_part_of_the_algebra():
    dt, dx, dy = st.partials(3)
    found = {carried(dt - nu * dx**2 - 0.3 * nu**2 * dy**2).algebra for nu in (0.01, 0.02, 0.7)}
    assert len(found) == 1


def random_operators(rng):
    symbols = st.partials(3)

    def term():
        return rng.uniform(-2, 2) * math.prod(rng.choices(symbols, k=rng.randint(0, 4)))

    return [sum(term() for _ in range(rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]


def at(polynomial, xi):
    return sum(c * math.prod(xi[d] for d in monomial) for monomial, c in polynomial.items())


@pytest.mark.parametrize("seed", range(30))
def test_channels_of_plane_waves(seed):
    """The channels of exp(ξ·x) at 0 are Bₖ(ξ), and a product of two such waves adds their ξ."""
    rng = random.Random(seed)
    operators = random_operators(rng)
    found = carried(*operators)
    xi, eta = ([rng.uniform(-1, 1) for _ in range(3)] for _ in range(2))
    both = [p + q for p, q in zip(xi, eta, strict=True)]
    a, b, want = ([at(basis, v) for basis in found.basis.values()] for v in (xi, eta, both))

    product = [1.0] + [p + q for p, q in zip(a[1:], b[1:], strict=True)]
    for k, i, j, multiple, number in found.algebra.products:
        pair = a[i] * b[j] + (a[j] * b[i] if i != j else 0)
        product[k] += multiple * (1 if number is None else found.numbers[number]) * pair
    assert product == pytest.approx(want, abs=1e-10)

    for _, polynomial in itertools.chain(*(as_operator(o).terms for o in operators)):
        combined = sum(weight * a[k] for k, weight in found.weights(polynomial.items()))
        assert combined == pytest.approx(at(polynomial, xi), abs=1e-10)


def test_too_many_products_are_refused():
    with pytest.raises(ValueError, match="more than the limit"):
        carried(math.prod(st.partials(12)))


def test_a_large_request_is_refused_before_its_channels_are_found():
    with pytest.raises(ValueError, match="steps to find their channels"):
        carried(laplace(6) ** 8)
    assert carried(laplace(107) ** 2).algebra.size == 5994
