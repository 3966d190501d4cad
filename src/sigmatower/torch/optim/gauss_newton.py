"""The optimiser: Levenberg-Marquardt, with each step corrected for the residuals' curvature.

At small damping the loss is a narrow, curved valley, and a straight step climbs its wall. Making
and factorising JᵀJ costs far more than a forward pass, so each factor is used several times to
bring the step back to the floor. Anderson's mixing of the corrections makes them converge.
"""

import copy
import itertools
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
from sigmatower.torch.precision import double_device

# Dampings are relative to the trace of JᵀJ, so the residuals' units do not matter.
_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 0.1, 1e-30, 1e16
# Below this damping, the rounding of an unrotated JᵀJ would show.
_ROTATED = 1e-14
# After a step with the usual number of trials the damping is divided by `_EASE`; after one with
# fewer, by more.
_USUAL_TRIALS, _MOST_TRIALS, _EASE = 6, 16, 4
# The corrections end when the next would add less than this share to the fall of the loss.
_SETTLED = 0.3
# J is out of date by the end of a step, so a whole correction tends to overshoot.
_RELAXATION = 0.7
# A coefficient whose own unit is within this factor of 1 needs none.
_ORDINARY = 30


class _State(NamedTuple):
    #: None before the first step.
    damping: float | None
    scales: Tensor
    #: Fixed at the first step, from the user's own guesses.
    units: Tensor


class _Found(NamedTuple):
    loss: float
    weights: Tensor
    #: By how much the damping may fall.
    ease: float
    #: Whether the straight step needed a correction.
    curved: bool


def _search(objective: Objective, system: System, start: Tensor) -> _Found:
    """The best weights that one factor leads to."""
    ranks = objective.ranks
    step = system.correction(objective.residual.new_zeros(system.size), objective.residual)[0]
    best, misses, steps, defects = _Found(math.inf, start, 1.5, True), 0, [], []
    for trial in range(1, _MOST_TRIALS + 1):
        weights = ranks.agree((start + system.in_weights(step)).to(start.dtype))
        residual, loss = objective.at(weights)
        if loss < best.loss:
            best = best._replace(loss=loss, weights=weights)
        elif (misses := misses + 1) > 2 or not math.isfinite(loss):
            break
        correction, defect = system.correction(step, residual)
        left, gained = float(ranks.agree(defect @ defect)), objective.loss - best.loss
        if not math.isfinite(left):
            break
        if left < _SETTLED * gained:
            ease = _EASE * 2 ** (1 - trial / _USUAL_TRIALS)
            if trial == 1:  # the straighter the valley, the longer the next step may be
                ease *= max(left / (_SETTLED * gained), 1e-10) ** -0.25
            return best._replace(ease=ease, curved=trial > 1)
        step = step + _RELAXATION * correction
        steps.append(step)
        defects.append(defect)
        if trial > 1:
            mixture = defect @ torch.linalg.pinv(torch.stack(defects).diff(dim=0))
            step = step - mixture @ torch.stack(steps).diff(dim=0)
    return best


def _is_matrix(p: Tensor) -> bool:
    return p.ndim > 1 and p.numel() > 1


def _units(sensitivities: Tensor, weights: Weights, values: Tensor) -> Tensor:
    """1, except for a coefficient such as a modulus in pascals, which would otherwise never move.

    Its value and the length of its column of J must both point to another unit. A layer's matrix
    and the bias after it get none, since what starts tiny there must be free to grow.
    """
    lengths, sizes = sensitivities.sqrt(), values.double().abs()
    effects = lengths * sizes
    balanced = effects.where(effects > 0, math.nan).nanmedian() / lengths
    units = sizes.clamp(balanced.clamp(max=1), balanced.clamp(min=1))
    loose = weights.flatten(
        torch.full_like(p, not (_is_matrix(p) or (_is_matrix(last) and p.shape == last.shape[:1])))
        for last, p in itertools.pairwise([weights.params[0], *weights.params])
    )
    return units.where((loose * effects > 0) & (units.log().abs() > math.log(_ORDINARY)), 1)


def _scales(sensitivities: Tensor, units: Tensor, weights: Weights) -> Tensor:
    """How far each weight may move, beside the others, before the residuals bend.

    On smooth problems the power -1/4 saves about a fifth of the work. Marquardt's scaling, the
    power -1/2 of the sensitivities, costs more than no scaling.
    """
    sizes = weights.flatten(torch.full_like(p, p.numel()) for p in weights.params)
    sensitivities = sensitivities * units**2
    return units * ((sensitivities / sensitivities.mean() + 1e-3) * sizes) ** -0.25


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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if ignored := {"lr", "weight_decay"}.intersection(param_group):
            raise ValueError(
                f"GaussNewton has no {min(ignored)}. It chooses the length of each step itself; to "
                "keep weights small, return a multiple of them as one more residual"
            )
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        if self._process_group is not None and self._process_group is not dist.group.WORLD:
            raise TypeError(
                "a GaussNewton with its own process_group cannot be copied or pickled, since the "
                "copy would step with all the ranks; use state_dict() and load_state_dict()"
            )
        return super().__getstate__()

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Tensor:  # type: ignore[override]
        """Lower the loss if a step can, and return the loss from before the step.

        `closure()` returns a residual tensor, or a list or dict of them. It is called several
        times, and must use the same points each time. If anything is raised, the weights are left
        as they were.
        """
        params = [p for group in self.param_groups for p in group["params"]]
        weights, ranks = Weights(params), Ranks(self._process_group)
        if double_device(weights.device) != weights.device:
            raise TypeError(
                f"GaussNewton solves in float64, which the device {weights.device.type!r} lacks; "
                "move the network to the CPU"
            )
        scales, units = (
            weights.flatten(
                self.state.get(p, {}).get(key, torch.ones_like(p)) for p in weights.params
            ).double()
            for key in ("scale", "unit")
        )
        before = _State(self.state.get(params[0], {}).get("damping"), scales, units)
        start = ranks.agree(weights.read())
        try:
            weights.write(start)
            objective = Objective(closure, weights, ranks)
            found, after = self._descend(objective, start, before)
            loss, state = start.new_tensor(objective.loss), copy.copy(self.state)
            state[params[0]] = state[params[0]] | {"damping": after.damping}
            for p, place in weights.places.items():
                state[p] = state[p] | {
                    key: vector[place].view(p.shape).to(p.dtype, copy=True)
                    for key, vector in (("scale", after.scales), ("unit", after.units))
                }
            weights.write(found)
            torch.autograd.graph.increment_version(weights.params)
        except BaseException:
            weights.write(start)
            raise
        self.state = state  # at one stroke, so that Ctrl-C cannot part it from the weights
        return loss

    def _descend(self, objective: Objective, start: Tensor, state: _State) -> tuple[Tensor, _State]:
        """The next weights, and the next state."""
        if not math.isfinite(objective.loss):
            names = [key for key, r in objective.residuals.items() if not r.isfinite().all()]
            where = f"residual {names[0]!r}" if names else "the loss"
            raise FloatingPointError(f"{where} is NaN or infinite at the current weights")
        first = damping = state.damping or _FIRST_DAMPING
        scales, units, memory = state.scales, state.units, self.param_groups[0]["max_memory"]
        system = linearise(objective, scales, memory, damping < _ROTATED)
        if state.damping is None:
            scales = units = _units(system.sensitivities, objective.weights, start)
            if (units != 1).any():
                del system  # two might not fit in memory
                system = linearise(objective, scales, memory, rotate=False)
        trace = float(system.gram.trace())
        if not math.isfinite(trace):
            raise FloatingPointError(
                "a residual's derivative in the weights is NaN or infinite at the current weights, "
                "as that of sqrt or a norm is at zero"
            )
        if state.damping is None:
            objective.require_repeatable()
        growth = 4.0
        while trace and objective.loss and damping < _MOST_DAMPING:
            if objective.ranks.decide(system.factorise(damping * trace), start.device):
                found = _search(objective, system, start)
                if found.loss < objective.loss:
                    if found.curved:  # a linear problem keeps its solution of least norm
                        scales = _scales(system.sensitivities, units, objective.weights)
                    damping = max(damping / found.ease, _LEAST_DAMPING)
                    return found.weights, _State(damping, scales, units)
            damping, growth = damping * growth, growth * 1.25
        objective.require_true_gradient()
        # These points have nothing more to give, which says nothing about the next ones.
        return start, _State(min(first, _FIRST_DAMPING), scales, units)
