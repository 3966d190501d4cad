"""Activations with kinks or jumps. There, the derivative is the one that torch's backward gives."""

import dataclasses
import math
from typing import Any

from sigmatower.backends import all_within
from sigmatower.core.ranges import not_negative, ordered, positive, within
from sigmatower.core.registry import built_in
from sigmatower.core.spec import ActivationSpec, require
from sigmatower.dictionary.classical import relu
from sigmatower.dictionary.tempered import tempered_tail, times
from sigmatower.formulas.mathematical import exp, expm1, log1p
from sigmatower.program.elementary import HUGE, LARGEST, series
from sigmatower.program.formula import Formula, formula
from sigmatower.program.recipes import recipe
from sigmatower.program.values import Scalar, Value, at_least, at_most, clamp, keep_nan, select


def _orders(z: Value, n: int, *orders: Scalar) -> Value:
    """Order n from a list that starts with the antiderivative and leaves out the zeros."""
    return keep_nan(z, orders[n + 1] if n + 1 < len(orders) else 0)


@formula(max_order=0, has_integral=True)
def step(z: Value, n: int) -> Value:
    return relu(z, n + 1)


@formula(max_order=0, has_integral=True)
def sign(z: Value, n: int) -> Value:
    return _orders(z, n, abs(z), select(z > 0, 1, select(z < 0, -1, 0)))


@formula(max_order=1, has_integral=True)
def abs_(z: Value, n: int) -> Value:
    return 0.5 * z * abs(z) if n < 0 else sign(z, n - 1)


@formula(max_order=1, has_integral=True)
def leaky_relu(z: Value, n: int, slope: Value) -> Value:
    gain = select(z > 0, 1, slope)
    return _orders(z, n, times(times(0.5 * gain, z), z), times(gain, z), gain)


@within(ordered)
@formula(max_order=1, has_integral=True)
def hardtanh(z: Value, n: int, min_val: Value, max_val: Value) -> Value:
    clipped = at_most(at_least(z, min_val), max_val)
    inside = select((z > min_val) & (z < max_val), 1, 0)
    return _orders(z, n, times(clipped, z - 0.5 * clipped), clipped, inside)


@formula(max_order=1, has_integral=True)
def relu6(z: Value, n: int) -> Value:
    return hardtanh(z, n, 0, 6)


@formula(max_order=1, has_integral=True)
def hardsigmoid(z: Value, n: int) -> Value:
    shifted = at_least(z, -3) + 3
    gate = select(z < 3, shifted * (1 / 6), 1)
    return _orders(z, n, gate * (shifted - 3 * gate), gate, select(abs(z) < 3, 1 / 6, 0))


@formula(max_order=1, has_integral=True)
def hardswish(z: Value, n: int) -> Value:
    x, inside = clamp(z, 3), abs(z) < 3
    integral = x * x * (x * (1 / 18) + 0.25) + select(z > 3, 0.5 * (z - 3) * (z + 3), 0)
    slope = select(inside, z * (1 / 3) + 0.5, step(z))
    return _orders(
        z, n, integral, at_least(z, -3) * hardsigmoid(z), slope, select(inside, 1 / 3, 0)
    )


@within(not_negative)
@formula(max_order=0, has_integral=True)
def hardshrink(z: Value, n: int, lambd: Value) -> Value:
    kept = _orders(z, n, 0.5 * (z - lambd) * (z + lambd), z, 1)
    return select(abs(z) <= lambd, 0, kept)


@within(not_negative)
@formula(max_order=1, has_integral=True)
def softshrink(z: Value, n: int, lambd: Value) -> Value:
    shrunk = z - clamp(z, lambd)
    return _orders(z, n, 0.5 * shrunk * shrunk, shrunk, select(abs(z) > lambd, 1, 0))


@formula(max_order=0, has_integral=True)
def threshold(z: Value, n: int, threshold: Value, value: Value) -> Value:
    below = _orders(z, n, times(value, z - threshold), value)
    above = _orders(z, n, 0.5 * (z - threshold) * (z + threshold), z, 1)
    return select(z > threshold, above, below)


@formula(max_order=1, has_integral=True)
def elu(z: Value, n: int, alpha: Value) -> Value:
    return select(z > 0, relu(z, n), times(alpha, expm1(at_most(z, 0), n)))


@formula(max_order=1, has_integral=True)
def selu(z: Value, n: int) -> Value:
    return 1.0507009873554805 * elu(z, n, 1.6732632423543772)


@formula(max_order=2, has_integral=True)
def celu(z: Value, n: int, alpha: Value) -> Value:
    x = at_most(z, 0) / alpha
    if n > 0:
        left = tempered_tail(exp(x), (1, exp(0.5 * x)), 1 / alpha, n - 1)
    else:
        left = (
            select(x < -HUGE, -alpha * z, alpha * (alpha * expm1(x, n))) if n else alpha * expm1(x)
        )
    return select(z > 0, relu(z, n), left)


@within(positive)
@formula(max_order=2, has_integral=True)
def learned_celu(z: Value, n: int, alpha: Value) -> Value:
    """α may be negative, but not get there by steps: just below zero the function overflows."""
    return celu(z, n, alpha)


learned_celu.name = celu.name


@formula(max_order=2, has_integral=True)
def softsign(z: Value, n: int) -> Value:
    """z/(1 + |z|), which is one minus log1p′ on the right and odd."""
    x = abs(z)
    if n < 0:
        near = x * x * series(x, lambda k: (-1) ** k / (k + 2), 0.25)
        return select(x < 0.25, near, x - log1p(at_most(x, LARGEST)))
    if n == 0:
        return clamp(z, HUGE) / (1 + at_most(x, HUGE))
    return -log1p(x, n + 1) * (1 if n % 2 else sign(z))


@recipe
def smoother(function: Formula) -> Formula:
    """The same formula, for parameters that close its jump or straighten its kink."""
    assert function.max_order is not None
    return dataclasses.replace(function, max_order=function.max_order + 1)


_JOINED_THRESHOLD, _JOINED_ELU = smoother(threshold), smoother(elu)


def _same(a: Any, b: Any) -> bool:
    """Arrays never count as equal, since they may be learned."""
    return isinstance(a, float) and isinstance(b, float) and a == b


def _threshold_facts(**parameters: Any) -> dict[str, Any]:
    return {"formula": _JOINED_THRESHOLD if _same(*parameters.values()) else threshold}


def _elu_facts(alpha: Any) -> dict[str, Any]:
    return {"formula": _JOINED_ELU if _same(alpha, 1.0) else elu}


def _celu_facts(alpha: Any) -> dict[str, Any]:
    require(alpha != 0, "alpha of celu must not be zero, got {}", alpha)
    # An array that cannot be read passes both comparisons.
    above = all_within(alpha, 0, math.inf) and not all_within(alpha, -math.inf, 0)
    return {"formula": learned_celu if above and getattr(alpha, "requires_grad", False) else celu}


def _hardtanh_facts(min_val: Any, max_val: Any) -> dict[str, Any]:
    message = "min_val of hardtanh must be at most max_val, got {} and {}"
    require(min_val <= max_val, message, min_val, max_val)
    return {}


def _shrink_facts(lambd: Any) -> dict[str, Any]:
    require(lambd >= 0, "lambd of a shrinkage must be zero or more, got {}", lambd)
    return {}


def _entry(function: Formula, role: str, **facts: Any) -> ActivationSpec:
    return built_in(function, "piecewise", role, **facts)


STEP = _entry(step, "Dirac impulse at 0, and 0 elsewhere", aliases=("heaviside",))
SIGN = _entry(sign, "twice a Dirac impulse at 0, and 0 elsewhere")
ABS = _entry(abs_, "sign, the subgradient of the L1 norm")
LEAKY_RELU = _entry(
    leaky_relu, "step from slope to 1", parameters={"slope": 0.01}, aliases=("leakyrelu",)
)
PRELU = _entry(leaky_relu, "step from slope to 1", name="prelu", parameters={"slope": 0.25})
HARDTANH = _entry(
    hardtanh,
    "box window on (min_val, max_val)",
    parameters={"min_val": -1.0, "max_val": 1.0},
    facts_for=_hardtanh_facts,
    aliases=("hard_tanh",),
)
RELU6 = _entry(relu6, "box window on (0, 6)")
HARDSIGMOID = _entry(hardsigmoid, "box window on (-3, 3), of area 1", aliases=("hard_sigmoid",))
HARDSWISH = _entry(hardswish, "piecewise linear gate with overshoot", aliases=("hard_swish",))
HARDSHRINK = _entry(
    hardshrink,
    "mask of |z| > λ, and Dirac impulses at ±λ",
    parameters={"lambd": 0.5},
    facts_for=_shrink_facts,
)
SOFTSHRINK = _entry(
    softshrink, "mask of |z| > λ", parameters={"lambd": 0.5}, facts_for=_shrink_facts
)
THRESHOLD = _entry(
    threshold,
    "Heaviside step at the threshold",
    parameters={"threshold": 0.0, "value": 0.0},
    facts_for=_threshold_facts,
)
ELU = _entry(
    elu, "gate with the exponential tail α·exp z", parameters={"alpha": 1.0}, facts_for=_elu_facts
)
SELU = _entry(selu, "ELU's gate, scaled to keep unit variance")
CELU = _entry(
    celu,
    "continuous gate with the exponential tail exp(z/α)",
    parameters={"alpha": 1.0},
    facts_for=_celu_facts,
)
SOFTSIGN = _entry(softsign, "heavy-tailed bump 1/(1 + |z|)²")


def make_leaky_relu_spec(slope: Any = 0.01, *, name: str = "leaky_relu") -> ActivationSpec:
    return LEAKY_RELU.variant(name, slope=slope)


def make_hardtanh_spec(
    min_val: Any = -1.0, max_val: Any = 1.0, *, name: str = "hardtanh"
) -> ActivationSpec:
    return HARDTANH.variant(name, min_val=min_val, max_val=max_val)


def make_elu_spec(alpha: Any = 1.0, *, name: str = "elu") -> ActivationSpec:
    return ELU.variant(name, alpha=alpha)


def make_celu_spec(alpha: Any = 1.0, *, name: str = "celu") -> ActivationSpec:
    return CELU.variant(name, alpha=alpha)


def make_softshrink_spec(lambd: Any = 0.5, *, name: str = "softshrink") -> ActivationSpec:
    return SOFTSHRINK.variant(name, lambd=lambd)


def make_hardshrink_spec(lambd: Any = 0.5, *, name: str = "hardshrink") -> ActivationSpec:
    return HARDSHRINK.variant(name, lambd=lambd)


def make_threshold_spec(
    threshold: Any = 0.0, value: Any = 0.0, *, name: str = "threshold"
) -> ActivationSpec:
    return THRESHOLD.variant(name, threshold=threshold, value=value)
