import ctypes
import math
import mmap
import sys

import numpy as np
import pytest
import torch

from sigmatower.backends.torch import fused, launch, memory
from sigmatower.kernels.cpu import calls, elementwise


def forbid(page):
    if sys.platform == "win32":
        before = ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(page, mmap.PAGESIZE, 1, before)
    else:
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0


def forget_plans():
    """They hold the functions that make their outputs."""
    for cache in launch._plan, fused._launch, memory._recent:
        cache.cache_clear()


@pytest.fixture(params=["start", "end"])
def guarded(request, monkeypatch):
    """Copies a tensor to where one of its ends touches a page that must not be read or written.

    The library's own outputs and working memory are placed likewise, and start out as NaN.
    """

    def allocate(size):
        inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
        pages[:] = 255
        for offset in (0, inner + mmap.PAGESIZE):
            forbid(ctypes.c_void_p(pages.ctypes.data + offset))
        start = mmap.PAGESIZE + (inner - size) * (request.param == "end")
        return pages[start : start + size]

    def empty(shape, dtype):
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        block = torch.from_numpy(allocate(math.prod(shape) * dtype.itemsize))
        return block.view(dtype).view(shape).data  # not a view, so it may be changed in place

    monkeypatch.setattr(calls, "borrow", lambda size: (block := allocate(size), block.ctypes.data))
    monkeypatch.setattr(elementwise, "allocate", allocate)
    monkeypatch.setattr(fused, "allocate", allocate)
    monkeypatch.setattr(launch, "empty", empty)
    for module in launch, fused:
        monkeypatch.setattr(module, "empty_strided", lambda shape, _, dtype: empty(shape, dtype))
    forget_plans()
    request.addfinalizer(forget_plans)
    return lambda x: empty(x.shape, x.dtype).copy_(x.detach()).requires_grad_(x.requires_grad)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
