"""Values as nested tuples of literals, so that an expression can be an argument of a recipe."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from sigmatower.program.formula import ORDERS, Formula
from sigmatower.program.values import CONDITIONS, CONDITIONS_TAKEN, Value, in_order, node

#: One (op, positions of its arguments, data) per operation; the last one is the value.
Serial: TypeAlias = tuple[tuple[str, tuple[int, ...], Any], ...]

_ARGUMENTS = {
    op: count
    for count, ops in enumerate(
        [
            "neg abs sqrt round not sin cos pow2 exponent",
            "add mul div copysign less less_equal equal and or by_precision stand_in without",
            "fma select branch",
        ],
        start=1,
    )
    for op in ops.split()
}


def serialise(value: Value) -> Serial:
    position = {item: i for i, item in enumerate(in_order([value]))}
    return tuple((v.op, tuple(position[arg] for arg in v.args), v.data) for v in position)


def deserialise(serial: Sequence[tuple[str, tuple[int, ...], Any]]) -> Value:
    """The value again. The operations may come from a file, so each is checked."""
    values: list[Value] = []
    for op, positions, data in serial:
        args = [values[i] for i in positions if 0 <= i < len(values)]
        taken = CONDITIONS_TAKEN.get(op, 0)
        typed = all((arg.op in CONDITIONS) == (i < taken) for i, arg in enumerate(args))
        if not (typed and len(args) == len(positions) == _argument_count(op, data)):
            raise ValueError(f"operation {len(values)}, {(op, positions, data)}, is malformed")
        values.append(node(op, *args, data=data))
    if not values or values[-1].op in CONDITIONS:
        raise ValueError("an expression must end in a number")
    return values[-1]


def _argument_count(op: str, data: Any) -> int | None:
    """None if there is no such operation with such data."""
    match op, data:
        case "constant", float():
            return 0
        case "operand", (int(index), int(component)) if min(index, component) >= 0:
            return 0
        case "call", (Formula() as function, int(n)) if n in ORDERS:
            return 1 + sum(size or 1 for size in function.parameters)
        case "native", str():
            return 3 if data in ("pow", "scale") else 2
    return _ARGUMENTS.get(op) if data is None or op == "stand_in" else None
