"""Find where the weights meet the points in a residual's autograd graph.

A *site* is a node that applies tensors which all points share to each of its rows apart: a fused
chain, a matrix product or a broadcast. Its backward pass sums the rows' gradients for those
tensors. Given the same cotangents, a site here gives the terms of that sum.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sigmatower.backends.torch import chains
from sigmatower.kernels.chain import Chain

Rows: TypeAlias = slice | Tensor

_COPIES = {"CloneBackward0", "AliasBackward0", "ToCopyBackward0"}
_RESHAPES = {"ViewBackward0", "UnsafeViewBackward0", "UnsqueezeBackward0"}
_BROADCASTS = {
    f"{name}Backward0"
    for name in ("Add", "Sub", "Rsub", "Mul", "Div", "Addcmul", "Addcdiv", "Where", "Expand")
} | {"PowBackward1"}


class Shared(NamedTuple):
    """A tensor that is made from the weights, and that all the rows of a site use a copy of."""

    edge: GradientEdge
    shape: tuple[int, ...]
    #: Of the copy.
    dtype: torch.dtype
    transposed: bool

    @property
    def leaf(self) -> Tensor | None:
        return getattr(self.edge.node, "variable", None)


def _shape(node: Any, output: int = 0) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


def shared_input(node: Any, index: int, transposing: bool = False) -> Shared | None:
    """The tensor that an input is a copy of, with the same elements in order or transposed."""
    source, output = node.next_functions[index]
    if source is None:
        return None
    dtype, transposed = source._input_metadata[output].dtype, False
    while True:
        name = source.name()
        if name == "TBackward0" and transposing:
            transposed = not transposed
        elif name not in _COPIES and (name not in _RESHAPES or transposing):
            return Shared(GradientEdge(source, output), _shape(source, output), dtype, transposed)
        source, output = source.next_functions[0]


class Site(ABC):
    #: A fused chain, if its kernel alone leads from the cotangents to the parameters' gradients.
    whole_chain: Chain | None = None

    def __init__(
        self, node: Any, shared: dict[int, Shared], rows: int, outputs: Sequence[int] = (0,)
    ) -> None:
        #: `shared` is keyed by the node's inputs.
        self.node, self.shared, self.rows = node, shared, rows
        self.outputs = [GradientEdge(node, i) for i in outputs]

    @abstractmethod
    def sizes(self, cotangent: Tensor, output: int) -> Tensor:
        """The sum of the magnitudes in each row."""

    @abstractmethod
    def add(
        self, cotangents: Sequence[Tensor], rows: Rows, scale: Tensor, out: Mapping[int, Tensor]
    ) -> None:
        """Add the gradients of these rows, times `scale`, to the columns of `out`.

        `out` has an array of shape (elements, rows) for each shared tensor, with the elements in
        that tensor's order.
        """

    def store(
        self, cotangents: Sequence[Tensor], rows: Rows, scale: Tensor, out: Mapping[int, Tensor]
    ) -> None:
        """The same, in place of whatever `out` holds."""
        for lines in out.values():
            lines.zero_()
        self.add(cotangents, rows, scale, out)


class _Fused(Site):
    def __init__(self, node: Any, chain: Chain, arrays: Sequence[Tensor]) -> None:
        self.chain, self.arrays = chain, arrays
        shared = {
            i: found
            for i in chain.inputs
            if not chain.slots[i].per_row and (found := shared_input(node, i))
        }
        # An output with no rows is a shared tensor to whichever site uses it.
        self.per_row = [i for i, slot in enumerate(chain.outputs) if chain.slots[slot].per_row]
        size, width, _, _ = chain.slots[chain.outputs[self.per_row[0]]]
        rows = math.prod(_shape(node, self.per_row[0])) // ((size or 1) * width)
        super().__init__(node, shared, rows, self.per_row)
        leaves = [getattr(node.next_functions[i][0], "variable", None) for i in shared]
        if all(leaf is not None and not leaf._backward_hooks for leaf in leaves):
            self.whole_chain = chain

    def _by_row(self, array: Tensor, slot: int) -> Tensor:
        size, width, _, _ = self.chain.slots[slot]
        return array.reshape((size,) * bool(size) + (self.rows, width))

    def sizes(self, cotangent: Tensor, output: int) -> Tensor:
        magnitudes = self._by_row(cotangent, self.chain.outputs[output]).abs()
        return (magnitudes.sum(0) if magnitudes.ndim == 3 else magnitudes).sum(1)

    def add(
        self, cotangents: Sequence[Tensor], rows: Rows, scale: Tensor, out: Mapping[int, Tensor]
    ) -> None:
        chains.row_gradients(self.chain, *self._operands(cotangents, rows, scale), out)

    def store(
        self, cotangents: Sequence[Tensor], rows: Rows, scale: Tensor, out: Mapping[int, Tensor]
    ) -> None:
        chains.row_gradients(self.chain, *self._operands(cotangents, rows, scale), out, add=False)

    def _operands(
        self, cotangents: Sequence[Tensor], rows: Rows, scale: Tensor
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        arrays = [
            self._by_row(array, i)[..., rows, :] if slot.per_row else array
            for i, (array, slot) in enumerate(zip(self.arrays, self.chain.slots, strict=False))
        ]
        seeds: list[Tensor | None] = [None] * len(self.chain.outputs)
        for i, cotangent in zip(self.per_row, cotangents, strict=True):
            seeds[i] = self._by_row(cotangent, self.chain.outputs[i])[..., rows, :] * scale[:, None]
        return arrays, seeds


class _Product(Site):
    """`mm` or `addmm`. If the weight is on the left, the rows are the result's columns."""

    def __init__(self, node: Any, weight: int, shared: Shared) -> None:
        self.weight, self.left = weight, weight < len(node.next_functions) - 1
        self.has_bias, shape = len(node.next_functions) == 3, _shape(node)
        found = {weight: shared}
        bias = shared_input(node, 0) if self.has_bias and not self.left else None
        if bias and _shape(*node.next_functions[0]) == shape[1:]:
            found[0] = bias
        super().__init__(node, found, shape[self.left])

    def sizes(self, cotangent: Tensor, output: int) -> Tensor:
        return cotangent.abs().sum(0 if self.left else 1)

    def add(
        self, cotangents: Sequence[Tensor], rows: Rows, scale: Tensor, out: Mapping[int, Tensor]
    ) -> None:
        node, (gradient,) = self.node, cotangents
        if self.left:
            x = node._saved_mat2.to_dense()
        else:
            x = (node._saved_mat1 if self.has_bias else node._saved_self).to_dense().T
            gradient = gradient.T
        x, gradient = x[:, rows].contiguous(), gradient[:, rows].contiguous() * scale
        a, b = (gradient, x) if self.left != self.shared[self.weight].transposed else (x, gradient)
        alpha = node._saved_alpha if self.has_bias else 1
        out[self.weight].unflatten(0, (len(a), len(b))).addcmul_(a[:, None], b, value=alpha)
        if len(out) > 1:
            out[0].add_(gradient, alpha=node._saved_beta)


class _Broadcast(Site):
    """An elementwise operation, in which each repetition of a smaller operand is a row."""

    def __init__(self, node: Any, index: int, shared: Shared, axes: Sequence[int]) -> None:
        self.index, self.axes, self.shape = index, tuple(axes), _shape(node)
        super().__init__(node, {index: shared}, math.prod(self.shape[axis] for axis in axes))

    def _by_row(self, array: Tensor) -> Tensor:
        moved = array.expand(self.shape).movedim(self.axes, tuple(range(len(self.axes))))
        return moved.reshape(self.rows, -1)

    def sizes(self, cotangent: Tensor, output: int) -> Tensor:
        return self._by_row(cotangent).abs().sum(1)

    def add(
        self, cotangents: Sequence[Tensor], rows: Rows, scale: Tensor, out: Mapping[int, Tensor]
    ) -> None:
        # It is autograd's engine that sums over a broadcast, so the bare node gives the terms.
        (terms,) = cotangents
        if self.node.name() != "ExpandBackward0":
            terms = self.node(terms)[self.index].to_dense()
        out[self.index].addcmul_(self._by_row(terms)[rows].T, scale)


def _sites_at(node: Any, weights: int) -> Iterator[Site]:
    """Sharing is guessed from shapes. A wrong guess is still the chain rule, only slower."""
    name = node.name()
    if any(like.dtype.is_complex for like in node._input_metadata):
        return
    if name in ("MmBackward0", "AddmmBackward0"):
        last = len(node.next_functions) - 1
        left, right = (shared_input(node, i, transposing=True) for i in (last - 1, last))
        if left and left.leaf is not None and (right is None or right.leaf is None):
            yield _Product(node, last - 1, left)
        elif right and math.prod(right.shape) <= weights:
            yield _Product(node, last, right)
    elif name in _BROADCASTS:
        shape = _shape(node)
        for index, (source, output) in enumerate(node.next_functions):
            if source is None or (own := _shape(source, output)) == shape:
                continue
            padded = (1,) * (len(shape) - len(own)) + own
            axes = [axis for axis, size in enumerate(padded) if size != shape[axis]]
            one_per_point = axes == [len(shape) - 1] and math.prod(own) > 1
            if axes and not one_per_point and math.prod(own) ** 2 <= math.prod(shape):
                yield _Broadcast(node, index, shared_input(node, index), axes)  # type: ignore[arg-type]
    elif record := chains.recorded(node):
        yield _Fused(node, *record)


def find_sites(residual: Tensor, params: Sequence[Tensor]) -> tuple[list[Site], list[Tensor]]:
    """The sites of a residual, and the parameters that also reach it by some other way."""
    weights, wanted = sum(p.numel() for p in params), set(map(id, params))
    sites, others = [], []
    stack: list[Any] = [get_gradient_edge(residual).node]
    seen = set(stack)
    while stack:
        node = stack.pop()
        if id(getattr(node, "variable", None)) in wanted:
            others.append(node.variable)
        cut: set[int] = set()
        for site in _sites_at(node, weights):
            cut.update(site.shared)
            if site.shared and site.rows:
                sites.append(site)
        for index, (source, _) in enumerate(node.next_functions):
            if source is not None and index not in cut and source not in seen:
                seen.add(source)
                stack.append(source)
    return sites, others
