"""The one gate through which a tensor becomes an address for native code.

A tensor's shape says little about its memory. Autograd passes zeros that have none, a storage can
be shrunk or freed under its tensors, and a negation may be only a flag.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

Found = TypeVar("Found")


def alike(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test for tensors of the same kinds as these, in all but their values and their storage.

    Reading each one's class, device, dtype, shape, strides and flags from Python would be a third
    of a small call. torch's guards compare them at once.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def recalled(
    make: Callable[..., Found | None], tensors: Sequence[Tensor], *key: Hashable
) -> Found | None:
    """`make(tensors, *key)`, or what that gave for the same key and tensors that were `alike`."""
    known: list[tuple[Callable[..., bool], Found | None]] = _recent(make, *key)
    for fits, found in known:
        if fits(*tensors):
            return found
    if (found := make(tensors, *key)) is not None:
        known[:] = (alike(tensors), found), *known[:3]
    return found


@functools.lru_cache(1024)
def _recent(*key: Hashable) -> list[tuple[Callable[..., bool], Any]]:
    return []


def address(tensor: Tensor, dtype: torch.dtype, count: int) -> int:
    """Where `count` numbers of this dtype lie in a row. Keep the tensor while they are in use."""
    _check(tensor, dtype, count)
    if not is_dense(tensor):
        raise RuntimeError("a kernel needs a tensor that has been through `dense`")
    return start(tensor, count)


def _check(tensor: Tensor, dtype: torch.dtype, count: int) -> None:
    if tensor.dtype is not dtype or tensor.numel() != count or not tensor.is_cpu:
        raise RuntimeError(
            f"expected {count} {dtype} values on the CPU, but the tensor now holds "
            f"{tensor.numel()} {tensor.dtype} values on {tensor.device}. Was it replaced through "
            "`.data`, or its module converted, between the forward and the backward pass?"
        )


class Gate:
    """`dense` and `address`, for these tensors and for any that are `alike`."""

    def __init__(self, tensors: Sequence[Tensor], held: Sequence[tuple[torch.dtype, int]]) -> None:
        for tensor, (dtype, count) in zip(tensors, held, strict=True):
            _check(tensor, dtype, count)
        self._all_dense = all(map(is_dense, tensors))
        self._sizes = [count * dtype.itemsize for dtype, count in held]

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[int]]:
        """The tensors to keep, and their addresses."""
        tensors = tensors if self._all_dense else [*map(dense, tensors)]
        return tensors, starts(tensors, self._sizes)


def start(tensor: Tensor, count: int) -> int:
    """`address`, for a caller whose plan was looked up by the tensor's dtype, shape and strides."""
    size, pointer, skipped = tensor.itemsize, tensor.data_ptr(), tensor.storage_offset()
    # A tensor with no memory counts its offset from address 0.
    stored = 0 if pointer == skipped * size else tensor.untyped_storage().nbytes()
    if (skipped + count) * size > stored and count:
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} needs {(skipped + count) * size} bytes, but "
            f"its storage has {stored}. Was the storage freed or resized?"
        )
    return pointer


def starts(tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[int]:
    """The `start` of each, where the kernel reads this many bytes."""
    pointers = []
    for x, size in zip(tensors, sizes):  # noqa: B905, since a keyword costs a small call 1%
        pointer = x.data_ptr()
        if x.storage_offset() or not pointer or x.untyped_storage().nbytes() < size:
            start(x, size // x.itemsize)
        pointers.append(pointer)
    return pointers


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_neg() or tensor._is_zerotensor())


def dense(tensor: Tensor) -> Tensor:
    """The same values as `address` needs them: the tensor itself, or else a copy."""
    if is_dense(tensor):
        return tensor
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return stored(tensor).resolve_neg().contiguous()


def stored(tensor: Tensor) -> Tensor:
    """The tensor, once its storage is known to hold it. torch's own copies do not look."""
    if tensor.numel():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        start(tensor, 1 + sum((n - 1) * step for n, step in steps))
    return tensor
