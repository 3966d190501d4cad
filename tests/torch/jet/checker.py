"""One check for every rule: all derivatives through some order, and their weight gradients.

The reference is float64 autograd, applied to itself again and again. Where torch's own higher
derivatives are wrong or missing, pass the same function in elementary operations as `reference`.
"""

import inspect

import mpmath
import pytest
import torch
from torch import nn

import sigmatower as st
from sigmatower.torch import derivatives

POINTS = 5


def points(n=POINTS, columns=2, low=-1.0, high=1.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return low + (high - low) * torch.rand(n, columns, generator=generator, dtype=torch.float64)


def operators(columns, order):
    """∂₀, and each power of a mixed direction: few channels, and every kind of product."""
    symbols = st.partials(columns)
    mixed = sum(c * d for c, d in zip(_direction(columns), symbols, strict=True))
    return [mixed**k for k in range(order + 1)] + [symbols[0]]


def _direction(columns):
    return [(-0.75) ** d for d in range(columns)]


def along(y, x, direction):
    """The derivative of y when every point moves in `direction`, by reverse mode twice."""
    if not y.requires_grad:
        return torch.zeros_like(y)
    seed = torch.ones_like(y, requires_grad=True)
    (pulled,) = torch.autograd.grad(y, x, seed, create_graph=True, materialize_grads=True)
    if not pulled.requires_grad:
        return torch.zeros_like(y)
    moved = (pulled * x.new_tensor(direction)).sum()
    return torch.autograd.grad(moved, seed, create_graph=True, materialize_grads=True)[0]


def nested(net, x, order):
    """What `operators` gives, by autograd."""
    if order == 0:
        return [net(x.clone())]
    lower = nested(net, x, order - 1)
    return [*lower, along(lower[-1], x, _direction(x.shape[1]))]


def check(net, x=None, *, order=4, reference=None, weights=(), tolerance=1e-9, **options):
    """`net` maps points to one tensor. `options` go to `derivatives`.

    Gradients are compared in x, in `weights`, and in the parameters of a module.
    """
    x = (points() if x is None else x).clone().requires_grad_()
    leaves = [x, *weights, *(net.parameters() if isinstance(net, nn.Module) else ())]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    got = derivatives(net, x, operators(x.shape[1], order), **options)
    # The second call repeats the outcomes of the first, and asks few rules.
    again = derivatives(net, x, operators(x.shape[1], order), **options)
    torch.testing.assert_close(again, got, rtol=0, atol=0, equal_nan=True)
    want = nested(reference or net, x, order)
    want.append(along(want[0], x, [1.0] + [0.0] * (x.shape[1] - 1)))
    for k, (a, b) in enumerate(zip(got, want, strict=True)):
        assert_close(a, b, tolerance, f"order {k}" if k <= order else "∂₀")
    pairs = zip(_gradients(got, leaves), _gradients(want, leaves), strict=True)
    for i, (a, b) in enumerate(pairs):
        assert_close(a, b, tolerance, f"the gradient in weight {i}" if i else "the gradient in x")


def check_tower(function, exact, at, order=4, dtype=torch.float64, tolerance=1e-11, **options):
    """An elementwise function against mpmath, each order within `tolerance` of its own size.

    Order + 1 is reached by backpropagation.
    """
    x = torch.tensor(at, dtype=dtype)[:, None].requires_grad_()
    (d,) = st.partials(1)
    got = derivatives(function, x, [d**k for k in range(order + 1)], **options)
    got = torch.cat([*got, *torch.autograd.grad(got[-1].sum(), x)], 1)
    with mpmath.workdps(40):
        want = [[float(v) for v in mpmath.diffs(exact, z, order + 1)] for z in x[:, 0].tolist()]
    want = torch.tensor(want, dtype=torch.float64)
    floor = max(torch.finfo(dtype).tiny, 1e-38)
    torch.testing.assert_close(got.double(), want, rtol=tolerance, atol=floor)


def each(*functions):
    """Run a test on each `function`, named by its line of source."""

    def name(function):
        if getattr(function, "__name__", "") != "<lambda>":
            return getattr(function, "__name__", None) or repr(function)
        line = inspect.getsource(function).partition("lambda")[2].splitlines()[0]
        return line.partition(":")[2].strip(" ,")

    return pytest.mark.parametrize("function", functions, ids=name)


def bent(x):
    """Within (-1, 1), with every derivative, so that no term of the chain rule is zero."""
    return 0.9 * torch.sin(x + 0.5 * x * x)


def _gradients(results, leaves):
    generator = torch.Generator().manual_seed(1)
    loss = 0 * leaves[0].sum()
    for result in results:
        loss = loss + (result * torch.randn(result.shape, generator=generator).to(result)).sum()
    return torch.autograd.grad(loss, leaves, materialize_grads=True)


def assert_close(got, want, tolerance=1e-9, what="result"):
    """Within `tolerance` of the largest expected entry, or of 1."""
    scale = max(1.0, want.detach().abs().max().item()) if want.numel() else 1.0
    torch.testing.assert_close(
        got, want, rtol=0, atol=tolerance * scale, msg=lambda text: f"{what}: {text}"
    )
