"""Find a sum of a few squares again, after its coefficients were rounded.

The squares of K directions add up to a quadratic form of rank K, which needs K + 2 channels.
Rounding raises that rank by chance, so each new draw would need more channels and other kernels.
"""

import numpy as np

from sigmatower.algebra.operators import Monomial

# An entry of the form's matrix may move by the geometric mean of its two diagonal ones, over this.
_FINENESS = 1 << 46
# The most products of whole numbers to spend.
_MOST_PRODUCTS = 100_000


def lowest_rank(polynomial: dict[Monomial, int]) -> dict[Monomial, int]:
    """A multiple of a polynomial of order 2, less the part of its rank that rounding made."""
    columns = sorted({v for m in polynomial if len(m) == 2 and m[0] != m[1] for v in m})
    most = min(len(columns) - 1, _MOST_PRODUCTS // max(len(columns), 1) ** 2)
    if most < 1 or max(map(len, polynomial)) > 2:
        return polynomial
    pairs = [[(min(i, j), max(i, j)) for j in columns] for i in columns]
    form = np.array([[polynomial.get(m, 0) for m in row] for row in pairs], object)
    form += np.diag(form.diagonal())  # twice the form's matrix
    if not (pivots := _pivots(form, most)):
        return polynomial
    rest, scale = form, 1
    for k in pivots:  # Bareiss's elimination, whose divisions are exact
        if not rest[k, k]:
            return polynomial
        rest, scale = (rest * rest[k, k] - np.outer(rest[k], rest[k])) // scale, rest[k, k]
    allowed = abs(form.diagonal() * scale)
    if ((rest * _FINENESS) ** 2 > np.outer(allowed, allowed)).any():  # the floats misled us
        return polynomial
    found = {monomial: 2 * scale * c for monomial, c in polynomial.items()}
    for i, j in zip(*np.triu_indices(len(columns)), strict=True):
        found[pairs[i][j]] = found.get(pairs[i][j], 0) - rest[i, j] * (1 if i == j else 2)
    return {monomial: c for monomial, c in found.items() if c}


def _pivots(form: np.ndarray, most: int) -> list[int]:
    """At most this many rows that give all the others, apart from rounding; or else none."""
    rest = (form / abs(form).max()).astype(float)
    sizes = np.sqrt(abs(rest.diagonal()))
    # Far above underflow, and with no entry whose rounding would hide the diagonal's.
    if sizes.min() < 1e-100 or (abs(rest) > 2 * np.outer(sizes, sizes)).any():
        return []
    rest, pivots = rest / np.outer(sizes, sizes), list[int]()
    while (largest := abs(rest).max()) * _FINENESS > 1:
        k = int(abs(rest.diagonal()).argmax())
        if len(pivots) == most or 2 * abs(rest[k, k]) < largest:
            return []
        rest = rest - np.outer(rest[k], rest[k] / rest[k, k])
        pivots.append(k)
    return pivots
