"""Run a program as array operations, on any framework and device. Correct, and seldom fast."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from sigmatower.program.formula import lower
from sigmatower.program.programs import Program
from sigmatower.program.values import Value, in_order

#: The functions that torch and jax.numpy both have under these names.
NATIVES = frozenset({"exp", "expm1", "log", "log1p", "atan", "sin", "cos", "tanh", "pow"})

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "fma": lambda a, b, c: a * b + c,
    "div": operator.truediv,
    "neg": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}
_RENAMED = {"select": "where", "branch": "where"}


@functools.lru_cache(256)
def _steps(
    program: Program, double: bool, natives: frozenset[str]
) -> tuple[list[tuple[Value, list[Value]]], list[Value]]:
    """Each operation with the arrays that are dead after it, and the outputs."""
    outputs = lower(program.values, double, natives)
    order = in_order(outputs)
    last_use = {arg: value for value in order for arg in value.args}
    for value in outputs:
        last_use.pop(value, None)
    return [(v, [a for a in set(v.args) if last_use.get(a) is v]) for v in order], outputs


def run(
    program: Program,
    arrays: Sequence[Any],
    double: bool,
    namespace: ModuleType,
    constant: Callable[[float], Any],
    pow2: Callable[[Any], Any] | None = None,
) -> list[Any]:
    """The results in the broadcast shape, before any sum. `arrays` have the working precision.

    A framework that fuses operations gives `pow2`, the exact 2ᵏ for whole k. Then exp, expm1 and
    tanh share one inline polynomial, which under XLA takes a quarter less time than its own three.
    """
    natives = NATIVES - {"exp", "expm1", "tanh"} if pow2 else NATIVES
    steps, outputs = _steps(program, double, natives)
    operators = {**_OPERATORS, "pow2": pow2}
    found: dict[Value, Any] = {}
    for value, dead in steps:
        if value.op == "constant":
            found[value] = constant(value.data)
        elif value.op == "operand":
            index, component = value.data
            found[value] = arrays[index][component] if program.sizes[index] else arrays[index]
        else:
            apply = operators.get(value.op) or getattr(namespace, _RENAMED.get(value.op, value.op))
            found[value] = apply(*(found[arg] for arg in value.args))
        for arg in dead:
            del found[arg]
    shapes = (a.shape[bool(size) :] for a, size in zip(arrays, program.sizes, strict=True))
    shape = namespace.broadcast_shapes(*shapes)
    columns = (namespace.broadcast_to(found[value], shape) for value in outputs)
    return [
        namespace.stack([next(columns) for _ in result.values]) if result.stacked else next(columns)
        for result in program.results
    ]
