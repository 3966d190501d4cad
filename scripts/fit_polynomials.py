"""Write src/sigmatower/program/coefficients.py: `python scripts/fit_polynomials.py`.

Each table is a Chebyshev interpolant, which is within a small factor of the best polynomial, with
the fewest terms that bring its error under the given share of the precision's epsilon.
"""

import subprocess
import sys
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 60
TARGET = Path(__file__).parent.parent / "src/sigmatower/program/coefficients.py"


def of_square(function):
    return lambda square: function(mp.sqrt(square))


def mills(shifted):
    t = shifted + 0.5
    x = 4 / t - 4
    return mp.ncdf(-x) * mp.exp(x * x / 2) / t


# name: (function, interval or one per precision, error allowed in epsilons)
FITS = {
    "EXP2": (lambda r: mp.powm1(2, r) / r if r else mp.log(2), (-0.5001, 0.5001), 0.15),
    "LOG": (of_square(lambda s: (2 * mp.atanh(s) - 2 * s) / s**3), (0, 0.0295), 4),
    "ATAN": (of_square(lambda y: (mp.atan(y) - y) / y**3), (0, 1), 0.25),
    "SIN": (of_square(lambda r: (mp.sin(r) - r) / r**3), (0, 0.64), 0.25),
    "COS": (of_square(lambda r: (mp.cos(r) - 1) / r**2), (0, 0.64), 0.25),
    "MILLS": (mills, ((-0.33, 0.5), (-0.42, 0.5)), 0.1),
}


def fit(function, interval, tolerance):
    for terms in range(2, 40):
        coefficients, error = mp.chebyfit(function, interval, terms, error=True)
        if error < tolerance:
            return tuple(float(c) for c in reversed(coefficients))
    raise ArithmeticError("no polynomial of fewer than 40 terms is close enough")


def normal_tail(terms=8):
    """As `mills`, in t = 2.5/(2.5 + x), for float32. The least squares are weighted by the error's
    unit: rounding x moves Φ(-x) by about x² epsilons, so far out few digits are needed."""
    rows, weights = [], []
    for x in (13.3 * mp.sin(mp.pi * k / 400) ** 2 for k in range(201)):
        t, true = 2.5 / (2.5 + x), mp.ncdf(-x) * mp.exp(x * x / 2)
        weights.append(1 / (1 + abs(1 - x * mp.npdf(x) / mp.ncdf(-x))))
        rows.append([weights[-1] * t * (t - 0.5) ** k / true for k in range(terms)])
    return tuple(map(float, mp.qr_solve(mp.matrix(rows), mp.matrix(weights))[0]))


def parts(constant, dtype, count):
    """Numbers of `dtype` whose sum is `constant` to `count` times the precision."""
    found = []
    for _ in range(count):
        found.append(float(dtype(float(constant - mp.fsum(found)))))
    return tuple(found)


def main():
    dtypes = np.float32, np.float64
    lines = [
        '"""Ascending coefficients for (float32, float64), from scripts/fit_polynomials.py."""'
    ]
    for name, constant, count in ("LOG2_E", 1 / mp.log(2), 2), ("HALF_PI", mp.pi / 2, 3):
        lines.append(f"{name} = {tuple(parts(constant, dtype, count) for dtype in dtypes)}")
    for name, (function, interval, allowed) in FITS.items():
        intervals = np.broadcast_to(interval, (2, 2)).tolist()
        # Zero is a removable singularity of several of the functions.
        tables = tuple(
            fit(function, [low or mp.mpf(1e-20), high], allowed * float(np.finfo(dtype).eps))
            for dtype, (low, high) in zip(dtypes, intervals, strict=True)
        )
        print(name, "terms:", *map(len, tables))
        lines.append(f"{name} = {tables}")
    lines.append(f"# For float32 alone.\nNORMAL_TAIL = {normal_tail()}")
    TARGET.write_text("\n".join(lines) + "\n")
    subprocess.run([sys.executable, "-m", "ruff", "format", TARGET], check=True)


if __name__ == "__main__":
    main()
