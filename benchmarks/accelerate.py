"""A training step written for autograd: as it is, inside `accelerate`, and ported by hand.

    python -m benchmarks.accelerate

Each step opens a block of its own, which costs a little more than one block around the whole loop.
"""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import sigmatower as st
from benchmarks.timing import Call, geometric_mean, hardware, print_table, race, some_of
from sigmatower.torch import accelerate, derivatives, gradient, laplacian

Residual = Callable[[nn.Module, Tensor], Tensor]


def grad(u: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)[0]


def divergence(field: Tensor, x: Tensor) -> Tensor:
    return sum(grad(field[:, i], x)[:, i : i + 1] for i in range(x.shape[1]))


def burgers(net: nn.Module, x: Tensor) -> Tensor:
    u = net(x)
    first = grad(u, x)
    return first[:, :1] + u * first[:, 1:] - 0.01 * grad(first[:, 1:], x)[:, 1:]


def burgers_by_hand(net: nn.Module, x: Tensor) -> Tensor:
    dt, dx = st.partials(2)
    u, u_x, linear = derivatives(net, x, [1, dx, dt - 0.01 * dx**2])
    return linear + u * u_x


def poisson(net: nn.Module, x: Tensor) -> Tensor:
    return divergence(grad(net(x), x), x) - 1


def diffusion(net: nn.Module, x: Tensor) -> Tensor:
    u = net(x)
    return divergence((1 + u**2) * grad(u, x), x) - 1


def diffusion_by_hand(net: nn.Module, x: Tensor) -> Tensor:
    dx, dy = st.partials(2)
    u, u_x, u_y, second = derivatives(net, x, [1, dx, dy, dx**2 + dy**2])
    return (1 + u**2) * second + 2 * u * (u_x**2 + u_y**2) - 1


def plate(net: nn.Module, x: Tensor) -> Tensor:
    return divergence(grad(poisson(net, x), x), x) - 1


def eikonal(net: nn.Module, x: Tensor) -> Tensor:
    return grad(net(x), x).norm(dim=1) - 1


def mixed(net: nn.Module, x: Tensor) -> Tensor:
    return burgers(lambda x: net(x - x.mean(0)), x)


class Case(NamedTuple):
    points: int
    inputs: int
    width: int
    depth: int
    residual: Residual
    by_hand: Residual | None = None


GAINING = {
    "burgers-2k": Case(2000, 2, 20, 8, burgers, burgers_by_hand),
    "burgers-10k": Case(10000, 2, 20, 8, burgers, burgers_by_hand),
    "poisson-5": Case(4096, 5, 64, 4, poisson, lambda net, x: laplacian(net, x) - 1),
    "poisson-wide": Case(2000, 2, 256, 4, poisson, lambda net, x: laplacian(net, x) - 1),
    "diffusion": Case(4096, 2, 64, 4, diffusion, diffusion_by_hand),
    "plate": Case(2000, 2, 32, 4, plate, lambda net, x: laplacian(net, x, 2) - 1),
}
OTHERS = {
    "eikonal": Case(4096, 3, 64, 4, eikonal, lambda net, x: gradient(net, x).norm(dim=1) - 1),
    "gradient-in-40": Case(1024, 40, 64, 3, eikonal),
    "burgers-300": Case(300, 2, 20, 3, burgers, burgers_by_hand),
    "burgers-30": Case(30, 2, 20, 3, burgers, burgers_by_hand),
    "points-mix": Case(2000, 2, 20, 3, mixed),
    "no-derivatives": Case(32, 2, 20, 3, lambda net, x: net(x.detach()) - 1),
}


def training_step(case: Case, residual: Residual, requires_grad: bool) -> Call:
    torch.manual_seed(0)
    sizes = [case.inputs] + [case.width] * (case.depth - 1)
    layers = [layer for size in sizes for layer in (nn.Linear(size, case.width), nn.Tanh())]
    net = nn.Sequential(*layers, nn.Linear(case.width, 1))
    optimizer, x = torch.optim.Adam(net.parameters(), 1e-4), torch.rand(case.points, case.inputs)

    def step() -> None:
        optimizer.zero_grad()
        residual(net, x.detach().requires_grad_(requires_grad)).square().mean().backward()
        optimizer.step()

    return step


def row(name: str, case: Case) -> list[object]:
    step = functools.partial(training_step, case)
    contenders = {"autograd": step(case.residual, True)}
    contenders["accelerated"] = accelerate()(step(case.residual, True))
    if case.by_hand:
        contenders["by hand"] = step(case.by_hand, False)
    for _ in range(20):  # until it has compiled, or has stopped recording
        contenders["accelerated"]()
    times = race(contenders)
    plain, ours, port = times["autograd"], times["accelerated"], times.get("by hand")
    return [name, 1e3 * plain, 1e3 * ours, plain / ours, port and ours / port]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", **some_of([*GAINING, *OTHERS]))
    chosen = parser.parse_args().cases
    print(hardware())
    header = ["Case", "Autograd, ms", "Accelerated, ms", "Gain", "Time over the port by hand"]
    rows = [row(name, case) for name, case in GAINING.items() if name in chosen]
    means = [geometric_mean(row[i] for row in rows) for i in (3, 4)]
    print_table("Order 2 and up, from 2000 points", header, [*rows, ["mean", None, None, *means]])
    print_table(
        "Others", header, [row(name, case) for name, case in OTHERS.items() if name in chosen]
    )


if __name__ == "__main__":
    main()
