"""Write the calls that compute a chain's values, one tile of rows at a time.

What all rows share is computed once before the tiles, by the same kernels on its features.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sigmatower.kernels.chain import Chain
from sigmatower.kernels.cpu import moves, tiles
from sigmatower.kernels.cpu.calls import Calls, Scratch, Word
from sigmatower.kernels.cpu.machine import HOST
from sigmatower.kernels.cpu.tiles import RUN, TILE, Write
from sigmatower.kernels.cpu.views import Buffer, Map, Product, View, copy, lower
from sigmatower.program.programs import Program
from sigmatower.program.values import walk

ITEM = {"float32": 4, "float64": 8}
# A product's sums are cut into pieces whose factors stay in cache. At width 1024 that takes 40% off
# a backward pass. Weights that lie far apart fill few of the cache's sets, so those are shorter.
_LONGEST_SUM, _LONGEST_STRIDED_SUM = 256, 128
# A product with fewer multiplications of vectors in a tile is not worth a kernel of its own.
_FEWEST_UNROLLED = 4096
# Nor is a shared step with fewer terms.
_FEWEST_IN_RUNS = 1024


class Lines(NamedTuple):
    """A view, as a kernel takes it."""

    start: Word
    offsets: NDArray[np.int32]
    #: Bytes from one component to the next.
    stride: int
    kind: str

    @property
    def table(self) -> Word:
        return Word(self.offsets.astype(np.int32).tobytes())


class Place(NamedTuple):
    """Where a buffer's values lie, or their gradients."""

    start: Word
    #: Bytes from one feature to the next, and from one component to the next.
    pitch: int
    stride: int
    kind: str

    def of(self, view: View) -> Lines:
        feature, component = np.divmod(view.at, view.buffer.components)
        offsets = feature * self.pitch + component * self.stride
        return Lines(self.start, offsets, self.stride, self.kind)


def dense(start: Word, buffer: Buffer) -> Place:
    """An array of shape (size, width)."""
    item = ITEM[buffer.slot.dtype]
    return Place(start, item, buffer.slot.width * item, buffer.slot.dtype)


def padded(vectors: int) -> int:
    """Bytes for a line. Lines a multiple of eight vectors apart would crowd into few cache sets."""
    return (vectors + (vectors % 8 == 0)) * HOST.vector_bytes


def blocks(total: int, most: int) -> Iterator[tuple[int, int, int]]:
    """(start, size, count) for the fewest blocks that cover `total`, as even as can be."""
    count = -(-total // most)
    size, larger = divmod(total, count)
    if larger:
        yield 0, size + 1, larger
    yield larger * (size + 1), size, count - larger


def register_blocks(lines: int, columns: int) -> Iterator[tuple[tuple[int, int, int], ...]]:
    """One register for each sum and each column, and one for the factor of a line."""
    for across in blocks(columns, 4 if HOST.registers == 32 else 3):
        for down in blocks(lines, min(8, (HOST.registers - 1) // across[1] - 1)):
            yield down, across


def divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


def in_runs(
    arrays: list[Lines], writes: Sequence[Write], double: bool
) -> tuple[list[Lines], int, int]:
    """Shared arrays with one term for each run, and the lanes and vectors that a run takes.

    Along a run, each array stays on one number or moves to the next.
    """
    dtype, terms = "float64" if double else "float32", len(arrays[0].offsets)
    if terms < _FEWEST_IN_RUNS or any(lines.kind not in (dtype, TILE) for lines in arrays):
        return arrays, 1, 1
    gaps = np.diff([lines.offsets for lines in arrays])
    moving = gaps[:, 0] == ITEM[dtype]
    (ends,) = np.nonzero((gaps != ITEM[dtype] * moving[:, None]).any(0))
    run = int(np.gcd.reduce(ends + 1, initial=terms))
    lanes = divisor(run, HOST.lanes(double))
    results = zip(writes, moving[-len(writes) :], strict=True)
    if lanes == 1 or not all(moves or write == "add" for write, moves in results):
        return arrays, 1, 1
    groups = divisor(run // lanes, 8)
    runs = [
        lines._replace(offsets=lines.offsets[:: lanes * groups], kind=RUN if moves else lines.kind)
        for lines, moves in zip(arrays, moving, strict=True)
    ]
    return runs, lanes, groups


class Forward:
    def __init__(self, chain: Chain, groups: int, saved: Mapping[Buffer, Word]) -> None:
        """`saved` has the values that lie in the block that the backward pass is handed."""
        self.chain, self.groups, self.saved, self.views = chain, groups, saved, lower(chain)
        self.dtype = next(slot.dtype for slot in chain.slots if slot.per_row)
        self.calls, self.item = Calls(self.dtype == "float64"), ITEM[self.dtype]
        self.lanes = HOST.lanes(self.calls.double)
        self.rows = self.lanes * groups
        self.values: dict[Buffer, Place] = {}
        self.idle: list[tuple[list[int | Word], int, int]] = []

    def store_outputs(self) -> None:
        for index in self.chain.outputs:
            view, array = self.views[index], Word(("value", index))
            if view.buffer.slot.per_row:
                self.move("store", array, self.value(view), view.components)
            else:
                result = Buffer(self.chain.slots[index])
                self.values[result] = dense(array, result)
                self.compute(copy(view, result.whole), "after")

    def vectors(self, view: View) -> int:
        return self.groups * view.components

    def tile(self, buffer: Buffer, start: Word | None = None) -> Place:
        pitch = padded(self.groups * buffer.components)
        start = start or Word(Scratch(buffer.lines * pitch))
        return Place(start, pitch, self.groups * HOST.vector_bytes, TILE)

    def new_tile(self, buffer: Buffer, start: Word | None = None, zeros: bool = False) -> Place:
        """With its line of padding set to zero, or with all its lines."""
        tile, first = self.tile(buffer, start), 0 if zeros else buffer.slot.width
        if count := (buffer.lines - first) * tile.pitch // self.item:
            self.calls.add("tile", moves.clear, (), tile.start.plus(first * tile.pitch), count)
        return tile

    def shared(self, buffer: Buffer) -> Place:
        return dense(self.calls.new("shared", buffer.elements * ITEM[buffer.slot.dtype]), buffer)

    def move(
        self, mode: Literal["repeat", "zero", "store"], array: Word, lines: Lines, size: int
    ) -> None:
        width = len(lines.offsets)
        array = array._replace(step=self.rows * width * self.item)
        words = array, lines.start, lines.table, Word("rows"), width * self.item, size, self.groups
        if width <= self.lanes // 2:
            self.calls.add("tile", moves.interleave, (mode, width), *words)
        else:
            self.calls.add("tile", moves.transpose, (mode, min(width, self.lanes)), *words, width)

    def apply(
        self,
        section: str,
        program: Program,
        operands: Sequence[View | Lines],
        results: Sequence[tuple[Write, Lines]],
    ) -> None:
        """Outside the section "tile", all the arrays are shared."""
        writes, written = zip(*results, strict=True)
        unread = written[0]._replace(start=Word("zero"), kind=TILE)
        arrays = [
            unread if i not in program.used else self.value(x) if isinstance(x, View) else x
            for i, x in enumerate(operands)
        ] + list(written)
        target, double, groups = HOST, self.calls.double, self.groups
        if section != "tile":
            double = any(lines.kind == "float64" for lines in arrays) or program.needs_double
            arrays, lanes, groups = in_runs(arrays, writes, double)
            target = tiles.scalar(HOST, double, lanes)
        words = [word for lines in arrays for word in (lines.start, lines.table, lines.stride)]
        options = program, tuple(lines.kind for lines in arrays), writes, groups
        terms = len(arrays[0].offsets)
        self.calls.add(section, tiles.apply, options, terms, *words, target=target, double=double)

    def product(
        self,
        a: tuple[Word, int, int],
        b: Lines,
        c: Lines,
        shape: tuple[int, int],
        add: bool,
        careful: str = "",
    ) -> None:
        """C = A·B for each run of B. A has its strides, and `shape` is C's lines and vectors."""
        runs = len(c.offsets) // shape[0]
        total = len(b.offsets) // runs
        pieces = -(-total // (_LONGEST_SUM if a[2] == self.item else _LONGEST_STRIDED_SUM))
        length = -(-total // pieces)
        gaps = np.unique(np.diff(b.offsets.reshape(runs, total))).tolist()
        # With narrower vectors, on Arm or an old x86, LLVM spills the unrolled sums.
        regular = len(gaps) == 1 and length >= 8 and HOST.vector_bytes >= 32 and not careful
        units = [stride * (stride == self.item) for stride in a[1:]]
        for first in range(0, total, length):
            sizes = min(length, total - first), runs, total, shape[0]
            for (top, tall, down), (left, wide, across) in register_blocks(*shape):
                shift, options = left * HOST.vector_bytes, (tall, wide, add or first > 0, careful)
                count, work = runs * down * across, tall * wide * sizes[0]
                known = (
                    (*units, *gaps) if regular and count * work >= _FEWEST_UNROLLED else (0, 0, 0)
                )
                self.calls.add(
                    "tile",
                    tiles.product,
                    (*options, known),
                    *(a[0].plus(top * a[1] + first * a[2]), *a[1:]),
                    *(b.start.plus(shift), b.table.plus(4 * first)),
                    *(c.start.plus(shift), c.table.plus(4 * top), down, across, *sizes),
                )
                self.spare(count, work)

    def spare(self, blocks: int, work: int) -> None:
        """The last call leaves the memory idle over this many blocks of this much work each."""
        words = self.calls.sections["tile"][-1].words
        words += Word("zero"), 0
        self.idle.append((words, blocks, work))

    def weight(self, step: Product) -> tuple[Word, int, int]:
        """Its start, and its strides from output to output and from input to input."""
        first = self.value(step.weight.pick(np.array([0])))
        down, along = step.op.strides
        return first.start.plus(int(first.offsets[0])), down * self.item, along * self.item

    def value(self, view: View) -> Lines:
        def missing(buffer: Buffer) -> list[Buffer]:
            known = buffer in self.values or self.recall(buffer)
            return [] if known else [source for step in buffer.makers for source in step.sources]

        for buffer in walk([view.buffer], missing):
            if buffer not in self.values:
                self.make(buffer)
        return self.values[view.buffer].of(view)

    def recall(self, buffer: Buffer) -> bool:
        """Take a value from the forward pass, if it was saved."""
        return False

    def make(self, buffer: Buffer) -> None:
        array = Word(("value", buffer.input))
        if buffer.slot.per_row:
            place = self.new_tile(buffer, self.saved.get(buffer))
            if not buffer.makers:
                self.move("repeat", array, place.of(buffer.whole), buffer.components)
        else:
            place = self.shared(buffer) if buffer.makers else dense(array, buffer)
        self.values[buffer] = place
        for step in buffer.makers:
            if isinstance(step, Product):
                shape = step.op.outputs, self.vectors(step.x)
                self.product(
                    self.weight(step), self.value(step.x), place.of(buffer.whole), shape, False
                )
            else:
                self.compute(step, "tile" if buffer.slot.per_row else "before")

    def compute(self, step: Map, section: str) -> None:
        result = self.values[step.result.buffer].of(step.result)
        self.apply(section, step.program, step.operands, [(step.write, result)])
