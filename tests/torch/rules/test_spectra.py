import mpmath
import pytest
import torch

from sigmatower import partials
from sigmatower.torch import derivatives, laplacian
from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import assert_close, each, points

SPREAD = torch.diag(torch.tensor([2.0, 6.0, 11.0], dtype=torch.float64))


@each(
    lambda a: torch.linalg.eigvalsh(a + a.mT),
    lambda a: torch.cat([part.flatten(1) for part in torch.linalg.eigh(a + a.mT, "U")], 1),
    lambda a: torch.linalg.svdvals(a[:, :2]) + torch.linalg.matrix_norm(a, "nuc")[:, None],
    lambda a: torch.cat([part.flatten(1) for part in torch.linalg.svd(a[..., :2], False)], 1),
)
def test_rule(function):
    check_on((3, 3), lambda h: function(h + SPREAD), order=2)


@pytest.mark.parametrize("order", [1, 2])
def test_eigenvalues_through_two_backward_passes(order):
    start, slope = SPREAD + fixed(3, 3), fixed(3, 3, seed=1)
    t = torch.zeros(1, 1, dtype=torch.float64, requires_grad=True)
    (d,) = partials(1)
    got = [*derivatives(lambda t: torch.linalg.eigvalsh(start + t * slope)[1], t, [d**order])]
    for _ in range(2):
        got += torch.autograd.grad(got[-1].sum(), t, create_graph=True)
    with mpmath.workdps(40):
        a, b = (mpmath.matrix((m.tril() + m.tril(-1).T).tolist()) for m in (start, slope))
        want = mpmath.diffs(lambda t: mpmath.eigsy(a + t * b, eigvals_only=True)[1], 0, order + 2)
        assert [y.item() for y in got] == pytest.approx([*map(float, want)][order:], rel=1e-9)
    with pytest.raises(NotImplementedError, match="backpropagated"):
        torch.autograd.grad(got[-1].sum(), t)


def test_a_small_singular_value_keeps_its_digits():
    u, v = (torch.linalg.qr(fixed(3, 3, seed=seed)).Q for seed in range(2))
    scales = torch.tensor([1.0, 1e-3, 1e-9], dtype=torch.float64)
    got = laplacian(lambda t: torch.linalg.svdvals(t.exp() * u * scales @ v), points(1, 1) * 0)
    assert_close(got / scales, torch.ones_like(scales), 1e-5)


@each(torch.linalg.eigvalsh, torch.linalg.eigh, torch.linalg.svdvals)
def test_repeated_values_are_refused(function):
    x = torch.tensor([[1.0, 2.0], [3.0, 3.0]])
    with pytest.raises(NotImplementedError, match=r"(eigvalsh|eigh|svdvals) has no .* repeated"):
        laplacian(lambda x: function(x.diag_embed()), x)


def test_almost_everywhere_allows_repeated_values():
    got = laplacian(
        lambda x: torch.linalg.eigvalsh(x.diag_embed()).square().sum(1),
        torch.ones(3, 2),
        almost_everywhere=True,
    )
    assert got.tolist() == [4, 4, 4]


@pytest.mark.parametrize("shape", [(0, 0), (0, 2), (2, 0)])
def test_an_empty_matrix(shape):
    def net(x):
        a = (x[..., None] * x[:, None]).repeat(1, min(shape[0], 1), min(shape[1], 1))
        return torch.linalg.svdvals(a).sum(1) + x[:, 0] ** 2

    assert laplacian(net, points()).eq(2).all()
