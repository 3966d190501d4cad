"""Run a whole chain, forward or backward, one tile of rows at a time while the tile is in cache."""

import functools
from collections.abc import Sequence

import numpy as np

from sigmatower.kernels.chain import Apply, Chain, Linear, Step
from sigmatower.kernels.cpu import threads
from sigmatower.kernels.cpu.backward import Backward, RowGradients, is_costly
from sigmatower.kernels.cpu.calls import Table, Word
from sigmatower.kernels.cpu.forward import Forward, divisor, padded
from sigmatower.kernels.cpu.machine import HOST
from sigmatower.kernels.cpu.views import Buffer, lower

# The weights of the widest layer that is fused. With AVX2, BLAS is as fast at width 1024 and a
# quarter faster at 2048, while every thread needs its own copy of the gradient.
_LARGEST_LAYER = 1 << 21
# The most elements in one row of a step. A tile of more lies far outside the cache.
_LARGEST_ROW = 1 << 20
# From this much work in a row, the idle lanes beside a few rows cost more than fusion saves.
_HEAVY_ROW = 1 << 19
# Elements from which a step or two are quicker where their arrays lie than through tiles.
_LARGE_STEP = 1 << 14
# Shared steps run on one thread, so from this much work an array library is quicker.
_HEAVY_SHARED = 1 << 16
_MOST_GROUPS, _MOST_LANES = 8, 16


def _work(chain: Chain, step: Step) -> int:
    """About how many operations a step takes: for each row, if it has rows."""
    size, width, _, _ = chain.slots[step.output]
    if isinstance(step.op, Apply):
        return step.op.terms * max(size, *step.op.program.sizes, 1)
    return (size or 1) * width * (step.op.inputs if isinstance(step.op, Linear) else 1)


def _shared_work(chain: Chain, step: Step) -> int:
    op, (_, _, per_row, dtype) = step.op, chain.slots[step.output]
    run = (op.outputs if op.transposed else op.inputs) if isinstance(op, Linear) else 1
    lanes = divisor(run, HOST.lanes(dtype == "float64"))
    return 0 if per_row else _work(chain, step) // (2 * lanes - 1)  # runs need fewer tables, too


class Profile:
    """What decides whether a chain is fused, and in which tiles."""

    def __init__(self, chain: Chain) -> None:
        slots = [slot for slot in chain.slots if slot.per_row]
        steps = [step for step in chain.steps if chain.slots[step.output].per_row]
        computing = [step for step in steps if isinstance(step.op, Apply | Linear)]
        applied = [step for step in steps if isinstance(step.op, Apply)]
        dtypes = {slot.dtype for slot in slots}
        self._work = sum(_work(chain, step) for step in steps)
        shared = sum(_shared_work(chain, step) for step in chain.steps)
        widest = max(
            [0, *((s.size or 1) * s.width for s in chain.slots[: len(chain.inputs)] if s.per_row)]
        )
        plain = all(isinstance(step.op, Apply) and not step.op.axes for step in computing)
        self._light = (len(computing) < 2 and plain) or (
            widest > _LARGE_STEP and self._work < 4 * widest
        )
        self._lanes = HOST.lanes("float64" in dtypes)
        #: Whether the steps with no rows are better run apart; see `chain.split`.
        self.heavy_shared = shared > _HEAVY_SHARED
        sizes = [(slot.size or 1) * slot.width for slot in slots]
        #: Why no number of rows is fused, or "".
        self.reason = ""
        if not any(chain.slots[index].per_row for index in chain.outputs):
            self.reason = "no result depends on the points"
        elif not all(slot.width for slot in chain.slots):
            self.reason = "no features"
        elif not {slot.dtype for slot in chain.slots} <= {"float32", "float64"}:
            self.reason = "only float32 and float64 are fused"
        elif len(dtypes) > 1:
            self.reason = "it mixes float32 and float64"
        elif any((s.size or 1) * s.width > _LARGEST_LAYER for s in chain.slots if not s.per_row):
            self.reason = "a layer this wide is left to BLAS"
        elif max(sizes + [_work(chain, step) // 8 for step in applied]) > _LARGEST_ROW:
            self.reason = "one point's values are too many for the cache"
        elif "float32" in dtypes and any(
            isinstance(step.op, Apply) and step.op.program.needs_double for step in steps
        ):
            self.reason = "orders this high are computed in float64"

    def obstacle(self, rows: int) -> str:
        """Why this many rows are not fused, or "" if they are."""
        if self.reason or not rows:
            return self.reason or "no points"
        if 4 * rows <= self._lanes and self._work > _HEAVY_ROW:
            return "too few points to fill a vector"
        if self._light and rows * self._work > _LARGE_STEP:
            return "too little work to pay for moving the values into tiles"
        return ""


profile = functools.lru_cache(256)(Profile)


def tile_groups(chain: Chain, rows: int, cores: int = 0) -> int:
    """Vectors of rows in a tile. From one to eight, large steps differ by about a tenth.

    Four fill whole register blocks. Fewer keep a large tile in cache, and share out a few rows.
    """
    groups, lanes = _largest_tile(chain)
    enough = rows // (2 * (cores or threads.count()) * lanes)
    while groups > 1 and groups > enough:
        groups //= 2
    return groups


@functools.lru_cache(256)
def _largest_tile(chain: Chain) -> tuple[int, int]:
    buffers = [view.buffer for view in lower(chain) if view.buffer.slot.per_row]
    size = max(buffer.components for buffer in buffers)
    vectors = max(buffer.elements for buffer in buffers)
    groups = 4 if size <= 4 or vectors <= 640 else 2 if size <= 10 else 1
    if size == 1 and vectors <= 256:  # longer sums for the weights' gradients
        groups = _MOST_GROUPS
    return groups, HOST.lanes(buffers[0].slot.dtype == "float64")


def most_saved(chain: Chain, rows: int) -> int:
    """Enough numbers for the saved block, whatever the host and the tile."""
    return (rows + _MOST_GROUPS * _MOST_LANES) * _saved_per_row(chain)


@functools.lru_cache(256)
def _saved_per_row(chain: Chain) -> int:
    elements = sum(
        b.lines * b.components for b in {view.buffer for view in lower(chain)} if is_costly(b)
    )
    return elements + elements // 8 + 1


def _names(role: str, indices: Sequence[int]) -> list[tuple[str, int]]:
    return [(role, index) for index in indices]


class Fused:
    """A chain compiled for the host, with gradients for the inputs `wanted`.

    Arrays are given by address. Those with rows are contiguous, of shape (size, rows, width).
    """

    def __init__(self, chain: Chain, groups: int, wanted: tuple[int, ...]) -> None:
        self.chain, self.wanted, self._groups = chain, wanted, groups
        # Written with every costly value at hand, the backward pass shows which of them it needs.
        costly = {view.buffer: Word("saved") for view in lower(chain) if is_costly(view.buffer)}
        needed = Backward(chain, groups, costly, wanted, chain.outputs, False).values
        offsets, self._saved_bytes = {}, 0
        for buffer in filter(needed.__contains__, costly):
            offsets[buffer] = self._saved_bytes
            self._saved_bytes += buffer.lines * padded(groups * buffer.components)
        self._saved: dict[Buffer, Word] = {
            buffer: Word("saved", offset, self._saved_bytes) for buffer, offset in offsets.items()
        }
        writer = Forward(chain, groups, self._saved)
        writer.store_outputs()
        for buffer in self._saved:
            writer.value(buffer.whole)
        self.dtype, self._tile = writer.dtype, writer.rows
        self._arguments = ["saved", *_names("value", chain.inputs)]
        #: It takes the saved block, the inputs, and the outputs to fill.
        self.forward = Table(
            writer.calls, self._tile, self._arguments + _names("value", chain.outputs)
        )
        self.backward = functools.lru_cache(16)(self._backward)

    def saved_bytes(self, rows: int) -> int:
        return -(-rows // self._tile) * self._saved_bytes

    def _backward(self, given: tuple[int, ...], careful: bool) -> Table:
        """It takes the saved block, the inputs, the gradients of the outputs `given`, and those of
        the wanted inputs to fill. See `Chain.singular` for `careful`."""
        if not set(given) <= set(self.chain.outputs):
            raise ValueError(f"the outputs of this chain are {self.chain.outputs}, got {given}")
        writer = Backward(self.chain, self._groups, self._saved, self.wanted, given, careful)
        names = self._arguments + _names("gradient", given + self.wanted)
        return Table(writer.calls, self._tile, names)

    def gradients(self, rows: int, given: tuple[int, ...], *addresses: int) -> None:
        """Run the backward pass, and only if that gives a NaN the slower careful one."""
        sums = self.backward(given, False).run(rows, *addresses)
        if self.chain.singular and np.isnan(sums[:64].view(self.dtype)).any():
            self.backward(given, True).run(rows, *addresses)


fused = functools.lru_cache(256)(Fused)


@functools.lru_cache(64)
def row_gradients(
    chain: Chain, groups: int, wanted: tuple[int, ...], given: tuple[int, ...], add: bool
) -> Table:
    """A pass that adds or stores each row's own gradients, in matrices of shape (elements, rows).

    It takes the inputs; the gradients of the outputs `given`, with rows even for a shared one; the
    matrices of the inputs `wanted`; and the bytes from one line of each matrix to the next.
    """
    writer = RowGradients(chain, groups, wanted, given, add)
    names = _names("value", chain.inputs) + _names("gradient", given + wanted)
    return Table(writer.calls, writer.rows, names + _names("stride", wanted))
