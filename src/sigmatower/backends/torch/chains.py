"""Run a chain on tensors: fused on the CPU, or step by step anywhere."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sigmatower.backends.torch import fused, steps
from sigmatower.backends.torch.fused import recorded, row_gradients
from sigmatower.backends.torch.op import is_plain
from sigmatower.kernels.chain import Chain, split
from sigmatower.kernels.cpu.fusion import profile

__all__ = ["obstacle", "recorded", "row_gradients", "run"]


def obstacle(chain: Chain, arrays: Sequence[Tensor], rows: int) -> str:
    """Why this call would not be fused, or "" if it would."""
    if not is_plain(arrays):
        return profile(chain).reason or "only CPU tensors are fused, outside torch.func"
    return profile(chain).obstacle(rows)


def run(chain: Chain, arrays: Sequence[Tensor], rows: int) -> Sequence[Tensor]:
    """The outputs, each a fresh tensor in `shape_of` its slot."""
    enabled = torch.is_grad_enabled()
    wanted = tuple([i for i, x in enumerate(arrays) if x.requires_grad]) if enabled else ()
    if obstacle(chain, arrays, rows):
        return (steps.whole if wanted or not is_plain(arrays) else steps.batched)(
            chain, arrays, rows
        )
    if not profile(chain).heavy_shared:
        return fused.run(chain, arrays, rows, wanted)
    first, second, positions = split(chain)
    shared = steps.whole(first, arrays, rows)
    # Copies, since what is saved for the backward pass must not be handed out.
    outputs = [*shared, *run(second, [*arrays, *shared], rows)]
    return [outputs[i].clone() if i < len(shared) else outputs[i] for i in positions]
