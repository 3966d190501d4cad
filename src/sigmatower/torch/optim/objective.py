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
        self.residuals = evaluate(closure)
        counts = torch.tensor([r.numel() for r in self.residuals.values()], device=device)
        self.factors = [max(count, 1) ** -0.5 for count in ranks.sum(counts).tolist()]
        self.residual, self.loss = self._measure(self.residuals)

    def _measure(self, residuals: dict[Any, Tensor]) -> tuple[Tensor, float]:
        parts = zip(self.residuals, self.factors, strict=True)
        vector = torch.cat([residuals[key].detach().reshape(-1).double() * f for key, f in parts])
        return vector, float(self.ranks.sum(vector @ vector))

    def at(self, weights: Tensor) -> tuple[Tensor, float]:
        """The vector and the loss. What the closure draws from torch, it draws the same again."""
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
        return self._measure(residuals)

    def require_repeatable(self) -> None:
        difference = self.at(self.weights.read())[0] - self.residual
        if self.ranks.sum(difference @ difference) > 1e-4 * self.loss:
            raise _unrepeatable("values")

    def require_true_gradient(self, start: Tensor) -> None:
        """Raise if the loss is smooth here, and yet does not fall along autograd's gradient."""
        weights, gradient = self.weights, torch.zeros_like(start)
        weights.write(start)
        for r, factor in zip(self.residuals.values(), self.factors, strict=True):
            if r.requires_grad:
                gradient += weights.flatten(weights.backward(r, 2 * factor**2 * r.detach()))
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
