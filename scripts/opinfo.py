"""Run torch's own samples of operations through `derivatives`: python scripts/opinfo.py [NAME...]

Each sample's tensors move along curves in a variable t, whose slope is a weight. The value, two
derivatives in t and the weight's gradient are compared with autograd's, or where autograd lacks
them or disagrees, with finite differences. The arguments are also passed by keyword. An operation
is counted by its worst sample:

- right: it agrees, or it refuses only to mix points, to draw Dirac terms or an undefined derivative
- refused: it raises an error that names the operation
- unclear: it raises any other error
- wrong: it returns another number
"""

import argparse
import collections
import contextlib
import functools
import inspect
import random
import re
import warnings
from unittest import mock

import torch
from torch.fx.operator_schemas import get_signature_for_torch_op
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import sigmatower as st
from sigmatower.backends.torch import aten, chains, launch, steps
from sigmatower.torch import derivatives

VERDICTS = "right", "refused", "unclear", "wrong"
#: The operations that torch can differentiate in float64.
OPERATIONS = {
    op.full_name: op
    for op in op_db
    if op.supports_autograd and torch.float64 in op.supported_dtypes("cpu")
}
#: One point; two points, each picked out in turn; the sample's first or last axis as the points.
LAYOUTS = "one", "looped", "first", "last"
MOST_ELEMENTS = 1500
STEP = 1e-3
(D,) = st.partials(1)


def is_real(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.layout == torch.strided


def curve(op, sample, layout, function=None):
    """(the sample as a function of the points t and the weight, the points)."""
    leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    moving = [i for i, x in enumerate(leaves) if is_real(x) and x.requires_grad]
    if not moving or max(leaves[i].numel() for i in moving) > MOST_ELEMENTS:
        return None
    shape, axis = leaves[moving[0]].shape, -(layout == "last")
    count = {"one": 1, "looped": 2}.get(layout) or (shape[axis] if len(shape) > -axis else 0)
    if count < 2 and layout != "one":
        return None
    generator = torch.Generator().manual_seed(0)
    slopes = {i: torch.randn(2, *leaves[i].shape, generator=generator).double() for i in moving}

    def moved(i, t, weight):
        x, (slope, bend) = leaves[i].detach(), slopes[i]
        if layout in ("first", "last"):
            if i != moving[0] and (x.ndim != len(shape) or x.shape[axis] != count):
                return x + (weight - 1) * slope  # a plain tensor that needs its gradient
            t = t.view(count, *[1] * (0 if axis else x.ndim - 1))
        return x + t * (weight * slope + t * bend)

    def at(t, weight):
        given = [moved(i, t, weight) if i in moving else x for i, x in enumerate(leaves)]
        args, kwargs = tree_unflatten(given, spec)
        torch.manual_seed(0)
        return [y for y in tree_leaves((function or op.op)(*args, **kwargs)) if is_real(y)]

    def net(t, weight):
        if layout != "looped":
            return at(t.view(()) if layout == "one" else t, weight)
        return [torch.stack(ys) for ys in zip(*(at(own, weight) for own in t[:, 0]), strict=True)]

    return net, torch.zeros(count, 1, dtype=torch.float64)


def flat(ys):
    return torch.cat([y.double().flatten() for y in ys])


def along(y, t, speeds=1):
    """The derivative of y as the points move at these speeds."""
    seed = torch.ones_like(y, requires_grad=True)
    grad = functools.partial(torch.autograd.grad, create_graph=True, materialize_grads=True)
    (pulled,) = grad(y + 0 * t.sum(), t, seed)
    return grad((pulled * speeds).sum(), seed)[0]


def with_gradient(orders, weight):
    """The orders, and the weight's gradient of a sum of their finite elements."""
    orders = torch.stack(orders)
    seeds = torch.randn(orders.shape, generator=torch.Generator().manual_seed(1)).double()
    loss = (orders * seeds).where(orders.isfinite(), 0).sum() + 0 * weight
    return orders, torch.autograd.grad(loss, weight)[0]


def by_autograd(net, t, weight):
    t = t.clone().requires_grad_()
    y = flat(net(t, weight))
    slope = along(y, t)
    return with_gradient([y, slope, along(slope, t)], weight)


def by_differences(net, t, weight):
    """The derivatives are NaN for an element that lies on a kink, and so has none."""

    def orders(w, h=STEP / 10):
        a, b, y, c, d = (flat(net(t + k * h, w)).detach() for k in range(-2, 3))
        slope, near, far = (a - 8 * b + 8 * c - d) / 12 / h, b + c - 2 * y, (a + d - 2 * y) / 4
        kink = (near - far).abs() > 0.1 * near.abs() + h**2
        found = torch.stack([slope, (4 * near - far) / 3 / h**2]).masked_fill(kink, torch.nan)
        return torch.cat([y[None], found])

    found = orders(weight)
    slope = (orders(weight + STEP) - orders(weight - STEP)) / (2 * STEP)
    return with_gradient([*(found + (weight - 1) * slope.nan_to_num(0, 0, 0))], weight)


def agree(got, want, tolerance, rough):
    """Wherever the reference is finite. The gradient is a sum, so it needs every order to be."""
    (a, gradient), (b, expected) = got, want
    finite = b.isfinite() & b[:1].isfinite()
    scale = 1 + b.where(finite, 0).abs().amax(1, keepdim=True)
    if not ((a - b).abs() <= tolerance * scale)[finite].all():
        return False
    if not finite.all() or not expected.isfinite():
        return torch.equal(a[0].isfinite(), b[0].isfinite())
    return bool((gradient - expected).abs() <= rough * (scale.sum() + expected.abs()))


def mixes_points(net, t, weight, tolerance):
    """Whether an element depends on several points, so that its speed has a variance."""
    speeds = 1 + torch.rand(t.shape, generator=torch.Generator().manual_seed(2)).double()
    t = t.clone().requires_grad_()

    def varies(slope):
        a, b, c = (slope(speeds**k) for k in range(3))
        return bool(((a * c - b * b).abs() > tolerance * (1 + b * b)).any())

    def difference(s, h=STEP**2):
        return (flat(net(t + h * s, weight)) - flat(net(t - h * s, weight))) / (2 * h)

    with contextlib.suppress(RuntimeError):
        if not varies(lambda s: along(flat(net(t, weight)), t, s)):
            return False
    return varies(difference)


def judged(op, sample, layout):
    """(a verdict, why), or None if the sample has nothing to differentiate."""
    weight = torch.ones((), dtype=torch.float64, requires_grad=True)
    try:
        net, t = curve(op, sample, layout)
        plain = net(t, weight)
        if not 0 < flat(plain).numel() <= 4 * MOST_ELEMENTS:
            return None
    except Exception:  # torch itself does not take it
        return None
    try:
        found = derivatives(lambda t: net(t, weight), t, [1, D, D**2], almost_everywhere=True)
        got = with_gradient([*map(flat, found)], weight)
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if layout != "one" and re.search("mixes|pairs each point", text):
            return None
        named = op.name.rpartition(".")[2].strip("_") in text
        ours = re.search("no rule|derivative|complex values|random numbers|points|eval", text)
        return "refused" if named and ours else "unclear", text
    if [(y.shape, y.dtype) for y in found[0]] != [(y.shape, y.dtype) for y in plain]:
        return "wrong", "another shape or dtype"
    exact = max(1e-7, *(10 * torch.finfo(y.dtype).eps for y in plain))
    if layout in ("first", "last") and mixes_points(net, t, weight, exact):
        return "wrong", "it mixes points"
    for reference, *tolerances in (by_autograd, exact, exact), (by_differences, 1e-4, 1e-2):
        with contextlib.suppress(RuntimeError):
            if agree(got, reference(net, t, weight), *tolerances):
                return "right", ""
    return "wrong", "another number"


def misread(op, sample):
    """Which keywords change the value, where torch takes them in place of positions."""
    weight, given = torch.ones((), dtype=torch.float64), 1 + len(sample.args)
    signatures = get_signature_for_torch_op(op.op) if inspect.isbuiltin(op.op) else None
    for names in dict.fromkeys(tuple(s.parameters)[:given] for s in signatures or ()):
        for kept in range(given if len(names) == given and "out" not in names else 0):

            def spelled(*args, names=names[kept:], kept=kept, **kwargs):
                named = reversed([*zip(names, args[kept:], strict=True)])
                return op.op(*args[:kept], **dict(named), **kwargs)

            net, t = curve(op, sample, "one", spelled)
            try:
                want = flat(net(t, weight))
            except (TypeError, RuntimeError):
                continue
            try:
                net = functools.partial(net, weight=weight)
                (got,) = derivatives(net, t, [1], almost_everywhere=True)
            except Exception as error:
                return "unclear", f"{names[kept:]}: {type(error).__name__}: {error}"
            if not torch.allclose(flat(got), want, 1e-5, 1e-6, equal_nan=True):
                return "wrong", f"another number with {names[kept:]}"
    return None


def samples_of(op, most):
    torch.manual_seed(0)
    found = list(op.sample_inputs("cpu", torch.float64, requires_grad=True))
    return random.Random(0).sample(found, min(most, len(found)))


def verdict(name, most=4):
    """The worst over this many samples, and why. An operation with no usable sample has none."""
    op, found = OPERATIONS[name], []
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        for sample in samples_of(op, most):
            for layout in LAYOUTS:
                if result := judged(op, sample, layout):
                    if (layout, result[0]) == ("one", "right"):
                        result = misread(op, sample) or result
                    found.append((result[0], f"{layout}: {result[1]}\n  {sample.summary()}"))
    return max(found, key=lambda result: VERDICTS.index(result[0]), default=None)


@contextlib.contextmanager
def uncompiled():
    """Run on torch's own kernels, as other devices do. It tests the same rules much sooner."""
    stepwise = mock.patch.object(chains, "run", steps.whole)
    with stepwise, mock.patch.object(launch, "on_cpu", aten.as_aten):
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("names", nargs="*", default=list(OPERATIONS))
    parser.add_argument("--samples", type=int, default=4, help="at most, for each operation")
    parser.add_argument("--uncompiled", action="store_true", help=uncompiled.__doc__)
    options = parser.parse_args()
    counts = collections.Counter()
    with uncompiled() if options.uncompiled else contextlib.nullcontext():
        for name in options.names:
            if result := verdict(name, options.samples):
                counts[result[0]] += 1
                print(name, *result[: 1 + (result[0] != "right")], flush=True)
    print(", ".join(f"{counts[kind]} {kind}" for kind in VERDICTS))


if __name__ == "__main__":
    main()
