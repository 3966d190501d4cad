"""Smooth functions of one or two values, on the dictionary's formulas."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from sigmatower import backends
from sigmatower.dictionary import proximal
from sigmatower.formulas import mathematical, smooth, trigonometric
from sigmatower.jets import functions, graph
from sigmatower.program.formula import Formula
from sigmatower.program.values import Value, equal, select, stand_in
from sigmatower.torch.jet.building import elementwise, pointwise
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet

rule = Section(__name__)

LOG_2 = math.log(2)


@rule(Formula)
def call(
    z: Any,
    formula: Formula,
    n: int = 0,
    parameters: Sequence[Any] = (),
    almost_everywhere: bool = False,
) -> Any:
    """Order n of a formula."""
    if not any(type(x) is Jet for x in (z, *parameters)):
        return backends.derivative(formula, n, z, parameters)
    flat = [
        value
        for p, size in zip(parameters, formula.parameters, strict=True)
        for value in (p.unbind() if size else [p])
    ]
    # As for a plain z, the result has its dtype whatever the parameters have.
    flat = [p.to(z.dtype) if isinstance(p, Tensor) and p.dtype != z.dtype else p for p in flat]
    build = functions.almost_everywhere if almost_everywhere else functions.call
    return elementwise(formula.name, functools.partial(build, formula, n), z, *flat)


def unary(function: Callable[[Value], Value]) -> Callable[..., Jet]:
    """The rule for a formula, or for an expression in one symbolic value."""
    if isinstance(function, Formula):
        build = functools.partial(functions.call, function, 0)
    else:
        build = functools.partial(graph.pointwise, function)
    return lambda input: elementwise("", build, input)


def binary(name: str, function: Callable[[Value, Value], Value]) -> Callable[..., Jet]:
    return lambda input, other: pointwise(name, function, input, other)


rule("exp")(unary(mathematical.exp))
rule("expm1")(unary(mathematical.expm1))
rule("exp2")(unary(lambda z: mathematical.exp(LOG_2 * z)))
rule("log")(unary(mathematical.log))
rule("log1p")(unary(mathematical.log1p))
rule("log2")(unary(lambda z: mathematical.log(z) * (1 / LOG_2)))
rule("log10")(unary(lambda z: mathematical.log(z) * (1 / math.log(10))))
rule("sin")(unary(trigonometric.sin))
rule("cos")(unary(trigonometric.cos))
rule("tan")(unary(trigonometric.tan))
rule("sinh")(unary(trigonometric.sinh))
rule("cosh")(unary(trigonometric.cosh))
rule("asin", "arcsin")(unary(mathematical.asin))
rule("acos", "arccos")(unary(mathematical.acos))
rule("atan", "arctan")(unary(proximal.arctan))
rule("asinh", "arcsinh")(unary(mathematical.asinh))
rule("acosh", "arccosh")(unary(mathematical.acosh))
rule("atanh", "arctanh")(unary(mathematical.atanh))
rule("erf")(unary(smooth.erf))
rule("erfc")(unary(mathematical.erfc))
rule("ndtr")(unary(mathematical.ndtr))
rule("sinc")(unary(mathematical.sinc))
rule("spherical_bessel_j0")(unary(lambda z: mathematical.sinc(z * (1 / math.pi))))


@rule("logit")
def logit(input: Any, eps: float | None = None) -> Any:
    if eps is not None and eps >= 0:  # past a half the bounds cross, and torch asks the lower first
        input = (
            input.clamp(max=1 - eps).where(input >= eps, eps)
            if eps > 0.5
            else input.clamp(eps, 1 - eps)
        )
    return call(input, mathematical.logit)


def _logaddexp2(a: Value, b: Value) -> Value:
    return functions.logaddexp(LOG_2 * a, LOG_2 * b) / LOG_2


rule("atan2", "arctan2")(binary("atan2", functions.atan2))
rule("hypot")(lambda input, other: elementwise("hypot", functions.hypot, input, other))
rule("logaddexp")(binary("logaddexp", functions.logaddexp))
rule("logaddexp2")(binary("logaddexp2", _logaddexp2))


def _times_log(name: str, log: Formula, pole: float) -> Callable[..., Any]:
    """x·log y, which is 0 at x = 0 whatever y is. Its derivative in x has no such exception."""

    def guarded(x: Value, y: Value) -> Value:
        return x * log(select(equal(x, 0) & (y <= pole), pole + 1, y))

    def moving(x: Value, y: Value) -> Value:
        return stand_in(guarded(x, y), x * log(y))

    return lambda input, other: pointwise(
        name, moving if isinstance(input, Jet) else guarded, input, other
    )


xlogy = rule("xlogy")(_times_log("xlogy", mathematical.log, 0))
rule("xlog1py")(_times_log("xlog1py", mathematical.log1p, -1))
rule("entr")(lambda input: (-xlogy(input, input)).masked_fill(input < 0, -math.inf))
