"""Run a program over whole arrays: the kernel, then its launcher.

Each lane of the grid takes one of the flattened elements. When a gradient is a sum there are fewer
lanes, and each takes every `stride`-th element. The stride is a whole number of the layout's
cycles, so a lane meets the same parameters throughout, and gathers their gradients in float64. The
caller adds up the lanes. There are no atomics, so a sum is the same at every run.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from sigmatower.kernels.cuda.blocks import Blocks, indent, schedule
from sigmatower.kernels.layout import Kind, Operand, Shape, lay_out, with_results
from sigmatower.program.formula import lower
from sigmatower.program.programs import Program
from sigmatower.program.values import in_order, most_live

WARPS = 4
# With this many registers to a thread, an SM still holds 16 warps. Indices take some more.
_REGISTERS = 96
# A longer kernel is bound by arithmetic, and more elements to a thread only slow its compilation.
_INSTRUCTIONS = 2000
# Lanes of a kernel that sums: at 4 elements a thread, 8 warps or more on each of 132 SMs.
SUMMING_LANES = 2**18
# A column's cycle can be the whole array. So its rows are padded to segments of this many lanes,
# which the kernel adds up itself.
_SEGMENT = 32

_POINTERS = {"float64": "*fp64", "float32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16"}
_SIZES = "total", "columns", "period", "stride"


@dataclass(frozen=True, eq=False)
class Source:
    #: Each argument's type, as Triton spells it.
    signature: dict[str, str]
    body: list[str]
    #: Neighbouring elements that one thread takes, and elements in a block of threads.
    vector: int
    block: int
    #: Lanes to each partial sum.
    segment: int


@functools.lru_cache(256)
def generate(
    program: Program, kinds: Sequence[Kind], dtypes: Sequence[str], by_value: tuple[bool, ...]
) -> Source:
    """The kernel for operands of these kinds and dtypes, whatever their sizes.

    Its arguments are the operands, the results, the four sizes, and whether all of those allow
    vector loads. An operand passed by value is the bits of a float64.
    """
    double = dtypes[0] == "float64" or program.needs_double
    lowered = lower(program.values, double)

    kinds, dtypes, outputs = with_results(program, kinds, dtypes)
    by_value += (False,) * len(program.results)
    sums = {key: "sum{}_{}".format(*key) for key in outputs if kinds[key[0]] != "full"}
    segment = _SEGMENT if sums and "column" in kinds else 1

    peak = max(most_live(list(schedule(lowered))), most_live(in_order(lowered)))
    registers, length = peak * (1 + double) + 2 * len(sums), len(in_order(lowered))
    vector = {"float64": 2, "float32": 4}.get(dtypes[0], 8)  # 16 bytes
    while vector > 1 and (vector * registers > _REGISTERS or vector * length > _INSTRUCTIONS):
        vector //= 2
    b = Blocks(32 * WARPS * vector, double)

    def read(index: int, component: int) -> str:
        if by_value[index]:
            number = f"array{index}.to(tl.int64).to(tl.float64, bitcast=True)"
            return b.broadcast(b.convert(number, "float64", b.dtype))
        offset = {
            "full": f"{component} * total + element, inside",
            "scalar": f"{component}",
            "row": f"{component} * columns + column",
            "column": f"{component} * period + row % period",
        }[kinds[index]]
        loaded = b.convert(f"tl.load(array{index} + {offset})", dtypes[index], b.dtype)
        return b.broadcast(loaded) if kinds[index] == "scalar" else loaded

    def write(position: int, name: str) -> str:
        index, component = outputs[position]
        stored = b.convert(name, b.dtype, dtypes[index])
        if (index, component) in sums:
            return f"{sums[index, component]} += tl.where(inside, {stored}, zero)"
        return f"tl.store(array{index} + {component} * total + element, {stored}, inside)"

    signature = {
        f"array{i}": "i64" if by_value[i] else _POINTERS[dtype] for i, dtype in enumerate(dtypes)
    }
    body = _over_lanes(b.evaluate(lowered, read, write), sums, b.size, segment)
    if vector > 1:
        # Roundings that change nothing, and prove to the compiler that it may load vectors.
        proofs = [f"{n} = {n} // {vector} * {vector}" for n in _SIZES if n != "period"]
        for name in (name for name, kind in signature.items() if kind != "i64"):
            rounded = f"({name}.to(tl.int64) // 16 * 16).to({name}.dtype)"
            proofs.append(f"{name} = tl.multiple_of({rounded}, 16)")
        body = ["if aligned != 0:", *indent(proofs + body), "else:", *indent(body)]
    body = [f"{size} = {size}.to(tl.int64)" for size in _SIZES] + body  # for the interpreter
    signature |= dict.fromkeys(_SIZES, "i64") | {"aligned": "i32"}
    return Source(signature, body, vector, b.size, segment)


def _over_lanes(
    step: list[str], sums: dict[tuple[int, int], str], block: int, segment: int
) -> list[str]:
    """Wrap the statements for one element in those that find each lane's elements."""
    width = f"((columns + {segment - 1}) // {segment} * {segment})"
    lines = [
        "block = tl.program_id(0).to(tl.int64)",
        f"lane = block * {block} + tl.arange(0, {block})",
        f"row = lane // {width}",
        f"column = lane % {width}",
    ]
    if not sums:
        return [*lines, "element = lane", "inside = element < total", *step]
    count = block // segment
    lines += [
        "first = lane" if segment == 1 else "first = row * columns + column",
        "used = first < stride" if segment == 1 else "used = (first < stride) & (column < columns)",
        f"zero = tl.full([{block}], 0, tl.float64)",
        *(f"{name} = zero" for name in sums.values()),
        "start = tl.full([], 0, tl.int64)",
        "while start < total:",
        *indent(["element = start + first", "inside = used & (element < total)", *step]),
        "    start += stride",
    ]
    for (index, component), name in sums.items():
        place = f"({component} * tl.num_programs(0).to(tl.int64) + block) * {count}"
        total = name if segment == 1 else f"tl.sum(tl.reshape({name}, [{count}, {segment}]), 1)"
        lines.append(f"tl.store(array{index} + {place} + tl.arange(0, {count}), {total})")
    return lines


class Launch:
    """A program bound to its operands' shapes and dtypes: the kernel, its grid and its sizes."""

    def __init__(
        self,
        program: Program,
        shapes: Sequence[Shape],
        dtypes: Sequence[str],
        by_value: Sequence[bool],
        summing_lanes: int = 0,
    ) -> None:
        self.program, self.by_value, most = program, by_value, summing_lanes or SUMMING_LANES
        self.layout = layout = lay_out(program, shapes, repeat_short_rows=False)
        kinds = tuple(operand.kind for operand in layout.operands)
        self.source = source = generate(program, kinds, tuple(dtypes), tuple(by_value))
        stride = lanes = layout.total
        if any(placed.kind != "full" for placed in layout.results):
            cycle = layout.columns * layout.period if {"row", "column"} & set(kinds) else 1
            stride = lanes = min(layout.total, -(-most // cycle) * cycle)
        self._segments_in_row = -(-layout.columns // source.segment)
        if source.segment > 1:
            lanes = stride // layout.columns * self._segments_in_row * source.segment
        self.grid = -(-lanes // source.block), 1, 1
        self.sizes = layout.total, layout.columns, layout.period, stride
        #: Whether the sizes allow vector loads. The addresses must be multiples of 16 too.
        self.aligned = not any(n % source.vector for n in (layout.total, layout.columns, stride))
        #: Partial sums that the kernel writes for each component, and how many of them count.
        self.written = self.grid[0] * source.block // source.segment
        self.counted = lanes // source.segment

    def partial_sums(self, placed: Operand) -> Shape:
        """The shape of the partial sums that count. Its first and last axes are to be added up."""
        return -1, placed.length, self._segments_in_row if placed.kind == "column" else 1
