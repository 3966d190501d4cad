import pytest
import torch

import sigmatower as st
from sigmatower.torch import derivatives, gradient
from tests.torch.jet.checker import bent, check, each, points


@each(
    lambda x: torch.where(x > 0, x.sin(), x.exp()),
    lambda x: torch.where(x * x <= 0.3, 2.0, bent(x)) * x.where(x < 0.5, other=x**3),
    lambda x: torch.where(x > 0, x.where(x > 0, 1).log(), torch.ones(2)),
    lambda x: bent(x).masked_fill(torch.tensor([True, False]), 3.0),
    lambda x: bent(x).masked_fill_(x >= 0.2, -1.0) * x,
    lambda x: (x + torch.tensor([0, torch.inf])).nan_to_num(posinf=2.0).sin(),
)
def test_a_condition_is_taken_at_its_word(function):
    check(function, points(12))


def test_the_side_not_chosen_may_be_undefined():
    x = torch.tensor([[-1.0], [4.0]])
    assert gradient(lambda x: torch.where(x > 0, x.sqrt(), x), x).tolist() == [[1.0], [0.25]]


def refused_above(max_order, function):
    check(lambda x: function(3 * bent(x)) * x, points(12), almost_everywhere=True)
    d = st.partials(2)[0]
    derivatives(function, points(), [d**max_order])
    with pytest.raises(NotImplementedError, match=f"up to order {max_order}.*almost_everywhere"):
        derivatives(function, points(), [d ** (max_order + 1)])


@each(
    abs,
    lambda z: z.clamp(-1, 2) + torch.clip(z, max=0.5),
    lambda z: torch.clamp(torch.zeros(2).double(), min=z, max=z * z),
    lambda z: z.clamp_min(0.2) * z.clamp_max(1),
    lambda z: torch.maximum(z, z * z) * torch.minimum(z, torch.ones(2)),
    lambda z: torch.fmax(z, z * z) * torch.fmin(z, torch.tensor([torch.nan, 1])),
    lambda z: z.copysign(torch.tensor([-1.0, 1.0])),
)
def test_kinks(function):
    refused_above(1, function)


def test_copysign_has_no_slope_at_zero():
    x = torch.tensor([[0.0, -0.0], [2.0, -3.0]], dtype=torch.float64)
    slopes = gradient(lambda z: z.copysign(torch.tensor([-1.0, 1.0])).sum(1), x)
    assert slopes.tolist() == [[0, 0], [-1, -1]]


@each(
    *(torch.floor, torch.ceil, torch.trunc, torch.sign, torch.frac),
    lambda z: z.round(decimals=1),
    lambda z: z % 0.7 + torch.tensor(5.0) % (z + 4),
    lambda z: torch.fmod(z, 2 + z.cos()),
    lambda z: z.div(0.7, rounding_mode="trunc"),
    lambda z: (z * z).copysign(z),
    lambda z: (z * 1).floor_(),
)
def test_jumps(function):
    refused_above(0, function)


def test_floor_division():
    got = derivatives(lambda x: x // 0.3, points(), [1])[0]
    assert torch.equal(got, points() // 0.3)


@each(torch.remainder, torch.fmod, torch.clamp, torch.maximum, torch.logaddexp, torch.atan2)
def test_extreme_values_are_as_in_torch(function):
    values = torch.tensor([-1e30, -2.5, -0.0, 0.0, 0.7, 1e30, torch.nan])
    x = torch.cartesian_prod(values, values)
    (got,) = derivatives(lambda x: function(x[:, 0], x[:, 1]), x, [1])
    torch.testing.assert_close(got, function(x[:, 0], x[:, 1]), equal_nan=True)
