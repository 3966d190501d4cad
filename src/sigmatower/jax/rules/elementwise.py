"""Arithmetic, functions of the dictionary, comparisons and choices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sigmatower.backends.jax.programs import program_p
from sigmatower.dictionary import piecewise, proximal
from sigmatower.formulas import mathematical, smooth
from sigmatower.formulas import trigonometric as circular
from sigmatower.jax.interpreter import Interpreter, rule
from sigmatower.jax.recording import Term, is_float
from sigmatower.jets import expressions, functions, graph
from sigmatower.jets.graph import Node, pointwise
from sigmatower.jets.kinks import Kink
from sigmatower.program.formula import Formula
from sigmatower.program.programs import Program, operands, unstacked
from sigmatower.program.values import Value, equal, in_order, select


def number(term: Term) -> float | None:
    """The value of a term that is known now and the same in every element."""
    if isinstance(term, np.ndarray) and term.size and (term == term.flat[0]).all():
        return float(term.flat[0])
    return None


def of_nodes(name: str, function: Callable[..., Node], dtypes: bool = False) -> None:
    rule(name, thin=True, dtypes=dtypes)(lambda it, *terms, **_: function(*map(it.node, terms)))


def called(formula: Formula, it: Interpreter, *terms: Term, n: int = 0, **_: Any) -> Node:
    name = "" if formula.max_order is None else it.located(formula.name)
    return functions.call(formula, n, *map(it.node, terms), name=name)


for _name, _formula in {
    "abs": piecewise.abs_,
    "acos": mathematical.acos,
    "acosh": mathematical.acosh,
    "asin": mathematical.asin,
    "asinh": mathematical.asinh,
    "atan": proximal.arctan,
    "atanh": mathematical.atanh,
    "cos": circular.cos,
    "cosh": circular.cosh,
    "erf": smooth.erf,
    "erfc": mathematical.erfc,
    "exp": mathematical.exp,
    "expm1": mathematical.expm1,
    "log": mathematical.log,
    "log1p": mathematical.log1p,
    "logistic": smooth.sigmoid,
    "sign": piecewise.sign,
    "sin": circular.sin,
    "sinh": circular.sinh,
    "tan": circular.tan,
    "tanh": smooth.tanh,
}.items():
    rule(_name, thin=True)(functools.partial(called, _formula))

_ARITHMETIC: dict[str, Callable[..., Node]] = {
    "add": functions.add,
    "add_any": functions.add,
    "sub": functions.subtract,
    "mul": functions.multiply,
    "div": functions.divide,
    "neg": functions.negative,
    "square": functools.partial(functions.raised, p=2),
    "sqrt": functools.partial(functions.raised, p=0.5),
    "rsqrt": functools.partial(functions.raised, p=-0.5),
}
for _name, _function in _ARITHMETIC.items():
    of_nodes(_name, _function)

_EXPRESSIONS: dict[str, Callable[..., Value]] = {
    "atan2": functions.atan2,
    "exp2": lambda z: mathematical.exp(math.log(2) * z),
    "log2": lambda z: mathematical.log(z) * (1 / math.log(2)),
    "one_minus_square": lambda z: (1 - z) * (1 + z),
    "stop_gradient": expressions.still,
}
for _name, _expression in _EXPRESSIONS.items():
    of_nodes(_name, functools.partial(pointwise, _expression))

_CONDITIONS: dict[str, Callable[..., Value]] = {
    "eq": equal,
    "ne": lambda a, b: ~equal(a, b),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "is_finite": lambda z: abs(z) < math.inf,
    "and": lambda a, b: (a > 0) & (b > 0),
    "or": lambda a, b: (a > 0) | (b > 0),
    "not": lambda a: ~(a > 0),
}


def _mask(condition: Callable[..., Value]) -> Callable[..., Node]:
    return functools.partial(pointwise, lambda *values: select(condition(*values), 1, 0))


for _name, _expression in _CONDITIONS.items():
    of_nodes(_name, _mask(_expression), dtypes=True)


# A node keeps its precision, and the points alone say how values lie on devices.
@rule(
    "copy", "copy_p", "name", "reduce_precision", "convert_element_type", "real", "conj", thin=True
)
@rule("sharding_constraint", "reshard", "mesh_cast", "pvary", thin=True)
@rule("device_put", "optimization_barrier", thin=True)
def _unchanged(it: Interpreter, *terms: Term, **_: Any) -> list[Term]:
    return [*terms]


@rule("integer_pow", thin=True)
def _integer_pow(it: Interpreter, z: Node, y: int) -> Node:
    return functions.raised(z, y)


@rule("pow", thin=True)
def _pow(it: Interpreter, z: Term, exponent: Term) -> Node:
    p, base = number(exponent), it.node(z)
    if p is not None and functions.is_baked(base, p):
        return functions.raised(base, p)
    return functions.power(base, it.node(exponent))


def _bounded(it: Interpreter, a: Term, b: Term, sign: int) -> Node:
    for z, other in (a, b), (b, a):
        if number(other) == 0:
            return functions.rectified(it.located(), it.node(z), sign, 0.5)
        if number(other) == -sign * math.inf:
            return it.node(z)
    pick = functions.larger if sign > 0 else functions.smaller
    return functions.kinked(it.located(), 1, pick, it.node(a), it.node(b))


rule("max", thin=True)(functools.partial(_bounded, sign=1))
rule("min", thin=True)(functools.partial(_bounded, sign=-1))
rule("clamp", thin=True)(lambda it, low, z, high: _bounded(it, _bounded(it, z, low, 1), high, -1))


def _from(index: Value, place: Value, yes: Value, no: Value) -> Value:
    return select(index >= place, yes, no)


def chosen(it: Interpreter, index: Term, *cases: Term) -> Term:
    """The user gives the condition, so each side is differentiated and there is no kink."""
    if (fixed := number(index)) is not None:
        return cases[int(fixed)]
    which, result, *others = map(it.node, (index, *cases))
    for place, case in enumerate(others, 1):
        result = pointwise(_from, which, graph.constant(place, which.dtype), case, result)
    return result


@rule("select_n", thin=True, dtypes=True)
def _select_n(it: Interpreter, *terms: Term) -> Term | None:
    dtype = it.outputs[0].dtype
    return chosen(it, *terms) if is_float(dtype) or dtype == np.bool else None


@rule(program_p.name)
def _program(it: Interpreter, *terms: Term, program: Program, dtype: Any) -> list[Node]:
    """One of this library's activations or units, or whatever JAX has derived from one."""
    args = [
        graph.take(it.node(term), k) if size else it.node(term)
        for term, size in zip(terms, program.sizes, strict=True)
        for k in range(size or 1)
    ]
    nodes = dict(zip(operands((0,) * len(args)), args, strict=True))

    def kinks(call: Value) -> tuple[Kink, ...]:
        formula, n = call.data
        if formula.max_order is None:
            return ()
        moving = (nodes[value] for value in in_order(call.args[:1]) if value in nodes)
        return functions.kink(it.located(formula.name), formula.max_order - n, *moving)

    def node(value: Value) -> Node:
        if value.op == "call" and nodes.keys() >= set(value.args):
            return called(value.data[0], it, *(nodes[arg] for arg in value.args), n=value.data[1])
        own = (kink for call in in_order([value]) if call.op == "call" for kink in kinks(call))
        return graph.evaluated(value, args, tuple(own))

    results, made = [], map(node, unstacked(program).values)
    for result, aval in zip(program.results, it.outputs, strict=True):
        shape = (1,) * result.stacked + aval.shape[result.stacked :]
        rows = tuple(graph.broadcast(next(made), shape) for _ in result.values)
        results.append(graph.concatenate(rows, 0) if result.stacked else rows[0])
    return results
