"""Race a jitted JAX training step against its peers: python -m benchmarks.jax_training --help

A step is the gradient of a residual's mean square in the weights. "XLA only" is the lowering that
sigmatower gives to other devices. The gains are over the best of the three peers.
"""

import argparse
from collections.abc import Callable
from functools import partial
from unittest import mock

import jax
import numpy as np
from torch import Tensor, nn

import sigmatower as st
from benchmarks import peers
from benchmarks.peers import Array, Residual, Step
from benchmarks.timing import geometric_mean, hardware, print_table, race, seconds, some_of
from benchmarks.workloads import EVOLUTIONS, POWERS, SUITES, Workload
from sigmatower.backends.jax import chains
from sigmatower.jax import derivatives

WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}


def nested_hessian(workload: Workload, net: nn.Sequential, x: Tensor) -> Step:
    def laplacian(u: Residual) -> Residual:
        return lambda point: jax.hessian(u)(point).trace(0, -2, -1)

    def at_point(u: Residual, point: Array) -> Array:
        if workload.equation in POWERS:
            return laplacian(u if workload.equation == "laplacian" else laplacian(u))(point)
        along_x = [lambda s: u(point.at[1].set(s))[0]]
        for _ in range(max(terms := EVOLUTIONS[workload.equation])):
            along_x.append(jax.jacfwd(along_x[-1]))
        value, (u_t, u_x) = jax.value_and_grad(lambda p: u(p)[0])(point)
        return u_t + value * u_x + sum(a * along_x[k](point[1]) for k, a in terms.items())

    return peers.jitted_step(peers.at_each_point(at_point, workload.activation), net, x)


def sigmatower(workload: Workload, net: nn.Sequential, x: Tensor) -> Step:
    d = st.partials(workload.inputs)
    own = {"sin": jax.numpy.sin, "gelu": partial(jax.nn.gelu, approximate=False)}
    sigma = own.get(workload.activation) or getattr(jax.nn, workload.activation)

    def residual(weights: list[Array], x: Array) -> Array:
        def u(point: Array) -> Array:
            for weight, bias in peers.hidden_layers(weights):
                point = sigma(weight @ point + bias)
            return weights[-2] @ point + weights[-1]

        if workload.equation in POWERS:
            return derivatives(u, x, [sum(di**2 for di in d) ** POWERS[workload.equation]])[0]
        operator = d[0] + sum(a * d[1] ** k for k, a in EVOLUTIONS[workload.equation].items())
        value, slope, linear = derivatives(u, x, [1, d[1], operator])
        return linear + value * slope

    return peers.jitted_step(residual, net, x)


def xla_only(workload: Workload, net: nn.Sequential, x: Tensor) -> Step:
    step = sigmatower(workload, net, x)
    with mock.patch.object(chains, "obstacle", return_value="as on another device"):
        step()
    return step


PEERS = {"folx": peers.folx, "jet": peers.jax_jet, "hessian": nested_hessian}
OURS = {"sigmatower": sigmatower, "XLA only": xla_only}


def compiled(contender: Callable[..., Step], workload: Workload) -> tuple[Step, float]:
    """The step, and the seconds until its first result."""
    net, x = workload.build()
    made: list[Step] = []
    time = seconds(lambda: (made.append(contender(workload, net, x)), made[0]()))
    return made[0], time


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", **some_of(list(WORKLOADS)))
    parser.add_argument("--peers", **some_of(list(PEERS)))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    print(f"{hardware()}, jax {jax.__version__}")

    contenders = {name: PEERS[name] for name in args.peers} | OURS
    rows, firsts = [], []
    for name in args.workloads:
        made = {key: compiled(each, WORKLOADS[name]) for key, each in contenders.items()}
        steps = {key: step for key, (step, _) in made.items()}
        first, *others = (np.concatenate([g.ravel() for g in step()]) for step in steps.values())
        difference = max(np.linalg.norm(g - first) for g in others) / np.linalg.norm(first)
        times = race(steps, args.rounds)
        gains = [min(times[peer] for peer in args.peers) / times[key] for key in OURS]
        rows.append([name, *(1e3 * t for t in times.values()), *gains, f"{difference:.0e}"])
        firsts.append([name, *(time for _, time in made.values())])
    means = [geometric_mean(row[i] for row in rows) for i in (-3, -2)]
    rows.append(["geometric mean", *[None] * len(contenders), *means, None])
    header = ["workload", *contenders, "gain", "gain, XLA only", "gradients differ"]
    print_table("A jitted training step, ms", header, rows)
    print_table("Tracing, compiling and the first step, s", ["workload", *contenders], firsts)


if __name__ == "__main__":
    main()
