"""A chain as three primitives: its values, their tangents, and the transpose of that.

On the CPU the first and the last are the fused passes. Everything else, such as another device, a
second differentiation or a batch of weights, follows from what they mean in XLA's own operations.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from sigmatower.backends.jax import steps
from sigmatower.backends.jax.ffi import Pass
from sigmatower.backends.jax.primitives import (
    Arrays,
    Function,
    in_only,
    moving,
    primitive,
    pushed,
    varying_alike,
)
from sigmatower.kernels.chain import Chain, split
from sigmatower.kernels.cpu import fusion, threads
from sigmatower.kernels.stepwise import shape_of

Places = tuple[int, ...]


class Work(NamedTuple):
    chain: Chain
    rows: int
    #: Vectors of rows in a tile.
    groups: int
    #: The inputs whose gradients the saved block serves.
    wanted: Places = ()

    @property
    def fused(self) -> fusion.Fused:
        return fusion.fused(self.chain, self.groups, self.wanted)

    @property
    def function(self) -> Function:
        return functools.partial(steps.run, chain=self.chain, rows=self.rows)

    def __repr__(self) -> str:
        return f"{len(self.chain.steps)} steps on {self.rows} rows"


def obstacle(chain: Chain, rows: int) -> str:
    """Why a chain is left to XLA, or "" if it is fused."""
    if jax.default_backend() != "cpu":
        return f"the device is a {jax.default_backend()}"
    if jax.export.is_symbolic_dim(rows):
        return "the number of points is symbolic"
    return fusion.profile(chain).obstacle(rows)


def run(chain: Chain, arrays: Arrays, rows: int) -> Arrays:
    """The outputs, each in `shape_of` its slot."""
    if obstacle(chain, rows):
        return list(steps.run(*arrays, chain=chain, rows=rows))
    if fusion.profile(chain).heavy_shared:
        first, second, positions = split(chain)
        shared = steps.run(*arrays, chain=first, rows=rows)
        both = [*shared, *run(second, [*arrays, *shared], rows)]
        return [both[i] for i in positions]
    work = Work(chain, rows, fusion.tile_groups(chain, rows))
    pairs = zip(arrays, chain.slots, strict=False)
    # The kernels trust these shapes and dtypes.
    checked = [jnp.asarray(x, slot.dtype).reshape(shape_of(slot, rows)) for x, slot in pairs]
    outputs: Arrays = forward_p.bind(*varying_alike(checked), work=work)[1:]
    return outputs


def _zeros(like: jax.Array, work: Work, slots: Sequence[int]) -> list[jax.Array]:
    own = [work.chain.slots[i] for i in slots]
    return [jnp.zeros_like(like, slot.dtype, shape_of(slot, work.rows)) for slot in own]


def _blank(like: jax.Array, work: Work) -> jax.Array:
    """In place of the saved block."""
    return jnp.zeros_like(
        like, jnp.uint8, (work.fused.saved_bytes(work.rows) if work.wanted else 0,)
    )


def _forward(*arrays: jax.Array, work: Work) -> Arrays:
    return [_blank(arrays[0], work), *work.function(*arrays)]


def _tangents(saved: jax.Array, *arrays: jax.Array, work: Work) -> Arrays:
    count = len(work.chain.inputs)
    tangents = dict(zip(work.wanted, arrays[count:], strict=True))
    return list(pushed(work.function, arrays[:count], tangents)[1])


def _backward(saved: jax.Array, *arrays: jax.Array, work: Work, given: Places) -> Arrays:
    count = len(work.chain.inputs)
    function = in_only(work.function, arrays[:count], work.wanted)

    def seeded(*own: jax.Array) -> Arrays:
        outputs = function(*own)
        return [outputs[i] for i in given]

    return list(jax.vjp(seeded, *(arrays[i] for i in work.wanted))[1](list(arrays[count:])))


#: The inputs to (the saved block, *the outputs).
forward_p = primitive(
    "forward",
    _forward,
    lambda x, *_, work: [_blank(x, work), *_zeros(x, work, work.chain.outputs)],
)
#: (the saved block, *the inputs, *the tangents of those wanted) to the outputs' tangents.
tangents_p = primitive(
    "tangents", _tangents, lambda _, x, *__, work: _zeros(x, work, work.chain.outputs)
)
#: (the saved block, *the inputs, *the gradients of the outputs `given`) to those of the wanted.
backward_p = primitive(
    "backward", _backward, lambda _, x, *__, work, given: _zeros(x, work, work.wanted)
)


def _forward_jvp(arrays: Arrays, tangents: Arrays, *, work: Work) -> Any:
    own = work._replace(wanted=moving(tangents))
    saved, *outputs = forward_p.bind(*arrays, work=own)
    moved = tangents_p.bind(saved, *arrays, *(tangents[i] for i in own.wanted), work=own)
    if own != work:
        saved = forward_p.bind(*arrays, work=work)[0] if work.wanted else _blank(arrays[0], work)
    return [saved, *outputs], [ad.Zero(jax.typeof(saved).to_tangent_aval()), *moved]


def _forward_vmap(arrays: Arrays, axes: Sequence[int | None], *, work: Work) -> Any:
    """A batched backward pass reads no saved block, so XLA drops the loop that would make them."""
    outputs = jax.vmap(work.function, tuple(axes))(*arrays)
    if not work.wanted:
        return [_blank(arrays[0], work), *outputs], [None] + [0] * len(outputs)
    batched = {i: axis for i, axis in enumerate(axes) if axis is not None}
    one = in_only(functools.partial(forward_p.bind, work=work), arrays, [*batched])
    saved = jax.lax.map(
        lambda own: one(*own)[0], [jnp.moveaxis(arrays[i], batched[i], 0) for i in batched]
    )
    return [saved, *outputs], [0] * (1 + len(outputs))


def _transpose(seeds: Arrays, saved: jax.Array, *arrays: Any, work: Work) -> Any:
    count, given = len(work.chain.inputs), moving(seeds)
    if not given:
        return [None] * (1 + len(arrays))
    gradients = backward_p.bind(
        saved, *arrays[:count], *(seeds[i] for i in given), work=work, given=given
    )
    pairs = zip(gradients, arrays[count:], strict=True)
    return [None] * (1 + count) + [g if ad.is_undefined_primal(x) else None for g, x in pairs]


@functools.lru_cache(256)
def _pass(work: Work, given: Places | None, count: int) -> Pass:
    """The backward pass for these outputs, or for None the forward pass, on `count` threads."""
    chain, inputs = work.chain, len(work.chain.inputs)
    order: Sequence[int]
    if given is None:
        table = work.fused.forward
        order = [inputs, *range(inputs), *range(inputs + 1, inputs + 1 + len(chain.outputs))]
    else:
        table = work.fused.backward(tuple(chain.outputs[i] for i in given), chain.singular)
        order = range(1 + inputs + len(given) + len(work.wanted))
    return Pass(f"{chain.key}, {work[2:]}, {given}", table, work.rows, count, order)


def _lowering(meaning: Function) -> Callable[..., Any]:
    def lower(context: Any, *operands: Any, **params: Any) -> Any:
        module = context.module_context
        # XLA can share out only its own operations, and an export must run without this process.
        if _is_partitioned(module.axis_context) or module.lowering_parameters.for_export:
            return mlir.lower_fun(meaning, multiple_results=True)(context, *operands, **params)
        called = _pass(params["work"], params.get("given"), threads.count())
        module.add_keepalive(called)
        results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in context.avals_out]
        function = mlir.lower_fun(lambda *arrays: called(arrays, results), multiple_results=True)
        return function(context, *operands)

    return lower


def _is_partitioned(context: Any) -> bool:
    if isinstance(context, mlir.SPMDAxisContext):  # inside `shard_map`
        return any(
            n > 1 for axis, n in context.mesh.shape.items() if axis not in context.manual_axes
        )
    return bool(context.num_devices > 1)


ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_transposes[tangents_p] = _transpose
batching.primitive_batchers[forward_p] = _forward_vmap
mlir.register_lowering(forward_p, _lowering(_forward), platform="cpu")
mlir.register_lowering(backward_p, _lowering(_backward), platform="cpu")
