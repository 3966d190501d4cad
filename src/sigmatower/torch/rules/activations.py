"""The activations of torch.nn. Those with kinks are refused at the orders that they lack."""

from typing import Any

from sigmatower.core import ActivationSpec
from sigmatower.dictionary import classical, nqs, piecewise
from sigmatower.formulas import smooth
from sigmatower.program.formula import formula
from sigmatower.program.values import Value, select
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet
from sigmatower.torch.rules.elementwise import call, unary
from sigmatower.torch.rules.piecewise import kinked
from sigmatower.torch.rules.refusals import random_error

rule = Section(__name__)

# From this threshold up, the jump of softplus there is below float32's rounding.
_SEAMLESS_THRESHOLD = 15

rule("tanh")(unary(smooth.tanh))
rule("sigmoid", "expit")(unary(smooth.sigmoid))
rule("logsigmoid")(unary(smooth.logsigmoid))
rule("tanhshrink")(unary(smooth.tanhshrink))
rule("silu")(unary(classical.silu))
rule("mish")(unary(nqs.mish))
rule("relu")(unary(classical.relu))
rule("relu6")(unary(piecewise.relu6))
rule("selu")(unary(piecewise.selu))
rule("softsign")(unary(piecewise.softsign))
rule("hardsigmoid")(unary(piecewise.hardsigmoid))
rule("hardswish")(unary(piecewise.hardswish))


def _entry(z: Jet, spec: ActivationSpec, **parameters: Any) -> Any:
    """An entry of the dictionary, whose smoothness may depend on its parameters."""
    spec = spec.with_parameters(**parameters)
    assert spec.formula is not None
    return call(z, spec.formula, 0, list(spec.parameters.values()))


rule("elu")(lambda input, alpha=1.0: _entry(input, piecewise.ELU, alpha=alpha))
rule("celu")(lambda input, alpha=1.0: _entry(input, piecewise.CELU, alpha=alpha))
rule("hardshrink")(
    lambda input, lambd=0.5: _entry(input, piecewise.HARDSHRINK, lambd=max(lambd, 0))
)
rule("softshrink")(lambda input, lambd=0.5: _entry(input, piecewise.SOFTSHRINK, lambd=lambd))


@rule("threshold")
def threshold(input: Jet, threshold: float, value: float) -> Any:
    return _entry(input, piecewise.THRESHOLD, threshold=threshold, value=value)


@rule("hardtanh")
def hardtanh(input: Jet, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    return call(input, piecewise.hardtanh, 0, [min_val, max_val])


@rule("leaky_relu")
def leaky_relu(input: Jet, negative_slope: Any = 0.01) -> Any:
    return call(input, piecewise.leaky_relu, 0, [negative_slope])


@rule("prelu")
def prelu(input: Any, weight: Any) -> Any:
    """One slope, or one for each index of axis 1."""
    slope = weight.reshape((-1, *[1] * (input.ndim - 2)) if weight.numel() > 1 else ())
    return leaky_relu(input, slope)


@rule("rrelu")
def rrelu(input: Jet, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Any:
    if training:
        raise random_error("rrelu in training")
    return leaky_relu(input, (lower + upper) / 2)


@rule("gelu")
def gelu(input: Jet, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return call(input, classical.gelu if approximate == "none" else classical.gelu_tanh)


@formula()
def softplus_to_threshold(z: Value, n: int, threshold: Value) -> Value:
    """torch's softplus, which is z itself past the threshold."""
    return select(z > threshold, (n == 1) if n else z, smooth.softplus(z, n))


def _softplus(z: Value, threshold: Value) -> Value:
    return softplus_to_threshold(z, 0, threshold)


@rule("softplus")
def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    z = input if beta == 1 else input * beta
    if threshold < _SEAMLESS_THRESHOLD:
        result: Any = kinked(f"softplus with threshold={threshold}", 0, _softplus, z, threshold)
    else:
        result = call(z, softplus_to_threshold, 0, [threshold])
    return result if beta == 1 else result / beta


@rule("glu")
def glu(input: Jet, dim: int = -1) -> Any:
    if input.shape[dim] % 2:
        raise RuntimeError(f"glu halves axis {dim}, which has the odd size {input.shape[dim]}")
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()
