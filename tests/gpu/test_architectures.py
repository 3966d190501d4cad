"""Whole networks on the kernels, against nested autograd in float64 on the CPU."""

import copy

import pytest
import torch

from benchmarks.architectures import ARCHITECTURES, build
from sigmatower.torch import laplacian
from tests.gpu.cases import random_values


def nested_laplacian(net, x):
    def gradient(u):
        return torch.autograd.grad(u.sum(), x, create_graph=True)[0]

    slopes = [gradient(u) for u in net(x).unbind(1)]
    return torch.stack([sum(gradient(g[:, i])[:, i] for i in range(2)) for g in slopes], 1)


def step(operator, net, x):
    y = operator(net, x.requires_grad_())
    found = torch.autograd.grad(y.square().mean(), [x, *net.parameters()], materialize_grads=True)
    return y.detach(), found[0], torch.cat([g.flatten() for g in found[1:]])


# The interpreter takes seconds for each.
@pytest.mark.parametrize("name", ARCHITECTURES if torch.cuda.is_available() else ["modified-mlp"])
def test_a_step(kernels, device, name):
    net, x = build(name, 2, 24), random_values(77, 2) / 3
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = step(nested_laplacian, copy.deepcopy(net).double(), x.double())
    with kernels():
        found = step(laplacian, net.to(device), x.to(device))
    for y, exact in zip(found, expected, strict=True):
        assert (y.cpu() - exact).norm() <= 2e-5 * exact.norm()
