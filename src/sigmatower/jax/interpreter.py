"""Run the jaxpr of one point on nodes. What does not depend on the point is left to JAX."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from sigmatower.backends.jax.primitives import varying
from sigmatower.jax.recording import Arrays, Rows, Term, is_float, known
from sigmatower.jets import graph
from sigmatower.jets.graph import Node
from sigmatower.kernels.layout import Shape

#: It gives a term, a list of terms, or None to leave this case to the next rule.
Rule: TypeAlias = Callable[..., Any]

_RULES: dict[str, list[tuple[Rule, bool, bool]]] = {}

source_info_util.register_exclusion(str(Path(__file__).parents[1]))


def rule(*names: str, thin: bool = False, dtypes: bool = False) -> Callable[[Rule], Rule]:
    """Declare `rule(interpreter, *terms, **params)` for these primitives; "" stands for any other.

    A broadcast is only noted, so a term may lack lengths or leading axes, and with `thin` the rule
    takes it so. With `dtypes` it also serves results that are not floats. The last rule to be
    declared is tried first.
    """

    def declare(function: Rule) -> Rule:
        for name in names:
            _RULES.setdefault(name, []).insert(0, (function, thin, dtypes))
        return function

    return declare


def widened(term: Term, shape: Shape) -> Term:
    if term.shape == shape:
        return term
    if isinstance(term, Node):
        return graph.broadcast(term, shape)
    if isinstance(term, Rows):
        return Rows(jax.vmap(lambda x: jnp.broadcast_to(x, shape))(term.array))
    return (np if isinstance(term, np.ndarray) else jnp).broadcast_to(term, shape)  # type: ignore[no-any-return]


class Interpreter(Arrays):
    def __init__(self, points: jax.Array) -> None:
        super().__init__(points)
        #: The variables so far, and the highest order that any call in progress will take.
        self.variables, self.order = 0, 0
        #: Whether the nodes at hand are steps from a point, in a jaxpr that JAX has differentiated.
        self.stepping = False
        #: The primitive and arguments that first made each node, for `rules.patterns`.
        self.made: dict[Node, tuple[str, Sequence[Term]]] = {}
        self._open: list[JaxprEqn] = []

    @property
    def equation(self) -> JaxprEqn:
        return self._open[-1]

    @property
    def inputs(self) -> list[Any]:
        """The types of the operands of the equation at hand."""
        return [atom.aval for atom in self.equation.invars]

    @property
    def outputs(self) -> list[Any]:
        return [var.aval for var in self.equation.outvars]

    def located(self, name: str = "") -> str:
        """The operation at hand, and the innermost line of the user's that led to it."""
        lines = (source_info_util.summarize(each.source_info) for each in reversed(self._open))
        line = next(filter(None, lines), "an unknown line")
        return f"{name or name_of(self.equation)} at {line}"

    def refusal(self, reason: str) -> Exception:
        return NotImplementedError(f"{self.located()} has no rule for derivatives: {reason}")

    @contextlib.contextmanager
    def setting(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        yield
        vars(self).update(before)

    def evaluate(self, closed: Any, terms: Sequence[Term]) -> list[Term]:
        """The results of a jaxpr, with or without constants."""
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        found = dict(zip(jaxpr.constvars, map(known, constants), strict=True))
        found.update(zip(jaxpr.invars, terms, strict=True))

        def read(atom: Any) -> Term:
            if isinstance(atom, Literal):
                return known(atom.val).astype(atom.aval.dtype)  # type: ignore[union-attr, attr-defined]
            return found[atom]

        for equation in _live(jaxpr):
            self._open.append(equation)
            found.update(
                zip(equation.outvars, self._apply([*map(read, equation.invars)]), strict=True)
            )
            self._open.pop()
        return [*map(read, jaxpr.outvars)]

    def call(
        self, function: Callable[..., Any], terms: Sequence[Term], avals: Sequence[Any]
    ) -> Any:
        """The flat results of a function of arrays of these types."""
        return self.evaluate(jax.make_jaxpr(function)(*avals), terms)

    def bind(self, *arrays: Any) -> list[Any]:
        """The equation at hand on arrays."""
        return bound(self.equation)(*arrays)

    def values(self, terms: Sequence[Term]) -> list[Term]:
        """The operands of the equation at hand, with no nodes."""
        return [self.value(x, aval.dtype) for x, aval in zip(terms, self.inputs, strict=True)]

    def _apply(self, thin: list[Term]) -> Sequence[Term]:
        equation = self.equation
        name, avals = equation.primitive.name, self.outputs
        if name == "broadcast_in_dim" and len(thin) == 1:
            return [_lined_up(thin[0], equation)]

        def whole() -> list[Term]:
            return [widened(x, aval.shape) for x, aval in zip(thin, self.inputs, strict=True)]

        if not any(isinstance(term, Node) for term in thin):
            return self._plain(name, whole())
        floats = all(is_float(aval.dtype) for aval in avals)
        for function, takes_thin, dtypes in _RULES.get(name, []) + _RULES[""]:
            if floats or dtypes:
                terms = thin if takes_thin else whole()
                results = function(self, *terms, **equation.params)
                if results is not None:
                    break
        results = results if type(results) is list else [results]
        for i, (result, aval) in enumerate(zip(results, avals, strict=True)):
            if isinstance(result, Node):
                results[i] = graph.cast(result, self.dtype(aval.dtype))
                if not any(result is term for term in terms):
                    self.made.setdefault(result, (_label(equation), terms))
        return results

    def _plain(self, name: str, terms: list[Any]) -> Sequence[Term]:
        if any(isinstance(term, Rows) for term in terms):
            return self.at_each_point(self.bind, terms)
        if self.equation.effects or not all(isinstance(term, np.ndarray) for term in terms):
            return self.bind(*terms)
        if name in ("convert_element_type", "pvary"):
            return [terms[0].astype(self.outputs[0].dtype)]
        return now(self.bind, *terms)


def bound(equation: JaxprEqn, **changes: Any) -> Callable[..., list[Any]]:
    """An equation as a function, perhaps with other parameters."""

    def function(*arrays: Any) -> list[Any]:
        primitive = equation.primitive
        if any(isinstance(x, jax.core.Tracer) for x in arrays):  # a NumPy array has lost its axes
            arrays = tuple(map(varying, arrays, (atom.aval for atom in equation.invars)))
        with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
            results = primitive.bind(
                *arrays, **primitive.get_bind_params(equation.params | changes)
            )
        return list(results) if primitive.multiple_results else [results]

    return function


def now(function: Callable[..., Sequence[Any]], *arrays: Any) -> list[Any]:
    """On NumPy arrays, even under `jit`. Indices must be known for a gather to join a chain."""
    with jax.ensure_compile_time_eval():
        results = function(*arrays)
    return [
        known(x) if isinstance(x, jax.core.Tracer) or not is_float(x.dtype) else np.asarray(x)
        for x in results
    ]


def name_of(equation: JaxprEqn) -> str:
    """That of its primitive, or of the function that it calls."""
    if equation.primitive.name.startswith("custom_") and "call_jaxpr" in equation.params:
        return str(equation.params["call_jaxpr"].jaxpr.debug_info.func_name)
    return str(equation.params.get("name", equation.primitive.name))


def _label(equation: JaxprEqn) -> str:
    name = equation.primitive.name
    return f"{name}[{equation.params['y']}]" if name == "integer_pow" else name


def _lined_up(term: Term, equation: JaxprEqn) -> Term:
    """With the axes of a broadcast's result, and a length of 1 on those that are new."""
    axes = equation.params["broadcast_dimensions"]
    own = dict(zip(reversed(axes), reversed(term.shape), strict=False))
    shape = tuple(own.get(axis, 1) for axis in range(len(equation.params["shape"])))
    if not term.shape:
        return term
    if isinstance(term, Rows):
        return Rows(term.array.reshape(term.array.shape[0], *shape))
    return graph.reshape(term, shape) if isinstance(term, Node) else term.reshape(shape)


def _live(jaxpr: Any) -> list[JaxprEqn]:
    """The equations that a result needs, so that no other is ever refused."""
    needed = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    kept = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(atom for atom in equation.invars if not isinstance(atom, Literal))
            kept.append(equation)
    return kept[::-1]
