"""JAX's own functions that arrive as one call, and have a better form than their parts.

A name proves nothing, since a user may choose it and a transformation keeps it. So a call counts
only if its jaxpr is the very one that the function gives for such arguments.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params
from jax.scipy import special

import sigmatower.jax.rules.control  # noqa: F401  (its rules come after these)
from sigmatower.core.registry import get_activation
from sigmatower.dictionary import classical, nqs, piecewise
from sigmatower.formulas import mathematical, smooth
from sigmatower.jax.interpreter import Interpreter, Rule, name_of, rule
from sigmatower.jax.recording import Rows, Term
from sigmatower.jax.rules.elementwise import called, number
from sigmatower.jets import functions, graph, matrices
from sigmatower.jets.graph import Node
from sigmatower.program.formula import Formula


def _with_alpha(name: str) -> Rule:
    """ELU is smoother where α is 1."""

    def apply(it: Interpreter, z: Term, alpha: Term | None = None) -> Node | None:
        if (value := 1.0 if alpha is None else number(alpha)) is None:
            return None if name == "celu" else called(piecewise.elu, it, z, alpha)  # type: ignore[arg-type]
        formula = get_activation(name, alpha=value).formula
        assert formula is not None
        return called(formula, it, z, graph.constant(value, it.node(z).dtype))

    return apply


def _leaky_relu(it: Interpreter, z: Term, slope: Term | None = None) -> Node:
    default = graph.constant(0.01, it.node(z).dtype)
    return called(piecewise.leaky_relu, it, z, default if slope is None else slope)


def _logaddexp(it: Interpreter, a: Term, b: Term) -> Node:
    for z, other in (a, b), (b, a):
        if number(other) == 0:
            return called(smooth.softplus, it, z)
    return graph.pointwise(functions.logaddexp, it.node(a), it.node(b))


def _of_value(it: Interpreter, function: Callable[..., Any], matrix: Node) -> list[Node]:
    """The results of a function of a matrix's value, as constants."""
    value: Any = it.value(it.with_rows(matrix), matrix.dtype)
    results = jax.vmap(function)(jax.lax.stop_gradient(value.array))
    return [it.node(Rows(array)) for array in results]


def _inverse(it: Interpreter, matrix: Node) -> Node:
    return _of_value(it, lambda a: [jnp.linalg.inv(a)], matrix)[0]


def _slogdet(it: Interpreter, matrix: Node) -> list[Node]:
    sign, value, inverse = _of_value(
        it, lambda a: [*jnp.linalg.slogdet(a), jnp.linalg.inv(a)], matrix
    )
    return [sign, matrices.log_determinant(matrix, inverse, value)]


def _det(it: Interpreter, matrix: Node) -> Node:
    if matrix.shape[-1] <= matrices.LARGEST_EXPANSION:
        return matrices.determinant(matrix)
    sign, logarithm = _slogdet(it, matrix)
    return functions.multiply(sign, called(mathematical.exp, it, logarithm))


def _solve(it: Interpreter, a: Term, b: Term) -> Node | None:
    matrix, right = it.node(a), it.node(b)
    if len(right.shape) == 1:
        column = graph.reshape(right, (*right.shape, 1))
        return graph.take(matrices.solve(matrix, _inverse(it, matrix), column), (..., 0))
    # Under vmap, a batch of vectors can look like a matrix.
    if len(right.shape) == len(matrix.shape):
        return matrices.solve(matrix, _inverse(it, matrix), right)
    return None


def _hard_tanh(it: Interpreter, z: Node) -> Node:
    return called(piecewise.hardtanh, it, z, *(graph.constant(end, z.dtype) for end in (-1, 1)))


def _formula(formula: Formula) -> Rule:
    return functools.partial(called, formula)


_FUNCTIONS: dict[str, tuple[Callable[..., Any], Rule]] = {
    "relu": (jax.nn.relu, _formula(classical.relu)),
    "relu6": (jax.nn.relu6, _formula(piecewise.relu6)),
    "silu": (jax.nn.silu, _formula(classical.silu)),
    "mish": (jax.nn.mish, _formula(nqs.mish)),
    "log_sigmoid": (jax.nn.log_sigmoid, _formula(smooth.logsigmoid)),
    "selu": (jax.nn.selu, _formula(piecewise.selu)),
    "soft_sign": (jax.nn.soft_sign, _formula(piecewise.softsign)),
    "logit": (special.logit, _formula(mathematical.logit)),
    "sinc": (jnp.sinc, _formula(mathematical.sinc)),
    "hard_tanh": (jax.nn.hard_tanh, _hard_tanh),
    "elu": (jax.nn.elu, _with_alpha("elu")),
    "celu": (jax.nn.celu, _with_alpha("celu")),
    "leaky_relu": (jax.nn.leaky_relu, _leaky_relu),
    "logaddexp": (jnp.logaddexp, _logaddexp),
    "hypot": (jnp.hypot, lambda it, a, b: functions.hypot(it.node(a), it.node(b))),
    "slogdet": (jnp.linalg.slogdet, _slogdet),
    "det": (jnp.linalg.det, _det),
    "solve": (jnp.linalg.solve, _solve),
}
# These have a custom_jvp only to save work, and `patterns` knows their parts.
_PLAIN: dict[str, Any] = {"_softmax": jax.nn.softmax, "_logsumexp_impl": jax.nn.logsumexp}


def _body(params: dict[str, Any]) -> Any:
    return params["jaxpr" if "jaxpr" in params else "call_jaxpr"]


def _bodies(jaxpr: Any, name: str) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if name_of(equation) == name:
            yield _body(equation.params)
        for inner in jaxprs_in_params(equation.params):
            yield from _bodies(inner, name)


@functools.lru_cache(256)
def _texts(name: str, batches: int, *avals: Any) -> set[str]:
    """The function's jaxprs, with this many leading axes of its arguments under `vmap`."""
    function = _FUNCTIONS[name][0]
    for _ in range(batches):
        function = jax.vmap(function, [0 if aval.ndim else None for aval in avals])
    try:
        jaxpr = jax.make_jaxpr(function)(*avals)
    except (TypeError, ValueError):  # it takes no such arguments
        return set()
    return {*map(str, _bodies(jaxpr, name))}


@rule("jit", "custom_jvp_call")
def _recognised(it: Interpreter, *terms: Term, **params: Any) -> Any:
    name, body = name_of(it.equation), _body(params)
    if name in _FUNCTIONS:
        batches = range(1 + max(aval.ndim for aval in body.in_avals))
        if any(str(body) in _texts(name, count, *body.in_avals) for count in batches):
            return _FUNCTIONS[name][1](it, *terms)
    if name in _PLAIN and len(terms) == 1:
        known = _bodies(jax.make_jaxpr(_PLAIN[name])(jax.ShapeDtypeStruct((2,), "float32")), name)
        if any(
            k.jaxpr.debug_info.func_src_info == body.jaxpr.debug_info.func_src_info for k in known
        ):
            return it.evaluate(body, terms)
    return None
