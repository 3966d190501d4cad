"""Run a network on jets, and its graph on the points."""

import math
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from sigmatower.algebra.channels import channels
from sigmatower.algebra.operators import Terms
from sigmatower.backends.torch.op import is_plain
from sigmatower.backends.torch.steps import is_traced
from sigmatower.jets import graph, nesting, requests
from sigmatower.jets.planning import Plan
from sigmatower.torch.jet import guards
from sigmatower.torch.jet.building import content_of
from sigmatower.torch.jet.call import Call, without_autocast
from sigmatower.torch.jet.points import SUMMED, Placed, before_new_axis, leading, mixing
from sigmatower.torch.jet.tensor import Jet
from sigmatower.torch.jet.traced import TracedCall

Network: TypeAlias = Callable[..., Any]


class Inputs:
    """The points of one call, as the user gave them."""

    def __init__(self, x: Any, point_axes: int | None, almost_everywhere: bool) -> None:
        if torch._C._get_tracing_state():
            raise RuntimeError(
                "derivatives cannot be traced by TorchScript; use torch.export, or "
                "torch.onnx.export without dynamo=False"
            )
        self.several = isinstance(x, tuple | list)
        self.xs: list[Tensor] = list(x) if self.several else [x]
        self.strict = not almost_everywhere
        for item in self.xs or [x]:
            if not isinstance(item, Tensor) or not item.dtype.is_floating_point:
                found = item.dtype if isinstance(item, Tensor) else type(item).__name__
                raise TypeError(
                    f"x must be a floating-point tensor or a tuple of them, got {found}"
                )
        shapes = [item.shape for item in self.xs]
        if point_axes is None:
            point_axes = max(2, *map(len, shapes)) - 1
        elif not isinstance(point_axes, int) or point_axes < 0:
            raise ValueError(f"point_axes must be a whole number ≥ 0, got {point_axes!r}")
        #: The lengths of the axes that number the points.
        self.counts = shapes[0][:point_axes]
        self.widths = [operator.index(math.prod(shape[point_axes:])) for shape in shapes]
        self.dimension = sum(self.widths)
        if not self.dimension or any(
            s[:point_axes] != self.counts or len(s) < point_axes for s in shapes
        ):
            raise ValueError(
                f"x must have shape (points, D), (..., D) or (points,), with the same "
                f"{point_axes} leading axes throughout a tuple; got {[*map(tuple, shapes)]}"
            )
        #: The number of this call's first variable. A nested call's follow those of the outer one.
        self.first = 0
        self.starts: Sequence[Placed] = ()
        #: It sees the call and its plan before that runs, and may raise to refuse it.
        self.accept: Callable[[Call, Plan], object] | None = None

    def shaped(self, slopes: Tensor, place: int) -> Tensor:
        """One number for each variable of one x at each point, as that x has them."""
        if type(slopes) is not Jet:
            return slopes.reshape(self.xs[place].shape)
        start = self.starts[place]
        if slopes.points.rows != start.points.rows:
            raise mixing("the network")
        # The output may have its axes of points in any order.
        return slopes.like(graph.reshape(slopes.node, start.node.shape), start.points)


def each(function: Callable[[Any], Any], output: Any) -> Any:
    """Apply a function to each output of a network that may return several."""
    if isinstance(output, Tensor):
        return function(output)
    if isinstance(output, dict):
        return {key: each(function, item) for key, item in output.items()}
    if isinstance(output, tuple | list):
        return getattr(output, "_make", type(output))([each(function, item) for item in output])
    raise TypeError(f"the network must return tensors made from x, got {type(output).__name__}")


def _leaves(output: Any) -> list[Any]:
    if type(output) is Jet:
        return [output]
    leaves: list[Tensor] = []
    each(leaves.append, output)
    return leaves


def differentiated(y: Any, polynomials: Any, inputs: Inputs, stacked: bool = False) -> Any:
    """One polynomial in the partial derivatives applied to y, or several along a new last axis."""
    polynomials = polynomials if stacked else (polynomials,)
    content = y.content if type(y) is Jet else y
    if isinstance(content, Tensor):
        zeros, factors = torch.zeros_like(content), (dict(p).get((), 0) for p in polynomials)
        found = [content * factor if factor else zeros for factor in factors]
        return torch.stack(found, -1) if stacked else found[0]
    if inputs.first:
        polynomials = requests.shifted(polynomials, inputs.first)
    node, points = nesting.differentiate(content.node, polynomials, y.call.strict), content.points
    if stacked:
        return y.like(node, before_new_axis(points))
    return y.like(graph.reshape(node, content.node.shape))


def run(
    net: Network, inputs: Inputs, polynomials: Sequence[Terms], results: Callable[[Any], Any]
) -> Any:
    """`results` of the network's output, which applies these polynomials, as tensors."""
    if torch.compiler.is_dynamo_compiling():  # it would only trace the bookkeeping
        return torch.compiler.disable(run)(net, inputs, polynomials, results)
    order = channels(polynomials).algebra.order  # a request that is too large is refused here
    xs: list[Any] = []
    for x in inputs.xs:
        if type(x) is Jet and type(x.content) is Placed:
            return _nested(net, inputs, x, order, results)
        xs.append(content_of(x))

    # With no points there is nothing to mix, and the arrays may as well be one point's.
    counts = inputs.counts if math.prod(inputs.counts) else ()
    call = (Call if is_plain(()) or not is_traced() else TracedCall)(xs, counts, inputs.strict)
    call.order, forward_mode = order, torch._C._is_fwd_grad_enabled()
    try:
        torch._C._set_fwd_grad_enabled(True)  # so that a custom Function shows by switching it off
        with without_autocast(call.device), _UNCOMPILED:
            starts = [call.placed(x, leading(call.counts, x.ndim)) for x in xs]
            call.watch(xs)
            found = results(_output(net, call, inputs, starts))
            wanted = []
            for y in _leaves(found):
                if type(y) is Jet and type(content := y.content) is Placed:
                    if content.points.rows:
                        raise mixing(call.makers[content.points.rows])
                    wanted.append((content, y.dtype))
            values = iter(call.results(wanted, inputs.accept))
    finally:
        torch._C._set_fwd_grad_enabled(forward_mode)
        call.is_open = False
        call.restore()
    return each(
        lambda y: (
            y if type(y) is not Jet else next(values) if type(y.content) is Placed else y.content
        ),
        found,
    )


def _output(net: Network, call: Call, inputs: Inputs, starts: Sequence[Placed]) -> Any:
    """The network's output, with a new variable for each element of a point."""
    inputs.first, inputs.starts, arguments = call.variables, starts, []
    for (node, points), x, width in zip(starts, inputs.xs, inputs.widths, strict=True):
        placed = Placed(graph.variable(node, call.variables, width), points)
        arguments.append(Jet.of(call, placed, x.dtype))
        call.arguments[id(arguments[-1])] = placed.node
        call.variables += width
    try:
        output = net(*arguments)
    except AttributeError as error:
        names = {type(x).__name__ for x in inputs.xs} - {"Tensor", "Parameter", "Jet"}
        if names and type(error.obj) is Jet:
            raise TypeError(
                f"the network uses {error.name!r} of x's class {names.pop()}, but inside "
                "derivatives it gets a tensor with no such attribute; index the columns instead"
            ) from error
        raise
    finally:
        for argument in arguments:
            del call.arguments[id(argument)]

    leaves = _leaves(output)
    for leaf in leaves:
        if type(leaf) is Jet and leaf.call is not call:
            raise RuntimeError("the network returned a value from another call to derivatives")
        if isinstance(content := content_of(leaf), Tensor):
            call.check_closure(content)
        elif content.points.rows == SUMMED:
            raise mixing("sum")
    if call.restore():
        raise guards.plain_target("an in-place update")
    if leaves and Jet not in map(type, leaves):
        raise RuntimeError(
            "the network returns nothing that is made from its argument, so every derivative would "
            "be zero; use the argument and not the outer x, and remove the detach() if it has one"
        )
    return output


def _nested(
    net: Network, inputs: Inputs, outer: Jet, order: int, results: Callable[[Any], Any]
) -> Any:
    """Inside the network of another call. The results are jets of that call."""
    call, starts = outer.call, []
    for x in inputs.xs:
        points = outer.points.on(own.axis + outer.ndim - x.ndim for own in outer.points.axes)
        content = x.content if type(x) is Jet else x
        starts.append(call.placed(content, points) if isinstance(content, Tensor) else content)
        if type(x) is Jet and x.call is not call:
            raise guards.two_calls("derivatives")
        if starts[-1].points != points or points.touches(range(len(inputs.counts) - x.ndim, 0)):
            raise mixing("a nested call to derivatives")
    marks, count = call.variables, starts[0].node.width // max(inputs.widths[0], 1)
    if count > 1:
        pairs = zip(starts, inputs.widths, strict=True)
        starts = [Placed(nesting.marked(node, marks, n), at) for (node, at), n in pairs]
        call.variables += count

    def check(y: Any) -> None:
        if (
            count > 1
            and isinstance(c := content_of(y), Placed)
            and nesting.mixes(c.node, marks, count)
        ):
            raise mixing("the network of a nested call")

    pairs = zip(starts, inputs.widths, strict=True)
    before, call.strict, call.order = (
        (call.strict, call.order),
        call.strict and inputs.strict,
        call.order + order,
    )
    try:
        first = call.variables
        output = _output(net, call, inputs, starts)
        each(check, output)
        found = results(output)
    finally:
        call.strict, call.order = before
    own = []
    for start, width in pairs:
        own.append(graph.variable(start.node, first, width))
        first += width
    jets = [y for y in _leaves(found) if type(y) is Jet and type(y.content) is Placed]
    nodes = nesting.identified(tuple(jet.node for jet in jets), tuple(own))
    new = {id(jet): jet.like(node) for jet, node in zip(jets, nodes, strict=True)}
    return each(lambda y: new.get(id(y), y), found)


class _Uncompiled:
    """A compiled module runs as it is written. torch has one such switch for all threads."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._stance: Any = None

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._stance is None and "torch._dynamo" in sys.modules:
                self._stance = torch.compiler.set_stance("force_eager")

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._users -= 1
            if self._stance is not None and not self._users:
                self._stance.__exit__(None, None, None)
                self._stance = None


_UNCOMPILED = _Uncompiled()
