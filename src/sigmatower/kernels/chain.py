"""A chain: steps that treat every row of their arrays alike and apart.

A row's features are flat, so reshaping them is free. A step that needs a shape carries its own.
"""

import math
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


class Gather(NamedTuple):
    """Feature i is feature `index[i]` of the inputs laid end to end, or zero for -1.

    The inputs have the output's size and dtype, and rows if it has.
    """

    index: tuple[int, ...]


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


_OPS = {op.__name__: op for op in (Apply, Linear, Gather, Unstack)}


def keyed(slots: list[Slot], steps: list[Step], outputs: list[int], singular: bool) -> Chain:
    """The one chain with these parts."""
    literal = tuple((type(step.op).__name__, tuple(step.op), step.inputs) for step in steps)
    return chain(tuple(map(tuple, slots)), literal, tuple(outputs), singular)


@recipe
def chain(
    slots: tuple[tuple[int, int, bool, str], ...],
    steps: tuple[tuple[str, tuple[object, ...], tuple[int, ...]], ...],
    outputs: tuple[int, ...],
    singular: bool,
) -> Chain:
    made = (
        Step(_OPS[name](*fields), inputs, output)
        for output, (name, fields, inputs) in enumerate(steps, len(slots) - len(steps))
    )
    return Chain(tuple(Slot(*slot) for slot in slots), tuple(made), outputs, singular)
