"""Kovasznay's flow behind a grid, at Reynolds number 40, by a stream function.

    (u·∇)u + ∇p = Δu / 40 on [-0.5, 1] × [-0.5, 1.5], with the velocity given on the border.

The network gives ψ and p. The velocity is (∂ψ/∂y, -∂ψ/∂x), so its divergence is exactly zero, and
the viscous term holds mixed third derivatives of ψ.
"""

import math

import torch
from training import minimise, mlp, relative_error, report, start

import sigmatower as st
from sigmatower.torch import derivatives

NU = 1 / 40
INSIDE, BORDER = 1000, 400


def exact(xy):
    """The columns u, v and p."""
    rate = 1 / (2 * NU) - math.hypot(1 / (2 * NU), 2 * math.pi)
    decay, angle = torch.exp(rate * xy[:, 0]), 2 * math.pi * xy[:, 1]
    u, v = 1 - decay * angle.cos(), rate / (2 * math.pi) * decay * angle.sin()
    return torch.stack([u, v, (1 - decay**2) / 2], 1)


def sample():
    """Points on the border, then points inside."""
    unit = torch.rand(BORDER + INSIDE, 2)
    for axis, side in enumerate(unit[:BORDER].chunk(2)):
        side[:, axis].round_()
    return unit * torch.tensor([1.5, 2.0]) - 0.5


def main():
    flags = start(__doc__, steps=120, plot="kovasznay.png")
    net = mlp(2, 20, 20, 20, 2)
    dx, dy = st.partials(2)
    viscous = NU * (dx**2 + dy**2)
    operators = [dx, dy, dx**2, dx * dy, dy**2, viscous * dx, viscous * dy]

    def residuals(xy):
        psi, p = torch.stack(derivatives(net, xy, operators)).unbind(2)
        psi_x, psi_y, psi_xx, psi_xy, psi_yy, viscous_x, viscous_y = psi
        (u, v), (p_x, p_y) = (psi_y, -psi_x), p[:2]
        along_x = u * psi_xy + v * psi_yy + p_x - viscous_y
        along_y = -u * psi_xx - v * psi_xy + p_y + viscous_x
        border = torch.stack([u, v], 1)[:BORDER] - exact(xy[:BORDER])[:, :2]
        return along_x, along_y, 3 * border

    def flow(xy):
        value, d_x, d_y = derivatives(net, xy, [1, dx, dy])
        return torch.stack([d_y[:, 0], -d_x[:, 0], value[:, 1]], 1)

    def error():
        return relative_error(flow(grid)[:, :2], reference[:, :2])

    x, y = torch.linspace(-0.5, 1, 101), torch.linspace(-0.5, 1.5, 101)
    grid = torch.cartesian_prod(x, y)
    reference = exact(grid)
    history = minimise(residuals, net.parameters(), sample, error, flags.steps)

    found = flow(grid).detach()
    pressures = (each[:, 2] - each[:, 2].mean() for each in (found, reference))
    print(f"pressure, up to a constant: relative error {relative_error(*pressures):.2e}")
    report(flags.plot, history, {"x": x, "y": y}, found[:, 0], reference[:, 0], "velocity along x")


if __name__ == "__main__":
    main()
