"""A list of calls to the tile kernels, and running it over all the tiles of some arrays."""

import functools
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sigmatower.kernels.cpu import threads, tiles
from sigmatower.kernels.cpu.ir import Function
from sigmatower.kernels.cpu.machine import HOST, Kernel
from sigmatower.kernels.cpu.memory import address_of, allocate

# After this many tiles a part's sums move to float64, so their error does not grow with the rows.
_TILES_PER_SUM = 128


@dataclass(eq=False)
class Scratch:
    """Working memory. It is shared with others that are not in use at the same time."""

    size: int


class Word(NamedTuple):
    """An argument that is known only at run time: base + offset + tile·step."""

    #: A `Scratch`, "sums", or a name that the caller gives a number for.
    base: Hashable
    offset: int = 0
    step: int = 0

    def plus(self, offset: int) -> "Word":
        return self._replace(offset=self.offset + offset)


@functools.lru_cache(256)
def kernel(generate: Callable[..., Function], *options: Any) -> Kernel:
    return Kernel(generate(*options))


@dataclass
class Calls:
    double: bool
    calls: list[tuple[Kernel, Sequence[int | Word]]] = field(default_factory=list)
    #: The bytes of "sums": memory that starts at zero and that every tile adds to.
    sums: int = 0

    def add(
        self, generate: Callable[..., Function], options: Sequence[Any], *words: int | Word
    ) -> None:
        called = kernel(generate, HOST, self.double, *options)
        scratch = [Word(Scratch(called.scratch))] if called.scratch else []
        self.calls.append((called, [*words, *scratch]))

    def new_sum(self, size: int) -> Word:
        self.sums += size
        return Word("sums", self.sums - size)

    def product(
        self,
        a: tuple[Word, int, int],
        b: tuple[Word, int],
        c: tuple[Word, int],
        shape: tuple[int, int, int],
        add: bool,
    ) -> None:
        """C = A·B, each given with its strides. `shape` is (lines, vectors, length of the sum)."""
        lines, vectors, length = shape
        for left, wide, across in _blocks(vectors, 4 if HOST.registers == 32 else 3):
            # One register for each sum and each vector of B, and one for the element of A.
            for top, tall, down in _blocks(lines, min(8, (HOST.registers - 1) // wide - 1)):
                shift = left * HOST.vector_bytes
                corners = a[0].plus(top * a[1]), b[0].plus(shift), c[0].plus(top * c[1] + shift)
                strides = a[1], a[2], b[1], c[1]
                self.add(tiles.product, (tall, wide, add), *corners, *strides, down, across, length)


def _blocks(total: int, most: int) -> Iterator[tuple[int, int, int]]:
    """(start, size, count) for the fewest blocks that cover `total`, as even as can be."""
    count = -(-total // most)
    size, larger = divmod(total, count)
    if larger:
        yield 0, size + 1, larger
    yield larger * (size + 1), size, count - larger


def _place(calls: Calls) -> tuple[dict[Hashable, int], int]:
    """An offset for each scratch, reusing the most recently freed memory, and the bytes in all."""
    used = [
        [w.base for w in words if isinstance(w, Word) and isinstance(w.base, Scratch)]
        for _, words in calls.calls
    ]
    last = {scratch: i for i, scratches in enumerate(used) for scratch in scratches}
    offsets: dict[Hashable, int] = {}
    free: dict[int, list[int]] = {}
    total = 0
    for i, scratches in enumerate(used):
        for scratch in scratches:
            if scratch not in offsets:
                if not free.get(scratch.size):
                    free[scratch.size], total = [total], total + scratch.size
                offsets[scratch] = free[scratch.size].pop()
        for scratch in dict.fromkeys(scratches):
            if last[scratch] == i:
                free[scratch.size].append(offsets[scratch])
    return offsets, total


class Table:
    """Calls in the form that the driver reads."""

    def __init__(self, calls: Calls, tile: int, steps: Mapping[Hashable, int]) -> None:
        """`tile` is the rows in a tile, and `steps` the step of every word with some bases."""
        offsets, self._scratch = _place(calls)
        self._tile, self._sums = tile, calls.sums
        self._dtype = np.float64 if calls.double else np.float32
        words = [Word("rows")]
        for called, arguments in calls.calls:
            for word in (called.address, len(arguments) + 2, *arguments):
                if isinstance(word, int):
                    word = Word("zero", word)
                elif word.base in offsets:
                    word = Word("scratch", offsets[word.base] + word.offset)
                words.append(word)
        own = "first tile", "zero", "rows", "scratch", "sums"
        names = list(dict.fromkeys([*own, *(word.base for word in words)]))
        self._names = names[len(own) :]
        self._bases = np.array([names.index(word.base) for word in words])
        self._offsets = np.array([word.offset for word in words])
        self._steps = np.array([steps.get(word.base, word.step) for word in words])
        self._driver = kernel(tiles.driver)
        # Of two threads that compile the same kernel at once, the cache keeps only one's code.
        self._kernels = {called for called, _ in calls.calls}

    def run(self, rows: int, bases: Mapping[Any, int]) -> NDArray[Any]:
        """Make the calls for every tile, and return the sums.

        Each thread has a fixed share of the tiles, so the sums repeat bit for bit.
        """
        count, given = -(-rows // self._tile), [bases[name] for name in self._names]
        parts, size = min(threads.count(), count), self._sums + self._scratch
        memory = allocate(parts * size)
        address = address_of(memory)
        partial = memory.reshape(parts, size)[:, : self._sums].view(self._dtype)
        batch = parts * _TILES_PER_SUM if self._sums else count
        total = np.zeros(partial.shape[1]) if count > batch else None
        for start in range(0, count, batch):
            edges = [start + min(batch, count - start) * i // parts for i in range(parts + 1)]
            numbers = []
            for i in range(parts):
                own, sums = min(rows, edges[i + 1] * self._tile), address + i * size
                numbers.append(
                    [edges[i], 0, own - edges[i] * self._tile, sums + self._sums, sums, *given]
                )
            known = np.array(numbers)
            tables = known.take(self._bases, 1) + (known[:, :1] * self._steps + self._offsets)
            partial.fill(0)
            words = address_of(tables), len(self._steps), address_of(self._steps), self._tile
            threads.run(self._driver, struct.pack("4Q", *words), parts, parts)
            if total is not None:
                total += partial.sum(0)
        if total is not None:
            return total.astype(self._dtype)
        summed: NDArray[Any] = partial.sum(0)
        return summed
