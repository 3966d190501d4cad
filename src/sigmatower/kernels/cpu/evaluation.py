"""The body of a kernel that runs a program: unrolled if that is small, and else interpreted."""

import itertools

from sigmatower.kernels.cpu.interpreter import Interpreter, Read, Write
from sigmatower.kernels.cpu.vectors import Vectors
from sigmatower.program.formula import lower
from sigmatower.program.programs import Program
from sigmatower.program.values import Value, in_order, most_live, usual_order

# Unrolled code runs two or three times as fast as a table. Up to this many operations, and this
# many components of operands and results, it compiles within about a second.
LONGEST, WIDEST = 8000, 700
# Values that may wait at one time in unrolled code. Each takes up to 64 bytes of the stack.
_MOST_LIVE = 2000
# With up to this many, a program is mostly one long chain, and waits for its own results.
_NARROW = 16


class Evaluation:
    def __init__(self, v: Vectors, program: Program, vectors: int | None = None) -> None:
        """`vectors` is the length of the kernel's loop, if `copies` must divide that."""
        self._v = v
        natives = ["as_written", "scale" if v.target.vector_bytes == 64 else "low_bits"]
        if not v.target.fma:  # our reduction by π/2 needs exact products
            natives += "sin", "cos"
        lowered = lower(program.values, v.double, natives)
        rest = iter(lowered)
        self._results = [list(itertools.islice(rest, len(r.values))) for r in program.results]
        order = in_order(lowered)
        self.length = len(order)
        #: The (operand, component) pairs that are read.
        self.operands = [value.data for value in order if value.op == "operand"]
        self.unrolled = self.length <= LONGEST and len(self.operands) + len(lowered) <= WIDEST
        if self.unrolled:
            order = [value for value in order if value.op != "constant"]
            live = most_live(order)
            self.unrolled = live <= _MOST_LIVE
        most = 4
        if self.unrolled:
            # Enough to hide latency, with few spilled to memory. With 16 registers, towers are a
            # tenth quicker at six than at four or eight.
            registers = v.target.registers
            most = 4 + registers // 8 if live <= _NARROW else 3 * registers // (2 * live)
            most = min(most, 600 // max(len(order), 1))
        #: The most vectors to compute at a time.
        self.copies = max(n for n in range(1, max(most, 1) + 1) if not vectors or vectors % n == 0)
        if not self.unrolled:
            self._interpreter = Interpreter(v, self._results, self.copies)
            v.function.scratch = self._interpreter.scratch

    def write(self, copies: int, read: Read, write: Write, scratch: str) -> None:
        """Compute interleaved copies of the values, handing each over as soon as it is ready.

        `scratch` points at the function's working memory, if it has any.
        """
        if not self.unrolled:
            self._interpreter.run(copies, read, write, scratch)
            return
        found: dict[Value, list[str]] = {}
        for index, values in enumerate(self._results):
            for component, value in enumerate(values):
                for copy, vector in enumerate(self._compute(value, found, copies, read)):
                    write(index, component, copy, vector)

    def _compute(
        self, root: Value, found: dict[Value, list[str]], copies: int, read: Read
    ) -> list[str]:
        v, f = self._v, self._v.function
        for value in usual_order([root], found):
            if value.op == "constant":
                found[value] = [v.constant(value.data)] * copies
            elif value.op == "operand":
                found[value] = [read(value.data[0], value.data[1], c) for c in range(copies)]
            elif value.op == "branch":
                masks, usual = found[value.args[0]], found[value.args[2]]
                chosen = [f.variable(v.type, vector) for vector in usual]
                with f.when(v.any(masks), rarely=True):
                    rare = self._compute(value.args[1], dict(found), copies, read)
                    for variable, *args in zip(chosen, masks, rare, usual, strict=True):
                        variable.set(v.apply("select", *args))
                found[value] = [variable.get() for variable in chosen]
            else:
                columns = zip(*(found[arg] for arg in value.args), strict=True)
                found[value] = [v.apply(value.op, *args) for args in columns]
        return found[root]
