"""Run a program on the caller's kind of array. A framework is imported when its array arrives."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from sigmatower.backends import numpy
from sigmatower.program.formula import Formula
from sigmatower.program.values import Value

_COMMON = float, list, np.ndarray


class Recorded:
    """An array-like of a higher layer, which applies formulas in its own way.

    It is no ABC, since that would triple the cost of every `isinstance` on a jet.
    """

    def apply_formula(
        self, formula: Formula, n: int, parameters: Sequence[Any], almost_everywhere: bool = False
    ) -> Any:
        raise NotImplementedError

    def stack_with(self, others: Sequence[Any]) -> Any:
        raise NotImplementedError


def _framework(z: Any) -> Any:
    """The module that serves `z`, or None for a symbolic or recorded value."""
    if type(z) in _COMMON:
        return numpy
    if isinstance(z, (Value, Recorded)):  # first, since a recorded value may be a tensor too
        return None
    if (torch := sys.modules.get("torch")) and isinstance(z, (torch.Tensor, torch.fx.Proxy)):
        import sigmatower.backends.torch as for_torch

        return for_torch
    if (jax := sys.modules.get("jax")) and isinstance(z, jax.Array):
        import sigmatower.backends.jax as for_jax

        return for_jax
    return numpy


def derivative(
    formula: Formula, n: int, z: Any, parameters: Sequence[Any], almost_everywhere: bool = False
) -> Any:
    """The n-th derivative at z, of z's type. Parameters are numbers or arrays that broadcast."""
    if backend := _framework(z):
        return backend.evaluate(f"derivative({formula.key}, {n})", z, parameters)
    if isinstance(z, Value):
        return formula(z, n, *parameters)
    return z.apply_formula(formula, n, parameters, almost_everywhere)


def tower(
    formula: Formula, n: int, z: Any, parameters: Sequence[Any], almost_everywhere: bool = False
) -> Any:
    """Orders 0 to n along a new first axis."""
    if backend := _framework(z):
        return backend.evaluate(f"tower({formula.key}, {n})", z, parameters)
    return stack([derivative(formula, k, z, parameters, almost_everywhere) for k in range(n + 1)])


def stack(arrays: Sequence[Any]) -> Any:
    if backend := _framework(arrays[0]):
        return backend.stack(arrays)
    return list(arrays) if isinstance(arrays[0], Value) else arrays[0].stack_with(arrays[1:])


def all_within(x: Any, low: float, high: float) -> bool:
    """Whether low < x < high throughout. Values that are being traced cannot be read, and pass."""
    if isinstance(x, float):
        return low < x < high
    backend = _framework(x)
    return not (backend and backend.is_readable(x)) or bool(((x > low) & (x < high)).all())
