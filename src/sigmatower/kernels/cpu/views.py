"""A chain in terms of memory: buffers, views of them, and the two operations that fill them.

Slices, permutations, broadcasts and unstacking are only views, so they cost no copy.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sigmatower.kernels.chain import Apply, Chain, Gather, Linear, Slot
from sigmatower.program.programs import Program, Result, operand
from sigmatower.program.recipes import recipe
from sigmatower.program.values import constant


@dataclass(eq=False)
class Buffer:
    slot: Slot
    #: None for one that its makers fill, in their order.
    input: int | None = None
    makers: list["Map | Product"] = field(default_factory=list)
    #: Whether its tile has one more feature, of zeros, so that a view can pad it.
    padded: bool = False

    @property
    def components(self) -> int:
        return self.slot.size or 1

    @property
    def elements(self) -> int:
        return self.components * self.slot.width

    @property
    def lines(self) -> int:
        return self.slot.width + self.padded

    @property
    def whole(self) -> "View":
        index = np.arange(0, self.elements, self.components, dtype=np.int32)
        return View(self, index, self.components)


class View(NamedTuple):
    buffer: Buffer
    #: For each feature, where its first component is: feature·components + component.
    at: NDArray[np.int32]
    #: The buffer's, or 1 if it is unstacked.
    components: int

    def pick(self, features: NDArray[np.integer]) -> "View":
        return self._replace(at=self.at[features])

    def unstacked(self) -> "View":
        every = np.add.outer(self.at, np.arange(self.components, dtype=np.int32))
        return View(self.buffer, every.ravel(), 1)

    def covers(self) -> bool:
        """Whether it has each of the buffer's elements exactly once."""
        complete = self.at.max() < self.buffer.elements == len(self.at) * self.components
        return bool(complete) and int(np.bincount(self.at).max()) == 1


class Map(NamedTuple):
    """A program on views of equal length. A result that repeats a feature reduces into it."""

    program: Program
    operands: Sequence[View]
    result: View
    write: Literal["store", "add", "max"] = "store"
    #: The product of two shared matrices, if that is what its terms are.
    product: "Product | None" = None

    @property
    def sources(self) -> list[Buffer]:
        return [self.operands[i].buffer for i in sorted(self.program.used)]


class Product(NamedTuple):
    """A `Linear` step. The weight's elements lie in order."""

    op: Linear
    x: View
    weight: View

    @property
    def sources(self) -> list[Buffer]:
        return [self.x.buffer, self.weight.buffer]


@recipe
def copying() -> Program:
    return Program((0,), (Result(operand(0)),))


@recipe
def filling(number: float) -> Program:
    return Program((), (Result((constant(number),)),))


@recipe
def weighting(size: int) -> Program:
    """A stack times a plain factor."""
    values = tuple(x * operand(1)[0] for x in operand(0, size))
    return Program((size, 0), (Result(values, size > 0),))


def copy(source: View, result: View) -> Map:
    return Map(copying(), [source.unstacked()], result.unstacked())


def fill(number: float, result: View) -> Map:
    return Map(filling(number), [], result.unstacked())


@functools.lru_cache(64)
def lower(chain: Chain) -> list[View]:
    """A view for each slot."""
    views = [Buffer(chain.slots[i], i).whole for i in chain.inputs]
    for op, inputs, output in chain.steps:
        slot, given = chain.slots[output], [views[i] for i in inputs]
        if isinstance(op, Apply):
            views.append(_apply(op, given, slot))
        elif isinstance(op, Linear):
            views.append(_linear(op, given[0], given[1], slot))
        elif isinstance(op, Gather):
            views.append(_gather(np.array(op.index), given, slot))
        else:
            views.append(given[0].unstacked())
    return views


def _apply(op: Apply, given: Sequence[View], slot: Slot) -> View:
    def spread(view: View, shape: Sequence[int]) -> View:
        return view._replace(at=np.broadcast_to(view.at.reshape(shape), op.shape).ravel())

    buffer, operands = Buffer(slot), list(map(spread, given, op.shapes))
    result = spread(buffer.whole, [1 if i in op.axes else n for i, n in enumerate(op.shape)])
    if op.axes and op.reduction == "max":
        buffer.makers += fill(-math.inf, buffer.whole), Map(op.program, operands, result, "max")
    elif op.terms > slot.width:
        buffer.makers += fill(0.0, buffer.whole), Map(op.program, operands, result, "add")
    else:
        buffer.makers.append(Map(op.program, operands, result))
    return buffer.whole


def _linear(op: Linear, x: View, weight: View, slot: Slot) -> View:
    weight = _in_order(weight, 0)
    if slot.per_row:
        return Buffer(slot, makers=[Product(op, x, weight)]).whole
    # The terms follow the weight through memory, so that they can be taken a vector at a time.
    runs, program, x = slot.width // op.outputs, weighting(slot.size), _in_order(x, slot.size)
    if op.transposed:
        summed = Apply(program, ((runs, op.inputs, 1), (1, op.inputs, op.outputs)), (1,))
    else:
        summed = Apply(program, ((runs, 1, op.inputs), (1, op.outputs, op.inputs)), (2,))
    result = _apply(summed, [x, weight], slot)
    if not slot.size and isinstance(last := result.buffer.makers[-1], Map):
        result.buffer.makers[-1] = last._replace(product=Product(op, x, weight))
    return result


def _in_order(view: View, size: int) -> View:
    """The same shared values, with each feature after the one before it."""
    components = view.buffer.components
    if components == view.components and (np.diff(view.at) == components).all():
        return view
    ordered = Buffer(Slot(size, len(view.at), False, view.buffer.slot.dtype))
    ordered.makers.append(copy(view, ordered.whole))
    return ordered.whole


def _gather(index: NDArray[np.int64], given: Sequence[View], slot: Slot) -> View:
    starts = np.cumsum([0, *(len(view.at) for view in given)])
    distinct, inverse = np.unique(index, return_inverse=True)
    sources = np.searchsorted(starts, distinct, "right") - 1
    first, zeros = given[int(sources[-1])], bool(sources[0] < 0)
    alone = all(given[i].buffer is first.buffer for i in np.unique(sources[sources >= 0]))
    # The gradient of a shared buffer is summed whole, so a small part of one is better copied.
    if alone and (slot.per_row or not (zeros or 8 * len(distinct) < first.buffer.slot.width)):
        first.buffer.padded |= zeros
        zero = np.array([first.buffer.elements], np.int32)
        return first._replace(at=np.concatenate([*(view.at for view in given), zero])[index])
    # Each feature that is needed is copied once, however often the result repeats it.
    buffer = Buffer(slot._replace(width=len(distinct)))
    for source in np.unique(sources):
        own = np.flatnonzero(sources == source)
        part = buffer.whole.pick(own)
        taken = distinct[own] - starts[source]
        buffer.makers.append(
            copy(given[source].pick(taken), part) if source >= 0 else fill(0.0, part)
        )
    return buffer.whole.pick(inverse)
