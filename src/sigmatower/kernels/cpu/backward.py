"""Write the calls that compute a chain's gradients, one tile of rows at a time.

Only the results of costly steps are saved by the forward pass; the rest are computed again. The
gradient of a shared array is summed lane by lane over a thread's tiles, and finished after them.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from sigmatower.kernels.chain import Chain, Linear
from sigmatower.kernels.cpu import moves, tiles
from sigmatower.kernels.cpu.calls import Scratch, Word
from sigmatower.kernels.cpu.forward import (
    ITEM,
    Forward,
    Lines,
    Place,
    dense,
    padded,
    register_blocks,
)
from sigmatower.kernels.cpu.machine import HOST
from sigmatower.kernels.cpu.tiles import LANES, TILE, Write
from sigmatower.kernels.cpu.views import Buffer, Map, Product, View, copying
from sigmatower.program import programs
from sigmatower.program.programs import Program
from sigmatower.program.values import walk

# A result that is a sum of fewer terms is quicker to compute again than to read back.
_FEWEST_SAVED_INPUTS, _FEWEST_SAVED_TERMS = 9, 4
# The most weights whose gradient is summed lane by lane, which takes a vector for each.
_MOST_IN_LANES = 1 << 13


@functools.lru_cache(256)
def _with_values(gradient: Program, forward: Program) -> Program:
    return Program(gradient.sizes, gradient.results + forward.results)


def is_costly(buffer: Buffer) -> bool:
    if not (buffer.slot.per_row and buffer.makers):
        return False
    step = buffer.makers[-1]
    if isinstance(step, Product):
        return step.op.inputs >= _FEWEST_SAVED_INPUTS
    return step.write != "store" and len(step.result.at) >= _FEWEST_SAVED_TERMS * buffer.slot.width


class Backward(Forward):
    """From the gradients of the outputs `given` to those of the inputs `wanted`."""

    def __init__(
        self,
        chain: Chain,
        groups: int,
        saved: Mapping[Buffer, Word],
        wanted: Sequence[int],
        given: Sequence[int],
        careful: bool,
    ) -> None:
        super().__init__(chain, groups, saved)
        self.careful = careful
        #: It is NaN if any gradient is, for a chain that may then need a careful pass.
        self.alarm = self.calls.new("sums", 64) if chain.singular and not careful else None
        self.gradients: dict[Buffer, Place] = {}
        self.lane_sums: dict[Buffer, Place] = {}
        self.totals: dict[Hashable, Lines] = {}
        #: Products whose weight gradient waits for their input to be computed again.
        self.waiting: dict[Buffer, list[tuple[Product, Lines]]] = defaultdict(list)

        def sources(buffer: Buffer) -> list[Buffer]:
            moving = [s for s in buffer.makers if isinstance(s, Product) or s.write != "max"]
            return [source for step in moving for source in step.sources]

        order = walk([self.views[index].buffer for index in given], sources)
        self.active = {self.views[index].buffer for index in wanted}
        for buffer in order:
            if self.active.intersection(sources(buffer)):
                self.active.add(buffer)
        for index in given:
            if self.views[index].buffer in self.active:
                self.seed(index)
        inputs = [self.views[index].buffer for index in wanted]
        # Those in tiles come first, since any of them may add to the others.
        for buffer in sorted(dict.fromkeys(order[::-1] + inputs), key=self.section, reverse=True):
            if buffer in self.active:
                self.finish(buffer)
        if first := next((buffer for buffer in self.values if buffer in saved), None):
            self.prefetch(first, saved[first].plus(saved[first].step))

    def recall(self, buffer: Buffer) -> bool:
        if buffer in self.saved:
            self.values[buffer] = self.tile(buffer, self.saved[buffer])
            self.prefetch(buffer, self.saved[buffer])
        return buffer in self.saved

    def prefetch(self, buffer: Buffer, start: Word) -> None:
        """Have the products since the last saved value was read bring this one into the cache."""
        size = buffer.lines * self.tile(buffer, start).pitch
        total = sum(blocks * work for _, blocks, work in self.idle)
        for words, blocks, work in self.idle:
            share = -(-size * work // (64 * total)) * 64
            words[-2:], start = (start, share), start.plus(blocks * share)
        self.idle.clear()

    def section(self, buffer: Buffer) -> str:
        """Where the gradient of this buffer is passed on."""
        return "tile" if buffer.slot.per_row else "after"

    def gradient(self, buffer: Buffer) -> Place:
        """It starts at zero."""
        if buffer not in self.gradients:
            if self.section(buffer) == "tile":
                place = self.new_tile(buffer, zeros=True)
            else:
                array = Word(("gradient", buffer.input))
                place = self.shared(buffer) if buffer.makers else dense(array, buffer)
                double = buffer.slot.dtype == "float64"
                self.calls.add(
                    "after", moves.clear, (), place.start, buffer.elements, double=double
                )
            self.gradients[buffer] = place
        return self.gradients[buffer]

    def target(self, section: str, view: View, alone: bool = True) -> tuple[Write, Lines]:
        """How and where a call writes its share of a gradient, if `alone` in doing so or not."""
        buffer = view.buffer
        if section != self.section(buffer):
            if buffer not in self.lane_sums:
                size = HOST.vector_bytes
                start = self.calls.new("sums", buffer.elements * size)
                # With components a whole width apart, they would crowd into one cache set.
                self.lane_sums[buffer] = Place(start, buffer.components * size, size, LANES)
            return "add", self.lane_sums[buffer].of(view)
        if section == "tile" and buffer not in self.gradients and alone and view.covers():
            self.gradients[buffer] = self.new_tile(buffer)
            return "store", self.gradients[buffer].of(view)
        return "add", self.gradient(buffer).of(view)

    def seed(self, index: int) -> None:
        view, array = self.views[index], Word(("gradient", index))
        given, section = Buffer(self.chain.slots[index]), self.section(view.buffer)
        if section == "after":
            place = dense(array, given)
        elif view.buffer not in self.gradients and view.covers():
            self.move("zero", array, self.target(section, view)[1], view.components)
            return
        else:
            place = self.tile(given)
            self.move("zero", array, place.of(given.whole), view.components)
        source = place.of(given.whole.unstacked())
        self.apply(section, copying(), [source], [self.target(section, view.unstacked())])

    def finish(self, buffer: Buffer) -> None:
        """Pass on a gradient to which nothing more will be added."""
        place = self.gradient(buffer)
        if sums := self.lane_sums.get(buffer):
            words = sums.start, place.start, buffer.slot.width, buffer.components
            self.calls.add("after", moves.fold_lanes, [buffer.slot.dtype], *words)
        for step in buffer.makers:
            if isinstance(step, Product):
                self.reverse_product(step, place.of(buffer.whole))
            else:
                self.reverse_map(step, place.of(step.result))
        for step, gradient in self.waiting.pop(buffer, ()):
            self.weight_gradient(step, gradient)
        if not buffer.makers:
            self.deliver(buffer, place)

    def deliver(self, buffer: Buffer, place: Place) -> None:
        if buffer.slot.per_row:
            array = Word(("gradient", buffer.input))
            self.move("store", array, place.of(buffer.whole), buffer.components)
        if self.alarm and buffer.slot.per_row:
            lines = place.of(buffer.whole.unstacked())
            alarm = Lines(self.alarm, 0 * lines.offsets, 0, LANES)
            self.apply("tile", copying(), [lines], [("add", alarm)])
        elif self.alarm:
            words = place.start, 0, self.alarm, 0, 0, 1, buffer.elements
            self.calls.add("after", moves.fold, [buffer.slot.dtype], *words)

    def reverse_map(self, step: Map, gradient: Lines) -> None:
        buffer = step.result.buffer
        wanted = tuple(
            i for i in sorted(step.program.used) if step.operands[i].buffer in self.active
        )
        if not wanted:
            return
        program = programs.careful(step.program) if self.careful else step.program
        program, section = programs.vjp(program, wanted, (0,)), self.section(buffer)
        views = [step.operands[i] for i in wanted]
        written = [view.buffer for view in views]
        results = [self.target(section, view, written.count(view.buffer) == 1) for view in views]
        unknown = buffer not in self.values and buffer not in self.saved
        if self.waiting[buffer] and unknown and len(buffer.makers) == 1:
            # The step's value shares most of its work with its gradient.
            program, place = _with_values(program, step.program), self.new_tile(buffer)
            results.append(("store", place.of(step.result)))
            self.values[buffer] = place
        self.apply(section, program, [*step.operands, gradient], results)

    def reverse_product(self, step: Product, gradient: Lines) -> None:
        x = step.x.buffer
        if x in self.active:
            (write, lines), (start, down, along) = self.target("tile", step.x), self.weight(step)
            shape = step.op.inputs, self.vectors(step.x)
            self.product((start, along, down), gradient, lines, shape, write == "add")
        if step.weight.buffer in self.active:
            if (
                x in self.active
                and x not in self.values
                and self.section(step.weight.buffer) != "tile"
            ):
                self.waiting[x].append((step, gradient))
            else:
                self.weight_gradient(step, gradient)

    def weight_gradient(self, step: Product, gradient: Lines) -> None:
        """Keeping the lanes apart costs a pass over the weights for each tile, and turning the
        input so that its features lie across the lanes costs a pass over the input."""
        inputs, outputs, _ = step.op
        length = self.vectors(step.x) * (len(step.x.at) // inputs)
        few = min(outputs, 4 * inputs) <= 2 * length
        if outputs == 1 or (few and inputs * outputs <= _MOST_IN_LANES):
            self.outer(step, gradient, self.target("tile", step.weight), None)
        else:
            self.turned(step, gradient)

    def outer(
        self, step: Product, gradient: Lines, target: tuple[Write, Lines], group: int | None
    ) -> None:
        """The sum over one group of rows, or over all."""
        (inputs, outputs, _), x, (write, total) = step.op, self.value(step.x), target
        shift, size = (group or 0) * HOST.vector_bytes, HOST.vector_bytes
        pitch = int(total.offsets[:2][-1] - total.offsets[0])
        down, along = (pitch * stride for stride in step.op.strides)
        sizes = len(x.offsets) // inputs, self.vectors(step.x) * size
        for (top, tall, lines), (left, wide, across) in register_blocks(outputs, inputs):
            self.calls.add(
                "tile",
                tiles.outer,
                (tall, wide, write == "add", self.careful),
                *(gradient.start.plus(shift), gradient.table.plus(4 * top), outputs),
                *(x.start.plus(shift), x.table.plus(4 * left), inputs),
                total.start.plus(int(total.offsets[0]) + shift + top * down + left * along),
                *(down, along, lines, across, *sizes, size if group is None else x.stride),
            )
            self.spare(lines * across, tall * wide * sizes[0] * self.vectors(step.x))

    def turned(self, step: Product, gradient: Lines) -> None:
        """The side that is turned lies along the lines of the sum, which are best the weight's."""
        (inputs, outputs, transposed), x = step.op, self.value(step.x)
        vectors = self.vectors(step.x)
        if transposed and not self.careful and (np.diff(x.offsets) == padded(vectors)).all():
            x, gradient, inputs, outputs, transposed = gradient, x, outputs, inputs, False
        across = -(-inputs // self.lanes)

        def lines(start: Word, count: int, pitch: int) -> Lines:
            return Lines(start, np.arange(count, dtype=np.int32) * pitch, 0, TILE)

        pitch, length = across * HOST.vector_bytes, vectors * self.lanes
        turned = lines(Word(Scratch(length * padded(across))), length, padded(across))
        # A weight that is used again, as it is by reverse mode, adds to the same sum.
        key = step.weight.buffer, int(step.weight.at[0]), inputs, outputs, transposed
        if first := key not in self.totals:
            self.totals[key] = lines(self.calls.new("sums", outputs * pitch), outputs, pitch)
        total = self.totals[key]
        for run in range(len(x.offsets) // inputs):
            words = turned.start, x.start, x.table.plus(4 * run * inputs), 0, padded(across)
            options = "whole", min(inputs, self.lanes)
            self.calls.add("tile", moves.transpose, options, *words, 1, vectors, inputs)
            start = gradient.start.plus(int(gradient.offsets[run * outputs]))
            factors = start, padded(vectors), self.item
            self.product(factors, turned, total, (outputs, across), True, "A" * self.careful)
        if first:
            weight = self.gradient(step.weight.buffer).start.plus(key[1] * self.item)
            down, along = (self.item * n for n in Linear(inputs, outputs, transposed).strides)
            target = tiles.scalar(HOST, self.calls.double) if transposed else HOST
            arrays = total.start, pitch, weight, down, along, outputs, inputs
            self.calls.add("after", moves.fold, [self.dtype], *arrays, target=target)


class RowGradients(Backward):
    """Each row's own gradients: even that of a shared array is a tile, and none is summed."""

    def __init__(
        self, chain: Chain, groups: int, wanted: Sequence[int], given: Sequence[int], add: bool
    ) -> None:
        self._add = add
        super().__init__(chain, groups, {}, wanted, given, chain.singular)

    def section(self, buffer: Buffer) -> str:
        return "tile"

    def weight_gradient(self, step: Product, gradient: Lines) -> None:
        target = self.target("tile", step.weight)
        for group in range(self.groups):
            self.outer(step, gradient, target, group)

    def reverse_map(self, step: Map, gradient: Lines) -> None:
        """Term by term, a product of two shared matrices would take several times as long."""
        result = step.result.buffer
        if not step.product or result.slot.dtype != self.dtype:
            return super().reverse_map(step, gradient)
        (inputs, outputs, transposed), x, weight = step.product
        whole = self.gradients[result].of(result.whole)
        shape, careful = (inputs, self.groups), "B" * self.careful
        if x.buffer in self.active:
            (write, lines), (start, down, along) = self.target("tile", x), self.weight(step.product)
            self.product((start, along, down), whole, lines, shape, write == "add", careful)
        if weight.buffer in self.active:
            # For each output, its row of the weight is a sum over the runs of x.
            places = np.arange(inputs * outputs)
            places = places.reshape(inputs, outputs).T.ravel() if transposed else places
            (write, lines), values = self.target("tile", weight.pick(places)), self.value(x)
            factors = values.start.plus(int(values.offsets[0])), self.item, inputs * self.item
            turned = whole._replace(offsets=whole.offsets.reshape(-1, outputs).T.ravel())
            self.product(factors, turned, lines, shape, write == "add", careful)
        return None

    def deliver(self, buffer: Buffer, place: Place) -> None:
        dtype, every = buffer.slot.dtype, buffer.whole.unstacked()
        lines = place.of(every._replace(at=every.at.reshape(-1, buffer.components).T.ravel()))
        matrix = Word(("gradient", buffer.input), step=self.rows * ITEM[dtype])
        words = lines.start, lines.table, matrix, Word(("stride", buffer.input)), buffer.elements
        self.calls.add("tile", moves.deposit, [dtype, self._add], *words)
