"""Working memory for the kernels."""

import ctypes
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A smaller block costs little, and a larger one is too much to keep.
_RECYCLED = range(1 << 22, 1 << 29)
_idle: dict[int, list[NDArray[np.uint8]]] = {}
_KEPT, _thread = 1 << 18, threading.local()
_BYTE = np.dtype(np.uint8)
_DATA = object.__basicsize__
_read_word = ctypes.c_size_t.from_address


def address(array: NDArray[Any], dtype: np.dtype[Any], count: int) -> int:
    """The gate for a caller's array: where `count` numbers of this dtype lie in a row."""
    if array.dtype != dtype or array.size != count or not array.flags.c_contiguous:
        raise ValueError(
            f"expected {count} contiguous {dtype} values, got an array of {array.dtype} with shape "
            f"{array.shape} and strides {array.strides}"
        )
    return address_of(array)


def address_of(array: NDArray[Any]) -> int:
    """For an array that was made to fit: `array.ctypes.data` without its microsecond."""
    return _read_word(id(array) + _DATA).value


def allocate(size: int) -> NDArray[np.uint8]:
    """Uninitialised bytes that start on a cache line. Keep this very array while they are in use.

    A large block goes to the next request of its size, because the page faults of a fresh one can
    take longer than a whole training step. Any other large request frees all idle blocks, so no
    more is kept than was last in use.
    """
    recycled = size in _RECYCLED
    try:
        block = _idle[size].pop() if recycled else np.empty(size + 64, _BYTE)
    except LookupError:
        _idle.clear()
        block = np.empty(size + 64, _BYTE)
    skipped = -address_of(block) % 64
    aligned = block[skipped : skipped + size]
    if recycled:
        weakref.finalize(aligned, lambda: _idle.setdefault(size, []).append(block)).atexit = False
    return aligned


def borrow(size: int) -> tuple[NDArray[np.uint8], int]:
    """At least this many bytes and their address, until this thread borrows again."""
    if size > _KEPT:
        return (block := allocate(size)), address_of(block)
    if not (kept := getattr(_thread, "kept", None)):
        kept = _thread.kept = (block := allocate(_KEPT)), address_of(block)
    return kept
