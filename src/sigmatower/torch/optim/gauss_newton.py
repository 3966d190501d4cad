"""The optimiser: Levenberg-Marquardt, with each step corrected for the residuals' curvature.

At small damping the loss is a narrow, curved valley, and a straight step climbs its wall. Making
and factorising JᵀJ costs far more than a forward pass, so each factor is used several times to
bring the step back to the floor. Anderson's mixing of the corrections makes them converge.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sigmatower.torch.optim.objective import Objective
from sigmatower.torch.optim.ranks import Ranks
from sigmatower.torch.optim.residuals import Closure, Weights
from sigmatower.torch.optim.systems import System, linearise

# Dampings are relative to the trace of JᵀJ, so the residuals' units do not matter.
_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 0.1, 1e-30, 1e16
# Below this damping, the rounding of an unrotated JᵀJ would show.
_ROTATED = 1e-14
_MOST_TRIALS = 16
# The corrections end when the next would add less than this share to the fall of the loss.
_SETTLED = 0.01


class _Found(NamedTuple):
    loss: float
    weights: Tensor
    #: By how much the damping may fall.
    ease: float


def _search(objective: Objective, system: System, start: Tensor) -> _Found:
    """The best weights that one factor leads to."""
    ranks = objective.ranks
    step = system.correction(objective.residual.new_zeros(system.size), objective.residual)[0]
    best, misses, steps, defects = _Found(math.inf, start, 3), 0, [], []
    for trial in range(_MOST_TRIALS):
        weights = ranks.agree((start + system.in_weights(step)).to(start.dtype))
        residual, loss = objective.at(weights)
        if loss < best.loss:
            best = best._replace(loss=loss, weights=weights)
        elif (misses := misses + 1) > 1 or not math.isfinite(loss):
            break
        correction, defect = system.correction(step, residual)
        left, gained = float(ranks.agree(defect @ defect)), objective.loss - best.loss
        if not math.isfinite(left):
            break
        if left < _SETTLED * gained:
            if trial == 0:  # the straighter the valley, the longer the next step may be
                return best._replace(ease=3 * max(left / (_SETTLED * gained), 1e-10) ** -0.25)
            break
        step = step + correction
        steps.append(step)
        defects.append(defect)
        if trial:
            mixture = defect @ torch.linalg.pinv(torch.stack(defects).diff(dim=0))
            step = step - mixture @ torch.stack(steps).diff(dim=0)
    return best


class GaussNewton(torch.optim.Optimizer):
    """Minimises the sum of the mean squares of some residuals, with nothing to tune.

    A step holds a dense matrix whose order is the smaller of the weights and the residuals'
    elements, so it suits networks of up to several thousand weights. Its matrices stay within
    `max_memory` bytes. If `torch.distributed` is initialised, the ranks of `process_group`, by
    default all of them, take each step together, each on its own points.

    >>> line = torch.nn.Linear(1, 1)
    >>> x = torch.tensor([[0.0], [1.0], [2.0]])
    >>> optimiser = GaussNewton(line.parameters())
    >>> for _ in range(5):
    ...     loss = optimiser.step(lambda: line(x) - (3 * x + 1))
    >>> round(line.weight.item(), 4), round(line.bias.item(), 4)
    (3.0, 1.0)
    """

    _process_group: "dist.ProcessGroup | None" = None  # a copy or a pickle cannot hold one

    def __init__(
        self,
        params: ParamsT,
        *,
        max_memory: float = 4 * 2**30,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not max_memory > 0:
            raise ValueError(f"max_memory must be a positive number of bytes, got {max_memory}")
        super().__init__(params, {"max_memory": max_memory})
        self._process_group = process_group

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Tensor:  # type: ignore[override]
        """Lower the loss if a step can, and return the loss from before the step.

        `closure()` returns a residual tensor, or a list or dict of them. It is called several
        times, and must use the same points each time. If anything is raised, the weights are left
        as they were.
        """
        params = [p for group in self.param_groups for p in group["params"]]
        weights, ranks = Weights(params), Ranks(self._process_group)
        start = ranks.agree(weights.read())
        try:
            weights.write(start)
            objective = Objective(closure, weights, ranks)
            found, state = self._descend(objective, start, self.state.get(params[0], {}))
            weights.write(found)
        except BaseException:
            weights.write(start)
            raise
        self.state[params[0]] = state
        torch.autograd.graph.increment_version(weights.params)
        return start.new_tensor(objective.loss)

    def _descend(
        self, objective: Objective, start: Tensor, state: dict[str, Any]
    ) -> tuple[Tensor, dict[str, Any]]:
        """The next weights, and the next state."""
        if not math.isfinite(objective.loss):
            names = [key for key, r in objective.residuals.items() if not r.isfinite().all()]
            where = f"residual {names[0]!r}" if names else "the loss"
            raise FloatingPointError(f"{where} is NaN or infinite at the current weights")
        first = damping = state.get("damping", _FIRST_DAMPING)
        system = linearise(objective, self.param_groups[0]["max_memory"], damping < _ROTATED)
        scale = float(system.gram.trace())
        if not math.isfinite(scale):
            raise FloatingPointError(
                "a residual's derivative in the weights is NaN or infinite at the current weights, "
                "as that of sqrt or a norm is at zero"
            )
        if not state:
            objective.require_repeatable()
        growth = 4.0
        while scale and objective.loss and damping < _MOST_DAMPING:
            if objective.ranks.decide(system.factorise(damping * scale), start.device):
                found = _search(objective, system, start)
                if found.loss < objective.loss:
                    return found.weights, {"damping": max(damping / found.ease, _LEAST_DAMPING)}
            damping, growth = damping * growth, growth * 1.25
        objective.require_true_gradient(start)
        # These points have nothing more to give, which says nothing about the next ones.
        return start, {"damping": min(first, _FIRST_DAMPING)}
