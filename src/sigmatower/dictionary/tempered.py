"""Smooth stand-ins for kinks and jumps, which sharpen as the inverse temperature β grows."""

from typing import Any

from sigmatower.core.ranges import positive, within
from sigmatower.core.registry import built_in
from sigmatower.core.spec import ActivationSpec
from sigmatower.dictionary.classical import SILU, silu, silu_factor
from sigmatower.formulas.smooth import sigmoid, sigmoid_factor, sigmoid_times, softplus
from sigmatower.program.elementary import LARGEST
from sigmatower.program.formula import formula
from sigmatower.program.values import Scalar, Value, clamp, equal, select, stand_in


def times(parameter: Value, x: Value) -> Value:
    """Their product, which is zero for a zero parameter even where x is infinite."""
    return parameter * select(equal(parameter, 0), clamp(x, LARGEST), x)


def repeated(x: Value, factor: Value, n: int) -> Value:
    """x·factorⁿ, without forming a power that might overflow."""
    for _ in range(n):
        x = x * factor
    return x


def tempered_tail(call: Value, factors: tuple[Scalar, Value], beta: Value, n: int) -> Value:
    """βⁿ times a call whose value is q·h·h. Each half is scaled before their product underflows."""
    q, h = factors
    half = repeated(h, beta, n // 2)
    value = select(equal(q, 0), 0, q * half * repeated(half, beta, n % 2))
    return stand_in(value, repeated(call, beta, n)) if n > 1 else repeated(call, beta, n)


@within(positive)
@formula(has_integral=True)
def soft_step(z: Value, n: int, beta: Value) -> Value:
    x = beta * z
    if n < 0:
        return select(x > 0, z, 0) + softplus(select(x > 0, -x, x)) / beta
    return tempered_tail(sigmoid(x, n), sigmoid_factor(x, n), beta, n) if n else sigmoid(x)


@within(positive)
@formula()
def soft_relu(z: Value, n: int, beta: Value) -> Value:
    return soft_step(z, n - 1, beta)


@within(positive)
@formula()
def soft_leaky_relu(z: Value, n: int, slope: Value, beta: Value) -> Value:
    """slope·z + (1 - slope)·soft_relu(z), from two mirror images so that nothing cancels."""
    if n > 1:
        return times(1 - slope, soft_relu(z, n, beta))
    return soft_relu(z, n, beta) + times(slope if n else -slope, soft_relu(-z, n, beta))


@within(positive)
@formula()
def tempered_swish(z: Value, n: int, beta: Value) -> Value:
    x = beta * z
    if n == 0:
        bounded = select(x < -2000, 0, z)
        return stand_in(sigmoid_times(bounded, x), bounded * sigmoid(x))
    return tempered_tail(silu(x, n), silu_factor(x, n), beta, n - 1) if n > 1 else silu(x, 1)


def _soft_step_facts(beta: Any) -> dict[str, Any]:
    return {"riccati_polynomial": (0.0, beta, -beta)} if isinstance(beta, float) else {}


def _soft_relu_facts(beta: Any) -> dict[str, Any]:
    return {"noise_model": "bernoulli"} if isinstance(beta, float) and beta == 1 else {}


#: The declaration of the parameter that every tempered entry has.
BETA: dict[str, Any] = {"parameters": {"beta": 1.0}, "positive": ("beta",)}

SOFT_STEP = built_in(
    soft_step,
    "tempered",
    "logistic bump of width 1/β, a smooth Dirac impulse",
    facts_for=_soft_step_facts,
    aliases=("soft_heaviside",),
    **BETA,
)
SOFT_RELU = built_in(
    soft_relu,
    "tempered",
    "sigmoid(βz), a smooth Heaviside step",
    facts_for=_soft_relu_facts,
    **BETA,
)


def make_soft_step_spec(beta: Any = 1.0, *, name: str = "soft_step") -> ActivationSpec:
    return SOFT_STEP.variant(name, beta=beta)


def make_soft_relu_spec(beta: Any = 1.0, *, name: str = "soft_relu") -> ActivationSpec:
    return SOFT_RELU.variant(name, beta=beta)


def make_swish_spec(beta: Any = 1.0, *, name: str = "swish") -> ActivationSpec:
    """z·sigmoid(βz)."""
    facts: dict[str, Any] = {"family": "tempered", "operator_role": SILU.operator_role}
    return ActivationSpec.from_formula(tempered_swish, name, {"beta": beta}, ("beta",), **facts)


def make_soft_leaky_relu_spec(
    negative_slope: Any = 0.01, beta: Any = 1.0, *, name: str = "soft_leaky_relu"
) -> ActivationSpec:
    """slope·z + (1 - slope)·softplus(βz)/β."""
    facts: dict[str, Any] = {"family": "tempered", "operator_role": "smooth step from slope to 1"}
    parameters = {"slope": negative_slope, "beta": beta}
    return ActivationSpec.from_formula(soft_leaky_relu, name, parameters, ("beta",), **facts)
