import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from sigmatower.torch import jacobian
from tests.torch.jet.arrays import fixed
from tests.torch.jet.checker import assert_close, check, each, points


def by_columns(x):
    out = torch.zeros_like(x)
    out[:, 0] = x[:, 0].sin() * x[:, 1]
    out[:, 1:] += x[:, :1].exp()
    return out


def through_a_view(x):
    out = x.new_zeros(len(x), 2, 2)
    row = out[:, 1]
    out.diagonal(dim1=1, dim2=2).add_(x.sin())
    return out * row[:, None]


def transposed(x):
    out = 2 * x.new_ones(3, len(x))
    out[1] = x.prod(1)
    return out.sum(0)


def accumulated(x):
    total = torch.zeros_like(x[:, 0])
    for k in range(2):
        total += (k * x[:, k]).cos()
    return total


def as_plain_tensors(x):
    ones = torch.ones_like(x)
    rotation = torch.linalg.qr(x.new_tensor([[1.0, 2.0], [3.0, 5.0]]))[0]
    scale = ones.sum().item() + ones.mean(0)[0] * F.relu(ones)
    return scale * (x @ rotation) ** torch.full_like(x, 3) + F.linear(x, x.new_ones(2, 2))


def chosen(x):
    return torch.where(x > 0, x.sin(), torch.zeros_like(x)) + torch.cat(
        [x.new_ones(len(x), 1)] * 2, 1
    )


@pytest.mark.parametrize("count", [1, 2, 5])
@each(by_columns, through_a_view, transposed, accumulated, chosen, torch.ones_like)
def test_constants_receive_jets(function, count):
    check(function, points(count))


def test_constants_need_no_rules():
    check(as_plain_tensors)


def test_gradients_reach_a_weight_through_a_constant():
    weight = fixed(2).requires_grad_()
    check(lambda x: (torch.ones_like(x) * weight).exp() * x.sin(), weights=[weight])


def test_a_plain_tensor_that_receives_a_constant_stays_plain():
    def net(x):
        total = torch.zeros(5, 2, dtype=x.dtype)
        total += torch.ones_like(x)
        assert type(total) is torch.Tensor
        return total * x.sin()

    check(net)


def test_constants_receive_jets_under_vmap():
    def slopes(weight):
        return jacobian(lambda x: through_a_view(by_columns(x @ weight)), points())

    weights = fixed(3, 2, 2)
    with torch.no_grad():
        assert_close(torch.vmap(slopes, randomness="same")(weights)[1], slopes(weights[1]))


def test_nothing_waits_for_the_garbage_collector():
    seen = []

    def net(x):
        seen.append(weakref.ref(x))
        return by_columns(x) * torch.ones_like(x) * x

    gc.disable()
    try:
        jacobian(net, points())
        assert seen[0]() is None
    finally:
        gc.enable()


def test_a_conversion_with_nothing_to_do_gives_the_constant_itself():
    def net(x):
        total = torch.zeros_like(x)
        assert not total.requires_grad
        total.double().to(x.device).add_(x.sin())
        return total

    check(net, order=2)
