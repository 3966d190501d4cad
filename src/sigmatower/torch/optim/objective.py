"""The loss of one step, as a function of the weights."""

import math
from typing import Any

import torch
from torch import Tensor

from sigmatower.torch.optim.ranks import Ranks
from sigmatower.torch.optim.residuals import Closure, Weights, evaluate, norm


class Objective:
    """A closure's residuals as one float64 vector, scaled so that its square is the loss.

    A mean is over the elements of all the ranks. The attributes are for the weights at the start.
    """

    def __init__(self, closure: Closure | None, weights: Weights, ranks: Ranks) -> None:
        self._closure, self.weights, self.ranks = closure, weights, ranks
        self._generators: list[tuple[Any, Tensor]] = [(torch.set_rng_state, torch.get_rng_state())]
        if (device := weights.device).type != "cpu":
            module = torch.get_device_module(device)
            self._generators.append(
                (lambda state: module.set_rng_state(state, device), module.get_rng_state(device))
            )
        self._start, self.residuals = weights.read(), evaluate(closure)
        counts = torch.tensor([r.numel() for r in self.residuals.values()], device=device)
        self.factors = [max(count, 1) ** -0.5 for count in ranks.sum(counts).tolist()]
        self.residual, self.loss = self._measure(self.residuals)

    def _vector(self, residuals: dict[Any, Tensor]) -> Tensor:
        parts = zip(self.residuals, self.factors, strict=True)
        return torch.cat([residuals[key].reshape(-1).double() * f for key, f in parts])

    def _measure(self, residuals: dict[Any, Tensor]) -> tuple[Tensor, float]:
        vector = self._vector(residuals).detach()
        return vector, float(self.ranks.sum(vector @ vector))

    def _evaluate(self, weights: Tensor) -> dict[Any, Tensor]:
        """What the closure draws from torch, it draws the same again."""
        self.weights.write(weights)
        for restore, state in self._generators:
            restore(state)
        try:
            residuals = evaluate(self._closure)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            # A trial outside the closure's domain is like one that gives NaN.
            residuals = {key: torch.full_like(r, math.nan) for key, r in self.residuals.items()}
        if _shapes(residuals) != _shapes(self.residuals):
            raise _unrepeatable("shapes")
        return residuals

    def at(self, weights: Tensor) -> tuple[Tensor, float]:
        """The vector and the loss."""
        return self._measure(self._evaluate(weights))

    def gradient(self, seed: Tensor) -> Tensor:
        """Jᵀ·seed, from a new graph: a later call may have overwritten what the first one saved."""
        with torch.enable_grad():
            product = self._vector(self._evaluate(self._start)) @ seed
        if not product.requires_grad:
            return seed.new_zeros(self.weights.count)
        return self.weights.flatten(self.weights.backward(product, seed.new_ones(()))).double()

    def require_repeatable(self) -> None:
        difference = self.at(self._start)[0] - self.residual
        if self.ranks.sum(difference @ difference) > 1e-4 * self.loss:
            raise _unrepeatable("values")

    def require_true_gradient(self) -> None:
        """Raise if the loss is smooth here, and yet does not fall along autograd's gradient."""
        weights, start, gradient = self.weights, self._start, self.gradient(2 * self.residual)
        eps = max(torch.finfo(x.dtype).eps for x in (*self.residuals.values(), *weights.params))
        slope, length = norm(self.ranks.sum(gradient)), eps**0.5 * (1 + norm(start))
        if 1000 * eps * self.loss < (fall := slope * length) < math.inf:
            down, up = (
                self.at(start + s * length / slope * gradient)[1] - self.loss for s in (-1, 1)
            )
            if abs(down + up) < 0.1 * fall and down > -0.1 * fall:
                raise RuntimeError(
                    "no step lowers the loss, because it does not follow its own gradient. The "
                    "closure must compute the residuals afresh, and must not use a detached value "
                    "that depends on the weights; compute such a value before the step"
                )


def _shapes(residuals: dict[Any, Tensor]) -> dict[Any, torch.Size]:
    return {key: residual.shape for key, residual in residuals.items()}


def _unrepeatable(what: str) -> RuntimeError:
    return RuntimeError(
        f"the closure returned other {what} when it was called again. A step calls it several "
        "times, and needs the same points each time. Choose them outside the closure, and use "
        "torch.where in place of a mask that depends on the weights"
    )
