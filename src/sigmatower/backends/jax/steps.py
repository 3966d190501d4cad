"""Run a chain as XLA's own operations, one step at a time: on any device, under any transform."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sigmatower.backends.jax import programs
from sigmatower.backends.jax.primitives import Arrays
from sigmatower.kernels import stepwise
from sigmatower.kernels.chain import Chain
from sigmatower.kernels.layout import Shape
from sigmatower.kernels.selections import Selection
from sigmatower.program.programs import Program, unstacked

# Up to this many components, a stack is a fifth quicker apart. Beyond, each costs compiling.
_MOST_APART = 16


class _Stack(tuple[jax.Array, ...]):
    """A stack as separate arrays, which XLA need not copy into one."""

    @property
    def shape(self) -> Shape:
        return len(self), *next(iter(self)).shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: Shape) -> Any:
        return _each(lambda x: x.reshape(shape[1:]), self)

    def sum(self, axes: Shape) -> Any:
        return _each(lambda x: x.sum(axes), self)

    def __getitem__(self, index: Any) -> Any:
        return _each(lambda x: x[index], self)


def _each(function: Callable[..., Any], *arrays: Any) -> Any:
    if any(isinstance(x, _Stack) for x in arrays):
        return _Stack(map(function, *map(_apart, arrays)))
    return function(*arrays)


def _apart(stack: Any) -> Sequence[jax.Array]:
    return stack if isinstance(stack, _Stack) else jnp.unstack(stack)


@jax.custom_jvp
def _careful_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return _product(x, weight)


_careful_product.defjvps(
    lambda moved, _, x, weight: _product(moved, weight),
    lambda moved, _, x, weight: _product(jnp.where(jnp.isfinite(x), x, 0), moved),
)


def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    # An accelerator's default would round every derivative to three digits.
    return jnp.inner(x, weight.astype(x.dtype), precision="highest")


class _Xla:
    matmul: Any = None

    def apply(self, program: Program, arrays: Sequence[Any], dtype: str) -> Any:
        pairs = zip(arrays, program.sizes, strict=True)
        flat = [x for array, size in pairs for x in (_apart(array) if size else [array])]
        results = programs.run(unstacked(program), flat, dtype)
        if not program.results[0].stacked:
            return results[0]
        return _Stack(results) if len(results) <= _MOST_APART else jnp.stack(results)

    def linear(self, x: Any, weight: jax.Array, singular: bool) -> Any:
        return _each(lambda x: (_careful_product if singular else _product)(x, weight), x)

    def largest(self, x: Any, axes: Shape) -> Any:
        return _each(lambda x: jax.lax.stop_gradient(x).max(axes), x)

    def permute(self, x: Any, axes: Shape) -> Any:
        if not isinstance(x, _Stack):
            return x.transpose(axes)
        moved = _each(lambda x: x.transpose([axis - 1 for axis in axes if axis]), x)
        return jnp.stack([*moved], axes.index(0)) if axes[0] else moved

    def concatenate(self, pieces: Sequence[Any]) -> Any:
        return _each(lambda *own: jnp.concatenate(own, -1), *pieces)

    def take(self, x: Any, selection: Selection) -> Any:
        return _each(lambda x: x.at[..., selection.index].get(mode="promise_in_bounds"), x)

    def zeros(self, shape: Shape, dtype: str) -> jax.Array:
        return jnp.zeros(shape, dtype)


@functools.partial(jax.jit, static_argnames=["chain", "rows"], inline=True)
def run(*arrays: jax.Array, chain: Chain, rows: int) -> Arrays:
    outputs = stepwise.run(chain, arrays, rows, _Xla())
    return [jnp.stack([*y]) if isinstance(y, _Stack) else y for y in outputs]
