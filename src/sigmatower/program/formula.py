"""A function of one variable with all its derivatives, and how calls to it become arithmetic."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeAlias

from sigmatower.program.recipes import Keyed, remember
from sigmatower.program.values import Scalar, Value, as_value, node, walk

# Past this order the terms of a tower leave float32's range even where their sum is within it.
HIGHEST_SINGLE_PRECISION_ORDER = 32
#: The orders that a key may name: twice what a spec offers, since gradients add to them.
ORDERS = range(-1, 257)
Order: TypeAlias = Annotated[int, ORDERS]


@dataclass(eq=False, repr=False)
class Formula(Keyed):
    """`expand(z, n, *parameters)` is the n-th derivative in z, in its stable form.

    A call stays one node until it is lowered, and differentiates in z to the call of order n + 1:
    the arithmetic inside is never differentiated in z. It is differentiated in the parameters, so
    those may reach only arithmetic, selections and other calls.
    """

    name: str
    expand: Callable[..., Scalar]
    #: One entry per parameter array: 0 for a plain one, k for k values stacked on its first axis.
    parameters: tuple[int, ...] = ()
    #: The highest order free of Dirac terms. Above it, `expand` gives the value almost everywhere.
    max_order: int | None = None
    #: Whether `expand` takes n = -1, an antiderivative.
    has_integral: bool = False
    #: p, if it is zᵖ.
    exponent: float | None = None

    def __call__(self, z: Scalar, n: int = 0, *parameters: Scalar) -> Value:
        return node("call", z, *parameters, data=(self, n))


def formula(
    *, max_order: int | None = None, has_integral: bool = False
) -> Callable[[Callable[..., Scalar]], Formula]:
    """Declare `def name(z, n, *parameters)` as a formula. A trailing `_` in the name is dropped."""

    def declare(expand: Callable[..., Scalar]) -> Formula:
        name = expand.__name__.rstrip("_")
        parameters = (0,) * (expand.__code__.co_argcount - 2)
        made = Formula(name, expand, parameters, max_order, has_integral)
        if remember(name, made) is not made:
            raise ValueError(f"a formula called {name!r} exists already")
        return made

    return declare


def expansion(call: Value) -> Value:
    """What a call stands for, one level down."""
    if call.expansion is None:
        function, n = call.data
        if n not in ORDERS:
            raise ValueError(f"{function.name} has no order {n}")
        call.expansion = as_value(function.expand(call.args[0], n, *call.args[1:]))
    return call.expansion


def expanded(values: Iterable[Value]) -> list[Value]:
    """Every operation that these values take, those inside calls included.

    A call's derivative depends on its arguments, even if its expansion does not read them.
    """
    return walk(values, lambda v: (expansion(v), *v.args) if v.op == "call" else v.args)


def lower(values: Sequence[Value], double: bool, natives: Collection[str] = ()) -> list[Value]:
    """The same values in basic operations, for a precision and a back end's own functions.

    They are for a back end to read. Equal terms are one object among them, but not beyond them.
    """
    replaced: dict[Value, Value] = {}

    def children(value: Value) -> Sequence[Value]:
        match value.op:
            case "call":
                replaced[value] = expansion(value)
            case "by_precision":
                replaced[value] = value.args[double]
            case "native" if value.data in natives:
                replaced[value] = node(value.data, *value.args[1:])
            case "native" | "stand_in":
                replaced[value] = value.args[0]
            case _:
                return value.args
        return (replaced[value],)

    lowered: dict[Value, Value] = {}
    made: dict[tuple[str, tuple[Value, ...]], Value] = {}
    for value in walk(values, children):
        if value in replaced:
            lowered[value] = lowered[replaced[value]]
        elif value.args:
            args = tuple([lowered[arg] for arg in value.args])
            lowered[value] = made.setdefault((value.op, args), Value(value.op, args, None))
        else:
            lowered[value] = value
    return [lowered[value] for value in values]
