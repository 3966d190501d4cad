"""Run a chain one step at a time, with the operations of any array library."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from sigmatower.kernels.chain import Apply, Chain, Gather, Linear, Slot, Step
from sigmatower.kernels.contraction import Contraction, Side, contraction
from sigmatower.kernels.layout import Shape
from sigmatower.kernels.selections import Box, Selection, select
from sigmatower.program.programs import Program, careful


class Library(Protocol):
    """What differs between libraries. Their arrays also have `reshape`, `sum` and slicing."""

    #: a·b, and whether the chain is singular. None if its compiler fuses a product into a sum.
    matmul: Callable[[Any, Any, bool], Any] | None

    def apply(self, program: Program, operands: Sequence[Any], dtype: str) -> Any:
        """The one result of a program, in this dtype."""

    def linear(self, x: Any, weight: Any, singular: bool) -> Any:
        """x·weightᵀ. If `singular`, a run of x whose gradient is zero adds none to the weight's."""

    def largest(self, x: Any, axes: Shape) -> Any:
        """The maximum, as a constant to every gradient."""

    def permute(self, x: Any, axes: Shape) -> Any: ...

    def concatenate(self, pieces: Sequence[Any]) -> Any:
        """Along the last axis."""

    def take(self, x: Any, selection: Selection) -> Any:
        """`selection.index` along the last axis. The same step always gives the same object."""

    def zeros(self, shape: Shape, dtype: str) -> Any: ...


def shape_of(slot: Slot, rows: int) -> Shape:
    return (slot.size,) * bool(slot.size) + (rows,) * slot.per_row + (slot.width,)


def run(chain: Chain, arrays: Sequence[Any], rows: int, library: Library) -> list[Any]:
    """The outputs, each in `shape_of` its slot. One may be a view of any other array."""
    values = dict(enumerate(arrays))
    for step, selection, dead in _prepared(chain):
        op, slots = step.op, [chain.slots[i] for i in step.inputs]
        inputs, slot = [values[i] for i in step.inputs], chain.slots[step.output]
        if isinstance(op, Apply):
            result = _apply(op, chain.singular, slots, inputs, slot, rows, library)
        elif isinstance(op, Linear):
            result = _linear(op, chain.singular, inputs, slots[0], slot, rows, library)
        elif selection:
            result = _gather(selection, inputs, slot, rows, library)
        else:
            stack = _shaped(inputs[0], shape_of(slots[0], rows))
            result = library.permute(stack, (*range(1, stack.ndim), 0)) if slots[0].size else stack
        values[step.output] = result
        for index in dead:
            del values[index]
    return [_shaped(values[i], shape_of(chain.slots[i], rows)) for i in chain.outputs]


@functools.lru_cache(512)
def _prepared(chain: Chain) -> list[tuple[Step, Selection | None, list[int]]]:
    """Each step with its selection if it gathers, and the slots that are dead after it."""
    last_use = {i: step for step in chain.steps for i in step.inputs if i not in chain.outputs}
    return [
        (
            step,
            select(step.op.index, [chain.slots[i].width for i in step.inputs])
            if isinstance(step.op, Gather)
            else None,
            [i for i in set(step.inputs) if last_use.get(i) is step],
        )
        for step in chain.steps
    ]


def indexed(chain: Chain) -> list[Selection]:
    """The selections that `Library.take` is asked for, in order."""
    return [found for _, found, _ in _prepared(chain) if found and found.index is not None]


def _shaped(x: Any, shape: Shape) -> Any:
    # Tuples of two lengths are compared too, which could fix a symbolic number of rows.
    return x if x.ndim == len(shape) and x.shape == shape else x.reshape(shape)


def _apply(
    op: Apply,
    singular: bool,
    slots: Sequence[Slot],
    inputs: Sequence[Any],
    output: Slot,
    rows: int,
    library: Library,
) -> Any:
    # A number keeps its lack of axes, by which it is known to suit every device.
    operands = [
        _shaped(x, shape_of(slot, rows)[:-1] + shape) if x.ndim or slot.per_row or slot.size else x
        for x, slot, shape in zip(inputs, slots, op.shapes, strict=True)
    ]
    if op.axes and library.matmul and (parted := contraction(op)):
        return _contract(parted, singular, slots, operands, output, rows, library)
    result = library.apply(careful(op.program) if singular else op.program, operands, output.dtype)
    if not op.axes:
        return result
    if not any(x.ndim for x in operands):
        result = result.reshape(shape_of(output, rows)[:-1] + op.shapes[0])
    axes = tuple(axis - len(op.shapes[0]) for axis in op.axes)
    if op.reduction == "sum":
        return result.sum(axes)
    if all(result.shape[axis] for axis in axes):
        return library.largest(result, axes)
    return library.zeros(shape_of(output, rows), output.dtype) - math.inf


def _contract(
    parted: Contraction,
    singular: bool,
    slots: Sequence[Slot],
    operands: Sequence[Any],
    output: Slot,
    rows: int,
    library: Any,
) -> Any:
    def apply(program: Program, operands: Sequence[Any]) -> Any:
        return library.apply(careful(program) if singular else program, operands, output.dtype)

    def permuted(x: Any, order: Shape) -> Any:
        front = x.ndim - len(order)
        return library.permute(x, (*range(front), *(front + axis for axis in order)))

    def matrices(side: Side) -> Any:
        x = permuted(apply(side.program, [operands[i] for i in side.inputs]), side.order)
        count = rows if any(slots[i].per_row for i in side.inputs) else 1
        return x.reshape((x.shape[0], *[count] * output.per_row, *side.shape))

    products = library.matmul(matrices(parted.left), matrices(parted.right), singular)
    result = apply(parted.total, [products])
    return permuted(result.reshape(shape_of(output, rows)[:-1] + parted.shape), parted.order)


def _linear(
    op: Linear,
    singular: bool,
    inputs: Sequence[Any],
    slot: Slot,
    output: Slot,
    rows: int,
    library: Library,
) -> Any:
    x, weight = inputs
    if op.transposed:
        weight = library.permute(_shaped(weight, (op.inputs, op.outputs)), (1, 0))
    runs = max(slot.width, output.width) // max(op.inputs, op.outputs, 1)
    shape = shape_of(slot, rows)[:-1] + (runs,) * (runs != 1) + (op.inputs,)
    return library.linear(_shaped(x, shape), _shaped(weight, (op.outputs, op.inputs)), singular)


def _gather(
    selection: Selection, inputs: Sequence[Any], output: Slot, rows: int, library: Library
) -> Any:
    front = shape_of(output, rows)[:-1]

    def cut(box: Box) -> Any:
        x = _shaped(inputs[box.source], front + box.shape)
        if any(len(range(n)[part]) < n for n, part in zip(box.shape, box.slices, strict=True)):
            x = x[(..., *box.slices)]
        if len(box.order) == 1:
            return x
        x = library.permute(x, (*range(len(front)), *(len(front) + axis for axis in box.order)))
        return x.reshape((*front, math.prod(x.shape[len(front) :])))

    pieces = [
        cut(piece) if isinstance(piece, Box) else library.zeros((*front, piece), output.dtype)
        for piece in selection.pieces
    ]
    joined = library.concatenate(pieces)
    return joined if selection.index is None else library.take(joined, selection)
