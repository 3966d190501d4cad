"""A fused chain's two passes as operators, so that a compiled graph keeps them whole."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sigmatower.backends.torch import fused, steps
from sigmatower.kernels.chain import Chain
from sigmatower.kernels.cpu import fusion
from sigmatower.kernels.stepwise import shape_of
from sigmatower.program.recipes import build

_library = torch.library.Library("sigmatower", "FRAGMENT")
_CALL = "str chain, Tensor[] arrays, SymInt rows, int[] wanted"
_library.define(f"chain_forward({_CALL}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
_library.define(
    f"chain_backward({_CALL}, Tensor saved, int[] given, Tensor[] seeds) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)


def run(chain: Chain, arrays: Sequence[Tensor], rows: int, wanted: tuple[int, ...]) -> list[Tensor]:
    outputs: list[Tensor] = torch.ops.sigmatower.chain_forward(chain.key, arrays, rows, wanted)
    return outputs[:-1]


@functools.lru_cache(256)
def _launch(key: str, arrays: int, rows: int, *wanted: int) -> fused.Launch:
    chain = build(key, Chain)
    if reason := fusion.profile(chain).reason:
        raise ValueError(f"this chain cannot be fused: {reason}")
    if (
        rows < 0
        or arrays != len(chain.inputs)
        or wanted != tuple(i for i in chain.inputs if i in wanted)
    ):
        raise ValueError(f"this chain takes {len(chain.inputs)} arrays, and no negative rows")
    # The two passes must agree on the tile, though the number of threads may change between them.
    return fused.Launch(chain, rows, fusion.tile_groups(chain, rows, os.cpu_count() or 1), wanted)


def _forward(key: str, arrays: Sequence[Tensor], rows: int, wanted: list[int]) -> list[Tensor]:
    """The outputs, then the block that is saved for the backward pass."""
    call = _launch(key, len(arrays), rows, *wanted)
    saved = call.new_saved(fusion.most_saved(call.chain, rows) if wanted else 0)
    arrays, inputs = call.gate(arrays)(arrays)
    return [*call.forward(saved.data_ptr(), inputs), saved]


def _forward_shapes(
    key: str, arrays: Sequence[Tensor], rows: int, wanted: list[int]
) -> list[Tensor]:
    chain = build(key, Chain)
    dtype = next(slot.dtype for slot in chain.slots if slot.per_row)
    made = [(shape_of(chain.slots[i], rows), chain.slots[i].dtype) for i in chain.outputs]
    made.append(((fusion.most_saved(chain, rows) if wanted else 0,), dtype))
    return [arrays[0].new_empty(shape, dtype=getattr(torch, name)) for shape, name in made]


def _backward(
    key: str,
    arrays: Sequence[Tensor],
    rows: int,
    wanted: list[int],
    saved: Tensor,
    given: list[int],
    seeds: Sequence[Tensor],
) -> list[Tensor]:
    call = _launch(key, len(arrays), rows, *wanted)
    tensors = [saved[: call.saved], *arrays, *seeds]
    return call.backward(tensors, tuple(given))(tensors)


def _backward_shapes(
    key: str, arrays: Sequence[Tensor], rows: int, wanted: list[int], *rest: Any
) -> list[Tensor]:
    return [arrays[i].new_empty(arrays[i].shape) for i in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.key, arrays, ctx.rows, ctx.wanted = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[-1], *arrays)


def _differentiate(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    chain, (saved, *arrays) = build(ctx.key, Chain), ctx.saved_tensors
    seeds = {i: g for i, g in zip(chain.outputs, gradients, strict=False) if g is not None}
    wanted = [i for i in chain.inputs if ctx.needs_input_grad[1][i]]
    # A graph may be run on other arrays that need gradients than those that it was traced on.
    if torch.is_grad_enabled() or wanted != list(ctx.wanted):
        found = steps.gradients(chain, arrays, ctx.rows, seeds, wanted)
    else:
        call = ctx.key, arrays, ctx.rows, wanted, saved, [*seeds], [*seeds.values()]
        found = torch.ops.sigmatower.chain_backward(*call)
    of_arrays = [*map(dict(zip(wanted, found, strict=True)).get, chain.inputs)]
    return None, of_arrays, None, None if ctx.wanted else []


def _refuse(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError(
        "a traced backward pass cannot be differentiated; trace it with create_graph=True"
    )


_library.impl("chain_forward", _forward, "CPU")
_library.impl("chain_backward", _backward, "CPU")
torch.library.register_fake("sigmatower::chain_forward", _forward_shapes, lib=_library)
torch.library.register_fake("sigmatower::chain_backward", _backward_shapes, lib=_library)
torch.library.register_autograd(
    "sigmatower::chain_forward", _differentiate, setup_context=_save, lib=_library
)
torch.library.register_autograd("sigmatower::chain_backward", _refuse, lib=_library)
