"""Primitives that only move elements. Each runs on the elements' places, which makes a gather.

With indices that are not known now, they are left to `general`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from sigmatower.jax.interpreter import Interpreter, bound, now, rule
from sigmatower.jax.recording import Term, is_float
from sigmatower.jets import functions, graph
from sigmatower.jets.graph import Node

# NumPy takes microseconds for the commonest, where JAX would compile each.
_BY_NUMPY: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, new_sizes, dimensions, **_: [
        x.transpose(range(x.ndim) if dimensions is None else dimensions).reshape(new_sizes)
    ],
    "squeeze": lambda x, dimensions: [x.squeeze(dimensions)],
    "transpose": lambda x, permutation: [x.transpose(permutation)],
    "rev": lambda x, dimensions: [np.flip(x, dimensions)],
    "slice": lambda x, start_indices, limit_indices, strides: [
        x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]
    ],
    "concatenate": lambda *xs, dimension: [np.concatenate(xs, dimension)],
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "stack": lambda *xs, axis: [np.stack(xs, axis)],
    "unstack": lambda x, axis: [*np.moveaxis(x, axis, 0)],
}
_BY_JAX = "pad", "tile", "dynamic_slice", "dynamic_update_slice", "scatter"


def _places(nodes: Sequence[Node]) -> list[NDArray[np.int32]]:
    starts = np.cumsum([0, *(node.width for node in nodes)])
    return [
        np.asarray(graph.places(x) + start, np.int32)
        for x, start in zip(nodes, starts, strict=False)
    ]


@rule(*_BY_NUMPY, *_BY_JAX, dtypes=True)
def _moved(it: Interpreter, *terms: Term, **params: Any) -> list[Node] | None:
    dtypes = [aval.dtype for aval in it.inputs]
    data = [i for i, dtype in enumerate(dtypes) if is_float(dtype) or dtype == np.bool]
    if not all(i in data or isinstance(term, np.ndarray) for i, term in enumerate(terms)):
        return None
    if params.get("update_jaxpr"):  # `.at[].apply` does more than move
        return None
    nodes = [it.node(terms[i]) for i in data]
    widest = max(node.dtype for node in nodes)
    nodes = [graph.cast(node, widest) for node in nodes]
    given = (dict(enumerate(terms)) | dict(zip(data, _places(nodes), strict=True))).values()
    function = _BY_NUMPY.get(it.equation.primitive.name)
    results = function(*given, **params) if function else now(it.bind, *given)
    return [graph.gather(nodes, index) for index in results]


@rule("gather")
def _gather(it: Interpreter, x: Node, indices: Term, fill_value: Any, **_: Any) -> Node | None:
    if not isinstance(indices, np.ndarray):
        return None
    fill = graph.constant(np.nan if fill_value is None else fill_value, x.dtype)
    (index,) = now(bound(it.equation, fill_value=x.width), *_places([x]), indices)
    return graph.gather([x, fill], index)


@rule("scatter-add", "scatter_add", "scatter-sub", "scatter_sub")
def _scatter_add(
    it: Interpreter, x: Term, indices: Term, updates: Term, **params: Any
) -> Node | None:
    if not isinstance(indices, np.ndarray):
        return None
    base, terms = it.node(x), it.node(updates)
    scatter = functools.partial(
        jax.lax.scatter_add,
        np.zeros(base.shape, np.float32),
        indices,
        dimension_numbers=params["dimension_numbers"],
        mode="drop" if params["mode"] != jax.lax.GatherScatterMode.CLIP else "clip",
    )

    def sources(places: Any) -> Any:
        return jax.vjp(scatter, np.zeros(terms.shape, np.float32))[1](places)

    # Where each update lands, counted from 1, and then which of those that land there it is.
    targets = now(sources, np.asarray(graph.places(base) + 1, np.float32))[0].ravel().astype(int)
    order = np.argsort(targets, kind="stable")
    order = order[targets[order] > 0]
    turns = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    index = np.full((base.width, 1 + turns.max(initial=0)), -1)
    index[targets[order] - 1, turns] = order
    total = graph.reshape(graph.reduced(graph.gather([terms], index), (-1,)), base.shape)
    return (functions.add if it.equation.primitive.name.endswith("add") else functions.subtract)(
        base, total
    )
