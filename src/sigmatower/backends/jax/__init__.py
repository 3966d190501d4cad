"""JAX arrays. A program and a chain are primitives, so every transformation has a rule for them."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sigmatower.backends.jax import programs
from sigmatower.program.programs import Program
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


@functools.lru_cache(256)
def _function(program: Program) -> Callable[..., jax.Array]:
    return jax.jit(lambda *arrays: programs.run(program, arrays, arrays[0].dtype)[0], inline=True)


@functools.cache
def _introduce(folx: Any) -> None:
    """folx warns of a primitive that it does not know, and takes a whole Hessian through it."""

    def rule(args: Sequence[Any], params: dict[str, Any], **options: Any) -> Any:
        program, bind = params["program"], functools.partial(programs.program_p.bind, **params)
        plain = not any(program.sizes) and [result.size for result in program.results] == [0]
        if not plain:
            return folx.wrap_forward_laplacian(bind)(args, {}, **options)
        elementwise = folx.wrap_forward_laplacian(lambda *xs: bind(*xs)[0], in_axes=())
        return [elementwise(args, {}, **options)]

    folx.register_function(programs.program_p, rule)


def evaluate(key: str, z: jax.Array, parameters: Sequence[Any]) -> jax.Array:
    """The one result of a program of (z, *parameters)."""
    if folx := sys.modules.get("folx"):
        _introduce(folx)
    return _function(build(key))(_as_floats(z), *map(_as_floats, parameters))


def is_readable(x: jax.Array) -> bool:
    # Inside jit even a comparison of concrete arrays is traced.
    return not isinstance(x > 0, jax.core.Tracer)
