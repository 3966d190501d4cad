"""The shapes on which autograd is hardest to beat: python -m benchmarks.shapes --help

Each race is a training step: the mean square of a result, and its gradient in the weights.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

import sigmatower as st
from benchmarks.architectures import Apply, Attention, build, mlp
from benchmarks.networks import nested_laplacian, sample
from benchmarks.timing import Call, hardware, print_table, race, seconds, some_of
from sigmatower.torch import derivatives, divergence, gradient, hessian, laplacian

Race = tuple[str, dict[str, Call]]


def step(operator: Callable[[Any, Tensor], Tensor], net: nn.Module, x: Tensor) -> Call:
    weights = list(net.parameters())
    return lambda: torch.autograd.grad(operator(net, x).square().mean(), weights, allow_unused=True)


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def spread(field: Tensor, x: Tensor) -> Tensor:
    return sum(slope(field[:, i], x)[:, i] for i in range(x.shape[1]))


def by_autograd(function: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    return lambda net, x: function(net, x.detach().requires_grad_())


NESTED = {
    gradient: by_autograd(lambda net, x: slope(net(x), x)),
    divergence: by_autograd(lambda net, x: spread(net(x), x)),
    laplacian: partial(nested_laplacian, power=1),
}


def pair(operator: Any, net: nn.Module, x: Tensor) -> dict[str, Call]:
    return {"nested": step(NESTED[operator], net, x), "ours": step(operator, net, x)}


def gradients() -> Iterator[Race]:
    for inputs in 2, 3, 6, 24, 200:
        yield f"gradient, {inputs} inputs", pair(gradient, mlp(inputs, 64), sample(4096, inputs))
    yield "gradient, 24 inputs, width 256", pair(gradient, mlp(24, 256), sample(1024, 24))


def small() -> Iterator[Race]:
    for operator in gradient, laplacian:
        yield f"{operator.__name__}, 32 × 3, 48 points", pair(operator, mlp(2, 32), sample(48, 2))

    net, x, (dt, dx), steps = mlp(2, 32), sample(48, 2), st.partials(2), itertools.count()

    def heat(net: nn.Module, x: Tensor) -> Tensor:
        return derivatives(net, x, [dt - (0.01 + 1e-7 * next(steps)) * dx**2])[0]

    def nested(net: nn.Module, x: Tensor) -> Tensor:
        u_t, u_x = slope(net(x), x).unbind(1)
        return u_t - (0.01 + 1e-7 * next(steps)) * slope(u_x, x)[:, 1]

    yield (
        "a new coefficient at each step, 48 points",
        {"nested": step(by_autograd(nested), net, x), "ours": step(heat, net, x)},
    )
    cell = nn.Sequential(nn.LSTMCell(2, 32), Apply(itemgetter(0)), nn.Linear(32, 1))
    yield "laplacian, an LSTM cell, 48 points", pair(laplacian, cell, x)


def flow() -> Iterator[Race]:
    def solved(operator: Any, net: nn.Module, z: Tensor) -> Tensor:
        """Twenty Euler steps of a continuous normalising flow."""
        z, change = z.detach().requires_grad_(), 0
        for _ in range(20):
            field, trace = operator(net, z)
            z, change = z + field / 20, change - trace / 20
        return change + z.square().sum(1)

    def nested(net: nn.Module, z: Tensor) -> tuple[Tensor, Tensor]:
        field = net(z)
        return field, spread(field, z)

    net, x = mlp(2, 64, outputs=2, depth=2), sample(512, 2)
    ours = partial(solved, lambda net, z: (net(z), divergence(net, z)))
    yield (
        "divergence in an ODE solver, 512 points",
        {"nested": step(partial(solved, nested), net, x), "ours": step(ours, net, x)},
    )


def tokens() -> Iterator[Race]:
    six = nn.Linear(2, 192), nn.Tanh(), nn.Unflatten(1, (6, 32)), Attention(32), nn.Flatten()
    x = sample(2048, 2)
    yield (
        "Laplacian, attention over 6 tokens",
        pair(laplacian, nn.Sequential(*six, nn.Linear(192, 1)), x),
    )
    yield "Laplacian, a small convolution", pair(laplacian, build("convolution"), x)


def nesting() -> Iterator[Race]:
    def nested_call(net: nn.Module, x: Tensor) -> Tensor:
        return divergence(lambda x: (1 + net(x) ** 2) * gradient(net, x), x)

    def by_hand(net: nn.Module, x: Tensor) -> Tensor:
        symbols = st.partials(x.shape[1])
        u, total, *slopes = derivatives(net, x, [1, sum(d**2 for d in symbols), *symbols])
        return (1 + u**2) * total + 2 * u * sum(s**2 for s in slopes)

    def nested(net: nn.Module, x: Tensor) -> Tensor:
        u = net(x)
        return spread((1 + u**2) * slope(u, x), x)

    for inputs, points in (2, 4096), (5, 2048), (3, 128):
        net, x = mlp(inputs, 64), sample(points, inputs)
        contenders = {"nested": by_autograd(nested), "ours": nested_call, "by hand": by_hand}
        steps = {name: step(operator, net, x) for name, operator in contenders.items()}
        yield f"div((1 + u²)∇u), {inputs} inputs, {points} points", steps


def directions() -> Iterator[Race]:
    def ours(net: nn.Module, x: Tensor) -> Tensor:
        symbols = st.partials(x.shape[1])
        along = [
            sum(c * d for c, d in zip(v, symbols, strict=True))
            for v in torch.randn(3, x.shape[1]).tolist()
        ]
        return derivatives(net, x, [sum(d**2 for d in along)])[0]

    def nested(net: nn.Module, x: Tensor) -> Tensor:
        first = slope(net(x), x)
        return sum(slope(first @ v, x) @ v for v in torch.randn(3, x.shape[1]))

    net, x = mlp(6, 64), sample(2048, 6)
    yield (
        "three new directions in 6 inputs at each step",
        {"nested": step(by_autograd(nested), net, x), "ours": step(ours, net, x)},
    )

    def moved(net: nn.Module, x: Tensor) -> Tensor:
        along = torch.randn(3, x.shape[1])
        return laplacian(lambda s: net(x + s @ along), torch.zeros(len(x), 3))

    net, x = mlp(100, 64), sample(512, 100)
    for name, form in ("an operator", ours), ("a step along them", moved):
        yield (
            f"the same in 100 inputs, as {name}",
            {"nested": step(by_autograd(nested), net, x), "ours": step(form, net, x)},
        )


def first_steps() -> None:
    cases = [
        ("Δ² in 48 inputs", 48, partial(laplacian, power=2)),
        ("Δ⁵ in 3 inputs", 3, partial(laplacian, power=5)),
        ("Δ in 700 inputs", 700, laplacian),
        ("a Hessian in 100 inputs", 100, hessian),
    ]
    rows = []
    for name, inputs, operator in cases:
        call, start = step(operator, mlp(inputs, 32), sample(64, inputs)), time.process_time()
        rows.append([name, seconds(call), time.process_time() - start, seconds(call)])
    print_table("The first step, in seconds", ["", "first", "its CPU time", "second"], rows)


RACES = {f.__name__: f for f in (gradients, small, flow, tokens, nesting, directions)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", **some_of([*RACES, "first"]))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(hardware())
    rows = []
    for part in (part for part in args.parts if part in RACES):
        for name, contenders in RACES[part]():
            times = race(contenders, args.rounds)
            by_hand = times["ours"] / times["by hand"] if "by hand" in times else None
            rows.append(
                [
                    name,
                    1e3 * times["nested"],
                    1e3 * times["ours"],
                    times["nested"] / times["ours"],
                    by_hand,
                ]
            )
    header = ["", "nested, ms", "sigmatower, ms", "gain", "over the expansion by hand"]
    print_table("A training step", header, rows)
    if "first" in args.parts:
        first_steps()


if __name__ == "__main__":
    main()
