"""Run a program as array operations, on any framework and device. Correct, and seldom fast."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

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

    An array may be a NumPy scalar. What depends only on those and on constants is computed on the
    host, and goes through `constant` when it meets an array.

    A framework that fuses operations gives `pow2`, the exact 2ᵏ for whole k. Then exp, expm1 and
    tanh share one inline polynomial, which under XLA takes a quarter less time than its own three.
    A tanh alone has nothing to share, and stays the framework's.
    """
    steps, outputs = _steps(program, double, NATIVES)
    if pow2 and any(value.op in ("exp", "expm1") for value, _ in steps):
        steps, outputs = _steps(program, double, NATIVES - {"exp", "expm1", "tanh"})
    operators = {**_OPERATORS, "pow2": pow2}
    number = np.float64 if double else np.float32
    found: dict[Value, Any] = {}

    @functools.cache
    def array(value: Value) -> Any:
        x = constant(float(found[value]))
        return x > 0 if isinstance(found[value], np.bool_) else x

    def operand(value: Value) -> Any:
        return array(value) if isinstance(found[value], np.generic) else found[value]

    def step(value: Value) -> Any:
        if value.op == "constant":
            return number(value.data)
        if value.op == "operand":
            index, component = value.data
            x = arrays[index][component] if program.sizes[index] else arrays[index]
            return number(x) if isinstance(x, np.generic) else x
        name, args = _RENAMED.get(value.op, value.op), [found[arg] for arg in value.args]
        if name == "where" and isinstance(args[0], np.generic):
            return args[1] if args[0] else args[2]
        if name != "pow2" and all(isinstance(x, np.generic) for x in args):
            return (operators.get(name) or getattr(np, name))(*args)
        return (operators.get(name) or getattr(namespace, name))(*map(operand, value.args))

    with np.errstate(all="ignore"):
        for value, dead in steps:
            found[value] = step(value)
            for arg in dead:
                del found[arg]
    shapes = (a.shape[bool(size) :] for a, size in zip(arrays, program.sizes, strict=True))
    shape = namespace.broadcast_shapes(*shapes)
    columns = (namespace.broadcast_to(operand(value), shape) for value in outputs)
    return [
        namespace.stack([next(columns) for _ in result.values]) if result.stacked else next(columns)
        for result in program.results
    ]
