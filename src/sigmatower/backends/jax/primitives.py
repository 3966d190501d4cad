"""Primitives that behave as a function of JAX's own operations does, unless told otherwise."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Arrays: TypeAlias = Sequence[jax.Array]
Function: TypeAlias = Callable[..., Arrays]

#: What each primitive means: a function of its operands, and of its parameters by keyword.
MEANINGS: dict[Primitive, Function] = {}


def primitive(name: str, meaning: Function, outline: Function) -> Primitive:
    """`outline` is a cheap function whose results have the same types as the meaning's."""
    made = Primitive(f"sigmatower_{name}")
    made.multiple_results = True
    MEANINGS[made] = meaning

    @functools.lru_cache(256)
    def compiled(**params: Any) -> Function:
        return jax.jit(functools.partial(made.bind, **params))

    def types(*avals: Any, **params: Any) -> Any:
        return jax.make_jaxpr(functools.partial(outline, **params))(*avals).out_avals

    def jvp(arrays: Arrays, tangents: Arrays, **params: Any) -> Any:
        function = functools.partial(meaning, **params)
        return pushed(function, arrays, {i: tangents[i] for i in moving(tangents)})

    def vmap(arrays: Arrays, axes: Sequence[int | None], **params: Any) -> Any:
        results = jax.vmap(functools.partial(meaning, **params), tuple(axes))(*arrays)
        return results, [0] * len(results)

    def now(*arrays: jax.Array, **params: Any) -> Arrays:
        with jax.disable_jit(False):
            return compiled(**params)(*arrays)

    made.def_impl(now)
    made.def_abstract_eval(types)
    mlir.register_lowering(made, mlir.lower_fun(meaning, multiple_results=True))
    ad.primitive_jvps[made] = jvp
    batching.primitive_batchers[made] = vmap
    return made


def moving(tangents: Sequence[Any]) -> tuple[int, ...]:
    """The places of the tangents or cotangents that are not known to be zero."""
    return tuple(i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero)


def in_only(function: Function, arrays: Arrays, places: Sequence[int]) -> Function:
    """As a function of the operands in these places."""

    def restricted(*own: jax.Array) -> Arrays:
        given = dict(zip(places, own, strict=True))
        return list(function(*(given.get(i, x) for i, x in enumerate(arrays))))

    return restricted


def pushed(function: Function, arrays: Arrays, tangents: dict[int, jax.Array]) -> Any:
    """`jax.jvp` along the tangents of some operands."""
    own = [arrays[i] for i in tangents]
    return jax.jvp(in_only(function, arrays, [*tangents]), own, [*tangents.values()])


def varying(x: Any, *avals: Any) -> Any:
    """Under `shard_map`, x made to vary over all the devices that these types vary over.

    JAX's operations do the same, and it is what sums a shared weight's gradient over the devices.
    """
    axes = {axis for aval in avals for axis in aval.manual_axis_type.varying}
    missing = axes and axes - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def varying_alike(arrays: Sequence[Any]) -> list[Any]:
    avals = {jax.typeof(x) for x in arrays if isinstance(x, jax.core.Tracer)}
    avals = {aval for aval in avals if aval.manual_axis_type.varying}
    return [varying(x, *avals) for x in arrays]
