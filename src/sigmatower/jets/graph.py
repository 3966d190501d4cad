"""The graph: what a network does to one point, in a few primitives.

A node holds no array, no number of points and no operator, and equal nodes are one object. So the
next call of a network arrives at the same nodes, and finds whatever was cached for them.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sigmatower.jets import expressions, kinks
from sigmatower.jets.kinks import Kink
from sigmatower.kernels.layout import Shape
from sigmatower.program.programs import operands
from sigmatower.program.values import Scalar, Value, as_value, walk

#: With each primitive, what its node's `data` is.
Op: TypeAlias = Literal[
    "input",  # its place among the recording's arrays
    "number",  # the same, for a number that the host knows
    "constant",  # a `Table` of values
    "variable",  # a `Table` of the variable that is added to each element of the argument, or -1
    "pointwise",  # (an expression in one operand per argument, the kinks that it adds)
    "sum",  # the axes, which keep a length of 1
    "max",  # the same; it is a constant to every derivative
    "linear",  # whether the weight is (inputs, outputs) and not the reverse
    "gather",  # a `Table` of places in the arguments laid end to end, or -1 for a zero
    "foreign",  # its place among the recording's functions, which are linear
    "derivative",  # polynomials in the partial derivatives, which make a new last axis
    "channels",  # the same once the planner has chosen channels: their numbers
]

Function = TypeVar("Function", bound=Callable[..., Any])


def cached(function: Function) -> Function:
    """For functions of nodes. On a small problem, building the graph is most of a call."""
    return functools.lru_cache(4096)(function)  # type: ignore[return-value]


class Table(NamedTuple):
    """An array that can be hashed."""

    dtype: str
    shape: Shape
    content: bytes

    @classmethod
    def of(cls, array: ArrayLike, dtype: str = "int64") -> Table:
        array = np.asarray(array, dtype)
        return cls(dtype, array.shape, array.tobytes())

    @property
    def array(self) -> NDArray[Any]:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


class Node:
    """One primitive applied to earlier nodes. Make them with the functions below."""

    def __init__(
        self, op: Op, args: tuple[Node, ...], shape: Shape, dtype: str, data: Any, rows: int | None
    ) -> None:
        self.op, self.args, self.data = op, args, data
        #: The shape at one point, and "float32" or "float64".
        self.shape, self.dtype, self.width = shape, dtype, math.prod(shape)
        #: The recording's set of rows that it has a value for; None if one value serves them all.
        self.rows = rows
        #: Whether a derivative lies behind it. Such a node carries no channels; see `nesting`.
        self.derived: bool = op in ("derivative", "channels") or any(a.derived for a in args)
        #: Whether it, or a derivative of it, can be infinite for ordinary input.
        self.singular: bool = any(arg.singular for arg in args) or (
            op == "pointwise" and expressions.is_singular(data[0])
        )
        #: For each element, a bit for each variable that it depends on. It broadcasts to `shape`.
        self.dependence: NDArray[np.object_] = _dependence(self)
        self.variables: int = _union(self.dependence.flat)
        self.kinks: tuple[Kink, ...] = _kinks(self)

    @property
    def active(self) -> list[Node]:
        """The arguments that a derivative passes through."""
        if self.op == "pointwise":
            return [self.args[i] for i in expressions.active(self.data[0])]
        return [] if self.op == "max" else list(self.args)


_INTERNED: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


def make(
    op: Op, args: tuple[Node, ...], shape: Shape, dtype: str, data: Any, rows: int | None = None
) -> Node:
    """The one node with these parts. It has its arguments' rows unless it is given others."""
    if any(arg.derived for arg in args):
        args = tuple(map(value, args))
    if rows is None:
        rows = next((arg.rows for arg in args if arg.rows is not None), None)
    key = op, args, tuple(shape), dtype, data, rows
    return _INTERNED.get(key) or _INTERNED.setdefault(key, Node(*key))


def _union(bits: Iterable[Any]) -> int:
    return functools.reduce(operator.or_, bits, 0)


def _dependence(node: Node) -> NDArray[np.object_]:
    found: Any
    if node.op == "gather" and any(arg.variables for arg in node.args):
        widths = [arg.width for arg in node.args]
        flat = np.array([*(arg.variables for arg in node.args), 0], object).repeat([*widths, 1])
        for arg, end in zip(node.args, itertools.accumulate(widths), strict=True):
            if arg.dependence.ndim:
                flat[end - arg.width : end].reshape(arg.shape)[...] = arg.dependence
        found = flat[node.data.array]
    elif node.op in ("sum", "linear") and node.args[0].dependence.ndim:
        whole = np.broadcast_to(node.args[0].dependence, node.args[0].shape)
        axes = node.data if node.op == "sum" else -1
        found = np.bitwise_or.reduce(whole, axes, keepdims=True, initial=0)
    elif node.op == "derivative":
        found = node.args[0].dependence[..., None]
    elif node.op == "pointwise":
        found = _union(arg.dependence for arg in node.active)
    elif node.op == "variable":
        own = np.array([1 << v if v >= 0 else 0 for v in node.data.array.ravel().tolist()], object)
        found = own.reshape(node.shape) | node.args[0].dependence
    else:
        found = _union(arg.variables for arg in node.active)
    found = np.asarray(found, object)
    return np.array(_union(found.flat), object) if len(set(found.flat)) < 2 else found


def _kinks(node: Node) -> tuple[Kink, ...]:
    if node.op == "pointwise":
        expression, own = node.data
        return kinks.merged([*kinks.through(expression, [(a, a.kinks) for a in node.args]), *own])
    inherited = [kink for arg in node.active for kink in arg.kinks]
    if node.op == "gather" and len(node.args) == 1:
        # An element can cross a kink only in its own variables. A jump may have none.
        return kinks.merged(
            k._replace(
                at=k.at and (k.at, node.data),
                variables=k.variables & (node.variables if k.order > 0 else -1),
            )
            for k in inherited
        )
    # `nesting` gives a derivative the kinks that it has left.
    return () if node.op == "derivative" else kinks.merged(map(kinks.mixed, inherited))


@cached
def given(index: int, shape: Shape, dtype: str, rows: int | None) -> Node:
    return make("input", (), shape, dtype, index, rows)


@cached
def number(index: int) -> Node:
    return make("number", (), (), "float64", index)


def constant(array: ArrayLike, dtype: str) -> Node:
    table = Table.of(array, dtype)
    return make("constant", (), table.shape, dtype, table)


@cached
def variable(at: Node, first: int, count: int = 0) -> Node:
    """`at`, with each element moved by a variable of its own, numbered from `first`.

    With a `count`, `at` holds several points of that many elements, which share their variables.
    """
    numbers = first + places(at) % max(count or at.width, 1)
    return make("variable", (at,), at.shape, at.dtype, Table.of(numbers))


def evaluated(
    expression: Value, args: Sequence[Node], own: tuple[Kink, ...] = (), dtype: str = ""
) -> Node:
    """An expression in which operand i is argument i. The arguments broadcast."""
    shape = np.broadcast_shapes(*(arg.shape for arg in args))
    dtype = dtype or max((arg.dtype for arg in args if arg.op != "number"), default="float64")
    return make("pointwise", tuple(args), shape, dtype, (expression, own))


@cached
def pointwise(function: Callable[..., Scalar], *args: Node) -> Node:
    """`function` of one symbolic value per argument."""
    return evaluated(as_value(function(*operands((0,) * len(args)))), args)


@cached
def cast(node: Node, dtype: str) -> Node:
    return node if node.dtype == dtype else evaluated(expressions.FIRST, [node], dtype=dtype)


@cached
def reduced(node: Node, axes: Shape, op: Literal["sum", "max"] = "sum") -> Node:
    """Over these axes, which keep a length of 1."""
    axes = tuple(sorted(axis % len(node.shape) for axis in axes if node.shape[axis] != 1))
    if not axes and op == "sum":
        return node
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(node.shape))
    return make(op, (node,), shape, node.dtype, axes)


@cached
def linear(x: Node, weight: Node, transposed: bool = False) -> Node:
    """Along the last axis of x, with a matrix that is the same constant at every point."""
    return make(
        "linear", (x, weight), (*x.shape[:-1], weight.shape[transposed]), x.dtype, transposed
    )


def foreign(index: int, args: Sequence[Node], shape: Shape, rows: int) -> Node:
    return make("foreign", tuple(args), shape, args[0].dtype, index, rows)


def derivative(node: Node, polynomials: tuple[Any, ...]) -> Node:
    """Of a node that is not derived, with no regard for kinks. Front ends call `nesting`."""
    return make("derivative", (node,), (*node.shape, len(polynomials)), node.dtype, polynomials)


@cached
def value(node: Node) -> Node:
    """The same function of the variables, as a node that carries no channels."""
    if node.derived or not node.variables:
        return node
    return with_kinks(reshape(derivative(node, ((((), 1.0),),)), node.shape), node.kinks)


def with_kinks(node: Node, added: tuple[Kink, ...]) -> Node:
    return evaluated(expressions.FIRST, [node], added) if added else node


def places(node: Node) -> NDArray[np.int64]:
    """Each element's place. Rearrange these as the elements should be, and `gather` them."""
    return np.arange(node.width).reshape(node.shape)


def origin(node: Node) -> tuple[tuple[Node, ...], NDArray[np.int64]]:
    """The nodes that this one's elements are copies of, and their places in them."""
    return (node.args, node.data.array) if node.op == "gather" else ((node,), places(node))


def gather(sources: Sequence[Node], index: ArrayLike) -> Node:
    """Elements of these nodes laid end to end, with a zero for -1."""
    return gathered(tuple(sources), Table.of(index))


@cached
def gathered(sources: tuple[Node, ...], index: Table) -> Node:
    # A gather of gathers is one gather, of those arguments that it still reads.
    origins = [origin(source) for source in sources]
    originals = list(dict.fromkeys(arg for args, _ in origins for arg in args))
    widths = [arg.width for arg in originals]
    starts = dict(zip(originals, itertools.accumulate(widths, initial=0), strict=False))
    flat = []
    for args, own in origins:
        lengths = np.array([arg.width for arg in args])
        shifts = np.repeat([starts[arg] for arg in args] - lengths.cumsum() + lengths, lengths)
        flat.append(np.append(shifts + np.arange(len(shifts)), -1)[own.ravel()])
    found = np.concatenate([*flat, [-1]])[index.array]
    owners = np.repeat(np.arange(len(originals)), widths)
    read = set(np.unique(owners[found[found >= 0]]).tolist())
    # One argument must stay to give the result its rows.
    with_rows = [i for i, arg in enumerate(originals) if arg.rows is not None]
    if read.isdisjoint(with_rows):
        read.update(with_rows[:1] or [0])
    kept: tuple[Node, ...] = tuple(originals[i] for i in sorted(read))
    found = np.append(np.cumsum(np.isin(owners, list(read))) - 1, -1)[found]

    if len(kept) == 1 and np.array_equal(found, places(kept[0])):
        return kept[0]
    if all(arg.op == "variable" for arg in kept):  # so that a column has only its own channels
        moving = np.concatenate([*(arg.data.array.ravel() for arg in kept), [-1]])[found]
        at = gather([arg.args[0] for arg in kept], found)
        return make("variable", (at,), index.shape, at.dtype, Table.of(moving))
    return make("gather", kept, index.shape, kept[0].dtype, Table.of(found))


@cached
def reshape(node: Node, shape: Shape) -> Node:
    if (index := _unmoved(node.width, shape)).shape == node.shape:
        return node
    if node.op in ("gather", "variable"):
        return gathered((node,), index)
    return make("gather", (node,), index.shape, node.dtype, index)


@functools.lru_cache(256)
def _unmoved(width: int, shape: Shape) -> Table:
    return Table.of(np.arange(width).reshape(shape))


@cached
def transpose(node: Node, order: Shape) -> Node:
    return gather([node], places(node).transpose(order))


@cached
def broadcast(node: Node, shape: Shape) -> Node:
    return gather([node], np.broadcast_to(places(node), shape))


def take(node: Node, index: Any) -> Node:
    """`node[index]`, as NumPy would index it."""
    return gather([node], places(node)[index])


@cached
def concatenate(nodes: tuple[Node, ...], axis: int) -> Node:
    starts = np.cumsum([0, *(node.width for node in nodes)])
    pieces = [places(node) + start for node, start in zip(nodes, starts, strict=False)]
    return gather(nodes, np.concatenate(pieces, axis))


def in_order(roots: Iterable[Node]) -> list[Node]:
    return walk(roots, lambda node: node.args)


def rebuilt(
    roots: Sequence[Node], change: Callable[[Node, tuple[Node, ...]], Node | None]
) -> list[Node]:
    """The graph again, but where `change(node, its new arguments)` gives another node."""
    new: dict[Node, Node] = {}
    for node in in_order(roots):
        args = tuple(new[arg] for arg in node.args)
        new[node] = change(node, args) or with_args(node, args)
    return [new[root] for root in roots]


def with_args(node: Node, args: tuple[Node, ...]) -> Node:
    if args == node.args:
        return node
    if node.op == "gather":
        return gathered(args, node.data)
    rows = node.rows if node.op == "foreign" else None
    return make(node.op, args, node.shape, node.dtype, node.data, rows)
