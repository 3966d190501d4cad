"""Lists of calls to the kernels, and one native entry that makes them for all the tiles."""

import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sigmatower.kernels.cpu import moves, threads
from sigmatower.kernels.cpu.ir import Function
from sigmatower.kernels.cpu.machine import HOST, Kernel, Target
from sigmatower.kernels.cpu.memory import address_of, borrow

# After this many tiles a part's sums move to float64, so their error does not grow with the rows.
_TILES_PER_SUM = 128
# The entry's first arguments. The caller's addresses and numbers follow.
_HEADER = "plan", "rows", "parts", "memory", "stride", "finished", "zero"
# A part runs "before", then "tile" for each of its tiles, and the last to finish runs "after".
_SECTIONS = "before", "tile", "first flush", "flush", "last flush", "after"


@dataclass(eq=False)
class Scratch:
    """Working memory in a tile. It is shared with others that are not in use at the same time."""

    size: int


class Word(NamedTuple):
    """An argument that is known only at run time: base + offset + tile·step."""

    #: A `Scratch`, a region of the part's own memory, a table, or the name of an argument.
    base: Hashable
    offset: int = 0
    step: int = 0

    def plus(self, offset: int) -> "Word":
        return self._replace(offset=self.offset + offset)


class Call(NamedTuple):
    generate: Callable[..., Function]
    options: tuple[Any, ...]
    words: list[int | Word]


Section: TypeAlias = list[Call]


@functools.lru_cache(256)
def kernel(generate: Callable[..., Function], *options: Any) -> Kernel:
    return Kernel(generate(*options))


def _aligned(size: int) -> int:
    return -(-size // 64) * 64


class Calls:
    """One pass over the rows. Nothing is compiled until a `Table` is made of it."""

    def __init__(self, double: bool) -> None:
        self.double = double
        self.sections: dict[str, Section] = {name: [] for name in _SECTIONS}
        #: The bytes of each region. "sums" starts at zero, and is added up over tiles and parts.
        self.sizes = {"sums": 0, "shared": 0}

    def add(
        self,
        section: str,
        generate: Callable[..., Function],
        options: Sequence[Any],
        *words: int | Word,
        target: Target = HOST,
        double: bool | None = None,
    ) -> None:
        precision = self.double if double is None else double
        self.sections[section].append(Call(generate, (target, precision, *options), [*words]))

    def new(self, region: str, size: int) -> Word:
        word = Word(region, self.sizes[region])
        self.sizes[region] += _aligned(size)
        return word

    def keep_sums(self) -> None:
        """Add the calls that clear the sums, keep their digits, and gather them in one part."""
        item, dtype = (8, "float64") if self.double else (4, "float32")
        count, sums, totals = self.sizes["sums"] // item, Word("sums"), Word("totals")
        after, self.sections["after"] = self.sections["after"], []
        self.add("before", moves.clear, (), sums, count)
        self.add("first flush", moves.clear, (), totals, count, double=True)
        self.add("flush", moves.fold, [dtype], sums, 0, totals, 0, 8, 1, count, double=True)
        self.add("flush", moves.clear, (), sums, count)
        self.add("last flush", moves.fold, ["float64"], totals, 0, sums, 0, item, 1, count)
        others = Word("next part"), Word("stride")
        self.add("after", moves.fold, [dtype], *others, sums, 0, item, Word("parts", -1), count)
        self.sections["after"] += after


def _place(calls: Section) -> tuple[dict[Hashable, int], int]:
    """The lowest free offset for each scratch, and the bytes in all."""
    used = [
        [w.base for w in call.words if isinstance(w, Word) and isinstance(w.base, Scratch)]
        for call in calls
    ]
    last = {scratch: i for i, scratches in enumerate(used) for scratch in scratches}
    offsets: dict[Hashable, int] = {}
    live: list[Scratch] = []
    total = 0
    for i, scratches in enumerate(used):
        for scratch in scratches:
            if scratch not in offsets:
                offset = 0
                for other in sorted(live, key=offsets.__getitem__):
                    if offset + scratch.size > offsets[other]:
                        offset = _aligned(offsets[other] + other.size)
                offsets[scratch], total = offset, max(total, _aligned(offset + scratch.size))
                live.append(scratch)
        live = [scratch for scratch in live if last[scratch] > i]
    return offsets, total


class Table:
    """A pass, compiled. It takes the arguments `names`; a table of offsets is named by its bytes.

    Other native code runs it as `run` does: it calls `entry` for each part, in any order or all at
    once, on the same writable `arguments`.
    """

    def __init__(self, calls: Calls, tile: int, names: Sequence[Hashable]) -> None:
        if calls.sizes["sums"]:
            calls.keep_sums()
        sections = list(calls.sections.values())
        scratches, self.footprint = _place(calls.sections["tile"])
        kernels = [kernel(call.generate, *call.options) for section in sections for call in section]
        # Each call ends with the working memory of large programs, which they all share.
        ends = np.cumsum([sum(len(call.words) + 3 for call in section) for section in sections])
        # A part's memory holds its sums, shared values, scratch, resolved words, and totals.
        self._tile, self._sums = tile, calls.sizes["sums"]
        scratch = self._sums + calls.sizes["shared"]
        working = scratch + self.footprint
        resolved = working + _aligned(max((called.scratch for called in kernels), default=0))
        self._size = resolved + _aligned(8 * int(ends[-1]))
        own: dict[Hashable, int] = {"sums": 0, "shared": self._sums, "totals": self._size}
        own["working"] = working
        own |= {key: scratch + offset for key, offset in scratches.items()}
        position = {name: i for i, name in enumerate([*_HEADER, *names])}
        zero = position["zero"]
        tables: dict[bytes, NDArray[np.int32]] = {}

        def encode(word: int | Word) -> tuple[int, int, int, int]:
            base, offset, step = word if isinstance(word, Word) else Word("zero", word)
            if isinstance(base, bytes):
                table = tables.setdefault(base, np.frombuffer(base, np.int32))
                return zero, address_of(table) + offset, 0, 0
            if base in own:
                return zero, own[base] + offset, 0, 1
            if base == "next part":
                return position["stride"], offset, 0, 1
            return position[base], offset, step, 0

        plan, every = [tile, resolved, *ends.tolist()], (c for section in sections for c in section)
        for called, (_, _, words) in zip(kernels, every, strict=True):
            for word in (called.address, len(words) + 3, *words, Word("working")):
                plan += encode(word)
        self.entry = kernel(_entry)
        self._plan, self._held = np.array(plan, np.int64), (kernels, tables)
        self._pack = functools.partial(
            struct.Struct(f"{len(position)}q").pack, address_of(self._plan)
        )

    def shares(self, rows: int, most: int) -> tuple[int, int]:
        """The number of parts for at most this many threads, and the bytes of memory for each."""
        count = -(-rows // self._tile)
        parts = min(most, count) or 1
        return parts, self._size + 2 * self._sums * (count > parts * _TILES_PER_SUM)

    def arguments(self, rows: int, parts: int, memory: int, size: int, *given: int) -> bytes:
        """`memory` is the address of `parts`·`size` bytes, with any content."""
        return self._pack(rows, parts, memory, size, 0, 0, *given)

    def run(self, rows: int, *given: int) -> NDArray[np.uint8]:
        """Make the calls, and return borrowed memory that starts with the sums.

        Each part has a fixed share of the tiles, so the sums repeat bit for bit.
        """
        parts, size = self.shares(rows, threads.count())
        memory, address = borrow(parts * size)
        threads.run(self.entry, self.arguments(rows, parts, address, size, *given), parts, parts)
        return memory


def _entry() -> Function:
    """Run one part of a plan.

    A plan is the rows in a tile, the offset of a part's resolved words, and where each section
    ends. Then each word is (argument, offset, step, whether to add the part's memory). Each call
    is the kernel's address, the call's length in words, and its arguments.
    """
    f = Function()
    word = {name: f.word(i) for i, name in enumerate(_HEADER)}
    plan, rows, parts = f.word(0, "ptr"), word["rows"], word["parts"]
    tile, resolved, *ends = (f.word(i, base=plan) for i in range(2 + len(_SECTIONS)))
    bounds = dict(zip(_SECTIONS, zip(["0", *ends], ends, strict=False), strict=True))
    count = f(f"udiv i64 {f.add(rows, f.sub(tile, 1))}, {tile}")
    first, last = (f(f"udiv i64 {f.mul(count, f.add('%part', i))}, {parts}") for i in (0, 1))
    memory = f.add(word["memory"], f.mul("%part", word["stride"]))

    def words_in(memory: str) -> str:
        return f(f"inttoptr i64 {f.add(memory, resolved)} to ptr")

    def field(index: str, which: int) -> str:
        return f.word(f.add(f.mul(index, 4), 2 + len(_SECTIONS) + which), base=plan)

    def run(section: str, words: str, real: str = "0") -> None:
        position = f.variable("i64", bounds[section][0])
        with f.below(position, bounds[section][1]) as here:
            call = f.offset(words, here, "i64")
            called, arguments = f.word(0, "ptr", call), f.offset(call, 2, "i64")
            f.do(f"call void {called}(ptr {arguments}, i64 {real})")
            position.set(f.add(here, f.word(1, base=call)))

    words = words_in(memory)
    with f.loop(0, ends[-1]) as i:
        moved = f.add(f.mul(field(i, 2), first), f.mul(field(i, 3), memory))
        value = f.add(f.add(f.word(field(i, 0)), field(i, 1)), moved)
        f.do(f"store i64 {value}, ptr {f.offset(words, i, 'i64')}")
    run("before", words)
    long = f.less(_TILES_PER_SUM, f.sub(last, first))
    with f.when(long):
        run("first flush", words)
    with f.loop(first, last, _TILES_PER_SUM) as start:
        with f.when(f.less(first, start)):
            run("flush", words)
        with f.loop(start, f.minimum(f.add(start, _TILES_PER_SUM), last)) as index:
            run("tile", words, f.minimum(f.sub(rows, f.mul(index, tile)), tile))
            with f.loop(*bounds["tile"]) as i:
                moved = f.add(f.word(i, base=words), field(i, 2))
                f.do(f"store i64 {moved}, ptr {f.offset(words, i, 'i64')}")
    with f.when(long):
        run("last flush", words)
    finished = f.variable("i64", 0)
    with f.when(f.less(1, parts)):  # one part alone may be given arguments that are read-only
        counter = f.offset("%arguments", _HEADER.index("finished"), "i64")
        finished.set(f(f"atomicrmw add ptr {counter}, i64 1 acq_rel"))
    with f.when(f.less(f.sub(parts, 2), finished.get())):
        run("after", words_in(word["memory"]))
    return f
