"""A call whose tensors are being traced, by a compiler or for export.

The number of points may then be a symbol. A graph describes one point, so the rules work with the
example's number, and only the arrays and the shapes that the network sees have the symbol. Any
other use of a symbol fixes it to the example's value, which torch guards against or reports.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from sigmatower.jets.graph import Node
from sigmatower.kernels.chain import Chain
from sigmatower.kernels.layout import Shape
from sigmatower.torch.jet.building import first_jet
from sigmatower.torch.jet.call import Call, example, on_host, working
from sigmatower.torch.jet.points import SUMMED, Axis, Placed, Points, stretched
from sigmatower.torch.jet.registry import name_of
from sigmatower.torch.jet.selections import Content
from sigmatower.torch.jet.tensor import Jet

# Their whole numbers are lengths of the result's axes.
_SHAPING = {"view", "reshape", "expand", "broadcast_to", "unflatten"}
_ARITHMETIC = {"add", "sub", "mul", "div"}
_CHANGES = (
    torch._functionalize_mutation_counter,
    torch._functionalize_storage_changed_counter,
)


def _is_symbolic(x: Any) -> bool:
    return type(x) is not Jet and isinstance(x, Tensor) and SymInt in map(type, x.shape)


class _Twins(TorchFunctionMode):
    """What a rule asks torch about a tensor with no memory is no part of the trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not tensors or not all(type(x) is Tensor and x.is_meta for x in tensors):
            return func(*args, **kwargs or {})
        with on_host():
            return func(*args, **kwargs or {})


class TracedCall(Call):
    traced = True

    def __init__(self, xs: Sequence[Tensor], counts: tuple[int, ...], strict: bool) -> None:
        super().__init__(xs, tuple(map(example, counts)), strict)
        #: The length of each coordinate of the points.
        self._lengths = [n for n in counts if example(n) != 1]
        #: A mask is held in the points' dtype, since a chain of two dtypes is not fused.
        self._dtype = xs[0].dtype
        self._in_rule = False
        self._copies = WeakIdKeyDictionary()

    def _copy(self, x: Tensor, dtype: torch.dtype, points: Points | None) -> Node:
        """A compiler's tensors have no values to compare, but count every change to them."""
        if type(x) is not FunctionalTensor:
            return super()._copy(x, dtype, points)
        changes = [count(x.elem) for count in _CHANGES]
        nodes: dict[Any, Node] = self._copies.setdefault(x, {})
        if (key := (dtype, points, *changes)) not in nodes:
            nodes[key] = super()._copy(x, dtype, points)
        return nodes[key]

    def _fix(self) -> None:
        self._lengths = [int(n) for n in self._lengths]
        self._check_lengths()

    def _check_lengths(self) -> None:
        """The rules take a symbol whose value is 1 for 2, which is wrong once it is fixed."""
        if 1 in (n.node.maybe_as_int() if isinstance(n, SymInt) else n for n in self._lengths):
            raise RuntimeError(
                "this network fixes the number of points, as len(x) does; write x.shape[0], or "
                "export it with no dynamic axis"
            )

    def lengths(self, points: Points) -> list[int]:
        if points.rows == SUMMED and not points.axes:
            return []
        if points.rows or [n for _, _, n in points.axes] != [*map(example, self._lengths)]:
            self._fix()
            return [n for _, _, n in points.axes]
        return self._lengths

    def shape_of(self, content: Content) -> torch.Size:
        if self._in_rule or isinstance(content, Tensor):
            return content.shape
        node, points = content
        return torch.Size(stretched(node.shape, points, self.lengths(points)))

    def adopted(self, content: Content, dtype: torch.dtype) -> Content:
        """A plain tensor with the points on some of its axes is a constant at each point."""
        if isinstance(content, Placed) or not _is_symbolic(content):
            return content
        axes: list[Axis] = []
        for axis, n in enumerate(content.shape, -content.ndim):
            left = self._lengths[len(axes) :]
            if left and example(n) == example(left[0]) and n == left[0]:
                axes.append(Axis(axis, 1, example(n)))
        if 0 < len(axes) == len(self._lengths) and (dtype.is_floating_point or dtype is torch.bool):
            held = self._dtype if dtype is torch.bool else dtype
            return self.placed(content, Points(0, tuple(axes)), held)
        return content.expand([int(n) for n in content.shape])

    def _plain(self, arg: Any) -> Any:
        """An argument as a rule takes it."""
        if isinstance(arg, slice):
            return slice(*map(self._plain, (arg.start, arg.stop, arg.step)))
        if isinstance(arg, SymInt | SymFloat):
            return int(arg) if isinstance(arg, SymInt) else float(arg)
        if not _is_symbolic(arg):
            return arg
        content = self.adopted(arg, arg.dtype)
        return content if isinstance(content, Tensor) else Jet.of(self, content, arg.dtype)

    def apply(self, by_rule: Callable[..., Any], operation: Any, args: Any, kwargs: Any) -> Any:
        self._check_lengths()
        name = name_of(operation)
        if name in ("size", "sym_size.int"):
            dims = [*args[1:], *kwargs.values()]
            return args[0].shape[dims[0]] if dims else args[0].shape
        if name in ("numel", "nelement"):
            return math.prod(args[0].shape)
        if name.endswith("_like") or name.startswith("new_"):
            return by_rule(operation, args, kwargs)
        if name in ("expand_as", "view_as", "reshape_as") and type(args[0]) is not Jet:
            return getattr(args[0], name.removesuffix("_as"))(args[1].shape)
        asked: list[SymInt] = []

        def translated(arg: Any) -> Any:
            if isinstance(arg, torch.Size):
                return tuple(map(translated, arg))
            if isinstance(arg, SymInt) and name in _SHAPING:
                asked.append(arg)
                return example(arg)
            if isinstance(arg, SymFloat) and name in _ARITHMETIC:
                # torch keeps a number as an input of its graph only while it meets tensors so.
                dtype = getattr(torch, working(first_jet(args).dtype))
                return torch.ones((), dtype=dtype, device=self.device).mul(arg)
            return self._plain(arg)

        args, kwargs = tree_map(translated, (args, kwargs))
        before, self._in_rule = self._in_rule, True
        try:
            with _Twins():
                result = by_rule(operation, args, kwargs)
        finally:
            self._in_rule = before
        for n in asked:  # comparing two symbols binds them to each other
            if not any(example(n) == example(own) and n == own for own in result.shape):
                int(n)
        if name == "stride":
            self._fix()
        return result

    def example_shape(self, x: Tensor, points: Points | None) -> Shape:
        held = {own.axis for own in points.axes} if points else ()
        sizes = enumerate(x.shape, -x.ndim)
        return tuple(example(n) if axis in held else int(n) for axis, n in sizes)

    def foreign(
        self, function: Callable[..., Tensor], args: Sequence[Node], shape: Shape, rows: int
    ) -> Node:
        if rows or any(arg.rows for arg in args):
            self._fix()
        return super().foreign(function, args, shape, rows)

    def run_chain(self, chain: Chain, arrays: Sequence[Tensor], rows: int) -> Sequence[Tensor]:
        if rows == self.rows[0] and any(slot.per_row for slot in chain.slots):
            rows = math.prod(self._lengths)
        return super().run_chain(chain, arrays, rows)
