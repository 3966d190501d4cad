"""How a program's operands line up, reduced to what a kernel can index cheaply.

The broadcast shape is flattened, and read as rows of `columns` elements. Element i finds its
operand at one of four places:

    FULL    i
    SCALAR  0
    ROW     i % columns                  a parameter per feature, features last
    COLUMN  (i // columns) % period      a parameter per channel of an image

A stack's components lie one after another, each as long as that index's range.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from sigmatower.program.programs import Program

Shape: TypeAlias = tuple[int, ...]
Kind: TypeAlias = Literal["full", "scalar", "row", "column"]

# Shorter rows would leave vector lanes idle, so their parameters are repeated instead.
SHORTEST_ROW = 256


@dataclass(frozen=True)
class Operand:
    kind: Kind
    shape: Shape
    #: Elements per component that the kernel indexes.
    length: int
    #: None, or (view, spread): the kernel reads the operand reshaped to one and broadcast to the
    #: other. A gradient comes out in the second shape, and is summed to the first.
    repeat: tuple[Shape, Shape] | None = None

    @property
    def stored(self) -> Shape:
        return self.repeat[1] if self.repeat else self.shape


@dataclass(frozen=True)
class Layout:
    total: int
    columns: int
    period: int
    operands: tuple[Operand, ...]
    #: A result is laid out as the operand it is the gradient of, or else in full.
    results: tuple[Operand, ...]


def with_results(
    program: Program, kinds: Sequence[Kind], dtypes: Sequence[str]
) -> tuple[list[Kind], list[str], list[tuple[int, int]]]:
    """Number a kernel's arrays, the results after the operands. A sum is an array of partial sums.

    Returns each array's kind and dtype, and the (array, component) of each of the program's values.
    """
    kinds, dtypes = list(kinds), list(dtypes)
    outputs: list[tuple[int, int]] = []
    for index, result in enumerate(program.results, len(kinds)):
        kinds.append("full" if result.like is None else kinds[result.like])
        dtypes.append(dtypes[result.like or 0] if kinds[index] == "full" else "float64")
        outputs += [(index, component) for component in range(len(result.values))]
    return kinds, dtypes, outputs


def broadcast_shape(program: Program, shapes: Sequence[Shape]) -> Shape:
    own = [shape[bool(size) :] for size, shape in zip(program.sizes, shapes, strict=True)]
    for size, shape in zip(program.sizes, shapes, strict=True):
        if size and shape[:1] != (size,):
            raise ValueError(f"expected {size} values along the first axis, got shape {shape}")
    return np.broadcast_shapes(*own)


def lay_out(program: Program, shapes: Sequence[Shape], repeat_short_rows: bool = True) -> Layout:
    full = broadcast_shape(program, shapes)
    total = math.prod(full)
    aligned = [
        (1,) * (len(full) - len(shape) + bool(size)) + shape[bool(size) :]
        for size, shape in zip(program.sizes, shapes, strict=True)
    ]
    varying = [own for own in aligned if math.prod(own) not in (1, total)]
    axes = [axis for own in varying for axis, n in enumerate(own) if n != 1]
    first, last = min(axes, default=0), max(axes, default=len(full)) + 1
    kind: Kind = "column" if math.prod(full[last:]) >= SHORTEST_ROW // 8 else "row"
    if kind == "column":
        copies, columns, period = 1, math.prod(full[last:]), math.prod(full[first:last])
    else:
        last, width = len(full), math.prod(full[first:])
        short = repeat_short_rows and 0 < width < SHORTEST_ROW and total >= 64 * SHORTEST_ROW
        copies = 16 * math.ceil(SHORTEST_ROW / 8 / width) if short else 1
        columns, period = copies * width, 1

    def place(size: int, shape: Shape, own: Shape) -> Operand:
        if own == full or (total and math.prod(own) == total):
            return Operand("full", shape, total)
        if math.prod(own) == 1:
            return Operand("scalar", shape, 1)
        if total == 0:
            return Operand("row", shape, math.prod(own))
        view, spread = (size or 1, 1, *own[first:last]), (size or 1, copies, *full[first:last])
        length = math.prod(spread[1:])
        repeat = (view, spread) if view != spread else None
        # As in x[..., None] - grid. Partial sums of the full size would cost more than they save.
        return Operand("full" if length == total else kind, shape, length, repeat)

    placed = tuple(map(place, program.sizes, shapes, aligned))
    results = tuple(
        Operand("full", (result.size,) * result.stacked + full, total)
        if result.like is None
        else placed[result.like]
        for result in program.results
    )
    return Layout(total, max(columns, 1), max(period, 1), placed, results)


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
