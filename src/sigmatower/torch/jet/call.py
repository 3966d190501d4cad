"""What the jets of one call to `derivatives` share: the tensors behind their graph."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _is_fwd_grad_enabled
from torch.utils._python_dispatch import _disable_current_modes

from sigmatower.backends.torch import as_operand, chains
from sigmatower.backends.torch.op import is_plain, running_ddp_module
from sigmatower.jets.folding import FEW_POINTS
from sigmatower.jets.graph import Node, Table
from sigmatower.jets.planning import Plan
from sigmatower.jets.recording import Recording
from sigmatower.kernels.chain import Chain
from sigmatower.kernels.layout import Shape
from sigmatower.torch.jet.points import Placed, Points, by_rows, from_rows, is_by_rows, per_point
from sigmatower.torch.jet.snapshots import Bytes, Copy, Weights, weights_like

PLAIN = Tensor, torch.nn.Parameter
# A CUDA graph holds bare addresses, so the constants that it reads must outlive their cache.
_CAPTURED: set[Plan] = set()
_NOTHING = nullcontext()


def working(dtype: torch.dtype) -> str:
    """The dtype of a node. Half precision would overflow inside, so only results have it."""
    return "float64" if dtype is torch.float64 else "float32"


def _working(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def is_autocasting(device: torch.device) -> bool:
    return (kind := _autocast_type(device)) is not None and torch.is_autocast_enabled(kind)


@functools.lru_cache(64)
def _autocast_type(device: torch.device) -> str | None:
    return device.type if torch.amp.is_autocast_available(device.type) else None


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """It would round every derivative to three digits."""
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else _NOTHING


def example(n: Any) -> Any:
    """A size. If it is a symbol, its value in this trace, without fixing it to that.

    ONNX's exporter keeps a symbol whose value is 1. That counts as 2, or its axis would be lost.
    """
    if not isinstance(n, torch.SymInt):
        return n
    return int(n) if n.node.hint is None else 2 if n.node.hint == 1 else n.node.hint


def _size(x: Tensor) -> int:
    return math.prod(map(example, x.shape))


def on_host() -> AbstractContextManager[Any]:
    """For work on the places of elements, which no trace or transform may take for the user's."""
    return _NOTHING if is_plain(()) else _unobserved()


@contextmanager
def _unobserved() -> Iterator[None]:
    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        yield


class Use(NamedTuple):
    """A number or a tensor that has become a node."""

    given: Any
    node: Node
    dtype: torch.dtype = torch.float64
    points: Points | None = None
    kind: Weights | None = None


class Call(Recording[Tensor]):
    #: Whether it is a `TracedCall`, which stands between each operation and its rule.
    traced = False

    def __init__(self, xs: Sequence[Tensor], counts: tuple[int, ...], strict: bool) -> None:
        super().__init__(math.prod(counts))
        self.few_points = not self.traced and self.rows[0] < FEW_POINTS
        #: The lengths of the axes of points.
        self.counts = counts
        self.device = xs[0].device
        #: What rules may read of it that never changes.
        self.setting = counts, self.device
        self.grad_enabled = torch.is_grad_enabled()
        #: Whether Dirac terms are an error.
        self.strict = strict
        #: The variables so far, and the order of the calls that are running, nested ones included.
        self.variables = self.order = 0
        self.is_open = True
        #: For each set of rows but the first, each row's point counted from 1, or 0 for none.
        self.labels: dict[int, Tensor] = {}
        #: The operation that made each such set, and each foreign function.
        self.makers: dict[int, str] = {}
        self.function_names: list[str] = []
        #: The node of each argument of the networks that are running, by the jet's identity.
        self.arguments: dict[int, Node] = {}
        #: Plain tensors that `+=` has replaced by jets, with what they held.
        self.replaced: list[tuple[weakref.ref[Tensor], Tensor]] = []
        #: The DistributedDataParallel module that the call is made from, if any.
        self.wrapper = running_ddp_module()
        #: If it is a list, it receives each chain that runs, with why it is not fused.
        self.log: list[tuple[Chain, str]] | None = None
        #: The tensors that the network may not use, and their edges in autograd's graph.
        self._watched: dict[int, Tensor] = {}
        self._ends: set[tuple[Any, int]] = set()
        self._cleared: set[Any] = set()
        self._snapshots: list[tuple[Bytes | Copy, Points | None, Node]] = []
        #: By the identity of a tensor's base, which the tensor keeps from being reused.
        self._used: dict[tuple[int, torch.dtype, Points | None], tuple[Bytes | Copy, Node, Tensor]]
        self._used = {}
        self._uses: list[Use | None] | None = None

    def is_ordinary(self) -> bool:
        """Whether no guard has anything to say about an operation now."""
        return (
            self.is_open
            and not (self.traced or self.replaced)
            and (torch.is_grad_enabled() or (not self.grad_enabled and _is_fwd_grad_enabled()))
            and running_ddp_module() is self.wrapper
        )

    @contextmanager
    def noting(self) -> Iterator[list[Use | None]]:
        """What a rule takes from the call, with None for whatever it could not `repeat`."""
        uses: list[Use | None] = []
        outer, self._uses = self._uses, uses
        try:
            yield uses
        finally:
            self._uses = outer
            if outer is not None:
                outer += uses

    def unrepeatable(self) -> None:
        """The rule that is running depends on more than its arguments' nodes and kinds."""
        if self._uses is not None:
            self._uses.append(None)

    def repeat(self, uses: Sequence[Use], tensors: Sequence[Tensor]) -> bool:
        """The same uses of other tensors, which are given by place. Do they give the same nodes?"""
        for given, node, dtype, points, kind in uses:
            if type(given) is float:
                found = self.operand(given, dtype)
            else:
                found = self._taken(tensors[given], dtype, points, kind, node)
            if found is not node:
                return False
        return True

    def foreign(
        self, function: Callable[..., Tensor], args: Sequence[Node], shape: Shape, rows: int
    ) -> Node:
        self.unrepeatable()
        return super().foreign(function, args, shape, rows)

    def run_chain(self, chain: Chain, arrays: Sequence[Tensor], rows: int) -> Sequence[Tensor]:
        if self.log is not None:
            self.log.append((chain, chains.obstacle(chain, arrays, rows)))
        return chains.run(chain, arrays, rows)

    def constants(self, plan: Plan) -> dict[int, Tensor]:
        if self.traced or (found := plan.constants.get(self.device)) is None:
            lasting = is_plain(())
            tables = ((slot, s) for slot, s in plan.sources.items() if type(s) is Table)
            with torch.inference_mode(not lasting and torch.is_inference_mode_enabled()):
                found = {slot: torch.tensor(t.array, device=self.device) for slot, t in tables}
            if lasting:
                plan.constants[self.device] = found
        if found and self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _CAPTURED.add(plan)
        return found

    def lengths(self, points: Points) -> Sequence[int]:
        return [own.length for own in points.axes]

    def example_shape(self, x: Tensor, points: Points | None) -> Shape:
        return x.shape

    def by_rows(self, x: Tensor, points: Points) -> Tensor:
        if not self.traced and is_by_rows(x.shape, points):
            return x
        return by_rows(x, points, self.example_shape(x, points), self.lengths(points))

    def from_rows(self, array: Tensor, placed: Placed) -> Tensor:
        if not self.traced and is_by_rows(placed.shape, placed.points):
            return array
        return from_rows(array, placed, self.lengths(placed.points))

    def operand(self, x: Any, dtype: torch.dtype, points: Points | None = None) -> Node:
        """A number, or a plain tensor that broadcasts against a jet with these points."""
        if not isinstance(x, Tensor):
            node = self.number(as_operand(x := float(x)), x)
            if self._uses is not None:
                self._uses.append(Use(x, node))
            return node
        if points is None or all(x.ndim < -a or x.shape[a] == 1 for a, _, _ in points.axes):
            return self._copy(x, dtype, None)
        shape = [1] * max(0, -min(own.axis for own in points.axes) - x.ndim) + list(x.shape)
        for axis, inner, count in points.axes:
            if x.ndim < -axis or x.shape[axis] == 1:
                shape[axis] = max(shape[axis], inner * count)
        return self._copy(x if x.shape == tuple(shape) else x.expand(shape), dtype, points)

    def placed(self, x: Tensor, points: Points, dtype: torch.dtype | None = None) -> Placed:
        """A plain tensor that has these points."""
        return Placed(self._copy(x, dtype or x.dtype, points), points)

    def _copy(self, x: Tensor, dtype: torch.dtype, points: Points | None) -> Node:
        if type(x) not in PLAIN and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__:
            self.check_closure(x)
            x = x.as_subclass(Tensor)
        return self._taken(x, dtype, points, weights_like(x, _working(dtype), self.device))

    def _taken(
        self,
        x: Tensor,
        dtype: torch.dtype,
        points: Points | None,
        kind: Weights | None,
        node: Node | None = None,
    ) -> Node:
        """A tensor that is used again unchanged is the same node, so a network that is called
        twice on the same points runs once. `node` is what such a tensor became in another call."""
        if self._watched and x.requires_grad:
            self.check_closure(x)
        if (base := x._base) is None:
            base = x
        key, arrays = (id(base), dtype, points), self.arrays
        if (before := self._used.get(key)) and before[0].matches(x):
            node = before[1]
        else:
            snapshot = (
                Bytes(x, kind) if kind and base.is_leaf else Copy(x, _working(dtype), self.device)
            )
            if node and node.data == len(arrays):
                arrays.append(snapshot.tensor)
            elif points is None:
                node = self.given(snapshot.tensor, self.example_shape(x, None), working(dtype))
            else:
                shape = per_point(self.example_shape(x, points), points)
                node = self.given(snapshot.tensor, shape, working(dtype), points.rows)
            self._snapshots.append((snapshot, points, node))
            self._used[key] = snapshot, node, x
        if self._uses is not None:
            self._uses.append(Use(x, node, dtype, points, kind))
        return node

    def run(self, plan: Plan) -> list[Tensor]:
        self.unrepeatable()
        for snapshot, points, node in self._snapshots:
            tensor = snapshot.then()
            self.arrays[node.data] = tensor if points is None else self.by_rows(tensor, points)
        return super().run(plan)

    def operands(self) -> dict[int, tuple[Tensor, Points | None]] | None:
        """The tensors behind the arrays by their places, unless the graph depends on values."""
        if self._known or self.functions or len(self.rows) > 1:
            return None
        return {node.data: (x, key[2]) for key, (_, node, x) in self._used.items()}

    def forget(self, x: Tensor) -> None:
        """Hold no reference to a tensor that has been used."""
        self._used = {key: kept for key, kept in self._used.items() if key[0] != id(x)}

    def restore(self) -> bool:
        """Put the values back into the replaced tensors that are still around. Are there any?"""
        if not self.replaced:
            return False
        kept = [(tensor, values) for ref, values in self.replaced if (tensor := ref()) is not None]
        for tensor, values in kept:
            tensor.detach().copy_(values)
        self.replaced.clear()
        return bool(kept)

    def watch(self, xs: Sequence[Tensor]) -> None:
        """From now on, the network may use these tensors only through its arguments."""
        for x in xs:
            base = x._base
            for tensor in (x,) if base is None or _size(base) != _size(x) else (x, base):
                if tensor.requires_grad:
                    self._watched[id(tensor)] = tensor
                    if tensor.grad_fn:
                        self._ends.add((tensor.grad_fn, tensor.output_nr))

    def check_closure(self, tensor: Tensor) -> None:
        """A tensor that autograd knows to depend on the caller's x would pass for a constant."""
        if not (watched := self._watched):
            return
        found = id(tensor) in watched or id(tensor._base) in watched
        edges: list[Any] = [] if tensor.is_leaf else [(tensor.grad_fn, tensor.output_nr)]
        while edges and not found:
            step, _ = edge = edges.pop()
            found = edge in self._ends or id(getattr(step, "variable", None)) in watched
            if step is not None and step not in self._cleared:
                self._cleared.add(step)
                edges += step.next_functions
        if found:
            raise RuntimeError(
                "the network uses the outer x, or a tensor made from it, where its derivatives "
                "would be lost; make it from the network's own argument. If it is meant as a "
                "constant, detach() it, or pass x.clone() to derivatives"
            )

    def value(self, placed: Placed, dtype: torch.dtype) -> Tensor:
        """A jet's value, cut from the graph, to read only."""
        self.unrepeatable()
        with torch.no_grad(), without_autocast(self.device):
            array = self.read(placed.node).detach()
        return self.from_rows(array, placed).to(dtype)

    def evaluated(self, placed: Placed, dtype: torch.dtype) -> Tensor:
        """A jet's value as a constant that still has its gradient in the weights."""
        (result,) = self.results([(placed, dtype)], None)
        self._cleared.add(result.grad_fn)
        return result

    def results(
        self,
        wanted: Sequence[tuple[Placed, torch.dtype]],
        accept: Callable[["Call", Plan], object] | None,
    ) -> list[Tensor]:
        plan = self.plan(tuple([placed.node for placed, _ in wanted]))
        if accept:
            accept(self, plan)
        arrays, found = self.run(plan), []
        seen = set(map(id, self.arrays))
        for array, (placed, dtype) in zip(arrays, wanted, strict=True):
            result = self.from_rows(array, placed)
            copy = id(array) in seen
            if not result.requires_grad and torch.is_grad_enabled():
                # A derivative that is zero for any weights must still let a loss backpropagate.
                tied = next((x for x in self.arrays if x.requires_grad), None)
                result = result if tied is None else result + tied.flatten()[:0].sum()
            found.append(result.to(dtype, copy=copy) if copy or result.dtype != dtype else result)
            seen.add(id(array))
        return found
