"""The Laplacian of a two-stream wavefunction, with no gradient: python -m benchmarks.wavefunction

One stream has features for each electron, and the other for each pair, which depend on six
coordinates only. folx is told to use that sparsity.
"""

import argparse
import resource
import subprocess
import sys
from typing import Any

import folx
import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.timing import hardware, print_table, race
from sigmatower.torch import laplacian

SINGLE, PAIR, LAYERS = 64, 16, 3


def weights(electrons: int) -> list[np.ndarray]:
    shapes, single, pair = [], 4, 4
    for _ in range(LAYERS):
        shapes += [(2 * single + pair, SINGLE), (pair, PAIR)]
        single, pair = SINGLE, PAIR
    generator = np.random.default_rng(0)
    shapes.append((SINGLE, electrons))
    return [(generator.normal(size=s) / s[0] ** 0.5).astype(np.float32) for s in shapes]


def log_amplitude(xp: Any, w: list[Any], r: Any) -> Any:
    """`r` is (..., electrons, 3), and `xp` is torch or jax.numpy."""

    def with_length(v: Any) -> Any:
        return xp.concatenate([v, xp.sqrt(1 + (v * v).sum(-1)[..., None])], -1)

    single, pair = with_length(r), with_length(r[..., :, None, :] - r[..., None, :, :])
    envelope = xp.exp(-0.3 * single[..., 3:])
    for layer in range(LAYERS):
        everyone = xp.broadcast_to(single.mean(-2)[..., None, :], single.shape)
        single = xp.tanh(xp.concatenate([single, everyone, pair.mean(-2)], -1) @ w[2 * layer])
        pair = xp.tanh(pair @ w[2 * layer + 1])
    return xp.linalg.slogdet(single @ w[-1] * envelope)[1]


def contenders(electrons: int, walkers: int) -> dict[str, Any]:
    w = weights(electrons)
    r = np.random.default_rng(1).normal(size=(walkers, electrons, 3)).astype(np.float32)
    in_torch, in_jax, x = [*map(torch.from_numpy, w)], [*map(jnp.asarray, w)], torch.from_numpy(r)
    forward = folx.forward_laplacian(lambda r: log_amplitude(jnp, in_jax, r), sparsity_threshold=6)
    compiled = jax.jit(jax.vmap(lambda r: forward(r).laplacian))

    def nested() -> torch.Tensor:
        z = x.clone().requires_grad_()
        (slopes,) = torch.autograd.grad(
            log_amplitude(torch, in_torch, z).sum(), z, create_graph=True
        )
        columns = slopes.flatten(1).unbind(1)
        second = (torch.autograd.grad(c.sum(), z, retain_graph=True)[0] for c in columns)
        return sum(row.flatten(1)[:, i] for i, row in enumerate(second))

    return {
        "nested autograd": nested,
        "folx": lambda: compiled(r).block_until_ready(),
        "sigmatower": lambda: laplacian(
            lambda r: log_amplitude(torch, in_torch, r), x, point_axes=1
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--electrons", type=int, default=12)
    parser.add_argument("--walkers", type=int, default=512)
    parser.add_argument("--memory-of", help="print how much one contender adds to the peak, in MiB")
    args = parser.parse_args()
    calls = contenders(args.electrons, args.walkers)
    if args.memory_of:
        contenders(args.electrons, 32)[args.memory_of]()  # so that compiling does not count
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        calls[args.memory_of]()
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
        return
    print(hardware())
    # Before the race, since a child starts with its parent's peak.
    command = [sys.executable, "-m", "benchmarks.wavefunction", *sys.argv[1:], "--memory-of"]
    memory = {n: float(subprocess.check_output([*command, n])) for n in calls if n != "folx"}
    want, rows = np.asarray(calls["folx"]()), []
    for name, time in race(calls, 3).items():
        error = np.median(abs(np.asarray(calls[name]()) / want - 1))
        rows.append([name, 1e3 * time, memory.get(name), f"{error:.0e}"])
    print_table(
        f"{args.walkers} walkers", ["", "ms", "peak memory, MiB", "differs from folx"], rows
    )


if __name__ == "__main__":
    main()
