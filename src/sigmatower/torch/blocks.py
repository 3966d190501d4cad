"""Operator blocks: a unit's limits and windows, in closed form."""

from typing import Any

import torch
from torch import Tensor

from sigmatower.core.spec import ActivationSpec
from sigmatower.dictionary.arguments import WINDOWS, own_order, per_channel, start_block, whole
from sigmatower.torch import quadrature
from sigmatower.torch.activation import Activation, Elementwise, apply, as_module, hold, limits_of
from sigmatower.torch.precision import in_double, plus, result_dtype


class OperatorBlock(Elementwise):
    """σ, σ′, σ″ or σ⁽ⁿ⁾ at z + bias, or σ's rise or integral over z + bias ± width/2.

    `bias` and `width` have one value per channel, and start at `init_bias` and `init_delta`.

    >>> OperatorBlock("grad", "sigmoid")(torch.zeros(1)).item()
    0.25
    """

    bias: Tensor
    width: Tensor

    def __init__(
        self,
        op: str,
        base: str | ActivationSpec | Activation = "gaussian",
        channels: int = 1,
        init_bias: Any = 0.0,
        init_delta: Any = None,
        derivative_order: int | None = None,
        *,
        learnable_biases: bool = True,
        channel_axis: int = -1,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.op, self.channels = op, whole("channels", channels, 1)
        self.channel_axis = whole("channel_axis", channel_axis)
        limits = limits_of(dtype)
        self.base = as_module(base, self.channels, device=device, dtype=dtype)
        self.order, values, self._formula, self._numeric = start_block(
            op, self.base.declared, channels, init_bias, init_delta, derivative_order, limits
        )
        for name, start in values.items():
            hold(self, name, start, learnable_biases, device=device, dtype=dtype)

    @property
    def spec(self) -> ActivationSpec:
        return self.base.spec

    def evaluate(self, z: Tensor) -> Any:
        base: Any = self._modules["base"]
        axis, shape = self.channel_axis, z.shape
        own = [per_channel(self.own("bias"), shape, axis)]
        if self.op in WINDOWS:
            own.append(per_channel(self.own("width"), shape, axis))
        spec = base.declared
        if self._formula:
            y = apply(self._formula, z, own + base.arguments(shape, axis))
            return y + self._numerically(z, *own) if self._numeric else y
        if self.op in WINDOWS:
            return self._numerically(z, *own)
        return own_order(spec, self.order, plus(z, *own))

    def _numerically(self, z: Tensor, bias: Tensor, width: Tensor) -> Any:
        """As much of a window as no formula gives."""
        spec, eps = self.base.declared, torch.finfo(result_dtype(z, bias)).eps

        def window(z: Tensor, bias: Tensor, width: Tensor) -> Any:
            if self._numeric:
                return quadrature.window_integral(spec, z + bias, width, eps)
            return quadrature.window(spec, self.order, z + bias, width)

        return in_double(window, z.detach() if self._formula else z, bias, width)

    def extra_repr(self) -> str:
        order = f", derivative_order={self.order}" * (self.op == "derivative")
        return f"{self.op!r}{order}, channels={self.channels}, channel_axis={self.channel_axis}"
