"""Arithmetic. Numbers are run-time arguments, so changing one compiles nothing."""

import math
from numbers import Real
from typing import Any

import torch

from sigmatower.jets import functions
from sigmatower.program.values import Value
from sigmatower.torch.jet.building import elementwise, first_jet, is_static, pointwise
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet
from sigmatower.torch.rules.piecewise import rounded_quotient

rule = Section(__name__)


@rule("add")
def add(input: Any, other: Any, *, alpha: Any = 1) -> Jet:
    return elementwise("add", functions.add, input, other if alpha == 1 else alpha * other)


@rule("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Jet:
    return elementwise("sub", functions.subtract, input, other if alpha == 1 else alpha * other)


@rule("mul", "multiply")
def mul(input: Any, other: Any) -> Jet:
    return elementwise("mul", functions.multiply, input, other)


@rule("div", "divide", "true_divide")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Jet:
    if rounding_mode is None:
        return elementwise("div", functions.divide, input, other)
    return rounded_quotient(input, other, rounding_mode)


@rule("pow")
def pow_(input: Any, exponent: Any) -> Jet:
    if (
        type(exponent) is torch.Tensor
        and not (exponent.ndim or exponent.requires_grad)
        and type(input) is Jet
        and input.ndim
    ):
        exponent = exponent.item() if is_static(exponent) else exponent
    if isinstance(exponent, Real) and functions.is_baked(input.node, p := float(exponent)):
        return elementwise("pow", lambda z: functions.raised(z, p), input)
    return elementwise("pow", functions.power, input, exponent)


@rule("float_power")
def float_power(input: Any, exponent: Any) -> Jet:
    return pow_(*(x if isinstance(x, Real) else x.double() for x in (input, exponent)))


@rule("ldexp")
def ldexp(input: Any, other: Any) -> Any:
    """In two halves, since the whole factor may overflow where the result does not."""
    like = first_jet([input, other])
    other = other if other.is_floating_point() else other.to(like.dtype)
    half = (other.detach() / 2).floor()
    return input * torch.exp2(half) * torch.exp2(other - half)


def _lerp(a: Value, b: Value, weight: Value) -> Value:
    return a + weight * (b - a)


rule("neg", "negative")(lambda input: elementwise("neg", functions.negative, input))
rule("positive", "pos", "real", "conj", "resolve_conj", "resolve_neg")(lambda input: input)
rule("rsub")(lambda input, other, *, alpha=1: sub(other, input, alpha=alpha))
rule("square")(lambda input: pow_(input, 2))
rule("sqrt")(lambda input: pow_(input, 0.5))
rule("rsqrt")(lambda input: pow_(input, -0.5))
rule("reciprocal")(lambda input: pow_(input, -1))
rule("deg2rad")(lambda input: mul(input, math.pi / 180))
rule("rad2deg")(lambda input: mul(input, 180 / math.pi))
rule("lerp")(lambda input, end, weight: pointwise("lerp", _lerp, input, end, weight))
rule("addcmul")(lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 * tensor2)
rule("addcdiv")(lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 / tensor2)
