"""The operator multi-bias unit."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from sigmatower import backends
from sigmatower.backends.torch.op import is_plain, version
from sigmatower.core.spec import ActivationSpec, checked_order
from sigmatower.dictionary.arguments import (
    own_order,
    per_channel,
    require_order,
    spacing_of,
    start_unit,
    whole,
)
from sigmatower.dictionary.units import biased, collapsed, unit, unit_of_terms
from sigmatower.torch import stencils
from sigmatower.torch.activation import Activation, Elementwise, apply, as_module, hold, limits_of
from sigmatower.torch.precision import in_double, plus

# Up to here the plain sum loses at most two digits, and is several times faster than the series.
_LARGEST_PLAIN_SIGN = 32
# A base with no formula is summed plainly in float64, which from here loses the third digit.
_LARGEST_OWN_SUM = 1e13


class OMBU(Elementwise):
    """Σₖ sₖ·σ(z + bₖ) per channel, with `biases` and `signs` of shape (num_channels, K).

    A fresh unit is σ(z + init_bias), bit for bit. With `init_delta`, it is instead the central
    difference of that spacing, which tends to σ⁽ᴷ⁻¹⁾(z + init_bias) and trains as a whole.

    >>> z = torch.linspace(-2, 2, 3)
    >>> torch.equal(OMBU(3, K=4, base="relu")(z), z.relu())
    True
    """

    biases: Tensor
    signs: Tensor
    #: None while the signs are too small to cancel. Else each channel's, or 0 if it is no stencil.
    _spacing: Tensor | None

    def __init__(
        self,
        num_channels: int,
        K: int = 2,
        base: str | ActivationSpec | Activation = "sigmoid",
        init_bias: Any = 0.0,
        learnable_biases: bool = True,
        learnable_signs: bool = False,
        *,
        init_delta: Any = None,
        channel_axis: int = -1,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        start = start_unit(num_channels, K, init_bias, init_delta, limits_of(dtype))
        self.num_channels, self.K = start.biases.shape
        self.channel_axis = whole("channel_axis", channel_axis)
        hold(self, "biases", start.biases, learnable_biases, device=device, dtype=dtype)
        hold(self, "signs", start.signs, learnable_signs, device=device, dtype=dtype)
        self.base = as_module(base, self.num_channels, device=device, dtype=dtype)
        if self.base.declared.formula is None and abs(start.signs).sum(1).max() > _LARGEST_OWN_SUM:
            raise ValueError(
                f"float64 cannot hold the sum of a stencil of K={K} at init_delta={init_delta}; "
                "expected a larger spacing, or a base from ActivationSpec.from_expression"
            )
        self._prepare()

    def _prepare(self) -> None:
        """All that follows from the stored state. torch.compile could not make it in `forward`."""
        formula = self.base.declared.formula
        self._formula = unit(formula, self.K) if formula else unit_of_terms(self.K)
        self._collapsed = formula and collapsed(formula, self.K)
        self._limit = formula and biased(formula, 0)
        self.register_buffer("_spacing", self._buffers.get("_spacing"), persistent=False)
        #: The signs as the last call found them, to notice when a user writes others.
        self._seen = 0, 0
        self._review()

    def _review(self) -> None:
        """Find out whether the unit has collapsed."""
        signs = self.signs
        if not stencils.has_values(signs):
            return
        array = stencils.as_array(signs)
        spacing = spacing_of(stencils.as_array(self.biases), array, 1 / 64)
        if spacing is not None:
            stencils.keep_even(self)
        elif (abs(array) > _LARGEST_PLAIN_SIGN).any():
            spacing = np.zeros(len(array))
        with torch.inference_mode(False):  # it may be saved for a backward pass later
            self._spacing = None if spacing is None else self.biases.new_tensor(spacing)

    @property
    def spec(self) -> ActivationSpec:
        return self.base.spec

    def evaluate(self, z: Tensor) -> Any:
        base: Any = self._modules["base"]
        axis, shape = self.channel_axis, z.shape
        biases, signs = self.own("biases"), self.own("signs")
        if not is_compiling() and self._seen != (id(signs), version(signs)) and is_plain([signs]):
            self._seen = id(signs), version(signs)
            if self._spacing is not None or signs.detach().abs().max() > _LARGEST_PLAIN_SIGN:
                self._review()
        formula, others = self._formula, base.arguments(shape, axis)
        if (spacing := self._buffers["_spacing"]) is not None:
            others = [per_channel(spacing, shape, axis), *others]
            formula = self._collapsed or formula
        if self._collapsed and axis == -1 and shape and self.num_channels in (1, shape[-1]):
            return apply(formula, z, [biases, signs, *others], (1, 2))
        own = [per_channel(biases.T, shape, axis), per_channel(signs.T, shape, axis)]
        if self._collapsed is None:
            return self._of_own_function(z, *own, *others)
        return apply(formula, z, own + others)

    def _of_own_function(self, z: Tensor, *parameters: Tensor) -> Any:
        def total(z: Tensor, biases: Tensor, signs: Tensor) -> Any:
            terms = [self.base.declared.forward(plus(z, bias)) for bias in biases]
            return backends.derivative(self._formula, 0, terms[0], [biases, signs, *terms])

        def widened(z: Tensor, biases: Tensor, signs: Tensor, spacing: Tensor) -> Any:
            centre = biases.mean(0)
            rigid = biases.detach() + (centre - centre.detach())
            return total(z, rigid.where(spacing > 0, biases), signs)

        return (
            total(z, *parameters) if self._spacing is None else in_double(widened, z, *parameters)
        )

    def analytic_derivative(self, z: Tensor, order: int | None = None) -> Any:
        """σ⁽ᵒʳᵈᵉʳ⁾(z + mean bias). The default order, K - 1, is the limit of a collapse."""
        axis, spec, shape = self.channel_axis, self.base.declared, self.checked(z).shape
        n = checked_order(spec.name, self.K - 1 if order is None else order)
        require_order(spec, n, "analytic_derivative")
        centre = per_channel(self.biases.mean(1), shape, axis)
        if self._limit is None:
            return own_order(spec, n, plus(z, centre))
        return backends.derivative(self._limit, n, z, [centre, *self.base.arguments(shape, axis)])

    def extra_repr(self) -> str:
        return f"num_channels={self.num_channels}, K={self.K}, channel_axis={self.channel_axis}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._prepare()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._spacing is not None:
            made = stencils.narrowed(self.biases, self.signs, fn(self._spacing).dtype)
            self.biases.data, self.signs.data = made
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._review()
        return self

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        keys, mine = (f"{prefix}biases", f"{prefix}signs"), self.signs
        fits = all(getattr(state.get(key), "shape", None) == mine.shape for key in keys)
        if fits and not metadata.get("assign_to_params_buffers"):
            made = stencils.narrowed(state[keys[0]], state[keys[1]], mine.dtype)
            state.update(zip(keys, made, strict=True))
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._review()
