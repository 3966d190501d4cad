"""The circular and hyperbolic functions, and snake."""

import math
from typing import Any

from sigmatower.core.ranges import positive, within
from sigmatower.core.registry import built_in
from sigmatower.core.spec import ActivationSpec
from sigmatower.dictionary.tempered import repeated
from sigmatower.formulas.trigonometric import cos, cosh, cot, coth, sech, sin, sinh, tan
from sigmatower.program.elementary import LARGEST, series
from sigmatower.program.formula import Formula, formula
from sigmatower.program.values import Value, clamp, select


@within(positive)
@formula(has_integral=True)
def snake(z: Value, n: int, alpha: Value) -> Value:
    """z + sin²(αz)/α. Its slope 1 + sin 2αz is written as a square, to keep its double roots."""
    x = clamp(alpha * z, LARGEST)
    s, c = sin(x), cos(x)
    if n < 0:
        near = series(x * x, lambda k: 2 * (-4) ** k / math.factorial(2 * k + 3), 0.25) * x * z
        return z * (0.5 * z + select(abs(x) < 0.5, near, (0.5 - 0.5 * s * c / x) / alpha))
    if n == 0:
        return z + s * (s / alpha)
    wave = 2 * s * c if n % 2 else (c - s) * (c + s)
    value = repeated(wave if n % 4 in (1, 2) else -wave, 2 * alpha, n - 1)
    return select(abs(z) < math.inf, (s + c) ** 2 if n == 1 else value, math.nan)


def _entry(function: Formula, role: str, **facts: Any) -> ActivationSpec:
    return built_in(function, "trigonometric", role, **facts)


SIN = _entry(sin, "cos, a shift of phase by a quarter turn", aliases=("sine",))
COS = _entry(cos, "-sin, a shift of phase by a quarter turn", aliases=("cosine",))
TAN = _entry(tan, "sec², with poles", riccati_polynomial=(1.0, 0.0, 1.0))
COT = _entry(
    cot, "-csc², with poles", riccati_polynomial=(-1.0, 0.0, -1.0), aliases=("ctg", "ctan")
)
SINH = _entry(sinh, "cosh, which grows on both sides")
COSH = _entry(cosh, "sinh, which grows on both sides")
SECH = _entry(sech, "-sech·tanh, an edge detector with exponential tails")
COTH = _entry(coth, "-csch², with a pole at 0", riccati_polynomial=(1.0, 0.0, -1.0))
SNAKE = _entry(snake, "periodic gate 1 + sin 2αz", parameters={"alpha": 1.0}, positive=("alpha",))
