"""Print and plot a tower, then solve a Helmholtz equation with a small network.

    Δu + 16u = f on [-1, 1]², and u = 0 on the border,

with the source f for which u = sin(πx)·sin(2πy).
"""

import torch
from training import minimise, mlp, relative_error, report, start

import sigmatower as st
from sigmatower.plot import plot_tower
from sigmatower.torch import derivatives


def exact(xy):
    return torch.sin(torch.pi * xy[:, :1]) * torch.sin(2 * torch.pi * xy[:, 1:])


def show_tower(path):
    z = [-2.0, -0.5, 0.0, 0.5, 2.0, 20.0]
    print("The tower of tanh:\n\n      z" + "".join(f"{each:12g}" for each in z))
    for n, row in enumerate(st.get_activation("tanh").tower(z, 6)):
        print(f"order {n}" + "".join(f"{each + 0:12.4g}" for each in row))
    print(f"\nsaved {plot_tower(['tanh', 'gelu', 'silu'], 5, path)}\n")


def main():
    flags = start(__doc__, steps=60, plot="demo.png")
    show_tower(flags.plot.with_name("tower.png"))

    print("Solving Δu + 16u = f on a square:")
    net = mlp(2, 20, 20, 1)
    dx, dy = st.partials(2)

    def u(xy):  # zero on the border, whatever the weights
        return (1 - xy[:, :1] ** 2) * (1 - xy[:, 1:] ** 2) * net(xy)

    def residual(xy):
        (left,) = derivatives(u, xy, [dx**2 + dy**2 + 16])
        return left - (16 - 5 * torch.pi**2) * exact(xy)

    def sample():
        return 2 * torch.rand(2000, 2) - 1

    side = torch.linspace(-1, 1, 101)
    grid = torch.cartesian_prod(side, side)

    def error():
        return relative_error(u(grid), exact(grid))

    history = minimise(residual, net.parameters(), sample, error, flags.steps)
    report(flags.plot, history, {"x": side, "y": side}, u(grid), exact(grid), "u")


if __name__ == "__main__":
    main()
