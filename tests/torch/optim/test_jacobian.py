import logging
import random
from weakref import WeakSet

import pytest
import torch
from torch.testing import assert_close

from sigmatower.torch import derivatives, laplacian
from sigmatower.torch.optim import jacobian, sites, weight_jacobian
from sigmatower.torch.optim.residuals import Weights
from tests.torch.optim.closures import DX, FAST, GENERAL, Case, by_rows, mlp


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """Whatever a route leaves unwritten shows."""
    empty = Weights.empty
    monkeypatch.setattr(Weights, "empty", lambda *arguments: empty(*arguments).fill_(7))


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "sigmatower")
    return caplog


def check(closure, params, tolerance=1e-12):
    params = list(params)
    expected = by_rows(closure, params)
    atol = tolerance * float(expected.abs().max())
    assert_close(weight_jacobian(closure, params), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("name", FAST)
def test_the_fast_route(name, log):
    case = Case(points=70)
    check(lambda: FAST[name](case), case.parameters())
    assert not log.messages


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [
        (torch.float32, 1e-25),
        (torch.float32, 1e20),
        (torch.float64, 1e-170),
        (torch.float64, 1e160),
    ],
)
def test_rows_out_of_order_in_units_whose_squares_are_out_of_range(dtype, unit):
    torch.manual_seed(0)
    net, x = mlp(2, 5, 1).to(dtype), torch.rand(19, 2, dtype=dtype)
    check(lambda: laplacian(net, x), net.parameters(), 1e-5)  # its later checks are shorter
    check(lambda: unit * laplacian(net, x).flip(0), net.parameters(), 1e-5)
    check(lambda: unit * net(x).flip(0), net.parameters(), 1e-5)


@pytest.mark.parametrize("name", FAST)
def test_the_fast_route_in_float32(name, log):
    """With enough rows that an index has three digits. One product stands for all the rows."""
    single, double = Case(torch.float32, points=4200), Case(points=4200)
    double.x, double.border = single.x.double(), single.border.double()
    found, expected = (
        weight_jacobian(lambda c=c: FAST[name](c), c.parameters()) for c in (single, double)
    )
    assert found.dtype == torch.float32 and not log.messages
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("name", GENERAL)
def test_the_general_routes(name):
    case = Case(points=70)
    check(lambda: GENERAL[name](case), case.parameters())


def test_mixed_points_take_the_fewer_of_rows_and_weights(log):
    case = Case()
    for x in (case.x, case.x[:80]):
        check(lambda x=x: case.net(x).cumsum(0), case.net.parameters())
    assert [message.split(" of ")[1] for message in log.messages] == ["44 weights", "80 rows"]


@pytest.mark.parametrize("site", [sites._Product, sites._Fused])
def test_a_wrong_fast_jacobian_is_caught_every_time(site, monkeypatch, log):
    case = Case()
    monkeypatch.setattr(jacobian, "_checked", WeakSet())
    for name, right in {"add": site.add, "store": site.store}.items():
        monkeypatch.setattr(
            site, name, lambda s, c, rows, scale, out, f=right: f(s, c, rows, scale * 1.000001, out)
        )
    for _ in range(2):
        log.clear()
        check(lambda: [case.net(case.x), case.burgers()], case.net.parameters())
        assert log.messages


REARRANGED = [
    lambda r: r.flip(0),
    lambda r: r[[1, 0, *range(2, len(r))]],
    lambda r: r + 1e-6 * r.roll(1, 0),
    lambda r: r - r.roll(1, 0),
    lambda r: r.cumsum(0),
    lambda r: r[:1].expand_as(r),
]


@pytest.mark.parametrize("rearrange", REARRANGED)
def test_a_row_for_each_point_need_not_be_that_points_own(rearrange):
    """Even when the chain has been seen before, and beside a residual that is far larger."""
    case = Case(points=40)
    check(case.burgers, case.parameters())
    for residual in (case.burgers, lambda: case.net(case.x)):
        expected = by_rows(lambda r=residual: rearrange(r()), case.parameters())
        found = weight_jacobian(
            lambda r=residual: [rearrange(r()), 1e3 * case.net(case.border)], case.parameters()
        )
        assert_close(found[:40], expected, rtol=0, atol=1e-12)


def test_a_layer_that_is_used_twice_and_one_that_is_not_used():
    case = Case(points=40)
    square = torch.nn.Linear(2, 2).double()
    for _ in range(2):
        check(
            lambda: case.burgers(lambda x: case.net(square(square(x).tanh()).tanh())),
            [*square.parameters(), *case.parameters()],
        )


def test_a_hook_on_a_parameter_counts_once_its_chain_has_been_checked():
    case = Case(points=40)
    check(case.burgers, case.net.parameters())
    case.net[2].weight.register_hook(torch.triu)
    check(case.burgers, case.net.parameters())


def test_tiny_rows_out_of_order_are_not_judged_beside_large_ones():
    case = Case(points=40)
    found = weight_jacobian(
        lambda: [1e-14 * case.net(case.x).flip(0), case.net(case.x)], case.net.parameters()
    )
    assert_close(1e14 * found[:40].flip(0), found[40:], rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(10))
def test_random_programs(seed):
    case, rng = Case(points=24), random.Random(seed)
    steps = [
        lambda a, b: a * b,
        lambda a, b: a.sin() - case.beta * b,
        lambda a, b: a.roll(1, 0) + b,
        lambda a, b: a.flip(1) * case.gains,
        lambda a, b: a @ case.square,
        lambda a, b: a - b.mean(0),
        lambda a, b: a * b.sum(1, keepdim=True),
        lambda a, b: torch.cat([a[5:], b[:5]]),
        lambda a, b: case.flow(a[:, :2]),
        lambda a, b: derivatives(case.flow, a[:, 1:], [DX**2])[0],
    ]
    program = [(rng.choice(steps), rng.randrange(i + 2)) for i in range(5)]

    def closure():
        values = [case.flow(case.x), case.burgers(case.flow)]
        for step, other in program:
            values.append(step(values[-1], values[other]))
        return values[-1]

    check(closure, case.parameters())


def test_some_of_the_parameters_and_mixed_dtypes():
    case = Case(points=30)
    case.net[0].bias.requires_grad_(False)
    assert weight_jacobian(case.burgers, case.net.parameters()).shape == (30, 39)
    assert weight_jacobian(case.burgers, case.net.named_parameters()).shape == (30, 39)
    with pytest.raises(TypeError, match="params must hold tensors"):
        weight_jacobian(case.burgers, case.net)
    check(case.burgers, [case.net[2].bias, case.net[0].weight])
    case.flow.float()
    params = [*case.flow.parameters(), case.net[2].weight]
    check(lambda: case.burgers() * case.flow(case.x.float()), params, 1e-6)


def test_a_computed_tensor_is_refused_as_a_parameter():
    case = Case(points=30)
    gain = 2 * case.beta
    with pytest.raises(ValueError, match="must be leaves"):
        weight_jacobian(lambda: gain * case.net(case.x), [*case.net.parameters(), gain])


def test_nothing_of_the_users_is_touched():
    case = Case()
    state = torch.get_rng_state()
    with torch.no_grad():
        found = weight_jacobian(lambda: FAST["nested_autograd"](case), case.parameters())
    assert torch.equal(state, torch.get_rng_state()) and not found.requires_grad
    assert all(p.grad is None for p in case.parameters())
