"""`derivatives`, and the usual operators as thin wrappers."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sigmatower.algebra.operators import Terms
from sigmatower.jets import requests
from sigmatower.torch.jet.compiling import differentiated, remembered, run, shaped
from sigmatower.torch.jet.running import Inputs, Network, each
from sigmatower.torch.jet.tensor import Jet

# Each result of a chain has steps of its own, so more than this many leave it as one array.
_MOST_RESULTS = 16


def derivatives(
    net: Network,
    x: Tensor | Sequence[Tensor],
    operators: Iterable[Any] | Mapping[Any, Any],
    *,
    point_axes: int | None = None,
    almost_everywhere: bool = False,
) -> Any:
    """Apply each operator to `net` at the points `x`, in one forward pass.

    `x` is (..., D), or (points,), or a tuple of such tensors that `net` takes as its arguments.
    With `point_axes`, only that many leading axes number the points. `net` must treat points
    independently. A list of operators gives a tuple, and a dict gives a dict.

    Each result is shaped like `net(x)`, and backpropagates to the weights and to x. An activation
    with a kink is refused at the orders that it lacks, unless `almost_everywhere` is true.

    >>> import sigmatower as st
    >>> dt, dx = st.partials(2)
    >>> tx = torch.tensor([[2.0, 3.0]])
    >>> derivatives(lambda tx: tx * tx * tx, tx, [1, dt - dx**2])
    (tensor([[ 8., 27.]]), tensor([[ 12., -18.]]))
    """
    return applied(net, Inputs(x, point_axes, almost_everywhere), operators)


def applied(net: Network, inputs: Inputs, operators: Any) -> Any:
    requested = [operator.frozen for operator in requests.checked(operators, inputs.dimension)]

    def apply(operator: Any, y: Tensor) -> Any:
        total = None
        for factors, polynomial in operator or [((), ())]:
            term = differentiated(y, polynomial, inputs)
            for factor in factors:
                term = term * factor.reshape(())
            total = term if total is None else total + term
        return total

    polynomials = tuple([terms for operator in requested for _, terms in operator])
    if len(requested) > _MOST_RESULTS and all(len(o) == 1 and not o[0][0] for o in requested):
        columns: dict[int, Sequence[Tensor]] = {}

        def column(k: int, stack: Tensor) -> Tensor:
            if id(stack) not in columns:
                columns[id(stack)] = stack.unbind(-1)
            return columns[id(stack)][k].clone(memory_format=torch.contiguous_format)

        stacks = _stacked(net, inputs, polynomials, lambda stack: stack)
        found = [each(functools.partial(column, k), stacks) for k in range(len(requested))]
    else:

        def results(output: Any) -> list[Any]:
            return [each(functools.partial(apply, operator), output) for operator in requested]

        found = run(net, inputs, polynomials, results)
    named = type(operators) is not list and isinstance(operators, Mapping)
    return dict(zip(operators, found, strict=True)) if named else tuple(found)


def _stacked(
    net: Network, inputs: Inputs, polynomials: tuple[Terms, ...], finish: Callable[[Tensor], Any]
) -> Any:
    """`finish` of each output's derivatives, which lie along a new last axis."""

    def results(output: Any) -> Any:
        return each(lambda y: finish(differentiated(y, polynomials, inputs, stacked=True)), output)

    return run(net, inputs, polynomials, results)


def gradient(
    net: Network,
    x: Tensor | Sequence[Tensor],
    *,
    point_axes: int | None = None,
    almost_everywhere: bool = False,
) -> Any:
    """Of a network with one output per point, in the shape of x."""
    inputs = Inputs(x, point_axes, almost_everywhere)

    def finish(slopes: Tensor) -> Any:
        if math.prod(slopes.shape) != math.prod(inputs.counts) * inputs.dimension:
            raise ValueError(
                f"gradient needs one output per point, got shape {tuple(slopes.shape[:-1])}; use "
                "jacobian for several, or point_axes if one point spans several axes of x"
            )
        if not inputs.several:
            return shaped(slopes, inputs, 0)
        pieces = enumerate(slopes.split(inputs.widths, -1))
        return tuple([shaped(piece, inputs, place) for place, piece in pieces])

    return _stacked(net, inputs, remembered(requests.first_partials, inputs.dimension), finish)


def jacobian(
    net: Network,
    x: Tensor | Sequence[Tensor],
    *,
    point_axes: int | None = None,
    almost_everywhere: bool = False,
) -> Any:
    """Of shape (*net(x).shape, D)."""
    inputs = Inputs(x, point_axes, almost_everywhere)
    return _stacked(
        net, inputs, remembered(requests.first_partials, inputs.dimension), lambda slopes: slopes
    )


def divergence(
    net: Network,
    x: Tensor | Sequence[Tensor],
    *,
    point_axes: int | None = None,
    almost_everywhere: bool = False,
) -> Any:
    """Over the last axis of the output, which has D entries, or over the axes of one point of x."""
    inputs = Inputs(x, point_axes, almost_everywhere)

    def finish(slopes: Tensor) -> Tensor:
        shape, own = slopes.shape[:-1], inputs.xs[0].shape[len(inputs.counts) :]
        spans = len(inputs.xs) == 1 and len(shape) >= len(inputs.counts) + len(own)
        rank = len(own) if spans and shape[len(shape) - len(own) :] == own else 1
        if type(slopes) is Jet and slopes.points.touches(range(-1 - rank, -1)):
            rank = len(shape)
        if rank >= len(shape) or math.prod(shape[len(shape) - rank :]) != inputs.dimension:
            raise ValueError(
                f"divergence needs {inputs.dimension} outputs per point, one per input column, on "
                f"the last axis; got shape {tuple(shape)}"
            )
        square = slopes.reshape(*shape[: len(shape) - rank], inputs.dimension, inputs.dimension)
        return square.diagonal(0, -2, -1).sum(-1)

    return _stacked(net, inputs, remembered(requests.first_partials, inputs.dimension), finish)


def hessian(
    net: Network,
    x: Tensor | Sequence[Tensor],
    *,
    point_axes: int | None = None,
    almost_everywhere: bool = False,
) -> Any:
    """Of shape (*net(x).shape, D, D)."""
    inputs = Inputs(x, point_axes, almost_everywhere)
    square = inputs.dimension, inputs.dimension
    polynomials = remembered(requests.second_partials, inputs.dimension)
    return _stacked(net, inputs, polynomials, lambda entries: entries.unflatten(-1, square))


def laplacian(
    net: Network,
    x: Tensor | Sequence[Tensor],
    power: int = 1,
    *,
    point_axes: int | None = None,
    almost_everywhere: bool = False,
) -> Any:
    """Δ to this power (2 is the biharmonic operator), shaped like `net(x)`."""
    inputs = Inputs(x, point_axes, almost_everywhere)
    ((_, terms),) = remembered(requests.laplacian, inputs.dimension, power).frozen
    return run(
        net, inputs, (terms,), functools.partial(each, lambda y: differentiated(y, terms, inputs))
    )
