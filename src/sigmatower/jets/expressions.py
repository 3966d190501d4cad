"""What the graph needs to know of a pointwise node's expression."""

import functools
from collections.abc import Sequence

from sigmatower.formulas import mathematical, trigonometric
from sigmatower.program.calculus import differentiated
from sigmatower.program.formula import expansion
from sigmatower.program.programs import operands
from sigmatower.program.values import ZERO, Value, in_order, node, stand_in, walk

FIRST, SECOND = operands((0, 0))

# The formulas that have a pole or a border, or that overflow on numbers of ordinary size.
_SINGULAR = {mathematical.exp, trigonometric.tan, trigonometric.sinh, trigonometric.cosh}
_SINGULAR |= {mathematical.expm1, mathematical.log, mathematical.log1p, mathematical.logit}
_SINGULAR |= {mathematical.power, mathematical.asin, mathematical.acos}
_SINGULAR |= {mathematical.acosh, mathematical.atanh}


@functools.lru_cache(1024)
def is_singular(expression: Value) -> bool:
    def inside(value: Value) -> tuple[Value, ...]:
        # A formula that a recipe has made of others is as singular as its parts.
        made = value.op == "call" and value.data[0].key != value.data[0].name
        return (expansion(value),) if made else value.args

    return any(
        value.op in ("sqrt", "div", "select") or (value.op == "call" and value.data[0] in _SINGULAR)
        for value in walk([expression], inside)
    )


@functools.lru_cache(1024)
def active(expression: Value) -> list[int]:
    """The operands that a derivative passes through."""
    return sorted(v.data[0] for v in walk([expression], differentiated) if v.op == "operand")


def still(z: Value) -> Value:
    """z, as a constant to every derivative and gradient."""
    return stand_in(z, ZERO)


def substituted(expression: Value, values: Sequence[Value]) -> Value:
    """With these values in place of its operands."""
    found = dict(zip(operands((0,) * len(values)), values, strict=True))
    for value in in_order([expression]):
        if value not in found:
            args = [found[arg] for arg in value.args]
            # `+` fuses a product into the sum.
            added = value.op == "add" and not any(arg.op == "constant" for arg in args)
            found[value] = args[0] + args[1] if added else node(value.op, *args, data=value.data)
    return found[expression]
