from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from sigmatower.torch import laplacian
from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import check, each, points


def length(h, dim, keepdim=False):
    return h.square().sum(dim, keepdim).sqrt()


@each(
    lambda h: h.var(-1) + torch.var(h, dim=2, correction=0) * h.std(2, False),
    lambda h: h.std((1, 2), keepdim=True) * h.var(1, unbiased=False, keepdim=True),
    lambda h: torch.stack([*torch.var_mean(h, -1), *torch.std_mean(h, dim=2, correction=2)]),
    lambda h: h.logsumexp(-1) + torch.logsumexp(h + 800, dim=(1, 2), keepdim=True)[:, 0],
    lambda h: h.norm(dim=-1) + torch.norm(h, 2, 2) * torch.linalg.norm(h, dim=2, ord=4),
    lambda h: torch.linalg.vector_norm(h, dim=(1, 2)) * torch.linalg.matrix_norm(h),
    lambda h: torch.norm(h, "fro", (1, 2), True),
    lambda h: F.normalize(h, dim=-1) + F.normalize(h, p=4),
    lambda h: F.cosine_similarity(h, h.cos(), dim=-1) + F.cosine_similarity(fixed(7), h, -1),
    lambda h: F.pairwise_distance(h, fixed(7)),
    lambda h: F.mse_loss(h, h.cos(), reduction="none"),
)
def test_rule(function):
    check_on((2, 7), function)


def test_products():
    """torch's own derivatives divide by the factors, and lose digits."""

    def running(h, dim):
        return torch.stack([*accumulate(h.unbind(dim), torch.mul)], dim)

    check_on(
        (2, 7),
        lambda h: h.prod(-1)[..., None] + torch.prod(h, dim=1, keepdim=True) * h.cumprod(-1),
        lambda h: running(h, 2)[..., -1:] + running(h, 1)[:, -1:] * running(h, 2),
    )


def test_cdist():
    centres = fixed(4, 3).requires_grad_()
    check_on(
        (2, 3),
        lambda h: torch.cdist(h, centres) * torch.cdist(centres, h[:, 0]).T[:, None],
        lambda h: length(h[:, :, None] - centres, -1) * length(h[:, :1, None] - centres, -1),
        weights=[centres],
    )


def test_products_are_right_at_a_zero_factor():
    x = torch.tensor([[0.0, 2.0], [0.0, 0.0]], dtype=torch.float64)
    for product in (lambda h: h.prod(1), lambda h: h.cumprod(1)[:, -1]):
        assert laplacian(lambda x, f=product: f(x[:, [0, 0, 1]]), x).tolist() == [4, 0]


def test_normalize_is_finite_at_zero():
    assert laplacian(F.normalize, torch.zeros(2, 2)).eq(0).all()


@pytest.mark.parametrize("order", [1, 3, torch.inf, -torch.inf])
def test_kinked_norms(order):
    def function(h):
        return torch.linalg.vector_norm(h, order, dim=1)

    check_on((3,), function, almost_everywhere=True)
    with pytest.raises(NotImplementedError, match="almost_everywhere"):
        laplacian(function, points(), 2)


@each(lambda h: torch.vander(h[:, 0], 4), lambda h: torch.linalg.vander(h).flip(-1)[:, 0])
def test_vander(function):
    count = function(fixed(2, 3)).shape[-1]
    check_on((3,), function, lambda h: h[:, :1] ** torch.arange(count).flip(0))


WIDTHS = fixed(5).exp().requires_grad_()


@each(
    lambda x, c: torch.cdist(x, c) ** 2 / WIDTHS**2,
    lambda x, c: (torch.cdist(x, c) / WIDTHS).square(),
    lambda x, c: (WIDTHS.reciprocal() * (x[:, None] - c).norm(dim=-1)).pow(2),
    lambda x, c: (x[:, None] - c).pow(2).sum(-1).sqrt() ** 2 / WIDTHS**2,
)
def test_a_squared_distance_is_smooth_at_the_centre(function):
    check(
        lambda x: (-function(x, points())).exp(),
        reference=lambda x: (-(x[:, None] - points()).square().sum(-1) / WIDTHS**2).exp(),
        weights=[WIDTHS],
    )


def test_the_root_of_a_negative_number_squares_to_nan():
    assert laplacian(lambda x: x.sin().sqrt() ** 4, points(high=-0.1)).isnan().all()
