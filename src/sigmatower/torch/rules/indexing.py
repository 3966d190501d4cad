"""Indexing: reading and writing parts of an array."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sigmatower.jets import graph
from sigmatower.torch.jet.building import (
    axes_of,
    cast,
    content_of,
    first_jet,
    is_static,
    mapped,
    moved,
)
from sigmatower.torch.jet.call import on_host
from sigmatower.torch.jet.guards import plain_target
from sigmatower.torch.jet.points import Placed, Points, leading, stretched
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet, constant
from sigmatower.torch.jet.views import View, written
from sigmatower.torch.rules.views import viewed

rule = Section(__name__)
_ALL = slice(None)


def _items(index: Any) -> tuple[Any, ...]:
    """An index as a tuple, with every single whole number as an int, and every list as a tensor."""

    def item(i: Any) -> Any:
        if type(i) is Jet:
            raise IndexError("an index must hold integers or booleans, got floating-point values")
        if isinstance(i, Tensor):
            return int(i) if not i.ndim and i.dtype in (torch.int32, torch.int64) else i
        if isinstance(i, list | tuple | range | np.ndarray | bool):
            with on_host():
                found = torch.as_tensor(i, device="cpu")
                return found if found.numel() else found.long()
        return int(i) if isinstance(i, Integral) else i

    # torch still takes a short list that holds a sequence for a tuple.
    nested = type(index) is list and len(index) < 32
    nested = nested and any(i is None or isinstance(i, Sequence | slice | Tensor) for i in index)
    return tuple(map(item, index if nested or isinstance(index, tuple) else (index,)))


def _is_basic(items: tuple[Any, ...]) -> bool:
    return not any(isinstance(i, Tensor) for i in items)


@rule(Tensor.__getitem__, aliasing=True)
def getitem(input: Any, index: Any) -> Any:
    items = _items(index)
    if _is_basic(items):
        return viewed("indexing", input, input.twin[items])
    if isinstance(input.content, Tensor):
        return constant(input.call, input.content[items])
    if (points := _passed_over(input.ndim, input.points, items)) is None:
        return moved("indexing", lambda array: array[items], input)
    if not is_static(index):
        kept = tuple(i.clone() if isinstance(i, Tensor) else i for i in items)
        return mapped("indexing", lambda array: array[kept], input, points)
    with on_host():
        places = torch.from_numpy(graph.places(input.node))[items].numpy()
    return input.like(graph.gather([input.node], places), points)


def _passed_over(ndim: int, points: Points, items: tuple[Any, ...]) -> Points | None:
    """Where the points lie after an advanced index, if it takes their axes whole."""

    def spans(i: Any) -> int:
        is_mask = isinstance(i, Tensor) and i.dtype in (torch.bool, torch.uint8)
        return i.ndim if is_mask else i is not None and i is not ...

    missing = [_ALL] * (ndim - sum(map(spans, items)))
    at = next((k for k, i in enumerate(items) if i is ...), len(items))
    full = [*items[:at], *missing, *items[at + 1 :]]
    # The indices' axes stand where the first was if they are neighbours, and else in front.
    kept = [i for i in full if type(i) is not int]
    advanced = [k for k, i in enumerate(kept) if isinstance(i, Tensor)]
    rank = max(
        i.ndim if spans(i) == 1 and i.dtype != torch.bool else 1
        for i in kept
        if isinstance(i, Tensor)
    )
    together = advanced[-1] - advanced[0] == len(advanced) - 1
    places, axis, k = {}, -ndim, 0
    for i in full:
        if type(i) is slice and i == _ALL:
            later = sum(not isinstance(other, Tensor) for other in kept[k:])
            places[axis] = -later - rank * (together and k < advanced[0])
        axis, k = axis + spans(i), k + (type(i) is not int)
    if any(own.axis not in places for own in points.axes):
        return None
    return points.on(places[own.axis] for own in points.axes)


@rule(Tensor.__setitem__, aliasing=True)
def setitem(input: Any, index: Any, value: Any) -> None:
    if type(input) is not Jet:
        raise RuntimeError(f"{plain_target('item assignment')}, or make it with x.new_zeros")
    items = _items(index)
    if isinstance(value, int | float):  # which needs no copy from the host
        value = torch.full((), value, dtype=input.dtype, device=input.device)
    elif not isinstance(value, Tensor):
        value = torch.as_tensor(value, dtype=input.dtype, device=input.device)
    if not _is_basic(items):
        new = _put_features(input, items, value) if is_static(index) else None
        name = "item assignment"
        input.assign(name, _put(name, input, items, value) if new is None else new)
        return
    window = View.of(input.twin[items])
    while value.ndim > len(window.shape) and value.shape[0] == 1:
        value = value[0]
    input.assign("item assignment", value.expand(window.shape), window)


def _put_features(input: Jet, items: tuple[Any, ...], value: Any) -> Jet | None:
    """The result, if the same features of every point are replaced. It reads no device."""
    call, value = input.call, cast(value, input.dtype)
    if isinstance(input.content, Tensor):
        if type(value) is not Jet or value.points.rows or value.ndim != input.ndim:
            return None
        if any(input.shape[own.axis] != value.shape[own.axis] for own in value.points.axes):
            return None
        input = Jet.of(call, call.placed(input.content, value.points), input.dtype)
    if (points := _passed_over(input.ndim, input.points, items)) is None:
        return None
    with on_host():
        features = torch.from_numpy(graph.places(input.node))[items].numpy()
    if value.ndim > features.ndim:
        return None
    value = value.expand(stretched(features.shape, points, [own.length for own in points.axes]))
    new = value.placed if type(value) is Jet else call.placed(value, points)
    if new.points != points:
        return None
    return input.like(written(input.node, graph.Table.of(features), new.node))


def _put(name: str, input: Any, items: tuple[Any, ...], value: Any) -> Any:
    """The input with this value at an advanced index."""
    like, shape, value = first_jet([input, value]), input.shape, cast(value, input.dtype)
    items = tuple(i.clone() if isinstance(i, Tensor) else i for i in items)

    def put(array: Tensor, source: Any) -> Tensor:
        array[items] = source
        return array

    def spread(source: Tensor) -> Tensor:
        return put(source.new_zeros(shape, device=like.device), source)

    content = content_of(input)
    points = (
        content.points if isinstance(content, Placed) else leading(like.call.counts, len(shape))
    )
    # `moved` gives a step that fuses, but it reads the places, and so would wait for a device.
    waits = not (_is_basic(items) or (like.is_cpu and is_static(*items)))
    if isinstance(plain := content_of(value), Tensor):
        new = spread(plain)
    elif waits and value.points == _passed_over(len(shape), points, items):
        new = mapped(name, spread, value, points)
    else:
        return moved(name, lambda array, source: put(array.clone(), source), input, value)
    return torch.where(spread(torch.ones((), dtype=torch.bool, device=like.device)), new, input)


@rule(Tensor.copy_, aliasing=True)
def copy_(input: Any, src: Any, non_blocking: bool = False) -> Any:
    setitem(input, ..., src)
    return input


rule(Tensor.fill_, aliasing=True)(lambda input, value: copy_(input, value))
rule(Tensor.zero_, aliasing=True)(lambda input: copy_(input, 0))


def _listed(indices: Sequence[Any]) -> tuple[Any, ...]:
    """In ATen's list of indices, None takes a whole axis."""
    return _items(tuple(_ALL if i is None else i for i in indices))


rule(torch.ops.aten.index, torch.ops.aten._unsafe_index)(lambda x, indices: x[_listed(indices)])


@rule("index_put")
def index_put(input: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    if not accumulate:
        return _put("index_put", input, _listed(indices), values)
    places = torch.arange(input.numel(), device=input.device).view(input.shape)[_listed(indices)]
    added = values.expand(places.shape).flatten()
    return input.flatten().index_add(0, places.flatten(), added).view(input.shape)


@rule("index_fill")
def index_fill(input: Any, dim: int, index: Tensor, value: Any) -> Any:
    (axis,), like = axes_of(input.ndim, dim) or (0,), first_jet([input, value])
    mask = torch.zeros(input.shape[axis] if axis else (), dtype=torch.bool, device=like.device)
    mask = mask.index_fill(0, index, True)
    return input.masked_fill(mask.view(-1, *[1] * (-1 - axis)) if axis else mask, value)
