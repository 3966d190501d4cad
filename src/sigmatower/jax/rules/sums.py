"""Reductions, running sums, windows, products of matrices and convolutions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from string import ascii_letters
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sigmatower.jax.interpreter import Interpreter, rule
from sigmatower.jax.recording import Term
from sigmatower.jets import functions, graph, products, reductions
from sigmatower.jets.graph import Node
from sigmatower.kernels.layout import Shape

_REDUCTIONS: dict[str, Callable[[Interpreter, Node, Shape], Node]] = {
    "sum": lambda it, x, axes: graph.reduced(x, axes),
    "max": lambda it, x, axes: reductions.extreme(it.located(), x, axes),
    "min": lambda it, x, axes: reductions.extreme(it.located(), x, axes, -1),
    "prod": lambda it, x, axes: functools.reduce(reductions.product, axes, x),
}


def _reduce(kind: str, it: Interpreter, x: Node, axes: Shape, **_: Any) -> Node:
    reduced = _REDUCTIONS[kind](it, x, tuple(int(axis) - len(x.shape) for axis in axes))
    return graph.reshape(reduced, it.outputs[0].shape)


def _windows(
    shape: Shape,
    window: Shape,
    strides: Shape,
    padding: Sequence[tuple[int, int]],
    base_dilation: Shape,
    window_dilation: Shape,
) -> NDArray[np.int64]:
    """Of shape (elements in a window, *windows): their places in an array, or -1 for padding."""
    index = np.arange(math.prod(shape)).reshape(shape)
    for axis, n in enumerate(shape):
        (low, high), gap = padding[axis], base_dilation[axis]
        last = (n - 1) * gap + high - (window[axis] - 1) * window_dilation[axis]
        at = (
            np.arange(-low, last + 1, strides[axis])
            + window_dilation[axis] * np.arange(window[axis])[:, None]
        )
        inside = (at >= 0) & (at % gap == 0) & (at < n * gap)
        ends = [(0, i == 2 * axis) for i in range(index.ndim)]
        padded = np.pad(index, np.array(ends, int), constant_values=-1)
        index = padded.take(np.where(inside, at // gap, n), 2 * axis)
    index = index.transpose(*range(0, index.ndim, 2), *range(1, index.ndim, 2))
    return index.reshape(math.prod(window), *index.shape[len(shape) :])


def _pool(kind: str, it: Interpreter, x: Node, **params: Any) -> Node:
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    index = _windows(x.shape, *(params[name] for name in names))
    if kind == "sum":
        return _reduce(kind, it, graph.gather([x], index), (0,))
    outside = graph.constant(-math.inf if kind == "max" else math.inf, x.dtype)
    return _reduce(kind, it, graph.gather([x, outside], index % (x.width + 1)), (0,))


for _kind in _REDUCTIONS:
    rule(f"reduce_{_kind}")(functools.partial(_reduce, _kind))
    rule(f"reduce_window_{_kind}")(functools.partial(_pool, _kind))


def _running(combine: Any, it: Interpreter, x: Node, axis: int, reverse: bool) -> Node:
    axis = int(axis) - len(x.shape)
    order = slice(None, None, -1 if reverse else 1)
    return reductions.along(
        reductions.scan(combine, reductions.along(x, axis, order), axis), axis, order
    )


rule("cumsum")(functools.partial(_running, operator.add))
rule("cumprod")(functools.partial(_running, operator.mul))
rule("cumlogsumexp")(functools.partial(_running, functions.logaddexp))


def _alike(it: Interpreter, *terms: Term) -> list[Node]:
    return [graph.cast(it.node(x), it.dtype(it.outputs[0].dtype)) for x in terms]


@rule("dot_general")
def _dot_general(it: Interpreter, a: Term, b: Term, dimension_numbers: Any, **_: Any) -> Node:
    (summed, others), (batch, theirs) = dimension_numbers
    left = ascii_letters[: len(a.shape)]
    shared = dict(zip((*others, *theirs), (left[i] for i in (*summed, *batch)), strict=True))
    right = "".join(shared.get(i, ascii_letters[26 + i]) for i in range(len(b.shape)))
    free = (c for c in left + right if c not in shared.values())
    first, second = _alike(it, a, b)
    return products.contract(
        first, left, second, right, "".join([*(left[i] for i in batch), *free])
    )


@rule("conv_general_dilated")
def _convolution(it: Interpreter, *terms: Term, dimension_numbers: Any, **params: Any) -> Any:
    if params["batch_group_count"] > 1:
        return None
    x, weight = map(graph.transpose, _alike(it, *terms), map(tuple, dimension_numbers))
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    patches = _windows(x.shape[2:], weight.shape[2:], *(params[name] for name in names))
    y = products.convolution(x, weight, graph.Table.of(patches), params["feature_group_count"])
    return graph.transpose(y, tuple(np.argsort(dimension_numbers[2]).tolist()))
