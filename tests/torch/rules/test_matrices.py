import mpmath
import pytest
import torch
from torch.distributions import MultivariateNormal

from sigmatower import partials
from sigmatower.torch import derivatives
from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import assert_close, check_tower, each

SHIFT = 3 * torch.eye(3, dtype=torch.float64)


@each(
    lambda a: torch.det(a) + a[:, :2, :2].det() * torch.linalg.det(a[:, :1, :1]),
    lambda a: torch.linalg.slogdet(-a).logabsdet * (-a).slogdet()[0] + torch.slogdet(a).sign,
    lambda a: torch.logdet(torch.stack([a, a * a])),
    lambda a: sum(torch.linalg.matrix_power(a, n) for n in (-2, 0, 3)),
    lambda a: torch.linalg.multi_dot([a[:, 0], fixed(3, 2), fixed(2, 4)]),
    lambda a: torch.linalg.inv(a) + a.mT.inverse(),
    lambda a: torch.linalg.solve(a, a.cos()) + torch.linalg.solve(a, fixed(3, 3), left=False),
    lambda a: torch.linalg.solve(a, a[:, 0].sin()) + torch.linalg.solve(a, fixed(3)),
    lambda a: torch.linalg.solve(SHIFT + fixed(3, 3), a),
)
def test_rule(function):
    check_on((3, 3), lambda h: function(h + SHIFT))


def test_slogdet_too_large_for_one_kernel():
    check_on((9, 9), lambda h: torch.slogdet(h + 4 * torch.eye(9, dtype=h.dtype))[1])


@pytest.mark.parametrize(("n", "rank"), [(2, 1), (3, 0), (4, 2), (6, 5), (8, 8), (8, 6)])
def test_det_at_a_singular_matrix(n, rank):
    start, slope = fixed(n, rank) @ fixed(rank, n, seed=1), fixed(n, n, seed=2)
    t = torch.zeros(2, 1, dtype=torch.float64, requires_grad=True)
    (d,) = partials(1)
    got = derivatives(lambda t: (start + t[..., None] * slope).det(), t, [d**k for k in range(5)])
    got = torch.stack([*got, torch.autograd.grad(got[-1].sum(), t)[0][:, 0]])[:, 0]
    with mpmath.workdps(60):
        a, b = mpmath.matrix(start.tolist()), mpmath.matrix(slope.tolist())
        want = [float(v) for v in mpmath.diffs(lambda t: mpmath.det(a + t * b), 0, 5)]
    assert_close(got, torch.tensor(want, dtype=torch.float64), 1e-11)


def test_slogdet_does_not_underflow():
    (d,) = partials(1)
    matrix = 1e-20 * fixed(3, 3).float()
    found = derivatives(lambda t: (t[..., None] * matrix).slogdet()[1], torch.ones(2, 1), [d, d**2])
    assert_close(torch.stack(found), torch.tensor([[3.0, 3.0], [-3.0, -3.0]]), 1e-5)


@each(torch.det, torch.inverse, torch.logdet)
def test_nan_at_one_point_stays_there(function):
    def net(x):
        return function(x[..., None].sin() * fixed(8, 8) + 9 * torch.eye(8))

    x = fixed(3, 8)
    x[0] = torch.nan
    (whole,), (rest,) = (derivatives(net, at, [partials(8)[0] ** 2]) for at in (x, x[1:]))
    assert whole[0].isnan().all()
    assert_close(whole[1:], rest)


def gram(a):
    return a @ a.mT


@each(
    lambda a: torch.linalg.cholesky(gram(a)) + torch.linalg.cholesky_ex(gram(a), upper=True).L,
    lambda a: torch.linalg.solve_triangular(a, a.cos()[..., :2], upper=True),
    lambda a: torch.linalg.solve_triangular(a, fixed(2, 3), upper=True, left=False),
    lambda a: torch.linalg.solve_triangular(fixed(3, 3), a, upper=False, unitriangular=True),
    lambda a: torch.cholesky_solve(a.cos(), a.tril()),
    lambda a: torch.matrix_exp(a * fixed(5, 1, 1)),
    lambda a: MultivariateNormal(a[:, 0], gram(a)).log_prob(a[:, 1].sin()),
    lambda a: MultivariateNormal(fixed(3), gram(SHIFT + fixed(3, 3))).log_prob(a[:, 1]),
)
def test_factors_and_exponentials(function):
    check_on((3, 3), lambda h: function(h + SHIFT), order=2)


def test_cholesky_needs_a_positive_definite_matrix():
    with pytest.raises(torch.linalg.LinAlgError, match="positive-definite"):
        derivatives(lambda x: torch.linalg.cholesky(-x.diag_embed()), torch.ones(3, 2), [1])


def test_the_exponential_at_small_and_large_norms_together():
    def corner(t):
        return torch.matrix_exp(t[..., None] * t.new_tensor([[-1, 2], [-2, -1]]))[:, 0, :1]

    check_tower(corner, lambda t: mpmath.exp(-t) * mpmath.cos(2 * t), [0, 1e-3, 0.3, 30], 4)
