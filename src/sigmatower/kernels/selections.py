"""The cheapest way to carry out a `Gather` with the operations of an array library."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sigmatower.kernels.layout import Shape

# The gradient of each slice costs a pass over its whole source, so many slices lose to an index.
_MOST_SLICES = 4


class Box(NamedTuple):
    """Features of one input: reshape it, slice each axis, and permute the axes."""

    source: int
    shape: Shape
    slices: tuple[slice, ...]
    order: tuple[int, ...]


@dataclass(eq=False)
class Selection:
    #: Laid end to end. A number stands for that many zeros.
    pieces: Sequence[Box | int]
    #: What is then taken from them, unless it is all of them in order.
    index: NDArray[np.int64] | None = None


def whole(source: int, width: int) -> Box:
    return Box(source, (width,), (slice(0, width),), (0,))


def select(index: Sequence[int], widths: Sequence[int]) -> Selection:
    """For inputs of these widths, laid end to end."""
    flat, starts = np.array(index, np.int64), np.cumsum([0, *widths])
    sources = np.searchsorted(starts, flat, "right") - 1
    edges = [0, *(np.flatnonzero(np.diff(sources)) + 1).tolist(), len(flat)]
    pieces: list[Box | int] = []
    slices = 0
    for first, last in itertools.pairwise(edges if len(flat) else ()):
        source = int(sources[first])
        if source < 0:
            pieces.append(last - first)
            continue
        box = _box(source, flat[first:last] - starts[source], widths[source])
        slices += last - first < widths[source]
        if box is None or slices > _MOST_SLICES:
            zero = [1] * bool(flat.min() < 0)
            return Selection(
                [*map(whole, itertools.count(), widths), *zero], flat % (starts[-1] + 1)
            )
        pieces.append(box)
    return Selection(pieces or [0])


def _box(source: int, index: NDArray[np.int64], width: int) -> Box | None:
    """The box that has these features in this order, if one has."""
    strides: list[int] = []
    lengths: list[int] = []
    rest = index
    while len(rest) > 1:
        steps = np.diff(rest)
        length = 1 + int(np.argmax(np.append(steps != steps[0], True)))
        strides.insert(0, int(steps[0]))
        lengths.insert(0, length)
        rest = rest[::length]
    if min(strides, default=1) < 1 or math.prod(lengths) != len(index):
        return None
    first = int(index[0])
    if len(strides) < 2:
        box = Box(source, (width,), (slice(first, int(index[-1]) + 1, *strides),), (0,))
    else:
        spans = sorted({*strides, 1}, reverse=True)
        shape = tuple(outer // inner for outer, inner in itertools.pairwise([width, *spans]))
        if math.prod(shape) != width or len(set(strides)) < len(strides):
            return None
        taken = dict(zip(strides, lengths, strict=True))
        corner = map(int, np.unravel_index(first, shape))
        slices = (slice(i, i + taken.get(s, 1)) for i, s in zip(corner, spans, strict=True))
        order = [*map(spans.index, strides), *[len(spans) - 1] * (1 not in strides)]
        box = Box(source, shape, tuple(slices), tuple(order))
    found = np.arange(width).reshape(box.shape)[box.slices].transpose(box.order)
    return box if np.array_equal(found.ravel(), index) else None
