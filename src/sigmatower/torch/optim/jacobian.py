"""The Jacobian of some residuals with respect to the weights.

It is held transposed, with a line for each weight, because the kernels' lanes run across points.
"""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from sigmatower.kernels.chain import Chain
from sigmatower.torch.optim.assembly import assemble
from sigmatower.torch.optim.attribution import Share, attribute, confirm, guess, random_seed
from sigmatower.torch.optim.residuals import Closure, Weights, evaluate, norm
from sigmatower.torch.optim.sites import find_sites

_log = logging.getLogger("sigmatower")
# The chains whose kernels have passed the check against Jᵀv, which costs half of what J does.
_checked: WeakSet[Chain] = WeakSet()


def weight_jacobian(closure: Closure, params: Iterable[Tensor]) -> Tensor:
    """The derivative of every residual that `closure()` returns with respect to every weight.

    The rows are the residuals' elements, flattened and in order, with no scaling. The columns are
    the elements of those `params` that require a gradient, in the same way.

    >>> line = torch.nn.Linear(1, 1)
    >>> weight_jacobian(lambda: line(torch.tensor([[2.0], [3.0]])), line.parameters()).round()
    tensor([[2., 1.],
            [3., 1.]])
    """
    weights, residuals = Weights(params), evaluate(closure)
    jacobian = Jacobian(residuals, weights, [1.0] * len(residuals))
    return jacobian.transposed(range(jacobian.rows)).T


class Jacobian:
    """Of the residuals laid end to end, each times its factor."""

    def __init__(
        self, residuals: Mapping[Any, Tensor], weights: Weights, factors: Sequence[float]
    ) -> None:
        edges = [0, *itertools.accumulate(r.numel() for r in residuals.values())]
        self.weights, self.rows = weights, edges[-1]
        self._parts = {
            range(*ends): _Part(name, residual, weights, factor)
            for (name, residual), factor, ends in zip(
                residuals.items(), factors, itertools.pairwise(edges), strict=True
            )
            if residual.numel() and weights.reach(residual)
        }
        if self.rows and not self._parts:
            raise ValueError(
                "no residual depends on the parameters; the closure must run the network, with no "
                "detach() or no_grad() around it"
            )

    @torch.no_grad()
    def transposed(self, rows: range) -> Tensor:
        """These rows of J, as columns."""
        pitch = (-(-len(rows) // 8) | 1) * 8  # whole cache lines, spread over the cache's sets
        out = self.weights.empty((self.weights.count, pitch), self.weights.dtype)[:, : len(rows)]
        if sum(map(len, self._parts)) < self.rows:  # some residual has no weights in it
            out.zero_()
        pieces = []
        for span, part in self._parts.items():
            start, stop = max(rows.start, span.start), min(rows.stop, span.stop)
            if start < stop:
                block = out[:, start - rows.start : stop - rows.start]
                pieces.append((part, block, slice(start - span.start, stop - span.start)))

        @functools.cache
        def floor() -> float:
            """What cancels to rounding, as a periodic pair can, is judged beside the others."""
            norms = (norm(part.expected(own)) for part, _, own in pieces)
            return 1e-2 * sum(filter(math.isfinite, norms))

        for part, block, own in pieces:
            part.fill(block, own, floor)
        return out


class _Part:
    """One residual, and the routes to its Jacobian."""

    def __init__(self, name: Any, residual: Tensor, weights: Weights, factor: float) -> None:
        self.name, self.residual, self.weights, self.factor = name, residual, weights, factor
        self.seed = random_seed(residual)
        eps = max(torch.finfo(x.dtype).eps for x in (residual, *weights.params))
        self._tolerance: float = eps**0.6
        self._sites, self._others = find_sites(residual, weights.params)
        self._guess = None if self._others else guess(residual, self._sites)
        self._chains = [site.whole_chain for site in self._sites if site.whole_chain]
        self._trusted = (
            self._guess is not None
            and sum(chain in _checked for chain in self._chains) == len(self._sites)
            and confirm(residual, self._guess, self.seed, self._tolerance)
        )

    @functools.cached_property
    def _shares(self) -> list[Share] | None:
        return attribute(self.residual, self._sites)

    def gradient(self, seed: Tensor) -> Tensor:
        seed = (self.factor * seed).to(self.residual.dtype).view(self.residual.shape)
        return self.weights.flatten(self.weights.backward(self.residual, seed))

    def expected(self, rows: slice) -> Tensor:
        """Jᵀv from an ordinary backward pass, for a v that is random in these rows."""
        v = torch.zeros_like(self.seed)
        v[rows] = self.seed[rows] - 1.5
        return self.gradient(v)

    def fill(self, out: Tensor, rows: slice, floor: Callable[[], float]) -> None:
        """By the quickest route that gives the expected Jᵀv."""
        if self._guess is not None:
            assemble(self._guess, self.factor, self.weights, out, rows.start)
        if self._trusted:
            return
        expected, v = self.expected(rows), (self.seed[rows] - 1.5).to(out.dtype)
        size = norm(expected)
        if not math.isfinite(size) and not expected.isfinite().all():
            out.zero_()[~expected.isfinite()] = math.nan
            return

        def misfit() -> float:
            return norm(out @ v - expected) / self._tolerance

        if self._guess is not None:
            if misfit() <= size:
                _checked.update(self._chains)
                return
            self._guess = None
        for fast, slow in (self._shares, self._others), ([], self.weights.params):
            # A column costs about two rows.
            if fast is not None and 2 * sum(p.numel() for p in slow) < out.shape[1] + (not slow):
                assemble(fast, self.factor, self.weights, out, rows.start)
                filled = not slow or self._columns(slow, out, rows)
                if filled and ((found := misfit()) <= size or found <= size + floor()):
                    return
        _log.info("residual %r takes a backward pass for each of %d rows", self.name, out.shape[1])
        for column, row in enumerate(range(rows.start, rows.stop)):
            out[:, column] = self.gradient(_unit(self.seed, row))

    @torch.enable_grad()
    def _columns(self, params: Sequence[Tensor], out: Tensor, rows: slice) -> bool:
        """Jᵀv is linear in v, so differentiating one of its elements gives a column of J."""
        count = sum(p.numel() for p in params)
        _log.info("residual %r takes a backward pass for each of %d weights", self.name, count)
        v = torch.zeros_like(self.residual, requires_grad=True)
        try:
            sums = torch.autograd.grad(
                self.residual, params, v, create_graph=True, allow_unused=True
            )
            for p, total in zip(params, sums, strict=True):
                if total is not None and total.requires_grad:
                    for line, element in zip(
                        out[self.weights.places[p]], total.reshape(-1), strict=True
                    ):
                        (column,) = torch.autograd.grad(element, v, retain_graph=True)
                        line.copy_(self.factor * column.reshape(-1)[rows])
        except RuntimeError:  # some operation has no second derivative
            return False
        return True


def _unit(like: Tensor, index: int) -> Tensor:
    unit = torch.zeros_like(like)
    unit[index] = 1
    return unit
