"""Activations, units and operator blocks as pure functions of (parameters, z).

An object holds only what never changes. `init` gives the parameters that are learned, under the
names of torch's `state_dict`. A value for any other name there is used too, if it is passed.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from sigmatower import backends
from sigmatower.core.registry import get_activation
from sigmatower.core.spec import ActivationSpec, checked_order
from sigmatower.dictionary import arguments
from sigmatower.dictionary.arguments import own_order, per_channel, whole
from sigmatower.dictionary.units import biased, collapsed, unit, unit_of_terms

Parameters: TypeAlias = Mapping[str, Any]


class _Elementwise:
    def __init__(self, channel_axis: int, dtype: Any) -> None:
        self.channel_axis = whole("channel_axis", channel_axis)
        self.dtype = jnp.result_type(float if dtype is None else dtype)
        if not jnp.issubdtype(self.dtype, jnp.floating):
            raise TypeError(f"dtype must be a real floating-point type, got {self.dtype}")
        self._limits = jnp.finfo(self.dtype)  # type: ignore[no-untyped-call]
        self._start: dict[str, Any] = {}
        self._learned: set[str] = set()

    def _hold(self, name: str, start: Any, learned: bool) -> None:
        fixed_number = isinstance(start, float) and not learned
        self._start[name] = start if fixed_number else np.asarray(start, self.dtype)
        self._learned.update([name] * learned)

    def init(self, key: Any = None) -> dict[str, jax.Array]:
        """The parameters to learn. Nothing is random; Flax passes a `key` all the same."""
        return {k: jnp.asarray(start) for k, start in self._start.items() if k in self._learned}

    def _values(self, parameters: Parameters) -> dict[str, Any]:
        if not isinstance(parameters, Mapping):
            raise TypeError(f"expected the dict from init() first, got {type(parameters).__name__}")
        if not self._learned <= parameters.keys() <= self._start.keys():
            raise ValueError(
                f"expected the parameters {sorted(self._learned)}, got {[*parameters]}"
            )
        for name, value in parameters.items():
            if np.shape(value) != (shape := np.shape(self._start[name])):
                raise ValueError(f"expected {name} to have shape {shape}, got {np.shape(value)}")
        return self._start | dict(parameters)

    def _lined_up(self, values: Any, z: jax.Array) -> Any:
        return per_channel(values, z.shape, self.channel_axis)

    def _of_base(
        self, spec: ActivationSpec, values: Parameters, z: jax.Array, prefix: str = ""
    ) -> list[Any]:
        own = (values[prefix + name] for name in spec.parameters)
        return [self._lined_up(value, z) if np.ndim(value) == 1 else value for value in own]


class Activation(_Elementwise):
    """σ(z). `learnable` is True for all of the entry's parameters, or names those to learn.

    >>> huber = Activation("huber", learnable=True)
    >>> huber(huber.init(), jnp.array([3.0])).tolist()
    [2.5]
    """

    def __init__(
        self,
        base: str | ActivationSpec,
        learnable: bool | str | Sequence[str] = False,
        *,
        channel_axis: int = -1,
        dtype: Any = None,
    ) -> None:
        super().__init__(channel_axis, dtype)
        self.spec = spec = get_activation(base)
        learned = arguments.learned_names(spec, learnable)
        with jax.ensure_compile_time_eval():  # Flax builds its layers under `jit`
            for name, value in spec.parameters.items():
                self._hold(name, value, name in learned)
            # What held for the numbers, such as ELU's smoothness at α = 1, no longer does.
            self.spec = spec.with_parameters(**{name: self._start[name] for name in learned})

    def __call__(self, parameters: Parameters, z: jax.Array) -> Any:
        values, z = self._values(parameters), jnp.asarray(z)
        if self.spec.formula is None:
            return self.spec.forward(z)
        return backends.derivative(self.spec.formula, 0, z, self._of_base(self.spec, values, z))


class _OnBase(_Elementwise):
    def __init__(
        self, base: str | ActivationSpec | Activation, channel_axis: int, dtype: Any
    ) -> None:
        super().__init__(channel_axis, dtype)
        own = base if isinstance(base, Activation) else Activation(base, dtype=dtype)
        self.spec = own.spec
        for name, start in own._start.items():
            self._hold(f"base.{name}", start, name in own._learned)

    def _run(self, formula: Any, n: int, z: jax.Array, own: list[Any], values: Parameters) -> Any:
        lined_up = [self._lined_up(value, z) for value in own]
        return backends.derivative(
            formula, n, z, lined_up + self._of_base(self.spec, values, z, "base.")
        )


class OMBU(_OnBase):
    """Σₖ sₖ·σ(z + bₖ) per channel, with "biases" and "signs" of shape (num_channels, K).

    A fresh unit is σ(z + init_bias). With `init_delta`, it is instead the central difference of
    that spacing, which tends to σ⁽ᴷ⁻¹⁾(z + init_bias) and trains as a whole.

    >>> relu = OMBU(3, K=4, base="relu")
    >>> relu(relu.init(), jnp.array([-2.0, 0.5, 2.0])).tolist()
    [0.0, 0.5, 2.0]
    """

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
        dtype: Any = None,
    ) -> None:
        super().__init__(base, channel_axis, dtype)
        start = arguments.start_unit(num_channels, K, init_bias, init_delta, self._limits)
        self.num_channels, self.K = start.biases.shape
        arguments.require_channels(self.spec.parameters, self.num_channels)
        self._hold("biases", start.biases, learnable_biases)
        self._hold("signs", start.signs, learnable_signs)
        self._spacing = None if start.spacing is None else start.spacing.astype(self.dtype)
        if self._spacing is not None and self.spec.formula is None:
            raise _needs_formula("a stencil", self.spec)

    def __call__(self, parameters: Parameters, z: jax.Array) -> Any:
        values, z = self._values(parameters), jnp.asarray(z)
        biases, signs, formula = values["biases"], values["signs"], self.spec.formula
        if formula is None:
            own = [self._lined_up(x.T, z) for x in (biases, signs)]
            terms = [self.spec.forward(z + bias) for bias in own[0]]
            return backends.derivative(unit_of_terms(self.K), 0, terms[0], own + terms)
        if self._spacing is None:
            return self._run(unit(formula, self.K), 0, z, [biases.T, signs.T], values)
        # An optimiser rounds each bias on its own, so only their mean counts.
        centre, eps = biases.mean(1), float(self._limits.eps)
        held = jax.lax.stop_gradient(centre)
        even = arguments.evenly_spaced(jnp, held, self._spacing, self.K, eps)
        own = [(even + (centre - held)[:, None]).T, signs.T, self._spacing]
        return self._run(collapsed(formula, self.K), 0, z, own, values)

    def analytic_derivative(
        self, parameters: Parameters, z: jax.Array, order: int | None = None
    ) -> Any:
        """σ⁽ᵒʳᵈᵉʳ⁾(z + mean bias). The default order, K - 1, is the limit of a collapse."""
        values, z, spec = self._values(parameters), jnp.asarray(z), self.spec
        n = checked_order(spec.name, self.K - 1 if order is None else order)
        arguments.require_order(spec, n, "analytic_derivative")
        centre = values["biases"].mean(1)
        if spec.formula is None:
            return own_order(spec, n, z + self._lined_up(centre, z))
        return self._run(biased(spec.formula, 0), n, z, [centre], values)


class OperatorBlock(_OnBase):
    """σ, σ′, σ″ or σ⁽ⁿ⁾ at z + bias, or σ's rise or integral over z + bias ± width/2.

    "bias" and "width" have one value per channel, and start at `init_bias` and `init_delta`.

    >>> slope = OperatorBlock("grad", "sigmoid")
    >>> slope(slope.init(), jnp.zeros(1)).tolist()
    [0.25]
    """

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
        dtype: Any = None,
    ) -> None:
        super().__init__(base, channel_axis, dtype)
        self.op, self.channels = op, whole("channels", channels, 1)
        arguments.require_channels(self.spec.parameters, self.channels)
        self.order, values, self._formula, numeric = arguments.start_block(
            op, self.spec, channels, init_bias, init_delta, derivative_order, self._limits
        )
        if self._formula is None and op in arguments.WINDOWS:
            raise _needs_formula(f"op={op!r}", self.spec)
        if numeric:
            raise NotImplementedError(
                f"in JAX, op='integral' needs an `integral`, and {self.spec.name} has none"
            )
        self._names = [*values]
        for name, start in values.items():
            self._hold(name, start, learnable_biases)

    def __call__(self, parameters: Parameters, z: jax.Array) -> Any:
        values, z = self._values(parameters), jnp.asarray(z)
        if self._formula is None:
            return own_order(self.spec, self.order, z + self._lined_up(values["bias"], z))
        return self._run(self._formula, 0, z, [values[name] for name in self._names], values)


def _needs_formula(user: str, spec: ActivationSpec) -> Exception:
    return NotImplementedError(
        f"in JAX, {user} needs a base with a formula, and {spec.name} is made of plain functions; "
        "make it with ActivationSpec.from_expression"
    )
