import mpmath
import numpy as np
import pytest
import torch

import sigmatower as st
from sigmatower.torch import derivatives
from tests.torch.jet.arrays import channels_into_the_first_layer
from tests.torch.jet.checker import bent, check, check_tower, each, points


@each(
    lambda a, b: (a + b) * (a - b) / b,
    lambda a, b: 2 / (1 + b) - (3 - a) * 0.5 + (-a) + (+b) / 3,
    lambda a, b: torch.add(a, b, alpha=2) * a.sub(other=b, alpha=0.5) * torch.rsub(a, b, alpha=3),
    lambda a, b: torch.multiply(a, b).subtract(a).divide(b).true_divide(b).negative(),
    lambda a, b: b**a,
    lambda a, b: 2.5**a + torch.pow(0.5, a),
    lambda a, b: b.sqrt() + b.rsqrt() * a.square() + b.reciprocal(),
    lambda a, b: torch.addcmul(a, a, b, value=0.3) * torch.addcdiv(a, a, b, value=-2),
    lambda a, b: torch.lerp(a, b, 0.3) * a.lerp(b, a),
    lambda a, b: a.deg2rad() * b.rad2deg() + torch.float_power(b, 1.3),
    lambda a, b: np.sqrt(2) * a + b * np.float32(2) - np.float64(3) / b,
)
def test_arithmetic(function):
    weight = points(1, seed=1).requires_grad_()
    check(lambda x: function(bent(x), 2 + x * x))
    check(lambda x: function(weight, 2 + x) + function(x, 2 + weight), weights=[weight], order=2)


@pytest.mark.parametrize("p", [0, 1, 2, 3.0, -1, -2, 0.5, -0.5, 1.5, -1.5, 0.3, 11, np.int64(2)])
def test_powers(p):
    check(lambda x: (1 + bent(x)) ** p)


def test_a_learnable_exponent():
    p = torch.tensor([1.7, -2.0], dtype=torch.float64, requires_grad=True)
    check(lambda x: (1 + bent(x)) ** p, weights=[p])


@pytest.mark.parametrize("p", [2, 3, 11, torch.tensor(2)])
def test_whole_powers_at_zero_and_below(p):
    check_tower(lambda x: x**p, lambda z: z ** int(p), [0.0, -1.5])


def test_a_half_power_at_zero_has_the_orders_that_exist():
    (d,) = st.partials(1)
    assert derivatives(lambda x: x**2.5, torch.zeros(1, 1), [1, d, d**2]) == (0, 0, 0)


def test_quotients_stay_in_range():
    check_tower(lambda x: x.rsqrt(), lambda z: 1 / mpmath.sqrt(z), [1e-6], 3, torch.float32, 1e-5)


@each(
    lambda x, w: 2 * (x - w) / (w + 3) - 1,
    lambda x, w: w[0] - x * w[0, 0],
    lambda x, w: -x + 2,
    lambda x, w: (x[:, :1] + w) * w,
)
def test_scaling_the_input_keeps_its_shared_slopes(function):
    weight = points(1, seed=1).requires_grad_()

    assert channels_into_the_first_layer(lambda x: function(x, weight)) == 1
    check(lambda x: function(x, weight).sin(), weights=[weight])


def test_a_constant_that_differs_from_point_to_point():
    weight = points(seed=1).requires_grad_()
    check(lambda x: (x * weight + weight).sin(), weights=[weight])


@each(
    lambda x: x * torch.ones(2, dtype=torch.float64),
    lambda x: x * torch.tensor(2.0, dtype=torch.float64),
    lambda x: x.sin() * torch.ones(2, dtype=torch.float64),
    lambda x: x.sin() + torch.tensor(2.0, dtype=torch.float64),
    lambda x: x.sin() * torch.arange(2) * (x > 0),
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dtypes_are_promoted_as_in_torch(function, dtype):
    x = points().to(dtype)
    value, slope = derivatives(function, x, [1, st.partials(2)[0]])
    assert value.dtype == slope.dtype == function(x).dtype
    torch.testing.assert_close(value, function(x), rtol=0, atol=4 * torch.finfo(dtype).eps)
