"""The kernels that compute on one tile: a few dozen rows of a chain, with all their components.

In a tile the vector lanes run across rows, so no width wastes lanes and weights need no packing.
Each feature is one line of vectors: for each component, its `groups` of rows. A kernel finds the
lines in a table of 32-bit offsets, so they may lie in any order. Offsets and strides are in bytes.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from sigmatower.kernels.cpu.evaluation import Evaluation
from sigmatower.kernels.cpu.ir import Function, Integer, Variable
from sigmatower.kernels.cpu.machine import Target
from sigmatower.kernels.cpu.vectors import STORAGE, Vectors
from sigmatower.program.programs import Program

Write: TypeAlias = Literal["store", "add", "max"]
#: What stands for each element of an array: a vector for each group of rows, one vector that all
#: groups add to, neighbouring numbers of a shared array, or one number of the dtype that is named.
TILE, LANES, RUN = "tile", "lanes", "run"


def scalar(target: Target, double: bool, lanes: int = 1) -> Target:
    """With one lane or a few, for arrays that all rows share."""
    return target._replace(vector_bytes=lanes * (8 if double else 4))


def at(f: Function, pointer: str, *terms: tuple[Integer, Integer]) -> str:
    for index, stride in terms:
        pointer = f.offset(pointer, f.mul(index, stride), "i8")
    return pointer


def line(f: Function, pointer: str, table: str, index: Integer) -> str:
    offset = f(f"load i32, ptr {f.offset(table, index, 'i32')}")
    return f.offset(pointer, f(f"zext i32 {offset} to i64"), "i8")


def _term(v: Vectors, gradient: str, factor: str, total: str, careful: bool) -> str:
    """total + gradient·factor. If `careful`, a gradient of zero adds nothing."""
    added = v.apply("fma", gradient, factor, total)
    if not careful:
        return added
    return v.apply("select", v.apply("equal", gradient, v.constant(0)), total, added)


def prefetch(f: Function, pointer: str) -> None:
    """Ask for a cache line. No address can fault."""
    f.intrinsic("void", "prefetch.p0", ("ptr", pointer), ("i32", 0), ("i32", 2), ("i32", 1))


def _read_ahead(f: Function, position: Variable, size: str) -> None:
    """Ask for the next bytes of memory that a later call will read."""
    with f.loop(0, size, 64) as offset:
        prefetch(f, f.offset(position.get(), offset, "i8"))
    position.set(f.offset(position.get(), size, "i8"))


def _unrolled(f: Function, count: str, times: int) -> Iterator[str]:
    """A loop whose body is written several times over, and once more for the remainder."""
    whole = f(f"and i64 {count}, {-times}")
    with f.loop(0, whole, times) as first:
        yield from (f.add(first, i) for i in range(times))
    if times > 1:
        with f.loop(whole, count) as index:
            yield index


def product(
    target: Target,
    double: bool,
    lines: int,
    vectors: int,
    add: bool,
    careful: str,
    known: tuple[int, int, int] = (0, 0, 0),
) -> Function:
    """C = A·B or C += A·B, in blocks of `lines` × `vectors` that stay in registers.

    Arguments: A and its strides down and along; B and its table; C and its table; blocks down and
    across; the length of the sum; the number of such products, and B's and C's lines in each; and
    memory to prefetch, with the bytes for each block.

    If `careful` is "A" or "B", that factor is a gradient, and its zeros add nothing.

    `known` has A's strides and the bytes between B's lines, each 0 unless it is fixed. With the
    last, the sum is unrolled and needs a sixth fewer instructions, which is a tenth of the time on
    a core that another thread shares.
    """
    f = Function()
    v, width = Vectors(f, target, double), target.vector_bytes
    a, a_down, a_along, pitch = (
        f.word(0, "ptr"),
        known[0] or f.word(1),
        known[1] or f.word(2),
        known[2],
    )
    b, b_tables, c, c_tables = (f.word(i, "ptr") for i in range(3, 7))
    down, across, length, runs, depth, height = (f.word(i) for i in range(7, 13))
    block = [(i, j) for i in range(lines) for j in range(vectors)]
    ahead = f.variable("ptr", f.word(13, "ptr"))
    with f.loop(0, runs) as run, f.loop(0, across) as n, f.loop(0, down) as m:
        _read_ahead(f, ahead, f.word(14))
        top = f.mul(m, lines)
        a_lines = [at(f, a, (f.add(top, i), a_down)) for i in range(lines)]
        panel, b_table = (
            at(f, b, (n, vectors * width)),
            f.offset(b_tables, f.mul(run, depth), "i32"),
        )
        sums = {key: f.variable(v.type, "zeroinitializer") for key in block}
        corner, first = at(f, c, (n, vectors * width)), f.add(f.mul(run, height), top)
        for i in range(lines * add):  # a wide layer's gradient is far from the cache
            for offset in range(0, vectors * width, 64):
                prefetch(f, f.offset(line(f, corner, c_tables, f.add(first, i)), offset, "i8"))
        b_first = line(f, panel, b_table, 0)
        for k in _unrolled(f, length, 4 if pitch else 1):
            b_line = at(f, b_first, (k, pitch)) if pitch else line(f, panel, b_table, k)
            right = [v.load(f.offset(b_line, j, v.type)) for j in range(vectors)]
            for i in range(lines):
                left = v.broadcast(at(f, a_lines[i], (k, a_along)))
                for j in range(vectors):
                    pair = (right[j], left) if careful == "B" else (left, right[j])
                    sums[i, j].set(_term(v, *pair, sums[i, j].get(), bool(careful)))
        for i in range(lines):
            c_line = line(f, corner, c_tables, f.add(first, i))
            for j in range(vectors):
                pointer, total = f.offset(c_line, j, v.type), sums[i, j].get()
                v.store(v.apply("add", v.load(pointer), total) if add else total, pointer)
    return f


def outer(target: Target, double: bool, tall: int, wide: int, add: bool, careful: bool) -> Function:
    """C[o, i] = Σ G[o]·X[i] over runs and along lines, with each lane apart: a weight's gradient.

    Arguments: G, its table and its lines in a run; the same for X; C and its strides down and
    along; blocks down and across; runs; the bytes of a line, and from one vector to the next;
    and memory to prefetch, with the bytes for each block.
    """
    f = Function()
    v = Vectors(f, target, double)
    g, g_table, x, x_table, c = (f.word(i, "ptr") for i in (0, 1, 3, 4, 6))
    height, breadth, c_down, c_along = (f.word(i) for i in (2, 5, 7, 8))
    down, across, runs, length, step = (f.word(i) for i in range(9, 14))
    block = [(i, j) for i in range(tall) for j in range(wide)]
    ahead = f.variable("ptr", f.word(14, "ptr"))
    with f.loop(0, down) as m, f.loop(0, across) as n:
        _read_ahead(f, ahead, f.word(15))
        top, left = f.mul(m, tall), f.mul(n, wide)
        sums = {key: f.variable(v.type, "zeroinitializer") for key in block}
        with f.loop(0, runs) as run:
            g_first, x_first = f.add(f.mul(run, height), top), f.add(f.mul(run, breadth), left)
            g_lines = [line(f, g, g_table, f.add(g_first, i)) for i in range(tall)]
            x_lines = [line(f, x, x_table, f.add(x_first, j)) for j in range(wide)]
            with f.loop(0, length, step) as k:
                factors = [v.load(f.offset(pointer, k, "i8")) for pointer in x_lines]
                for i, pointer in enumerate(g_lines):
                    gradient = v.load(f.offset(pointer, k, "i8"))
                    for j, factor in enumerate(factors):
                        sums[i, j].set(_term(v, gradient, factor, sums[i, j].get(), careful))
        for i, j in block:
            pointer = at(f, c, (f.add(top, i), c_down), (f.add(left, j), c_along))
            total = sums[i, j].get()
            v.store(v.apply("add", v.load(pointer), total) if add else total, pointer)
    return f


def apply(
    target: Target,
    double: bool,
    program: Program,
    kinds: Sequence[str],
    writes: Sequence[Write],
    groups: int,
) -> Function:
    """Run a program. `kinds` has the kind of each operand, then of each result.

    With several lanes, a result that is a number is added to. Arguments: the number of terms, then
    for each operand and result its start, its table, and the stride between its components.
    """
    f = Function()
    v = Vectors(f, target, double)
    evaluation = Evaluation(v, program, groups)
    copies, scratch = evaluation.copies, f.word(1 + 3 * len(kinds), "ptr") if f.scratch else ""
    first = len(program.sizes)
    arrays = [(f.word(1 + 3 * i, "ptr"), f.word(2 + 3 * i, "ptr")) for i in range(len(kinds))]
    strides = [
        groups * target.vector_bytes if kind == TILE else f.word(3 + 3 * i)
        for i, kind in enumerate(kinds)
    ]
    moving = [kind in (TILE, RUN) for kind in kinds]
    with f.loop(0, f.word(0)) as term:
        lines = [line(f, start, table, term) for start, table in arrays]
        with f.loop(0, groups, copies) as group:
            starts = [
                at(f, start, (group, target.vector_bytes * moves))
                for start, moves in zip(lines, moving, strict=True)
            ]
            held: dict[tuple[int, Integer], str] = {}

            def place(index: int, component: Integer, copy: int) -> str:
                along = copy, target.vector_bytes * moving[index]
                return at(f, starts[index], (component, strides[index]), along)

            def read(index: int, component: Integer, copy: int) -> str:
                if kinds[index] not in STORAGE:
                    return v.load(place(index, component, copy))
                if copy == 0:
                    held[index, component] = v.broadcast(place(index, component, 0), kinds[index])
                return held[index, component]

            def write(result: int, component: Integer, copy: int, vector: str) -> None:
                index = first + result
                if not moving[index]:
                    if copy:
                        vector = v.apply("add", held[index, component], vector)
                    held[index, component] = vector
                    if copy < copies - 1:
                        return
                if kinds[index] in STORAGE and v.lanes > 1:
                    v.add_lanes(vector, place(index, component, 0), v.element)
                    return
                if writes[result] != "store":
                    before = read(index, component, copy)
                    if writes[result] == "add":
                        vector = v.apply("add", before, vector)
                    else:
                        vector = v.apply("select", v.apply("less", before, vector), vector, before)
                dtype = kinds[index] if kinds[index] in STORAGE else v.dtype
                v.store(v.convert(vector, v.dtype, dtype), place(index, component, copy), dtype)

            evaluation.write(copies, read, write, scratch)
    return f
