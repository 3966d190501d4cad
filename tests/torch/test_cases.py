"""Small inputs on which a plausible wrong number, a NaN or a refusal would be easy to give."""

import math

import mpmath
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sigmatower as st
from sigmatower.torch import derivatives, divergence, gradient, hessian, laplacian
from tests.torch.jet.checker import assert_close, check, check_tower, each, points

(d,) = st.partials(1)
dt, dx = st.partials(2)


def at(*rows, dtype=torch.float64):
    return torch.tensor([row if isinstance(row, tuple) else (row,) for row in rows], dtype=dtype)


def test_logsumexp_far_out_in_float32():
    def mixture(x):
        return torch.logsumexp(-(((x - torch.tensor([-1.0, 1.0])) / 0.1) ** 2) / 2, 1)

    assert derivatives(mixture, at(7.7, -7.7, dtype=torch.float32), [d**4])[0].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (lambda z: z.softmax(1)[:, :1], lambda x: 1 / (1 + mpmath.exp(-x))),
        (lambda z: z.softmax(1)[:, 1:], lambda x: 1 / (1 + mpmath.exp(x))),
        (lambda z: z.log_softmax(1)[:, :1], lambda x: -mpmath.log1p(mpmath.exp(-x))),
        (lambda z: z.logsumexp(1, True), lambda x: mpmath.log1p(mpmath.exp(x))),
    ],
)
def test_the_tails_of_softmax(function, exact):
    check_tower(lambda x: function(torch.cat([x, 0 * x], 1)), exact, [-40.0, 0.3, 40.0], 5)


def test_one_operator_does_not_spoil_another():
    a, b, c = st.partials(3)

    def function(p):
        return p[:, 0] + 2 * p[:, 1] + torch.sin(100 * p[:, 2])

    x = points(20, 3).float()
    for other in b - 0.5 * c**4, b + c, a * c**3 - b:
        assert derivatives(function, x, [a + b, other])[0].eq(3).all()


@each(
    lambda x: lambda z: x * z**2,
    lambda x: lambda z: x.sin()[:, :1] + z,
    lambda x: lambda z: x**2,
    lambda x: lambda z: torch.cat([z, x], 1),
    lambda x: lambda z: z.clone().copy_(x),
    lambda x: lambda z: torch.zeros_like(z) + x,
)
@pytest.mark.parametrize("leaf", [True, False])
def test_a_closure_over_the_outer_x(function, leaf):
    x = points().requires_grad_()
    x = x if leaf else 2 * x
    with pytest.raises(RuntimeError, match="outer x"):
        laplacian(function(x), x)
    with pytest.raises(RuntimeError, match="outer x"):
        laplacian(function(x), x.view(-1, 2))


def test_a_result_that_ignores_the_argument():
    x = points()
    with pytest.raises(RuntimeError, match="outer x"):
        laplacian(lambda z: x**2, x)


def test_points_that_share_a_weight_with_the_network():
    weight = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    x = weight * points()
    assert_close(laplacian(lambda z: (weight * z) ** 3, x), 6 * weight**3 * x)


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_code_around_a_compiled_module_runs():
    compiled = torch.compile(nn.Tanh(), backend="eager")
    compiled.register_forward_hook(lambda module, args, y: y**3)

    class Wrapper:
        def __getattr__(self, name):
            return getattr(compiled, name)

        def __call__(self, x):
            return 2 * compiled(x)

    check(Wrapper(), reference=lambda x: 2 * x.tanh() ** 3, order=2)


@pytest.mark.parametrize("width", [3, 300])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@each(
    lambda net, new: setattr(net.weight, "data", new),
    lambda net, new: net.weight.data.copy_(new),
    lambda net, new: net.load_state_dict({"weight": new}),
)
def test_weights_that_change_between_two_uses(function, mode, width):
    with mode():
        net = nn.Linear(width, width, bias=False).double()
        old, new = net.weight.detach().clone(), points(width, width)

        def difference(x):
            first = net(x.sin())
            function(net, new)
            return first - net(x.sin())

        x = points(columns=width)
        (got,) = derivatives(difference, x, [st.partials(width)[0] ** 2])
    assert_close(got, -x[:, :1].sin() * (old - new)[:, 0])


def test_a_tensor_that_is_made_from_a_weight_and_then_changed():
    weight = points(2, 2).requires_grad_()

    def net(x):
        first = x @ (made := 2 * weight)
        return first.sin() * (x @ made.mul_(3))

    check(
        net,
        reference=lambda x: (2 * x @ weight).sin() * (6 * x @ weight),
        weights=[weight],
        order=2,
    )


@pytest.mark.parametrize("inputs", [1, 9])
def test_zero_times_infinity_is_not_taken_for_zero(inputs):
    x = torch.zeros(2, inputs)
    assert gradient(lambda x: (x.sqrt() * x.sqrt().sin()).sum(1), x).isnan().all()
    got = gradient(lambda x: torch.cat([x, x + 1], 1).sqrt()[:, inputs:].sum(1), x)
    assert got.eq(0.5).all()


def test_half_precision_does_not_overflow_inside():
    x = at((300, -200, 450), dtype=torch.float16)
    (got,) = derivatives(lambda x: F.layer_norm(x, (3,)), x, [1])
    assert got[0].tolist() == pytest.approx([0.420, -1.379, 0.960], abs=2e-3)
    first, second = at(512, dtype=torch.float16), at(1 / 256, dtype=torch.float16)
    got = laplacian(lambda x: (x @ first).tanh() @ second, at(2**-10, dtype=torch.float16))
    assert got.dtype == torch.float16 and got.item() == pytest.approx(-744.3, abs=0.5)


def test_the_divergence_of_a_transposed_result():
    with pytest.raises(ValueError, match="last axis"):
        divergence(lambda x: (x * x).T, points(3, 3))


@each(
    lambda p: (1 + p[:, 0].sqrt()) * p[:, 1].sin(),
    lambda p: (1 + p.sqrt()[:, 0]) * p.sin()[:, 1],
    lambda p: p.sqrt().sum(1) - p[:, 1].sqrt() + p[:, 1].sin(),
    lambda p: p.relu()[:, 0] + p[:, 1].sin(),
    lambda p: p[:, 0].relu() + p[:, 1].sin() * (1 - p[:, 0].log().exp()),
)
def test_a_tower_in_another_variable_does_not_matter(function):
    got = derivatives(function, at((0, 0.4), (0, 0.4)), [dx, dx**2])
    assert [y[0].item() for y in got] == pytest.approx([math.cos(0.4), -math.sin(0.4)])


@each(
    lambda p: torch.cdist(p, p),
    lambda p: (p[:, :, None] - p[:, None]).norm(dim=-1),
    lambda p: ((2 * p).unsqueeze(1) - (2 * p).unsqueeze(2)).square().sum(-1).sqrt() / 2,
)
def test_a_particle_is_no_distance_from_itself(function):
    x = at((0, 1), (0, 1))[..., None].requires_grad_()
    got = gradient(lambda p: (-function(p)).exp().sum((1, 2)), x, point_axes=1)
    assert got[0].flatten().tolist() == pytest.approx([2 / math.e, -2 / math.e])
    assert torch.autograd.grad(got.square().sum(), x)[0].isfinite().all()


def after_a_look(r):
    assert not r.isnan().any()
    return r**2


@each(
    lambda r: r * r,
    lambda r: -(-r * r),
    lambda r: (2 * r) * (r / 2),
    lambda r: (r / 3 * 3).square(),
    lambda r: r[:, None].expand(-1, 2).pow(2.0).mean(1),
    lambda r: torch.stack([r, 3 * r], 1).square().sum(1) / 10,
    lambda r: r * r * r * r + r**6 + r**2,
    lambda r: r.float().double() ** torch.tensor(2.0),
    after_a_look,
)
@pytest.mark.parametrize("norm", [lambda x: x.norm(dim=1), lambda x: torch.hypot(*x.T)])
def test_an_even_power_of_a_distance(function, norm):
    got = hessian(lambda x: (-function(norm(x))).exp(), at((0, 0), (0, 0)))
    assert_close(got[0], -2 * torch.eye(2).double())


@each(lambda r: r**3, lambda r: r * r * r, lambda r: (2 * r) ** 2 * r / 4)
def test_an_odd_power_of_a_distance_has_the_orders_below_it(function):
    x = at((0, 0), (3, 4))
    assert laplacian(lambda x: function(x.norm(dim=1)), x).tolist() == pytest.approx([0, 45])
    assert laplacian(lambda x: function(x.norm(dim=1)), x, 2).isnan().tolist() == [True, False]


def weight_gradient(function, x, operators, used):
    w = torch.ones((), dtype=torch.float64, requires_grad=True)
    result = derivatives(lambda x: function(w, x), x, operators)[used]
    plain = torch.autograd.grad(result.sum(), w, retain_graph=True)[0]
    assert_close(torch.autograd.grad(result.sum(), w, create_graph=True)[0], plain)
    return plain.item()


def test_a_discarded_branch_adds_nothing():
    def function(w, x):
        return torch.where(x > 0, (w * x).sqrt(), (w * x) ** 3)

    assert weight_gradient(function, at(-2, 4), [d**2], 0) == pytest.approx(-36.015625)


@each(lambda w, x: (w * x).exp() * x.sqrt(), lambda w, x: (x.sqrt() @ w.view(1, 1)).exp() - 1)
def test_an_unused_result_adds_nothing(function):
    assert weight_gradient(function, at(0, 1), [1, d], 0) == pytest.approx(math.e)


@pytest.mark.parametrize(
    ("function", "order"),
    [
        (lambda x: x.relu() ** 3, 3),
        (lambda x: x.relu() * x.relu() * x.relu(), 3),
        (lambda x: (x.clamp(min=0) ** 2 * x.sin()).tanh(), 2),
        (lambda x: torch.maximum(x, torch.zeros_like(x)) ** 4, 4),
        (lambda x: x * x.abs(), 2),
        (lambda x: x.abs() ** 2.7, 3),
        (lambda x: (x.relu() + 1) ** 3, 1),
        (lambda x: x.relu() * (x - 1).relu(), 1),
        (lambda x: (x.relu() @ x.new_ones(1, 1) - 1) ** 2, 1),
    ],
)
def test_a_power_smooths_a_kink(function, order):
    check(function, at(2, 0.5), order=order)
    with pytest.raises(NotImplementedError, match=f"up to order {order}"):
        derivatives(function, at(2), [d ** (order + 1)])


@each(
    lambda x: (x - x.max(-1, keepdim=True)[0].detach()).exp(),
    lambda x: (x.relu(), x.floor(), x.sin())[2] * x.abs().detach(),
    lambda x: torch.cat([x.sin(), x.relu()], 1)[:, :2],
    lambda x: torch.where(x.abs() > 0.5, x.sin(), x * x),
    lambda x: x.abs() ** 2 * x.abs() * x.abs(),
)
def test_a_kink_that_reaches_nothing(function):
    check(function, order=3)


def test_a_subclass_as_x():
    class Labelled(torch.Tensor):
        def extract(self, column):
            return self[:, column]

    x = points().as_subclass(Labelled)
    assert_close(laplacian(torch.sin, x), -points().sin())
    with pytest.raises(TypeError, match="Labelled"):
        laplacian(lambda x: x.extract(0), x)


def test_a_failed_update_loses_nothing():
    kept = torch.ones(5, 2, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="plain tensor"):
        laplacian(lambda x: kept.add_(x), points())
    assert kept.eq(1).all()


def test_many_columns_written_one_by_one():
    def function(x):
        out = x.new_zeros(len(x), 400)
        for k in range(400):
            out[:, k] = (k * x[:, 0]).sin()
        return out

    x, k = points(64), torch.arange(400)
    assert_close(laplacian(function, x), -(k**2) * (k * x[:, :1]).sin())


def test_a_write_after_a_long_line_of_views():
    def function(x):
        base = view = x.sin()
        for _ in range(1200):
            view = view.T
        view *= 2
        return base

    check(function, reference=lambda x: 2 * x.sin(), order=1)
