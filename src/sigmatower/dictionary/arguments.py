"""The arguments of units and blocks, checked and made into formulas and starting values.

It serves every framework. `limits` is the `finfo` of the dtype that will hold the values, and
starting values are float64 NumPy arrays.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sigmatower.core.choosing import ORDERS, has_order
from sigmatower.core.registry import get_activation, list_activations
from sigmatower.core.spec import ActivationSpec, checked_order
from sigmatower.dictionary.units import CENTRE_SLACK, SPACING_SLACK, biased
from sigmatower.dictionary.windows import integral_derivatives, window
from sigmatower.program.formula import Formula

Array: TypeAlias = NDArray[np.float64]

WINDOWS = ("band", "integral")


class UnitStart(NamedTuple):
    #: Both have the shape (channels, K).
    biases: Array
    signs: Array
    #: Each channel's, for a stencil, whose formula is `collapsed` and not `unit`.
    spacing: Array | None = None


class BlockStart(NamedTuple):
    #: The base's order, where -1 is its antiderivative.
    order: int
    #: "bias", and "width" for a window: the formula's first parameters.
    values: dict[str, Array]
    #: None for a base that has none.
    formula: Formula | None
    #: Whether the formula gives only the derivatives of an integral, whose value needs quadrature.
    numeric: bool


class MissingOrderError(ValueError, TypeError, NotImplementedError):
    """A base of the wrong kind for its use: what a spec raises above `max_order`, found early."""


def start_unit(
    channels: int, count: int, init_bias: Any, init_delta: Any, limits: Any
) -> UnitStart:
    """A unit that is its base, or with `init_delta` a central difference of it."""
    channels, count = whole("num_channels", channels, 1), whole("K", count, 1)
    centre = _initial("init_bias", init_bias, channels, limits)
    if init_delta is not None:
        delta = _initial("init_delta", init_delta, channels, limits, positive=True)
        if count > 1:
            return stencil(centre, delta, count, limits)
    # Tied biases have gradients of opposite signs and no two pairs see the same slope, so even an
    # optimiser that ignores a gradient's size separates them all.
    offsets, signs = ([0.0], [1.0]) if count % 2 else ([0.0, 0.0], [2.0, -1.0])
    for pair in range((count - 1) // 2):
        offsets += [(-1) ** pair * (1 + pair // 2) / 2] * 2
        signs += [1.0, -1.0]
    return UnitStart(centre[:, None] + offsets, np.tile(signs, (channels, 1)))


def stencil(centre: Array, delta: Array, count: int, limits: Any) -> UnitStart:
    """The central difference of order count - 1, on numbers that the dtype holds exactly.

    The sum divides any rounding of its own biases and signs by δ^order.
    """
    order, eps = count - 1, float(limits.eps)
    biases = evenly_spaced(np, centre, delta, count, eps)
    spacing = biases[:, 1] - biases[:, 0]
    spare_bits = math.comb(order, order // 2).bit_length()
    with np.errstate(all="ignore"):
        scale = _snapped(np, spacing**-order, spacing**-order, eps * 2.0**spare_bits)
        signs = scale[:, None] * _differences(order)
        held = (abs(scale * spacing**order - 1) < 1 / 64) & (abs(spacing / delta - 1) < 1 / 8)
    held &= (np.minimum(scale, spacing) >= float(limits.tiny)) & (
        abs(signs).max(1) <= float(limits.max)
    )
    if not held.all():
        raise ValueError(
            f"{limits.dtype} cannot hold a stencil of K={count} at init_delta={delta[~held][0]:g} "
            f"around {centre[~held][0]:g}; expected another spacing, a smaller K or float64"
        )
    return UnitStart(biases, signs, spacing)


def _differences(order: int) -> list[float]:
    return [(-1.0) ** (order - k) * math.comb(order, k) for k in range(order + 1)]


def spacing_of(biases: Array, signs: Array, tolerance: float) -> Array | None:
    """Each channel's spacing if all are stencils, with signs this near the right proportions."""
    order = biases.shape[1] - 1
    with np.errstate(all="ignore"):
        spacing, scale = (biases[:, -1] - biases[:, 0]) / order, signs[:, -1:]
        exact = abs(signs / (scale * _differences(order)) - 1) <= tolerance
        scaled = abs(scale[:, 0] * spacing**order - 1) < 1 / 16
        return spacing if exact.all() and (scaled & is_even(biases, spacing)).all() else None


def evenly_spaced(xp: Any, centre: Any, delta: Any, count: int, eps: float) -> Any:
    """Biases whose gaps are exactly equal in a dtype of this epsilon. `xp` is the array module."""
    largest = abs(centre) + count * delta
    middle, half = _snapped(xp, centre, largest, eps), _snapped(xp, delta / 2, largest, eps)
    return xp.stack([middle + k * half for k in range(1 - count, count, 2)], -1)


def _snapped(xp: Any, x: Any, largest: Any, eps: float) -> Any:
    grid = eps * 2.0 ** xp.floor(xp.log2(largest))
    return xp.round(x / grid) * grid


def is_even(biases: Any, spacing: Any) -> Any:
    """Whether each channel's biases lie `spacing` apart, but for rounding."""
    count, centre = biases.shape[1], biases.mean(1)
    even = spacing > 0
    for k in range(count):
        astray = abs(biases[:, k] - centre - (k - (count - 1) / 2) * spacing)
        even &= (astray < SPACING_SLACK * spacing) & (astray < CENTRE_SLACK * (1 + abs(centre)))
    return even


def start_block(
    op: str,
    spec: ActivationSpec,
    channels: int,
    init_bias: Any,
    init_delta: Any,
    derivative_order: int | None,
    limits: Any,
) -> BlockStart:
    if not isinstance(op, str) or op not in ORDERS:
        raise ValueError(f"op must be one of {', '.join(map(repr, ORDERS))}, got {op!r}")
    channels, delta = whole("channels", channels, 1), 1.0 if init_delta is None else init_delta
    values = {"bias": _initial("init_bias", init_bias, channels, limits)}
    width = _initial("init_delta", delta, channels, limits, positive=op in WINDOWS)
    if op in WINDOWS:
        values["width"] = width
    order = ORDERS[op]
    if order is None:
        if derivative_order is None:
            raise ValueError("op='derivative' needs a derivative_order from 0 up, got None")
        order = checked_order(spec.name, derivative_order)
    elif derivative_order is not None and (op in WINDOWS or derivative_order != order):
        raise ValueError(
            f"op={op!r} expects derivative_order=None, got {derivative_order!r}; use "
            "op='derivative'"
        )
    require_order(spec, order, f"op={op!r}")
    formula, numeric = spec.formula, op == "integral" and spec.integral is None
    if formula and numeric:
        formula = biased(integral_derivatives(formula), 0)
    elif formula:
        formula = biased(window(formula) if op in WINDOWS else formula, order)
    return BlockStart(order, values, formula, numeric)


def require_order(spec: ActivationSpec, n: int, user: str) -> None:
    if has_order(spec, n):
        return
    if n < 0:
        lack = "an antiderivative, and {} has no `integral`"
    elif spec.max_order is not None and n > spec.max_order:
        lack = f"order {n}, and {{}} has max_order={spec.max_order}"
    else:
        lack = f"order {n}, and {{}} has no `fastpath` (ActivationSpec.from_expression makes one)"
    others = ", ".join(name for name in list_activations() if has_order(get_activation(name), n))
    lack = lack.format(repr(spec.name))
    raise MissingOrderError(f"{user} needs {lack}; these would do: {others}")


def own_order(spec: ActivationSpec, n: int, x: Any) -> Any:
    """Order n at x, from whichever of the spec's own functions gives it."""
    given = {-1: spec.integral, 0: spec.forward, 1: spec.derivative}.get(n)
    return given(x) if given else spec.fastpath(x, n)


def learned_names(spec: ActivationSpec, learnable: bool | str | Sequence[str]) -> set[str]:
    """The parameters that `learnable` stands for."""
    if isinstance(learnable, bool):
        return set(spec.parameters) if learnable else set()
    names = {learnable} if isinstance(learnable, str) else set(learnable)
    if unknown := names - spec.parameters.keys():
        known = ", ".join(spec.parameters) or "none"
        raise ValueError(f"{spec.name} has no parameter {min(unknown)!r}; it has: {known}")
    return names


def require_channels(parameters: Mapping[str, Any], channels: int) -> None:
    """Refuse a base whose parameters have values for other channels."""
    for name, value in parameters.items():
        if getattr(value, "ndim", 0) == 1 and len(value) not in (1, channels):
            raise ValueError(
                f"expected {name} to have 1 value or one for each of {channels} channels, "
                f"got {len(value)}"
            )


def per_channel(values: Any, shape: Sequence[int], axis: int) -> Any:
    """`values`, whose last axis is the channels, lined up with an input of this shape.

    One channel serves any input.
    """
    channels = values.shape[-1]
    if axis == -1 and shape and shape[-1] == channels:
        return values
    if channels == 1:
        return values if shape else values[..., 0]
    if not -len(shape) <= axis < len(shape) or shape[axis] != channels:
        got = shape[axis] if -len(shape) <= axis < len(shape) else "no such axis"
        raise ValueError(
            f"expected {channels} channels on axis {axis}, got {got} in an input of shape "
            f"{tuple(shape)}; `channel_axis` chooses the axis"
        )
    trailing = len(shape) - 1 - axis % len(shape)
    return values.reshape(*values.shape, *(1,) * trailing) if trailing else values


def whole(name: str, value: Any, least: float = -math.inf) -> int:
    """An argument that must be a whole number."""
    wanted = "a whole number" + (f" of at least {least}" if least > -math.inf else "")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        error = ValueError if isinstance(value, float) else TypeError
        raise error(f"{name} must be {wanted}, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return operator.index(value)


def _initial(name: str, value: Any, channels: int, limits: Any, positive: bool = False) -> Array:
    """An argument that is a number, or has one per channel."""
    vector = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    if vector.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a number, or one per channel, got {value!r}")
    if vector.shape not in ((), (1,), (channels,)):
        raise ValueError(f"{name} must be a number or have shape ({channels},), got {vector.shape}")
    least = float(limits.tiny) * float(limits.eps) if positive else -float(limits.max)
    if not ((vector >= least) & (vector <= float(limits.max))).all():
        wanted = "positive and finite" if positive else "finite"
        raise ValueError(f"{name} must be {wanted} in {limits.dtype}, got {value}")
    return np.full(channels, vector, np.float64)
