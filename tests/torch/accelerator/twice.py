"""Run a program with and without `accelerate`, and compare all that it returns."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from sigmatower.torch import accelerate


def mlp(inputs=2, outputs=1, activation=nn.Tanh, width=8):
    sizes = [inputs, width, width]
    layers = [m for a in sizes[:2] for m in (nn.Linear(a, width), activation())]
    return nn.Sequential(*layers, nn.Linear(width, outputs)).double()


def points(*shape):
    return torch.rand(shape or (12, 2), dtype=torch.float64, requires_grad=True)


def d(u, x, **options):
    options = {"grad_outputs": torch.ones_like(u), "create_graph": True} | options
    return torch.autograd.grad(u, x, **options)[0]


def trained(loss, *holders):
    """The loss, and its gradients in these modules and tensors."""
    loss.backward()
    tensors = [t for h in holders for t in (h.parameters() if isinstance(h, nn.Module) else [h])]
    return loss, [t.grad for t in tensors]


def twice(program, always=True, tolerance=1e-10, seed=0):
    """The report of the accelerated run."""
    torch.manual_seed(seed)
    expected = tree_leaves([program(), torch.rand(2)])
    torch.manual_seed(seed)
    with accelerate(always=always) as report:
        found = tree_leaves([program(), torch.rand(2)])
    assert len(found) == len(expected)
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        if isinstance(b, torch.Tensor):
            assert a is not None, f"result {i} is None\n{report}"
            message = lambda text, i=i: f"result {i}: {text}\n{report}"  # noqa: E731
            torch.testing.assert_close(a.data, b.data, rtol=tolerance, atol=tolerance, msg=message)
            assert type(a) is type(b)
        elif isinstance(b, float):
            assert abs(a - b) <= tolerance * (1 + abs(b))
        else:
            assert a is b or (type(a) is type(b) and a == b), f"result {i}\n{report}"
    return report


def outcomes(report, on_jets):
    return sorted({entry.detail for entry in report.entries if entry.on_jets == on_jets})
