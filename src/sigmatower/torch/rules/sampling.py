"""Reading an image or a volume between its pixels. There is a kink at the border of each cell."""

from typing import Any

import torch
from torch import Tensor

from sigmatower.jets import functions, graph
from sigmatower.torch.jet.building import apart, value_of
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet

rule = Section(__name__)

_NAME = "grid_sample"
# ATen's numbers for `mode` and `padding_mode`.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SMOOTHNESS = {_NEAREST: 0, _LINEAR: 1, _CUBIC: 2}
# The slope of torch's cubic kernel one pixel from its centre.
_A = -0.75


def _padded(at: Tensor, n: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Where the padding takes a coordinate, and with what slope."""
    slope = torch.ones_like(at)
    if padding == _REFLECTION:
        low, span = (0.0, max(n - 1, 1)) if align_corners else (-0.5, n)
        turns = ((at - low) / span).floor()
        slope = 1 - 2 * (turns % 2)
        at = low + span * (turns % 2) + slope * (at - low - turns * span)
    if padding != _ZEROS:
        at, slope = at.clamp(0, n - 1), slope * ((at > 0) & (at < n - 1))
    return at, slope


def _taps(z: Any, n: int, mode: int, padding: int, align_corners: bool) -> tuple[Tensor, Any]:
    """The pixels that a coordinate reads along one axis, and their weights, on a new last axis."""
    z = (z + 1) * ((n - 1) / 2) if align_corners else ((z + 1) * n - 1) / 2
    value = value_of(z).detach()
    at, slope = _padded(value, n, _ZEROS if mode == _CUBIC else padding, align_corners)
    cell = at.round() if mode == _NEAREST else at.floor()
    t = (z - value) * slope + (at - cell)
    if type(t) is Jet:
        t = t.like(graph.with_kinks(t.node, functions.kink(_NAME, _SMOOTHNESS[mode], t.node)))
    if mode == _CUBIC:
        inner = [((_A + 2) * s - (_A + 3)) * s * s + 1 for s in (t, 1 - t)]
        weights = [_A * t * (1 - t) ** 2, *inner, _A * t * t * (1 - t)]
    else:
        weights = [1 - t, t] if mode == _LINEAR else [0 * t + 1]
    pixels = cell[..., None] + torch.arange(len(weights), device=cell.device) - (mode == _CUBIC) * 1
    pixels, _ = _padded(pixels, n, padding if mode == _CUBIC else _ZEROS, align_corners)
    inside = (pixels >= 0) & (pixels < n)
    return pixels.where(inside, 0).long(), torch.stack(weights, -1) * inside


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(input: Any, grid: Any, mode: int, padding: int, align_corners: bool) -> Any:
    rank = input.ndim - 2
    if rank not in (2, 3) or (grid.ndim, len(grid), grid.shape[-1]) != (rank + 2, len(input), rank):
        raise RuntimeError(
            f"{_NAME} cannot read an input of shape {tuple(input.shape)} at a grid of shape "
            f"{tuple(grid.shape)}"
        )
    apart(_NAME, input, range(-rank, 0))
    apart(_NAME, grid, [-1])
    index, weights = _taps(grid[..., -1], input.shape[2], mode, padding, align_corners)
    for axis, n in enumerate(input.shape[3:]):
        pixels, own = _taps(grid[..., -2 - axis], n, mode, padding, align_corners)
        index = (n * index[..., None] + pixels[..., None, :]).flatten(-2)
        weights = (weights[..., None] * own[..., None, :]).flatten(-2)
    read = input.flatten(2).gather(2, index.flatten(1)[:, None].expand(-1, input.shape[1], -1))
    return (read.unflatten(2, index.shape[1:]) * weights[:, None]).sum(-1)
