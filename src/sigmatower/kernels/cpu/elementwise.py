"""Run a program over whole arrays: the kernel, then its launcher.

A part is a range of the flattened elements. Its last vector is masked and goes through the same
instructions, so a value depends on neither its position nor the number of threads. A gradient
that is a sum is gathered per part in float64, and the parts are added in order.
"""

import functools
import struct
from array import array
from collections.abc import Collection, Sequence

from sigmatower.kernels.cpu import threads
from sigmatower.kernels.cpu.evaluation import Evaluation
from sigmatower.kernels.cpu.ir import Function, Integer, Variable
from sigmatower.kernels.cpu.machine import HOST, Kernel, Target
from sigmatower.kernels.cpu.memory import address_of, allocate
from sigmatower.kernels.cpu.vectors import STORAGE, Vectors
from sigmatower.kernels.layout import Kind, Shape, lay_out, with_results
from sigmatower.program.programs import Program

# Vector instructions that are worth a second thread: about 10 µs of them.
_SMALLEST_SHARED_WORK = 60_000
# Elements up to which gathering a strided operand costs less than one call to copy it.
_MOST_GATHERED = 2048
_ZERO, _pack_sum = array("d", [0]), struct.Struct("7Q").pack


def generate(
    program: Program,
    kinds: Sequence[Kind],
    dtypes: Sequence[str],
    target: Target,
    interleaved: Collection[int] = (),
) -> tuple[Function, int]:
    """The kernel, and roughly its instructions per vector.

    Its arguments are total, columns, period, elements per part, and one pointer per operand and
    result, and one to any working memory, of which each part has its own. `kinds` and `dtypes`
    describe the operands. In the stacks listed as `interleaved`, the components of an element lie
    side by side.
    """
    f = Function()
    v = Vectors(f, target, dtypes[0] == "float64" or program.needs_double)
    evaluation = Evaluation(v, program)
    total, columns, period, chunk = (f.word(i) for i in range(4))
    lengths: dict[Kind, Integer] = {"full": total, "scalar": 1, "row": columns, "column": period}

    kinds, dtypes, outputs = with_results(program, kinds, dtypes)
    pointers = [f.word(4 + i, "ptr") for i in range(len(kinds))]
    for index, result in enumerate(program.results, len(program.sizes)):
        if kinds[index] != "full":
            mine = f.mul(f.mul("%part", len(result.values)), lengths[kinds[index]])
            pointers[index] = f.offset(pointers[index], mine, "double")
    scratch = (
        f.offset(f.word(4 + len(kinds), "ptr"), f.mul("%part", f.scratch), "i8")
        if f.scratch
        else ""
    )

    start = f.mul("%part", chunk)
    stop = f.minimum(total, f.add(start, chunk))
    position = f.variable("i64", start)
    next_column = f.variable("i64", f(f"urem i64 {start}, {columns}"))
    next_row = f.variable("i64", f(f"urem i64 {f(f'udiv i64 {start}, {columns}')}, {period}"))
    with f.below(position, stop) as here:
        column, row = next_column.get(), next_row.get()
        count = f.minimum(f.sub(columns, column), f.sub(stop, here))
        origins: dict[Kind, Integer] = {"full": here, "scalar": 0, "row": column, "column": row}

        def address(index: int, component: Integer, along: Integer = 0) -> str:
            kind, element = kinds[index], STORAGE[dtypes[index]]
            if index in interleaved:
                origin = f.mul(f.add(origins[kind], along), program.sizes[index])
                return f.offset(pointers[index], f.add(origin, component), element)
            origin = f.add(origins[kind], f.mul(component, lengths[kind]))
            return f.offset(f.offset(pointers[index], origin, element), along, element)

        def fixed(index: int) -> bool:
            return kinds[index] in ("scalar", "column")

        # Unrolled code keeps in registers what stays the same along a row.
        arrays, wide = [*evaluation.operands, *outputs], v.of("double")
        held: dict[tuple[int, Integer], str] = {}
        sums: dict[tuple[int, Integer], Variable] = {}
        for index, component in arrays if evaluation.unrolled else ():
            if fixed(index) and index < len(program.sizes):
                held[index, component] = v.broadcast(address(index, component), dtypes[index])
            elif fixed(index):
                sums[index, component] = f.variable(wide, "zeroinitializer")

        def step(along: str, copies: int, mask: str = "") -> None:
            offsets = [f.add(along, copy * v.lanes) for copy in range(copies)]

            def prefetch(index: int, pointer: str, copy: int, to_write: bool) -> None:
                """It never faults, and gains a tenth on up to three large arrays. A program as
                short as ReLU's runs ahead by itself, and would lose as much."""
                line = not mask and copy * target.vector_bytes % 64 == 0
                if line and kinds[index] == "full" and len(arrays) <= 3 and evaluation.length > 12:
                    ahead = "ptr", f.offset(pointer, 2048, "i8")
                    hints = (("i32", hint) for hint in (int(to_write), 3, 1))
                    f.intrinsic("void", "prefetch.p0", ahead, *hints)

            def read(index: int, component: Integer, copy: int) -> str:
                if (index, component) in held:
                    return held[index, component]
                if fixed(index):
                    return v.broadcast(address(index, component), dtypes[index])
                pointer = address(index, component, offsets[copy])
                step = program.sizes[index] if index in interleaved else 1
                prefetch(index, pointer, copy, False)
                stored = v.load(pointer, dtypes[index], mask, step)
                return v.convert(stored, dtypes[index], v.dtype)

            def write(result: int, component: Integer, copy: int, vector: str) -> None:
                index, _ = key = len(program.sizes) + result, component
                vector = v.convert(vector, v.dtype, dtypes[index])
                if fixed(index):
                    if mask:
                        vector = f(
                            f"select {v.mask} {mask}, {wide} {vector}, {wide} zeroinitializer"
                        )
                    if key in sums:
                        sums[key].set(f(f"fadd {wide} {sums[key].get()}, {vector}"))
                    else:
                        v.add_lanes(vector, address(*key), "double")
                    return
                pointer = address(*key, offsets[copy])
                if kinds[index] == "row":
                    vector = f(f"fadd {wide} {v.load(pointer, 'float64', mask)}, {vector}")
                prefetch(index, pointer, copy, True)
                v.store(vector, pointer, dtypes[index], mask)

            evaluation.write(copies, read, write, scratch)

        cost, whole = evaluation.length + 8 * len(arrays), "0"
        # In long unrolled code masks cost nothing, and a second body would double the compiling.
        if cost < 3000 or not evaluation.unrolled:
            copies = evaluation.copies
            whole = f.sub(count, f(f"urem i64 {count}, {copies * v.lanes}"))
            with f.loop(0, whole, copies * v.lanes) as along:
                step(along, copies)
        with f.loop(whole, count, v.lanes) as along:
            step(along, 1, v.first(f.sub(count, along)))
        for key, variable in sums.items():
            v.add_lanes(variable.get(), address(*key), "double")
        position.set(f.add(here, count))
        next_column.set(0)
        next_row.set(f(f"select i1 {f.less(f.add(row, 1), period)}, i64 {f.add(row, 1)}, i64 0"))
    return f, cost // v.lanes + 1


@functools.lru_cache(256)
def _compile(
    program: Program, kinds: tuple[Kind, ...], dtypes: tuple[str, ...], interleaved: frozenset[int]
) -> tuple[Kernel, int]:
    function, cost = generate(program, kinds, dtypes, HOST, interleaved)
    return Kernel(function), cost


@functools.cache
def _adder(element: str) -> Kernel:
    """Add up the parts' sums, of shape (parts, components, length), and round them to `element`.

    After the two addresses come those three sizes, and the result's strides.
    """
    f = Function()
    source, target = f.word(0, "ptr"), f.word(1, "ptr")
    parts, components, length, across, along = (f.word(i) for i in range(2, 7))
    with f.loop(0, components) as component, f.loop(0, length) as i:
        total = f.variable("double", "0.0")
        with f.loop(0, parts) as part:
            place = f.add(f.mul(f.add(f.mul(part, components), component), length), i)
            term = f(f"load double, ptr {f.offset(source, place, 'double')}")
            total.set(f(f"fadd double {total.get()}, {term}"))
        value = total.get() if element == "double" else f(f"fptrunc double {total.get()} to float")
        place = f.add(f.mul(component, across), f.mul(i, along))
        f.do(f"store {element} {value}, ptr {f.offset(target, place, element)}")
    return Kernel(f)


class Launch:
    """A program bound to its operands' shapes and dtypes, ready for their addresses."""

    def __init__(
        self,
        program: Program,
        shapes: Sequence[Shape],
        dtypes: Sequence[str],
        interleaved: Collection[int] = (),
        turned: Collection[int] = (),
    ) -> None:
        """Of the `interleaved` stacks, those that it is quicker not to copy are read in place.

        A sum for one of the `turned` is written interleaved too, unless it is repeated.
        """
        self.layout = layout = lay_out(program, shapes)
        kinds = tuple(operand.kind for operand in layout.operands)
        self.interleaved = frozenset(
            i
            for i in interleaved
            if layout.total <= _MOST_GATHERED and not layout.operands[i].repeat
        )
        self._kernel, cost = _compile(program, kinds, tuple(dtypes), self.interleaved)
        self._total = layout.total
        words = 4 + len(kinds) + len(layout.results) + bool(self._kernel.scratch)
        pack = struct.Struct(f"{words}Q").pack
        self._pack = functools.partial(pack, layout.total, layout.columns, layout.period)
        self._most_threads = max(1, 2 * layout.total * cost // _SMALLEST_SHARED_WORK)
        #: The dtype of each result. A sum that has further to go stays in float64.
        self.dtypes = [dtypes[result.like or 0] for result in program.results]
        self._sums: list[tuple[int, int, Kernel, tuple[int, ...]]] = []
        for i, (placed, result) in enumerate(zip(layout.results, program.results, strict=True)):
            if placed.kind != "full":
                if placed.repeat or self.dtypes[i] != "float32":
                    self.dtypes[i] = "float64"
                size, length = len(result.values), placed.length
                strides = (1, size) if result.like in turned and not placed.repeat else (length, 1)
                adder = _adder(STORAGE[self.dtypes[i]])
                self._sums.append((len(kinds) + i, size * length, adder, (size, length, *strides)))
        self._simple = self._most_threads == 1 and not (self._sums or self._kernel.scratch)

    def __call__(self, *addresses: int) -> None:
        """Of each operand and then of each result, contiguous and repeated as the layout says."""
        if self._simple:
            self._kernel.call(self._pack(self._total, *addresses), 0)
            return
        workers = 1 if self._most_threads == 1 else min(threads.count(), self._most_threads)
        parts = workers if self._sums or workers == 1 else workers * threads.parts_per_thread()
        pointers, partial_sums = list(addresses), []
        for position, count, _, _ in self._sums:
            partial_sums.append(_ZERO * (parts * count))
            pointers[position] = partial_sums[-1].buffer_info()[0]
        if self._kernel.scratch:
            scratch = allocate(parts * self._kernel.scratch)
            pointers.append(address_of(scratch))
        chunk = -(-self._total // (64 * parts)) * 64
        threads.run(self._kernel, self._pack(chunk, *pointers), parts, workers)
        for position, _, adder, sizes in self._sums:
            adder.call(_pack_sum(pointers[position], addresses[position], parts, *sizes), 0)
