"""The lower triangle of A·Aᵀ in float64, which is half a general product, and its Cholesky factor.

Each element comes from a dot product of two lines, so the lanes run along the lines and nothing is
packed. Arrays are given by address, and strides in elements.
"""

import struct
from collections.abc import Iterator

from sigmatower.kernels.cpu import threads
from sigmatower.kernels.cpu.calls import kernel
from sigmatower.kernels.cpu.ir import Function, Integer
from sigmatower.kernels.cpu.machine import HOST, Target
from sigmatower.kernels.cpu.vectors import Vectors

# The result is made in strips. A chunk of each of a strip's lines stays in the second cache, and
# meets a few of the lines before it at a time, which stay in the first.
_STRIP, _CHUNK = 60, 512


def _block(v: Vectors) -> tuple[int, int]:
    """The rows and columns of the dot products that are held in registers."""
    return (4, 6) if v.target.registers == 32 else (3, 4)


def _dots(
    v: Vectors, a: str, pitch: str, stop: str, left: str, start: Integer, end: str
) -> Iterator[tuple[str, list[str], str]]:
    """A loop over one block of columns of the triangle, in the strip of rows that ends at `stop`.

    It gives the row, the block's columns as far as the element's own, and the vector whose lanes
    add up to the dot product of those two lines between `start` and `end`.
    """
    f, (tall, wide) = v.function, _block(v)

    def line(index: str) -> str:
        """Lines past the strip's end repeat its last, and give no element."""
        return f.offset(a, f.mul(f.minimum(index, f.sub(stop, 1)), pitch), v.element)

    whole = f(f"and i64 {end}, {-v.lanes}")
    columns = [f.add(left, j) for j in range(wide)]
    first = f.intrinsic("i64", "smax.i64", ("i64", f.sub(stop, _STRIP)), ("i64", left))
    with f.loop(first, stop, tall) as top:
        rows = [f.add(top, i) for i in range(tall)]
        down, across = [line(i) for i in rows], [line(j) for j in columns]
        sums = [[f.variable(v.type, "zeroinitializer") for _ in columns] for _ in rows]

        def accumulate(k: str, mask: str = "") -> None:
            held = [v.load(f.offset(each, k, v.element), mask=mask) for each in down]
            for j, each in enumerate(across):
                y = v.load(f.offset(each, k, v.element), mask=mask)
                for x, totals in zip(held, sums, strict=True):
                    totals[j].set(v.apply("fma", x, y, totals[j].get()))

        with f.loop(start, whole, v.lanes) as k:
            accumulate(k)
        with f.when(f.less(whole, end)):
            accumulate(whole, v.first(f.sub(end, whole)))
        edges = [f(f"select i1 {f.less(i, stop)}, i64 {f.add(i, 1)}, i64 0") for i in rows]
        for j, column in enumerate(columns):
            for row, edge, totals in zip(rows, edges, sums, strict=True):
                with f.when(f.less(column, edge)):
                    yield row, columns[: j + 1], totals[j].get()


def strips(target: Target) -> Function:
    """A part makes one strip. Arguments: A and the result; their strides; A's lines and length."""
    f = Function()
    v = Vectors(f, target, True)
    a, result = f.word(0, "ptr"), f.word(1, "ptr")
    pitch, result_pitch, count, length = (f.word(i) for i in range(2, 6))
    stop = f.sub(count, f.mul("%part", _STRIP))  # the longest strips go first
    with f.loop(0, length, _CHUNK) as start, f.loop(0, stop, _block(v)[1]) as left:
        end = f.minimum(f.add(start, _CHUNK), length)
        for i, (*_, j), total in _dots(v, a, pitch, stop, left, start, end):
            place = f.offset(result, f.add(f.mul(i, result_pitch), j), v.element)
            v.add_lanes(total, place, v.element)
    return f


def cholesky(target: Target) -> Function:
    """Arguments: a contiguous matrix and its factor; their order; what to add to the diagonal."""
    f = Function()
    v = Vectors(f, target, True)
    matrix, factor, count, shift = (
        f.word(0, "ptr"),
        f.word(1, "ptr"),
        f.word(2),
        f.word(3, "double"),
    )

    def place(array: str, i: str, j: str) -> str:
        return f.offset(array, f.add(f.mul(i, count), j), "double")

    def read(array: str, i: str, j: str) -> str:
        return f(f"load double, ptr {place(array, i, j)}")

    stops = f.loop(f(f"urem i64 {count}, {_STRIP}"), f.add(count, 1), _STRIP)
    with stops as stop, f.loop(0, stop, _block(v)[1]) as left:
        for i, (*earlier, j), vector in _dots(v, factor, count, stop, left, 0, left):
            total = f.intrinsic(
                "double",
                f"vector.reduce.fadd.v{v.lanes}f64",
                ("double", "-0.0"),
                (v.type, vector),
                flags="reassoc",
            )
            for k in earlier:
                term = f(f"fmul double {read(factor, i, k)}, {read(factor, j, k)}")
                total = f(f"fadd double {total}, {term}")
            rest = f(f"fsub double {read(matrix, i, j)}, {total}")
            with f.when(f.less(j, i)):
                quotient = f(f"fdiv double {rest}, {read(factor, j, j)}")
                f.do(f"store double {quotient}, ptr {place(factor, i, j)}")
            with f.when(f(f"icmp eq i64 {i}, {j}"), rarely=True):
                root = f.intrinsic(
                    "double", "sqrt.f64", ("double", f(f"fadd double {rest}, {shift}"))
                )
                f.do(f"store double {root}, ptr {place(factor, i, j)}")
    return f


def add_square(result: int, result_pitch: int, a: int, pitch: int, count: int, length: int) -> None:
    """Add the triangle for `count` lines of this length."""
    arguments = struct.pack("6Q", a, result, pitch, result_pitch, count, length)
    threads.run(kernel(strips, HOST), arguments, -(-count // _STRIP), threads.count())


def factorise(factor: int, matrix: int, count: int, shift: float) -> None:
    """Write the lower triangle L with L·Lᵀ = matrix + shift, on one thread.

    Unless that sum is positive definite, L's last element is NaN or zero.
    """
    threads.run(kernel(cholesky, HOST), struct.pack("3Qd", matrix, factor, count, shift), 1, 1)
