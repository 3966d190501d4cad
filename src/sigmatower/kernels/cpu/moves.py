"""The kernels that move numbers: between arrays and tiles, and from sum to sum.

One that moves a tile takes the number of real rows in it as its second argument.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from sigmatower.kernels.cpu.ir import Function, Integer
from sigmatower.kernels.cpu.machine import Target
from sigmatower.kernels.cpu.tiles import at, line, prefetch, scalar
from sigmatower.kernels.cpu.vectors import STORAGE, Vectors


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

    Arguments: the array, the tile and its table; the array's rows and row stride; size, groups
    and width.
    """
    f = Function()
    v, lanes = Vectors(f, target, double), target.lanes(double)
    array, tile, table = (f.word(i, "ptr") for i in range(3))
    total, row_stride, size, groups, width = (f.word(i) for i in range(3, 8))
    component_stride = f.mul(total, row_stride)
    with f.loop(0, width, lanes) as left:
        # Features past the width repeat the last one, in both directions.
        last = f.sub(width, 1)
        lines = [line(f, tile, table, f.minimum(f.add(left, j), last)) for j in range(features)]
        inside = v.first(f.sub(width, left))
        with f.loop(0, size) as component, f.loop(0, groups) as group:
            along = f.add(f.mul(component, groups), group), target.vector_bytes
            corner = f.offset(at(f, array, (component, component_stride)), left, v.element)
            rows = []
            for i in range(lanes):
                row, mask = f.add(f.mul(group, lanes), i), "" if mode == "whole" else inside
                if mode in ("zero", "store"):
                    real = f.less(row, "%part")
                    mask = f(f"select i1 {real}, {v.mask} {mask}, {v.mask} zeroinitializer")
                if mode != "whole":
                    row = f.minimum(row, f.sub("%part", 1))
                rows.append((at(f, corner, (row, row_stride)), mask))
                if mode != "whole":  # the same place in the next tile
                    prefetch(f, at(f, rows[-1][0], (f.mul(groups, lanes), row_stride)))
            if mode in ("repeat", "zero"):
                square = _transposed(v, [v.load(pointer, mask=mask) for pointer, mask in rows])
                for start, vector in reversed(list(zip(lines, square, strict=False))):
                    v.store(vector, at(f, start, along))  # backwards: the real last feature wins
            else:
                square = [v.load(at(f, start, along)) for start in lines]
                square = _transposed(v, square + ["zeroinitializer"] * (lanes - features))
                # Some processors take ten times as long over a masked store.
                spare = f.minimum(f.sub(width, left), f.sub("%part", f.mul(group, lanes)))
                cut = f.less(spare, lanes) if mode == "store" else "false"
                for masked in (False, True):
                    with f.when(f(f"icmp eq i1 {cut}, {int(masked)}")):
                        for (pointer, mask), vector in zip(rows, square, strict=True):
                            v.store(vector, pointer, mask=mask * masked)
    return f


def interleave(
    target: Target, double: bool, mode: Literal["repeat", "zero", "store"], width: int
) -> Function:
    """`transpose` for a width of a few features, whose rows are many to a vector."""
    f = Function()
    v, lanes = Vectors(f, target, double), target.lanes(double)
    array, tile, table = (f.word(i, "ptr") for i in range(3))
    total, row_stride, size, groups = (f.word(i) for i in range(3, 7))
    component_stride = f.mul(total, row_stride)
    with f.loop(0, size) as component, f.loop(0, groups) as group:
        first_row = at(f, array, (component, component_stride))
        along = f.add(f.mul(component, groups), group), target.vector_bytes
        lines = [at(f, line(f, tile, table, j), along) for j in range(width)]
        real = f.sub("%part", f.mul(group, lanes))
        pieces = [
            (f.offset(first_row, f.add(f.mul(group, width), j), v.type), v.first(left))
            for j, left in enumerate(f.sub(f.mul(real, width), j * lanes) for j in range(width))
        ]
        if mode == "store":
            loaded = [v.load(start) for start in lines]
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


def _sweep(f: Function, target: Target, double: bool, count: str) -> Iterator[tuple[Vectors, str]]:
    """Two loops over `count` numbers: by whole vectors, then one at a time."""
    whole = f(f"and i64 {count}, {-target.lanes(double)}")
    loops: list[tuple[Target, Integer, str]] = [
        (target, 0, whole),
        (scalar(target, double), whole, count),
    ]
    for own, start, stop in loops:
        with f.loop(start, stop, own.lanes(double)) as index:
            yield Vectors(f, own, double), index


def clear(target: Target, double: bool) -> Function:
    """Arguments: an array, and how many numbers to set to zero."""
    f = Function()
    array = f.word(0, "ptr")
    for v, index in _sweep(f, target, double, f.word(1)):
        v.store("zeroinitializer", f.offset(array, index, v.element))
    return f


def fold(target: Target, double: bool, source: str) -> Function:
    """Add a matrix of dtype `source` to another.

    Arguments: the first and its stride down; the second and its strides down and along; lines and
    columns. A vector is written whole, so only a scalar target takes any stride along.
    """
    f = Function()
    a, a_down, b, b_down, b_along = (f.word(i, "ptr" if i in (0, 2) else "i64") for i in range(5))
    with f.loop(0, f.word(5)) as i:
        a_line, b_line = at(f, a, (i, a_down)), at(f, b, (i, b_down))
        for v, j in _sweep(f, target, double, f.word(6)):
            added = v.convert(v.load(f.offset(a_line, j, STORAGE[source]), source), source, v.dtype)
            pointer = at(f, b_line, (j, b_along))
            v.store(v.apply("add", v.load(pointer), added), pointer)
    return f


def fold_lanes(target: Target, double: bool, dtype: str) -> Function:
    """Add the lanes of vectors, of shape (width, size), to numbers of shape (size, width).

    Arguments: the vectors, the numbers, which have this dtype; width and size.
    """
    f = Function()
    v, vectors, numbers = Vectors(f, target, double), f.word(0, "ptr"), f.word(1, "ptr")
    width, size = f.word(2), f.word(3)
    with f.loop(0, width) as i, f.loop(0, size) as k:
        vector = v.load(f.offset(vectors, f.add(f.mul(i, size), k), v.type))
        number = f.offset(numbers, f.add(f.mul(k, width), i), STORAGE[dtype])
        v.add_lanes(v.convert(vector, v.dtype, dtype), number, STORAGE[dtype])
    return f


def deposit(target: Target, double: bool, dtype: str, add: bool = True) -> Function:
    """Add or store plain lines of a tile, in a matrix of this dtype with a column for each row.

    Arguments: the tile and its table; the matrix and its stride down; and the number of lines.
    """
    f = Function()
    tile, table, matrix = (f.word(i, "ptr") for i in range(3))
    with f.loop(0, f.word(4)) as i:
        source, total = line(f, tile, table, i), at(f, matrix, (i, f.word(3)))
        for v, j in _sweep(f, target, double, "%part"):
            pointer = f.offset(total, j, STORAGE[dtype])
            prefetch(f, at(f, pointer, (16, f.word(3))))  # each line lies on a page of its own
            after = v.load(f.offset(source, j, v.element))
            if add:
                after = v.apply("add", v.convert(v.load(pointer, dtype), dtype, v.dtype), after)
            v.store(v.convert(after, v.dtype, dtype), pointer, dtype)
    return f
