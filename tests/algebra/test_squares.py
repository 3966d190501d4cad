import numpy as np
import pytest
import torch

import sigmatower as st
from sigmatower.algebra.channels import channels
from sigmatower.torch import derivatives


def squares(directions):
    symbols = st.partials(directions.shape[1])
    along = [sum(c * d for c, d in zip(v, symbols, strict=True)) for v in directions.tolist()]
    return sum(d**2 for d in along)


def algebra_of(operator):
    return channels([terms for _, terms in operator.frozen]).algebra


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("count", "inputs"), [(1, 5), (2, 4), (3, 10), (4, 20)])
def test_new_directions_share_one_algebra_with_a_channel_for_each(count, inputs, dtype):
    draws = np.random.default_rng(0).normal(size=(20, count, inputs)).astype(dtype)
    (only,) = {algebra_of(squares(directions)) for directions in draws}
    assert only.size == count + 2


def test_a_small_term_that_is_no_rounding_keeps_its_channel():
    dx, dy = st.partials(2)
    assert algebra_of((dx + 0.3 * dy) ** 2).size == 3
    assert algebra_of((dx + 0.3 * dy) ** 2 + 1e-13 * dy**2).size == 4
    assert algebra_of((dx + 1e-20 * dy) ** 2 + 1e-40 * dy**2).size == 4


@pytest.mark.parametrize("seed", range(4))
def test_sums_and_differences_of_squares_agree_with_autograd(seed):
    torch.manual_seed(seed)
    scales = torch.logspace(-6 * seed, 6 * seed, 7, dtype=torch.float64)
    weights = torch.randn(7, 5, dtype=torch.float64) / scales[:, None]
    v, x = torch.randn(3, 7, dtype=torch.float64) * scales, torch.randn(4, 7).double() * scales

    def net(x):
        return (x @ weights).sin().prod(-1)

    first = st.partials(7)[0]
    operators = [squares(v), 1 + first - squares(v[:1]) + squares(v[1:])]
    along = torch.einsum("ki,nij,kj->kn", v, torch.func.vmap(torch.func.hessian(net))(x), v)
    slope = torch.func.vmap(torch.func.grad(net))(x)[:, 0]
    expected = [along.sum(0), net(x) + slope - along[0] + along[1:].sum(0)]
    alone = [derivatives(net, x, [operator])[0] for operator in operators]
    for found in (alone, derivatives(net, x, operators)):
        torch.testing.assert_close(list(found), expected, rtol=1e-12, atol=1e-12)
