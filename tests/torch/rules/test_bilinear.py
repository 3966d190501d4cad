import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from sigmatower import partials
from sigmatower.torch import derivatives, explain
from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import assert_close, check, each, points

W, V, T = (fixed(*shape).requires_grad_() for shape in [(3, 3), (3,), (2, 3, 3)])


@each(
    lambda h: F.linear(h, W, V) * F.linear(input=h, weight=V)[..., None],
    lambda h: F.linear(W, h[:, 0], h[:, 0, 0]) + F.linear(fixed(5, 3), W, h[:, 1]).T,
    lambda h: h @ W + (h @ V)[..., None],
    lambda h: W @ h.mT + (V @ h.mT)[:, None],
    lambda h: h[:, None] @ T + (T @ h.mT[:, None]).mT,
    lambda h: h @ fixed(5, 3, 2),
    lambda h: h @ h.sin().mT,
    lambda h: torch.matmul(h[:, None], other=h.mT[:, :, :, None].expand(5, 3, 2, 3).mT),
    lambda h: torch.bmm(h, mat2=h[:, :1].mT) * h[:, :1].bmm(h.cos().mT).mT,
    lambda h: torch.mm(h[:, 0], W) * W.mm(mat2=h[:, 1].T).T + h[:, 0].mv(V)[:, None],
    lambda h: torch.addmm(V, h[:, 0], W, beta=0.5, alpha=2) + torch.addmm(h[:, 1], h[:, 0], W),
    lambda h: (
        torch.baddbmm(fixed(2, 2), h, h.mT) + torch.addmv(h[:, 0, 0], h[:, 1], V)[:, None, None]
    ),
    lambda h: torch.outer(h[:, 0, 0], V) * torch.inner(h[:, 0], W),
    lambda h: torch.linalg.vecdot(h, h.cos()) + torch.linalg.vecdot(V, h.mT.movedim(1, -1)),
    lambda h: torch.tensordot(h, T) + torch.tensordot(T, h, dims=([2, 0], [2, 1])).T,
    lambda h: torch.cross(h, h.sin(), dim=-1) + torch.linalg.cross(h, V.expand(1, 1, 3)),
    lambda h: h.mT.cross(fixed(5, 3, 2), 1),
    lambda h: F.bilinear(h, h.sin(), T, V[:2]) + F.bilinear(fixed(5, 2, 3), h, T),
    lambda h: torch.einsum("nij,jk->nik", h, W) + torch.einsum("kj, ...j -> ...k", W, h),
    lambda h: torch.einsum("nij,ikj->kn", h, T),
    lambda h: torch.einsum("nij,ijk->nik", h, T),
    lambda h: torch.einsum("...ij,...kj", [h, h.sin()]),
    lambda h: torch.einsum("nij,jk,nlk,nlm->mn", h, W, h.cos(), h),
    lambda h: torch.einsum("ab,bc,nic->na", W, W, h),
    lambda h: torch.einsum("nii->ni", h[..., :2]) * torch.einsum("nij->n", h)[:, None],
    lambda h: torch.einsum("nii,nij->nj", h[..., :2], h),
    lambda h: torch.einsum("ni,nj->nji", h[:, 0], h[..., 0]),
    lambda h: torch.einsum("...j,...j->...", h[:, :1], h.sin()),
    lambda h: torch.einsum("nij,nkj->nki", h[..., :1], h),
    lambda h: torch.einsum("bij,bkj->bik", *[h.repeat_interleave(2, 0)] * 2).reshape(5, 8),
)
def test_rule(function):
    check_on((2, 3), function, weights=[W, V, T])


@pytest.mark.parametrize("sizes", [(2, 9, 3), (3, 2, 9), (9, 3, 2), (3, 3, 3), (2, 30, 14)])
def test_each_way_to_multiply_two_matrices(sizes):
    m, k, n = sizes
    check_on((k, m + n), lambda h: h[..., :m].mT @ h[..., m:])


def test_the_product_tables_numbers_are_used():
    a, b = partials(2)
    operator = a**2 * b - 0.3 * b**2 * a + 0.7 * a * b

    def halves(x):
        return (x @ fixed(2, 36)).sin().view(5, 4, 9).chunk(2, 1)

    for product, by_hand in [
        (lambda p, q: p @ q.mT, lambda p, q: (p[:, :, None] * q[:, None]).sum(-1)),
        (lambda p, q: p.mT @ q, lambda p, q: (p[..., None] * q[:, :, None]).sum(1)),
        (
            lambda p, q: p[..., :2] @ q[..., :2],
            lambda p, q: (p[..., :2, None] * q[:, None, :, :2]).sum(2),
        ),
    ]:
        got, want = (
            derivatives(lambda x, f=f: f(*halves(x)), points(), [operator])
            for f in (product, by_hand)
        )
        assert_close(got[0], want[0])


def test_dot_of_one_point():
    check_on((3,), lambda h: torch.dot(h[0], h[0].sin())[None], x=fixed(1, 2))


@each(lambda h: h @ W, lambda h: torch.einsum("oi,ni->no", W, h), lambda h: torch.inner(h, W))
def test_a_constant_matrix_joins_the_chain(function):
    found = explain(lambda x: function((x @ W[:2]).tanh()).sin(), points(), partials(2))
    assert len(found.fused) == 1 and not found.unfused


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalise", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm(normalise):
    torch.manual_seed(0)
    layers = [normalise(nn.Linear(*sizes).double()) for sizes in [(2, 4), (4, 1)]]
    check(nn.Sequential(layers[0], nn.Tanh(), layers[1]))


@each(lambda x: x @ W, lambda x: W @ x.T, lambda x: torch.einsum("ni,ij->nj", x, W))
def test_sizes_must_agree(function):
    with pytest.raises(RuntimeError, match="cannot multiply"):
        derivatives(function, points(), [1])


def test_addr():
    check_on((3,), lambda h: torch.addr(h, h[:, 0], fixed(3), beta=2, alpha=0.5))


@each(
    lambda h: torch.einsum(h, [..., 1], fixed(3, 2), [1, 30], [30, ...]),
    lambda h: torch.einsum(h, [27, 1], fixed(3, 2), [1, 2]),
)
def test_einsum_with_lists_of_subscripts(function):
    check_on((3,), function, order=1)
