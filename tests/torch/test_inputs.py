"""Inputs as users write them, and nested calls."""

import random

import pytest
import torch
from torch import func

import sigmatower as st
from benchmarks.architectures import mlp
from sigmatower.torch import (
    derivatives,
    divergence,
    explain,
    gradient,
    hessian,
    jacobian,
    laplacian,
)
from tests.torch.jet.arrays import fixed, layers_of, plan_of
from tests.torch.jet.checker import assert_close, check, each, points

dt, dx = st.partials(2)


def network(inputs=2, outputs=1):
    torch.manual_seed(0)
    return mlp(inputs, 6, outputs=outputs, depth=2).double()


@pytest.mark.parametrize("shapes", [[(5,), (5,), (5,)], [(5, 1), (5, 2)], [(5, 2), (5,)]])
def test_separate_arguments(shapes):
    net, x = network(3), points(columns=3)
    pieces = x.split([shape[1] if shape[1:] else 1 for shape in shapes], 1)
    xs = tuple(p.reshape(shape).requires_grad_() for p, shape in zip(pieces, shapes, strict=True))

    def separate(*xs):
        assert [x.shape for x in xs] == shapes
        return net(torch.column_stack(xs))

    a, b, c = st.partials(3)
    got = derivatives(separate, xs, {"u": 1, "heat": a - b * c})
    assert list(got) == ["u", "heat"]
    assert_close(got["heat"], derivatives(net, x, [a - b * c])[0])
    assert_close(hessian(separate, xs), hessian(net, x))
    want = torch.autograd.grad(got["u"].sum(), xs)
    torch.testing.assert_close(gradient(separate, xs), want)


def test_a_lone_vector_is_points_of_one_variable():
    x = points()[:, 0]
    assert_close(gradient(torch.sin, x), x.cos())
    assert_close(divergence(torch.sin, x), x.cos())
    assert_close(laplacian(torch.sin, x), -x.sin())
    assert hessian(torch.sin, x).shape == (5, 1, 1)


@pytest.mark.parametrize("leading", [(3, 4), (2, 1, 3), (1, 1), (2, 2), (0, 3)])
@each(
    lambda net, x: net(x),
    lambda net, x: net(x.reshape(-1, 2)).view(*x.shape[:-1], 2),
    lambda net, x: net(x.transpose(0, 1)).transpose(0, 1) * 1,
    lambda net, x: net(x).index_put((x[..., 0] > 0,), net(x[x[..., 0] > 0])),
)
def test_leading_axes_are_points(function, leading):
    net, x = network(2, 2), fixed(*leading, 2)
    for operator in laplacian, jacobian, divergence:
        want = operator(net, x.flatten(0, -2)).unflatten(0, leading)
        assert_close(operator(lambda x: function(net, x), x), want)


def test_particles_are_one_point():
    def energy(r):
        return (r.sin().prod(-1) * r.mean(-2, keepdim=True).cos().sum(-1)).sum(-1)

    r = fixed(4, 3, 2)
    assert_close(gradient(energy, r, point_axes=1), func.vmap(func.grad(energy))(r))
    want = func.vmap(func.hessian(energy))(r).reshape(4, 6, 6)
    assert_close(hessian(energy, r, point_axes=1), want)
    assert_close(laplacian(energy, r, point_axes=1), want.diagonal(0, 1, 2).sum(1))
    field = divergence(lambda r: gradient(energy, r, point_axes=1), r, point_axes=1)
    assert_close(field, want.diagonal(0, 1, 2).sum(1))
    assert_close(hessian(energy, r[0], point_axes=0), want[0])
    with pytest.raises(ValueError, match="point_axes=1"):
        laplacian(energy, r)


@pytest.mark.parametrize(
    "x", [(), (points(), points(4)), (points(), None), (points(), points().long()), points()[:, :0]]
)
def test_bad_points(x):
    with pytest.raises((TypeError, ValueError), match="x must"):
        laplacian(torch.cat, x)


def slope(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def by_autograd(net, x):
    return slope(net(x), x)


def spread(field, x):
    return sum(slope(field[..., i], x)[:, i] for i in range(x.shape[1]))


def same_with_gradients(got, want, net):
    assert_close(got, want)
    weights = [*net.parameters()]
    pair = (
        torch.autograd.grad(y.square().sum(), weights, materialize_grads=True) for y in (got, want)
    )
    torch.testing.assert_close(*pair)


@pytest.mark.parametrize("inputs", [1, 2, 5])
def test_a_divergence_form_equation_runs_the_network_once(inputs):
    net, x = network(inputs), points(columns=inputs).requires_grad_()

    def flux(x, gradient=gradient):
        return (1 + x[:, :1] ** 2 + net(x) ** 2) * gradient(net, x)

    same_with_gradients(divergence(flux, x), spread(flux(x, by_autograd), x), net)
    plan = plan_of(lambda x: divergence(flux, x), x, [1])
    assert layers_of(plan) == [1, inputs + 2, inputs + 2]


def test_the_divergence_of_a_stress():
    net, x = network(2, 2), points().requires_grad_()

    def stress(slopes):
        strain = (slopes + slopes.mT) / 2
        return 2 * strain + strain.diagonal(0, 1, 2).sum(1)[:, None, None] * torch.eye(2)

    rows = stress(torch.stack([slope(net(x)[:, i], x) for i in range(2)], 1))
    want = torch.stack([spread(rows[:, i], x) for i in range(2)], 1)
    same_with_gradients(divergence(lambda x: stress(jacobian(net, x)), x), want, net)


def burgers(net, x):
    u, u_x, linear = derivatives(net, x, [1, dx, dt - 0.01 * dx**2])
    return linear + u * u_x


def burgers_by_autograd(net, x):
    u = net(x)
    first = slope(u, x)
    return first[:, :1] + u * first[:, 1:] - 0.01 * slope(first[:, 1], x)[:, 1:]


def test_the_gradient_of_a_residual():
    net, x = network(), points().requires_grad_()
    want = slope(burgers_by_autograd(net, x), x)
    same_with_gradients(gradient(lambda x: burgers(net, x), x), want, net)


def test_autograd_inside_the_network_takes_the_fewest_channels():
    net, x = network(), points()
    assert len(explain(lambda x: burgers_by_autograd(net, x), x, [1]).channels) == 3
    check(lambda x: burgers_by_autograd(net, x), weights=[*net.parameters()], order=2)
    wide = network(5)
    assert (
        len(explain(lambda x: spread(slope(wide(x), x), x), points(columns=5), [1]).channels) == 7
    )


def partial_in_z(f, z):
    return slope(f(z := z.clone()), z)


@each(
    lambda grad, net, x: grad(net, (2 * x).sin()),
    lambda grad, net, x: grad(lambda z: net(z * x), x),
    lambda grad, net, x: grad(lambda z: net(torch.cat([x[:, :1], z], 1)), x[:, 1:]),
    lambda grad, net, x: grad(net, x.flip(1)) * net(x),
    lambda grad, net, x: grad(net, grad(net, x)),
    lambda grad, net, x: net(grad(net, x)).sin(),
    lambda grad, net, x: (
        grad(torch.sin, x[..., None]) * grad(net, x.reshape(-1, 1).expand(-1, 2)).view(-1, 2, 2)
    ),
    lambda grad, net, x: slope(net((z := x.clone().requires_grad_()) * x), z),
    lambda grad, net, x: grad(lambda z: grad(net, z).square().sum(1).sqrt(), x),
    lambda grad, net, x: grad(net, torch.stack([x, x * x], 1)).sum(1),
    lambda grad, net, x: grad(net, x).softmax(1) * pooled(grad(net, x)),
    lambda grad, net, x: torch.where(grad(net, x) > 0, x, grad(net, x).exp()),
)
def test_nested_calls(function):
    net = network()
    check(
        lambda x: function(gradient, net, x),
        reference=lambda x: function(partial_in_z, net, x),
        weights=[*net.parameters()],
        order=2,
    )


def pooled(x):
    return torch.nn.functional.avg_pool1d(x, 2)


def test_orders_add_up_at_a_kink():
    with pytest.raises(NotImplementedError, match=r"relu.*order 2"):
        divergence(lambda x: gradient(lambda z: z.relu().sum(1), x), points())
    with pytest.raises(NotImplementedError, match=r"abs.*order 2"):
        laplacian(lambda x: gradient(network(), x).abs(), points())


STEPS = [
    lambda a, b, x: a * b,
    lambda a, b, x: a - 0.3 * b,
    lambda a, b, x: a + b,
    lambda a, b, x: a / (2 + b * b),
    lambda a, b, x: (a * b).tanh(),
    lambda a, b, x: 2 * a * x[:, :1],
    lambda a, b, x: torch.where(b > 0, a, b.sin()),
    lambda a, b, x: torch.cat([a, b], 1).logsumexp(1, True),
    lambda a, b, x: slope(a, x)[:, :1],
    lambda a, b, x: slope(a, x)[:, 1:],
    lambda a, b, x: slope(a, x).square().sum(1, keepdim=True),
    lambda a, b, x: torch.autograd.grad(a, x, b, create_graph=True)[0][:, 1:],
]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    net = network(2, 2)

    def program(x):
        rng, values = random.Random(seed), [*net(x).split(1, 1)]
        for _ in range(5):
            values.append(rng.choice(STEPS)(rng.choice(values[-2:]), rng.choice(values), x))
        return values[-1] + 0.5 * rng.choice(values)

    x = points(seed=seed)
    same_with_gradients(derivatives(program, x, [1])[0], program(x.requires_grad_()), net)


@each(
    lambda x: network(9)(x),
    lambda x: network(9, 2)(x),
    lambda x: (x[:, 2:] * x[:, :1]).softmax(1).square().sum(1) + x[:, 0],
    lambda x: (-torch.cdist(*[x.view(-1, 3, 3)] * 2)).exp().sum((1, 2)),
    lambda x: torch.where(x > 0, x.sqrt(), x.float().sin().double()).prod(1),
    lambda x: x.view(-1, 3, 3).slogdet()[1] * gradient(network(9), x)[:, 0].detach(),
)
def test_a_gradient_in_many_inputs_is_taken_in_reverse(function):
    x, symbols = points(columns=9).requires_grad_(), st.partials(9)
    operators = [1, 2 - symbols[0] + 3 * symbols[4], *symbols]
    assert explain(function, x, operators).in_reverse
    got, want = (
        derivatives(function, x, operators),
        derivatives(function, x, [*operators, symbols[0] ** 2]),
    )
    for found in got, want:
        assert all(y.isfinite().all() for y in found)
    for a, b in zip(got, want, strict=False):
        assert_close(a, b, 1e-6)
    losses = (sum(y.square().sum() for y in found[: len(got)]) for found in (got, want))
    assert_close(*(torch.autograd.grad(loss, x)[0] for loss in losses), 1e-6)


@pytest.mark.parametrize("together", [True, False])
def test_new_directions_need_no_new_chain(together):
    net, x, symbols, chains = network(4), points(columns=4), st.partials(4), set()
    for seed in range(8):
        directions = fixed(2, 4, seed=seed)
        squares = [
            sum(c * d for c, d in zip(v, symbols, strict=True)) ** 2 for v in directions.tolist()
        ]
        operators = [sum(squares)] if together else squares
        chains.update(stage.work for stage in plan_of(net, x, operators).stages)
        want = torch.einsum(
            "nij,ki,kj->n", func.vmap(func.hessian(net))(x)[:, 0], directions, directions
        )
        assert_close(sum(derivatives(net, x, operators))[:, 0], want)
    assert len(chains) == 1


def test_many_operators_at_once():
    net, x, symbols = network(5), points(columns=5), st.partials(5)
    found = derivatives(
        lambda x: (net(x), fixed(2)), x, [2, *(a * b for a in symbols for b in symbols)]
    )
    assert_close(torch.stack([y for y, _ in found[1:]], -1), hessian(net, x).flatten(-2))
    assert_close(found[0][0].mul_(0.5), net(x))
    assert_close(found[0][1], 2 * fixed(2))
    assert not found[1][1].any()


@pytest.mark.parametrize("leading", [(2, 2), (2, 3)])
def test_a_gradient_follows_its_points(leading):
    net, x = network(), fixed(*leading, 2)
    assert_close(gradient(lambda x: net(x.transpose(0, 1)), x), gradient(net, x))


def test_a_gradient_without_a_graph_is_a_constant():
    net = network()

    def field(x):
        u = net(x)
        return torch.autograd.grad(u, x, torch.ones_like(u), retain_graph=True)[0] * x * u

    check(field, weights=[*net.parameters()], order=2)


def test_bad_nested_calls():
    with pytest.raises(ValueError, match="up to order 16"):
        laplacian(lambda x: laplacian(network(), x, 5), points(), 4)
    with pytest.raises(ValueError, match="a coefficient is one number"):
        gradient(lambda x: derivatives(network(), x, [x[:, 0] * dt])[0], points())


def test_the_gradient_of_a_sum_over_the_points():
    net, x = network(2, 2), points().requires_grad_()

    def trace(z):
        return sum(
            torch.autograd.grad(net(z)[:, i].sum(), z, create_graph=True)[0][:, i] for i in range(2)
        )

    same_with_gradients(gradient(trace, x), slope(trace(x), x), net)
    with pytest.raises(ValueError, match="sum mixes"):
        laplacian(lambda z: net(z).sum(), points())


def test_a_nested_call_on_finer_points():
    net, r = network(), fixed(3, 4, 2).requires_grad_()
    got = gradient(lambda r: gradient(net, r).square().sum((1, 2)), r, point_axes=1)
    same_with_gradients(got, slope(by_autograd(net, r).square().sum((1, 2)), r), net)
    with pytest.raises(ValueError, match="nested call mixes"):
        gradient(lambda r: laplacian(lambda z: net(z * z.flip(1)), r).sum((1, 2)), r, point_axes=1)


def test_an_inner_call_waives_only_its_own_kinks():
    def function(x):
        return gradient(lambda z: (z.abs() * x.abs()).sum(1), x, almost_everywhere=True)

    with pytest.raises(NotImplementedError, match="abs"):
        laplacian(function, points())
