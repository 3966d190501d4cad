"""A program maps arrays to arrays element by element, and its derivatives are programs too.

Operands broadcast against each other. An operand or result may be a stack: several values per
element, along a first axis that takes no part in broadcasting. A tower is a stack of orders.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from sigmatower.program.calculus import cotangents, tangents
from sigmatower.program.formula import Formula, needs_double
from sigmatower.program.recipes import Keyed, recipe
from sigmatower.program.values import ONE, Value, node


@dataclass(frozen=True, eq=False)
class Result:
    values: tuple[Value, ...]
    stacked: bool = False
    #: The operand whose gradient this is: the result is summed to its shape and has its dtype.
    #: Any other result has the broadcast shape and the dtype of the first operand.
    like: int | None = None

    @property
    def size(self) -> int:
        return len(self.values) if self.stacked else 0


@dataclass(eq=False, repr=False)
class Program(Keyed):
    #: One entry per operand: 0 for a plain array, k for a stack of k.
    sizes: tuple[int, ...]
    results: tuple[Result, ...]
    #: Whether its `vjp` keeps a gradient of zero at zero where a derivative is not finite.
    careful: bool = False

    @cached_property
    def values(self) -> list[Value]:
        return [value for result in self.results for value in result.values]

    @cached_property
    def needs_double(self) -> bool:
        return needs_double(self.values)


def operand(index: int, size: int = 0) -> tuple[Value, ...]:
    """The values that a program reads from one operand."""
    return tuple(node("operand", data=(index, component)) for component in range(size or 1))


def operands(sizes: Sequence[int], start: int = 0) -> list[Value]:
    return [value for i, size in enumerate(sizes, start) for value in operand(i, size)]


@recipe
def derivative(function: Formula, n: int) -> Program:
    """(z, *parameters) to the n-th derivative."""
    z, *parameters = operands(sizes := (0, *function.parameters))
    return Program(sizes, (Result((function(z, n, *parameters),)),))


@recipe
def tower(function: Formula, n: int) -> Program:
    """(z, *parameters) to the stack of orders 0 to n."""
    z, *parameters = operands(sizes := (0, *function.parameters))
    orders = tuple(function(z, k, *parameters) for k in range(n + 1))
    return Program(sizes, (Result(orders, stacked=True),))


@recipe
def careful(program: Program) -> Program:
    """The same results, of which one that is unused or discarded adds nothing to a gradient."""
    return Program(program.sizes, program.results, careful=True)


@recipe
def vjp(program: Program, wanted: tuple[int, ...], given: tuple[int, ...]) -> Program:
    """(*operands, *gradients of the results `given`) to the gradients of the operands `wanted`."""
    seed_sizes = tuple(program.results[i].size for i in given)
    outputs = [value for i in given for value in program.results[i].values]
    seeds = zip(outputs, operands(seed_sizes, len(program.sizes)), strict=True)
    inputs = [operand(i, program.sizes[i]) for i in wanted]
    flat = [value for values in inputs for value in values]
    found = iter(cotangents(seeds, flat, program.careful))
    results = (
        Result(tuple(next(found) for _ in values), program.sizes[i] > 0, like=i)
        for i, values in zip(wanted, inputs, strict=True)
    )
    return Program(program.sizes + seed_sizes, tuple(results), program.careful)


@recipe
def jvp(program: Program, given: tuple[int, ...]) -> Program:
    """(*operands, *tangents of the operands `given`) to the tangents of the results."""
    seed_sizes = tuple(program.sizes[i] for i in given)
    inputs = [value for i in given for value in operand(i, program.sizes[i])]
    seeds = dict(zip(inputs, operands(seed_sizes, len(program.sizes)), strict=True))
    return _along(program, seeds, seed_sizes)


@recipe
def partial(program: Program, index: int) -> Program:
    """The operands to the results' partial derivatives in the plain operand `index`."""
    return _along(program, {operand(index)[0]: ONE}, ())


def _along(program: Program, seeds: dict[Value, Value], seed_sizes: tuple[int, ...]) -> Program:
    found = iter(tangents(program.values, seeds))
    results = (
        Result(tuple(next(found) for _ in result.values), result.stacked, result.like)
        for result in program.results
    )
    return Program(program.sizes + seed_sizes, tuple(results), program.careful)
