"""A tensor as it was when the network used it.

The work runs later, and no change until then may reach it. torch counts changes in place, but not
those through `.data` or in inference mode, so the values themselves are kept.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sigmatower.backends.torch.memory import alike, is_dense, recalled, start
from sigmatower.backends.torch.op import is_plain

# Up to this many bytes, two looks at a weight cost less than a copy that autograd must follow.
_MOST_BYTES = 1 << 17


class Weights(NamedTuple):
    """A kind of tensor whose bytes are kept."""

    fits: Callable[..., bool]
    shape: torch.Size
    dtype: torch.dtype
    count: int  # type: ignore[assignment]
    #: From an address to the memory there.
    memory: Callable[[int], Any]


def weights_like(x: Tensor, dtype: torch.dtype, device: torch.device) -> Weights | None:
    """The kind of x, if it is a small weight that needs no conversion."""
    if x.requires_grad and x.dtype is dtype and is_plain((x,)) and x.device == device:
        return recalled(_weights, (x,), x.shape)
    return None


def _weights(tensors: Sequence[Tensor], shape: torch.Size) -> Weights | None:
    (x,) = tensors
    if not (0 < x.nbytes <= _MOST_BYTES and is_dense(x)):
        return None
    return Weights(
        alike(tensors), shape, x.dtype, x.numel(), (ctypes.c_char * x.nbytes).from_address
    )


class Copy:
    __slots__ = ("_view", "tensor")

    def __init__(self, x: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        self._view, same = _view(x), x.dtype is dtype and x.device == device
        self.tensor = x.clone() if same else x.to(device, dtype, copy=True)

    def then(self) -> Tensor:
        """With the values that it had, and the original's gradient."""
        return self.tensor

    def matches(self, x: Tensor) -> bool:
        """Whether another view of the same base is the same. Only the CPU can tell at no cost."""
        if _view(x) != self._view or not is_plain((x, self.tensor)):
            return False
        return torch.equal(x.to(self.tensor.dtype), self.tensor)


class Bytes:
    """Of a leaf, since only that keeps its gradient's route when it is changed in place."""

    __slots__ = ("_address", "_bytes", "_kind", "_memory", "tensor")

    def __init__(self, x: Tensor, kind: Weights) -> None:
        self.tensor, self._kind, self._address = x, kind, start(x, kind.count)
        self._memory = kind.memory(self._address)
        self._bytes = self._memory.raw

    def then(self) -> Tensor:
        x = self.tensor
        if self.matches(x):
            return x
        _, shape, dtype, _, _ = self._kind
        old = torch.frombuffer(bytearray(self._bytes), dtype=dtype).view(shape)
        return old + (x - x.detach()).nan_to_num().to(old) if x.shape == shape else old

    def matches(self, x: Tensor) -> bool:
        kind = self._kind
        in_place = kind.fits(x) and start(x, kind.count) == self._address
        return in_place and self._memory.raw == self._bytes


def _view(x: Tensor) -> tuple[torch.Size, torch.dtype, object, object, bool]:
    return x.shape, x.dtype, x.stride(), x.storage_offset(), x.requires_grad
