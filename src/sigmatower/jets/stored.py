"""The programs that graphs exported by 0.1.0 name in their keys. Nothing makes them any more."""

from sigmatower.algebra.channels import Algebra
from sigmatower.algebra.taylor import Taylor
from sigmatower.formulas.mathematical import log
from sigmatower.program.programs import Program, Result, operand
from sigmatower.program.recipes import recipe
from sigmatower.program.serial import Serial, deserialise
from sigmatower.program.values import ONE, ZERO, Value, stand_in


@recipe
def lifted(
    algebra: Algebra,
    expression: Serial,
    sizes: tuple[int, ...],
    jets: tuple[tuple[int, int | None], ...],
) -> Program:
    """Operands of these `sizes`, then the algebra's numbers if it has any, to all the channels.

    Component 0 of an operand in `jets` stands for a jet. (i, None) says that operand i is all its
    channels, and (i, j) that it is its value and operand j the channels `algebra.sloped`.
    """
    inputs = {}
    for i, j in jets:
        channels = operand(i, sizes[i])
        if j is not None:
            slopes = dict(zip(algebra.sloped, operand(j, sizes[j]), strict=True))
            channels += tuple(slopes.get(k, ZERO) for k in range(1, algebra.size))
        inputs[channels[0]] = channels
    (jet,) = Taylor(algebra, operand(len(sizes), algebra.numbers)).lift(
        [deserialise(expression)], inputs
    )
    return _with_numbers(algebra, sizes, tuple(jet))


@recipe
def elimination(algebra: Algebra, n: int) -> Program:
    """(A's channels by element, A₀⁻¹, log |det A₀|, the numbers) to the channels of log |det A|."""
    if not 0 < n**3 * algebra.size <= 5500:
        raise ValueError(f"no matrix of size {n} was ever eliminated in one program")
    stack, inverse = operand(0, n * n * algebra.size), operand(1, n * n)
    jets = {stack[i]: stack[i : i + algebra.size] for i in range(0, len(stack), algebra.size)}
    elements, product = list(jets), ONE
    rows = [
        [sum((inverse[i * n + k] * elements[k * n + j] for k in range(n)), ZERO) for j in range(n)]
        for i in range(n)
    ]
    while rows:
        (pivot, *top), *rest = rows
        product *= pivot
        rows = [[x - a / pivot * y for x, y in zip(row, top, strict=True)] for a, *row in rest]
    value, *channels = Taylor(algebra, operand(3, algebra.numbers)).lift([log(product)], jets)[0]
    return _with_numbers(
        algebra, (len(stack), n * n, 0), (stand_in(operand(2)[0], value), *channels)
    )


def _with_numbers(algebra: Algebra, sizes: tuple[int, ...], values: tuple[Value, ...]) -> Program:
    numbers = (algebra.numbers,) * bool(algebra.numbers)
    return Program(sizes + numbers, (Result(values, stacked=True),))
