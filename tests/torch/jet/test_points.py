import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sigmatower import partials
from sigmatower.torch import derivatives, jacobian
from tests.torch.jet.arrays import fixed
from tests.torch.jet.checker import assert_close, bent, check, each, points

ATTENTION = nn.MultiheadAttention(4, 2).double()


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


# As many points as columns, so that no size gives a mistake away.
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("mean", lambda x: x - x.mean(0)),
        ("mean", lambda x: x.T.mean(-1)),
        ("sum", lambda x: x / x.sum()),
        ("sum", lambda x: x.flatten().sum(0)),
        ("sum", lambda x: x.repeat(2, 1).sum(0)),
        ("std", lambda x: x.std(0)),
        ("cumsum", lambda x: x.cumsum(0)),
        ("cumprod", lambda x: x.cumprod(0)),
        ("prod", lambda x: x.prod()),
        ("diff", lambda x: x.diff(dim=0)),
        ("softmax", lambda x: x.softmax(0)),
        ("log_softmax", lambda x: x.T.log_softmax(1)),
        ("logsumexp", lambda x: x.logsumexp(0)),
        ("norm", lambda x: x / x.norm()),
        ("normalize", lambda x: F.normalize(x, dim=0)),
        ("max", lambda x: x / x.max()),
        ("amin", lambda x: x.amin(0)),
        ("sort", lambda x: x.sort(0)[0]),
        ("mse_loss", lambda x: F.mse_loss(x, x.sin())),
        ("trace", lambda x: x.trace()),
        ("matmul", lambda x: x @ x.T),
        ("matmul", lambda x: x @ x),
        ("matmul", lambda x: fixed(4, 4) @ x),
        ("matmul", lambda x: x.T @ fixed(4, 4)),
        ("linear", lambda x: F.linear(x[:, 0], fixed(4, 4))),
        ("linear", lambda x: F.linear(x, x)),
        ("dot", lambda x: x[:, 0].dot(x[:, 1])),
        ("outer", lambda x: torch.outer(x[:, 0], x[:, 1])),
        ("einsum", lambda x: torch.einsum("ni,nj->ij", x, x)),
        ("einsum", lambda x: torch.einsum("ni,mi->nm", x, x)),
        ("einsum", lambda x: torch.einsum("ni->i", x)),
        ("tensordot", lambda x: torch.tensordot(x, fixed(4, 4))),
        ("cdist", lambda x: torch.cdist(x, x)),
        ("det", lambda x: x.det()),
        ("slogdet", lambda x: x.slogdet()),
        ("inv", lambda x: x.inverse()),
        ("solve", lambda x: torch.linalg.solve(fixed(4, 4), x)),
        ("conv1d", lambda x: F.conv1d(x, fixed(4, 4, 1))),
        ("conv1d", lambda x: F.conv1d(x.T[None], fixed(4, 4, 3))),
        ("avg_pool1d", lambda x: F.avg_pool1d(x.T, 2)),
        ("interpolate", lambda x: F.interpolate(x.T[None], 4)),
        ("layer_norm", lambda x: F.layer_norm(x, (4, 4))),
        ("group_norm", lambda x: F.group_norm(x[None], 2)),
        ("attention", lambda x: F.scaled_dot_product_attention(x, x, x)),
        ("attention", lambda x: ATTENTION(x, x, x)),
        ("attention", lambda x: ATTENTION(*[x[:, None]] * 3)),
        ("indexing", lambda x: x[0]),
        ("sub", lambda x: x - x[:1]),
        ("indexing", lambda x: x[1:]),
        ("indexing", lambda x: x[[1, 0, 2, 3]]),
        ("indexing", lambda x: x[x[:, 0] > 0]),
        ("indexing", lambda x: x.repeat(2, 1)[1:5]),
        ("select", lambda x: x.T.select(1, 0)),
        ("narrow", lambda x: x.narrow(0, 0, 2)),
        ("chunk", lambda x: x.chunk(2)),
        ("unbind", lambda x: list(x)),
        ("view", lambda x: x.view(2, 8)),
        ("reshape", lambda x: x.reshape(2, 2, 4)),
        ("flip", lambda x: x.flip(0)),
        ("roll", lambda x: x.roll(1, 0)),
        ("roll", lambda x: x.roll(1)),
        ("pad", lambda x: F.pad(x, (0, 0, 1, -1))),
        ("gather", lambda x: x.gather(0, torch.zeros(4, 4, dtype=torch.int64))),
        ("index_select", lambda x: x.index_select(0, torch.tensor([0, 0, 2, 3]))),
        ("index_add", lambda x: x.index_add(0, torch.tensor([1, 0, 2, 3]), x)),
        ("index_add", lambda x: fixed(4, 4).index_add(0, torch.tensor([0, 0, 2, 3]), x)),
        ("scatter", lambda x: x.scatter(1, fixed(4, 4).argsort(), x.T)),
        ("cat", lambda x: torch.cat([fixed(1, 4), x])),
        ("cat", lambda x: torch.cat([x, x.T], 1)),
        ("stack", lambda x: torch.stack([x, x.T])),
        ("assignment", lambda x: assigned(x, 0, x[:, 0])),
        ("assignment", lambda x: assigned(x, [1, 0, 2, 3], x)),
        ("mean", lambda x: assigned(x, [0, 1], x[:2] - x[:2].mean(0))),
        ("sub", lambda x: assigned(x, [0, 1], x[:2] - x[2:])),
        ("mul", lambda x: assigned(x, 0, x[0] * x[1])),
        ("matmul", lambda x: assigned(x, 0, x[0] @ x)),
        ("cat", lambda x: torch.cat(x.chunk(2)[::-1])),
        ("index_add", lambda x: x.index_add(0, torch.tensor([1]), x[:1])),
        ("scatter_add", lambda x: x[0].scatter_add(0, torch.tensor([1]), x[1])),
        ("sub", lambda x: x[:, None] - x[None]),
        ("add", lambda x: x + x.T),
        ("mul", lambda x: x * x[:, 0]),
        ("mul", lambda x: x.repeat(2, 1) * x.repeat_interleave(2, 0)),
    ],
)
def test_mixing_points_is_refused(name, function):
    with pytest.raises(ValueError, match=rf"{name}.* (mixes|pairs)"):
        derivatives(function, points(4, 4), partials(4))


def test_a_mask_of_points_leads_to_where():
    with pytest.raises(ValueError, match=r"torch\.where"):
        derivatives(lambda x: x[x[:, 0] > 0], points(), partials(2))


def branch(x):
    h = (x @ fixed(2, 4)).tanh().view(-1, 2, 2)
    return (h @ h.mT @ x[..., None]).squeeze(-1).softmax(-1) * bent(x)


def by_mask(x, mask):
    out = torch.zeros_like(x)
    out[mask] = branch(x[mask])
    out[~mask] += x[~mask].exp() * x[~mask]
    return out


def by_index(x, mask):
    (index,) = mask.nonzero(as_tuple=True)
    out = x.new_zeros(x.shape).index_add_(0, index, branch(x[index]))
    return out.index_copy(0, (~mask).nonzero()[:, 0], (x.exp() * x)[~mask])


@each(by_mask, by_index)
@pytest.mark.parametrize("chosen", [[], [3], [0, 4], [0, 1, 2, 4], range(5)])
def test_a_branch_for_some_points(function, chosen):
    mask = torch.tensor([i in chosen for i in range(5)])
    check(
        lambda x: function(x, mask),
        reference=lambda x: torch.where(mask[:, None], branch(x), x.exp() * x),
        order=2,
    )


@each(
    lambda x: torch.cat([branch(chunk) for chunk in x.split(2)]),
    lambda x: torch.stack([branch(point[None])[0] for point in x]),
    lambda x: branch(x[[3, 0, 4, 1, 2]])[[1, 3, 4, 0, 2]],
    lambda x: branch(torch.cat([fixed(2, 2), x]))[2:],
    lambda x: assigned(x, x > 0, x[x > 0].exp()),
)
def test_points_that_are_put_back(function):
    check(function, order=2)


def random_step(rng, shape):
    """Some operation that torch accepts on this shape."""
    n, size = len(shape), shape.numel()
    a, b = rng.randrange(-n, n), rng.randrange(-n, n)
    divisor = rng.choice([d for d in range(1, size + 1) if size % d == 0])
    part = rng.choice([d for d in range(1, shape[a] + 1) if shape[a] % d == 0])
    index = torch.tensor([rng.randrange(shape[a]) for _ in range(shape[a])])
    items = [
        rng.choice([slice(None)] * 4 + [0, -1, slice(-1, None), slice(0, m), [*range(m)][::-1][:2]])
        for m in shape
    ]
    items.insert(rng.randint(0, n), None)
    items = (*items[: rng.randint(1, n + 1)], *[...] * rng.randint(0, 1))
    return rng.choice(
        [
            lambda h: h[items],
            lambda h: h[..., part - 1 if a % n == n - 1 else 0, None],
            lambda h: assigned(h, items, h[items].sin()),
            lambda h: h @ fixed(shape[-1], part),
            lambda h: h @ h.sin().mT if n > 1 else h,
            lambda h: h * h.transpose(a, b) if shape[a] == shape[b] else h + 1,
            lambda h: h.reshape(divisor, -1),
            lambda h: h.unflatten(a, (part, -1)),
            lambda h: h.flatten(*sorted((a % n, b % n))),
            lambda h: h.transpose(a, b),
            lambda h: h.movedim(a, b),
            lambda h: h.unsqueeze(a),
            lambda h: h.flip(a),
            lambda h: h.roll(part, a),
            lambda h: h.repeat_interleave(2, a),
            lambda h: h.index_select(a, index),
            lambda h: h.chunk(2, a)[-1],
            lambda h: h[(slice(None),) * (a % n) + (slice(None, None, part),)],
            lambda h: torch.cat([h, h.sin()], a),
            lambda h: torch.stack([h, h * h], a),
            lambda h: h.sum(a, keepdim=n == 1),
            lambda h: h.cumsum(a),
            lambda h: h.softmax(a),
            lambda h: h * h.mean(a, keepdim=True),
        ]
    )


def test_random_operations_are_right_or_refused():
    """If a result is given, each element depends on one point, and has its derivatives there."""
    accepted = 0
    for seed in range(300):
        rng = random.Random(seed)
        x = points(rng.choice([2, 3, 4]), rng.choice([2, 3, 4]), seed=seed)
        steps, h = [], x
        for _ in range(rng.randint(1, 5)):
            if h.ndim:
                steps.append(random_step(rng, h.shape))
                h = steps[-1](h)

        def net(h, steps=steps):
            for step in steps:
                h = step(h)
            return h

        try:
            got = jacobian(net, x)
        except ValueError as error:
            assert "mixes" in str(error) or "pairs" in str(error), seed
            continue
        accepted += 1
        full = torch.autograd.functional.jacobian(net, x, vectorize=True)
        assert full.ne(0).any(-1).sum(-1).max() <= 1, seed
        assert_close(got, full.sum(-2), what=f"seed {seed}")
    assert accepted > 100


@each(by_mask, by_index)
@pytest.mark.parametrize("chosen", [True, False])
def test_a_branch_with_one_point(function, chosen):
    reference = branch if chosen else lambda x: x.exp() * x
    check(lambda x: function(x, torch.tensor([chosen])), points(1), reference=reference, order=2)


def test_a_selection_within_a_selection():
    def function(x):
        out, y = x.new_zeros(len(x), 2), x[x[:, 0] > -0.5]
        inner = y.new_zeros(len(y), 2)
        inner[y[:, 1] > 0] = y[y[:, 1] > 0].sin()
        out[x[:, 0] > -0.5] = inner + y**3
        return out

    check(function, points(9), order=2)


def test_an_anchor_joined_to_the_points():
    weight = fixed(2, 2).requires_grad_()

    def function(x):
        u = (torch.cat([x, fixed(1, 2)]) @ weight).sin()
        return (u[:-1] - u[-1:]) ** 2

    check(function, weights=[weight], order=2)
