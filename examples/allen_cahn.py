"""The Allen-Cahn equation, whose solution parts into two phases, against a Fourier solver.

u_t = 0.0001·u_xx + 5u - 5u³, u(0, x) = x²·cos πx, periodic on [-1, 1].
"""

import numpy as np
import torch
from scipy.integrate import solve_ivp
from training import minimise, mlp, relative_error, report, start

import sigmatower as st
from sigmatower.torch import derivatives

NU = 1e-4
POINTS = 3000


def initial(x):
    return x * x * torch.cos(torch.pi * x)


def spectral(t, x, modes=2048):
    """The solution on the grid t × x, as a sum of cosines."""
    k = np.arange(modes + 1)

    def square(k):  # the Fourier coefficients of x²; sampling would alias its kink
        return np.where(k == 0, 1 / 3, 2 * (-1.0) ** k / (np.pi * np.maximum(abs(k), 1)) ** 2)

    def rate(_, amplitudes):
        u = np.fft.irfft(amplitudes, 4 * modes, norm="forward")
        cube = np.fft.rfft(u * u * u, norm="forward")[: modes + 1].real
        return (5 - NU * (np.pi * k) ** 2) * amplitudes - 5 * cube

    first = (square(k - 1) + square(k + 1)) / 2
    amplitudes = solve_ivp(rate, (0, 1), first, t_eval=t.numpy(), rtol=1e-11, atol=1e-13).y
    cosines = np.where(k == 0, 1, 2) * np.cos(np.pi * k * x.numpy()[:, None])
    return torch.where(t[:, None] > 0, torch.from_numpy(cosines @ amplitudes).T, initial(x))


def rounding(t, distance):
    """What diffusion adds to the kink of |distance|."""
    width = (4 * NU * t + 1e-30).sqrt()
    z = distance / width
    return width * torch.exp(-z * z) / torch.pi**0.5 - distance * torch.erfc(z)


def main():
    flags = start(__doc__, steps=100, plot="allen_cahn.png")
    net = mlp(2, 16, 16, 16, 16, 16, 1)
    dt, dx = st.partials(2)

    def u(tx):  # even, periodic and right at t = 0, whatever the weights
        t, x = tx[:, :1], tx[:, 1:]
        # The initial value has a kink at ±1, where u = -1 and disturbances decay at the rate 10.
        kink = 2 * (rounding(t, 1 - x) + rounding(t, 1 + x))
        learned = net(torch.cat([2 * t - 1, 2 * torch.cos(torch.pi * x)], 1))
        return torch.exp(-10 * t) * (initial(x) + kink) + (1 - torch.exp(-10 * t)) * learned

    def residual(tx):  # an early error has longer to grow, so it counts for more
        value, linear = derivatives(u, tx, [1, dt - NU * dx**2 - 5])
        return torch.exp(-3 * tx[:, :1]) * (linear + 5 * value**3)

    @torch.no_grad()
    def sample():  # half of the points go where the residual is large
        tx = torch.rand(10 * POINTS, 2)
        size = residual(tx).abs().flatten()
        return tx[torch.multinomial(size + size.mean(), POINTS)]

    t, x = torch.linspace(0, 1, 201), torch.linspace(-1, 1, 513)
    grid, reference = torch.cartesian_prod(t, x), spectral(t, x).reshape(-1, 1)
    history = minimise(
        residual, net.parameters(), sample, lambda: relative_error(u(grid), reference), flags.steps
    )
    report(flags.plot, history, {"t": t, "x": x}, u(grid), reference, "u")


if __name__ == "__main__":
    main()
