"""The arrays behind a graph in one call of a network, and running plans on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from sigmatower.jets import graph
from sigmatower.jets.graph import Node
from sigmatower.jets.planning import Plan, numbers_in, plan
from sigmatower.kernels.chain import Chain
from sigmatower.kernels.layout import Shape

Array = TypeVar("Array")


class Recording(Generic[Array]):
    """A front end says how to run a chain, and how to make arrays of tables."""

    #: Whether the plans are known to run on fewer than `FEW_POINTS`.
    few_points = False

    def __init__(self, points: int) -> None:
        #: The number of rows in each set of rows. Set 0 is the points.
        self.rows = [points]
        self.arrays: list[Array] = []
        #: The values of those arrays that are numbers, by their places.
        self.numbers: dict[int, float] = {}
        self.functions: list[Callable[..., Array]] = []
        self._places: dict[str, int] = {}
        self._known: dict[Node, Array] = {}
        self._read: tuple[Node, ...] = ()

    def run_chain(self, chain: Chain, arrays: Sequence[Array], rows: int) -> Sequence[Array]:
        raise NotImplementedError

    def constants(self, plan: Plan) -> dict[int, Array]:
        """The plan's sources that are tables, as arrays."""
        raise NotImplementedError

    def given(self, array: Array, shape: Shape, dtype: str, rows: int | None = None) -> Node:
        """An array that will not change: of this shape, after an axis of rows if it has rows."""
        self.arrays.append(array)
        return graph.given(len(self.arrays) - 1, shape, dtype, rows)

    def number(self, array: Array, value: float) -> Node:
        """A run-time number, so that changing it compiles nothing. `array` holds it in float64."""
        # Equal numbers are one node, so that work which is written twice is done once.
        place = self._places.setdefault(value.hex(), len(self.arrays))
        if place == len(self.arrays):
            self.numbers[place] = value
            self.arrays.append(array)
        return graph.number(place)

    def foreign(
        self, function: Callable[..., Array], args: Sequence[Node], shape: Shape, rows: int
    ) -> Node:
        """A linear function of arrays of shape (rows, width), or of stacks of such arrays."""
        self.functions.append(function)
        return graph.foreign(len(self.functions) - 1, args, shape, rows)

    def plan(self, roots: tuple[Node, ...], known: frozenset[Node] = frozenset()) -> Plan:
        numbers = tuple([self.numbers[i] for i in numbers_in(roots)])
        return plan(roots, numbers, known, self.few_points)

    def run(self, plan: Plan) -> list[Array]:
        """The value of each root, of shape (rows, width). Two roots may get the same array."""
        arrays, recorded = dict(self.constants(plan)), self.arrays
        for slot, source in plan.sources.items():
            if type(source) is int:
                arrays[slot] = recorded[source]
            elif type(source) is Node:
                arrays[slot] = self._known[source]
        for work, rows, inputs, outputs in plan.stages:
            given = [arrays[slot] for slot in inputs]
            if isinstance(work, Chain):
                results = self.run_chain(work, given, 1 if rows is None else self.rows[rows])
            else:
                results = [self.functions[work.function](*given)]
            arrays.update(zip(outputs, results, strict=True))
        return [arrays[slot] for slot in plan.outputs]

    def read(self, node: Node) -> Array:
        """A node's value, for a network that must see it now. It is not for differentiating.

        The results' own plan computes it again, so that reading a value cuts no chain in two.
        """
        if node not in self._known:
            known = frozenset(self._known)
            roots = _worth_keeping(node, self._read, known)
            self._known.update(zip(roots, self.run(self.plan(roots, known)), strict=True))
            self._read += (node,)
        return self._known[node]


@functools.lru_cache(256)
def _worth_keeping(
    node: Node, before: tuple[Node, ...], known: frozenset[Node]
) -> tuple[Node, ...]:
    """The node, and those that it needs for the second time, so that there is never a third."""
    seen = set(graph.in_order(before))
    new = (item for item in graph.in_order([node]) if item not in seen)
    again = (
        arg for item in new for arg in item.args if arg in seen and arg.args and arg not in known
    )
    return tuple(dict.fromkeys([node, *again]))
