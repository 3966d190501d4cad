"""A writer of LLVM IR text: registers, loops and conditions.

Text, because llvmlite's own builder takes longer to print a large kernel than LLVM to compile it.
"""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

Integer: TypeAlias = str | int
Case = TypeVar("Case")


class Function:
    """`void kernel(ptr %arguments, i64 %part)`, where %arguments points at 64-bit words."""

    def __init__(self) -> None:
        self._variables: list[str] = []
        self._body: list[str] = []
        self._declarations: set[str] = set()
        self._names = itertools.count()
        #: What its code reads by address, and so must hold.
        self.tables: list[array[int]] = []
        #: The bytes of working memory that its last argument must point to, if any.
        self.scratch = 0

    def __call__(self, instruction: str) -> str:
        """Append an instruction, and return the register that holds its result."""
        register = f"%v{next(self._names)}"
        self._body.append(f"{register} = {instruction}")
        return register

    def __str__(self) -> str:
        head = "define void @kernel(ptr %arguments, i64 %part) nounwind {"
        return "\n".join([*self._declarations, head, *self._variables, *self._body, "ret void }"])

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def intrinsic(
        self, returns: str, name: str, *arguments: tuple[str, Integer], flags: str = ""
    ) -> str:
        """Call `llvm.<name>` on (type, value) pairs."""
        types = ", ".join(kind for kind, _ in arguments)
        self._declarations.add(f"declare {returns} @llvm.{name}({types})")
        values = ", ".join(f"{kind} {value}" for kind, value in arguments)
        call = f"call {flags} {returns} @llvm.{name}({values})"
        if returns != "void":
            return self(call)
        self.do(call)
        return ""

    def word(self, index: Integer, kind: str = "i64", base: str = "%arguments") -> str:
        """Load the word at `index`, as an integer or as a `ptr`."""
        return self(f"load {kind}, ptr {self.offset(base, index, 'i64')}, align 1")

    def table(self, numbers: "array[int]") -> str:
        """A pointer to constants that are too many to write out."""
        self.tables.append(numbers)
        return self(f"inttoptr i64 {numbers.buffer_info()[0]} to ptr")

    def offset(self, pointer: str, index: Integer, element: str) -> str:
        return self(f"getelementptr {element}, ptr {pointer}, i64 {index}")

    def add(self, a: Integer, b: Integer) -> str:
        return self(f"add i64 {a}, {b}")

    def sub(self, a: Integer, b: Integer) -> str:
        return self(f"sub i64 {a}, {b}")

    def mul(self, a: Integer, b: Integer) -> str:
        return self(f"mul i64 {a}, {b}")

    def less(self, a: Integer, b: Integer) -> str:
        return self(f"icmp slt i64 {a}, {b}")

    def minimum(self, a: Integer, b: Integer) -> str:
        return self.intrinsic("i64", "smin.i64", ("i64", a), ("i64", b))

    def variable(self, kind: str, initial: Integer) -> "Variable":
        slot = f"%v{next(self._names)}"
        self._variables.append(f"{slot} = alloca {kind}")
        variable = Variable(self, kind, slot)
        variable.set(initial)
        return variable

    def _label(self) -> str:
        return f"b{next(self._names)}"

    @contextmanager
    def when(self, condition: str, rarely: bool = False) -> Iterator[None]:
        inside, after = self._label(), self._label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 200}' if rarely else ""
        self.do(f"br i1 {condition}, label %{inside}, label %{after}{weights}\n{inside}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    def cases(self, index: str, cases: Sequence[Case]) -> Iterator[Case]:
        """A loop that writes the code for each case. Only case `index` runs."""
        labels, after = [self._label() for _ in cases], self._label()
        targets = " ".join(f"i64 {i}, label %{label}" for i, label in enumerate(labels))
        self.do(f"switch i64 {index}, label %{after} [{targets}]")
        for label, case in zip(labels, cases, strict=True):
            self.do(f"{label}:")
            yield case
            self.do(f"br label %{after}")
        self.do(f"{after}:")

    @contextmanager
    def below(self, counter: "Variable", stop: Integer) -> Iterator[str]:
        """Repeat while `counter`, which the body advances, is less than `stop`."""
        head = self._label()
        self.do(f"br label %{head}\n{head}:")
        index = counter.get()
        with self.when(self.less(index, stop)):
            yield index
            self.do(f"br label %{head}\n{self._label()}:")

    @contextmanager
    def loop(self, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[str]:
        counter = self.variable("i64", start)
        with self.below(counter, stop) as index:
            yield index
            counter.set(self.add(index, step))


class Variable:
    """A mutable local. LLVM turns it into registers."""

    def __init__(self, function: Function, kind: str, slot: str) -> None:
        self._function, self._kind, self._slot = function, kind, slot

    def get(self) -> str:
        return self._function(f"load {self._kind}, ptr {self._slot}")

    def set(self, value: Integer) -> None:
        self._function.do(f"store {self._kind} {value}, ptr {self._slot}")
