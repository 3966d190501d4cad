"""A large program as a table of instructions, and the small loop that runs it.

LLVM's time grows faster than the code that it is given, and so does that code's stack. A table
needs no compiling, and its values wait in the caller's working memory. Its results are the same
to the last bit.
"""

import itertools
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import TypeAlias

from sigmatower.kernels.cpu.ir import Integer
from sigmatower.kernels.cpu.vectors import Vectors
from sigmatower.program.values import (
    CONDITIONS,
    CONDITIONS_TAKEN,
    ONE,
    Value,
    constant,
    usual_order,
)

#: (operand, component, copy) to a vector. The component may be known only at run time.
Read: TypeAlias = Callable[[int, Integer, int], str]
#: Takes (result, component, copy, vector). The copies of a component come one after another.
Write: TypeAlias = Callable[[int, Integer, int, str], None]

#: An operation, with its count of arguments or else the operand or result that it names.
_Kind: TypeAlias = tuple[str, int]
#: A kind, the earlier instructions whose values it uses, and any numbers that it needs.
_Instruction: TypeAlias = tuple[_Kind, Sequence[int], tuple[int, ...]]

_FMA, _SKIP = ("fma", 3), ("skip", 1)
# Instructions that are taken up in each round.
_ROUND = 32


def _instructions(results: Sequence[Sequence[Value]]) -> list[_Instruction]:
    listed: list[_Instruction] = []
    found: dict[Value, int] = {}

    def compute(root: Value) -> int:
        for value in usual_order([root], found):
            op, args = value.op, value.args
            # Sums and products are all one kind, so the processor can foresee the next.
            if op == "fma":
                listed.append((_FMA, (found[args[0]], found[args[1]], found[args[2]]), ()))
            elif op == "mul":
                listed.append((_FMA, (found[args[0]], found[args[1]], minus_zero), ()))
            elif op == "add":
                listed.append((_FMA, (found[args[0]], one, found[args[1]]), ()))
            elif op == "operand":
                listed.append((("read", value.data[0]), (), (value.data[1],)))
            elif op == "constant":
                listed.append(((op, 0), (), struct.unpack("2i", struct.pack("d", value.data))))
            elif op == "branch":
                condition, start, known = found[args[0]], len(listed), len(found)
                listed.append((_SKIP, (), ()))
                rare = compute(args[1])
                listed[start] = _SKIP, (condition,), (len(listed),)  # on to here
                listed.append((("select", 3), (condition, rare, found[args[2]]), ()))
                while len(found) > known:  # what may be skipped is of no use to later values
                    found.popitem()
            else:
                listed.append(((op, len(args)), [found[arg] for arg in args], ()))
            found[value] = len(listed) - 1
        return found[root]

    one, minus_zero = compute(ONE), compute(constant(-0.0))
    for index, values in enumerate(results):
        for component, value in enumerate(values):
            listed.append((("write", index), (compute(value),), (component,)))
    return listed


def _runs(listed: Sequence[_Instruction]) -> list[list[int]]:
    """The instructions in a new order, as runs of one kind in which few wait for a neighbour.

    A value takes a dozen cycles to pass through memory, and the terms of a sum come in a row. So
    each instruction waits for a later round than its arguments, and a round is sorted by kind.
    """
    rounds: list[int] = []
    groups: dict[tuple[int, _Kind], list[int]] = {}
    fences, earliest, fenced = set[int](), 0.0, 0
    for position, (kind, args, numbers) in enumerate(listed):
        if kind == _SKIP:  # nothing moves into or out of what it passes over
            fences |= {position, position + 1, numbers[0], numbers[0] + 1}
        if position in fences:
            earliest, fenced = 1 + max(rounds[fenced:]), position
        own = int(earliest)
        for arg in args:
            if rounds[arg] >= own:
                own = rounds[arg] + 1
        rounds.append(own)
        groups.setdefault((own, kind), []).append(position)
        earliest += 1 / _ROUND
    runs: list[list[int]] = []
    for (_, kind), group in sorted(groups.items()):
        if runs and kind == listed[runs[-1][0]][0] and group[0] not in fences:
            runs[-1] += group
        else:
            runs.append(group)
    return runs


class Interpreter:
    """Computes lowered values on up to `copies` vectors at a time.

    An instruction is four 32-bit fields: the place of its value, those of its arguments, and its
    numbers. A run is three: its kind, and where its instructions start and stop.
    """

    def __init__(self, v: Vectors, results: Sequence[Sequence[Value]], copies: int) -> None:
        listed, stride = _instructions(results), copies * v.target.vector_bytes
        runs = _runs(listed)
        starts = {run[0]: index for index, run in enumerate(runs)}
        self._v, self._kinds, self._runs = v, dict[_Kind, int](), array("i")
        for run, stop in zip(runs, itertools.accumulate(map(len, runs)), strict=True):
            case = self._kinds.setdefault(listed[run[0]][0], len(self._kinds))
            self._runs.extend((case, stop - len(run), stop))

        # Going backwards, a value takes a place at its last use and gives it up where it is made.
        places, free, rows = [0] * len(listed), list[int](), list[Sequence[int]]()
        #: The bytes of working memory. Place 0 takes the values that nothing uses.
        self.scratch = stride
        for position in reversed([*itertools.chain(*runs)]):
            kind, args, numbers = listed[position]
            if places[position]:
                free.append(places[position])
            row = [places[position]]
            for arg in args:
                if not places[arg]:
                    if not free:
                        free.append(self.scratch)
                        self.scratch += stride
                    places[arg] = free.pop()
                row.append(places[arg])
            if kind == _SKIP:
                numbers = (starts[numbers[0]],)
            rows.append(row if len(row) == 4 else (*row, *numbers, 0, 0)[:4])
        self._fields = array("i", itertools.chain(*reversed(rows)))

    def run(self, copies: int, read: Read, write: Write, scratch: str) -> None:
        v, f = self._v, self._v.function
        runs, table, next_run = f.table(self._runs), f.table(self._fields), f.variable("i64", 0)
        words = v.of("i64" if v.double else "i32")

        def halves(pointer: str, index: int) -> list[str]:
            """Two fields for one load, since loads are what the loop waits for."""
            word = f.word(index, base=pointer)
            return [f(f"and i64 {word}, {2**32 - 1}"), f(f"lshr i64 {word}, 32")]

        def places(field: str) -> list[str]:
            first = f.offset(scratch, field, "i8")
            return [f.offset(first, copy * v.target.vector_bytes, "i8") for copy in range(copies)]

        def load(field: str, is_condition: bool = False) -> list[str]:
            if not is_condition:
                return [v.load(place) for place in places(field)]
            loaded = [f(f"load {words}, ptr {place}, align 1") for place in places(field)]
            return [f(f"icmp slt {words} {bits}, zeroinitializer") for bits in loaded]

        def execute(op: str, detail: int, instruction: str, fields: Sequence[str]) -> list[str]:
            if op == "read":
                return [read(detail, fields[0], copy) for copy in range(copies)]
            if op == "constant":
                return [v.broadcast(f.offset(instruction, 1, "i32"), "float64")] * copies
            if op == "write":
                for copy, vector in enumerate(load(fields[0])):
                    write(detail, fields[1], copy, vector)
                return []
            if op == "skip":
                needed = v.any(load(fields[0], True))
                next_run.set(f(f"select i1 {needed}, i64 {next_run.get()}, i64 {fields[1]}"))
                return []
            args = [load(fields[i], i < CONDITIONS_TAKEN.get(op, 0)) for i in range(detail)]
            vectors = [v.apply(op, *each) for each in zip(*args, strict=True)]
            if op not in CONDITIONS:
                return vectors
            wide = [f(f"sext {v.mask} {mask} to {words}") for mask in vectors]
            return [f(f"bitcast {words} {bits} to {v.type}") for bits in wide]

        with f.below(next_run, len(self._runs) // 3) as here:
            next_run.set(f.add(here, 1))
            pointers = (f.offset(runs, f.add(f.mul(here, 3), i), "i32") for i in range(3))
            index, start, stop = (f(f"zext i32 {f(f'load i32, ptr {p}')} to i64") for p in pointers)
            for kind in f.cases(index, list(self._kinds)):
                with f.loop(start, stop) as position:
                    instruction = f.offset(table, position, "[4 x i32]")
                    own, *fields = *halves(instruction, 0), *halves(instruction, 1)
                    vectors = execute(*kind, instruction, fields)
                    for vector, place in zip(vectors, places(own), strict=False):
                        v.store(vector, place)
