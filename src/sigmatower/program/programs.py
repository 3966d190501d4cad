"""A program maps arrays to arrays element by element, and its derivatives are programs too.

Operands broadcast against each other. An operand or result may be a stack: several values per
element, along a first axis that takes no part in broadcasting. A tower is a stack of orders.
"""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass

from sigmatower.program.calculus import cotangents, tangents
from sigmatower.program.formula import HIGHEST_SINGLE_PRECISION_ORDER, Formula, Order, expanded
from sigmatower.program.recipes import BadKeyError, Keyed, build, recipe
from sigmatower.program.values import ONE, Value, in_order, node

# Far more than any request within the limits needs, and few enough to refuse a damaged key at once.
_LARGEST_STACK = 1 << 18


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

    def __post_init__(self) -> None:
        """Kernels trust a program to stay within its operands, so no other can be made."""
        self.values = [value for result in self.results for value in result.values]
        #: Whether it must be computed in float64 even for a float32 result.
        self.needs_double = False
        #: The operands that it reads.
        self.used: set[int] = set()
        if (
            not (self.results and all(r.values for r in self.results))
            or min(self.sizes, default=0) < 0
        ):
            raise ValueError("a program needs a result, and sizes that are not negative")
        if max(self.sizes, default=0) > _LARGEST_STACK:
            raise ValueError(f"a stack holds at most {_LARGEST_STACK} values")
        for value in expanded(self.values):
            if value.op == "call":
                self.needs_double |= value.data[1] > HIGHEST_SINGLE_PRECISION_ORDER
            elif value.op == "operand":
                index, component = value.data
                self.used.add(index)
                if not (0 <= index < len(self.sizes) and 0 <= component < (self.sizes[index] or 1)):
                    raise ValueError(
                        f"it reads component {component} of operand {index}, but the operands' "
                        f"sizes are {self.sizes}"
                    )


def program_for(key: str, operands: Sized) -> Program:
    """The program with this key, if it takes this many operands."""
    program: Program = build(key, Program)
    if len(operands) != len(program.sizes):
        raise BadKeyError(key, f"it takes {len(program.sizes)} operands, not {len(operands)}")
    return program


def operand(index: int, size: int = 0) -> tuple[Value, ...]:
    """The values that a program reads from one operand."""
    if size > _LARGEST_STACK:
        raise ValueError(f"a stack holds at most {_LARGEST_STACK} values, not {size}")
    return tuple(node("operand", data=(index, component)) for component in range(size or 1))


def operands(sizes: Sequence[int], start: int = 0) -> list[Value]:
    return [value for i, size in enumerate(sizes, start) for value in operand(i, size)]


def inlined(program: Program, values: Iterable[Value]) -> list[Value]:
    """What a program computes with these values in place of its operands' components."""
    new = dict(zip(operands(program.sizes), values, strict=True))
    for value in in_order(program.values):
        if value not in new:
            new[value] = node(value.op, *map(new.__getitem__, value.args), data=value.data)
    return [new[value] for value in program.values]


@recipe
def derivative(function: Formula, n: Order) -> Program:
    """(z, *parameters) to the n-th derivative."""
    if n < 0 and not function.has_integral:
        raise ValueError(f"{function.name} has no antiderivative")
    z, *parameters = operands(sizes := (0, *function.parameters))
    return Program(sizes, (Result((function(z, n, *parameters),)),))


@recipe
def tower(function: Formula, n: Order) -> Program:
    """(z, *parameters) to the stack of orders 0 to n."""
    z, *parameters = operands(sizes := (0, *function.parameters))
    orders = tuple(function(z, k, *parameters) for k in range(n + 1))
    return Program(sizes, (Result(orders, stacked=True),))


@recipe
def careful(program: Program) -> Program:
    """The same results, of which one that is unused or discarded adds nothing to a gradient."""
    return Program(program.sizes, program.results, careful=True)


@recipe
def unstacked(program: Program) -> Program:
    """With an operand for each component of a stack, and likewise a result."""
    sizes = (0,) * len(operands(program.sizes))
    results = tuple(Result((value,)) for value in inlined(program, operands(sizes)))
    return Program(sizes, results, program.careful)


@recipe
def vjp(program: Program, wanted: tuple[int, ...], given: tuple[int, ...]) -> Program:
    """(*operands, *gradients of the results `given`) to the gradients of the operands `wanted`."""
    _require_among(wanted, program.sizes, "operands")
    _require_among(given, program.results, "results")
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
    _require_among(given, program.sizes, "operands")
    seed_sizes = tuple(program.sizes[i] for i in given)
    inputs = [value for i in given for value in operand(i, program.sizes[i])]
    seeds = dict(zip(inputs, operands(seed_sizes, len(program.sizes)), strict=True))
    return _along(program, seeds, seed_sizes)


@recipe
def partial(program: Program, index: int) -> Program:
    """The operands to the results' partial derivatives in the plain operand `index`."""
    _require_among([index], program.sizes, "operands")
    return _along(program, {operand(index)[0]: ONE}, ())


def _require_among(indices: Sequence[int], items: Sized, what: str) -> None:
    if len(set(indices) & set(range(len(items)))) < len(indices):
        raise ValueError(f"{indices} are not distinct {what} of a program that has {len(items)}")


def _along(program: Program, seeds: dict[Value, Value], seed_sizes: tuple[int, ...]) -> Program:
    found = iter(tangents(program.values, seeds))
    results = (
        Result(tuple(next(found) for _ in result.values), result.stacked, result.like)
        for result in program.results
    )
    return Program(program.sizes + seed_sizes, tuple(results), program.careful)
