"""Time each feature through each interface beside what a user would otherwise write.

python -m benchmarks.interfaces --help
"""

import argparse
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.special
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sigmatower as st
import sigmatower.torch as stt
from benchmarks.architectures import mlp
from benchmarks.peers import import_jax
from benchmarks.timing import Call, hardware, print_table, race, some_of
from sigmatower.torch.optim import weight_jacobian

#: (feature, size, our call, the alternative, its call)
Row = tuple[str, int, Call, str, Call]
SIZES = 777, 1_500_001
TANH = st.get_activation("tanh")
FUNCTIONS = st.sigmoid, st.relu, st.tanh_act, st.gelu, st.silu


def fourth_by_horner(t: Any) -> Any:
    """tanh⁗ from t = tanh z. It loses its digits in the tails."""
    return t * (16 + t * t * (24 * t * t - 40))


def nested(f: Callable[[Tensor], Tensor], z: Tensor, n: int) -> list[Tensor]:
    orders = [f(z := z.detach().requires_grad_())]
    for k in range(n):
        orders += torch.autograd.grad(orders[-1].sum(), z, create_graph=k < n - 1)
    return orders


def trained(f: Callable[[Tensor], Tensor], z: Tensor, *parameters: Tensor) -> Call:
    """Forward and backward."""
    z, seed = z.detach().requires_grad_(), torch.randn_like(f(z))
    return lambda: torch.autograd.grad(f(z), [z, *parameters], seed)


def plain_python() -> Iterator[Row]:
    def logistic(x: float) -> float:
        return 1 / (1 + math.exp(-x))

    def fourth(x: float) -> float:
        return fourth_by_horner(math.tanh(x))

    for name, ours, theirs in (
        ("sigmoid", st.sigmoid, logistic),
        ("tanh⁗", partial(TANH.fastpath, n=4), fourth),
    ):
        yield f"{name} of a number", 1, partial(ours, 0.3), "math", partial(theirs, 0.3)
        for size in (10, 100_001):
            z = np.random.randn(size).tolist()
            by_loop = partial(lambda f, z: [f(x) for x in z], theirs, z)
            yield f"{name} of a list", size, partial(ours, z), "math in a loop", by_loop


def numpy() -> Iterator[Row]:
    theirs = (
        scipy.special.expit,
        lambda z: np.maximum(z, 0),
        np.tanh,
        lambda z: z * scipy.special.ndtr(z),
        lambda z: z * scipy.special.expit(z),
    )
    for size in SIZES:
        z = np.random.randn(size)
        for ours, other in zip(FUNCTIONS, theirs, strict=True):
            yield ours.__name__, size, partial(ours, z), "NumPy, SciPy", partial(other, z)
        horner = partial(lambda z: fourth_by_horner(np.tanh(z)), z)
        yield "tanh⁗", size, partial(TANH.fastpath, z, 4), "Horner in tanh", horner


def tensors() -> Iterator[Row]:
    def swish(z: Tensor) -> Tensor:
        return z * torch.sigmoid(1.7 * z)

    custom = st.ActivationSpec.from_expression("swish17", lambda z: z * st.sigmoid(1.7 * z))
    theirs = torch.sigmoid, torch.relu, torch.tanh, F.gelu, F.silu
    for size in SIZES:
        z = torch.randn(size)
        for ours, other in zip(FUNCTIONS, theirs, strict=True):
            yield ours.__name__, size, partial(ours, z), "torch", partial(other, z)
            both = f"{ours.__name__}, with backward"
            yield both, size, trained(ours, z), "torch", trained(other, z)
        for name, call, other, n in (
            ("tower of tanh to 4", TANH.tower, torch.tanh, 4),
            ("mish‴", st.get_activation("mish").fastpath, F.mish, 3),
            ("from_expression, order 3", custom.fastpath, swish, 3),
        ):
            yield name, size, partial(call, z, n), "nested autograd", partial(nested, other, z, n)


def jax_arrays() -> Iterator[Row]:
    jax = import_jax()

    def waited(f: Callable[[Any], Any], z: Any) -> Call:
        return lambda: f(z).block_until_ready()

    fourth = jax.vmap(jax.grad(jax.grad(jax.grad(jax.grad(jax.numpy.tanh)))))
    gelu = partial(jax.nn.gelu, approximate=False)
    theirs = jax.nn.sigmoid, jax.nn.relu, jax.numpy.tanh, gelu, jax.nn.silu
    for size in SIZES:
        z = jax.numpy.asarray(np.random.randn(size), "float32")
        yield "silu, no jit", size, waited(st.silu, z), "jax.nn", waited(jax.nn.silu, z)
        for ours, other in zip(FUNCTIONS, theirs, strict=True):
            yield ours.__name__, size, waited(jax.jit(ours), z), "jax.nn", waited(jax.jit(other), z)
        ours = jax.jit(partial(TANH.fastpath, n=4))
        yield "tanh⁗", size, waited(ours, z), "nested jax.grad", waited(jax.jit(fourth), z)


def layers() -> Iterator[Row]:
    unit = stt.OMBU(37, 3, "tanh")
    curvature, band = (
        stt.OperatorBlock("laplacian", channels=37),
        stt.OperatorBlock("band", "sigmoid", 37),
    )
    layer = stt.cmbLinear(37, 37, "grad")

    def plain_curvature(z: Tensor) -> Tensor:
        square = (z + curvature.bias) ** 2
        return (square - 1) * torch.exp(-0.5 * square)

    def plain_band(z: Tensor) -> Tensor:
        centre, half = z + band.bias, band.width / 2
        return torch.sigmoid(centre + half) - torch.sigmoid(centre - half)

    def plain_layer(z: Tensor) -> Tensor:
        s = torch.sigmoid(layer.linear(z) + layer.block.bias)
        return s * (1 - s)

    for rows in (21, 40_001):
        z = torch.randn(rows, 37)
        for name, module, plain in (
            (
                "OMBU, K = 3",
                unit,
                lambda z: ((z[..., None] + unit.biases).tanh() * unit.signs).sum(-1),
            ),
            ("laplacian block", curvature, plain_curvature),
            ("band block", band, plain_band),
            ("cmbLinear", layer, plain_layer),
        ):
            ours, theirs = (trained(f, z, *module.parameters()) for f in (module, plain))
            yield f"{name}, with backward", z.numel(), ours, "torch", theirs


def networks() -> Iterator[Row]:
    hidden = [m for n in (3, 48, 48) for m in (nn.Linear(n, 48), nn.Tanh())]
    scalar, vector = (nn.Sequential(*hidden, nn.Linear(48, n)) for n in (1, 3))

    def slopes(u: Tensor, x: Tensor) -> Tensor:
        rows = [torch.autograd.grad(c.sum(), x, create_graph=True)[0] for c in u.unbind(1)]
        return torch.stack(rows, 1)

    def step(operator: Callable[..., Tensor], net: nn.Module, x: Tensor) -> Call:
        weights = list(net.parameters())
        return lambda: torch.autograd.grad(
            operator(net, x).square().mean(), weights, allow_unused=True
        )

    def first(net: nn.Module, x: Tensor) -> Tensor:
        return slopes(net(x), x)

    def second(net: nn.Module, x: Tensor) -> Tensor:
        return slopes(first(net, x)[:, 0], x)

    for points in (17, 5003):
        x = torch.rand(points, 3)
        for ours, net, theirs in (
            (stt.gradient, scalar, first),
            (stt.jacobian, vector, first),
            (stt.divergence, vector, lambda *a: first(*a).diagonal(0, 1, 2).sum(1)),
            (stt.hessian, scalar, second),
            (stt.laplacian, scalar, lambda *a: second(*a).diagonal(0, 1, 2).sum(1)),
        ):
            other = step(theirs, net, x.clone().requires_grad_())
            yield f"{ours.__name__}, a step", points, step(ours, net, x), "nested autograd", other


def residuals() -> Iterator[Row]:
    """Burgers' equation in separate x and t, through each way of asking for it."""
    net, (dx, dt) = mlp(2, 40), st.partials(2)
    weights = list(net.parameters())

    def field(x: Tensor, t: Tensor) -> Tensor:
        return net(torch.cat([x, t], 1))

    def by_autograd(x: Tensor, t: Tensor) -> Tensor:
        u_x, u_t = torch.autograd.grad((u := field(x, t)).sum(), (x, t), create_graph=True)
        return u_t + u * u_x - 0.01 * torch.autograd.grad(u_x.sum(), x, create_graph=True)[0]

    def by_tuple(x: Tensor, t: Tensor) -> Tensor:
        u, u_x, linear = stt.derivatives(
            field, (x.detach(), t.detach()), [1, dx, dt - 0.01 * dx**2]
        )
        return linear + u * u_x

    def by_nesting(x: Tensor, t: Tensor) -> Tensor:
        def flux(x: Tensor, t: Tensor) -> Tensor:
            u, u_x = stt.derivatives(field, (x, t), [1, dx])
            return torch.cat([u * u / 2 - 0.01 * u_x, u], 1)

        return stt.divergence(flux, (x.detach(), t.detach()))

    def step(residual: Callable[..., Tensor], xs: list[Tensor]) -> Call:
        return lambda: residual(*xs).square().mean().backward(inputs=weights)

    def accelerated(call: Call) -> Call:
        def twenty() -> None:
            with stt.accelerate():
                for _ in range(20):
                    call()

        return twenty

    for points in (61, 5003):
        xs = [torch.rand(points, 1, requires_grad=True) for _ in range(2)]
        plain = step(by_autograd, xs)
        yield "a tuple, a step", points, step(by_tuple, xs), "nested autograd", plain
        yield "a nested call, a step", points, step(by_nesting, xs), "nested autograd", plain
        twenty = partial(lambda call: [call() for _ in range(20)], plain)
        yield "accelerate, 20 steps", points, accelerated(plain), "nested autograd", twenty


def jacobians() -> Iterator[Row]:
    net = mlp(2, 20).double()
    weights = {name: weight.detach() for name, weight in net.named_parameters()}

    def at_a_point(weights: dict[str, Tensor], point: Tensor) -> Tensor:
        function = partial(torch.func.functional_call, net, weights)
        return torch.func.jacrev(torch.func.jacrev(function))(point)[0].trace()

    for points in (61, 2003):
        x = torch.rand(points, 2, dtype=torch.float64)
        ours = partial(weight_jacobian, partial(stt.laplacian, net, x), list(net.parameters()))
        theirs = partial(torch.vmap(torch.func.jacrev(at_a_point), (None, 0)), weights, x)
        yield "weight_jacobian of a Laplacian", points, ours, "vmap(jacrev)", theirs


def jax_networks() -> Iterator[Row]:
    jax = import_jax()
    from sigmatower.jax import laplacian

    shapes = [(3, 40), (40, 40), (40, 40), (40, 1)]
    weights = [jax.numpy.asarray(np.random.randn(*s) / s[0] ** 0.5, "float32") for s in shapes]

    def network(weights: Any, point: Any) -> Any:
        for weight in weights[:-1]:
            point = jax.numpy.tanh(point @ weight)
        return (point @ weights[-1])[0]

    def nested_hessian(f: Any, x: Any) -> Any:
        return jax.vmap(lambda point: jax.hessian(f)(point).trace())(x)

    def step(operator: Any, x: Any) -> Call:
        slopes = jax.jit(jax.grad(lambda w, x: (operator(partial(network, w), x) ** 2).mean()))
        return lambda: jax.block_until_ready(slopes(weights, x))

    for points in (61, 5003):
        x = jax.numpy.asarray(np.random.rand(points, 3), "float32")
        yield (
            "laplacian, a step",
            points,
            step(laplacian, x),
            "jax.hessian",
            step(nested_hessian, x),
        )


def deepxde() -> Iterator[Row]:
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde

    def step(points: int, ours: bool) -> Call:
        net, (dx, dt) = dde.nn.FNN([2, 50, 50, 50, 50, 1], "tanh", "Glorot normal"), st.partials(2)

        def burgers(x: Tensor, y: Tensor) -> Tensor:
            if ours:
                u, u_x, linear = stt.derivatives(net, x, [1, dx, dt - 0.01 * dx**2])
                return linear + u * u_x
            u_x, u_t = dde.grad.jacobian(y, x, j=0), dde.grad.jacobian(y, x, j=1)
            return u_t + y * u_x - 0.01 * dde.grad.hessian(y, x, i=0, j=0)

        domain = dde.geometry.Rectangle([-1, 0], [1, 1])
        model = dde.Model(dde.data.PDE(domain, burgers, [], num_domain=points), net)
        model.compile("adam", lr=1e-3, verbose=0)
        return lambda: model.train_step(model.data.train_x, None, None)

    for points in (254, 4094):
        yield "Burgers, an Adam step", points, step(points, True), "dde.grad", step(points, False)


def command_line() -> Iterator[Row]:
    def python(*arguments: str) -> Call:
        return partial(subprocess.check_output, [sys.executable, *arguments])

    script = (
        "import mpmath, sys; [print(mpmath.diff(mpmath.tanh, float(z), 4)) for z in sys.argv[1:]]"
    )
    for size in (1, 3001):
        z = [str(x) for x in np.random.rand(size)]
        ours = python("-m", "sigmatower", "eval", "tanh", *z, "--order", "4")
        yield "eval tanh --order 4", size, ours, "an mpmath script", python("-c", script, *z)


PARTS = {
    "python": plain_python,
    "numpy": numpy,
    "torch": tensors,
    "jax": jax_arrays,
    "layers": layers,
    "networks": networks,
    "residuals": residuals,
    "jacobians": jacobians,
    "jax-networks": jax_networks,
    "deepxde": deepxde,
    "command": command_line,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", **some_of(list(PARTS)))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(hardware())
    for part in args.parts:
        rows = []
        for feature, size, ours, name, theirs in PARTS[part]():
            mine, other = race({"ours": ours, name: theirs}, args.rounds).values()
            rows.append([feature, size, 1e6 * mine, name, 1e6 * other, other / mine])
        print_table(part, ["feature", "size", "µs", "alternative", "its µs", "gain"], rows)


if __name__ == "__main__":
    main()
