"""A chain: steps that treat every row of their arrays alike and apart.

A row's features are flat, so reshaping them is free. A step that needs a shape carries its own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from sigmatower.kernels.layout import Shape
from sigmatower.program.programs import Program
from sigmatower.program.recipes import Keyed, recipe


class Slot(NamedTuple):
    """An array of shape (size, rows, width); a size of 0 is a plain array, as in a program.

    The caller's arrays may have any shape with the same elements in the same order.
    """

    size: int
    width: int
    #: False for an array that all rows share, which has no axis of rows.
    per_row: bool
    dtype: str


class Apply(NamedTuple):
    """A program with one result, in the output's dtype, on features that broadcast."""

    program: Program
    #: The features of each input, all of one rank.
    shapes: tuple[Shape, ...]
    #: The axes of the broadcast shape that are reduced, counted from 0.
    axes: tuple[int, ...] = ()
    #: A maximum is a constant to every gradient. With a NaN among its terms it may be anything.
    reduction: Literal["sum", "max"] = "sum"

    @property
    def shape(self) -> Shape:
        """The features before any is reduced."""
        return np.broadcast_shapes(*self.shapes)

    @property
    def terms(self) -> int:
        return math.prod(self.shape)


class Linear(NamedTuple):
    """(x, a shared weight) to weight·v for each run v of `inputs` features of x."""

    inputs: int
    outputs: int
    #: The weight is stored as (outputs, inputs), or if this is true as (inputs, outputs).
    transposed: bool = False

    @property
    def strides(self) -> tuple[int, int]:
        """Elements from one output's weights to the next, and from one input's to the next."""
        return (1, self.outputs) if self.transposed else (self.inputs, 1)


class Gather(NamedTuple):
    """Feature i is feature `index[i]` of the inputs laid end to end, or zero for -1.

    The inputs have the output's size and dtype, and rows if it has.
    """

    index: tuple[int, ...]  # type: ignore[assignment]


class Unstack(NamedTuple):
    """A stack to a plain array, in which component k of feature i is feature i·size + k."""


Op: TypeAlias = Apply | Linear | Gather | Unstack


class Step(NamedTuple):
    """Its output has rows if any input has."""

    op: Op
    inputs: tuple[int, ...]
    output: int


@dataclass(eq=False, repr=False)
class Chain(Keyed):
    #: The caller's arrays, then one for each step.
    slots: tuple[Slot, ...]
    steps: tuple[Step, ...]
    #: Distinct slots that steps have made.
    outputs: tuple[int, ...]
    #: Whether a step can overflow or divide by zero on ordinary input. A backward pass must then
    #: keep a zero gradient zero whatever it is multiplied by; see `programs.careful`.
    singular: bool = False

    @property
    def inputs(self) -> range:
        return range(len(self.slots) - len(self.steps))


_DTYPES = "float16", "bfloat16", "float32", "float64"
_OPS: dict[str, Callable[..., Op]] = {op.__name__: op for op in (Apply, Linear, Gather, Unstack)}


def keyed(slots: list[Slot], steps: list[Step], outputs: list[int], singular: bool) -> Chain:
    """The one chain with these parts."""
    literal = tuple((type(step.op).__name__, tuple(step.op), step.inputs) for step in steps)
    return chain(tuple((*slot,) for slot in slots), literal, tuple(outputs), singular)


@recipe
def chain(
    slots: tuple[tuple[int, int, bool, str], ...],
    steps: tuple[tuple[str, tuple[object, ...], tuple[int, ...]], ...],
    outputs: tuple[int, ...],
    singular: bool,
) -> Chain:
    """Kernels trust a chain with their memory, and a key may come from a file: check it all."""
    first, arrays = len(slots) - len(steps), tuple(Slot(*slot) for slot in slots)
    if any(min(slot.size, slot.width) < 0 or slot.dtype not in _DTYPES for slot in arrays):
        raise ValueError("a chain's arrays hold floating-point numbers, and no negative count")
    if first < 1 or len(set(outputs) & set(range(first, len(slots)))) < max(len(outputs), 1):
        raise ValueError("a chain has inputs, and outputs that are distinct results of its steps")
    made = []
    for output, (name, fields, inputs) in enumerate(steps, first):
        made.append(Step(_OPS[name](*fields), inputs, output))
        given = [arrays[i] for i in inputs if 0 <= i < output]
        if not (0 < len(given) == len(inputs) and _fits(made[-1].op, given, arrays[output])):
            raise ValueError(
                f"step {output - first} ({name}) cannot make {arrays[output]} of {given}"
            )
    return Chain(arrays, tuple(made), outputs, singular)


def _whole(*numbers: object, least: int = 0) -> bool:
    return all(type(n) is int and n >= least for n in numbers)


def _fits(op: Op, given: Sequence[Slot], output: Slot) -> bool:
    size, width, per_row, dtype = output
    if per_row != any(slot.per_row for slot in given):
        return False
    if isinstance(op, Apply):
        return (
            isinstance(op.program, Program)
            and op.program.sizes == tuple(slot.size for slot in given)
            and [(result.size, result.like) for result in op.program.results] == [(size, None)]
            and all(_whole(*shape) and len(shape) == len(op.shape) for shape in op.shapes)
            and list(map(math.prod, op.shapes)) == [slot.width for slot in given]
            and _whole(*op.axes)
            and len(set(op.axes) & set(range(len(op.shape)))) == len(op.axes)
            and math.prod(n for i, n in enumerate(op.shape) if i not in op.axes) == width
            and op.reduction in ("sum", "max")
        )
    if any(slot.dtype != dtype for slot in given):
        return False
    if isinstance(op, Gather):
        return (
            all((slot.size, slot.per_row) == (size, per_row) for slot in given)
            and len(op.index) == width
            and _whole(*op.index, least=-1)
            and max(op.index, default=-1) < sum(slot.width for slot in given)
        )
    x, *others = given
    if isinstance(op, Unstack):
        return not (others or size) and width == (x.size or 1) * x.width
    runs = max(x.width, width) // max(op.inputs, op.outputs, 1)
    return (
        _whole(op.inputs, op.outputs)
        and others == [Slot(0, op.inputs * op.outputs, False, dtype)]
        and (x.size, x.width, width) == (size, runs * op.inputs, runs * op.outputs)
    )


class Part(NamedTuple):
    """Some steps of a chain, as a chain of their own."""

    chain: Chain
    #: Its inputs and its outputs, as slots of the whole.
    inputs: list[int]
    outputs: list[int]


def part(whole: Chain, steps: Sequence[Step], inputs: Sequence[int] | None = None) -> Part:
    """It gives what the rest needs of these steps. By default it takes just what they read."""
    made = [step.output for step in steps]
    if inputs is None:
        inputs = [*dict.fromkeys(i for step in steps for i in step.inputs if i not in made)]
    read = {i for step in whole.steps if step.output not in made for i in step.inputs}
    outputs = [i for i in made if i in read or i in whole.outputs]
    new = {index: position for position, index in enumerate([*inputs, *made])}
    steps = [Step(op, tuple(new[i] for i in given), new[output]) for op, given, output in steps]
    own = keyed([whole.slots[i] for i in new], steps, [new[i] for i in outputs], whole.singular)
    return Part(own, [*inputs], outputs)


@functools.lru_cache(256)
def split(whole: Chain) -> tuple[Chain, Chain, list[int]]:
    """The steps with no rows, and the rest, which take the outputs of those as further inputs.

    The list has the position of each of the outputs among those of the two.
    """
    shared = [step for step in whole.steps if not whole.slots[step.output].per_row]
    rest = [step for step in whole.steps if whole.slots[step.output].per_row]
    first = part(whole, shared, whole.inputs)
    second = part(whole, rest, [*whole.inputs, *first.outputs])
    made = first.outputs + second.outputs
    return first.chain, second.chain, [made.index(index) for index in whole.outputs]
