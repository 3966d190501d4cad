"""Run a chain as XLA's own operations, one step at a time: on any device, under any transform."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sigmatower.backends.jax import programs
from sigmatower.backends.jax.primitives import Arrays
from sigmatower.kernels import stepwise
from sigmatower.kernels.chain import Chain
from sigmatower.kernels.layout import Shape
from sigmatower.kernels.selections import Selection
from sigmatower.program.programs import Program


class _Xla:
    def apply(self, program: Program, operands: Arrays, dtype: str) -> jax.Array:
        return programs.run(program, operands, dtype)[0]

    def linear(self, x: jax.Array, weight: jax.Array, singular: bool) -> jax.Array:
        # An accelerator's default would round every derivative to three digits.
        return jnp.inner(x, weight.astype(x.dtype), precision="highest")

    def largest(self, x: jax.Array, axes: Shape) -> jax.Array:
        return jax.lax.stop_gradient(x).max(axes)

    def permute(self, x: jax.Array, axes: Shape) -> jax.Array:
        return x.transpose(axes)

    def concatenate(self, pieces: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate(pieces, -1)

    def take(self, x: jax.Array, selection: Selection) -> jax.Array:
        return x.at[..., selection.index].get(mode="promise_in_bounds")

    def zeros(self, shape: Shape, dtype: str) -> jax.Array:
        return jnp.zeros(shape, dtype)


@functools.partial(jax.jit, static_argnames=["chain", "rows"], inline=True)
def run(*arrays: jax.Array, chain: Chain, rows: int) -> Arrays:
    return stepwise.run(chain, arrays, rows, _Xla())
