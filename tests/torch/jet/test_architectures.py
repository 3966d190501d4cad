import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.architectures import ARCHITECTURES, build
from benchmarks.networks import nested_laplacian
from sigmatower import partials
from sigmatower.torch import explain, laplacian
from tests.torch.jet.checker import assert_close, check, points


class PlainLayerNorm(torch.overrides.TorchFunctionMode):
    """torch's own higher derivatives of layer_norm are wrong."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not F.layer_norm:
            return func(*args, **(kwargs or {}))
        centred = args[0] - args[0].mean(-1, keepdim=True)
        deviation = ((centred * centred).mean(-1, keepdim=True) + kwargs["eps"]).sqrt()
        return centred / deviation * kwargs["weight"] + kwargs["bias"]


def plain(net):
    def reference(x):
        with PlainLayerNorm(), sdpa_kernel(SDPBackend.MATH):
            return net(x)

    return reference


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_through_order_four(name):
    net = build(name, 2, 8).double()
    check(net, points(3), reference=plain(net))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_at_a_realistic_size_in_float32(name):
    x = points(67).float()
    got = laplacian(build(name), x).reshape(len(x), -1)
    want = nested_laplacian(plain(build(name).double()), x.double(), 1)
    assert_close(got.double() / want.abs().max(), want / want.abs().max(), 1e-4)
    found = explain(build(name), x, [sum(d**2 for d in partials(2))])
    assert len(found.fused) == 1 and not found.unfused
