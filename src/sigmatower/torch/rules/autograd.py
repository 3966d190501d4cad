"""`torch.autograd.grad` in the network's own arguments, which is a nested derivative."""

import functools
from typing import Any

import torch
from torch import Tensor

from sigmatower.backends.torch.op import is_plain
from sigmatower.jets import functions, graph, nesting
from sigmatower.jets.expressions import still
from sigmatower.torch.jet.building import elementwise, first_jet, pointwise
from sigmatower.torch.jet.points import SUMMED, Placed, mixing
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet

rule = Section(__name__)


@rule(torch.autograd.grad)
def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    is_grads_batched: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    call = first_jet([*outputs, *inputs]).call
    call.unrepeatable()
    if is_grads_batched or any(
        call.arguments.get(id(x)) is not getattr(x, "node", 0) for x in inputs
    ):
        raise RuntimeError(
            "inside derivatives, torch.autograd.grad takes as its inputs only the network's own "
            "arguments, and copies on which requires_grad_() was called; for any other value, nest "
            "a call to gradient or jacobian"
        )
    seeds = (
        grad_outputs if isinstance(grad_outputs, tuple | list) else [grad_outputs] * len(outputs)
    )
    found = []
    for x in inputs:
        terms = [
            _pulled(y, seed, x) for y, seed in zip(outputs, seeds, strict=True) if type(y) is Jet
        ]
        found.append(functools.reduce(torch.add, terms) if terms else torch.zeros_like(x))
    constant = not options.get("create_graph")
    return tuple(
        pointwise("grad", still, y)
        if constant and type(y) is Jet and isinstance(y.content, Placed)
        else y
        for y in found
    )


def _pulled(y: Jet, seed: Any, x: Jet) -> Tensor:
    """Σ seed·∂y/∂x over the elements of y at each point."""
    seed = seed.content if type(seed) is Jet and isinstance(seed.content, Tensor) else seed
    if y.shape.numel() != 1 if seed is None else seed.shape != y.shape:
        raise RuntimeError(f"grad needs grad_outputs of the output's shape, {tuple(y.shape)}")
    if type(seed) is Jet and seed.points.rows == SUMMED:
        raise mixing("sum")
    variables = x.node.data.array.ravel().tolist()
    if (0 if y.points.rows == SUMMED else y.points.rows) != x.points.rows or len(
        set(variables)
    ) < len(variables):
        raise mixing("grad")
    polynomials = tuple((((v,), 1.0),) for v in variables)

    slopes = nesting.differentiate(y.node, polynomials, x.call.strict)
    # Ones must not become factors, or the terms of a Laplacian would not be seen to add up.
    ones = seed is None or (is_plain([seed]) and not seed.requires_grad and bool(seed.eq(1).all()))
    if not ones:
        weights = elementwise("grad", lambda y, s: graph.broadcast(s, y.shape), y, seed).node
        slopes = functions.multiply(slopes, graph.reshape(weights, (*weights.shape, 1)))
    total = graph.reduced(slopes, tuple(range(y.ndim)))
    return x.like(graph.cast(graph.reshape(total, x.node.shape), x.node.dtype))
