"""Views and in-place updates, as in torch: a change reaches the base and every view of it.

A view is a shape, strides and an offset in a storage, whichever operation made it. An update gives
the storage a new node, and each view is taken from that again when it is next used.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sigmatower.jets import graph
from sigmatower.kernels.layout import Shape, dense_strides
from sigmatower.torch.jet import selections
from sigmatower.torch.jet.call import Call, on_host
from sigmatower.torch.jet.points import Placed, spanning, steps_of, window
from sigmatower.torch.jet.selections import Content


class View(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @staticmethod
    @functools.lru_cache(1024)
    def dense(shape: Shape) -> "View":
        return View(tuple(shape), dense_strides(shape))


class Storage:
    """`content` has its elements in the order of memory."""

    def __init__(self, content: Content) -> None:
        self.content = content
        #: The tensors that `detach` has given, each with its count of changes and its view.
        self.detached: list[tuple[Tensor, int, View]] = []


@functools.lru_cache(1024)
def twin(view: View, dtype: torch.dtype) -> Tensor:
    """A tensor with no memory, on which torch itself reads an operation's arguments."""
    size = 1 + view.offset + sum((n - 1) * s for n, s in zip(*view[:2], strict=True) if n)
    with on_host():
        return torch.empty(size, dtype=dtype, device="meta").as_strided(*view)


@functools.lru_cache(256)
def packed(view: View) -> View | None:
    """The strides of a new array like this one, or None if they are the contiguous ones."""
    moving = [i for i, n in enumerate(view.shape) if n > 1 and view.strides[i]]
    order = list(range(len(view.shape)))
    for place, axis in zip(moving, sorted(moving, key=lambda i: -view.strides[i]), strict=True):
        order[place] = axis
    if order == sorted(order):
        return None
    strides = dense_strides([view.shape[axis] for axis in order])
    return View(view.shape, tuple(strides[order.index(axis)] for axis in range(len(order))))


def in_memory_order(call: Call, content: Content, view: View, dtype: torch.dtype) -> Content:
    """The content of an array that fills its storage, with these strides."""
    order = sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])
    if order == sorted(order):
        return content
    strides = dense_strides(view.shape)
    turned = View(tuple(view.shape[i] for i in order), tuple(strides[i] for i in order))
    return read(call, "a view", content, turned, dtype)


def read(call: Call, name: str, content: Content, view: View, dtype: torch.dtype) -> Content:
    if isinstance(content, Tensor):
        return _strided(content, view)
    if 0 in view.shape and call.rows[0] > 1:
        return torch.empty(view.shape, dtype=dtype, device=call.device)
    if found := _regular(content, view):
        return found
    (places,) = selections.positions(call, [content])
    return selections.rearranged(call, name, [content], _strided(places, view), dtype)


@functools.lru_cache(1024)
def _regular(content: Placed, view: View) -> Placed | None:
    found = window(content.shape, content.points, *view)
    return found and Placed(graph.gather([content.node], found[1]), found[0])


def _strided(tensor: Tensor, view: View) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.as_strided(view.shape, view.strides, tensor.storage_offset() + view.offset)


def write(
    call: Call, name: str, base: Content, view: View, new: Content, dtype: torch.dtype
) -> Content:
    """The content of a storage once this view of it holds `new`, which has the view's shape."""
    if any(n > 1 and not stride for n, stride in zip(*view[:2], strict=True)):
        raise RuntimeError(
            "more than one element of the written-to tensor refers to one place; clone() the "
            "expanded tensor before changing it in place"
        )
    if 0 in view.shape:
        return base
    if isinstance(base, Tensor):
        if isinstance(new, Tensor):
            base = base.clone(memory_format=torch.contiguous_format)
            _strided(base, view).copy_(new)
            return base
        steps = steps_of(new.points, view.strides)
        points = spanning(new.points.rows, steps, *View.dense(base.shape)[:2])
        if points and window(base.shape, points, *view):
            base = call.placed(base, points)
    if isinstance(base, Placed) and (found := window(base.shape, base.points, *view)):
        if isinstance(new, Tensor):
            new = call.placed(new, found[0], dtype)
        if new.points == found[0]:
            return Placed(written(base.node, graph.Table.of(found[1]), new.node), base.points)
    old, fresh = selections.positions(call, [base, new])
    _strided(old, view).copy_(fresh.clone())
    return selections.rearranged(call, name, [base, new], old, dtype)


@graph.cached
def written(base: graph.Node, features: graph.Table, new: graph.Node) -> graph.Node:
    index = np.arange(base.width)
    index[features.array] = base.width + graph.places(new)
    return graph.gather([base, new], index.reshape(base.shape))
