"""What the jets of one call to `derivatives` share: the tensors behind their graph."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from sigmatower.backends.torch import as_operand, chains
from sigmatower.backends.torch.op import is_plain, running_ddp_module
from sigmatower.jets.graph import Node, Table
from sigmatower.jets.planning import Plan
from sigmatower.jets.recording import Recording
from sigmatower.kernels.chain import Chain
from sigmatower.kernels.layout import Shape
from sigmatower.torch.jet.points import Placed, Points, by_rows, from_rows, per_point
from sigmatower.torch.jet.snapshots import Snapshot

_PLAIN = Tensor, torch.nn.Parameter
# A CUDA graph holds bare addresses, so the constants that it reads must outlive their cache.
_CAPTURED: set[Plan] = set()


def working(dtype: torch.dtype) -> str:
    """The dtype of a node. Half precision would overflow inside, so only results have it."""
    return "float64" if dtype is torch.float64 else "float32"


def is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """It would round every derivative to three digits."""
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def example(n: Any) -> Any:
    """A size. If it is a symbol, its value in this trace, without fixing it to that."""
    if not isinstance(n, torch.SymInt):
        return n
    return int(n) if n.node.hint is None else n.node.hint


def _size(x: Tensor) -> int:
    return math.prod(map(example, x.shape))


def on_host() -> AbstractContextManager[Any]:
    """For work on the places of elements, which no trace or transform may take for the user's."""
    return nullcontext() if is_plain(()) else _unobserved()


@contextmanager
def _unobserved() -> Iterator[None]:
    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        yield


class Call(Recording[Tensor]):
    #: Whether it is a `TracedCall`, which stands between each operation and its rule.
    traced = False

    def __init__(self, xs: Sequence[Tensor], counts: tuple[int, ...], strict: bool) -> None:
        super().__init__(math.prod(counts))
        #: The lengths of the axes of points.
        self.counts = counts
        self.device = xs[0].device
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
        self._watched: list[Tensor] = []
        self._cleared: set[Any] = set()
        self._snapshots: list[tuple[Snapshot, Points | None, int]] = []
        #: By the identity of a tensor's base, which the tensor keeps from being reused.
        self._used: dict[tuple[int, torch.dtype, Points | None], tuple[Snapshot, Node, Tensor]] = {}

    def run_chain(self, chain: Chain, arrays: Sequence[Tensor], rows: int) -> Sequence[Tensor]:
        if self.log is not None:
            self.log.append((chain, chains.obstacle(chain, arrays, rows)))
        return chains.run(chain, arrays, rows)

    def constants(self, plan: Plan) -> dict[int, Tensor]:
        lasting = is_plain(())
        if self.traced or (found := plan.constants.get(self.device)) is None:
            tables = ((slot, s) for slot, s in plan.sources.items() if type(s) is Table)
            with torch.inference_mode(not lasting and torch.is_inference_mode_enabled()):
                found = {slot: torch.tensor(t.array, device=self.device) for slot, t in tables}
            if lasting:
                plan.constants[self.device] = found
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _CAPTURED.add(plan)
        return found

    def lengths(self, points: Points) -> Sequence[int]:
        return [own.length for own in points.axes]

    def example_shape(self, x: Tensor, points: Points | None) -> Shape:
        return x.shape

    def by_rows(self, x: Tensor, points: Points) -> Tensor:
        return by_rows(x, points, self.example_shape(x, points), self.lengths(points))

    def from_rows(self, array: Tensor, placed: Placed) -> Tensor:
        return from_rows(array, placed, self.lengths(placed.points))

    def operand(self, x: Any, dtype: torch.dtype, points: Points | None = None) -> Node:
        """A number, or a plain tensor that broadcasts against a jet with these points."""
        if not isinstance(x, Tensor):
            return self.number(as_operand(float(x)), float(x))
        if points is None or all(x.ndim < -a or x.shape[a] == 1 for a, _, _ in points.axes):
            return self._copy(x, dtype, None)
        shape = [1] * max(0, -min(own.axis for own in points.axes) - x.ndim) + list(x.shape)
        for axis, inner, count in points.axes:
            if x.ndim < -axis or x.shape[axis] == 1:
                shape[axis] = max(shape[axis], inner * count)
        return self._copy(x.expand(shape), dtype, points)

    def placed(self, x: Tensor, points: Points, dtype: torch.dtype | None = None) -> Placed:
        """A plain tensor that has these points."""
        return Placed(self._copy(x, dtype or x.dtype, points), points)

    def _copy(self, x: Tensor, dtype: torch.dtype, points: Points | None) -> Node:
        """A tensor that is used again unchanged is the same node, so a network that is called
        twice on the same points runs once."""
        if self._watched and x.requires_grad:
            self.check_closure(x)
        if type(x) not in _PLAIN and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__:
            x = x.as_subclass(Tensor)
        key = id(x if x._base is None else x._base), dtype, points
        if (before := self._used.get(key)) and before[0].matches(x):
            return before[1]
        name = working(dtype)
        snapshot = Snapshot(x, getattr(torch, name), self.device)
        shape = self.example_shape(x, points)
        if points is None:
            node = self.given(snapshot.tensor, shape, name)
        else:
            node = self.given(snapshot.tensor, per_point(shape, points), name, points.rows)
        self._snapshots.append((snapshot, points, node.data))
        self._used[key] = snapshot, node, x
        return node

    def run(self, plan: Plan) -> list[Tensor]:
        for snapshot, points, place in self._snapshots:
            tensor = snapshot.then()
            self.arrays[place] = tensor if points is None else self.by_rows(tensor, points)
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
        kept = [(tensor, values) for ref, values in self.replaced if (tensor := ref()) is not None]
        for tensor, values in kept:
            tensor.detach().copy_(values)
        self.replaced.clear()
        return bool(kept)

    def watch(self, xs: Sequence[Tensor]) -> None:
        """From now on, the network may use these tensors only through its arguments."""
        bases = (x._base for x in xs if x._base is not None and _size(x._base) == _size(x))
        self._watched = [x for x in (*xs, *bases) if x.requires_grad]

    def check_closure(self, tensor: Tensor) -> None:
        """A tensor that autograd knows to depend on the caller's x would pass for a constant."""
        if not self._watched:
            return
        found = any(x is tensor or x is tensor._base for x in self._watched)
        ends = {(x.grad_fn, x.output_nr) for x in self._watched if x.grad_fn}
        edges = [(tensor.grad_fn, tensor.output_nr)]
        while edges and not found:
            step, _ = edge = edges.pop()
            leaf = getattr(step, "variable", None)
            found = edge in ends or any(x is leaf for x in self._watched)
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
