"""A program as a primitive: XLA fuses its arithmetic, and its derivatives are programs too."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.jet import jet_rules
from jax.interpreters import ad, batching

from sigmatower.algebra.lifting import along_curve
from sigmatower.backends.jax.primitives import Arrays, moving, primitive, varying_alike
from sigmatower.kernels import portable
from sigmatower.program import programs
from sigmatower.program.programs import Program


def run(program: Program, operands: Sequence[Any], dtype: Any) -> Arrays:
    """Every result in the broadcast shape and in this dtype."""
    results: Arrays = program_p.bind(
        *varying_alike(operands), program=program, dtype=np.dtype(dtype)
    )
    return results


def _pow2(k: jax.Array) -> jax.Array:
    """Adding 2^(bits of the fraction) leaves a whole number in the low bits."""
    info = np.finfo(k.dtype)
    low = (k + (2.0**info.nmant + info.maxexp - 1)).view(f"int{info.bits}")
    return (low << info.nmant).view(k.dtype)


def _arithmetic(*operands: jax.Array, program: Program, dtype: Any) -> Arrays:
    double = dtype == jnp.float64 or program.needs_double
    working = jnp.float64 if double else jnp.float32
    with jax.enable_x64(double or jax.enable_x64.value), jax.numpy_rank_promotion("allow"):
        arrays = [jnp.asarray(x, working) for x in operands]
        constant = functools.partial(jnp.asarray, dtype=working)
        # XLA would work out an inline polynomial again for each result, but not its own functions.
        pow2 = _pow2 if len(program.results) == 1 else None
        results = portable.run(program, arrays, double, jnp, constant, pow2)
        return [result.astype(dtype) for result in results]


def _outline(*operands: jax.Array, program: Program, dtype: Any) -> Arrays:
    firsts = (x[0] if size else x for x, size in zip(operands, program.sizes, strict=True))
    with jax.numpy_rank_promotion("allow"):
        whole = functools.reduce(jnp.add, (jnp.asarray(x, dtype) for x in firsts))
    return [jax.lax.broadcast(whole, (result.size,) * result.stacked) for result in program.results]


program_p = primitive("program", _arithmetic, _outline)


def _jvp(operands: Arrays, tangents: Arrays, *, program: Program, dtype: Any) -> Any:
    given = moving(tangents)
    both = [*operands, *(tangents[i] for i in given)]
    return run(program, operands, dtype), run(programs.jvp(program, given), both, dtype)


def _transpose(seeds: Arrays, *operands: Any, program: Program, dtype: Any) -> Any:
    """Where a program is linear in some operands, its `vjp` does not read them."""
    wanted = tuple(i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    if not (given := moving(seeds)):
        return [None] * len(operands)
    known = [
        jnp.zeros((size,) * bool(size), dtype) if i in wanted else x
        for i, (x, size) in enumerate(zip(operands, program.sizes, strict=True))
    ]
    # A sum in half precision would lose its small terms.
    working = max(np.dtype("float32"), dtype, key=lambda kind: kind.itemsize)
    terms = run(programs.vjp(program, wanted, given), known + [seeds[i] for i in given], working)
    found = {
        i: _summed(term, operands[i].aval, bool(program.sizes[i]))
        for i, term in zip(wanted, terms, strict=True)
    }
    return [found.get(i) for i in range(len(operands))]


def _summed(terms: jax.Array, like: Any, stacked: bool) -> jax.Array:
    """Undo broadcasting, by JAX's own transposition so that the sharding comes out as it should."""

    def spread(x: jax.Array) -> jax.Array:
        axes = (0,) * stacked + tuple(range(terms.ndim - x.ndim + stacked, terms.ndim))
        sharding = jax.typeof(terms).sharding
        return jax.lax.broadcast_in_dim(
            x.astype(terms.dtype), terms.shape, axes, out_sharding=sharding
        )

    total: jax.Array = jax.linear_transpose(spread, like)(terms)[0]
    return total


def _vmap(operands: Arrays, axes: Sequence[int | None], *, program: Program, dtype: Any) -> Any:
    triples = list(zip(operands, axes, map(bool, program.sizes), strict=True))
    rank = max(jnp.ndim(x) - stacked - (axis is not None) for x, axis, stacked in triples)
    lined_up = [
        x
        if axis is None
        else jnp.expand_dims(
            jnp.moveaxis(x, axis, int(stacked)), range(stacked + 1, rank + 2 * stacked + 2 - x.ndim)
        )
        for x, axis, stacked in triples
    ]
    return run(program, lined_up, dtype), [int(result.stacked) for result in program.results]


def _jet(operands: Arrays, series: Sequence[Arrays], *, program: Program, dtype: Any) -> Any:
    """`jax.experimental.jet` gives and takes Taylor coefficients."""
    order, count = len(series[0]), len(program.results)
    terms = [math.factorial(k + 1) * own[k] for k in range(order) for own in series]
    found = run(along_curve(program, order), [*operands, *terms], dtype)
    return found[:count], [
        [y / math.factorial(k) for k, y in enumerate(found[count + i :: count], 1)]
        for i in range(count)
    ]


ad.primitive_jvps[program_p] = _jvp
ad.primitive_transposes[program_p] = _transpose
batching.primitive_batchers[program_p] = _vmap
jet_rules[program_p] = _jet  # type: ignore[assignment]
