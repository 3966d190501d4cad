"""Write docs/stability.md from the registry: `python -m scripts.stability` (a few minutes)."""

from pathlib import Path

from tests import reference
from tests.dictionary.entries import BACKENDS, DTYPES, ENTRIES, claim, worst_error

TARGET = Path(__file__).parent.parent / "docs/stability.md"
POINTS = reference.sample(seed=1, count=100)

INTRODUCTION = f"""\
# Stability matrix

`python -m scripts.stability` writes this page from the registry. The figures are from 2 cores of an
AMD EPYC (Zen 5, AVX-512).

The error of order n at z is measured in units of what rounding z and the result would cause:

    error = |computed - true| / (eps · (|f⁽ⁿ⁾(z)| + |z · f⁽ⁿ⁺¹⁾(z)|) + smallest normal number)

The table gives the worst error/(n + 1) over every order checked, on the CPU kernels, the portable
torch path and JAX. The tests hold it under the bound at a smaller sample. This page uses {len(POINTS)} seeded
points of both signs: a quarter each from 1e-30 to 1e30, from 1e-4 to 1e3, from 0 to 6, and around the places where
tails underflow. True values come from [power series in mpmath](../tests/reference.py) of each
entry's textbook definition. Parameters have their defaults, and orders above an entry's highest are
taken almost everywhere.

| Entry | Family | Highest order | Checked to | Bound | float32 | float64 |
|---|---|--:|--:|--:|--:|--:|
"""


def row(spec):
    bound, n = claim(spec)
    worst = (
        max(worst_error(spec, POINTS.astype(dtype), backend)[0] for backend in BACKENDS)
        for dtype in DTYPES
    )
    highest = 128 if spec.max_order is None else spec.max_order
    cells = f"`{spec.name}`", spec.family, highest, n, bound, *(f"{error:.1f}" for error in worst)
    return f"| {' | '.join(map(str, cells))} |\n"


if __name__ == "__main__":
    TARGET.write_text(INTRODUCTION + "".join(map(row, ENTRIES)))
