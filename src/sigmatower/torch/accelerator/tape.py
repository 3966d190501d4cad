"""The tape: what each value was computed from, in terms that no later change can reach.

A node's value is a private copy, which autograd connects to the tensor that it was copied from. So
nothing has to watch for writes, whether they come from an optimiser, `.data` or NumPy.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sigmatower.torch.accelerator.effects import Effect, Layout, layout_of
from sigmatower.torch.accelerator.report import Site

_SERIALS = itertools.count()
by_age = attrgetter("serial")


def nothing() -> None:
    return None


class Node:
    """A value on the tape. It is pending until it has a `value`."""

    #: Whether it is a network's first layer, or comes after one.
    late = False
    #: How many calls lead to it from the points, or from a late node that was pending.
    depth = 0
    #: The tensor that the program holds for it, while it is pending.
    handle: Callable[[], Tensor | None] = staticmethod(nothing)
    #: The pending node that it is a view of, and those that are views of it.
    base: "Node | None" = None
    views: "tuple[weakref.ref[Node], ...]" = ()
    #: The pending nodes that will share its memory, if there are others. They all share the list.
    family: "list[weakref.ref[Node]] | None" = None
    #: Whether autograd's graph of a later value goes round it, and its own round an earlier one.
    is_bypassed = bypasses = False
    #: Whether a hook waits for its gradient, so that no replay may go round it.
    watched = False
    #: The edges of autograd's graph behind a node with no call, once they have been asked for.
    upstream: Set[Any] | None = None

    def __init__(
        self, layout: Layout, call: "Call | Gradient | None", value: Tensor | None = None
    ) -> None:
        self.layout, self.call, self.value = layout, call, value
        self.serial = next(_SERIALS)

    def make_view_of(self, base: "Node") -> None:
        ref = weakref.ref(self)
        if base.family is None:
            base.family = [weakref.ref(base)]
        self.base, self.family = base, base.family
        self.family.append(ref)
        base.views += (ref,)

    def held(self) -> list["Node"]:
        """Which of it, and of the nodes that will share its memory, the program has tensors for."""
        if self.family is None:
            return [] if self.handle() is None else [self]
        found = [node for ref in self.family if (node := ref()) and node.handle() is not None]
        self.family[:] = map(weakref.ref, found)
        return found


@dataclass(slots=True, eq=False)
class Call:
    """A torch function of some nodes and numbers."""

    effect: Effect
    parents: list[Node]
    numbers: list[float]
    #: Which of several results is meant.
    item: int | None

    @property
    def key(self) -> Hashable:
        """Equal for calls that differ only in the numbers that their tensors hold."""
        return self.effect, self.item, *self.numbers

    def run(self, value: Callable[[Node], Any]) -> Any:
        effect, values = self.effect, list(map(value, self.parents))
        if effect.copies:
            values[0] = values[0].clone()
        result = effect.function(values, self.numbers)
        return values[0] if effect.copies else result if self.item is None else result[self.item]


@dataclass(slots=True, eq=False)
class Gradient:
    """The gradient in `points` of the sum of each output times its seed. No seed means ones."""

    terms: list[tuple[Node, Node | None]]
    points: Node
    parents: list[Node]
    #: The way from the points to the outputs. Nodes forget their calls when a step ends.
    between: dict[Node, "Call | Gradient"]
    #: Its points, and those of the gradients on that way.
    variables: set[Node]
    order: int
    #: The lengths of the axes that run over the points.
    axes: torch.Size
    create_graph: bool
    site: Site
    always: bool

    @property
    def key(self) -> Hashable:
        return tuple([seed is None for _, seed in self.terms]), self.create_graph

    def run(self, value: Callable[[Node], Any], edge: Any = None) -> Any:
        """By autograd, in the value of the points or at this edge of its graph."""
        x = value(self.points)
        # Autograd drops a derivative that has become constant from its graph.
        terms = [(value(y), seed) for y, seed in self.terms if value(y).requires_grad]
        outputs = [y for y, _ in terms]
        seeds = [torch.ones_like(y) if seed is None else value(seed) for y, seed in terms]
        (found,) = (
            torch.autograd.grad(
                outputs, edge or x, seeds, True, self.create_graph, allow_unused=True
            )
            if terms
            else (None,)
        )
        return (torch.zeros_like(x) if found is None else found).contiguous()


def ancestry(nodes: Iterable[Node], pending: bool = False) -> list[Node]:
    """The nodes and all that they come from, oldest first; or only the pending ones among them."""
    seen, todo = set(), list(nodes)
    while todo:
        node = todo.pop()
        if node not in seen and not (pending and node.value is not None):
            seen.add(node)
            if node.call is not None:
                todo += node.call.parents
    return sorted(seen, key=by_age)


class Bypasses:
    """The parts of autograd's graph that go round some of a step's values."""

    _are_closed = _are_copied = False
    _crossings = 0

    @contextlib.contextmanager
    def copying(self, create_graph: bool) -> Iterator[None]:
        """The graph of a derivative that autograd takes through them goes round the same values."""
        before = self._crossings
        yield
        self._are_copied |= create_graph and self._crossings > before

    def close(self) -> None:
        """They have been replaced, since the gradient of such a value is wanted."""
        self._are_closed = True
        if self._are_copied:
            self._check(None)

    def add(self, results: Mapping[Node, Tensor], around: Iterable[Node]) -> None:
        for node in around:
            node.is_bypassed = True
        for node in results:
            node.bypasses = True
        for function in {result.grad_fn for result in results.values()}:
            if function is not None:
                function.register_prehook(self._check)

    def _check(self, _: Any) -> None:
        self._crossings += 1
        if self._are_closed:
            raise RuntimeError(
                "inside accelerate, the gradient of a value on the way was asked for too late: a "
                "custom Function, dropout, TorchScript or a write to a tensor with views has used "
                "a result of jets. Call retain_grad or register_hook as soon as the value is made"
            )


class Tape(threading.local):
    """One thread's way from tensors to nodes. It keeps no node alive that no tensor needs."""

    def __init__(self) -> None:
        #: The nodes that calls have made since the last step ended.
        self.recent: list[weakref.ref[Node]] = []
        self.bypasses = Bypasses()
        #: Whether a block of `accelerate` is open, and whether our own replay is running.
        self.is_open = self.is_replaying = False
        # A leaf's copy holds the leaf, so holding its node would hold both for ever.
        self._leaves: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
        self._results: dict[int, tuple[Node, int, weakref.ref[Tensor]]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._results

    def remember(self, tensor: Tensor, node: Node) -> None:
        key, results = id(tensor), self._results
        if tensor.is_leaf:
            self._leaves[key] = node
        else:
            gone = weakref.ref(tensor, lambda _: results.pop(key, None))
            results[key] = node, tensor._version, gone

    def recall(self, tensor: Tensor, layout: Layout) -> Node | None:
        """The node that was remembered for this tensor, unless the tensor has changed since."""
        if tensor.is_leaf:
            node = self._leaves.get(id(tensor))
        else:
            entry = self._results.get(id(tensor))
            node = entry[0] if entry and entry[1] == tensor._version else None
        if node is None or node.value is None or node.layout != layout:
            return None
        return node if torch.equal(node.value, tensor) else None

    def tensors(self) -> dict[Node, Tensor]:
        """The program's tensor for each node that still has one, leaves aside."""
        known = [(node, ref()) for node, _, ref in list(self._results.values())]
        return {n: t for n, t in known if t is not None and self.recall(t, layout_of(t)) is n}

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Marks calls of autograd that have been accounted for."""
        before, self.is_replaying = self.is_replaying, True
        try:
            yield
        finally:
            self.is_replaying = before

    def prune(self) -> None:
        """Forget the nodes that have gone, as a program may never end a step."""
        self.recent = [ref for ref in self.recent if ref()]

    def end_step(self, keeps_graph: bool = False) -> None:
        """Let go of how the values so far were made; the program may keep some of them for long."""
        if keeps_graph:
            self.prune()
            return
        for ref in self.recent:
            if (node := ref()) and node.late and node.value is not None:
                node.call = None
        self.bypasses = Bypasses()
        # What leaves a block pending is computed together when any of it is first used.
        left = () if self.is_open else self.recent
        self.recent = [ref for ref in left if (node := ref()) and node.value is None]
        for key, (node, _, _) in list(self._results.items()):
            if node.late or not self.is_open:
                self._results.pop(key, None)


tape = Tape()
