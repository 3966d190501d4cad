"""Learn the dispersion β of the Korteweg-de Vries equation from noisy measurements.

    u_t + u·u_x + β·u_xxx = 0 on [-1, 1]²

The data are 2000 scattered values of two colliding solitons, with 1% noise. No initial or boundary
condition is given, and the first guess of β is ten times too large.
"""

import math

import torch
from torch import nn
from training import minimise, mlp, relative_error, report, start

import sigmatower as st
from sigmatower.torch import derivatives

BETA = 0.01  # only for the measurements and the final check


def solitons(tx, a=9.0, b=5.0):
    """Hirota's solution 12β·∂ₓ² log Σ exp(phase), which is 12β times a variance of wave numbers."""
    k, cubes = torch.tensor([[0, a, b, a + b], [0, a**3, b**3, a**3 + b**3]], dtype=tx.dtype)
    shift = math.log((a - b) / (a + b)) * k.new_tensor([0, -1, -1, 0])
    weights = torch.softmax(k * tx[:, 1:] - BETA * cubes * tx[:, :1] + shift, 1)
    return 12 * BETA * (weights @ k**2 - (weights @ k) ** 2)[:, None]


def sample():
    return 2 * torch.rand(2000, 2) - 1


def main():
    flags = start(__doc__, steps=24, plot="inverse.png")
    sensors = sample()
    measured = solitons(sensors)
    measured += 0.01 * measured.std() * torch.randn_like(measured)

    net = mlp(2, 20, 20, 20, 1)
    log_beta = nn.Parameter(torch.tensor(0.1).log())
    dt, dx = st.partials(2)

    def residuals(tx):
        operators = [1, dx, dt + log_beta.exp() * dx**3]
        u, u_x, linear = derivatives(net, torch.cat([sensors, tx]), operators)
        misfit = u[: len(sensors)] - measured
        return misfit, 0.3 * (linear + u * u_x)

    side = torch.linspace(-1, 1, 101)
    grid = torch.cartesian_prod(side, side)
    reference, parameters = solitons(grid), [*net.parameters(), log_beta]
    history = minimise(
        residuals, parameters, sample, lambda: relative_error(net(grid), reference), flags.steps
    )
    beta = log_beta.exp().item()
    print(f"beta: {beta:.6f}, true value {BETA}, relative error {abs(beta / BETA - 1):.2e}")
    report(flags.plot, history, {"t": side, "x": side}, net(grid), reference, "u")


if __name__ == "__main__":
    main()
