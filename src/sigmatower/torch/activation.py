"""`Activation`: an entry of the dictionary as a module that owns the entry's parameters."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from sigmatower import backends
from sigmatower.backends.torch import evaluate
from sigmatower.backends.torch.launch import Turned
from sigmatower.backends.torch.op import transposed
from sigmatower.core import ActivationSpec, get_activation, is_registered
from sigmatower.core.ranges import in_use
from sigmatower.dictionary.arguments import (
    Array,
    learned_names,
    per_channel,
    require_channels,
    whole,
)
from sigmatower.program.formula import Formula

_INPUTS = Tensor, backends.Recorded


class Elementwise(nn.Module):
    """An activation, unit or block: a module of one tensor, and a leaf under `torch.fx`."""

    def forward(self, z: Tensor) -> Any:
        if isinstance(z, _INPUTS):
            return self.evaluate(z)
        if not isinstance(z, fx.Proxy):
            return self.evaluate(self.checked(z))
        if path := z.tracer.path_of_module(self):
            return z.tracer.create_proxy("call_module", path, (z,), {})
        raise TypeError(f"{self._get_name()} is a leaf under torch.fx; put it in an nn.Sequential")

    def evaluate(self, z: Tensor) -> Any:
        raise NotImplementedError

    def own(self, name: str) -> Any:
        """A parameter or buffer. `getattr` finds one only after a failed look-up, which is slow."""
        found = self._parameters.get(name, self._buffers.get(name))
        return getattr(self, name) if found is None else found

    def checked(self, z: Any) -> Any:
        if not isinstance(z, _INPUTS):
            raise TypeError(f"expected a tensor, got {type(z).__name__}")
        return z


class Activation(Elementwise):
    """σ(z). `learnable` is True for all of the entry's parameters, or names those to learn.

    A parameter given as an `nn.Parameter` is learned in any case, and any other tensor is a buffer.
    One with a single axis has a value per channel.

    >>> list(Activation("huber", learnable=True).state_dict())
    ['tau']
    """

    def __init__(
        self,
        base: str | ActivationSpec,
        learnable: bool | str | Sequence[str] = False,
        *,
        channel_axis: int = -1,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.declared = spec = get_activation(base)
        self.channel_axis = whole("channel_axis", channel_axis)
        learned = learned_names(spec, learnable)
        for name, value in spec.parameters.items():
            if isinstance(value, nn.Parameter) or (
                isinstance(value, float) and name not in learned
            ):
                setattr(self, name, value)
            elif name in learned:
                start = torch.as_tensor(value, dtype=dtype, device=device).detach()
                setattr(self, name, nn.Parameter(start * 1.0))
            elif getattr(value, "requires_grad", False):  # no optimiser would find it in a buffer
                raise TypeError(
                    f"{name} of {spec.name} requires grad, and a module learns only its own "
                    "parameters; expected an nn.Parameter, or a detached tensor"
                )
            else:
                self.register_buffer(name, torch.as_tensor(value, dtype=dtype, device=device))
        if learned:  # what held for the numbers, such as ELU's smoothness at α = 1, no longer does
            self.declared = self.spec
        if isinstance(spec.forward, nn.Module):
            self.function = spec.forward

    @property
    def spec(self) -> ActivationSpec:
        """The entry, with the parameters that it works with now."""
        current = {name: getattr(self, name) for name in self.declared.parameters}
        return self.declared.with_parameters(**in_use(self.declared.formula, current))

    def arguments(self, shape: Sequence[int], axis: int) -> list[Any]:
        """The formula's parameters, ready to broadcast against an input of this shape."""
        if not self.declared.parameters:
            return []
        values = [self.own(name) for name in self.declared.parameters]
        return [
            per_channel(v, shape, axis) if isinstance(v, Tensor) and v.ndim == 1 else v
            for v in values
        ]

    def checked(self, z: Any) -> Any:
        """With no parameter per channel, it takes whatever its spec takes."""
        tensors = *self.parameters(), *self.buffers()
        return super().checked(z) if any(x.ndim == 1 for x in tensors) else z

    def evaluate(self, z: Tensor) -> Any:
        spec = self.declared
        if spec.formula is None:
            return spec.forward(z)
        arguments = self.arguments(getattr(z, "shape", ()), self.channel_axis)
        return apply(spec.formula, z, arguments)

    def extra_repr(self) -> str:
        numbers = (f"{k}={v}" for k, v in vars(self).items() if k in self.declared.parameters)
        return ", ".join([repr(self.declared.name), *numbers])

    def __getstate__(self) -> dict[str, Any]:
        """A registered activation that cannot be pickled, such as a lambda, goes by its name."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        spec = self.declared
        if spec.formula is None and is_registered(spec.name) and get_activation(spec.name) is spec:
            try:
                pickle.dumps(spec)
            except (pickle.PicklingError, AttributeError):
                state["declared"] = spec.name
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, declared=get_activation(state["declared"]))


def apply(formula: Formula, z: Tensor, parameters: list[Any], turned: Turned = ()) -> Any:
    """A formula's value, by the shortest way for an ordinary tensor. In `turned`, z counts as 0."""
    if type(z) is Tensor:
        return evaluate(f"derivative({formula.key}, 0)", z, parameters, turned)
    return backends.derivative(formula, 0, z, transposed([z, *parameters], turned)[1:])


def as_module(base: str | ActivationSpec | Activation, channels: int, **factory: Any) -> Activation:
    """The base of a unit or block with this many channels."""
    module = base if isinstance(base, Activation) else Activation(base, **factory)
    require_channels({key: getattr(module, key) for key in module.declared.parameters}, channels)
    return module


def limits_of(dtype: torch.dtype | None) -> torch.finfo:
    if dtype and not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point type, got {dtype}")
    return torch.finfo(dtype or torch.get_default_dtype())


def hold(module: nn.Module, name: str, start: Array, learnable: bool, **factory: Any) -> None:
    """Give the module a parameter, or a buffer under the same key."""
    tensor = torch.empty(start.shape, **factory)
    tensor.copy_(torch.from_numpy(start).to(tensor.dtype))  # the device may have no float64
    setattr(module, name, nn.Parameter(tensor) if learnable else nn.Buffer(tensor))
