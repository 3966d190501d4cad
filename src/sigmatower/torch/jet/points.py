"""Where the points lie in a tensor.

A node describes one point, and a tensor holds them all. Its shape is the node's, with some axes
longer by the number of points. Derivatives are each point's own only as long as every element
depends on one point, so an operation that would mix them is refused.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sigmatower.jets.graph import Node
from sigmatower.kernels.layout import Shape, dense_strides


class Axis(NamedTuple):
    """Index i along `axis` has the coordinate (i // inner) % length."""

    #: Counted from the end, so that broadcasting leaves it as it is.
    axis: int
    inner: int
    length: int


#: The set of rows of a sum over all the points, which only `autograd.grad` can take.
SUMMED = -1


class Points(NamedTuple):
    #: Which of the call's sets of rows. Set 0 is all the points, and others are some of them.
    rows: int
    #: The coordinates that number the rows, the slowest first. A single row has none.
    axes: tuple[Axis, ...]

    def on(self, axes: Iterable[int]) -> "Points":
        """The same points on other axes."""
        return Points(
            self.rows, tuple(Axis(new, *old[1:]) for new, old in zip(axes, self.axes, strict=True))
        )

    def without(self, axes: Sequence[int]) -> "Points":
        """Once these other axes are gone."""
        return self.on(own.axis + sum(axis > own.axis for axis in axes) for own in self.axes)

    def touches(self, axes: Iterable[int]) -> bool:
        return not {own.axis for own in self.axes}.isdisjoint(axes)


class Placed(NamedTuple):
    """A node as a tensor."""

    node: Node
    points: Points

    @property
    def shape(self) -> torch.Size:
        return _whole(self.node.shape, self.points)


def stretched(shape: Shape, points: Points, lengths: Sequence[int]) -> Shape:
    """One point's shape as that of them all, if their coordinates have these lengths."""
    whole = list(shape)
    for own, length in zip(points.axes, lengths, strict=True):
        whole[own.axis] *= length
    return tuple(whole)


@functools.lru_cache(1024)
def _whole(shape: Shape, points: Points) -> torch.Size:
    return torch.Size(stretched(shape, points, [own.length for own in points.axes]))


@functools.lru_cache(256)
def leading(counts: Shape, ndim: int) -> Points:
    """All the points, on the first axes."""
    return Points(0, tuple(Axis(i - ndim, 1, n) for i, n in enumerate(counts) if n != 1))


@functools.lru_cache(256)
def before_new_axis(points: Points) -> Points:
    return points.on(own.axis - 1 for own in points.axes)


def mixing(name: str) -> ValueError:
    return ValueError(
        f"{name} mixes, reorders or drops points, so its result has no derivative at each point; "
        "apply it along the features, put chosen points back in their places (out[mask] = ..., "
        "torch.cat, torch.where), or take what all points share from x.detach() or from outside. "
        "If one point spans several axes of x, as particles do, pass point_axes=1"
    )


class _Factor(NamedTuple):
    length: int
    axis: int
    #: The step along that axis.
    inner: int
    #: Which coordinate of the points it is, or -1 for features.
    coordinate: int


@functools.lru_cache(1024)
def _factors(shape: Shape, points: Points) -> list[_Factor] | None:
    """The axes, split so that each part holds either points or features. None if they cannot be."""
    found: list[_Factor] = []
    for axis in range(-1, -len(shape) - 1, -1):
        step = 1
        here = [(own.inner, own.length, j) for j, own in enumerate(points.axes) if own.axis == axis]
        for inner, count, j in [*sorted(here), (shape[axis], 1, -1)]:
            if inner % step:
                return None
            found += _Factor(inner // step, axis, step, -1), _Factor(count, axis, inner, j)
            step = inner * count
    return [factor for factor in reversed(found) if factor.length != 1]


@functools.lru_cache(1024)
def _split(shape: Shape, points: Points) -> tuple[list[_Factor], list[int] | None]:
    """The factors, and the order that brings the points to the front, unless they are there."""
    factors = _factors(shape, points)
    assert factors is not None
    place = [f.coordinate % (len(points.axes) + 1) for f in factors]
    order = sorted(range(len(factors)), key=place.__getitem__)
    return factors, None if order == sorted(order) else order


@functools.lru_cache(1024)
def per_point(shape: Shape, points: Points) -> Shape:
    own = list(shape)
    for axis, _, count in points.axes:
        own[axis] //= count
    return tuple(own)


@functools.lru_cache(1024)
def is_by_rows(shape: Shape, points: Points) -> bool:
    """Whether a tensor of this shape is already as a chain takes it."""
    return len(shape) == 2 and points.axes == ((-2, 1, shape[0]),)


def by_rows(tensor: Tensor, points: Points, shape: Shape, lengths: Sequence[int]) -> Tensor:
    """As a chain takes it: of shape (rows, width).

    `shape` is the tensor's and `lengths` are the coordinates'. Only the latter may be symbols.
    """
    factors, order = _split(shape, points)
    if order:
        tensor = tensor.reshape([lengths[j] if j >= 0 else n for n, _, _, j in factors])
        tensor = tensor.permute(order)
    shape = math.prod(lengths), math.prod(per_point(shape, points))
    return tensor if tensor.ndim == 2 and tensor.shape == shape else tensor.reshape(shape)


def from_rows(array: Tensor, placed: Placed, lengths: Sequence[int]) -> Tensor:
    factors, order = _split(placed.shape, placed.points)
    if order:
        split = [lengths[j] if j >= 0 else n for n, _, _, j in map(factors.__getitem__, order)]
        array = array.reshape(split).permute([*map(order.index, range(len(order)))]).contiguous()
    shape = stretched(placed.node.shape, placed.points, lengths)
    return array if len(shape) == 2 and array.shape == shape else array.reshape(shape)


def locate(offsets: Any, shape: Sequence[int], points: Points) -> tuple[Any, Any]:
    """The row and the feature of these elements, which are counted in row-major order."""
    row, feature, width = offsets * 0, offsets * 0, 1
    steps = dense_strides([own.length for own in points.axes])
    for length, _, _, coordinate in reversed(_factors(tuple(shape), points) or []):
        if coordinate < 0:
            feature, width = feature + offsets % length * width, width * length
        else:
            row = row + offsets % length * steps[coordinate]
        offsets = offsets // length
    return row, feature


def spanning(
    rows: int, steps: Iterable[tuple[int, int]], shape: Shape, strides: Shape
) -> Points | None:
    """Where coordinates with these (stride in memory, length) lie, if an array has them whole."""
    axes = []
    for step, count in steps:
        for axis in range(-1, -len(shape) - 1, -1):
            inner, rest = divmod(step, strides[axis] or step + 1)
            if inner and not rest and not shape[axis] % (inner * count):
                axes.append(Axis(axis, inner, count))
                break
        else:
            return None
    points = Points(rows, tuple(axes))
    return points if _factors(shape, points) is not None else None


def steps_of(points: Points, strides: Shape) -> list[tuple[int, int]]:
    return [(strides[axis] * inner, count) for axis, inner, count in points.axes]


@functools.lru_cache(1024)
def window(
    source: Shape, points: Points, shape: Shape, strides: Shape, offset: int
) -> tuple[Points, NDArray[np.int64]] | None:
    """A strided view's points and features, if it takes the same ones of every point."""
    found = spanning(points.rows, steps_of(points, dense_strides(source)), shape, strides)
    if found is None:
        return None
    if 0 in shape:
        return found, np.zeros(per_point(shape, found), np.int64)
    offsets = np.array(offset)
    for length, axis, inner, coordinate in _factors(shape, found) or []:
        if coordinate < 0:
            offsets = offsets[..., None] + np.arange(length) * (strides[axis] * inner)
    row, feature = locate(offsets.reshape(per_point(shape, found)), source, points)
    return None if row.any() else (found, feature)
