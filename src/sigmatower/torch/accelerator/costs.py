"""Whether jets would be faster than autograd, judged from sizes alone so that runs repeat.

The unit is the time that one multiplication in a layer's product takes, with its backward pass. The
constants are fitted to benchmarks/accelerate.py.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from sigmatower.torch.accelerator.tape import Call, Gradient, Node

# Below this, recording a step costs more than jets save.
FEWEST_NUMBERS = 256
# For each number that a call gives: autograd sends it through memory, and jets keep it in cache.
_NUMBER, _FIRST_ORDER_NUMBER, _FUSED_NUMBER = 55, 40, 12
# For each call, whatever its size: autograd's for each pass, and ours for the tape and the jets.
_CALL, _RECORDED_CALL, _START = 4e5, 1.2e6, 1e7


def never_pays(x: Tensor) -> str | None:
    """Why these points are not even worth recording, if they are not."""
    if x.numel() < FEWEST_NUMBERS:
        return f"x holds fewer than {FEWEST_NUMBERS} numbers"
    return None if x.is_cpu else "x is not on the CPU"


def pays(calls: Mapping[Node, Call | Gradient], channels: float, recorded: int) -> bool:
    """For a training step through these calls, which has so many `recorded` calls in all."""
    products = numbers = 0
    passes = 1
    for node, call in calls.items():
        if isinstance(call, Gradient):
            passes += 2 ** (call.order - 1)  # it goes back through all the graph before it
        else:
            products += call.effect.products
            numbers += node.layout.shape.numel() * (node.base is None)
    speed = math.sqrt(torch.get_num_threads()) * 4 / node.layout.dtype.itemsize
    layers = sum(isinstance(call, Call) and call.effect.products > 0 for call in calls.values())
    is_first = all(call.order == 1 for call in calls.values() if isinstance(call, Gradient))
    each = _FIRST_ORDER_NUMBER if is_first else _NUMBER
    autograd = passes * ((products + each * numbers) / speed + 2 * layers * _CALL)
    jets = channels * (products + _FUSED_NUMBER * numbers) / speed
    return jets + _RECORDED_CALL * max(recorded, len(calls)) + _START < autograd
