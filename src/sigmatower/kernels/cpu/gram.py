"""The lower triangle of A·Aᵀ in float64, which is half the work of a general product.

Each element is a dot product of two lines, so the lanes run along the lines and nothing is packed.
"""

import struct

from sigmatower.kernels.cpu import threads
from sigmatower.kernels.cpu.calls import kernel
from sigmatower.kernels.cpu.ir import Function
from sigmatower.kernels.cpu.machine import HOST, Target
from sigmatower.kernels.cpu.vectors import Vectors

# A part makes one strip of the result. A chunk of each of the strip's lines stays in the second
# cache, and meets a few of the lines before it at a time, which stay in the first.
_STRIP, _CHUNK = 60, 512


def strips(target: Target) -> Function:
    """Arguments: A and the result; their line strides, in elements; A's lines and their length."""
    f = Function()
    v = Vectors(f, target, True)
    tall, wide = (4, 6) if target.registers == 32 else (3, 4)
    a, result = f.word(0, "ptr"), f.word(1, "ptr")
    pitch, result_pitch, count, length = (f.word(i) for i in range(2, 6))
    stop = f.sub(count, f.mul("%part", _STRIP))  # the longest strips go first

    def line(index: str) -> str:
        """Lines past the strip's end repeat its last, and are not stored."""
        return f.offset(a, f.mul(f.minimum(index, f.sub(stop, 1)), pitch), v.element)

    with f.loop(0, length, _CHUNK) as start, f.loop(0, stop, wide) as left:
        end = f.minimum(f.add(start, _CHUNK), length)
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
            for i, totals in zip(rows, sums, strict=True):
                edge = f(f"select i1 {f.less(i, stop)}, i64 {f.add(i, 1)}, i64 0")
                for j, total in zip(columns, totals, strict=True):
                    with f.when(f.less(j, edge)):
                        place = f.offset(result, f.add(f.mul(i, result_pitch), j), v.element)
                        v.add_lanes(total.get(), place, v.element)
    return f


def add_square(result: int, result_pitch: int, a: int, pitch: int, count: int, length: int) -> None:
    """Add the triangle for `count` lines of this length. Arrays are given by address and stride."""
    arguments = struct.pack("6Q", a, result, pitch, result_pitch, count, length)
    threads.run(kernel(strips, HOST), arguments, -(-count // _STRIP), threads.count())
