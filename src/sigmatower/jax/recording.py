"""What the interpreter's values are, and the arrays behind those that are nodes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from numpy.typing import NDArray

from sigmatower.backends.jax import chains
from sigmatower.jets import graph
from sigmatower.jets.graph import Node, Table
from sigmatower.jets.planning import Plan
from sigmatower.jets.recording import Recording
from sigmatower.kernels.chain import Chain
from sigmatower.kernels.layout import Shape

# The planner reads constants, and so can merge the derivatives that they weigh.
_LARGEST_CONSTANT = 64


class Rows(NamedTuple):
    """A value for each point, along a first axis. It is a constant to every derivative."""

    array: jax.Array

    @property
    def shape(self) -> Shape:
        return self.array.shape[1:]


#: A NumPy array is known now, and a JAX array is the same at every point. A boolean node is 0 or 1.
Term: TypeAlias = Node | Rows | jax.Array | NDArray[Any]


def known(x: Any) -> Term:
    """As NumPy if it can be read now. A float stays as it is, since it is probably a weight."""
    whole = isinstance(x, jax.Array) and any(
        jnp.issubdtype(x.dtype, t) for t in (jnp.integer, bool)
    )
    return x if isinstance(x, jax.core.Tracer if whole else jax.Array) else np.asarray(x)


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


class Arrays(Recording[Any]):
    def __init__(self, points: jax.Array) -> None:
        """`points` is (rows, D)."""
        super().__init__(points.shape[0])
        #: Each chain that has run with why it was not fused, and the foreign functions' names.
        self.ran: list[tuple[Chain, str]] = []
        self.names: list[str] = []
        self._sharding = jax.typeof(points).sharding
        self._dtype = "float32"
        self._nodes: dict[int, tuple[Term, Node]] = {}
        self.points = self.node(Rows(points))
        self._dtype = self.points.dtype

    def dtype(self, dtype: Any) -> str:
        """Half precision is computed in float32, and what is no float as the points are."""
        return ("float64" if dtype == np.float64 else "float32") if is_float(dtype) else self._dtype

    def node(self, term: Term) -> Node:
        if isinstance(term, Node):
            return term
        array, rows = (term.array, 0) if isinstance(term, Rows) else (term, None)
        dtype = self.dtype(array.dtype)
        if isinstance(term, np.ndarray) and term.size <= _LARGEST_CONSTANT:
            return graph.constant(term, dtype)
        if id(term) not in self._nodes:
            self._nodes[id(term)] = term, self.given(array.astype(dtype), term.shape, dtype, rows)
        return self._nodes[id(term)][1]

    def with_rows(self, node: Node) -> Node:
        if node.rows is not None:
            return node
        return graph.gather([node, graph.cast(self.points, node.dtype)], graph.places(node))

    def value(self, term: Term, dtype: Any) -> Term:
        """A node's value alone, through which a gradient in the weights still passes."""
        if not isinstance(term, Node):
            return term
        array = self.read(self.with_rows(term))
        return Rows(array.reshape(self.rows[0], *term.shape).astype(dtype))

    def at_each_point(self, function: Callable[..., Any], terms: Sequence[Any]) -> list[Rows]:
        """The list that a function gives for each point. No term is a node, and one has rows."""
        rows = {i: term.array for i, term in enumerate(terms) if isinstance(term, Rows)}
        results = jax.vmap(lambda own: function(*(own.get(i, x) for i, x in enumerate(terms))))(
            rows
        )
        return [Rows(array) for array in results]

    def run_chain(self, chain: Chain, arrays: Sequence[Any], rows: int) -> Sequence[Any]:
        self.ran.append((chain, chains.obstacle(chain, rows)))
        run: Callable[..., Any] = functools.partial(chains.run, chain, rows=rows)
        if self._sharding.mesh.explicit_axes:  # every result is shared out as the points are
            spec = self._sharding.spec[0]
            specs = [
                PartitionSpec(*[None] * bool(slot.size), *[spec] * slot.per_row, None)
                for slot in (chain.slots[i] for i in chain.outputs)
            ]
            shardings = [self._sharding.update(spec=spec) for spec in specs]
            run = jax.sharding.auto_axes(run, out_sharding=shardings)
        outputs: Sequence[Any] = run(list(arrays))
        return outputs

    def constants(self, plan: Plan) -> dict[int, Any]:
        return {i: table.array for i, table in plan.sources.items() if type(table) is Table}
