import collections
import gc

import pytest
import torch
from torch import func, nn

import sigmatower as st
from benchmarks.architectures import build, mlp
from sigmatower.kernels.cpu import calls, machine
from sigmatower.torch import (
    derivatives,
    divergence,
    explain,
    gradient,
    hessian,
    jacobian,
    laplacian,
)
from tests.torch.jet.checker import along, assert_close, check, points

dt, dx = st.partials(2)


def network(inputs=2, outputs=1):
    torch.manual_seed(0)
    return mlp(inputs, 6, outputs=outputs, depth=2).double()


def nested_laplacian(net, x, power=1):
    x = x if x.requires_grad else x.clone().requires_grad_()
    y = net(x)
    for _ in range(power):
        y = sum(along(along(y, x, e), x, e) for e in torch.eye(x.shape[1]).tolist())
    return y


def test_the_wrappers():
    scalar, field, x = network(3), network(3, 3), points(columns=3)
    slopes = func.vmap(func.jacrev(field))(x)
    assert_close(jacobian(field, x), slopes)
    assert_close(divergence(field, x), slopes.diagonal(0, 1, 2).sum(1))
    assert_close(gradient(scalar, x), func.vmap(func.jacrev(scalar))(x)[:, 0])
    assert_close(hessian(field, x), func.vmap(func.hessian(field))(x))
    assert_close(laplacian(field, x), nested_laplacian(field, x))
    assert_close(laplacian(scalar, x, power=2), nested_laplacian(scalar, x, 2))
    assert_close(laplacian(scalar, x, power=0), scalar(x))


@pytest.mark.parametrize(
    ("inputs", "operators", "count"),
    [
        (2, lambda dt, dx: [1, dx, dt - 0.01 * dx**2], 3),
        (7, lambda *symbols: [sum(d**2 for d in symbols)], 9),
        (2, lambda *symbols: [sum(d**2 for d in symbols) ** 2], 9),
        (5, lambda *symbols: [sum(d**2 for d in symbols) ** 2], 27),
    ],
)
def test_channel_counts(inputs, operators, count):
    found = explain(lambda x: 2 * x, points(columns=inputs), operators(*st.partials(inputs)))
    assert len(found.channels) == count


def test_a_high_order():
    (d,), x = st.partials(1), points(columns=1)
    (got,) = derivatives(lambda x: x.exp() * x.sin(), x, [d**12])
    assert_close(got, -64 * x.exp() * x.sin())


def test_outputs_in_containers():
    pair, x = collections.namedtuple("pair", "u v"), points()
    (got,) = derivatives(lambda x: {"pair": pair(x * x, [torch.ones(3)])}, x, [dt + dx])
    assert_close(got["pair"].u, 2 * x)
    assert got["pair"].v[0].tolist() == [0, 0, 0]


def test_a_learnable_coefficient_is_read_at_every_call():
    net, x = network(), points()
    nu = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    operator = dt - nu * dx**2
    for _ in range(2):
        u_t, u_xx = derivatives(net, x, [dt, dx**2])
        (got,) = derivatives(net, x, [operator])
        assert_close(got, u_t - nu * u_xx)
        assert_close(torch.autograd.grad(got.sum(), nu)[0], -u_xx.sum())
        nu.detach().mul_(3)


def test_a_changing_number_compiles_nothing(monkeypatch):
    net, x = network(3), points(columns=3)
    a, b, c = st.partials(3)

    def step(number):
        def changing(x):
            return nn.functional.softplus(number * net(x) + number, beta=number) ** number

        operator = a - number * b**2 - 0.1 * number**2 * c**2
        derivatives(changing, x, [operator])[0].sum().backward()

    compiled = []
    kernel = machine.Kernel.__init__
    monkeypatch.setattr(machine.Kernel, "__init__", lambda *a: compiled.append(a) or kernel(*a))
    step(0.31)
    first = len(compiled)
    step(0.47)
    assert len(compiled) == first > 0


def test_a_second_backward_pass():
    net, x = network(), points().requires_grad_()
    leaves = [x, *net.parameters()][:-1]

    def twice(operator):
        slopes = torch.autograd.grad(operator(net, x).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    for got, want in zip(twice(laplacian), twice(nested_laplacian), strict=True):
        assert_close(got, want)


def reference_laplacian(net, x):
    return func.vmap(func.hessian(net))(x).diagonal(0, -2, -1).sum(-1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, w, x: func.grad(lambda w: f(w, x).square().sum())(w),
        lambda f, w, x: func.jacrev(f, 1)(w, x),
        lambda f, w, x: func.jacfwd(f)(w, x),
        lambda f, w, x: func.jvp(f, (w, x), (w, x.cos()))[1],
        lambda f, w, x: func.vmap(func.grad(lambda w, p: f(w, p[None]).sum()), (None, 0))(w, x),
        lambda f, w, x: func.vmap(f, (0, None))({k: torch.stack([v, -v]) for k, v in w.items()}, x),
        lambda f, w, x: func.hessian(lambda x: f(w, x).sum())(x),
    ],
    ids=["grad", "jacrev", "jacfwd", "jvp", "per-point", "ensemble", "hessian"],
)
def test_torch_func(transform):
    net, x = network(), points(3)
    weights = {name: weight.detach() for name, weight in net.named_parameters()}
    got, want = (
        transform(lambda w, x, o=o: o(lambda x: func.functional_call(net, w, x), x), weights, x)
        for o in (laplacian, reference_laplacian)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    net, x = build("piratenet", 2, 4).double(), points()
    with mode():
        got = laplacian(net, x)
    assert not got.requires_grad
    assert_close(got, nested_laplacian(net, x))
    laplacian(net, x).sum().backward()


def test_autocast_rounds_nothing():
    net, x = network().float(), points().float()
    with torch.autocast("cpu"):
        got = laplacian(net, x)
    assert torch.equal(got, laplacian(net, x))


def test_nothing_goes_stale():
    net = build("siren", 2, 4).double()
    changes = [
        lambda: None,
        lambda: net.layers[1].weight.detach().mul_(2),
        lambda: setattr(net, "omega", 7.0),
        lambda: net.layers.insert(1, nn.Linear(4, 4).double()),
        lambda: setattr(net.layers[0], "bias", None),
    ]
    for n, change in enumerate(changes, 2):
        change()
        assert_close(laplacian(net, points(n)), nested_laplacian(net, points(n)))


def test_a_buffer_reused_within_a_call():
    def net(x):
        buffer = torch.full((2,), 2.0, dtype=torch.float64)
        first = x.sin() * buffer
        buffer.fill_(5)
        return first + x.cos() * buffer

    check(net, order=2, reference=lambda x: 2 * x.sin() + 5 * x.cos())


def test_a_weight_changed_within_a_call():
    layer = nn.Linear(2, 2).double()

    def net(x):
        y = layer(x.sin())
        layer.weight.detach().zero_()
        return y

    want = nested_laplacian(lambda x: layer(x.sin()), points())
    assert_close(laplacian(net, points()), want)


@pytest.mark.parametrize("n", [0, 1])
@pytest.mark.parametrize("name", ["tanh", "periodic", "softmax-mixture"])
def test_few_points(name, n):
    net = build(name, 2, 4).double()
    got = laplacian(net, points()[:n])
    assert_close(got, nested_laplacian(net, points())[:n])
    got.sum().backward()


def test_points_with_strides():
    net, x = network(), points(4, 6).T[::2, 1:3]
    assert_close(laplacian(net, x), nested_laplacian(net, x))


def never_run(x):
    pytest.fail("the network ran")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: derivatives(never_run, torch.ones(4, 3), [dx]), ValueError, r"partials\(3\)"),
        (lambda: derivatives(never_run, points(), dx), TypeError, "must be a list"),
        (lambda: derivatives(never_run, points(), ["dx"]), TypeError, "st.partials"),
        (lambda: laplacian(never_run, torch.ones(())), ValueError, r"\(points, D\)"),
        (lambda: laplacian(never_run, torch.ones(4, 2).long()), TypeError, "floating-point"),
        (lambda: laplacian(never_run, torch.ones(4, 2).cfloat()), TypeError, "floating-point"),
        (lambda: laplacian(never_run, points().numpy()), TypeError, "ndarray"),
        (lambda: laplacian(never_run, points(), 9), ValueError, "up to order 16"),
        (lambda: laplacian(never_run, points(), -1), ValueError, "whole number"),
        (lambda: laplacian(never_run, torch.ones(1, 10**7)), ValueError, "6000 channels"),
        (lambda: jacobian(never_run, torch.ones(1, 10**7)), ValueError, "6000 channels"),
        (lambda: hessian(never_run, torch.ones(1, 200)), ValueError, "6000 channels"),
        (lambda: laplacian(never_run, torch.ones(1, 100), 4), ValueError, "more than"),
        (lambda: gradient(network(2, 3), points()), ValueError, "use jacobian"),
        (lambda: divergence(network(2, 3), points()), ValueError, "2 outputs per point"),
        (lambda: divergence(lambda x: x[:, 0], points(2)), ValueError, "2 outputs per point"),
        (lambda: divergence(lambda x: x[:, 0], points(1)[:, :1])[1], ValueError, "1 outputs"),
        (lambda: laplacian(lambda x: None, points()), TypeError, "must return tensors"),
    ],
)
def test_bad_requests(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_chain_keeps_the_kernels_that_another_thread_displaced(monkeypatch):
    monkeypatch.setattr(calls, "kernel", calls.kernel.__wrapped__)
    net = nn.Sequential(nn.Linear(2, 13), nn.Tanh(), nn.Linear(13, 11)).double()
    laplacian(net, points())
    gc.collect()
    assert_close(laplacian(net, points()), nested_laplacian(net, points()))


def test_autocast_inside_the_network_rounds_no_derivative():
    half = torch.tensor([[1.0, 0.5], [-0.5, 2.0]])

    def net(x):
        with torch.autocast("cpu"):
            h = (x @ (half @ half).to(torch.bfloat16 if x.dtype == half.dtype else x.dtype)).sin()
            return h.cumsum(1) @ half.to(x.dtype)

    assert_close(laplacian(net, points().float()).double(), nested_laplacian(net, points()), 1e-5)


def test_a_divisor_is_read_at_each_call():
    net, scale = network(), torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    operator = dx / scale
    for value in 2, 4:
        scale.data.fill_(value)
        slope, divided = derivatives(net, points(), [dx, operator])
        assert_close(divided, slope / value)
        assert_close(torch.autograd.grad(divided.sum(), scale)[0], -slope.sum() / value**2)


def test_changing_coefficients_reach_the_result():
    net, x = network(3), points(columns=3)
    a, b, c = st.partials(3)
    slopes, curvatures = jacobian(net, x), hessian(net, x)
    for p, q in (0.3, 0.7), (2.5, -0.1), (-4.0, 9.0), (1.0, 0.2):
        (got,) = derivatives(net, x, [p * a + 0.5 * b - q * c**2 + b * c])
        want = (
            slopes @ x.new_tensor([p, 0.5, 0]) - q * curvatures[..., 2, 2] + curvatures[..., 1, 2]
        )
        assert_close(got, want)
        assert_close(derivatives(net, x, [p * a + q * c])[0], slopes @ x.new_tensor([p, 0, q]))
