"""Run a chain on tensors: fused on the CPU, or step by step anywhere."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sigmatower.backends.torch import steps
from sigmatower.backends.torch.op import is_plain
from sigmatower.kernels.chain import Chain


def obstacle(chain: Chain, arrays: Sequence[Tensor], rows: int) -> str:
    """Why this call would not be fused, or "" if it would."""
    return "no fused kernels"


def run(chain: Chain, arrays: Sequence[Tensor], rows: int) -> Sequence[Tensor]:
    """The outputs, each a fresh tensor in `shape_of` its slot."""
    wanted = torch.is_grad_enabled() and any(x.requires_grad for x in arrays)
    return (steps.whole if wanted or not is_plain(arrays) else steps.batched)(chain, arrays, rows)
