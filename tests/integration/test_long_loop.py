import gc
import sys

import torch
from torch import nn

import sigmatower as st
from sigmatower.torch import OMBU, derivatives


def test_changing_shapes_and_coefficients_leave_nothing_behind():
    """Every tensor, plan and kernel has Python objects, so a leak of any shows in their count."""
    net = nn.Sequential(nn.Linear(2, 4), OMBU(4, base="tanh"), nn.Linear(4, 1))
    dt, dx = st.partials(2)

    def blocks_after(steps):
        for step in steps:
            x, number = torch.rand(300 + step, 2), 1 / (2 + step)
            (u,) = derivatives(net, x, [dt - number * dx**2])
            st.get_activation("huber", tau=number).forward(u).sum().backward()
            st.gelu(x.numpy())
        gc.collect()
        return sys.getallocatedblocks()

    full = blocks_after(range(4200))  # the largest cache has 4096 entries
    assert blocks_after(range(4200, 5200)) < full + 500
