"""Keep a collapsed unit's stored biases and signs an exact stencil, as it trains or is converted.

The sum multiplies any rounding of them by 1/δ^order.
"""

import functools
import math
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from sigmatower.backends.torch.op import is_plain
from sigmatower.dictionary.arguments import evenly_spaced, is_even, spacing_of, stencil

_UNITS: WeakSet[Any] = WeakSet()
#: The units that a step in progress will move, with their biases before it.
_MOVING: WeakKeyDictionary[Optimizer, list[tuple[Any, Tensor]]] = WeakKeyDictionary()


def has_values(x: Tensor) -> bool:
    return is_plain(()) and type(x) in (Tensor, nn.Parameter) and not x.is_meta


def as_array(x: Tensor) -> Any:
    return x.detach().cpu().double().numpy()


def narrowed(biases: Tensor, signs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A stencil made again for a dtype that would round it. Anything else stays as it is."""
    if not has_values(signs) or torch.promote_types(signs.dtype, dtype) == dtype:
        return biases, signs
    spacing = spacing_of(array := as_array(biases), as_array(signs), torch.finfo(signs.dtype).eps)
    if spacing is None:
        return biases, signs
    start = stencil(array.mean(1), spacing, biases.shape[1], torch.finfo(dtype))
    return biases.new_tensor(start.biases), signs.new_tensor(start.signs)


def keep_even(unit: nn.Module) -> None:
    """Space this unit's biases evenly again after each step of an optimiser.

    They all get one gradient, but each is rounded on its own, and weight decay draws them together.
    """
    _UNITS.add(unit)
    _watch_optimisers()


@functools.cache
def _watch_optimisers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimiser: Optimizer, *_: Any) -> None:
    held = {id(p) for group in optimiser.param_groups for p in group["params"]} if _UNITS else ()
    units = [
        unit
        for unit in _UNITS
        if unit._spacing is not None and {id(unit.biases), id(unit.signs)} & set(held)
    ]
    _MOVING[optimiser] = [(unit, unit.biases.detach().clone()) for unit in units]


def _after_step(optimiser: Optimizer, *_: Any) -> None:
    for unit, before in _MOVING.pop(optimiser, ()):
        if unit.signs.requires_grad:
            _keep_proportions(unit.signs.detach())
        biases, spacing = unit.biases.detach(), unit._spacing
        even = evenly_spaced(torch, biases.mean(1), spacing, unit.K, torch.finfo(biases.dtype).eps)
        # A stencil does not move to where its dtype is too coarse for it.
        even = even.where(is_even(even, spacing)[:, None], before)
        biases.copy_(even.where(is_even(before, spacing)[:, None], biases))


def _keep_proportions(signs: Tensor) -> None:
    """Large signs that are a stencil's but for rounding, as after weight decay, become exact."""
    count, eps = signs.shape[1], torch.finfo(signs.dtype).eps
    pattern = [(-1) ** k * math.comb(count - 1, k) for k in range(count)]
    fraction, exponent = signs[:, :1].frexp()
    # With this few digits in the scale, its products with the pattern are exact.
    step = eps * 2 ** max(map(abs, pattern)).bit_length()
    scale = ((fraction / step).round() * step).ldexp(exponent)
    exact = torch.cat([scale * multiple for multiple in pattern], 1)
    near = ((signs - exact).abs() <= 2 * step * exact.abs()).all(1, True)
    signs.copy_(exact.where(near & (exact.abs().amax(1, True) > 1 / math.sqrt(eps)), signs))
