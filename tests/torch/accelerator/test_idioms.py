"""Residuals as people write them run on jets, with the channels of the best port by hand."""

import pytest
import torch
from torch import nn
from torch.autograd import grad

import sigmatower.torch as stt
from tests.torch.accelerator.twice import d, mlp, outcomes, points, trained, twice

IDIOMS = []


def carries(channels):
    def register(program):
        IDIOMS.append(pytest.param(program, channels, id=program.__name__))

    return register


@carries(3)
def burgers_in_separate_inputs():
    net, x, t = mlp(), points(12, 1), points(12, 1)
    u = net(torch.cat([x, t], 1))
    u_x = d(u, x)
    return trained((d(u, t) + u * u_x - 0.01 * d(u_x, x)).square().mean(), net, x, t), u


@carries(3)
def burgers_in_columns():
    net, x = mlp(), points()
    u = net(x)
    g = d(u, x)
    h = d(g[:, 0:1], x)
    return trained((g[..., [1]] + u * g[:, :1] - 0.01 * h[:, 0, None]).square().mean(), net, x)


@carries(3)
def burgers_in_columns_taken_first():
    net, both = mlp(), points()
    x, t = both.unbind(1)
    u = net(torch.stack([x, t], -1)).squeeze(-1)
    u_x, u_t = grad(u.sum(), (x, t), create_graph=True)
    residual = u_t + u * u_x - 0.01 * grad(u_x.sum(), x, create_graph=True)[0]
    return trained(nn.functional.mse_loss(residual, torch.zeros_like(residual)), net, both)


@carries(6)
def laplacian_added_to_a_number():
    net, x = mlp(4), points(2, 6, 4)
    g, total = d(net(x), x), 0.0
    for i in range(4):
        total += d(g[..., i], x)[..., i : i + 1]
    return trained((total - torch.sin(x).prod(-1, keepdim=True)).abs().mean(), net, x)


@carries(5)
def laplacian_added_to_zeros():
    net, x = mlp(3), points(12, 3)
    g, total = d(net(x), x), torch.zeros(12, dtype=torch.float64)
    for i in range(3):
        total += grad(g[:, i].sum(), x, create_graph=True)[0][:, i]
    return trained(total.square().mean(), net, x), total


@carries(4)
def columns_written_into_a_table():
    net, x, table = mlp(), points(), torch.full((12, 3), torch.nan, dtype=torch.float64)
    g = d(net(x), x)
    for i in range(2):
        table[:, i] = d(g[:, i], x)[:, i]
    return trained(table[:, :2].sum(1).square().mean(), net, x)


@carries(4)
def nonlinear_diffusion():
    net, x = mlp(), points()
    u = net(x)
    flux = (1 + u**2) * d(u, x)
    return trained((d(flux[:, 0], x)[:, 0] + d(flux[:, 1], x)[:, 1]).square().mean(), net, x)


@carries(4)
def learned_coefficient_and_scaled_inputs():
    net, x, c = mlp(), points(), nn.Parameter(torch.tensor(-1.0, dtype=torch.float64))
    low, high = torch.tensor([0.0, -1]).double(), torch.tensor([2.0, 1]).double()
    g = d(net(2 * (x - low) / (high - low) - 1), x)
    return trained((g[:, 1] - c.exp() * d(g[:, 0], x)[:, 0]).square().mean(), net, x, c)


@carries(4)
def several_outputs():
    net, x, t = mlp(2, 2), points(12, 1), points(12, 1)
    u, v = net(torch.hstack([x, t])).split(1, 1)
    first, second = d(u, t) + 0.5 * d(d(v, x), x), d(v, t) + 0.5 * d(d(u, x), x)
    return trained(first.square().mean() + second.square().mean(), net, x, t)


@carries(4)
def boundary_cut_from_the_batch():
    net, x = mlp(), points()
    u = net(x)
    g = d(u, x)
    residual = d(g[:, 0], x)[:, 0] + d(g[:, 1], x)[:, 1]
    losses = [u[:3].square().mean(), (g[3:5] * x[3:5]).sum(1).mean(), residual[5:].square().mean()]
    return trained(torch.stack(losses).sum(), net, x)


@carries(2)
def derivative_of_some_rows():
    net, x = mlp(1), points(12, 1)
    return trained(d(net(x)[:4], x).square().mean(), net, x)


@carries(3)
def last_without_a_graph():
    net, x = mlp(1), points(12, 1)
    u_xx = d(d(net(x), x), x, create_graph=False)
    return u_xx.requires_grad, (2 * u_xx).numpy().tolist()[0][0], u_xx


@carries(3)
def points_that_are_no_leaf():
    net, leaf = mlp(1), points(12)
    x = (2 * leaf - 1).view(-1, 1)
    return trained(d(d(net(x), x), x).square().mean(), net, leaf)


@carries(3)
def value_read_before_its_derivative():
    net, x = mlp(1), points(12, 1)
    u = net(x)
    seen = u.detach().numpy().max().item()
    return seen, trained((u + d(d(2 * u, x), x)).square().mean(), net, x)


@carries(3)
def lbfgs_closure():
    net, x = mlp(1), points(12, 1)
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = (d(d(net(x), x), x) - 1).square().mean()
        loss.backward()
        return loss

    return optimizer.step(closure), net(x), x.grad


@carries(3)
def weight_norm_and_in_place_activation():
    net, x = mlp(1, activation=lambda: nn.SiLU(inplace=True)), points(12, 1)
    nn.utils.parametrizations.weight_norm(net[2])
    return trained(d(d(net(x), x), x).square().mean(), net, x)


@carries(3)
def our_own_activation():
    net, x = mlp(1, activation=lambda: stt.Activation("gelu")), points(12, 1)
    return trained(d(d(net(x), x), x).square().mean(), net, x)


@carries(3)
def weights_as_plain_tensors():
    first, second, x = points(1, 8), points(8, 1), points(12, 1)
    u = torch.sin(x @ first) @ second
    return trained(d(d(u, x), x).square().mean(), first, second, x)


@carries(4)
def grids_of_coordinates():
    net, x, y = mlp(), points(3, 4), points(3, 4)
    u = net(torch.stack([x, y], -1))[..., 0]
    return trained((d(d(u, x), x) + d(d(u, y), y)).square().mean(), net, x, y)


@carries(3)
def seeds_that_pick_a_column():
    net, x, seed = mlp(3), points(12, 3), torch.zeros(12, 3, dtype=torch.float64)
    seed[:, 1] = 1
    g = grad(net(x).mean(), x, create_graph=True)[0]
    return trained(d(g, x, grad_outputs=seed)[:, 1].square().mean(), net, x)


@carries(4)
def inputs_and_sums_changed_in_place():
    net, x = mlp(), points()
    scaled = 2 * x
    scaled -= 1
    g, residual = d(net(scaled), x), x[:, 0] + x[:, 1]
    for i in range(2):
        residual -= d(g[:, i], x)[:, i]
    return trained(residual.square().mean(), net, x)


@carries(3)
def scripted_helper():
    net, x = mlp(1), points(12, 1)
    scripted = torch.jit.script(slope)
    return trained(scripted(scripted(net(x), x), x).square().mean(), net, x)


def slope(u, x):
    g = torch.autograd.grad([u.sum()], [x], create_graph=True)[0]
    assert g is not None
    return g


class Labelled(torch.Tensor):
    def __new__(cls, tensor, labels):
        return super().__new__(cls, tensor)

    def __init__(self, tensor, labels):
        self.labels = labels

    def column(self, label):
        return Labelled(self.as_subclass(torch.Tensor)[:, self.labels.index(label)], [label])


@carries(4)
def tensor_subclass():
    net, x = mlp(), Labelled(points().detach(), "xy").requires_grad_()
    x.labels, total = "xy", 0
    u = net(torch.stack([x.column("x"), x.column("y")], 1))
    g = Labelled(d(u, x), "xy")
    for label in "xy":
        total = total + Labelled(d(g.column(label), x), "xy").column(label)
    return isinstance(u, Labelled), trained(total.square().mean(), net), g.labels


class Wrapper:
    """No tensor, though torch's functions take it for one."""

    def __init__(self, tensor):
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func(*(a.tensor if isinstance(a, cls) else a for a in args), **(kwargs or {}))


@carries(4)
def points_in_a_wrapper_and_a_test_for_constant_slopes():
    net, x, total = mlp(), points(), torch.zeros(12, 1, dtype=torch.float64)
    g = d(net[2:](Wrapper(net[:2](Wrapper(x)))).sum(), x)
    if g.grad_fn is not None:
        for i in range(2):
            total += d(g.narrow(-1, i, 1).sum(), x).narrow(-1, i, 1)
    return trained(total.square().mean(), net, x)


@pytest.mark.parametrize(("program", "channels"), IDIOMS)
def test_idiom(program, channels):
    twice(program)
    report = twice(program, seed=1)  # from the first one's trace, where there is one
    assert not outcomes(report, on_jets=False)
    (outcome,) = outcomes(report, on_jets=True)
    assert outcome.startswith(f"{channels} channels")


def test_relu_gives_zeros_and_the_report_says_so():
    def program():
        net, x = mlp(1, activation=nn.ReLU), points(12, 1)
        u_x = d(net(x), x)
        return trained((d(u_x, x) + u_x).square().mean(), net, x)

    assert "second derivatives of relu vanish" in str(twice(program))
