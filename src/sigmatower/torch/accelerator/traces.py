"""Run a pass again on new tensors, without calling the jets' rules again.

Each step of a training loop leaves the same calls on the tape, and replaying them on jets would
cost as much as recording them. A trace holds what the rules made of them: the graph, and where each
of the tape's tensors went in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sigmatower.torch.jet.call import Call
from sigmatower.torch.jet.points import Placed, Points
from sigmatower.torch.jet.tensor import Jet

Window = tuple[torch.Size, tuple[int, ...], Any]


@dataclass
class Trace:
    counts: tuple[int, ...]
    numbers: dict[int, float]
    #: The call's arrays, with None in the places of the tensors.
    arrays: list[Any]
    #: For each such place: which tensor, what view of it if any, and where its points lie.
    uses: dict[int, tuple[int, Window | None, Points | None]]
    wanted: list[tuple[Placed, torch.dtype]]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        call = Call(tensors[:1], self.counts, strict=False)
        call.numbers, call.arrays = self.numbers, list(self.arrays)
        for place, (i, window, points) in self.uses.items():
            tensor = tensors[i].as_strided(*window) if window else tensors[i]
            call.arrays[place] = call.by_rows(tensor, points) if points else tensor
        return call.results(self.wanted, None)


def trace_of(outputs: Sequence[Jet], tensors: Sequence[Tensor]) -> Trace | None:
    """Of a call that has run, if it took each of these tensors as it is and took no other."""
    call = outputs[0].call
    if (operands := call.operands()) is None or any(type(y.content) is not Placed for y in outputs):
        return None
    index = {id(tensor): i for i, tensor in enumerate(tensors)}
    uses: dict[int, tuple[int, Window | None, Points | None]] = {}
    for place, (operand, points) in operands.items():
        i = index.get(id(operand), index.get(id(operand._base)))
        if i is None or operand.dtype != call.arrays[place].dtype or operand.device != call.device:
            return None
        uses[place] = (
            i,
            None if _window(operand) == _window(tensors[i]) else _window(operand),
            points,
        )
    if len({i for i, _, _ in uses.values()}) < len(tensors):
        return None
    if len(uses) + len(call.numbers) < len(call.arrays):
        return None
    arrays = [None if place in uses else array for place, array in enumerate(call.arrays)]
    return Trace(call.counts, call.numbers, arrays, uses, [(y.placed, y.dtype) for y in outputs])


def _window(tensor: Tensor) -> Window:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
