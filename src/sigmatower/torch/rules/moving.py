"""Copying and joining: each element of the result is an element of an argument, or a constant."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sigmatower.jets import graph
from sigmatower.torch.jet.building import axes_of, cast, first_jet, is_static, mapped, moved
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet

rule = Section(__name__)


def _moving(name: str, axes: Callable[..., Any] | None = None, space: Any = Tensor) -> None:
    """`axes` takes the operation's arguments, and gives the `dim` that it works along."""

    def apply(input: Jet, *args: Any, **kwargs: Any) -> Any:
        own = None
        if axes and is_static(*args, *kwargs.values()):
            own = axes_of(input.ndim, axes(input, *args, **kwargs))
        operation = getattr(space, name)
        return moved(name, lambda array: operation(array, *args, **kwargs), input, axes=own)

    rule(name)(apply)


def _numbers(*args: Any, **named: Any) -> Sequence[int]:
    """Whether they are given as one sequence or one by one."""
    given = *args, *named.values()
    return given[0] if given and isinstance(given[0], Sequence) else given


_moving("flip", lambda input, *dims, **named: _numbers(*dims, **named))
_moving("fliplr", lambda input: 1)
_moving("flipud", lambda input: 0)
_moving("roll", lambda input, shifts, dims=(): dims)
_moving("rot90", lambda input, k=1, dims=(0, 1): dims)
_moving("tril", lambda input, diagonal=0: (-2, -1))
_moving("triu", lambda input, diagonal=0: (-2, -1))
_moving("pixel_shuffle", lambda input, *a, **k: (-3, -2, -1), torch)
_moving("pixel_unshuffle", lambda input, *a, **k: (-3, -2, -1), torch)
_moving("diag")
rule("masked_select")(lambda input, mask: _masked(*torch.broadcast_tensors(input, mask)))
rule("masked_scatter")(
    lambda input, mask, source: moved(
        "masked_scatter", lambda a, b: a.masked_scatter(mask, b), input, source
    )
)


@rule("repeat", "tile")
def repeat(input: Jet, *counts: Any, **named: Any) -> Any:
    """As views, which follow the points with no need to read their places."""
    given = _numbers(*counts, **named)
    pairs = [*zip_longest(given[::-1], input.shape[::-1], fillvalue=1)][::-1]
    copies = input.reshape([m for _, n in pairs for m in (1, n)]).expand([*chain(*pairs)])
    return copies.reshape([*map(math.prod, pairs)]).clone(memory_format=torch.contiguous_format)


@rule("repeat_interleave")
def repeat_interleave(input: Any, repeats: Any, dim: Any = None, *, output_size: Any = None) -> Any:
    input, dim = (input.flatten(), 0) if dim is None else (input, dim)
    (axis,) = axes_of(input.ndim, dim)
    if isinstance(repeats, Tensor):
        index = torch.repeat_interleave(repeats.expand(input.shape[axis]), output_size=output_size)
        return input.index_select(axis, index)
    counts = [repeats, *[1] * (-1 - axis)]
    return repeat(input.unsqueeze(axis), counts).flatten(axis - 1, axis)


def _masked(x: Any, mask: Tensor) -> Any:
    return x[mask]


@rule("diag_embed")
def diag_embed(input: Jet, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    square = moved(
        "diag_embed", lambda a: a[..., 0].diag_embed(offset), input[..., None], axes=[-2]
    )
    return square.movedim((-2, -1), (dim1, dim2))


@rule("index_select")
def index_select(input: Jet, dim: int, index: Tensor) -> Any:
    axes, index = axes_of(input.ndim, dim), index.clone()
    if is_static(index) or input.points.touches(axes):
        return moved("index_select", lambda a: a.index_select(dim, index), input, axes=axes)
    return mapped("index_select", lambda a: a.index_select(dim, index), input)


@rule("gather")
def gather(input: Jet, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    index = index.clone()
    whole = index.ndim == input.ndim and all(
        index.shape[own.axis] == input.shape[own.axis] for own in input.points.axes
    )
    if whole and not input.points.touches(axes_of(input.ndim, dim)):
        return mapped("gather", lambda array: array.gather(dim, index), input)
    return moved("gather", lambda array: array.gather(dim, index), input)


@rule("take_along_dim")
def take_along_dim(input: Any, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    (axis,) = axes_of(input.ndim, dim) or (0,)
    shape = list(
        torch.broadcast_shapes(*(x.narrow(axis, 0, 1).shape for x in (input.twin, indices)))
    )
    shape[axis] = -1
    return input.expand(shape).gather(axis, indices.expand(shape) % input.shape[axis])


@rule(functional.pad, torch._C._nn.pad)
def pad(input: Jet, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    axes = [-1 - i // 2 for i, n in enumerate(pad) if n]
    result = moved("pad", lambda array: functional.pad(array, pad, mode), input, axes=axes)
    if not value:
        return result
    zeros = torch.zeros(input.shape, dtype=input.dtype, device=input.device)
    return result + functional.pad(zeros, pad, mode, value)


rule(torch.constant_pad_nd)(lambda input, sides, value=0: pad(input, sides, value=value))


@rule("cat", "concat", "concatenate")
def cat(tensors: Sequence[Any], dim: int = 0, *, name: str = "cat") -> Any:
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    like = cast(first_jet(tensors), dtype)
    items = [cast(x, dtype) for x in tensors if x.shape != (0,)] or [like]
    if not like.ndim or any(x.ndim != like.ndim for x in items):
        raise RuntimeError(f"{name} cannot join shapes {[tuple(x.shape) for x in items]}")
    (axis,), call, points = axes_of(like.ndim, dim), like.call, like.points
    others = {x.shape[:axis] + x.shape[axis:][1:] for x in items}
    if (
        len(others) > 1
        or points.touches([axis])
        or any(type(x) is Jet and x.points != points for x in items)
    ):
        return moved(name, lambda *arrays: torch.cat(arrays, axis), *items)
    nodes = [x.node if type(x) is Jet else call.placed(x, points).node for x in items]
    return like.like(graph.concatenate(tuple(nodes), axis))


@rule("stack")
def stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    if len({x.shape for x in tensors}) > 1:
        raise RuntimeError(f"stack needs equal shapes, got {[tuple(x.shape) for x in tensors]}")
    return cat([x.unsqueeze(dim) for x in tensors], dim, name="stack")


@rule("hstack")
def hstack(tensors: Sequence[Any]) -> Any:
    return cat([torch.atleast_1d(x) for x in tensors], int(tensors[0].ndim > 1), name="hstack")


@rule("column_stack")
def column_stack(tensors: Sequence[Any]) -> Any:
    return cat([x.reshape(-1, 1) if x.ndim < 2 else x for x in tensors], 1, name="column_stack")


rule("vstack", "row_stack")(
    lambda tensors: cat([*map(torch.atleast_2d, tensors)], 0, name="vstack")
)
rule("dstack")(lambda tensors: cat([*map(torch.atleast_3d, tensors)], 2, name="dstack"))
