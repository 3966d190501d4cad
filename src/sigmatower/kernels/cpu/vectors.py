"""A program's operations as instructions on whole vector registers."""

import ctypes
import struct
from collections.abc import Sequence

from sigmatower.kernels.cpu.ir import Function, Integer
from sigmatower.kernels.cpu.machine import Target

#: How each dtype lies in memory. A conversion that the processor lacks is written with integer
#: instructions, because LLVM would call a library that most hosts lack too.
STORAGE = {"float64": "double", "float32": "float", "float16": "i16", "bfloat16": "i16"}
_SUFFIX = {"double": "f64", "float": "f32", "i16": "i16"}
_BINARY = {"add": "fadd", "mul": "fmul", "div": "fdiv"}
_BINARY |= {"less": "fcmp olt", "less_equal": "fcmp ole", "equal": "fcmp oeq"}
_INTRINSICS = {"abs": "fabs", "round": "nearbyint"}
_INTRINSICS |= {name: name for name in ("fma", "sqrt", "copysign", "sin", "cos")}


class Vectors:
    """Writes vector instructions of one precision into a function."""

    def __init__(self, function: Function, target: Target, double: bool) -> None:
        self.function, self.target, self.double = function, target, double
        self.lanes = target.lanes(double)
        self.dtype = "float64" if double else "float32"
        self.element = STORAGE[self.dtype]
        self.type, self.mask = self.of(self.element), self.of("i1")

    def of(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def constant(self, number: float) -> str:
        rounded = number if self.double else ctypes.c_float(number).value
        return f"splat ({self.element} 0x{struct.pack('>d', rounded).hex()})"

    def splat(self, scalar: Integer, element: str) -> str:
        f, kind = self.function, self.of(element)
        first = f(f"insertelement {kind} poison, {element} {scalar}, i32 0")
        return f(f"shufflevector {kind} {first}, {kind} poison, {self.of('i32')} zeroinitializer")

    def first(self, count: Integer) -> str:
        """The mask of the first `count` lanes."""
        f, kind = self.function, self.of("i32")
        narrow = f(f"trunc i64 {f.minimum(count, self.lanes)} to i32")
        return f(f"icmp slt {kind} {self._ramp(1)}, {self.splat(narrow, 'i32')}")

    def any(self, masks: Sequence[str]) -> str:
        """Whether any lane of these masks is set."""
        some = masks[0]
        for mask in masks[1:]:
            some = self.apply("or", some, mask)
        return self.function.intrinsic("i1", f"vector.reduce.or.v{self.lanes}i1", (self.mask, some))

    def convert(self, vector: str, source: str, dtype: str) -> str:
        if source == dtype:
            return vector
        if "float32" not in (source, dtype):
            return self.convert(self.convert(vector, source, "float32"), "float32", dtype)
        if source == "bfloat16":
            bits = self._bits("shl", self._cast("zext", vector, "i16", "i32"), 16)
            return self._cast("bitcast", bits, "i32", "float")
        if dtype == "bfloat16":  # a NaN is kept from carrying into the sign
            bits = self._rounded(self._cast("bitcast", vector, "float", "i32"), 16)
            nan = self.function(f"fcmp uno {self.of('float')} {vector}, {vector}")
            return self._cast("trunc", self._pick(nan, 0x7FC0, bits), "i32", "i16")
        if source == "float16":
            return self._from_float16(vector)
        if dtype == "float16":
            return self._to_float16(vector)
        return self._cast(
            "fpext" if source < dtype else "fptrunc", vector, STORAGE[source], STORAGE[dtype]
        )

    def _cast(self, how: str, vector: str, source: str, element: str) -> str:
        return self.function(f"{how} {self.of(source)} {vector} to {self.of(element)}")

    def _bits(self, op: str, a: str, b: Integer) -> str:
        """An instruction on 32-bit integers."""
        second = b if isinstance(b, str) else f"splat (i32 {b})"
        return self.function(f"{op} {self.of('i32')} {a}, {second}")

    def _pick(self, mask: str, yes: Integer, no: str) -> str:
        kind, first = self.of("i32"), yes if isinstance(yes, str) else f"splat (i32 {yes})"
        return self.function(f"select {self.mask} {mask}, {kind} {first}, {kind} {no}")

    def _shifted(self, bits: str, number: float) -> str:
        """The bits of `number` plus the float32 that has these bits."""
        value = self._cast("bitcast", bits, "i32", "float")
        total = self.function(f"fadd {self.of('float')} {value}, splat (float {number!r})")
        return self._cast("bitcast", total, "float", "i32")

    def _from_float16(self, vector: str) -> str:
        if self.target.float16:
            return self._cast(
                "fpext", self._cast("bitcast", vector, "i16", "half"), "half", "float"
            )
        op, bits = self._bits, self._cast("zext", vector, "i16", "i32")
        size = op("shl", op("and", bits, 0x7FFF), 13)
        # The exponent's bias grows by 112. A subnormal is what it adds to the smallest normal.
        tiny = self._shifted(op("add", size, 113 << 23), -(2.0**-14))
        wide = self._pick(op("icmp slt", size, 1 << 23), tiny, op("add", size, 112 << 23))
        wide = self._pick(op("icmp sge", size, 31 << 23), op("or", size, 255 << 23), wide)
        sign = op("shl", op("and", bits, 0x8000), 16)
        return self._cast("bitcast", op("or", wide, sign), "i32", "float")

    def _to_float16(self, vector: str) -> str:
        if self.target.float16:
            return self._cast(
                "bitcast", self._cast("fptrunc", vector, "float", "half"), "half", "i16"
            )
        op, bits = self._bits, self._cast("bitcast", vector, "float", "i32")
        size = op("and", bits, 0x7FFFFFFF)
        # The last place of 1/2 is the smallest subnormal, so adding 1/2 rounds to one.
        tiny = op("sub", self._shifted(size, 0.5), 126 << 23)
        narrow = self._pick(
            op("icmp slt", size, 113 << 23), tiny, self._rounded(op("sub", size, 112 << 23), 13)
        )
        narrow = self._pick(op("icmp sge", size, 143 << 23), 0x7C00, narrow)
        narrow = self._pick(op("icmp sgt", size, 255 << 23), 0x7E00, narrow)
        sign = op("and", op("lshr", bits, 16), 0x8000)
        return self._cast("trunc", op("or", narrow, sign), "i32", "i16")

    def _rounded(self, bits: str, dropped: int) -> str:
        """Without the lowest bits, rounded to the nearest and ties to even."""
        op = self._bits
        odd = op("and", op("lshr", bits, dropped), 1)
        return op("lshr", op("add", op("add", bits, odd), 2 ** (dropped - 1) - 1), dropped)

    def load(self, pointer: str, dtype: str = "", mask: str = "", step: int = 1) -> str:
        """Every `step`-th stored number. Lanes outside `mask` are zero, their memory untouched."""
        f, element = self.function, STORAGE[dtype or self.dtype]
        kind, suffix = self.of(element), f"v{self.lanes}{_SUFFIX[element]}"
        rest = ("i32", 1), (self.mask, mask or "splat (i1 true)"), (kind, "zeroinitializer")
        if step > 1:
            spread = f(
                f"getelementptr {element}, ptr {pointer}, {self.of('i32')} {self._ramp(step)}"
            )
            name = f"masked.gather.{suffix}.v{self.lanes}p0"
            return f.intrinsic(kind, name, (self.of("ptr"), spread), *rest)
        if mask:
            return f.intrinsic(kind, f"masked.load.{suffix}.p0", ("ptr", pointer), *rest)
        return f(f"load {kind}, ptr {pointer}, align 1")

    def _ramp(self, step: int) -> str:
        return f"<{', '.join(f'i32 {lane * step}' for lane in range(self.lanes))}>"

    def store(self, vector: str, pointer: str, dtype: str = "", mask: str = "") -> None:
        element = STORAGE[dtype or self.dtype]
        kind = self.of(element)
        if not mask:
            self.function.do(f"store {kind} {vector}, ptr {pointer}, align 1")
            return
        name = f"masked.store.v{self.lanes}{_SUFFIX[element]}.p0"
        arguments = (kind, vector), ("ptr", pointer), ("i32", 1), (self.mask, mask)
        self.function.intrinsic("void", name, *arguments)

    def broadcast(self, pointer: str, dtype: str = "") -> str:
        """One stored number in every lane, in the working precision."""
        dtype = dtype or self.dtype
        scalar = self.function(f"load {STORAGE[dtype]}, ptr {pointer}, align 1")
        return self.convert(self.splat(scalar, STORAGE[dtype]), dtype, self.dtype)

    def add_lanes(self, vector: str, pointer: str, element: str) -> None:
        """Add the sum of a vector's lanes to the number at `pointer`."""
        f = self.function
        name = f"vector.reduce.fadd.v{self.lanes}{_SUFFIX[element]}"
        before = f(f"load {element}, ptr {pointer}, align 1")
        arguments = (element, before), (self.of(element), vector)
        total = f.intrinsic(element, name, *arguments, flags="reassoc")
        f.do(f"store {element} {total}, ptr {pointer}, align 1")

    def apply(self, op: str, *args: str) -> str:
        """One operation of a lowered program."""
        f, kind = self.function, self.type
        bits, fraction, bias = (64, 52, 1023) if self.double else (32, 23, 127)
        words, shift = self.of(f"i{bits}"), f"splat (i{bits} {fraction})"
        if op in _BINARY:
            return f(f"{_BINARY[op]} {kind} {args[0]}, {args[1]}")
        if op == "fma" and not self.target.fma:  # the C library's is a thousand times slower
            return self.apply("add", self.apply("mul", args[0], args[1]), args[2])
        if op in _INTRINSICS:
            name = f"{_INTRINSICS[op]}.v{self.lanes}f{bits}"
            return f.intrinsic(kind, name, *((kind, arg) for arg in args))
        match op:
            case "as_written":
                return args[0]
            case "neg":
                return f(f"fneg {kind} {args[0]}")
            case "and" | "or":
                return f(f"{op} {self.mask} {args[0]}, {args[1]}")
            case "not":
                return f(f"xor {self.mask} {args[0]}, splat (i1 true)")
            case "select":
                return f(f"select {self.mask} {args[0]}, {kind} {args[1]}, {kind} {args[2]}")
            case "scale":
                name = f"x86.avx512.mask.scalef.{'pd' if self.double else 'ps'}.512"
                rest = (kind, "zeroinitializer"), (f"i{self.lanes}", -1), ("i32", 4)
                return f.intrinsic(kind, name, (kind, args[0]), (kind, args[1]), *rest)
            case "pow2":  # adding 2^fraction leaves a whole number in the low bits
                moved = self.apply("add", args[0], self.constant(2.0**fraction + bias))
                return self.apply("low_bits", moved)
            case "low_bits":  # as an exponent
                moved = f(f"shl {words} {f(f'bitcast {kind} {args[0]} to {words}')}, {shift}")
                return f(f"bitcast {words} {moved} to {kind}")
            case "exponent":  # and the same in reverse
                moved = f(f"lshr {words} {f(f'bitcast {kind} {args[0]} to {words}')}, {shift}")
                moved = f(f"or {words} {moved}, splat (i{bits} {(bias + fraction) << fraction})")
                moved = f(f"bitcast {words} {moved} to {kind}")
                return self.apply("add", moved, self.constant(-(2.0**fraction + bias)))
        raise NotImplementedError(f"the CPU kernels have no operation {op!r}")
