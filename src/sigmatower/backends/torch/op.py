"""The operator `sigmatower::run`, right under every kind of differentiation in torch.

Its derivative is the same operator on the program's `vjp` or `jvp`, so every order follows.
`torch.library.custom_op` and a plain `autograd.Function` return wrong numbers, with no error, under
nested forward mode. Hence torch's private symbols.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _get_tracing_state,
    _has_storage,
    _len_torch_dispatch_stack,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_compiling

from sigmatower.backends.torch import aten, cuda, launch, onnx
from sigmatower.backends.torch.launch import Turned
from sigmatower.backends.torch.memory import recalled
from sigmatower.program.programs import program_for

_library = torch.library.Library("sigmatower", "DEF")
_library.define("run(str program, Tensor[] operands) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
operator = torch.ops.sigmatower.run.default

running_ddp_module: Callable[[], Any] = (
    torch.nn.parallel.DistributedDataParallel._get_active_ddp_module
)

_BEFORE_DISPATCH = torch._C.DispatchKey.PreDispatch
_PLAIN_TYPES = Tensor, torch.nn.Parameter


def is_plain(tensors: Iterable[Tensor], or_cuda: bool = False) -> bool:
    """Whether these are ordinary CPU tensors, with nothing tracing or transforming the call."""
    if (
        is_compiling()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _dispatch_tls_is_dispatch_key_included(_BEFORE_DISPATCH)
        or forward_ad._current_level >= 0
        or _get_tracing_state()
    ):
        return False
    for x in tensors:  # a generator would double the cost of a small call
        here = x.is_cpu or (or_cuda and x.is_cuda)
        if not (type(x) in _PLAIN_TYPES and here and _has_storage(x)):
            return False
        if x._is_zerotensor():  # it has no memory until the dispatcher gives it some
            return False
    return True


def version(tensor: Tensor) -> int:
    """How often a tensor has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def run(key: str, operands: Sequence[Tensor], turned: Turned = ()) -> Sequence[Tensor]:
    """The results of the program with this key. Plain calls skip the dispatcher's 10 µs.

    The operands `turned` are matrices that hold their stack on the second axis. Views of them would
    cost a small call a fifth of its time.
    """
    results: Sequence[Tensor]
    plan = _cpu_plan(key, operands, turned)
    if plan is None and turned:
        return run(key, transposed(operands, turned))
    if plan is None and not is_plain(operands, cuda.enabled and operands[0].is_cuda):
        results = (onnx.for_onnx if torch.onnx.is_in_onnx_export() else operator)(key, operands)
    elif torch.is_grad_enabled() and torch._C._any_requires_grad(*operands):
        results = _Direct.apply((key, turned, plan), *operands)  # type: ignore[attr-defined]
    else:
        results = plan(operands) if plan else _launch(key, operands)
    return results


def transposed(tensors: Sequence[Tensor], turned: Turned) -> list[Tensor]:
    return [x.T if i in turned else x for i, x in enumerate(tensors)]


def _cpu_plan(key: str, operands: Sequence[Tensor], turned: Turned) -> launch.Plan | None:
    """The plan of a plain call on the CPU."""
    first = operands[0]
    if type(first) not in _PLAIN_TYPES or not is_plain(()):
        return None
    return recalled(_new_plan, operands, key, turned, first.shape)


def _new_plan(operands: Sequence[Tensor], key: str, turned: Turned, _: Any) -> launch.Plan | None:
    return launch.plan_for(key, operands, turned) if is_plain(operands) else None


def _launch(key: str, operands: Sequence[Tensor]) -> list[Tensor]:
    return launch.on_cpu(key, operands) if operands[0].is_cpu else cuda.on_cuda(key, operands)


@functools.lru_cache(1024)
def _vjp(key: str, needed: tuple[bool, ...], *missing: bool) -> tuple[str, tuple[int, ...]]:
    wanted = tuple(i for i, need in enumerate(needed[1:]) if need)
    given = tuple(i for i, absent in enumerate(missing) if not absent)
    return f"vjp({key}, {wanted}, {given})", wanted


def _backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    seeds = [gradient for gradient in gradients if gradient is not None]
    if not seeds:
        return (None,) * len(needed)
    key, turned = ctx.call[:2]
    key, wanted = _vjp(key, needed, *[gradient is None for gradient in gradients])
    operands = [*ctx.saved_tensors, *seeds]
    plan = None if torch.is_grad_enabled() else _cpu_plan(key, operands, turned)
    found: list[Any] = [None] * len(needed)
    results = plan(operands) if plan else run(key, transposed(operands, turned))
    for i, result in zip(wanted, results, strict=True):
        found[i + 1] = result.T if not plan and i in turned else result
    return tuple(found)


class _Direct(_SingleLevelFunction):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[str, Turned, launch.Plan | None], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        key, _, plan = ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        return tuple(plan(operands) if plan else _launch(key, operands))

    backward = staticmethod(_backward)


class _Dispatched(_SingleLevelFunction):
    @staticmethod
    def forward(call: tuple[str, bool, bool], *operands: Tensor) -> tuple[Tensor, ...]:
        # apply() switched both modes off; outer torch.func levels need the caller's back.
        key, reverse, forward = call
        with (
            torch.set_grad_enabled(reverse),
            forward_ad._set_fwd_grad_enabled(forward),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return tuple(operator(key, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0][0], ()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        # Without forward mode re-enabled, jacfwd(jacfwd) is zero; without level=0,
        # compile(hessian) recurses for ever.
        given = tuple(i for i, tangent in enumerate(tangents[1:]) if tangent is not None)
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
            seeds = [tangent for tangent in tangents[1:] if tangent is not None]
            return tuple(operator(f"jvp({ctx.call[0]}, {given})", primals + seeds))


def _differentiable(key: str, operands: Sequence[Tensor]) -> list[Tensor]:
    if torch.onnx.is_in_onnx_export():  # of a graph that was exported before
        return onnx.for_onnx(key, operands)
    call = key, torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()
    with enable_single_level_autograd_function():
        return list(_Dispatched.apply(call, *operands))  # type: ignore[attr-defined]


def _batched(
    info: Any, dims: tuple[None, Sequence[int | None]], key: str, operands: Sequence[Tensor]
) -> tuple[list[Tensor], list[int]]:
    """The batch becomes the first axis that broadcasts. A sum is taken for each sample apart."""
    program = program_for(key, operands)
    stacked = [int(size > 0) for size in program.sizes]
    summed = {result.like for result in program.results}
    moved = [
        x.movedim(dim, axis)
        if dim is not None
        else x.unsqueeze(axis).expand(
            *x.shape[:axis], info.batch_size if i in summed else 1, *x.shape[axis:]
        )
        for i, (x, dim, axis) in enumerate(zip(operands, dims[1], stacked, strict=True))
    ]
    rank = max(x.ndim - axis for x, axis in zip(moved, stacked, strict=True))
    aligned = [
        x[(slice(None),) * (axis + 1) + (None,) * (rank - x.ndim + axis)]
        for x, axis in zip(moved, stacked, strict=True)
    ]
    results = [
        y if result.like is None else y.reshape(moved[result.like].shape)
        for y, result in zip(operator(key, aligned), program.results, strict=True)
    ]
    return results, [int(result.stacked) for result in program.results]


def _batched_the_old_way(key: str, operands: Sequence[Tensor]) -> list[Tensor]:
    """`is_grads_batched` and `vectorize=True` use an older vmap, which hides its level."""
    for level in itertools.count():
        # An operand that is not batched at this level comes back with a batch of none.
        opened = [torch._remove_batch_dim(x, level, 0, 0) for x in operands]
        if size := max(len(x) for x in opened):
            break
        if level == 63:  # torch's deepest
            raise ValueError("cannot differentiate an empty batch of gradients")
    dims = [0 if len(x) else None for x in opened]
    inputs = [x if len(x) else given for x, given in zip(opened, operands, strict=True)]
    results, axes = _batched(SimpleNamespace(batch_size=size), (None, dims), key, inputs)
    return [torch._add_batch_dim(y, axis, level) for y, axis in zip(results, axes, strict=True)]


_library.impl("run", _batched_the_old_way, "Batched")
_library.impl("run", launch.on_cpu, "CPU")
_library.impl("run", cuda.on_cuda, "CUDA")
_library.impl("run", aten.as_aten, "CompositeExplicitAutograd")
_library.impl("run", _differentiable, "Autograd")
torch.library.register_fake("sigmatower::run", launch.shapes_only, lib=_library)
torch.library.register_vmap("sigmatower::run", _batched, lib=_library)
