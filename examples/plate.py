"""A square plate, clamped on every side, under a uniform load.

Δ²w = 1 on [-1, 1]², and w = ∂w/∂n = 0 on the border.
"""

import numpy as np
import torch
from numpy.polynomial import Legendre
from training import minimise, mlp, relative_error, report, start

from sigmatower.torch import laplacian


def galerkin(side, modes=16):
    """The deflection on the grid side × side, in the basis (1 - x²)²·P₂ₖ(x) along each axis."""
    basis = [Legendre.fromroots([-1, -1, 1, 1]) * Legendre.basis(2 * k) for k in range(modes)]
    nodes, weights = np.polynomial.legendre.leggauss(2 * modes + 4)
    tables = [np.array([b.deriv(n)(nodes) for b in basis]) for n in range(3)]
    mass, slope, bend = (table * weights @ table.T for table in tables)
    stiffness = np.kron(bend, mass) + 2 * np.kron(slope, slope) + np.kron(mass, bend)
    load = tables[0] @ weights
    amplitudes = np.linalg.solve(stiffness, np.kron(load, load)).reshape(modes, modes)
    values = np.array([b(side.numpy()) for b in basis])
    return torch.from_numpy(values.T @ amplitudes @ values)


def main():
    flags = start(__doc__, steps=100, plot="plate.png")
    net = mlp(2, 20, 20, 20, 1)

    def bubble(xy):
        return (1 - xy[:, :1] ** 2) * (1 - xy[:, 1:] ** 2)

    def w(xy):  # clamped, whatever the weights
        return bubble(xy) ** 2 * net(xy) / 50

    def residual(xy):  # fades towards the corners, where the fourth derivatives are singular
        return bubble(xy) * (laplacian(w, xy, power=2) - 1)

    def sample():
        return 2 * torch.rand(2000, 2) - 1

    side = torch.linspace(-1, 1, 101)
    grid, reference = torch.cartesian_prod(side, side), galerkin(side).reshape(-1, 1)
    history = minimise(
        residual, net.parameters(), sample, lambda: relative_error(w(grid), reference), flags.steps
    )
    report(flags.plot, history, {"x": side, "y": side}, w(grid), reference, "deflection")


if __name__ == "__main__":
    main()
