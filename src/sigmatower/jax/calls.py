"""A call for derivatives is one primitive, which holds the function's jaxpr.

So `vmap` adds points to the call instead of batching its kernels, and an enclosing call sees the
function itself. Every other transformation acts on the chains that the call comes down to.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching

import sigmatower.jax.rules  # noqa: F401
from sigmatower.algebra.operators import Terms
from sigmatower.backends.jax.primitives import Arrays, primitive, varying_alike
from sigmatower.jax.interpreter import Interpreter, rule, widened
from sigmatower.jax.recording import Rows, Term, is_float, known
from sigmatower.jets import graph, nesting, requests
from sigmatower.jets.explanation import Explanation, explained
from sigmatower.jets.graph import Node


@dataclass(eq=False, repr=False)
class Call:
    #: Of (one point, *whatever the function closes over that is not known now).
    jaxpr: Any
    polynomials: tuple[Terms, ...]
    strict: bool

    def __repr__(self) -> str:
        return f"{len(self.polynomials)} operators"


def traced(
    f: Callable[[jax.Array], Any], x: jax.Array, polynomials: Sequence[Terms], strict: bool
) -> tuple[Call, list[Any], Any]:
    """The call, its operands, and the tree of its results."""
    (point,) = jax.make_jaxpr(lambda x: x.sum(range(x.ndim - 1)))(x).out_avals
    closed, shapes = jax.make_jaxpr(f, return_shape=True)(point)
    for aval in closed.out_avals:
        if not is_float(aval.dtype):
            raise TypeError(f"f must return real floating-point arrays, got one of {aval.dtype}")
    constants = [*map(known, closed.consts)]
    operands = [c for c in constants if not isinstance(c, np.ndarray)]
    return (
        Call(_Closed(closed, constants), tuple(polynomials), strict),
        [x, *operands],
        jax.tree.structure(shapes),
    )


class _Closed:
    """A jaxpr that keeps the constants that are known, and takes the others after its point."""

    def __init__(self, closed: Any, constants: Sequence[Term]) -> None:
        jaxpr = closed.jaxpr
        held = {
            v: c
            for v, c in zip(jaxpr.constvars, constants, strict=True)
            if isinstance(c, np.ndarray)
        }
        self.constvars, self.consts = [*held], [*held.values()]
        self.invars = [*jaxpr.invars, *(v for v in jaxpr.constvars if v not in held)]
        self.eqns, self.outvars = jaxpr.eqns, jaxpr.outvars


def _differentiated(
    it: Interpreter, call: Call, points: Sequence[Node], others: Sequence[Sequence[Term]]
) -> list[list[Node]]:
    """For each of these points, each output's derivatives along a new last axis."""
    first, order = it.variables, max((len(m) for p in call.polynomials for m, _ in p), default=0)
    it.variables += call.jaxpr.invars[0].aval.size
    polynomials, found = requests.shifted(call.polynomials, first), []
    for point, terms in zip(points, others, strict=True):
        x = graph.variable(point, first)
        with it.setting(order=it.order + order, stepping=False):
            outputs = it.evaluate(call.jaxpr, [x, *terms])
        nodes = (
            it.node(widened(y, atom.aval.shape))
            for y, atom in zip(outputs, call.jaxpr.outvars, strict=True)
        )
        results = tuple(
            nesting.differentiate(it.with_rows(y), polynomials, call.strict) for y in nodes
        )
        found.append([*nesting.identified(results, (x,))] if first else [*results])
    return found


def _recorded(operands: Arrays, call: Call, per_point: Sequence[bool]) -> tuple[Interpreter, Any]:
    lead = operands[0].shape[:-1]
    x, *others = (
        Rows(array.reshape(math.prod(lead), *array.shape[len(lead) :])) if own else known(array)
        for array, own in zip(operands, per_point, strict=True)
    )
    it = Interpreter(x.array)  # type: ignore[union-attr]
    (roots,) = _differentiated(it, call, [it.points], [others])
    return it, it.plan(tuple(roots))


def _results(*operands: jax.Array, call: Call, per_point: tuple[bool, ...]) -> Arrays:
    """An operand that is `per_point` starts with the same axes of points as the first."""
    it, plan = _recorded(operands, call, per_point)
    front, count = operands[0].shape[:-1], len(call.polynomials)
    results = [
        y.reshape(*front, *atom.aval.shape, count).astype(atom.aval.dtype)
        for y, atom in zip(it.run(plan), call.jaxpr.outvars, strict=True)
    ]
    return varying_alike([*results, *operands])[: len(results)]


def _outline(*operands: jax.Array, call: Call, per_point: tuple[bool, ...]) -> Arrays:
    each = varying_alike(operands)[0].sum(-1)
    shapes = ((*atom.aval.shape, len(call.polynomials)) for atom in call.jaxpr.outvars)
    return [
        each.astype(atom.aval.dtype).reshape(*each.shape, *[1] * len(shape))
        + jnp.zeros((*[1] * each.ndim, *shape), atom.aval.dtype)
        for atom, shape in zip(call.jaxpr.outvars, shapes, strict=True)
    ]


derivatives_p = primitive("derivatives", _results, _outline)
derivatives_p.def_impl(_results)  # no two calls are equal, so compiling one would never pay


def run(call: Call, operands: Arrays) -> Arrays:
    """Each output's derivatives, of shape (*points, *output, operators)."""
    results: Arrays = derivatives_p.bind(*operands, call=call, per_point=_only_x(operands))
    return results


def explanation(call: Call, operands: Arrays) -> Explanation:
    found = []

    def record(*operands: jax.Array) -> None:
        it, plan = _recorded(operands, call, _only_x(operands))
        it.run(plan)
        found.append(explained(plan, it.ran, it.names))

    jax.eval_shape(record, *operands)
    return found[0]


def _only_x(operands: Arrays) -> tuple[bool, ...]:
    return (True, *[False] * (len(operands) - 1))


def _vmap(
    operands: Arrays, axes: Sequence[int | None], *, call: Call, per_point: tuple[bool, ...]
) -> Any:
    """The new axis is more points, unless it runs over weights that several points share."""
    new = tuple(own or axis is not None for own, axis in zip(per_point, axes, strict=True))
    if new != per_point and (operands[0].ndim > 2 or axes[0] is None):
        function = functools.partial(_results, call=call, per_point=per_point)
        results = jax.vmap(function, tuple(axes))(*operands)
    else:
        chosen = [i for i, own in enumerate(new) if own]
        fronted = jax.vmap(lambda *xs: xs, tuple(axes[i] for i in chosen))(
            *(operands[i] for i in chosen)
        )
        given = dict(enumerate(operands)) | dict(zip(chosen, fronted, strict=True))
        results = derivatives_p.bind(*given.values(), call=call, per_point=new)
    return results, [0] * len(results)


batching.primitive_batchers[derivatives_p] = _vmap


@rule(derivatives_p.name)
def _nested(it: Interpreter, *terms: Term, call: Call, per_point: tuple[bool, ...]) -> list[Node]:
    lead = terms[0].shape[:-1]
    avals = it.inputs
    points = [
        [
            it.call(lambda x, i=index: x[i], [term], [aval])[0] if own and lead else term
            for term, aval, own in zip(terms, avals, per_point, strict=True)
        ]
        for index in np.ndindex(lead)
    ]
    found = _differentiated(
        it,
        call,
        [it.with_rows(it.node(widened(own[0], terms[0].shape[-1:]))) for own in points],
        [own[1:] for own in points],
    )
    return [
        graph.reshape(graph.concatenate(each, 0), aval.shape)
        for each, aval in zip(zip(*found, strict=True), it.outputs, strict=True)
    ]
