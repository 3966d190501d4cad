"""Sums of products of nodes. Every one comes down to `contract`."""

import math
from collections.abc import Sequence
from string import ascii_letters

import numpy as np

from sigmatower.jets import functions, graph
from sigmatower.jets.graph import Node, cached


def arranged(x: Node, letters: Sequence[str], groups: Sequence[Sequence[str]]) -> Node:
    """x, whose axes are called `letters`, with one axis for each group of them."""
    size = dict(zip(letters, x.shape, strict=True))
    order = tuple(letters.index(c) for group in groups for c in group if c in size)
    shape = tuple(math.prod(size.get(c, 1) for c in group) for group in groups)
    return graph.reshape(graph.transpose(x, order), shape)


@cached
def contract(a: Node, left: str, b: Node, right: str, out: str) -> Node:
    """einsum("left,right->out", a, b), with no letter twice in an operand. A 1 broadcasts."""
    if a.rows is None and not a.variables:
        a, left, b, right = b, right, a, left
    here, there = (
        {c: n for c, n in zip(letters, x.shape, strict=True) if n != 1}
        for x, letters in ((a, left), (b, right))
    )
    size, summed = here | there, [c for c in dict.fromkeys(left + right) if c not in out]
    shape = tuple(size.get(c, 1) for c in out)
    inner = [c for c in there if c in summed]
    is_layer = inner and set(inner) == here.keys() & there.keys() == set(summed) & size.keys()
    if is_layer and b.rows is None and not b.variables:
        rows = [c for c in here if c not in inner]
        columns = [c for c in there if c not in inner]
        transposed = [*there] == inner + columns  # so that the weight is used as it lies
        weight = graph.reshape(b, tuple(there.values()))
        weight = arranged(weight, [*there], [inner, columns] if transposed else [columns, inner])
        x = arranged(graph.reshape(a, tuple(here.values())), [*here], [*rows, inner])
        y = graph.reshape(
            graph.linear(x, weight, transposed), tuple(size[c] for c in rows + columns)
        )
        return arranged(y, rows + columns, out)
    axes = [*out, *summed]
    terms = functions.multiply(arranged(a, left, axes), arranged(b, right, axes))
    return graph.reshape(graph.reduced(terms, tuple(range(len(out), len(axes)))), shape)


def matmul(a: Node, b: Node) -> Node:
    """Of matrices on the last two axes. The others broadcast."""
    batch = ascii_letters[26 : 24 + max(len(a.shape), len(b.shape))]
    left, right = (batch + "ij")[-len(a.shape) :], (batch + "jk")[-len(b.shape) :]
    return contract(a, left, b, right, batch + "ik")


@cached
def convolution(x: Node, weight: Node, patches: graph.Table, groups: int) -> Node:
    """x is (batch, planes, *image) and the weight (outputs, planes in a group, *window).

    `patches` is (pixels in a window, *the result's image): places in one plane, or -1 for padding.
    """
    (batch, planes), window = x.shape[:2], patches.shape[0]
    index = patches.array.reshape(window, -1).T[:, None]
    starts = math.prod(x.shape[2:]) * np.arange(batch * planes).reshape(batch, groups, 1, -1, 1)
    columns = graph.gather([x], np.where(index < 0, -1, index + starts))
    weight = graph.reshape(weight, (groups, weight.shape[0] // groups, planes // groups, window))
    result = contract(columns, "bgpcw", weight, "gocw", "bgop")
    return graph.reshape(result, (batch, groups * weight.shape[1], *patches.shape[1:]))
