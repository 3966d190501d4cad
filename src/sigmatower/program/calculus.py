"""Forward and reverse differentiation of values, which gives values again."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from sigmatower.program.values import (
    ONE,
    ZERO,
    Value,
    as_value,
    branch,
    by_precision,
    copysign,
    equal,
    select,
    stand_in,
    walk,
)

PIECEWISE_CONSTANT = {"less", "less_equal", "equal", "and", "or", "not", "round"}


def tangents(
    values: Sequence[Value], seeds: Mapping[Value, Value], fixed: Collection[Value] = ()
) -> list[Value]:
    """The derivatives of `values` along `seeds`, looking no deeper than those and `fixed`."""
    found = dict(seeds)
    for value in _active(values, seeds, fixed):
        found[value] = tangent(value, [found.get(arg, ZERO) for arg in value.args])
    return [found.get(value, ZERO) for value in values]


def tangent(value: Value, moved: Sequence[Value]) -> Value:
    """The derivative of one operation, given those of its arguments."""
    if value.op in ("select", "branch"):
        # Choosing between whole tangents keeps an overflow in the other branch out.
        return (select if value.op == "select" else branch)(value.args[0], *moved[1:])
    if value.op == "by_precision":
        return moved[0] if moved[0] is moved[1] else by_precision(*moved)
    return sum((_chain(value, i, t) for i, t in enumerate(moved) if t is not ZERO), ZERO)


def cotangents(
    seeds: Iterable[tuple[Value, Value]], inputs: Sequence[Value], careful: bool = False
) -> list[Value]:
    """The gradient in `inputs` of Σ value·seed, with each seed held constant.

    If `careful`, a seed of zero adds nothing, even through a derivative that is infinite or NaN.
    """
    found: dict[Value, Value] = {}
    for value, seed in seeds:
        found[value] = found.get(value, ZERO) + seed
    order = _active(list(found), set(inputs))
    active = {*order, *inputs}
    for value in reversed(order):
        if (seed := found.get(value, ZERO)) is not ZERO:
            for i, arg in enumerate(value.args):
                if arg in active:
                    term = _chain(value, i, seed)
                    if careful and term is not seed and term is not ZERO:
                        term = select(equal(seed, 0) & ~equal(term, term), 0, term)
                    found[arg] = found.get(arg, ZERO) + term
    return [found.get(value, ZERO) for value in inputs]


def differentiated(value: Value) -> Sequence[Value]:
    """The arguments that a derivative passes through."""
    if value.op in PIECEWISE_CONSTANT:
        return ()
    return value.args[1:] if value.op in ("stand_in", "select", "branch") else value.args


def _active(
    values: Iterable[Value], inputs: Collection[Value], fixed: Collection[Value] = ()
) -> list[Value]:
    """The operations between `inputs` and `values` that a derivative passes through, in order."""

    def children(value: Value) -> Sequence[Value]:
        return () if value in inputs or value in fixed else differentiated(value)

    reached, order = set(inputs), []
    for value in walk(values, children):
        if any(child in reached for child in children(value)):
            reached.add(value)
            order.append(value)
    return order


def _chain(value: Value, i: int, seed: Value) -> Value:
    """`seed` times the partial derivative of an operation in its i-th argument."""
    args = value.args
    match value.op, i:
        case ("add", _) | ("fma", 2) | ("stand_in", 1):
            return seed
        case ("stand_in", 0) | ("copysign", 1):
            return ZERO
        case "neg", _:
            return -seed
        case "mul" | "fma", _:
            return seed * args[1 - i]
        case "div", _:
            return -(seed / args[1]) * value if i else seed / args[1]
        case "abs" | "copysign", _:
            return seed * copysign(1, args[0]) * copysign(1, value)
        case "sqrt", _:
            return 0.5 * seed / value
        case "select" | "branch", _:
            return select(args[0], seed, 0) if i == 1 else select(args[0], 0, seed)
        case "by_precision", _:
            return by_precision(0, seed) if i else by_precision(seed, 0)
        case "call", 0:
            function, n = value.data
            return seed * as_value(function(args[0], n + 1, *args[1:]))
        case "call", _:
            function, n = value.data
            varied = stand_in(args[i], args[i], tag=object())
            parameters = [*args[1:i], varied, *args[i + 1 :]]
            expanded = as_value(function.expand(args[0], n, *parameters))
            return seed * tangents([expanded], {varied: ONE}, fixed=args)[0]
    raise NotImplementedError(
        f"a parameter reaches the operation {value.data or value.op!r}, which has no derivative; "
        "pass it through a call to a formula"
    )
