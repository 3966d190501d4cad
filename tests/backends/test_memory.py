import numpy as np
import pytest
import torch

from sigmatower.backends.torch.memory import Gate, address, alike, dense
from sigmatower.kernels.cpu import memory


def shrunk():
    z = torch.ones(8)[2:]
    z.untyped_storage().resize_(28)
    return z


NEED_A_COPY = [
    lambda: torch.ones(2, 3).T,
    lambda: torch.ones(1).expand(6),
    lambda: torch._neg_view(torch.ones(6)),
    lambda: torch._efficientzerotensor(6),
    lambda: torch._efficientzerotensor(8)[2:],
]
WRONG = [
    lambda: torch.ones(6).double(),
    lambda: torch.ones(5),
    lambda: torch.ones(6, device="meta"),
    shrunk,
]


@pytest.mark.parametrize("make", NEED_A_COPY + WRONG)
def test_the_gate_refuses_a_tensor(make):
    with pytest.raises(RuntimeError):
        address(make(), torch.float32, 6)


@pytest.mark.parametrize("make", NEED_A_COPY)
def test_a_dense_copy_passes(make):
    copy = dense(make())
    assert address(copy, torch.float32, 6) == copy.data_ptr()
    assert dense(copy) is copy and torch.equal(copy, make())


@pytest.mark.parametrize("make", NEED_A_COPY + WRONG)
def test_what_passed_once_lets_no_other_kind_through(make):
    first = torch.ones(6)
    gate = Gate([first], [(torch.float32, 6)])
    assert gate([first])[1] == [first.data_ptr()]
    if alike([first])(other := make()):  # only its storage differs, which is checked every time
        with pytest.raises(RuntimeError, match="storage"):
            gate([other])


def test_the_gate_for_arrays():
    z = np.ones((2, 3))
    assert memory.address(z, z.dtype, 6) == z.ctypes.data
    for wrong in (z.T, z[:1], z.astype("f4"), z.astype(">f8")):
        with pytest.raises(ValueError, match="expected 6 contiguous float64"):
            memory.address(wrong, z.dtype, 6)
