"""The kernels that work on one tile: a few dozen rows of a chain, with all their components.

In a tile the vector lanes run across rows, so no width wastes lanes and weights need no packing.
Each feature is one line of `groups` × `size` vectors: for each group of rows, its components.

Every kernel takes the number of real rows in the tile as its second argument. Strides are in bytes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeAlias

from sigmatower.kernels.cpu.evaluation import Evaluation
from sigmatower.kernels.cpu.ir import Function, Integer
from sigmatower.kernels.cpu.machine import Target
from sigmatower.kernels.cpu.vectors import STORAGE, Vectors
from sigmatower.program.programs import Program

#: How a result is written: to a tile, added to a tile, or added to one vector per feature.
Write: TypeAlias = Literal["store", "add", "sum"]


def _at(f: Function, pointer: str, *terms: tuple[Integer, Integer]) -> str:
    for index, stride in terms:
        pointer = f.offset(pointer, f.mul(index, stride), "i8")
    return pointer


def product(target: Target, double: bool, lines: int, vectors: int, add: bool) -> Function:
    """C = A·B or C += A·B, in blocks of `lines` × `vectors` that stay in registers.

    Arguments: A, B, C; A's strides down and along; B's and C's line strides; blocks down and
    across; and the length of the sum.
    """
    f = Function()
    v, width = Vectors(f, target, double), target.vector_bytes
    a, b, c = (f.word(i, "ptr") for i in range(3))
    a_down, a_along, b_down, c_down, down, across, length = (f.word(i) for i in range(3, 10))
    block = [(i, j) for i in range(lines) for j in range(vectors)]
    with f.loop(0, across) as n, f.loop(0, down) as m:
        top = f.mul(m, lines)
        a_lines = [_at(f, a, (f.add(top, i), a_down)) for i in range(lines)]
        panel = _at(f, b, (n, vectors * width))
        corner = _at(f, c, (n, vectors * width), (top, c_down))
        sums = {key: f.variable(v.type, "zeroinitializer") for key in block}
        with f.loop(0, length) as k:
            right = [v.load(_at(f, panel, (k, b_down), (j, width))) for j in range(vectors)]
            for i in range(lines):
                left = v.broadcast(_at(f, a_lines[i], (k, a_along)))
                for j in range(vectors):
                    sums[i, j].set(v.apply("fma", left, right[j], sums[i, j].get()))
        for i, j in block:
            pointer, total = _at(f, corner, (i, c_down), (j, width)), sums[i, j].get()
            v.store(v.apply("add", v.load(pointer), total) if add else total, pointer)
    return f


def _shuffle(v: Vectors, a: str, b: str, picks: Iterable[int]) -> str:
    mask = ", ".join(f"i32 {pick}" for pick in picks)
    return v.function(f"shufflevector {v.type} {a}, {v.type} {b}, {v.of('i32')} <{mask}>")


def _permuted(v: Vectors, vectors: Sequence[str], source: Callable[[int], int]) -> list[str]:
    """Element i of the result is element source(i), counting through all the vectors."""
    results = []
    for start in range(0, len(vectors) * v.lanes, v.lanes):
        result, places = vectors[0], [divmod(source(start + i), v.lanes) for i in range(v.lanes)]
        for j, vector in enumerate(vectors):
            picks = (v.lanes + lane if k == j else i for i, (k, lane) in enumerate(places))
            result = _shuffle(v, result, vector, picks)
        results.append(result)
    return results


def _transposed(v: Vectors, square: list[str]) -> list[str]:
    """Swap the off-diagonal blocks at each scale."""
    square, span = list(square), 1
    while span < v.lanes:
        for i in (i for i in range(v.lanes) if not i & span):
            a, b = square[i], square[i + span]
            for shift in (0, span):
                picks = (shift + (j - span + v.lanes if j & span else j) for j in range(v.lanes))
                square[i + shift] = _shuffle(v, a, b, picks)
        span *= 2
    return square


def transpose(
    target: Target, double: bool, mode: Literal["repeat", "zero", "store", "whole"], features: int
) -> Function:
    """Move between a tile and an array of shape (size, rows, width), `features` features at a time.

    "repeat" loads, filling up with a real row so that no lane computes anything that a real
    one does not; "zero" loads and fills with zeros; "store" stores. "whole" stores every row, and
    whole vectors, into an array with room for them.

    Arguments: array, tile; the array's component and row strides; the tile's line stride; size,
    groups and width.
    """
    f = Function()
    v, lanes = Vectors(f, target, double), target.lanes(double)
    array, tile = f.word(0, "ptr"), f.word(1, "ptr")
    component_stride, row_stride, pitch, size, groups, width = (f.word(i) for i in range(2, 8))
    with f.loop(0, width, lanes) as left:
        # Features past the width repeat the last one, in both directions.
        last = f.sub(width, 1)
        lines = [_at(f, tile, (f.minimum(f.add(left, j), last), pitch)) for j in range(features)]
        inside = v.first(f.sub(width, left))
        with f.loop(0, size) as component, f.loop(0, groups) as group:
            along = f.add(f.mul(group, size), component), target.vector_bytes
            corner = f.offset(_at(f, array, (component, component_stride)), left, v.element)
            rows = []
            for i in range(lanes):
                row, mask = f.add(f.mul(group, lanes), i), "" if mode == "whole" else inside
                if mode in ("zero", "store"):
                    real = f.less(row, "%part")
                    mask = f(f"select i1 {real}, {v.mask} {mask}, {v.mask} zeroinitializer")
                if mode != "whole":
                    row = f.minimum(row, f.sub("%part", 1))
                rows.append((_at(f, corner, (row, row_stride)), mask))
            if mode in ("repeat", "zero"):
                square = _transposed(v, [v.load(pointer, mask=mask) for pointer, mask in rows])
                for line, vector in reversed(list(zip(lines, square, strict=False))):
                    v.store(vector, _at(f, line, along))  # backwards: the real last feature wins
            else:
                square = [v.load(_at(f, line, along)) for line in lines]
                square = _transposed(v, square + ["zeroinitializer"] * (lanes - features))
                for (pointer, mask), vector in zip(rows, square, strict=True):
                    v.store(vector, pointer, mask=mask)
    return f


def interleave(
    target: Target, double: bool, mode: Literal["repeat", "zero", "store"], width: int
) -> Function:
    """`transpose` for a width of a few features, whose rows are many to a vector."""
    f = Function()
    v, lanes = Vectors(f, target, double), target.lanes(double)
    array, tile = f.word(0, "ptr"), f.word(1, "ptr")
    component_stride, _, pitch, size, groups = (f.word(i) for i in range(2, 7))
    with f.loop(0, size) as component, f.loop(0, groups) as group:
        first_row = _at(f, array, (component, component_stride))
        along = f.add(f.mul(group, size), component), target.vector_bytes
        lines = [_at(f, tile, (j, pitch), along) for j in range(width)]
        real = f.sub("%part", f.mul(group, lanes))
        pieces = [
            (f.offset(first_row, f.add(f.mul(group, width), j), v.type), v.first(left))
            for j, left in enumerate(f.sub(f.mul(real, width), j * lanes) for j in range(width))
        ]
        if mode == "store":
            loaded = [v.load(line) for line in lines]
            by_row = _permuted(v, loaded, lambda i: i % width * lanes + i // width)
            for (pointer, mask), vector in zip(pieces, by_row, strict=True):
                v.store(vector, pointer, mask=mask)
        else:
            loaded = [v.load(pointer, mask=mask) for pointer, mask in pieces]
            for j, vector in enumerate(
                _permuted(v, loaded, lambda i: i % lanes * width + i // lanes)
            ):
                if mode == "repeat":
                    filler = v.broadcast(f.offset(first_row, j, v.element))
                    vector = v.apply("select", v.first(real), vector, filler)
                v.store(vector, lines[j])
    return f


def apply(
    target: Target,
    double: bool,
    program: Program,
    shared: Sequence[str],
    writes: Sequence[Write],
    groups: int,
) -> Function:
    """Run a program on a tile. `shared` holds each operand's dtype, or "" if it is a tile.

    Arguments: the width, then a pointer and a feature stride for each operand and result. An
    operand that all rows share is an array of shape (size, width), or (size,) if its stride is 0.
    """
    f = Function()
    v = Vectors(f, target, double)
    evaluation = Evaluation(v, program, groups)
    copies = evaluation.copies
    sizes = [size or 1 for size in program.sizes] + [len(r.values) for r in program.results]
    width = f.word(0)
    arrays = [(f.word(1 + 2 * i, "ptr"), f.word(2 + 2 * i)) for i in range(len(sizes))]
    scratch = f.word(1 + 2 * len(sizes), "ptr") if f.scratch else ""
    with f.loop(0, width) as feature, f.loop(0, groups, copies) as group:
        lines = [_at(f, pointer, (feature, stride)) for pointer, stride in arrays]
        starts = [
            _at(f, line, (group, size * target.vector_bytes))
            for line, size in zip(lines, sizes, strict=True)
        ]
        held: dict[tuple[int, Integer], str] = {}
        partial: dict[int, str] = {}

        def vector_at(index: int, component: Integer, copy: int) -> str:
            return f.offset(starts[index], f.add(copy * sizes[index], component), v.type)

        def read(index: int, component: Integer, copy: int) -> str:
            if not shared[index]:
                return v.load(vector_at(index, component, copy))
            if copy == 0:
                length = f(f"select i1 {f.less(0, arrays[index][1])}, i64 {width}, i64 1")
                pointer = f.offset(lines[index], f.mul(component, length), STORAGE[shared[index]])
                held[index, component] = v.broadcast(pointer, shared[index])
            return held[index, component]

        def write(result: int, component: Integer, copy: int, vector: str) -> None:
            index = len(shared) + result
            mode, pointer = writes[result], vector_at(index, component, copy)
            if mode == "sum":
                partial[result] = v.apply("add", partial[result], vector) if copy else vector
                if copy < copies - 1:
                    return
                vector, pointer = partial[result], f.offset(lines[index], component, v.type)
            v.store(vector if mode == "store" else v.apply("add", v.load(pointer), vector), pointer)

        evaluation.write(copies, read, write, scratch)
    return f


def driver() -> Function:
    """Make the same calls for each tile of a part.

    Arguments: the parts' tables; the words in a table; how much each word grows from one tile to
    the next; and the rows in a tile. A table is the part's number of rows, then for each call the
    kernel's address, the call's length in words, and its arguments.
    """
    f = Function()
    length, steps, tile = f.word(1), f.word(2, "ptr"), f.word(3)
    table = f.offset(f.word(0, "ptr"), f.mul("%part", length), "i64")
    rows = f.word(0, base=table)
    with f.loop(0, rows, tile) as done:
        real = f.minimum(f.sub(rows, done), tile)
        position = f.variable("i64", 1)
        with f.below(position, length) as here:
            call = f.offset(table, here, "i64")
            kernel, arguments = f.word(0, "ptr", call), f.offset(call, 2, "i64")
            f.do(f"call void {kernel}(ptr {arguments}, i64 {real})")
            position.set(f.add(here, f.word(1, base=call)))
        with f.loop(0, length) as i:
            moved = f.add(f.word(i, base=table), f.word(i, base=steps))
            f.do(f"store i64 {moved}, ptr {f.offset(table, i, 'i64')}")
    return f
