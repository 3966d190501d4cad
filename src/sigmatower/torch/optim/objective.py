"""The loss of one step, as a function of the weights."""

from typing import Any

import torch
from torch import Tensor

from sigmatower.torch.optim.ranks import Ranks
from sigmatower.torch.optim.residuals import Closure, Weights, evaluate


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
        residuals = evaluate(self._closure)
        if _shapes(residuals) != _shapes(self.residuals):
            raise _unrepeatable("shapes")
        return self._measure(residuals)

    def require_repeatable(self) -> None:
        difference = self.at(self.weights.read())[0] - self.residual
        if self.ranks.sum(difference @ difference) > 1e-4 * self.loss:
            raise _unrepeatable("values")


def _shapes(residuals: dict[Any, Tensor]) -> dict[Any, torch.Size]:
    return {key: residual.shape for key, residual in residuals.items()}


def _unrepeatable(what: str) -> RuntimeError:
    return RuntimeError(
        f"the closure returned other {what} when it was called again. A step calls it several "
        "times, and needs the same points each time, so choose them outside the closure"
    )
