"""Residuals as people write them, and their Jacobians by plain autograd."""

import itertools

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import sigmatower as st
from sigmatower.torch import Activation, derivatives, laplacian

DT, DX = st.partials(2)
#: Each takes a `Case`, and returns residuals. None of the fast ones takes a pass for every row.
FAST, GENERAL = {}, {}


def mlp(*widths, activation=nn.Tanh):
    pairs = [(nn.Linear(a, b), activation()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[module for pair in pairs for module in pair][:-1])


class Case(nn.Module):
    """Everything that a residual below may use; most leave most of it unused."""

    def __init__(self, dtype=torch.float64, points=150):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.flow = mlp(2, 5, 4, 1), mlp(2, 4, 3)
        self.normed = nn.Sequential(weight_norm(nn.Linear(2, 4)), nn.Tanh(), nn.Linear(4, 4))
        weight_norm(self.normed[2])
        self.norm = nn.LayerNorm(4)
        self.learned = Activation("softabs", learnable=True)
        self.beta, self.gains = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.randn(3))
        self.square = nn.Parameter(torch.randn(3, 3))
        self.to(dtype)
        self.x, self.border = torch.rand(points, 2, dtype=dtype), torch.rand(40, 2, dtype=dtype)

    def burgers(self, net=None):
        u, u_x, linear = derivatives(net or self.net, self.x, [1, DX, DT - 0.1 * DX**2])
        return linear + u * u_x


def grad(u, x):
    return torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)[0]


def fast(function):
    FAST[function.__name__] = function
    return function


def general(function):
    GENERAL[function.__name__] = function
    return function


@fast
def equation_and_border(c):
    return {"equation": c.burgers(), "border": c.net(c.border) - 1}


@fast
def conditions_in_the_network(c):
    return c.burgers(lambda x: x[:, :1] * (1 - x[:, 1:] ** 2) * c.net(x) - x[:, 1:].sin())


@fast
def a_network_with_several_results(c):
    def net(x):
        return c.net(x), c.flow[0](x), c.flow(x)

    (u, line, _), (u_x, slope, _) = derivatives(net, c.x, [1, DX])
    return [u * slope, line * u_x, derivatives(c.flow[0], c.x, [DX])[0]]


@fast
def slices_masks_and_gathers(c):
    u, u_x = derivatives(c.net, c.x, [1, DX])
    order = torch.randperm(len(u), generator=torch.Generator().manual_seed(0))
    return [u_x[20:], u[:20], u[c.x[:, 0] > 0.5], u_x[order], u.flip(0)[::3], u[:0]]


@fast
def periodic_pairs(c):
    u, u_x = derivatives(c.net, c.x[:40], [1, DX])
    return [u[:20] - u[20:], u_x[::2] - u_x[1::2], c.net(c.border) - c.net(c.border + 1)]


@fast
def a_pair_that_cancels(c):
    def periodic(x):
        return c.net((2 * torch.pi * x).sin())

    return [c.burgers(), periodic(c.border) - periodic(c.border + 1)]


@fast
def several_outputs(c):
    return [c.burgers(c.flow), c.flow(c.border), c.flow(c.x).T]


@fast
def laid_end_to_end(c):
    u, u_x = derivatives(c.flow, c.x, [1, DX])
    return [torch.cat([u[:, 0] * u_x[:, 1], u[:, 2], u[:30, 1]]), (u * u_x).flatten() / 3]


@fast
def differences_of_neighbours(c):
    return c.net(c.x)[:, 0].diff()


@fast
def several_networks(c):
    return c.burgers() * c.flow(c.x)[:, :1] + c.burgers(lambda x: c.net(c.flow(x)[:, :2]))


@fast
def normalised_weights(c):
    return [c.burgers(c.normed), c.normed(c.border[:3])]


@fast
def coefficients(c):
    u, linear = derivatives(c.flow, c.x, [1, DT + c.beta.exp() * DX**3])
    return [linear + u / c.gains - c.beta, c.burgers(lambda x: c.net(c.beta * x))]


@fast
def nested_autograd(c):
    x = c.x.clone().requires_grad_()
    u = c.net(x)
    u_t, u_x = grad(u, x).split(1, 1)
    return [u_t + u * u_x - c.beta * grad(u_x, x)[:, 1:], u[:10]]


@fast
def nested_autograd_on_separate_inputs(c):
    t, x = (column.clone().requires_grad_() for column in c.x.T)
    u = c.flow(torch.stack([t, x]).T)
    return grad(u[:, 0], t) - grad(grad(u[:, 1], x), x)


@fast
def leading_axes(c):
    return c.flow(c.x.view(10, -1, 2))


@fast
def products_by_hand(c):
    h = c.flow(c.x)
    scaled = torch.addmm(c.gains, h, c.square, beta=2, alpha=-3)
    return [(h @ c.square.T).sin(), c.square @ h.T, h @ (c.square @ c.square), scaled]


@fast
def an_integral_and_a_mean(c):
    u = c.net(c.x)
    return [u - u.mean(), u.square().mean() - 1, u / c.net(c.border[:1])]


@fast
def rows_with_no_gradient(c):
    return [(c.net(c.x) - c.net(c.x).mean(0)).relu() ** 2, c.net(c.x) * (c.x[:, :1] > 0.5), c.x]


@general
def layer_norm_and_a_learned_activation(c):
    def net(x):
        return c.learned(c.norm(c.normed(x)))

    return [c.burgers(net), net(c.border)]


@general
def points_that_mix(c):
    return [laplacian(c.net, c.x).cumsum(0), torch.fft.rfft(c.net(c.border)[:, 0]).real]


@general
def an_operator_network(c):
    return c.flow(c.border[:5]) @ c.flow(c.x).T


@general
def the_weights_themselves(c):
    return [c.gains, 0.1 * c.net[0].weight, torch.einsum("pi,ij->pj", c.flow(c.x), c.square)]


@general
def sparse_matrices(c):
    u, eye = c.flow(c.border[:9]), torch.eye(9, dtype=c.x.dtype)
    stencil, features = (eye.roll(1, 0) - eye).to_sparse(), eye[:, :3].to_sparse()
    return [stencil @ u, (c.beta * stencil) @ u, features @ c.square]


@general
def complex_values(c):
    return torch.view_as_real(c.net(c.x) * (c.beta * 1j + 1))


class _Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, beta):
        ctx.save_for_backward(x, beta)
        return (beta * x).sin()

    @staticmethod
    def backward(ctx, gradient):
        x, beta = ctx.saved_tensors
        gradient = gradient.detach() * (beta * x).cos()  # right once, and silently wrong twice
        return gradient * beta, (gradient * x).sum()


@general
def a_custom_function(c):
    return _Sine.apply(c.net(c.x), c.beta)


def listed(residuals):
    if isinstance(residuals, torch.Tensor):
        return [residuals]
    return list(residuals.values() if isinstance(residuals, dict) else residuals)


def flat(residuals):
    return torch.cat([residual.flatten() for residual in listed(residuals)])


def loss_of(closure):
    return sum(r.detach().square().mean() for r in listed(closure()) if r.numel())


def by_rows(closure, params):
    """The Jacobian, by an ordinary backward pass for each row."""
    params = list(params)
    rows = (
        torch.autograd.grad(r, params, retain_graph=True, materialize_grads=True)
        for r in flat(closure())
    )
    return torch.stack([flat(row) for row in rows])
