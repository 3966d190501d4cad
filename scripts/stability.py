"""Write docs/stability.md from the registry: `python -m scripts.stability` (a few minutes)."""

from pathlib import Path

from tests import reference
from tests.dictionary.entries import BACKENDS, DTYPES, ENTRIES, claim, worst_error
from tests.dictionary.test_accuracy import POINTS as TESTED

TARGET = Path(__file__).parent.parent / "docs/stability.md"
POINTS = reference.sample(seed=1, count=100)

INTRODUCTION = f"""\
# Stability matrix

To learn how many digits a derivative keeps, find its activation in the table below. To measure one
yourself, compare it with mpmath, which computes to any precision:

```python
import mpmath
import numpy as np

import sigmatower as st

with mpmath.workdps(50):
    true = float(mpmath.diff(mpmath.tanh, 10, 4))
computed = st.get_activation("tanh").fastpath(np.float32(10), 4)
assert abs(computed / true - 1) < 1e-6
```

No method can undo the rounding of its input z, or of its result. So the error of the n-th
derivative is measured in units of what those two would cause. Here eps is the dtype's spacing at 1:

    error = |computed - true| / (eps · (|f⁽ⁿ⁾(z)| + |z · f⁽ⁿ⁺¹⁾(z)|) + smallest normal number)

The last two columns give the worst error/(n + 1), from order 0 to the order under "Checked to".
Each is the worst of three ways to compute it: the machine code that we generate for the CPU,
torch's own operations, which other devices use, and JAX. "Bound" is what we promise for that
figure. "Highest order" is the last that exists at a [kink](dictionary.md#kinks-and-max_order), and
higher ones are checked with `almost_everywhere=True`. Parameters have their defaults.

`python -m scripts.stability` writes this page, and it was run on x86-64. It uses {len(POINTS)}
seeded points of both signs: a quarter each from 1e-30 to 1e30, from 1e-4 to 1e3, from 0 to 6, and
around the places where the results underflow. The tests hold the same bounds on {len(TESTED)}
such points, and at the hardest places that we know. True values come from
[power series in mpmath](../tests/reference.py) of each entry's textbook definition.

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
    TARGET.write_text(INTRODUCTION + "".join(map(row, ENTRIES)), encoding="utf-8")
