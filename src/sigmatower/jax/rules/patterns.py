"""Functions that arrive in pieces, which would lose their tails or show a kink that they lack.

Each is an identity, so it holds whoever wrote the pieces. It is tried at the function's last piece.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from sigmatower.dictionary import classical
from sigmatower.formulas import mathematical, smooth
from sigmatower.jax.interpreter import Interpreter, rule
from sigmatower.jax.recording import Term
from sigmatower.jax.rules.elementwise import called, number
from sigmatower.jets import functions, graph, reductions
from sigmatower.jets.expressions import still
from sigmatower.jets.graph import Node
from sigmatower.kernels.layout import Shape
from sigmatower.program.values import Value, copysign

#: A number, a name for any term, or (a primitive, *patterns). Two more stand for nodes: "reshaped"
#: is any number of reshapes, and ("sum", a name for the sum, its terms) keeps the reduced axes.
Pattern: TypeAlias = float | str | tuple[Any, ...]
Found: TypeAlias = dict[str, Any]


def _match(it: Interpreter, pattern: Pattern, term: Term, found: Found) -> Found | None:
    if isinstance(pattern, str):
        return found | {pattern: term} if found.get(pattern, term) is term else None
    if not isinstance(pattern, tuple):
        same = isinstance(term, np.ndarray) and number(term) == np.asarray(pattern, term.dtype)
        return found if same else None
    if not isinstance(term, Node):
        return None
    if pattern[0] == "reshaped":
        (source, *others), index = graph.origin(term)
        in_order = not others and np.array_equal(index.ravel(), range(source.width))
        return _match(it, pattern[1], source if in_order else term, found)
    if pattern[0] == "sum":
        return (
            _match(it, pattern[2], term.args[0], found | {pattern[1]: term})
            if term.op == "sum"
            else None
        )
    return _match_all(it, pattern, *it.made.get(term, ("", ())), found)


def _match_all(
    it: Interpreter, pattern: tuple[Any, ...], name: str, terms: Sequence[Term], found: Found
) -> Found | None:
    if (name, len(terms)) != (pattern[0], len(pattern) - 1):
        return None
    for order in [terms, terms[::-1]] if name in ("add", "mul", "max") else [terms]:
        own: Found | None = found
        for part, term in zip(pattern[1:], order, strict=True):
            own = None if own is None else _match(it, part, term, own)
        if own is not None:
            return own
    return None


def _pattern(*pattern: Any) -> Callable[[Callable[..., Any]], None]:
    """Declare `function(interpreter, **what the names stand for)`."""

    def declare(function: Callable[..., Any]) -> None:
        @rule(pattern[0], thin=True)
        def attempt(it: Interpreter, *terms: Term, **_: Any) -> Any:
            found = _match_all(it, pattern, pattern[0], terms, {})
            return None if found is None else function(it, **found)

    return declare


def _of_z(formula: Any) -> Callable[..., Node]:
    return lambda it, z: called(formula, it, z)


_CUBIC = "add", "z", ("mul", 0.044715, ("integer_pow[3]", "z"))
_HALF = math.sqrt(0.5)

_pattern("mul", "z", ("mul", 0.5, ("add", 1, ("tanh", ("mul", math.sqrt(2 / math.pi), _CUBIC)))))(
    _of_z(classical.gelu_tanh)
)
_pattern("mul", ("mul", 0.5, "z"), ("erfc", ("mul", ("neg", "z"), _HALF)))(_of_z(classical.gelu))
_pattern("mul", "z", ("logistic", "z"))(_of_z(classical.silu))
_pattern("log1p", ("exp", "z"))(_of_z(smooth.softplus))


_TAIL = "erfc", ("abs", "z")


@_pattern("select_n", ("gt", "z", 0), _TAIL, ("sub", 2, _TAIL))
def _both_tails(it: Interpreter, z: Node) -> Node:
    """As in `ndtr`."""
    return called(mathematical.erfc, it, functions.negative(z))


def _log_size(z: Value) -> Value:
    return mathematical.log(still(copysign(1, z)) * z)


@_pattern("log", ("abs", "z"))
def _log_abs(it: Interpreter, z: Node) -> Node:
    """Where |z| has its kink, this has a pole."""
    return graph.pointwise(_log_size, z)


def _axes(total: Node) -> Shape:
    return tuple(axis - len(total.shape) for axis in total.data)


def _unshifted(it: Interpreter, z: Node, total: Node) -> Node:
    """Without what was subtracted from all the terms of a sum alike."""
    found = _match(it, ("sub", "z", "shift"), z, {})
    if not found or found["z"].shape != z.shape:
        return z
    alike = np.broadcast_shapes(found["shift"].shape, total.shape) == total.shape
    return it.node(found["z"]) if alike else z


def _lines_up(divisor: Term, total: Node) -> bool:
    return (1,) * (len(total.shape) - len(divisor.shape)) + divisor.shape == total.shape


_TOTAL = "reshaped", ("sum", "total", ("exp", "z"))


@rule("div", thin=True)
def _softmax(it: Interpreter, a: Term, b: Term, **_: Any) -> Node | None:
    found = _match_all(it, ("div", ("exp", "z"), _TOTAL), "div", (a, b), {})
    if not found or not _lines_up(b, total := found["total"]):
        return None
    return reductions.softmax(_unshifted(it, found["z"], total), _axes(total))


@rule("log", thin=True)
def _logsumexp(it: Interpreter, a: Term, **_: Any) -> Node | None:
    if found := _match(it, _TOTAL, a, {}) or _match(it, ("abs", _TOTAL), a, {}):
        return graph.reshape(reductions.logsumexp(found["z"], _axes(found["total"])), a.shape)
    return None


@rule("sub", thin=True)
def _log_softmax(it: Interpreter, a: Term, b: Term, **_: Any) -> Node | None:
    found = _match_all(it, ("sub", "z", ("log", _TOTAL)), "sub", (a, b), {})
    if not found or not _lines_up(b, total := found["total"]):
        return None
    return reductions.log_softmax(_unshifted(it, found["z"], total), _axes(total))


def _mean(name: str, terms: Pattern) -> Pattern:
    return "reshaped", ("div", ("reshaped", ("sum", name, terms)), f"{name}_count")


_SQUARES = _mean("squares", ("square", "z"))


@rule("max", thin=True)
def _variance(it: Interpreter, *terms: Term, **_: Any) -> Node | None:
    """Normalisations hold a variance above 0 against rounding. Taken about the mean, it is so."""
    if found := _match_all(it, ("max", 0, _SQUARES), "max", terms, {}):
        (variance,) = (term for term in terms if isinstance(term, Node))
        return variance if (number(found["squares_count"]) or 0) > 0 else None
    difference = "reshaped", ("sub", _SQUARES, ("square", _mean("total", "z")))
    if not (found := _match_all(it, ("max", 0, difference), "max", terms, {})):
        return None
    (variance,) = (term for term in terms if isinstance(term, Node))
    z, axes = found["z"], _axes(found["total"])
    counts = {
        number(found["squares_count"]),
        number(found["total_count"]),
        reductions.count(z, axes),
    }
    if len(counts) > 1 or axes != _axes(found["squares"]) or variance.width != found["total"].width:
        return None
    centred = functions.subtract(z, reductions.mean(z, axes))
    return graph.reshape(reductions.mean(functions.raised(centred, 2), axes), variance.shape)
