"""JAX arrays. A program and a chain are primitives, so every transformation has a rule for them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sigmatower.backends.jax import programs
from sigmatower.program.recipes import build

stack = jnp.stack


def _as_floats(x: Any) -> Any:
    if isinstance(x, float) or (isinstance(x, jax.Array) and x.dtype == jnp.float32):
        return x
    array = jnp.asarray(x)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError("an activation takes real numbers, got complex values")
    return array.astype(jax.eval_shape(jnp.exp, array).dtype)


def evaluate(key: str, z: jax.Array, parameters: Sequence[Any]) -> jax.Array:
    """The one result of a program of (z, *parameters)."""
    z = _as_floats(z)
    return programs.run(build(key), [z, *map(_as_floats, parameters)], z.dtype)[0]


def is_readable(x: jax.Array) -> bool:
    # Inside jit even a comparison of concrete arrays is traced.
    return not isinstance(x > 0, jax.core.Tracer)
