"""Any other primitive, and any `custom_jvp`, by JAX's own derivatives of it.

With z₀ the value of z and δ = z - z₀, f(z) is Σ Dᵏf(z₀)[δ, …, δ]/k! up to the order that is wanted.
Nested `jax.jvp` writes that polynomial. All that depends on z₀ alone is left to JAX, and what is
done to δ is products and linear maps.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sigmatower.backends.jax.primitives import in_only
from sigmatower.jax.interpreter import Interpreter, bound, rule
from sigmatower.jax.recording import Rows, Term, is_float
from sigmatower.jets import functions, graph, kinks
from sigmatower.jets.graph import Node
from sigmatower.program.values import ZERO, Value, stand_in

# The highest order that is free of Dirac terms, for those that are not smooth.
_KINKS = dict.fromkeys(["floor", "ceil", "round", "rem"], 0)
_KINKS |= dict.fromkeys(["sort", "top_k", "approx_top_k", "cummax", "cummin"], 1)
_KINKS |= dict.fromkeys(["scatter-max", "scatter-min", "scatter_max", "scatter_min"], 1)


@rule("", dtypes=True)
def _general(it: Interpreter, *terms: Term, **params: Any) -> list[Term]:
    nodes = [term for term in terms if isinstance(term, Node)]
    places = [i for i, term in enumerate(terms) if isinstance(term, Node) and term.variables]
    dtypes = [aval.dtype for aval in it.outputs]
    if places and any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
        raise it.refusal("its result is complex; keep real and imaginary parts in separate arrays")
    results: Sequence[Term]
    if not places or not any(map(is_float, dtypes)):
        results = it.at_each_point(it.bind, it.values(terms))
    elif not it.stepping:
        results = _expanded(it, terms, places)
    elif "call_jaxpr" in params:
        results = it.evaluate(params["call_jaxpr"], terms)
    else:
        results = _linear(it, terms, places)
    found = [kinks.mixed(kink) for node in nodes for kink in node.kinks]
    if (order := _KINKS.get(it.equation.primitive.name)) is not None and not it.stepping:
        found += functions.kink(it.located(), order, *nodes)
    return [
        graph.with_kinks(it.node(y), kinks.merged(found)) if found and is_float(dtype) else y
        for y, dtype in zip(results, dtypes, strict=True)
    ]


def _step(z: Value, value: Value) -> Value:
    return stand_in(ZERO, z - value)


def _expanded(it: Interpreter, terms: Sequence[Term], places: Sequence[int]) -> list[Term]:
    avals, bind = it.inputs, bound(it.equation)

    def polynomial(*arrays: jax.Array) -> list[jax.Array]:
        at, steps = [arrays[i] for i in places], [*arrays[len(avals) :]]
        function: Callable[..., Any] = in_only(bind, arrays[: len(avals)], places)
        total = function(*at)
        for k in range(1, it.order + 1):
            function = functools.partial(lambda f, *z: jax.jvp(f, [*z], steps)[1], function)
            pairs = zip(total, function(*at), strict=True)
            total = [y + dy / math.factorial(k) if is_float(y.dtype) else y for y, dy in pairs]
        return list(total)

    try:
        jaxpr = jax.make_jaxpr(polynomial)(*avals, *(avals[i] for i in places))
    except (NotImplementedError, ValueError) as error:
        raise it.refusal(f"JAX cannot differentiate it {it.order} times ({error})") from error
    values = it.values(terms)
    steps = [graph.pointwise(_step, it.node(terms[i]), it.node(values[i])) for i in places]
    with it.setting(stepping=True):
        return it.evaluate(jaxpr, [*values, *steps])


def _linear(it: Interpreter, terms: Sequence[Term], places: Sequence[int]) -> list[Node]:
    """JAX applies the primitive to each channel of each point."""
    bind, shapes = bound(it.equation), [aval.shape for aval in it.outputs]
    avals = it.inputs
    if len(places) > 1:
        try:
            jax.eval_shape(functools.partial(_transposed, bind, places), *avals)
        except (AssertionError, NotImplementedError, TypeError) as error:
            raise it.refusal("it multiplies two values that depend on the point") from error
    others = it.values([None if i in places else x for i, x in enumerate(terms)])  # type: ignore[misc]

    def flat(*arrays: Any) -> list[jax.Array]:
        shaped = (
            x.reshape(aval.shape).astype(aval.dtype) if i in places else x
            for i, (x, aval) in enumerate(zip(arrays, avals, strict=True))
        )
        return [jnp.concatenate([y.ravel() for y in bind(*shaped)]).astype(arrays[places[0]].dtype)]

    def apply(*stacks: jax.Array) -> jax.Array:
        if stacks[0].ndim > 2:
            return jax.vmap(apply)(*stacks)
        given = dict(enumerate(others)) | dict(zip(places, map(Rows, stacks), strict=True))
        return it.at_each_point(flat, [*given.values()])[0].array

    it.names.append(it.equation.primitive.name)
    sizes = [*map(math.prod, shapes)]
    whole = it.foreign(apply, [it.with_rows(it.node(terms[i])) for i in places], (sum(sizes),), 0)
    return [
        graph.reshape(graph.take(whole, slice(sum(sizes[:i]), sum(sizes[: i + 1]))), shape)
        for i, shape in enumerate(shapes)
    ]


def _transposed(bind: Callable[..., Any], places: Sequence[int], *arrays: jax.Array) -> Any:
    function, own = in_only(bind, arrays, places), [arrays[i] for i in places]
    return jax.linear_transpose(function, *own)(function(*own))
