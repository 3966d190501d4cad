"""Reductions over features that are not linear, written with other rules."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sigmatower.dictionary.piecewise import abs_
from sigmatower.jets import functions, reductions
from sigmatower.program.values import at_least
from sigmatower.torch.jet.building import (
    along,
    apart,
    check_jump,
    elementwise,
    features,
    pointwise,
    total,
)
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet, constant
from sigmatower.torch.rules.linear import counted, floating, running

rule = Section(__name__)


@rule("prod")
def prod(input: Jet, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype and not dtype.is_floating_point:
        return counted("prod", input, dim, dtype, keepdim)
    features("prod", input, dim)
    x = floating("prod", input, dtype)
    if dim is None or not x.ndim:
        x, dim, keepdim = x.flatten(), 0, False
    return along("prod", lambda node, axes: reductions.product(node, *axes), x, dim, keepdim)


rule("cumprod")(
    lambda input, dim, *, dtype=None: running("cumprod", operator.mul, input, dim, dtype)
)
rule("logcumsumexp")(lambda input, dim: running("logcumsumexp", functions.logaddexp, input, dim))


def _spread(name: str) -> Callable[..., Any]:
    def apply(
        input: Any,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        axes = features(name, input, dim)
        less = unbiased if correction is None else correction
        mean = along(name, reductions.mean, input, axes)
        result = along(name, reductions.mean, (input - mean).square(), axes, keepdim, less)
        result = result.sqrt() if name.startswith("std") else result
        if name.endswith("mean"):
            return result, mean if keepdim else mean.squeeze(axes)
        return result

    return apply


for _name in ("var", "std", "var_mean", "std_mean"):
    rule(_name)(_spread(_name))


@rule("logsumexp")
def logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    return along("logsumexp", reductions.logsumexp, input, dim, keepdim)


@rule("vector_norm")
def vector_norm(
    x: Any,
    ord: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    name: str = "norm",
) -> Any:
    x, axes = floating(name, x, dtype), features(name, x, dim)
    if ord == 0:
        check_jump(f"{name} of order 0", x)
        return constant(x.call, x.ne(0).sum(axes, keepdim, dtype=x.dtype))
    if ord % 2:
        x = elementwise(
            name, lambda z: functions.call(abs_, 0, z, name=f"{name} of order {ord}"), x
        )
    if math.isinf(ord):
        return x.amax(axes, keepdim) if ord > 0 else x.amin(axes, keepdim)
    return total(name, x**ord, axes, keepdim) ** (1 / ord)


@rule(torch.norm, Tensor.norm)
def norm(
    input: Jet, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if p == "nuc":
        return torch.linalg.norm(input, p, dim, keepdim, dtype=dtype)
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@rule(torch.linalg.norm)
def linalg_norm(
    A: Jet, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if ord is not None and len(axes := features("norm", A, dim)) > 1:
        return torch.linalg.matrix_norm(A, ord, axes, keepdim, dtype=dtype)
    return norm(A, ord, dim, keepdim, dtype)


@rule(functional.normalize)
def normalize(
    input: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, name: str = "normalize"
) -> Any:
    """`eps` only guards against 0/0, so it does not count as a kink."""
    if not isinstance(input, Jet):
        return functional.normalize(input, p, dim, eps)
    if p == 2:
        return along(
            name, reductions.normalised, input, dim, True, input.call.operand(eps, input.dtype)
        )
    return input / pointwise(name, at_least, vector_norm(input, p, dim, True, name=name), eps)


@rule("cosine_similarity")
def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    name = "cosine_similarity"
    units = [normalize(x, 2, dim, eps, name) for x in torch.broadcast_tensors(x1, x2)]
    return total(name, elementwise(name, functions.multiply, *units), dim)


@rule("cdist")
def cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: Any = None) -> Any:
    apart("cdist", x1, (-1,))
    differences = elementwise("cdist", functions.subtract, x1.unsqueeze(-2), x2.unsqueeze(-3))
    return vector_norm(differences, p, -1, name="cdist")


@rule("pairwise_distance")
def pairwise_distance(
    x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim, name="pairwise_distance")
