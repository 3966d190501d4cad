"""The losses that torch's own decompositions would give less accurately or less smoothly."""

import math
from typing import Any

import torch
from torch.nn import functional

from sigmatower.dictionary.proximal import huber
from sigmatower.formulas.mathematical import log, log1p
from sigmatower.program.formula import formula
from sigmatower.program.values import Value, at_least, select, stand_in
from sigmatower.torch.jet.building import first_jet, pointwise
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.rules.elementwise import call

rule = Section(__name__)
aten = torch.ops.aten

# ATen's numbers for `reduction`.
_REDUCTIONS = "none", "mean", "sum"
_MEAN = 1
# Where torch's binary cross-entropy cuts a logarithm off.
_LOWEST_LOGARITHM = -100


def _reduced(losses: Any, reduction: int, weight: Any = None) -> Any:
    losses = losses if weight is None else losses * weight
    return getattr(losses, _REDUCTIONS[reduction])() if reduction else losses


@formula(max_order=2)
def huber_loss_(z: Value, n: int, delta: Value) -> Value:
    """At ±δ, torch takes the second derivative of the straight side."""
    return huber(z, n, delta) * (select(abs(z) < delta, 1, 0) if n == 2 else 1)


@rule(aten.huber_loss)
def huber_loss(input: Any, target: Any, reduction: int = _MEAN, delta: float = 1.0) -> Any:
    if delta <= 0:
        raise RuntimeError(f"huber_loss needs a positive delta, got {delta}")
    return _reduced(call(input - target, huber_loss_, 0, [delta]), reduction)


@rule(aten.smooth_l1_loss)
def smooth_l1_loss(input: Any, target: Any, reduction: int = _MEAN, beta: float = 1.0) -> Any:
    if not beta:
        return _reduced((input - target).abs(), reduction)
    return huber_loss(input, target, reduction, beta) / beta


@rule(aten.soft_margin_loss)
def soft_margin_loss(input: Any, target: Any, reduction: int = _MEAN) -> Any:
    return _reduced(-functional.logsigmoid(input * target), reduction)


@rule(aten.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Any:
    """Each tail from its own logsigmoid, so that neither cancels."""
    hit = (target if pos_weight is None else target * pos_weight) * functional.logsigmoid(input)
    return _reduced((target - 1) * functional.logsigmoid(-input) - hit, reduction, weight)


def _cross_entropy(p: Value, target: Value) -> Value:
    hit, miss = (select(y < _LOWEST_LOGARITHM, _LOWEST_LOGARITHM, y) for y in (log(p), log1p(-p)))
    return (target - 1) * miss - target * hit


@rule(aten.binary_cross_entropy)
def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, reduction: int = _MEAN
) -> Any:
    """The cut only guards against log 0, so it does not count as a kink."""
    if type(first_jet([input, target, weight])) not in (type(input), type(target)):
        return _reduced(aten.binary_cross_entropy(input, target, None, 0), reduction, weight)
    losses = pointwise("binary_cross_entropy", _cross_entropy, input, target)
    return _reduced(losses, reduction, weight)


def _gaussian(error: Value, variance: Value, eps: Value) -> Value:
    variance = stand_in(at_least(variance, eps), variance)  # as torch differentiates it
    return 0.5 * (log(variance) + error**2 / variance)


@rule(functional.gaussian_nll_loss)
def gaussian_nll_loss(
    input: Any,
    target: Any,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    if isinstance(var, torch.Tensor) and var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    losses = pointwise("gaussian_nll_loss", _gaussian, input - target, var, eps)
    return _reduced(losses + full * 0.5 * math.log(2 * math.pi), _REDUCTIONS.index(reduction))
