"""Train a neural wavefunction to the ground state of helium, in JAX.

    H = -Δ/2 - 2/r₁ - 2/r₂ + 1/r₁₂, in hartrees

Walkers sample ψ². The energy is the mean of the local energy Hψ/ψ, which takes the Laplacian and
the gradient of log ψ in six coordinates. The weights follow the natural gradient of the energy.
"""

import argparse

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

import sigmatower as st
from sigmatower.jax import derivatives

EXACT = -2.903724  # Pekeris, 1959
WALKERS, WIDTH = 2048, 12


def distances(electrons):
    """Of two electrons in three dimensions: from the nucleus, and from each other."""
    return jnp.linalg.norm(jnp.stack([*electrons, electrons[0] - electrons[1]]), axis=-1)


def log_psi(weights, electrons):
    """The first terms have the exact cusps, and the network's features are flat at r = 0."""
    r = distances(electrons)
    features = r**2 / (1 + r)
    both_orders = jnp.stack([features, features[jnp.array([1, 0, 2])]])
    network = jnp.tanh(both_orders @ weights["first"] + weights["bias"]) @ weights["last"]
    return (
        -2 * (r[0] + r[1])
        + r[2] / (2 + r[2])
        + network.sum()
        + weights["tail"] @ both_orders.sum(0)
    )


def local_energy(weights, walkers):
    d = st.partials(6)
    laplacian, *slopes = derivatives(
        lambda electrons: log_psi(weights, electrons),
        walkers,
        [sum(di**2 for di in d), *d],
        point_axes=1,
    )
    potential = (jnp.array([-2, -2, 1]) / jax.vmap(distances)(walkers)).sum(1)
    return potential - (laplacian + sum(slope**2 for slope in slopes)) / 2


def walked(weights, walkers, key):
    """Ten steps of Metropolis's walk."""
    density = jax.vmap(lambda electrons: 2 * log_psi(weights, electrons))

    def move(walkers, key):
        step, coin = jax.random.split(key)
        moved = walkers + 0.35 * jax.random.normal(step, walkers.shape)
        taken = density(moved) - density(walkers) > -jax.random.exponential(coin, (WALKERS,))
        return jnp.where(taken[:, None, None], moved, walkers), None

    return jax.lax.scan(move, walkers, jax.random.split(key, 10))[0]


@jax.jit
def step(weights, walkers, key):
    walkers = walked(weights, walkers, key)
    energies, (flat, unflatten) = local_energy(weights, walkers), ravel_pytree(weights)
    scores = jax.vmap(lambda x: ravel_pytree(jax.grad(log_psi)(weights, x))[0])(walkers)
    scores -= scores.mean(0)
    metric = scores.T @ scores / WALKERS + 1e-3 * jnp.eye(len(flat))
    change = jnp.linalg.solve(metric, scores.T @ (energies - energies.mean()) / WALKERS)
    return unflatten(flat - 0.05 * change), walkers, energies


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    if steps < 4:
        parser.error(f"--steps must be at least 4, got {steps}")

    first, bias, start, *keys = jax.random.split(jax.random.key(0), 3 + steps)
    weights = {
        "first": jax.random.normal(first, (3, WIDTH)) / 2,
        "bias": jax.random.normal(bias, (WIDTH,)) / 2,
        "last": jnp.zeros(WIDTH),
        "tail": jnp.zeros(3),
    }
    walkers, means = jax.random.normal(start, (WALKERS, 2, 3)) / 2, []
    for i, key in enumerate(keys):
        weights, walkers, energies = step(weights, walkers, key)
        means.append(float(energies.mean()))
        if i % 50 == 0:
            print(f"step {i}: energy {means[-1]:.4f}, variance {energies.var():.4f}")
    late = jnp.array(means[steps // 2 :])
    print(f"energy: {late.mean():.5f} ± {late.std() / len(late) ** 0.5:.5f}, exact {EXACT:.5f}")


if __name__ == "__main__":
    main()
