"""Run a chain on plain CPU tensors with the fused kernels."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from sigmatower.backends.torch import steps
from sigmatower.backends.torch.launch import empty
from sigmatower.backends.torch.memory import address, dense, stored
from sigmatower.backends.torch.op import is_plain
from sigmatower.kernels.chain import Chain
from sigmatower.kernels.cpu import fusion
from sigmatower.kernels.cpu.memory import allocate
from sigmatower.kernels.stepwise import shape_of


class Launch:
    """All that follows from a chain, its rows, its tile, and the inputs that need gradients."""

    def __init__(self, chain: Chain, rows: int, groups: int, wanted: tuple[int, ...]) -> None:
        self.chain, self.rows, self.wanted = chain, rows, wanted
        self.compiled = fusion.fused(chain, groups, wanted)
        self.dtypes = [getattr(torch, slot.dtype) for slot in chain.slots]
        self.counts = [
            (size or 1) * width * (rows if per_row else 1)
            for size, width, per_row, _ in chain.slots
        ]
        self.outputs = [(shape_of(chain.slots[i], rows), self.dtypes[i]) for i in chain.outputs]
        self.shared = [i for i in chain.inputs if not chain.slots[i].per_row]
        self.dtype = getattr(torch, self.compiled.dtype)
        self.saved = self.compiled.saved_bytes(rows) // self.dtype.itemsize

    def new_saved(self, count: int) -> Tensor:
        """Numbers and not bytes, so that a hook may pack it as it would any other tensor."""
        if not count:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        return torch.frombuffer(allocate(count * self.dtype.itemsize), dtype=self.dtype)

    def forward(self, saved: int, arrays: Sequence[Tensor]) -> list[Tensor]:
        outputs = [empty(*output) for output in self.outputs]
        inputs = map(address, arrays, self.dtypes, self.counts)
        self.compiled.forward.run(self.rows, saved, *inputs, *map(Tensor.data_ptr, outputs))
        return outputs

    def backward(
        self, saved: Tensor, arrays: Sequence[Tensor], seeds: Mapping[int, Tensor]
    ) -> list[Tensor]:
        # A hook on saved tensors may give them back in another layout.
        saved, arrays, given = dense(saved), [*map(dense, arrays)], [*map(dense, seeds.values())]
        addresses = [
            address(saved, self.dtype, self.saved),
            *map(address, arrays, self.dtypes, self.counts),
            *[
                address(x, self.dtypes[i], self.counts[i])
                for i, x in zip(seeds, given, strict=True)
            ],
        ]
        found = [torch.empty_like(arrays[i]) for i in self.wanted]
        self.compiled.gradients(self.rows, tuple(seeds), *addresses, *map(Tensor.data_ptr, found))
        return found


launch = functools.lru_cache(256)(Launch)


def run(
    chain: Chain, arrays: Sequence[Tensor], rows: int, wanted: tuple[int, ...]
) -> Sequence[Tensor]:
    call, arrays = (
        launch(chain, rows, fusion.tile_groups(chain, rows), wanted),
        [*map(dense, arrays)],
    )
    return _Fused.apply(call, *arrays) if wanted else call.forward(0, arrays)  # type: ignore[attr-defined]


class _Fused(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: Launch, *arrays: Tensor) -> tuple[Tensor, ...]:
        saved = call.new_saved(call.saved)
        ctx.call = call
        # Weakly, since a loss may be kept long after its backward pass.
        ctx.storages = [(i, ref(arrays[i]), ref(arrays[i].untyped_storage())) for i in call.shared]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, *arrays)
        return tuple(call.forward(saved.data_ptr(), arrays))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, (saved, *arrays) = ctx.call, ctx.saved_tensors
        for i, weight, storage in ctx.storages:
            if arrays[i] is weight() and arrays[i].untyped_storage() is not storage():
                raise RuntimeError(
                    "a weight was replaced between the forward and the backward pass: through "
                    "`.data`, by `vector_to_parameters`, or by converting its module. Call "
                    "`backward` first"
                )
        seeds = {i: g for i, g in zip(call.chain.outputs, gradients, strict=True) if g is not None}
        found: Sequence[Tensor] = ()
        if torch.is_grad_enabled() or not is_plain([*seeds.values(), *arrays]):
            found = steps.gradients(call.chain, arrays, call.rows, seeds, call.wanted)
        elif seeds:
            found = call.backward(saved, arrays, seeds)
        return None, *map(dict(zip(call.wanted, found, strict=False)).get, call.chain.inputs)


def recorded(node: Any) -> tuple[Chain, Sequence[Tensor]] | None:
    """The chain and the inputs behind a node of autograd's graph, if it is a fused chain."""
    if getattr(node, "_forward_cls", None) is not _Fused:
        return None
    return node.call.chain, node.saved_tensors[1:]


def row_gradients(
    chain: Chain,
    arrays: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    out: Mapping[int, Tensor],
) -> None:
    """Add each row's own gradient of input i to a column of `out[i]`, of shape (elements, rows).

    The chain is one that `recorded` gave. `seeds` has a gradient or None for each output, with rows
    even if the output is shared. A matrix may have any stride from one line to the next.
    """
    given = {i: dense(g) for i, g in zip(chain.outputs, seeds, strict=True) if g is not None}
    rows = next((matrix.shape[1] for matrix in out.values()), 0)
    if not (rows and given):
        return
    slots, arrays = chain.slots, [*map(dense, arrays)]
    dtypes = [getattr(torch, slot.dtype) for slot in slots]
    elements = [(slot.size or 1) * slot.width for slot in slots]
    table = fusion.row_gradients(chain, fusion.tile_groups(chain, rows), tuple(out), tuple(given))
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
