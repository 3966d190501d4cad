"""Burgers' equation, whose solution steepens into a shock, against the Cole-Hopf solution.

u_t + u·u_x = (0.01/π)·u_xx, u(0, x) = -sin πx, u(t, ±1) = 0.
"""

import itertools

import torch
from training import minimise, mlp, relative_error, report, start

import sigmatower as st
from sigmatower.torch import derivatives

NU = 0.01 / torch.pi
POINTS = 2500  # at first; each round has a tenth more, up to six times as many
PUBLISHED = 6.7e-4  # Raissi, Perdikaris and Karniadakis (2019)

dt, dx = st.partials(2)
OPERATORS = [1, dx, dt - NU * dx**2]


def residual(solution, tx):
    u, u_x, linear = derivatives(solution, tx, OPERATORS)
    return linear + u * u_x


@torch.enable_grad()
def nested_residual(solution, tx):
    tx = tx.detach().requires_grad_()
    u = solution(tx)
    u_t, u_x = torch.autograd.grad(u.sum(), tx, create_graph=True)[0].split(1, 1)
    u_xx = torch.autograd.grad(u_x.sum(), tx, create_graph=True)[0][:, 1:]
    return u_t + u * u_x - NU * u_xx


def cole_hopf(tx):
    """A weighted mean of the initial values, by the trapezoidal rule over the heat kernel."""
    z = torch.linspace(-12, 12, 241, dtype=tx.dtype)
    angle = torch.pi * (tx[:, 1:] - (4 * NU * tx[:, :1]).sqrt() * z)
    weights = torch.softmax(-(z**2) - angle.cos() / (2 * torch.pi * NU), 1)
    return -(weights * angle.sin()).sum(1, keepdim=True)


def main():
    flags = start(__doc__, steps=100, plot="burgers.png", nested="use nested autograd instead")
    equation = nested_residual if flags.nested else residual
    net = mlp(2, 16, 16, 16, 16, 16, 1)
    with torch.no_grad():
        net[0].weight[:, 1] *= 10  # start with features that are steep in x

    def u(tx):  # meets the initial and boundary conditions, whatever the weights
        t, x = tx[:, :1], tx[:, 1:]
        return t * (1 - x * x) * net(tx) - torch.sin(torch.pi * x)

    rounds = itertools.count()

    @torch.no_grad()
    def sample():  # half of the points go where the residual is large
        count = int(POINTS * 1.1 ** min(next(rounds), 19))
        tx = torch.rand(8 * count, 2) * torch.tensor([1, 2]) - torch.tensor([0, 1])
        size = equation(u, tx).abs().flatten()
        return tx[torch.multinomial(size + size.mean(), count)]

    t, x = torch.linspace(0, 0.99, 100), torch.linspace(-1, 1, 256)
    grid = torch.cartesian_prod(t, x)
    reference = cole_hopf(grid)

    def error():
        return relative_error(u(grid), reference)

    history = minimise(lambda tx: equation(u, tx), net.parameters(), sample, error, flags.steps)
    for level in (PUBLISHED, 1e-6):
        if times := [seconds for seconds, error in history if error < level]:
            print(f"first below {level:.1e} after {times[0]:.1f} s of training")
    report(flags.plot, history, {"t": t, "x": x}, u(grid), reference, "u")


if __name__ == "__main__":
    main()
