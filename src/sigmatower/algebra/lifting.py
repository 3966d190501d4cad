"""The programs that carry channels through a pointwise expression."""

from collections.abc import Sequence
from typing import TypeAlias

from sigmatower.algebra.channels import Algebra, channels
from sigmatower.algebra.taylor import Taylor
from sigmatower.program.programs import Program, Result, operand, operands
from sigmatower.program.recipes import recipe
from sigmatower.program.serial import Serial, deserialise
from sigmatower.program.values import ZERO, Value

#: The channels that each array of one jet holds. Its other channels are zero.
Parts: TypeAlias = tuple[tuple[int, ...], ...]


@recipe
def carried(
    algebra: Algebra,
    expression: Serial,
    jets: tuple[Parts, ...],
    sizes: tuple[int, ...],
    wanted: tuple[int, ...],
) -> Program:
    """The `wanted` channels of an expression in which operand i stands for jet i.

    The program's operands are the jets' parts, and then the algebra's numbers if they are needed.
    """
    arrays = (operand(i, size) for i, size in enumerate(sizes))
    inputs = {}
    for i, parts in enumerate(jets):
        held = {k: x for part in parts for k, x in zip(part, next(arrays), strict=True)}
        inputs[operand(i)[0]] = [held.get(k, ZERO) for k in range(algebra.size)]
    taylor = Taylor(algebra, operand(len(sizes), algebra.numbers))
    (jet,) = taylor.lift([deserialise(expression)], inputs)
    numbers = (
        (algebra.numbers * (algebra.numbers > 1),) if algebra.numbers and len(wanted) > 1 else ()
    )
    return _stack(sizes + numbers, [jet[k] for k in wanted])


@recipe
def along_curve(program: Program, order: int) -> Program:
    """(*operands, *their first derivatives along a curve, *their second, …) to the results' own."""
    sizes, count = program.sizes, len(program.sizes)
    orders = [operands(sizes, k * count) for k in range(order + 1)]
    taylor = Taylor(channels([(((0,) * order, 1.0),)]).algebra)
    jets = taylor.lift(program.values, {jet[0]: jet for jet in zip(*orders, strict=True)})
    found = iter([jet[k] for k in range(order + 1) for jet in jets])
    results = (
        Result(tuple(next(found) for _ in result.values), result.stacked)
        for result in program.results * (order + 1)
    )
    return Program(sizes * (order + 1), tuple(results))


@recipe
def components(program: Program, picked: tuple[int, ...]) -> Program:
    return _stack(program.sizes, [program.values[i] for i in picked])


@recipe
def restacking(sizes: tuple[int, ...], picked: tuple[tuple[int, int] | None, ...]) -> Program:
    """A stack of these (operand, component) pairs, with a zero for None."""
    arrays = [operand(i, size) for i, size in enumerate(sizes)]
    return _stack(sizes, [arrays[pick[0]][pick[1]] if pick else ZERO for pick in picked])


def _stack(sizes: tuple[int, ...], values: Sequence[Value]) -> Program:
    """One channel is a plain array."""
    return Program(sizes, (Result(tuple(values), stacked=len(values) > 1),))
