import copy
import gc
import io
import itertools
import math
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sigmatower.torch import accelerate, laplacian, precision
from sigmatower.torch.optim import GaussNewton
from tests.torch.optim.closures import FAST, GENERAL, Case, flat, loss_of, mlp

LENGTHS = itertools.cycle([3, 4])


def exact(x):
    return (math.pi * x).sin().prod(1, keepdim=True)


class Poisson:
    def __init__(self, width=12, points=300, dtype=torch.float64):
        torch.manual_seed(0)
        self.net, self.dtype = mlp(2, width, width, 1).to(dtype), dtype
        self.draw(points)

    def draw(self, points):
        self.x, self.border = (torch.rand(n, 2, dtype=self.dtype) for n in (points, points // 3))
        for axis, side in enumerate(self.border.chunk(2)):
            side[:, axis].round_()

    def __call__(self):
        equation = laplacian(self.net, self.x) + 2 * math.pi**2 * exact(self.x)
        return {"equation": equation, "border": self.net(self.border)}

    def train(self, steps, **options):
        optimiser = GaussNewton(self.net.parameters(), **options)
        for _ in range(steps):
            optimiser.step(self)
        return self

    @property
    def weights(self):
        return flat([p.detach() for p in self.net.parameters()])

    @torch.no_grad()
    def error(self):
        x = torch.rand(1000, 2, dtype=self.dtype)
        return (self.net(x) - exact(x)).norm() / exact(x).norm()


def test_poisson_to_seven_digits():
    assert Poisson(20, 600).train(60).error() < 1e-7


def test_with_fewer_rows_than_weights():
    problem = Poisson(24, 300).train(50)
    assert problem.error() < 1e-5 and loss_of(problem) < 1e-14


def test_float32():
    problem = Poisson(dtype=torch.float32).train(50)
    assert problem.weights.dtype == torch.float32 and problem.error() < 5e-5


@pytest.mark.parametrize("unit", [1e-12, 1e-3, 1e6, 2e11])
def test_a_coefficient_in_physical_units(unit):
    torch.manual_seed(0)
    net, x = mlp(1, 12, 1).double(), torch.rand(100, 1, dtype=torch.float64)
    k, u = x.new_tensor(unit).requires_grad_(), (3 * x).sin()
    optimiser = GaussNewton([*net.parameters(), k])
    for _ in range(40):
        optimiser.step(lambda: [k / unit * laplacian(net, x) + 18 * u, net(x) - u])
    assert k.item() / unit == pytest.approx(2, rel=1e-6)


def test_coefficients_of_one_tensor_in_different_units():
    t = torch.linspace(0, 1, 50, dtype=torch.float64)
    optimiser = GaussNewton([w := t.new_tensor([1e12, 1e-12]).requires_grad_()])
    for _ in range(15):
        optimiser.step(lambda: w[0] * (-1e12 * w[1] * t).exp() - 2e12 * (-3 * t).exp())
    assert w.tolist() == pytest.approx([2e12, 3e-12], rel=1e-9, abs=0)


def test_a_last_layer_that_starts_tiny_grows():
    torch.manual_seed(0)
    net, x = mlp(1, 12, 1).double(), torch.rand(100, 1, dtype=torch.float64)
    for p in net[-1].parameters():
        p.data *= 1e-8
    optimiser = GaussNewton(net.parameters())
    for _ in range(30):
        optimiser.step(lambda: net(x) - (3 * x).cos())
    assert (net(x) - (3 * x).cos()).abs().max() < 1e-6
    assert all((state["unit"] == 1).all() for state in optimiser.state.values())


@pytest.mark.parametrize("option", ["lr", "weight_decay"])
def test_an_option_that_would_be_ignored_is_refused(option):
    with pytest.raises(ValueError, match=f"has no {option}"):
        GaussNewton([{"params": mlp(1, 2, 1).parameters(), option: 0.1}])


@pytest.mark.parametrize("rows", [60, 6])
@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_linear_least_squares_with_a_mean_for_each_term(rows, unit):
    torch.manual_seed(0)
    a, b, w = torch.randn(rows, 8).double(), torch.randn(rows).double(), torch.zeros(8).double()
    optimiser = GaussNewton([w.requires_grad_()])
    for _ in range(4):
        optimiser.step(lambda: (unit * (a @ w - b)).split([2, rows - 2]))
    scale = np.array([2] * 2 + [rows - 2] * (rows - 2)) ** -0.5
    expected = np.linalg.lstsq(a.numpy() * scale[:, None], b.numpy() * scale)[0]
    assert_close(w.detach().numpy(), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("dtype", "unit"), [(torch.float32, 1e15), (torch.float32, 1e25), (torch.float64, 1e100)]
)
def test_steps_after_the_minimum_in_huge_units(dtype, unit):
    for seed in range(4):
        torch.manual_seed(seed)
        a, b = torch.randn(20, 3, dtype=dtype), torch.randn(20, dtype=dtype)
        optimiser = GaussNewton([w := torch.zeros(3, dtype=dtype, requires_grad=True)])
        for _ in range(8):
            optimiser.step(lambda: unit * (a @ w - b))  # noqa: B023
        assert_close(w.detach(), a.pinverse() @ b, rtol=0, atol=1e-3)


def test_an_ill_conditioned_fit_goes_past_the_rounding_of_the_normal_equations():
    x = torch.linspace(0, 1, 200, dtype=torch.float64)
    powers, w = x[:, None] ** torch.arange(80), torch.zeros(80, dtype=x.dtype, requires_grad=True)
    optimiser = GaussNewton([w])
    for _ in range(20):
        optimiser.step(lambda: powers @ w - (12 * x).sin())
    assert (powers @ w - (12 * x).sin()).abs().max() < 1e-8


@pytest.mark.parametrize("name", FAST | GENERAL)
def test_each_step_returns_the_loss_and_lowers_it(name):
    case = Case(points=50)
    optimiser = GaussNewton(case.parameters())

    def closure():
        return (FAST | GENERAL)[name](case)

    for _ in range(2):
        before = loss_of(closure)
        assert_close(optimiser.step(closure), before, rtol=1e-12, atol=0)
        assert loss_of(closure) < before


@pytest.mark.parametrize(("width", "points"), [(6, 300), (16, 150)])
def test_tiles_take_the_same_steps(width, points):
    whole = Poisson(width, points).train(4)
    weights, rows = len(whole.weights), points * 4 // 3
    memory = 16 * (min(weights, rows) ** 2 + 70 * weights)
    assert_close(Poisson(width, points).train(4, max_memory=memory).weights, whole.weights)


def test_tiles_reach_as_far():
    memory = 16 * 501 * (501 + 450)
    assert Poisson(20, 600).train(50, max_memory=memory).error() < 2e-7


def test_a_problem_that_is_too_large_is_refused():
    net, x = mlp(2, 300, 300, 1), torch.rand(50_000, 2)
    with pytest.raises(MemoryError, match=r"91,501 weights and 50,000 rows needs 37\.3 GiB"):
        GaussNewton(net.parameters()).step(lambda: net(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_run_on_changing_points_resumes_exactly(dtype):
    def run(problem, optimiser, steps):
        for step in steps:
            torch.manual_seed(step)
            problem.draw(30 + 20 * step)  # from fewer rows than weights to more
            optimiser.step(problem)

    first, second, file = Poisson(8, dtype=dtype), Poisson(8, dtype=dtype), io.BytesIO()
    optimiser = GaussNewton(first.net.parameters())
    run(first, optimiser, range(4))
    torch.save([first.net.state_dict(), optimiser.state_dict()], file)
    copied = copy.deepcopy((first, optimiser))
    run(first, optimiser, range(4, 7))

    optimiser = GaussNewton(second.net.parameters())
    for target, state in zip(
        (second.net, optimiser), torch.load(io.BytesIO(file.getvalue())), strict=True
    ):
        target.load_state_dict(state)
    for problem, resumed in ((second, optimiser), copied):
        run(problem, resumed, range(4, 7))
        assert torch.equal(problem.weights, first.weights)


def test_a_state_that_holds_only_the_damping_loads():
    problem = Poisson().train(20)
    optimiser = GaussNewton(problem.net.parameters())
    group = {"max_memory": 2**32, "params": [0, 1, 2, 3, 4, 5]}
    optimiser.load_state_dict({"state": {0: {"damping": 1e-9}}, "param_groups": [group]})
    assert optimiser.step(problem) > loss_of(problem)
    assert optimiser.state_dict()["state"][0]["damping"] < 1e-6


def test_parameters_may_be_frozen_and_added_between_steps():
    problem = Poisson(6, 60)
    first, rest = problem.net[0], problem.net[1:]
    optimiser = GaussNewton(rest.parameters())
    for change in (
        lambda: None,
        lambda: optimiser.add_param_group({"params": first.parameters()}),
        lambda: rest[1].requires_grad_(False),
        lambda: rest[1].requires_grad_(True),
    ):
        change()
        for _ in range(3):
            assert optimiser.step(problem) > loss_of(problem)


def test_a_device_without_float64_is_refused(monkeypatch):
    monkeypatch.setattr(precision, "_WITHOUT_DOUBLE", {"meta"})
    with pytest.raises(TypeError, match="float64, which the device 'meta' lacks"):
        GaussNewton(mlp(2, 3, 1).to("meta").parameters()).step(list)


def test_it_stays_at_a_minimum_and_leaves_when_the_problem_changes():
    x = torch.full((6,), -1.0, dtype=torch.float64, requires_grad=True)
    optimiser = GaussNewton([x])
    for end in (1, 1.01):

        def rosenbrock(end=end):
            return [10 * (x[1:] - x[:-1] ** 2), x[:1] - end]

        losses = [optimiser.step(rosenbrock) for _ in range(60)]
        assert all(b <= a for a, b in itertools.pairwise(losses))
        assert_close(x.detach(), end ** (2 ** torch.arange(6.0).double()), rtol=1e-12, atol=0)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("call", [0, 1, 2])
def test_an_interrupted_step_changes_nothing(error, call):
    problem, calls = Poisson(6, 60), itertools.count()
    optimiser = GaussNewton(problem.net.parameters())
    before = problem.weights

    def closure():
        if next(calls) == call:
            raise error
        return problem()

    with pytest.raises(error):
        optimiser.step(closure)
    assert torch.equal(problem.weights, before)
    optimiser.step(closure)
    assert torch.equal(problem.weights, Poisson(6, 60).train(1).weights)


def test_a_step_that_is_interrupted_at_its_end_changes_nothing(monkeypatch):
    problem = Poisson(6, 60)
    optimiser = GaussNewton(problem.net.parameters())
    optimiser.step(problem)
    before = problem.weights, copy.deepcopy(optimiser.state_dict())
    monkeypatch.setattr(
        torch.autograd.graph, "increment_version", Mock(side_effect=KeyboardInterrupt)
    )
    with pytest.raises(KeyboardInterrupt):
        optimiser.step(problem)
    assert_close((problem.weights, optimiser.state_dict()), before, rtol=0, atol=0)


def test_a_trial_that_is_nan_is_not_taken():
    w = torch.tensor([4.0], requires_grad=True)
    optimiser = GaussNewton([w])
    for _ in range(30):
        optimiser.step(lambda: w.log() + 5)  # the undamped step would make w negative
    assert_close(w.detach(), torch.tensor([-5.0]).exp())


@pytest.mark.parametrize(
    ("closure", "error", "message"),
    [
        (lambda u: u.square().mean(), ValueError, r"a summed loss.*return \[equation"),
        (lambda u: [u.square().mean(), u.sum()], ValueError, "a summed loss"),
        (lambda u: [], ValueError, "no residual"),
        (lambda u: None, TypeError, "got NoneType"),
        (lambda u: [u, 1.0], TypeError, "got float"),
        (lambda u: u * 1j, TypeError, "got torch.complex64"),
        (lambda u: u.detach(), ValueError, "no residual depends"),
        (lambda u: torch.ones(9, requires_grad=True) * 2, ValueError, "no residual depends"),
        (lambda u: {"inside": u, "wall": u / 0}, FloatingPointError, "residual 'wall' is NaN"),
        (lambda u: (u - u.detach()).sqrt() + 1, FloatingPointError, "derivative"),
        (lambda u: u + np.random.default_rng().random(), RuntimeError, "other values"),
        (lambda u: u[: next(LENGTHS)], RuntimeError, "other shapes"),
    ],
)
def test_a_bad_closure(closure, error, message):
    net, x = mlp(2, 3, 1), torch.rand(9, 2)
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(error, match=message):
        GaussNewton(net.parameters()).step(lambda: closure(net(x)))
    assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_a_trial_that_cannot_be_factorised_is_not_taken():
    k = torch.tensor([3.0], requires_grad=True)
    optimiser = GaussNewton([k])
    for _ in range(20):
        optimiser.step(lambda: torch.linalg.cholesky(k[None])[0] - 0.1)
    assert_close(k.detach(), torch.tensor([0.01]))


def test_a_closure_that_defeats_autograd_is_named():
    w = torch.ones(3, dtype=torch.float64, requires_grad=True)
    stale = 2 * w
    for closure in (lambda: stale, lambda: w / w.detach()):
        with pytest.raises(RuntimeError, match="must not use a detached value"):
            GaussNewton([w]).step(closure)

    def as_for_lbfgs():
        residual = w.sin()
        residual.square().mean().backward()
        return residual

    with pytest.raises(RuntimeError, match="must not call backward"):
        GaussNewton([w]).step(as_for_lbfgs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", [lambda r: r, lambda r: r.abs() + 1, lambda r: r.relu() + 1e3])
def test_a_true_minimum_is_no_error(dtype, form):
    torch.manual_seed(0)
    a, b = torch.randn(2, 20, 3, dtype=dtype)
    w = torch.zeros(3, dtype=dtype, requires_grad=True)
    optimiser = GaussNewton([w])
    losses = [optimiser.step(lambda: form(a @ w - b[:, 0])) for _ in range(25)]
    assert losses[-1] < losses[0]


def test_bad_arguments():
    net = mlp(2, 3, 1)
    with pytest.raises(ValueError, match="max_memory"):
        GaussNewton(net.parameters(), max_memory=0)
    with pytest.raises(TypeError, match="must be a function"):
        GaussNewton(net.parameters()).step(torch.ones(3))
    with pytest.raises(TypeError, match="must be a function"):
        GaussNewton(net.parameters()).step()
    with pytest.raises(TypeError, match="float32 or float64"):
        GaussNewton(net.half().parameters()).step(list)
    with pytest.raises(ValueError, match="requires a gradient"):
        GaussNewton(net.requires_grad_(False).parameters()).step(list)


def test_points_drawn_in_the_closure_are_the_same_within_a_step():
    net, seen = mlp(2, 3, 1), []
    optimiser = GaussNewton(net.parameters())

    def closure():
        seen.append(torch.rand(20, 2))
        return net(seen[-1]) - 1

    for _ in range(3):
        optimiser.step(closure)
    assert len(seen) > 3 == len(torch.stack(seen).unique(dim=0))


@pytest.mark.parametrize("max_memory", [2**30, 16 * 3 * 13], ids=["whole", "tiles"])
def test_a_closure_may_draw_its_points_in_place(max_memory):
    x, w = torch.empty(40, 3).double(), torch.zeros(3).double().requires_grad_()
    optimiser = GaussNewton([w], max_memory=max_memory)
    for _ in range(10):  # the last steps are at the minimum
        torch.manual_seed(0)
        optimiser.step(lambda: x.uniform_() @ w - 1)
    assert_close(w.detach(), x.pinverse().sum(1))


def test_groups_frozen_and_unused_parameters():
    problem, unused = Poisson(6, 60), nn.Parameter(torch.ones(2).double())
    frozen = problem.net[0].requires_grad_(False).weight.clone()
    groups = [{"params": problem.net.parameters()}, {"params": [unused]}]
    assert GaussNewton(groups).step(problem) > loss_of(problem)
    assert torch.equal(problem.net[0].weight, frozen) and unused.tolist() == [1, 1]


@pytest.mark.parametrize("around", ["closure", "loop"])
def test_accelerate_changes_no_step(around, caplog):
    caplog.set_level("INFO", "sigmatower")

    def train(case, wrap=lambda closure: closure):
        optimiser = GaussNewton(case.parameters())
        for _ in range(3):
            optimiser.step(wrap(lambda: FAST["nested_autograd"](case)))
        return list(case.parameters())

    expected = train(Case())
    if around == "closure":
        found = train(Case(), accelerate(always=True))
    else:
        with accelerate(always=True) as report:
            found = train(Case())
        assert any(entry.on_jets for entry in report.entries)
    assert_close(found, expected)
    assert not caplog.messages


def test_no_graph_outlives_its_step():
    problem, made = Poisson(6, 60).train(1), []

    def closure():
        residuals = problem()
        made.extend(map(weakref.ref, residuals.values()))
        return residuals

    gc.disable()
    try:
        GaussNewton(problem.net.parameters()).step(closure)
        assert made and all(each() is None for each in made)
    finally:
        gc.enable()


def test_a_graph_from_before_the_step_is_stale():
    problem = Poisson(6, 60)
    old = problem.net(problem.x).sum()
    problem.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        old.backward()
