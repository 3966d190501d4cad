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
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sigmatower.torch.accelerator.report import Site

_SERIALS = itertools.count()
by_age = attrgetter("serial")


class Layout(NamedTuple):
    """All that is known of a tensor without its numbers."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


def layout_of(tensor: Tensor) -> Layout:
    facts = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    return tuple.__new__(Layout, facts)  # at half the cost of Layout(...)


class Node:
    """A value on the tape. It is pending until it has a `value`."""

    __slots__ = (
        *("__weakref__", "base", "call", "depth", "handle", "late", "layout", "serial"),
        *("upstream", "value", "views", "watched"),
    )

    def __init__(
        self, layout: Layout, call: "Call | Gradient | None", value: Tensor | None = None
    ) -> None:
        self.layout, self.call, self.value = layout, call, value
        self.serial = next(_SERIALS)
        #: Whether it was pending at first, as is everything from a network's first layer on.
        self.late = value is None
        #: How many calls lead to it, if it is not late.
        self.depth = 0
        #: The tensor that the program holds for it, while it is pending.
        self.handle: Callable[[], Tensor | None] = nothing
        #: The pending node that it is a view of, and those that are views of it.
        self.base: Node | None = None
        self.views: tuple[weakref.ref[Node], ...] = ()
        #: Whether a hook waits for its gradient, so that no replay may go round it.
        self.watched = False
        #: The edges of autograd's graph behind a node with no call, once they have been asked for.
        self.upstream: Set[Any] | None = None

    def aliases(self) -> Iterator["Node"]:
        """The pending nodes that will share its memory, itself among them."""
        root = self
        while root.base is not None:
            root = root.base
        todo = [root]
        while todo:
            yield (node := todo.pop())
            todo += (view for ref in node.views if (view := ref()) and view.value is None)


def nothing() -> None:
    return None


@dataclass(slots=True, eq=False)
class Call:
    """A torch function, with nodes in place of its tensors."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parents: list[Node]
    #: Equal for calls that differ only in the numbers that their tensors hold.
    key: Hashable
    #: Which of several results is meant.
    item: int | None = None
    #: Whether it writes to its first tensor, which is then the result.
    writes: bool = False
    #: The multiplications in its matrix products.
    products: int = 0

    def run(self, value: Callable[[Node], Any]) -> Any:
        values = list(map(value, self.parents))
        if self.writes:
            values[0] = values[0].clone()
        args, kwargs = substituted(self.args, self.kwargs, Node, values)
        result = self.func(*args, **kwargs)
        return values[0] if self.writes else result if self.item is None else result[self.item]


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

    def run(self, value: Callable[[Node], Any]) -> Any:
        """By autograd."""
        x = value(self.points)
        # Autograd drops a derivative that has become constant from its graph.
        terms = [(value(y), seed) for y, seed in self.terms if value(y).requires_grad]
        outputs = [y for y, _ in terms]
        seeds = [torch.ones_like(y) if seed is None else value(seed) for y, seed in terms]
        (found,) = (
            torch.autograd.grad(outputs, x, seeds, True, self.create_graph, allow_unused=True)
            if terms
            else (None,)
        )
        return (torch.zeros_like(x) if found is None else found).contiguous()


def substituted(
    args: Iterable[Any], kwargs: Mapping[str, Any], kind: type, values: Iterable[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments, with each instance of `kind` replaced by the next of the values."""
    rest = iter(values)
    placed = _placed(args, kind, rest)
    named = dict(zip(kwargs, _placed(kwargs.values(), kind, rest), strict=True)) if kwargs else {}
    return tuple(placed), named


def _placed(args: Iterable[Any], kind: type, rest: Iterator[Any]) -> list[Any]:
    found = []
    for a in args:
        if type(a) is tuple or type(a) is list:
            found.append(type(a)(_placed(a, kind, rest)))
        else:
            found.append(next(rest) if isinstance(a, kind) else a)
    return found


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """In the order in which `substituted` meets them."""
    found = []
    for a in values:
        if isinstance(a, Tensor):
            found.append(a)
        elif type(a) is tuple or type(a) is list:
            found += tensors_in(a)
    return found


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


class Tape(threading.local):
    """One thread's way from tensors to nodes. It keeps no node alive that no tensor needs."""

    def __init__(self) -> None:
        #: The nodes since the last step ended that were pending at first.
        self.late: list[weakref.ref[Node]] = []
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

    def recall(self, tensor: Tensor) -> Node | None:
        """The node that was remembered for this tensor, unless the tensor has changed since."""
        if tensor.is_leaf:
            node = self._leaves.get(id(tensor))
        else:
            entry = self._results.get(id(tensor))
            node = entry[0] if entry and entry[1] == tensor._version else None
        if node is None or node.value is None or node.layout != layout_of(tensor):
            return None
        return node if torch.equal(node.value, tensor) else None

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Marks calls of autograd that have been accounted for."""
        before, self.is_replaying = self.is_replaying, True
        try:
            yield
        finally:
            self.is_replaying = before

    def end_step(self, keeps_graph: bool = False) -> None:
        """Let go of how the values so far were made; the program may keep some of them for long."""
        if keeps_graph:
            self.late = [ref for ref in self.late if ref()]
            return
        for ref in self.late:
            if (node := ref()) and node.value is not None:
                node.call = None
        # What leaves a block pending is computed together when any of it is first used.
        self.late = [] if self.is_open else [ref for ref in self.late if (n := ref()) and n.call]
        for key, (node, _, _) in list(self._results.items()):
            if node.late or not self.is_open:
                self._results.pop(key, None)


tape = Tape()
