"""Each interface that users call gives on a GPU what it gives on the CPU."""

import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad

import sigmatower as st
from sigmatower.torch import accelerate, derivatives, divergence, gradient, hessian, laplacian
from sigmatower.torch.optim import GaussNewton, weight_jacobian
from tests.gpu.cases import assert_close, burgers, network, random_values

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DX, DY = st.partials(2)


def weight_gradients(y, net):
    return [y.detach(), *grad(y.square().mean(), [*net.parameters()], materialize_grads=True)]


def accelerated(net, x):
    with accelerate(always=True) as report:
        (slopes,) = grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        found = weight_gradients(grad(slopes[:, 0].sum(), x, create_graph=True)[0][:, 0], net)
    assert all(entry.on_jets for entry in report.entries)
    return found


def compiled(net, x):
    step = torch.compile(burgers, fullgraph=True, dynamic=True) if x.is_cuda else burgers
    return [y for count in (50, 33) for y in weight_gradients(step(net, x[:count]), net)]


def gradient_of_a_gradient(net, x):
    (first,) = grad(burgers(net, x).square().mean(), net[2].weight, create_graph=True)
    return weight_gradients(first, net)


def nested(net, x):
    flux = lambda z: (1 + net(z) ** 2) * gradient(net, z)  # noqa: E731
    return weight_gradients(divergence(flux, x), net)


def separate_inputs(net, x):
    joined = lambda *columns: net(torch.cat(columns, 1))  # noqa: E731
    return weight_gradients(derivatives(joined, x.split(1, 1), [DX**2 + DY])[0], net)


def with_a_default_device(net, x):
    with torch.device(x.device):
        return weight_gradients(laplacian(net, x), net)


CALLS = {
    "gradient": lambda net, x: weight_gradients(gradient(net, x), net),
    "hessian": lambda net, x: weight_gradients(hessian(net, x), net),
    "weight_jacobian": lambda net, x: [weight_jacobian(lambda: burgers(net, x), net.parameters())],
    "vmap": lambda net, x: [torch.vmap(lambda z: laplacian(net, z))(x.view(5, -1, 2)).detach()],
} | {
    call.__name__: call
    for call in (
        *(accelerated, compiled, gradient_of_a_gradient),
        *(nested, separate_inputs, with_a_default_device),
    )
}


@pytest.mark.parametrize("name", CALLS)
def test_an_interface(kernels, name):
    x = random_values(90, 2)
    with kernels():
        found = CALLS[name](network(torch.float32, 40).cuda(), x.cuda())
    assert_close(found, CALLS[name](network(torch.float32, 40), x), 64)


def test_gauss_newton_solves_poisson(kernels):
    torch.manual_seed(0)
    layers = nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1)
    net = nn.Sequential(*layers).to("cuda", torch.float64)
    inside, border = (torch.rand(n, 2, dtype=torch.float64).cuda() for n in (900, 200))
    border[:100, 0].round_()
    border[100:, 1].round_()
    exact = torch.sin(torch.pi * inside).prod(1, keepdim=True)
    optimiser = GaussNewton(net.parameters())
    with kernels():
        for _ in range(50):
            optimiser.step(lambda: (laplacian(net, inside) + 2 * torch.pi**2 * exact, net(border)))
    assert (net(inside) - exact).norm() < 1e-6 * exact.norm()


def test_jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    from sigmatower.jax import laplacian

    def loss(weights, x):
        first, second, last = weights
        return (
            laplacian(lambda p: st.gelu(jax.numpy.tanh(p @ first) @ second) @ last, x) ** 2
        ).sum()

    *weights, x = (random_values(*s).numpy() / 4 for s in [(2, 30), (30, 30), (30,), (90, 2)])
    step = jax.jit(jax.grad(loss))
    with jax.default_matmul_precision("highest"):
        found, expected = (
            [torch.tensor(np.array(g)) for g in step(*jax.device_put((weights, x), device))]
            for device in (jax.devices("gpu")[0], jax.devices("cpu")[0])
        )
    assert_close(found, expected, 64)
