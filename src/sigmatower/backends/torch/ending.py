"""Run a chain on a GPU with its narrow last steps as one kernel. See kernels/cuda/ending.py."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sigmatower.backends.torch import op, steps
from sigmatower.kernels.chain import Chain, Slot
from sigmatower.kernels.cuda.ending import cut, stack_size
from sigmatower.kernels.stepwise import shape_of


def run(chain: Chain, arrays: Sequence[Tensor], rows: int) -> list[Tensor]:
    """`steps.whole`, in fewer launches."""
    if (parts := cut(chain)) is None:
        return steps.whole(chain, arrays, rows)
    head, ending, program = parts
    values = dict(enumerate(arrays))
    if head:
        values.update(zip(head.outputs, steps.whole(head.chain, arrays, rows), strict=True))
    operands = [_as_stack(values[i], chain.slots[i], rows) for i in ending.inputs]
    for i, stack in zip(ending.outputs, op.run(program.key, operands), strict=True):
        values[i] = _from_stack(stack, chain.slots[i], rows)
    # What is saved for the backward pass must not be handed out.
    return [values[i].clone() if i in ending.inputs else values[i] for i in chain.outputs]


def _as_stack(x: Tensor, slot: Slot, rows: int) -> Tensor:
    size = stack_size(slot)
    if not slot.per_row:  # a number keeps its lack of axes, and travels with the launch
        return x.reshape((size,) * bool(size))
    if slot.width > 1:
        x = x.reshape(shape_of(slot, rows)).mT
    return x.reshape((size,) * bool(size) + (rows, 1))


def _from_stack(stack: Tensor, slot: Slot, rows: int) -> Tensor:
    if slot.width == 1:
        return stack
    turned = stack.view((slot.size,) * bool(slot.size) + (slot.width, rows))
    return turned.mT.clone(memory_format=torch.contiguous_format)
