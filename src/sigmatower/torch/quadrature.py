"""Windows that no formula gives, computed in float64.

An integral's derivatives are windows of the base itself, so its adaptive quadrature is never
differentiated. That loop depends on the data, and is an operator of its own so that a compiled or
exported graph can hold it.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from sigmatower import backends
from sigmatower.backends.torch.onnx import full
from sigmatower.core.choosing import has_order
from sigmatower.core.spec import ActivationSpec
from sigmatower.dictionary.arguments import own_order
from sigmatower.dictionary.windows import gauss_legendre
from sigmatower.program.recipes import build

_DEGREE = 16
_PANELS_AT_ONCE = 4096  # their values stay in cache
_MOST_PANELS = 1 << 22
_FIXED_PANELS = 32
# Made here, where torch.compile does not trace NumPy.
_FIVE_POINTS, _SIXTEEN_POINTS = gauss_legendre(5), gauss_legendre(16)


@functools.cache
def _rule() -> tuple[Any, Any]:
    """Clenshaw-Curtis on [0, 1]: nodes, and the map from values to (mean, two last coefficients).

    It has nodes at both ends, so no kink hides between an end and the first node.
    """
    nodes = chebyshev.chebpts2(_DEGREE + 1)
    coefficients = np.linalg.inv(chebyshev.chebvander(nodes, _DEGREE))
    means = [0 if k % 2 else 1 / (1 - k * k) for k in range(_DEGREE + 1)]
    return (1 + nodes) / 2, np.stack([means @ coefficients, *coefficients[-2:]], 1)


def integrate(f: Callable[[Tensor], Tensor], centre: Tensor, width: Tensor, eps: float) -> Tensor:
    """∫f over centre ± width/2, to `eps` of ∫|f|. Both are float64 and have one shape."""
    nodes, transform = map(centre.new_tensor, _rule())
    low, high = (centre - width / 2).flatten(), (centre + width / 2).flatten()
    mean, mass, spent = low.new_zeros(3, len(low))
    # A panel is its two ends, its share of a window, and the index of that window.
    pending = [(low, high, torch.ones_like(low), torch.arange(len(low), device=low.device))]
    while pending:
        low, high, share, owner = panels = pending.pop()
        if len(low) > _PANELS_AT_ONCE:
            pending += zip(*(x.split(_PANELS_AT_ONCE) for x in panels), strict=True)
            continue
        length = (high - low).nan_to_num(0, 0, 0)
        values = f(torch.addcmul(low[:, None], length[:, None], nodes))
        estimate, *last = (values @ transform).T
        size, length = values.abs().amax(1), length.abs()
        # A long panel could step over an activation's features, which lie around zero.
        long = (length > 2) & (4 * length > torch.minimum(low.abs(), high.abs()))
        mass.scatter_reduce_(0, owner, (share * size).where(~long, 0), "amax")
        spent.index_add_(0, owner, torch.ones_like(low))
        # Halving cannot beat the rounding of the nodes, or of terms that cancel inside f.
        noise = (low * (values.amax(1) - values.amin(1)) / length).abs() + (spent[owner] > 1000)
        tolerance = max(eps / 4, 2e-15) * mass[owner] / share + 1e-15 * noise
        halve = long | (last[0].abs() + last[1].abs() > tolerance)
        mean.index_add_(0, owner, (share * estimate).where(~halve, 0))
        if halve.any():
            low, high, share, owner = (x[halve] for x in panels)
            if spent[owner].max() > _MOST_PANELS:
                raise ValueError(
                    f"the integral has not converged on {_MOST_PANELS} panels; expected a narrower "
                    f"window than {width.abs().max():g}, or a base with an `integral`"
                )
            middle = (low + high) / 2
            ends = torch.cat([low, middle]), torch.cat([middle, high])
            pending.append((*ends, share.repeat(2) / 2, owner.repeat(2)))
    return torch.mul(mean.view(centre.shape), width)


def _of_formula(key: str, centre: Tensor, width: Tensor, eps: float) -> Tensor:
    f = functools.partial(backends.derivative, build(key), 0, parameters=())
    return integrate(f, centre, width, eps).contiguous()


def _by_a_fixed_rule(f: Callable[[Tensor], Tensor], centre: Tensor, width: Tensor) -> Tensor:
    """For ONNX, which gets no loop: a Gauss rule on each of some equal panels."""
    columns = zip(*_SIXTEEN_POINTS, strict=True)
    nodes, weights = (
        torch.stack([full((), x, centre.dtype, centre.device) for x in xs]) for xs in columns
    )
    panels = torch.arange(_FIXED_PANELS, dtype=centre.dtype, device=centre.device)
    places = (panels[:, None] + nodes) / _FIXED_PANELS - 0.5
    values = f(centre[..., None, None] + width[..., None, None] * places)
    return width * (values * weights).sum((-2, -1)) / _FIXED_PANELS


def _batched(info: Any, dims: Any, key: str, centre: Tensor, width: Tensor, eps: float) -> Any:
    pairs = zip((centre, width), dims[1:3], strict=True)
    moved = [x[None] if dim is None else x.movedim(dim, 0) for x, dim in pairs]
    return torch.ops.sigmatower.integrate(key, *torch.broadcast_tensors(*moved), eps), 0


_library = torch.library.Library("sigmatower", "FRAGMENT")
_library.define("integrate(str formula, Tensor centre, Tensor width, float eps) -> Tensor")
_library.impl("integrate", _of_formula, "CompositeExplicitAutograd")
torch.library.register_vmap("sigmatower::integrate", _batched, lib=_library)
torch.library.register_fake(
    "sigmatower::integrate", lambda key, x, width, eps: x.new_empty(x.shape), lib=_library
)


def window_integral(spec: ActivationSpec, x: Tensor, width: Tensor, eps: float) -> Any:
    """∫σ over x ± width/2. It is a constant if σ has a formula, which gives its derivatives."""

    def moved(end: Tensor) -> Any:
        """A step of zero length, integrated by a rule that is right for 32 derivatives."""
        start = end.detach()
        step = end - start
        return step * sum(w * spec.forward(start + u * step) for u, w in _SIXTEEN_POINTS)

    centre, span = torch.broadcast_tensors(x.detach(), width.detach())
    if torch.onnx.is_in_onnx_export():
        return _by_a_fixed_rule(spec.forward, centre, span)
    if spec.formula:
        return torch.ops.sigmatower.integrate(spec.formula.key, centre, span, eps)
    return moved(x + width / 2) - moved(x - width / 2) + integrate(spec.forward, centre, span, eps)


def window(spec: ActivationSpec, n: int, x: Tensor, width: Tensor) -> Any:
    """The rise of order n: the plain difference, or a Gauss rule on the slope where they agree."""
    low, high = own_order(spec, n, x - width / 2), own_order(spec, n, x + width / 2)
    if not has_order(spec, n + 1):
        return high - low
    mean: Any = sum(w * own_order(spec, n + 1, x + (u - 0.5) * width) for u, w in _FIVE_POINTS)
    rounding = 2.0**-50 * sum(term.detach().abs() for term in (low, high, x * mean))
    agrees = (width * mean - (high - low)).detach().abs() <= rounding
    return torch.where(agrees, width * mean, high - low)
