"""The narrow steps that end a chain as one program, since each would be a launch or several."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sigmatower.kernels import stepwise
from sigmatower.kernels.chain import Apply, Chain, Linear, Part, Slot, Step, part
from sigmatower.kernels.layout import Shape
from sigmatower.kernels.selections import Selection
from sigmatower.program.programs import Program, Result, inlined, operand
from sigmatower.program.recipes import recipe
from sigmatower.program.values import ZERO, in_order

# One thread does all of a row, so its numbers must fit in registers and its code must be short.
_MOST_NUMBERS, _MOST_OPERATIONS, _MOST_STEPS = 48, 256, 16


def _is_narrow(chain: Chain, step: Step) -> bool:
    op, output = step.op, chain.slots[step.output]
    slots = [output, *(chain.slots[i] for i in step.inputs)]
    if isinstance(op, Linear) or not output.per_row:
        return False
    if isinstance(op, Apply) and (
        op.reduction == "max" or op.terms * len(in_order(op.program.values)) > _MOST_OPERATIONS
    ):
        return False
    return all(
        0 < (slot.size or 1) * slot.width <= _MOST_NUMBERS
        and slot.dtype in ("float32", "float64")
        and (slot.dtype == chain.slots[-1].dtype or not slot.per_row)
        for slot in slots
    )


@functools.lru_cache(256)
def cut(chain: Chain) -> tuple[Part | None, Part, Program] | None:
    """The first steps if there are any, the ending, and its program; or None if it saves nothing.

    The ending is the narrow steps whose results no other kind of step needs.
    """
    first: list[Step] = []
    last: list[Step] = []
    needed: set[int] = set()
    for step in reversed(chain.steps):
        if step.output in needed or len(last) == _MOST_STEPS or not _is_narrow(chain, step):
            first.append(step)
            needed.update(step.inputs)
        else:
            last.append(step)
    if len(last) < 2:
        return None
    # A program's first operand sets its dtype and its device, so that one must have rows.
    inputs = sorted(part(chain, last[::-1]).inputs, key=lambda i: not chain.slots[i].per_row)
    ending = part(chain, last[::-1], inputs)
    head = part(chain, first[::-1], chain.inputs) if first else None
    return head, ending, unrolled(ending.chain)


def stack_size(slot: Slot) -> int:
    """A slot as an operand or result of `unrolled`: a stack of all its numbers, or a plain one."""
    return slot.size if slot.width == 1 else (slot.size or 1) * slot.width


@recipe
def unrolled(chain: Chain) -> Program:
    """A chain of narrow steps as a program whose elements are the rows."""
    if not all(_is_narrow(chain, step) for step in chain.steps):
        raise ValueError("only narrow steps are unrolled")
    slots = chain.slots[: len(chain.inputs)]
    arrays = [
        np.array(operand(i, stack_size(slot))).reshape(stepwise.shape_of(slot, 1))
        for i, slot in enumerate(slots)
    ]
    results = (
        Result(tuple(values.flat), stacked=bool(stack_size(chain.slots[i])))
        for i, values in zip(chain.outputs, stepwise.run(chain, arrays, 1, _Symbols()), strict=True)
    )
    return Program(tuple(map(stack_size, slots)), tuple(results), chain.singular)


class _Symbols:
    """A `stepwise.Library` for NumPy arrays of symbolic values."""

    matmul: Any = None
    linear: Any = None
    largest: Any = None

    def apply(self, program: Program, operands: Sequence[Any], dtype: str) -> Any:
        sized = zip(operands, program.sizes, strict=True)
        components = np.broadcast_arrays(*(y for x, size in sized for y in (x if size else [x])))
        elements = zip(*(component.flat for component in components), strict=True)
        found = np.array([inlined(program, element) for element in elements])
        return found.T.reshape((-1,) * program.results[0].stacked + components[0].shape)

    def permute(self, x: Any, axes: Shape) -> Any:
        return x.transpose(axes)

    def concatenate(self, pieces: Sequence[Any]) -> Any:
        return np.concatenate(pieces, -1)

    def take(self, x: Any, selection: Selection) -> Any:
        return x[..., selection.index]

    def zeros(self, shape: Shape, dtype: str) -> Any:
        return np.array([ZERO] * math.prod(shape)).reshape(shape)
