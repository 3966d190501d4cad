"""Replace a graph's derivatives by what computes them: sums of channels, or a reverse pass.

The operators' coefficients become inputs, so that a change in them needs no new chain.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from sigmatower.algebra.channels import Channels, channels
from sigmatower.jets import functions, graph, reverse
from sigmatower.jets.graph import Node, Table

# A pass of reverse mode, in channels: it recomputes the activations and saves its own values.
_REVERSE_PASS = 1.3


class Readout:
    def __init__(self, roots: Sequence[Node], carried: Channels, known: Collection[Node]) -> None:
        #: The coefficients, by their places as inputs. These are negative, unlike a recording's.
        self.tables: dict[int, Table] = {}
        #: What each of the `known` nodes has become.
        self.known: dict[Node, Node] = {}
        self.in_reverse = _pays_in_reverse(roots, carried)
        self.channels = channels([]) if self.in_reverse else carried
        if self.in_reverse:
            roots = [*map(graph.value, graph.rebuilt(roots, self._reversed))]

        def read(node: Node, args: tuple[Node, ...]) -> Node | None:
            new = self._combined(node, args[0]) if node.op == "derivative" else None
            if node in known:
                self.known[new or graph.with_args(node, args)] = node
            return new

        self.results = tuple(graph.rebuilt(roots, read))

    def _reversed(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not _is_sloped(node):
            return None
        (function,), rows = args, []
        for element in range(function.width):
            slopes = reverse.gradient(function, element) if function.variables else ()
            sources, places = [function], defaultdict(list, {(): [element]})
            for variables, own in slopes:
                start = sum(source.width for source in sources)
                for place, v in enumerate(variables.data.array.ravel().tolist(), start):
                    places[v,].append(place)
                sources.append(graph.cast(own, node.dtype))
            flat = graph.gather(sources, np.arange(sum(source.width for source in sources)))
            rows.append(
                self._sums(flat, [[(i, c) for m, c in p for i in places[m]] for p in node.data])
            )
        return graph.reshape(graph.concatenate(tuple(rows), 0), node.shape)

    def _combined(self, node: Node, function: Node) -> Node:
        terms = [self.channels.weights(polynomial) for polynomial in node.data]
        read = tuple(sorted({k for own in terms for k, _ in own})) or (0,)
        place = {k: i for i, k in enumerate(read)}
        every = graph.make("channels", (function,), (*function.shape, len(read)), node.dtype, read)
        return self._sums(every, [[(place[k], weight) for k, weight in own] for own in terms])

    def _sums(self, node: Node, terms: Sequence[Sequence[tuple[int, float]]]) -> Node:
        """Along the last axis, one sum of (place, weight) pairs after another."""
        shape = len(terms), max([1, *map(len, terms)])
        index, weights = np.full(shape, -1), np.ones(shape)
        for row, own in enumerate(terms):
            for column, (place, weight) in enumerate(own):
                index[row, column], weights[row, column] = place, weight
        found = graph.gather([node], np.where(index < 0, -1, graph.places(node)[..., index]))
        if (weights != 1).any():
            self.tables[place := -1 - len(self.tables)] = Table.of(weights, node.dtype)
            found = functions.multiply(found, graph.given(place, shape, node.dtype, None))
        return graph.reshape(graph.reduced(found, (-1,)), (*node.shape[:-1], len(terms)))


def _is_sloped(node: Node) -> bool:
    return node.op == "derivative" and any(m for polynomial in node.data for m, _ in polynomial)


def _pays_in_reverse(roots: Sequence[Node], carried: Channels) -> bool:
    if carried.algebra.order != 1:
        return False
    sloped = {node.args[0] for node in graph.in_order(roots) if _is_sloped(node)}
    passes = 1 + sum(node.width or math.inf for node in sloped)
    return _REVERSE_PASS * passes < carried.algebra.size and all(map(reverse.is_reversible, sloped))
