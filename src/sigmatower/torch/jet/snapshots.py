"""A tensor as it was when the network used it.

The work runs later, and no change until then may reach it. torch counts changes in place, but not
those through `.data` or in inference mode, so the values themselves are kept.
"""

import ctypes

import torch
from torch import Tensor

from sigmatower.backends.torch.memory import start
from sigmatower.backends.torch.op import is_plain

# Up to this many bytes, two looks at a weight cost less than a copy that autograd must follow.
_MOST_BYTES = 1 << 17
_CPU = torch.device("cpu")


class Snapshot:
    __slots__ = ("_bytes", "_view", "tensor")

    def __init__(self, x: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        self._view, self._bytes = _view(x), None
        # Only a leaf keeps its gradient's route when it is changed in place.
        weight = x.requires_grad and (x if x._base is None else x._base).is_leaf
        usable = weight and x.dtype is dtype and device == _CPU and is_plain((x,))
        if usable and 0 < x.nbytes <= _MOST_BYTES and x.is_contiguous() and not x.is_neg():
            self._bytes = _bytes(x)
        self.tensor = x.to(device, dtype, copy=True) if self._bytes is None else x

    def then(self) -> Tensor:
        """With the values that it had, and the original's gradient."""
        x = self.tensor
        if self._bytes is None or self.matches(x):
            return x
        shape, dtype = self._view[:2]
        old = torch.frombuffer(bytearray(self._bytes), dtype=dtype).view(shape)
        return old + (x - x.detach()).nan_to_num().to(old) if x.shape == shape else old

    def matches(self, x: Tensor) -> bool:
        """Whether another view of the same base is the same. Only the CPU can tell at no cost."""
        if _view(x) != self._view:
            return False
        if self._bytes is not None:
            return x.is_cpu and _bytes(x) == self._bytes
        return is_plain((x, self.tensor)) and torch.equal(x.to(self.tensor.dtype), self.tensor)


def _view(x: Tensor) -> tuple[torch.Size, torch.dtype, object, object, bool]:
    return x.shape, x.dtype, x.stride(), x.storage_offset(), x.requires_grad


def _bytes(x: Tensor) -> bytes:
    return ctypes.string_at(start(x, x.numel()), x.nbytes)
