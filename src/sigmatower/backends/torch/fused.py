"""Run a chain on plain CPU tensors with the fused kernels."""

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import call
from typing import Any, TypeAlias
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from sigmatower.backends.torch import steps
from sigmatower.backends.torch.launch import Plan, empty_strided, maker
from sigmatower.backends.torch.memory import Gate, address, dense, recalled, stored
from sigmatower.backends.torch.op import is_plain
from sigmatower.kernels.chain import Chain
from sigmatower.kernels.cpu import fusion
from sigmatower.kernels.cpu.memory import allocate
from sigmatower.kernels.stepwise import shape_of

Pass: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# A larger saved block is kept for the next step; see `allocate`.
_SMALL_BLOCK = 1 << 22


class Launch:
    """All that follows from a chain, its rows, its tile, and the inputs that need gradients."""

    def __init__(self, chain: Chain, rows: int, groups: int, wanted: tuple[int, ...]) -> None:
        self.chain, self.rows, self.wanted = chain, rows, wanted
        self.compiled = fusion.fused(chain, groups, wanted)
        #: The dtype and the number of values of each slot.
        self._held = [
            (getattr(torch, dtype), (size or 1) * width * (rows if per_row else 1))
            for size, width, per_row, dtype in chain.slots
        ]
        self._outputs = [
            maker(shape_of(chain.slots[i], rows), self._held[i][0]) for i in chain.outputs
        ]
        self._dtype = getattr(torch, self.compiled.dtype)
        self.saved = self.compiled.saved_bytes(rows) // self._dtype.itemsize

    def gate(self, arrays: Sequence[Tensor]) -> Gate:
        return Gate(arrays, self._held[: len(self.chain.inputs)])

    def new_saved(self, count: int) -> Tensor:
        """Numbers and not bytes, so that a hook may pack it as it would any other tensor."""
        if (size := count * self._dtype.itemsize) < _SMALL_BLOCK:
            return empty_strided((count,), (1,), self._dtype)
        return torch.frombuffer(allocate(size), dtype=self._dtype)

    def forward(self, saved: int, inputs: Sequence[int]) -> list[Tensor]:
        outputs = [*map(call, self._outputs)]
        self.compiled.forward.run(self.rows, saved, *inputs, *map(Tensor.data_ptr, outputs))
        return outputs

    def backward(self, tensors: Sequence[Tensor], given: tuple[int, ...]) -> Plan:
        """The pass for tensors like these: the saved block, the inputs, and the seeds `given`."""
        # A hook on saved tensors may give them back in another layout.
        held = [self._held[i] for i in (*self.chain.inputs, *given)]
        gate = Gate(tensors, [(self._dtype, self.saved), *held])
        makers = [maker(tensors[1 + i].shape, held[i][0]) for i in self.wanted]

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            (tensors, addresses), found = gate(tensors), [*map(call, makers)]
            self.compiled.gradients(self.rows, given, *addresses, *map(Tensor.data_ptr, found))
            return found

        return run


_launch = functools.lru_cache(256)(Launch)


def prepared(chain: Chain, arrays: Sequence[Tensor], rows: int, wanted: tuple[int, ...]) -> Pass:
    """The forward pass for arrays like these."""
    launch = _launch(chain, rows, fusion.tile_groups(chain, rows), wanted)
    gate = launch.gate(arrays)

    def run(arrays: Sequence[Tensor]) -> Sequence[Tensor]:
        arrays, inputs = gate(arrays)
        return _Fused.apply((launch, inputs), *arrays) if wanted else launch.forward(0, inputs)  # type: ignore[attr-defined]

    return run


def run(
    chain: Chain, arrays: Sequence[Tensor], rows: int, wanted: tuple[int, ...]
) -> Sequence[Tensor]:
    return prepared(chain, arrays, rows, wanted)(arrays)


def _storages(arrays: Sequence[Tensor]) -> list[ref[Any]]:
    """Weakly, since a loss may be kept long after its backward pass."""
    return [*map(ref, map(Tensor.untyped_storage, arrays))]


def _plain_backward(
    tensors: Sequence[Tensor], launch: Launch, given: tuple[int, ...]
) -> Plan | None:
    return launch.backward(tensors, given) if is_plain(tensors) else None


class _Fused(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, run: tuple[Launch, list[int]], *arrays: Tensor) -> tuple[Tensor, ...]:
        launch, inputs = run
        saved = launch.new_saved(launch.saved)
        ctx.kept = launch, [*map(ref, arrays)], _storages(arrays)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, *arrays)
        return tuple(launch.forward(saved.data_ptr(), inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (launch, weights, storages), tensors = ctx.kept, ctx.saved_tensors
        chain, arrays = launch.chain, tensors[1:]
        if _storages(arrays) != storages and any(
            x is weight() and x.untyped_storage() is not storage()
            for x, weight, storage in zip(arrays, weights, storages, strict=True)
        ):
            raise RuntimeError(
                "a weight or an input was replaced between the forward and the backward pass: "
                "through `.data`, by `vector_to_parameters`, or by converting its module. Call "
                "`backward` first"
            )
        seeds = {i: g for i, g in zip(chain.outputs, gradients, strict=True) if g is not None}
        plan = None
        found: list[Tensor | None] = [None] * (1 + len(arrays))
        if not seeds:
            return tuple(found)
        if not torch.is_grad_enabled() and is_plain(()):
            # A sum gives its terms one and the same gradient, and torch's guards take none twice.
            given = seeds.values() if len(seeds) == 1 else map(Tensor.detach, seeds.values())
            tensors = *tensors, *given
            plan = recalled(_plain_backward, tensors, launch, tuple(seeds))
        results = (
            plan(tensors)
            if plan
            else steps.gradients(chain, arrays, launch.rows, seeds, launch.wanted)
        )
        for i, result in zip(launch.wanted, results, strict=True):
            found[1 + i] = result
        return tuple(found)


def recorded(node: Any) -> tuple[Chain, Sequence[Tensor]] | None:
    """The chain and the inputs behind a node of autograd's graph, if it is a fused chain."""
    if getattr(node, "_forward_cls", None) is not _Fused:
        return None
    return node.kept[0].chain, node.saved_tensors[1:]


def row_gradients(
    chain: Chain,
    arrays: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    out: Mapping[int, Tensor],
    add: bool = True,
) -> None:
    """Add each row's own gradient of input i to a column of `out[i]`, of shape (elements, rows).

    The chain is one that `recorded` gave. `seeds` has a gradient or None for each output, with rows
    even if the output is shared. A matrix may have any stride from one line to the next.
    Unless `add`, the gradients that the seeds give replace what the matrices held.
    """
    given = {i: dense(g) for i, g in zip(chain.outputs, seeds, strict=True) if g is not None}
    rows = next((matrix.shape[1] for matrix in out.values()), 0)
    if not (rows and given):
        return
    slots, arrays = chain.slots, [*map(dense, arrays)]
    dtypes = [getattr(torch, slot.dtype) for slot in slots]
    elements = [(slot.size or 1) * slot.width for slot in slots]
    table = fusion.row_gradients(
        chain, fusion.tile_groups(chain, rows), tuple(out), tuple(given), add
    )
    dtype = next(dtype for dtype, slot in zip(dtypes, slots, strict=True) if slot.per_row)
    given = {i: g.to(dtype) for i, g in given.items()}
    for i, matrix in out.items():
        if matrix.shape != (elements[i], rows):
            raise ValueError(f"expected a matrix of shape {elements[i], rows}, got {matrix.shape}")
    table.run(
        rows,
        *[
            address(x, dtypes[i], elements[i] * (rows if slots[i].per_row else 1))
            for i, x in enumerate(arrays)
        ],
        *[address(g, dtype, elements[i] * rows) for i, g in given.items()],
        *[address(stored(matrix)[0], dtypes[i], rows) for i, matrix in out.items()],
        *[matrix.stride(0) * matrix.itemsize for matrix in out.values()],
    )
