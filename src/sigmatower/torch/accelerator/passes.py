"""One run of a network on jets, for all the gradients that are taken through it."""

import functools
import math
import re
import textwrap
from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from sigmatower.algebra.channels import Channels
from sigmatower.algebra.operators import describe
from sigmatower.jets.planning import Plan
from sigmatower.program.values import Value, equal, select
from sigmatower.torch.accelerator.costs import pays
from sigmatower.torch.accelerator.effects import layout_of
from sigmatower.torch.accelerator.reach import Reach, corrected, rehearsed
from sigmatower.torch.accelerator.tape import Call, Gradient, Node, by_age
from sigmatower.torch.accelerator.traces import Trace, trace_of
from sigmatower.torch.accelerator.verdicts import verdicts
from sigmatower.torch.jet.building import pointwise
from sigmatower.torch.jet.points import leading
from sigmatower.torch.jet.running import Inputs, run
from sigmatower.torch.jet.tensor import Jet, constant

_PIECEWISE_LINEAR = {"relu", "relu_", "relu6", "leaky_relu", "leaky_relu_", "prelu", "hardtanh"}
_BLIND = {
    "linear",
    "matmul",
    "rmatmul",
    "mm",
    "bmm",
    "addmm",
    "einsum",
    "layer_norm",
    "cat",
    "stack",
}
_BLIND |= {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "hstack", "concat"}
_BLIND |= {"setitem"}
# At zero these have no derivative, and autograd chooses one. Jets take them only where they must.
_CONES = {"norm", "linalg_norm", "linalg_vector_norm", "normalize", "std", "atan2", "arctan2"}
_CONES |= {"hypot", "dist", "cdist", "pairwise_distance", "cosine_similarity"}
_HALVES = torch.float16, torch.bfloat16
# At exactly zero, autograd gives these a slope and no higher derivatives.
_STRAIGHT_AT_ZERO = {"elu", "elu_", "celu", "celu_", "selu", "selu_", "softsign"}
_TRACES: dict[Hashable, tuple[Trace, str, Reach | None]] = {}
_REACHES: dict[Hashable, Reach | None] = {}
_MOST_KEPT = 64
# What reverse mode costs, in channels. At 2 it took a batch on which it ran at 0.85 of autograd.
_REVERSE_PASSES = 2.4


class Refusal(Exception):
    """Why a gradient stays on autograd."""


def networks(nodes: Iterable[Node]) -> list[list[Node]]:
    """The gradients among these nodes, in groups that share a network.

    Networks that share only their points stay apart, as each may have a backward pass of its own.
    """
    groups: list[tuple[list[Node], set[Node]]] = []
    for node in nodes:
        if isinstance(node.call, Gradient):
            members, shared = [node], {node, *(n for n in node.call.between if n.late)}
            for group in [group for group in groups if not shared.isdisjoint(group[1])]:
                groups.remove(group)
                members += group[0]
                shared |= group[1]
            groups.append((members, shared))
    return [members for members, _ in groups]


class Pass:
    """The calls on the way to some gradients, and the arithmetic on each point that follows them.

    The planner sees how that arithmetic adds derivatives up, and carries a sum as one channel.
    """

    def __init__(self, gradients: list[Node], needed: list[Node]) -> None:
        self.needed = needed
        self.gradients: list[Any] = [node.call for node in gradients]
        self._is_always = any(call.always for call in self.gradients)
        #: The calls that must run on jets.
        self.required: dict[Node, Call | Gradient] = {}
        for node, call in zip(gradients, self.gradients, strict=True):
            self.required |= call.between
            self.required[node] = call
        self.variables = sorted({x for g in self.gradients for x in g.variables}, key=by_age)
        self.axes = axes = self.gradients[0].axes

        self.calls = dict(self.required)
        derived: set[Node] = set()
        for node in needed:
            call = node.call
            assert call is not None
            if isinstance(call, Gradient) or not derived.isdisjoint(call.parents):
                derived.add(node)
            if node in self.calls or isinstance(call, Gradient) or call.effect.products:
                continue
            if call.effect.name in _CONES or node.layout.dtype in _HALVES:
                continue
            inside = [p for p in call.parents if self._is_jet(p, node)]
            is_ready = all(p in inside or p not in derived for p in call.parents)
            is_per_point = node.layout.shape[: len(axes)] == axes
            if inside and is_ready and is_per_point and self._is_blind(call):
                self.calls[node] = call

    def _is_jet(self, parent: Node, node: Node) -> bool:
        """What was differentiated without `create_graph` is a constant to all that has a graph."""
        return parent in self.calls and (
            parent.layout.requires_grad or not node.layout.requires_grad
        )

    def check(self) -> None:
        if any(node.layout.dtype in _HALVES for node in self.required):
            raise Refusal("a value on the way has half precision")
        if not self.calls.keys().isdisjoint(self.variables):
            raise Refusal("it is taken in tensors of which one is made from another")
        if any(x.layout.shape[: len(self.axes)] != self.axes for x in self.variables):
            raise Refusal("it is taken in tensors with different numbers of points")

    def inner(self) -> list[Node]:
        """The nodes that it makes and then uses."""
        return [p for call in self.calls.values() for p in call.parents if p in self.calls]

    def pending_constants(self) -> set[Node]:
        """What has to be computed before the pass."""
        parents = ((p, node) for node, call in self.calls.items() for p in call.parents)
        return {p for p, node in parents if p.value is None and not self._is_jet(p, node)}

    def run(self, targets: set[Node]) -> dict[Node, Tensor]:
        has_graph = any(node.layout.requires_grad for node in targets)
        has_graph |= any(call.create_graph for call in self.gradients)
        outputs = self._outputs(self.calls, targets, has_graph)
        key, inputs = self._structure(outputs)
        key = key, has_graph, self.axes, self._is_always, torch.get_num_threads()
        tensors = list(inputs.values())
        try:
            with torch.set_grad_enabled(has_graph):
                if known := _TRACES.get(key):
                    trace, outcome, reach = known
                    values = trace.run(tensors)
                else:
                    found, outcome, new = self._trace(targets, tensors, has_graph)
                    is_alike, outputs, values = list(found) == outputs, [*found], [*found.values()]
                    reach = self._reach(inputs, outputs) if has_graph else None
                    if new and is_alike:
                        keep(_TRACES, key, (new, outcome, reach))
                if reach:
                    values = corrected(values, tensors, reach)
        except Refusal:
            raise
        except Exception as error:
            # What follows the semicolon is advice to a caller of `derivatives`.
            raise Refusal(re.split("[;\n]", str(error))[0] or type(error).__name__) from None
        if not all(math.isfinite(value.detach().sum()) for value in values):
            raise Refusal("jets gave a value that is not finite, as at the norm of a zero vector")
        self.note(True, outcome)
        return dict(zip(outputs, values, strict=True))

    def _structure(
        self, outputs: list[Node], by_name: bool = False
    ) -> tuple[Hashable, dict[Node, Tensor]]:
        """All that the jets' rules are shown but for numbers, and the points and constants.

        `by_name` leaves out sizes and coefficients too, which may change at each step.
        """
        places = {x: i for i, x in enumerate(self.variables)}
        inputs: dict[Node, Any] = {x: x.value for x in self.variables}
        steps: list[Any] = [len(inputs)]
        for node in sorted(self.calls, key=by_age):
            call = self.calls[node]
            steps.append(call.effect.form if by_name and isinstance(call, Call) else call.key)
            for parent in call.parents:
                if parent not in places:
                    places[parent], inputs[parent] = len(places), parent.value
                elif not by_name and parent in self.calls and not self._is_jet(parent, node):
                    steps.append(object())  # a jet and a constant at once, which is not worth a key
                steps.append(places[parent])
            places[node] = len(places)
        steps += (x.requires_grad if by_name else layout_of(x) for x in inputs.values())
        return (*steps, *(places[node] for node in outputs)), inputs

    def _reach(self, inputs: dict[Node, Tensor], outputs: list[Node]) -> Reach | None:
        key = self._structure(outputs, by_name=True)[0]
        if key not in _REACHES:
            keep(_REACHES, key, rehearsed(self.calls, inputs, outputs))
        return _REACHES.get(key)

    def _trace(
        self, targets: set[Node], tensors: list[Tensor], has_graph: bool
    ) -> tuple[dict[Node, Tensor], str, Trace | None]:
        """The results, the outcome in words, and a trace if the pass can be run again from one."""
        jets: dict[Node, Jet] = {}
        outputs: list[Node] = []
        outcome = ""

        def network(*points: Jet) -> list[Jet]:
            jets.update(self._replay(dict(zip(self.variables, points, strict=True))))
            outputs.extend(self._outputs(jets, targets, has_graph))
            return [jets[node] for node in outputs]

        def accept(_: Any, plan: Plan) -> None:
            nonlocal outcome
            size = _REVERSE_PASSES if plan.in_reverse else len(plan.channels.basis)
            if not self._is_always and not pays(self.required, size, len(self.needed)):
                way = "jets" if plan.in_reverse else f"{size} channels"
                raise Refusal(f"it is faster here than {way} would be")
            outcome = (
                "first derivatives by reverse mode"
                if plan.in_reverse
                else _described(plan.channels)
            )
            outcome += self._remark()

        # Views, so that constants which were made from the points do not count as captured points.
        points = [x[...] for x in tensors[: len(self.variables)]]
        inputs = Inputs(points, len(self.axes), almost_everywhere=True)
        inputs.accept = accept
        results = dict(zip(outputs, run(network, inputs, (), lambda jets: jets), strict=True))
        is_blind = all(node in jets and self._is_blind(call) for node, call in self.calls.items())
        given = [*points, *tensors[len(points) :]]
        return results, outcome, trace_of([jets[y] for y in outputs], given) if is_blind else None

    def _is_blind(self, call: Call | Gradient) -> bool:
        """Whether a call's rule is sure not to look at the numbers in a constant."""
        constants = [p for p in call.parents if p not in self.calls and p not in self.variables]
        is_known = isinstance(call, Call) and call.effect.name.strip("_") in _BLIND
        return all(is_known and p.layout.dtype.is_floating_point for p in constants)

    def _replay(self, jets: dict[Node, Jet]) -> dict[Node, Jet]:
        own = jets[self.variables[0]].call

        def value(parent: Node) -> Tensor:
            if parent in jets and (parent.layout.requires_grad or not node.layout.requires_grad):
                return jets[parent]
            if parent.value is None:
                raise LookupError("it follows a call that jets refused")
            if not (isinstance(call, Call) and call.effect.copies and parent is call.parents[0]):
                return parent.value
            shape, _, dtype, *_ = parent.layout  # only a jet can take a jet's values
            if shape[: len(self.axes)] != self.axes:
                return constant(own, parent.value)
            return Jet.of(own, own.placed(parent.value, leading(own.counts, len(shape))), dtype)

        for node in sorted(self.calls, key=by_age):
            call = self.calls[node]
            try:
                jets[node] = (
                    _called(call, value) if isinstance(call, Call) else _on_jets(call, value)
                )
            except Exception:
                if node in self.required:
                    raise
        return jets

    def _outputs(self, jets: Container[Node], targets: set[Node], has_graph: bool) -> list[Node]:
        """The nodes to return: those that the rest needs, and the network's value if it is held."""
        wanted = set(targets)
        for node in self.needed:
            if node not in jets and node.call is not None and node.value is None:
                wanted.update(node.call.parents)
        for call in self.gradients:
            if call.order == 1 and call.create_graph:
                wanted.update(y for y, _ in call.terms if y.handle() is not None)
        outputs = set()
        for node in wanted:
            if node in jets and node.value is None and (has_graph or not node.layout.requires_grad):
                # Tensors that the program holds must go on sharing their memory.
                if node.held() not in ([], [node]):
                    while node.base is not None and node.base in jets:
                        node = node.base
                outputs.add(node)
        return sorted(outputs, key=by_age)

    def _remark(self) -> str:
        names = {call.effect.name for call in self.required.values() if isinstance(call, Call)}
        if max(call.order for call in self.gradients) < 2 or names.isdisjoint(_PIECEWISE_LINEAR):
            return ""
        return f"; the second derivatives of {min(names & _PIECEWISE_LINEAR).rstrip('_')} vanish"

    def note(self, on_jets: bool, detail: str) -> None:
        verdicts.note(self.variables[0].layout.shape, None if on_jets else detail)
        for call in self.gradients:
            call.site.note(on_jets, detail)


def keep(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _MOST_KEPT:
        table.clear()
    table[key] = value


@functools.lru_cache(64)
def _described(channels: Channels) -> str:
    operators = ", ".join(map(describe, channels.basis.values()))
    return (
        f"{len(channels.basis)} channels for {textwrap.shorten(operators, 120, placeholder=' …')}"
    )


def _called(call: Call, value: Callable[[Node], Any]) -> Any:
    result = call.run(value)
    if call.effect.name not in _STRAIGHT_AT_ZERO:
        return result
    with torch.enable_grad():
        zero = torch.zeros((), dtype=torch.float64, device="cpu", requires_grad=True)
        (slope,) = torch.autograd.grad(call.run(lambda _: zero), zero)
    return pointwise(call.effect.name, _straight, value(call.parents[0]), result, slope.item())


def _straight(z: Value, result: Value, slope: Value) -> Value:
    return select(equal(z, 0), slope * z, result)


def _on_jets(call: Gradient, value: Callable[[Node], Any]) -> Any:
    outputs, seeds = [], []
    for output, seed in call.terms:
        if output in call.between or output is call.points:
            y, v = value(output), None if seed is None else value(seed)
            is_per_point = output.layout.shape[: len(call.axes)] == call.axes
            if seed and is_per_point and (weights := _shared_weights(seed, len(call.axes))):
                # As a sum of columns, the planner can see which ones matter.
                columns = y.reshape(*call.axes, -1)
                y, v = sum(weight * columns[..., j] for j, weight in weights), None
            outputs.append(y)
            seeds.append(torch.ones_like(y) if v is None else v)
    x = value(call.points)
    return torch.autograd.grad(outputs, x, seeds, create_graph=True, materialize_grads=True)[0]


def _shared_weights(seed: Node, axes: int) -> list[tuple[int, float]]:
    """The few elements of a constant seed that are not zero, if they are the same at all points."""
    if seed.value is None or seed.layout.requires_grad or not seed.value.numel():
        return []
    rows = seed.value.reshape(seed.layout.shape[:axes].numel(), -1)
    weights = [(j, weight) for j, weight in enumerate(rows[0].tolist()) if weight]
    return weights if len(weights) <= 4 and bool((rows == rows[0]).all()) else []
