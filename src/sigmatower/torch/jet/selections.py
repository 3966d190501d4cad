"""Operations that move elements between points, or differently at each point.

Such an operation is run on the elements' positions, which proves where they went. A network may
work on a selection of the points, if it puts them back in order before it returns.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from sigmatower.jets import functions, graph
from sigmatower.kernels.layout import dense_strides
from sigmatower.torch.jet.call import Call
from sigmatower.torch.jet.points import (
    Axis,
    Placed,
    Points,
    leading,
    locate,
    mixing,
    per_point,
)

#: What a jet holds: a node, or a plain tensor while it does not depend on x.
Content: TypeAlias = Placed | Tensor


def positions(call: Call, sources: Sequence[Content]) -> list[Tensor]:
    """The elements of these arrays, numbered from 1, so that a zero that is filled in is none."""
    sizes = [math.prod(source.shape) for source in sources]
    numbers = torch.arange(1, 1 + sum(sizes), device=call.device).split(sizes)
    return [own.view(source.shape) for own, source in zip(numbers, sources, strict=True)]


def rearranged(
    call: Call, name: str, sources: Sequence[Content], moved: Tensor, dtype: torch.dtype
) -> Content:
    """The array whose elements had these `positions`."""
    point, feature, flat = (torch.zeros_like(moved) for _ in range(3))
    constants, start, widths, sizes = None, 1, 0, 0
    moving = [source for source in sources if isinstance(source, Placed)]
    for source in sources:
        size = math.prod(source.shape)
        inside = (moved >= start) & (moved < start + size)
        own, start = (moved - start) * inside, start + size
        if isinstance(source, Placed) and size:
            row, column = locate(own, source.shape, source.points)
            point += inside * _points_of(call, source.points.rows)[row]
            feature += inside * (1 + widths + column)
            flat += inside * (1 + sizes + row * source.node.width + column)
            widths, sizes = widths + source.node.width, sizes + size
        elif isinstance(source, Tensor) and inside.any():
            constants = (
                source.flatten()[own].to(dtype).where(inside, 0 if constants is None else constants)
            )
    if not flat.any():
        return moved.new_zeros(moved.shape, dtype=dtype) if constants is None else constants

    if not point.any():  # only constants that were joined to the points, such as an anchor
        values = [call.evaluated(s, dtype) if isinstance(s, Placed) else s for s in sources]
        return rearranged(call, name, values, moved, dtype)

    points = from_labels(call, name, point, [source.points for source in moving])
    nodes, shape = [source.node for source in moving], per_point(moved.shape, points)
    feature, flat = call.by_rows(feature, points), call.by_rows(flat, points)
    # Rows of a selection can hold the same point, so only all the points are known by their labels.
    if {source.points.rows for source in moving} == {points.rows} == {0} and (
        feature == feature[:1]
    ).all():
        node = graph.gather(nodes, feature[0].cpu().numpy().reshape(shape) - 1)
    else:

        def pick(*arrays: Tensor) -> Tensor:
            zero = arrays[0].new_zeros(*arrays[0].shape[:-2], 1)
            return torch.cat([zero, *(array.flatten(-2) for array in arrays)], -1)[..., flat]

        call.function_names.append(name)
        node = call.foreign(pick, nodes, shape, points.rows)
    if constants is not None:
        node = functions.add(node, call.operand(constants, dtype, points))
    return Placed(node, points)


def _points_of(call: Call, rows: int) -> Tensor:
    return call.labels[rows] if rows else torch.arange(1, call.rows[0] + 1, device=call.device)


def labels(call: Call, shape: Sequence[int], points: Points) -> Tensor:
    """For each element, its point counted from 1, or 0 if it depends on none."""
    row = torch.zeros((), dtype=torch.int64, device=call.device)
    steps = dense_strides([own.length for own in points.axes])
    for (axis, inner, count), step in zip(points.axes, steps, strict=True):
        index = torch.arange(shape[axis], device=call.device).view(-1, *[1] * (-1 - axis))
        row = row + index // inner % count * step
    return _points_of(call, points.rows)[row].expand(shape)


def from_labels(call: Call, name: str, moved: Tensor, likely: Sequence[Points] = ()) -> Points:
    """Where the points lie in an array of `labels` that an operation has moved."""

    def fits(points: Points) -> bool:
        return not (moved.bool() & (moved != labels(call, moved.shape, points))).any()

    for points in _layouts(call, moved.shape, likely):
        if fits(points):
            return points
    for axis in (0, *range(-moved.ndim, 0)):
        count = moved.shape[axis] if axis else 1
        along = (moved.movedim(axis, 0) if axis else moved).reshape(count, -1).amax(1)
        if not (
            moved.bool() & (moved != (along.view(-1, *[1] * (-1 - axis)) if axis else along[0]))
        ).any():
            rows = next((i for i, own in call.labels.items() if _agrees(along, own)), 0)
            if not rows:
                rows = len(call.rows)
                call.rows.append(count)
                call.labels[rows], call.makers[rows] = along, name
            return Points(rows, (Axis(axis, 1, count),) if count > 1 else ())
    raise mixing(name)


def _agrees(labels: Tensor, known: Tensor) -> bool:
    return labels.shape == known.shape and torch.equal(labels, known * labels.bool())


def _layouts(call: Call, shape: torch.Size, likely: Sequence[Points]) -> Iterator[Points]:
    """The ways in which an array of this shape could hold all the points."""
    counts = [n for n in call.counts if n != 1]
    first = leading(call.counts, len(shape))
    turned = map(first.on, itertools.permutations(own.axis for own in first.axes))
    for points in (*likely, *turned):
        lengths = (shape[a] if -len(shape) <= a < 0 else 1 for a, _, _ in points.axes)
        whole = (
            n % (own.inner * own.length) == 0 for n, own in zip(lengths, points.axes, strict=True)
        )
        if not points.rows and all(whole):
            yield points
    for axis in range(-len(shape), 0):
        copies, rest = divmod(shape[axis], call.rows[0])
        for inner in range(1, 1 if rest else copies + 1):
            if copies % inner == 0:
                steps = zip(dense_strides(counts), counts, strict=True)
                yield Points(0, tuple(Axis(axis, inner * step, n) for step, n in steps))


def after_sums(
    call: Call, name: str, add: Callable[..., Tensor], sources: Sequence[Placed]
) -> Points:
    """`add` sums elements of these arrays. Each sum must keep to one point.

    It does if the labels in it have no variance.
    """
    marks = [labels(call, source.shape, source.points) for source in sources]
    count, total, squares = (add(*(m.sign() * m**p for m in marks)) for p in range(3))
    mean = total // count.clamp_min(1)
    if not torch.equal(mean * count, total) or not torch.equal(mean * total, squares):
        raise mixing(name)
    return from_labels(call, name, mean, [source.points for source in sources])


def linear_map(
    call: Call,
    name: str,
    function: Callable[..., Tensor],
    sources: Sequence[Placed],
    points: Points,
) -> Placed:
    """torch's own linear function on each channel. It runs later, so it must own its tensors."""
    dtype = getattr(torch, sources[0].node.dtype)
    zero = torch.zeros((), dtype=dtype, device=call.device)
    with torch.no_grad():
        shape = function(*(zero.expand(source.shape) for source in sources)).shape

    def on_rows(*arrays: Tensor) -> Tensor:
        if arrays[0].ndim == 3:
            return torch.vmap(on_rows)(*arrays)
        pairs = zip(arrays, sources, strict=True)
        return call.by_rows(function(*(call.from_rows(a, s) for a, s in pairs)), points)

    call.function_names.append(name)
    nodes = [source.node for source in sources]
    return Placed(call.foreign(on_rows, nodes, per_point(shape, points), points.rows), points)
