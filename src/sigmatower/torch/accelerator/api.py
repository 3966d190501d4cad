"""`accelerate`."""

import contextlib
from collections.abc import Iterator

from sigmatower.torch.accelerator.report import Report
from sigmatower.torch.accelerator.switching import switch


@contextlib.contextmanager
def accelerate(*, always: bool = False) -> Iterator[Report]:
    """Inside this block or decorated function, `torch.autograd.grad` runs on jets where that pays.

    The results are autograd's, to rounding. With `always`, jets run whatever they can, even where
    they are slower. The report says what ran where.

    >>> import torch
    >>> net = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    >>> with accelerate(always=True) as report:
    ...     x = torch.rand(100, 1, requires_grad=True)
    ...     (u_x,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    ...     u_x.square().mean().backward()
    >>> [entry.on_jets for entry in report.entries]
    [True]
    """
    report, before = switch.open(always)
    try:
        yield report
    finally:
        switch.close(before)
