"""Choices, kinks and jumps. Where the user gives the condition, each side is differentiated."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from sigmatower.backends.torch.op import is_plain
from sigmatower.dictionary import piecewise
from sigmatower.jets import functions
from sigmatower.program.values import (
    Value,
    at_least,
    at_most,
    copysign,
    equal,
    keep_nan,
    select,
    stand_in,
)
from sigmatower.torch.jet.building import elementwise, pointwise, value_of
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet
from sigmatower.torch.rules.elementwise import unary
from sigmatower.torch.rules.plain import on_values

rule = Section(__name__)


@rule("where")
def where(condition: Any, input: Any, other: Any) -> Jet:
    if condition.dtype != torch.bool:
        raise RuntimeError(f"where needs a boolean condition, got dtype {condition.dtype}")
    return pointwise("where", functions.choose, condition, input, other)


rule(Tensor.where)(lambda input, condition, other: where(condition, input, other))


@rule("masked_fill")
def masked_fill(input: Any, mask: Tensor, value: Any) -> Any:
    return where(mask, value.to(input.dtype) if isinstance(value, Tensor) else value, input)


@rule("nan_to_num")
def nan_to_num(input: Jet, *args: Any, **kwargs: Any) -> Jet:
    value = input.value
    return where(value.isfinite(), input, value.nan_to_num(*args, **kwargs))


def kinked(name: str, order: int, function: Callable[..., Value], *args: Any) -> Jet:
    return elementwise(name, functools.partial(functions.kinked, name, order, function), *args)


def _bounded(
    name: str, function: Callable[..., Value], sign: int, share: float
) -> Callable[..., Jet]:
    """Against a zero it is a ReLU, which a power makes smoother."""

    def apply(input: Any, other: Any) -> Jet:
        for z, bound in (input, other), (other, input):
            if type(z) is Jet and _is_zero(bound, z):
                return elementwise(name, lambda z: functions.rectified(name, z, sign, share), z)
        return kinked(name, 1, function, input, other)

    return apply


def _is_zero(bound: Any, z: Jet) -> bool:
    if isinstance(bound, Real):
        return bound == 0
    fits = bound.shape in ((), z.shape) and bound.dtype == z.dtype
    if not (fits and type(bound) is Tensor and is_plain([bound])) or bound.requires_grad:
        return False
    z.call.unrepeatable()
    return not bound.any()


def _fmax(a: Value, b: Value) -> Value:
    return select((a >= b) | ~equal(b, b), a, b)


def _fmin(a: Value, b: Value) -> Value:
    return select((a <= b) | ~equal(b, b), a, b)


rule("abs", "absolute")(unary(piecewise.abs_))
rule("maximum")(_bounded("maximum", functions.larger, 1, 0.5))
rule("minimum")(_bounded("minimum", functions.smaller, -1, 0.5))
rule("fmax")(lambda input, other: kinked("fmax", 1, _fmax, input, other))
rule("fmin")(lambda input, other: kinked("fmin", 1, _fmin, input, other))
_at_least = _bounded("clamp", lambda x, bound: keep_nan(bound, at_least(x, bound)), 1, 1)
_at_most = _bounded("clamp", lambda x, bound: keep_nan(bound, at_most(x, bound)), -1, 1)


@rule("clamp", "clip")
def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise RuntimeError("clamp needs at least one of min and max")
    for bound, apply, plain in (min, _at_least, torch.clamp_min), (max, _at_most, torch.clamp_max):
        if bound is not None:
            moving = type(input) is Jet or type(bound) is Jet
            input = apply(input, bound) if moving else plain(input, bound)
    return input


rule("clamp_min")(lambda input, min: clamp(input, min))
rule("clamp_max")(lambda input, max: clamp(input, None, max))


def _copysign(z: Value, sign: Value) -> Value:
    """With no slope at zero, as in torch."""
    return copysign(piecewise.abs_(z), sign)


rule("copysign")(
    lambda input, other: kinked("copysign", type(other) is not Jet, _copysign, input, other)
)


def _stepping(name: str, value: Tensor, *args: Any) -> Jet:
    """A function of these arguments that is constant between its jumps, with torch's own value."""

    return kinked(name, 0, _first, value, *(x for x in args if type(x) is Jet))


def _first(value: Value, *others: Value) -> Value:
    return value


def _steps(name: str) -> Callable[..., Jet]:
    def apply(*args: Any, **kwargs: Any) -> Jet:
        value = on_values(getattr(torch, name))(*args, **kwargs)
        return _stepping(name, value, *args, *kwargs.values())

    return apply


for _name in ("floor", "ceil", "round", "trunc", "fix", "sign", "sgn", "heaviside", "angle"):
    rule(_name)(_steps(_name))


def rounded_quotient(input: Any, other: Any, rounding_mode: str, name: str = "div") -> Jet:
    value = torch.div(value_of(input), value_of(other), rounding_mode=rounding_mode)
    return _stepping(name, value, input, other)


def _rest(a: Value, b: Value, quotient: Value, exact: Value) -> Value:
    return stand_in(exact, a - b * quotient)


def _remainder(name: str, rounding_mode: str) -> Callable[..., Jet]:
    """a - b·q would round, so the value is torch's own."""

    def apply(input: Any, other: Any) -> Jet:
        quotient = rounded_quotient(input, other, rounding_mode, name)
        exact = getattr(torch, name)(value_of(input), value_of(other))
        return pointwise(name, _rest, input, other, quotient, exact)

    return apply


rule("floor_divide")(lambda input, other: rounded_quotient(input, other, "floor", "floor_divide"))
rule("remainder")(_remainder("remainder", "floor"))
rule("fmod")(_remainder("fmod", "trunc"))
rule("frac")(lambda input: input.fmod(1))
