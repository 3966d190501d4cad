import math

import mpmath
import pytest
import torch
from torch import special

import sigmatower as st
from sigmatower.torch import derivatives, gradient
from tests.torch.jet.checker import bent, check, check_tower, each, points


@each(
    *(torch.exp, torch.expm1, torch.exp2, torch.log1p, torch.sin, torch.cos, torch.tan),
    *(torch.sinh, torch.cosh, torch.asin, torch.acos, torch.atan, torch.asinh, torch.atanh),
    *(torch.erf, torch.erfc, special.ndtr, special.expm1, torch.arccos, torch.arctanh),
)
def test_a_function_around_zero(function):
    check(lambda x: function(bent(x)))


@each(torch.log, torch.log2, torch.log10, torch.acosh, torch.sinc, special.entr)
def test_a_function_above_one(function):
    check(lambda x: function(2.2 + bent(x)))


@each(torch.logit, special.logit)
def test_logit(function):
    check(lambda x: function(0.5 + 0.5 * bent(x)))
    check(lambda x: function(bent(x), eps=0.1), almost_everywhere=True)


@each(torch.atan2, torch.hypot, torch.logaddexp, torch.logaddexp2)
def test_a_function_of_two_values(function):
    weight = points(1, seed=1).requires_grad_()
    check(lambda x: function(bent(x), x * x - 0.3), points(12))
    check(lambda x: function(weight, x) + function(x, weight), weights=[weight])


@each(torch.xlogy, special.xlog1py)
def test_a_multiple_of_a_logarithm(function):
    weight = torch.tensor([0.0, 1.5], dtype=torch.float64)
    check(lambda x: function(bent(x), 2 + x) + function(weight, 2 + x) + function(x, 3.0))


def test_zero_times_the_logarithm_of_zero():
    x = torch.zeros(1, 1)
    (d,) = st.partials(1)
    assert derivatives(lambda x: torch.xlogy(0, x), x, [1, d, d**2]) == (0, 0, 0)
    value, slope = derivatives(lambda x: torch.xlogy(x, x), x, [1, d])
    assert value == 0 and not slope.isfinite()


def test_atan2_on_the_axes():
    x = torch.tensor([[0.0, 2.0], [0.0, -2.0], [-0.0, -2.0], [2.0, 0.0], [-2.0, 0.0], [0.0, 0.0]])
    angle = lambda x: torch.atan2(x[:, 0], x[:, 1])  # noqa: E731
    torch.testing.assert_close(derivatives(angle, x, [1])[0], angle(x))
    torch.testing.assert_close(gradient(angle, x)[:5], x[:5].flip(1) * torch.tensor([1, -1]) / 4)


@pytest.mark.parametrize(
    ("function", "exact", "at"),
    [
        (torch.sinc, mpmath.sincpi, [0.0, 1e-9, 1e-3, 30.3]),
        (special.spherical_bessel_j0, mpmath.sinc, [0.0, 1e-9, 2.0]),
        (torch.tanh, mpmath.tanh, [-30.0, 0.0, 1e-9, 20.0]),
        (torch.erfc, mpmath.erfc, [-4.0, 9.0]),
        (torch.expm1, mpmath.expm1, [1e-12, -40.0]),
        (torch.log1p, mpmath.log1p, [1e-12, 1e9]),
        (torch.asin, mpmath.asin, [1e-12, 1 - 1e-9]),
        (torch.asinh, mpmath.asinh, [-1e9, 1e-12]),
        (lambda x: x.logaddexp(torch.tensor(-math.inf)), lambda z: z, [-50.0, 3.0]),
        (
            lambda x: x.logaddexp(torch.tensor(0.0)),
            lambda z: mpmath.log1p(mpmath.exp(z)),
            [-50, 50],
        ),
    ],
)
def test_tails_and_removable_singularities(function, exact, at):
    check_tower(function, exact, at)


def test_hypot_does_not_overflow():
    x = torch.tensor([[3e30, 4e30], [3e-30, -4e-30]])
    slopes = gradient(lambda x: torch.hypot(x[:, 0], x[:, 1]), x)
    torch.testing.assert_close(slopes, torch.tensor([[0.6, 0.8], [0.6, -0.8]]))
