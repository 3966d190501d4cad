"""The one gate through which a tensor becomes an address for native code.

A tensor's shape says little about its memory. Autograd passes zeros that have none, a storage can
be shrunk or freed under its tensors, and a negation may be only a flag.
"""

import torch
from torch import Tensor


def address(tensor: Tensor, dtype: torch.dtype, count: int) -> int:
    """Where `count` numbers of this dtype lie in a row. Keep the tensor while they are in use."""
    if tensor.dtype is not dtype or tensor.numel() != count or not tensor.is_cpu:
        raise RuntimeError(
            f"expected {count} {dtype} values on the CPU, but the tensor now holds "
            f"{tensor.numel()} {tensor.dtype} values on {tensor.device}. Was it replaced through "
            "`.data`, or its module converted, between the forward and the backward pass?"
        )
    if not tensor.is_contiguous() or tensor.is_neg():
        raise RuntimeError("a kernel needs a tensor that has been through `dense`")
    return start(tensor, count)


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


def dense(tensor: Tensor) -> Tensor:
    """The same values as `address` needs them: the tensor itself, or else a copy."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return stored(tensor).resolve_neg().contiguous()


def stored(tensor: Tensor) -> Tensor:
    """The tensor, once its storage is known to hold it. torch's own copies do not look."""
    if tensor.numel():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        start(tensor, 1 + sum((n - 1) * step for n, step in steps))
    return tensor
