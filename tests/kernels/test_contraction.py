"""Step by step, a product of two large matrices at each point is a matrix product."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.networks import nested_laplacian
from sigmatower.torch import laplacian

N = 24


class Largest(TorchDispatchMode):
    """Under a mode, a chain runs step by step."""

    size = products = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        results = result if isinstance(result, list) else [result]
        self.size = max([self.size, *(y.numel() for y in results if torch.is_tensor(y))])
        self.products += function is torch.ops.aten.bmm.default
        return result


def run(combine, x):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(2, 4 * N * N, dtype=torch.float64, generator=generator).requires_grad_()

    def net(z):
        a, b = (z @ weight).sin().view(-1, 2, 2, N, N).unbind(1)
        with sdpa_kernel(SDPBackend.MATH):
            return combine(a, b, weight).flatten(1)[:, ::97].tanh()

    with Largest() as largest:
        found = laplacian(net, x)
    return net, weight, found, largest


CASES = {
    "matmul": lambda a, b, w: a @ b / N,
    "transposed": lambda a, b, w: torch.einsum("nhji,nhkj->nkhi", a, b) / N,
    "two inner axes": lambda a, b, w: torch.einsum("nhij,nhjk->nik", -a, b) / N,
    "a matrix with itself": lambda a, b, w: a @ a.mT / N,
    "a batch of weights": lambda a, b, w: a @ w[:, : N * N].view(2, N, N) / N,
    "attention": lambda a, b, w: F.scaled_dot_product_attention(a, b, a * b),
}


@pytest.mark.parametrize("name", CASES)
def test_no_term_is_written(name):
    x = torch.tensor([[0.3, -0.2], [0.1, 0.7]], dtype=torch.float64)
    net, weight, found, largest = run(CASES[name], x)
    expected = nested_laplacian(net, x, 1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (found, expected)))
    assert largest.products and largest.size < len(x) * 2 * N**3


def test_a_squared_distance_is_not_multiplied_out():
    def distances(a, b, w):
        return (a[..., None, :] - b[..., None, :, :]).square().sum(-1)

    assert not run(distances, torch.ones(2, 2, dtype=torch.float64))[3].products


def test_a_point_that_is_left_out_of_the_loss_may_be_singular():
    x = torch.tensor([[0.3, -0.2], [0.0, 0.0]], dtype=torch.float64)
    slopes = []
    for points in x, x[:1]:
        _, weight, found, largest = run(lambda a, b, w: (a * a).sqrt() @ b / N, points)
        slopes.append(torch.autograd.grad(found[0].sum(), weight))
        assert largest.products
    torch.testing.assert_close(*slopes)
