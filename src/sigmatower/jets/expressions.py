"""What the graph needs to know of a pointwise node's expression."""

import functools
from collections.abc import Collection, Sequence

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


def degrees(expression: Value, moving: Collection[Value]) -> set[int]:
    """Those of its terms in the moving operands, where 2 stands for anything that is not affine."""
    found: dict[Value, set[int]] = {}
    for value in in_order([expression]):
        args = [found[arg] for arg in value.args]
        if all(arg == {0} for arg in args):
            found[value] = {int(value in moving)}
        elif value.op in ("mul", "fma"):
            found[value] = {min(a + b, 2) for a in args[0] for b in args[1]}.union(*args[2:])
        elif value.op in ("add", "neg"):
            found[value] = set().union(*args)
        else:
            found[value] = args[0] if value.op == "div" and args[1] == {0} else {2}
    return found[expression]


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
