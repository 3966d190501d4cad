import mpmath
import pytest
import torch
import torch.nn.functional as F

from sigmatower.torch import laplacian
from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import check, check_tower, each, points

WEIGHT = fixed(3).exp()
CLASSES = torch.tensor([0, 2, -100, 1, 1])
EACH = {"reduction": "none"}


@each(
    lambda h: F.cross_entropy(h, CLASSES, WEIGHT, label_smoothing=0.1, **EACH),
    lambda h: F.cross_entropy(h, h.cos().softmax(1), **EACH) + F.nll_loss(h, CLASSES, **EACH),
    lambda h: F.kl_div(h, h.cos(), **EACH) + F.poisson_nll_loss(h, h.cos(), **EACH),
    lambda h: F.binary_cross_entropy(h.sigmoid(), WEIGHT.sigmoid().expand(5, 3), WEIGHT, **EACH),
    lambda h: F.binary_cross_entropy_with_logits(h, h.cos(), pos_weight=WEIGHT, **EACH),
    lambda h: F.huber_loss(h, h.cos(), delta=0.5, **EACH) + F.smooth_l1_loss(h, -h, **EACH),
    lambda h: F.gaussian_nll_loss(h, h.cos(), h[:, 0].exp(), full=True, **EACH),
    lambda h: F.soft_margin_loss(h, WEIGHT.expand(5, 3), **EACH),
)
def test_rule(function):
    check_on((3,), function, order=2)


def test_a_loss_is_reduced_within_one_point():
    check(
        lambda x: F.huber_loss(x, x.cos()) * F.mse_loss(x, -x, reduction="sum"), points(1), order=2
    )


def test_where_huber_changes_its_form():
    x = torch.tensor([[0.5, -1.0], [1.0, -0.5]], dtype=torch.float64)
    check(
        lambda x: F.huber_loss(x, 0 * x, delta=0.5, **EACH) + F.smooth_l1_loss(x, 0 * x, **EACH),
        x,
        order=2,
        almost_everywhere=True,
    )


def test_huber_has_two_derivatives():
    with pytest.raises(NotImplementedError, match="huber_loss has derivatives up to order 2"):
        laplacian(lambda x: F.huber_loss(x, x.cos(), **EACH), points(), 2)


def pair(x):
    return torch.cat([x, 0 * x], 1)


def softplus(z):
    return mpmath.log1p(mpmath.exp(z))


def first(x):
    return torch.zeros(len(x), dtype=torch.long)


TAILS = {
    "logcumsumexp": (lambda x: pair(x).logcumsumexp(1)[:, 1:], softplus),
    "logaddexp": (lambda x: torch.logaddexp(x, 0 * x), softplus),
    "cross_entropy": (lambda x: F.cross_entropy(pair(-x), first(x), **EACH)[:, None], softplus),
    "with_logits 0": (lambda x: F.binary_cross_entropy_with_logits(x, 0 * x, **EACH), softplus),
    "with_logits 1": (
        lambda x: F.binary_cross_entropy_with_logits(-x, torch.ones_like(x), **EACH),
        softplus,
    ),
    "soft_margin": (lambda x: F.soft_margin_loss(x, -torch.ones_like(x), **EACH), softplus),
    "logsigmoid": (lambda x: -F.logsigmoid(-x), softplus),
    "softmin": (lambda x: F.softmin(pair(x), 1)[:, :1], lambda z: 1 / (1 + mpmath.exp(z))),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
@pytest.mark.parametrize("name", TAILS)
def test_nothing_cancels_in_the_tails(name, dtype, tolerance):
    check_tower(*TAILS[name], [-40.0, -17.0, 0.5, 17.0, 40.0], 3, dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
def test_normalize_with_one_large_element(dtype, tolerance):
    def unit(x):
        return F.normalize(torch.cat([x, torch.ones_like(x)], 1))[:, :1]

    check_tower(unit, lambda z: z / mpmath.hypot(z, 1), [-3e4, 0.3, 200.0], 3, dtype, tolerance)


def test_the_variance_of_values_far_from_zero():
    def variance(x):
        return torch.cat([x + 4096, 4096 - x * x, 0 * x + 4096], 1).var(1, keepdim=True)

    check_tower(variance, lambda z: (z**2 + z**3 + z**4) / 3, [0.5, 2], 3, torch.float32, 1e-3)
