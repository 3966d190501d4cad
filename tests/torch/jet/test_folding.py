"""Layers that follow each other are multiplied first, and the results stay what autograd's are."""

import random

import pytest
import torch
from torch import nn

import sigmatower as st
from benchmarks.architectures import build
from sigmatower.torch import explain, gradient
from tests.torch.jet.checker import assert_close, check, each, points

WIDTH = 12
DELTA = [sum(d**2 for d in st.partials(2))]
SCALE = torch.linspace(0.5, 2, WIDTH, dtype=torch.float64).requires_grad_()


class Sandwich(nn.Module):
    """`between` takes a wide layer's output, and its input."""

    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle = nn.Linear(2, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.last, self.between = nn.Linear(WIDTH, 2), between
        self.double()

    def forward(self, x):
        h = self.first(x).tanh()
        return self.last(self.between(self.middle(h), h))


def wide_layers(net, width=WIDTH):
    (steps,) = explain(net, points(), DELTA).fused
    return steps.count(f"linear({width}, {width})")


@each(
    lambda y, h: y,
    lambda y, h: h - y + 1,
    lambda y, h: (y * SCALE + SCALE) / 3,
    lambda y, h: torch.addcmul(h, y, SCALE) / SCALE[0],
    lambda y, h: torch.cat([h[:, 5:], h[:, :5]], 1) + y + y,
    lambda y, h: (y + h)[:, None],
    lambda y, h: y @ torch.outer(SCALE, SCALE).sin(),
)
def test_what_is_affine_is_folded(function):
    net = Sandwich(function)
    assert not wide_layers(net)
    check(net, order=2, weights=[SCALE])


@each(
    lambda y, h: y * h,
    lambda y, h: y * y + y,
    lambda y, h: SCALE / (y + 5),
    lambda y, h: y[:, :1] + h,
    lambda y, h: y.flip(1),
    lambda y, h: torch.stack([y, h], 1) * SCALE[:2, None],
    lambda y, h: torch.where(y > 0, y, h),
    lambda y, h: y.detach() * 2 + y,
    lambda y, h: (y.float() + h.float()).double(),
)
def test_the_rest_is_right_too(function):
    check(Sandwich(function), order=2, weights=[SCALE], tolerance=1e-6)


def test_an_element_that_is_left_out_may_be_nan():
    torch.manual_seed(0)
    first, middle, last = (nn.Linear(*s).double() for s in [(2, 40), (40, 40), (41, 1)])

    def net(x, pick=lambda x: x.log()[:, :1]):
        return last(torch.cat([pick(x), middle(first(x).tanh())], 1))

    assert not wide_layers(net, 40)
    x = points(low=0.5) * torch.tensor([1, -1])
    check(net, x, order=2, reference=lambda x: net(x, lambda x: x[:, :1].log()))


@pytest.mark.parametrize(
    ("name", "left"), [("residual", 1), ("distance-field", 2), ("deeponet", 2)]
)
def test_ordinary_networks_keep_few_wide_layers(name, left):
    assert wide_layers(build(name).double(), 64) == left


def test_large_matrices_are_multiplied_only_for_many_points():
    torch.manual_seed(0)
    a, b, c, d = (nn.Linear(*s).double() for s in [(2, 128), (128, 128), (128, 128), (128, 1)])

    def net(x):
        return d(c(b(a(x).tanh())).tanh())

    for count, left in [(16, 2), (256, 1), (16, 2)]:
        (steps,) = explain(net, points(count), DELTA).fused
        assert steps.count("linear(128, 128)") == left
    assert_close(gradient(net, (x := points(256))[:16]), gradient(net, x)[:16])


def test_a_bottleneck_is_not_multiplied_out():
    sizes = (2, 64), (64, 4), (4, 64), (64, 1)
    a, b, c, d = (nn.Linear(*s).double() for s in sizes)
    assert not wide_layers(lambda x: d(c(b(a(x).tanh())).tanh()), 64)


@pytest.mark.parametrize("seed", range(6))
def test_random_residual_networks(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    layers = [nn.Linear(*s).double() for s in [(5, 24), *[(24, 24)] * 6, (24, 1)]]
    steps = [(pick.choice([torch.tanh, torch.clone]), pick.random() < 0.6) for _ in range(6)]
    weights = [w for layer in layers for w in layer.parameters()]

    def net(x):
        h = skip = layers[0](x)
        for layer, (activation, joins) in zip(layers[1:], steps, strict=False):
            h = activation(layer(h))
            if joins:
                h = skip = 0.7 * skip + h
        return layers[-1](h)

    x = points(7, 5).requires_grad_()
    check(net, x.detach(), order=2, weights=weights)
    (slopes,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    found = gradient(net, x).reshape(slopes.shape)
    ours, theirs = (
        torch.autograd.grad(y.square().sum(), weights, materialize_grads=True)
        for y in (found, slopes)
    )
    for a, b in zip((found, *ours), (slopes, *theirs), strict=True):
        assert_close(a, b)
