"""Run a chain on tensors one step at a time: on any device, under any transform."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_dispatch_mode, _TorchDispatchModeKey
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from sigmatower.backends.torch import onnx, op
from sigmatower.backends.torch.launch import empty
from sigmatower.kernels import stepwise
from sigmatower.kernels.chain import Apply, Chain, Gather, Linear, Unstack
from sigmatower.kernels.layout import Shape
from sigmatower.kernels.selections import Selection
from sigmatower.program.programs import Program

# Elements in a step's result when there is no gradient to keep it whole for.
_LARGEST_BATCH = 1 << 22


def is_traced() -> bool:
    modes = _TorchDispatchModeKey.FAKE, _TorchDispatchModeKey.PROXY
    return (
        torch.compiler.is_compiling()
        or any(_get_dispatch_mode(mode) is not None for mode in modes)
        or bool(_len_torch_dispatch_stack_pre_dispatch())
    )


def in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def _product(multiply: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    """In the chain's own dtype, even under autocast."""
    if not torch._C._is_any_autocast_enabled() or x.is_meta:
        return multiply(x, y)
    with torch.autocast(x.device.type, enabled=False):
        return multiply(x, y)


_linear = functools.partial(_product, torch.nn.functional.linear)
_matmul = functools.partial(_product, torch.matmul)


def _where_used(x: Tensor, gradient: Tensor, axis: int) -> Tensor:
    """Finite values stay, since the result may be differentiated in a gradient of zero."""
    return torch.where(gradient.any(axis, keepdim=True), x, x.nan_to_num(0, 0, 0))


class _CarefulLinear(torch.autograd.Function):
    """A run of x that is not finite adds nothing to the weight's gradient if its own is zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return _linear(x, weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        of_x = _linear(gradient, weight.T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return of_x, None
        x = _where_used(x, gradient, -1)
        runs = math.prod(x.shape[:-1])
        return of_x, _linear(*(y.reshape(runs, y.shape[-1]).T for y in (gradient, x)))


class _CarefulMatmul(_CarefulLinear):
    """The same for the rows of the first matrix and the columns of the second."""

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return _matmul(a, b)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return (
            _matmul(gradient, _where_used(b, gradient, -2).mT).sum_to_size(a.shape),
            _matmul(_where_used(a, gradient, -1).mT, gradient).sum_to_size(b.shape),
        )


def _multiply(a: Tensor, b: Tensor, singular: bool) -> Any:
    careful = singular and torch.is_grad_enabled() and not in_forward_mode()
    return (_CarefulMatmul.apply if careful else _matmul)(a, b)


class _Torch:
    matmul: Any = staticmethod(_multiply)

    def __init__(self, device: torch.device, indices: Mapping[Selection, Tensor]) -> None:
        self.device, self._indices = device, indices

    def here(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """A product takes a number from the host by value, where a copy would make it wait."""
        if x.device == self.device:
            return x.to(dtype)
        return torch.ones((), dtype=dtype, device=self.device) * x.to(dtype).reshape(())

    def apply(self, program: Program, operands: Sequence[Tensor], dtype: str) -> Tensor:
        first = operands[0]
        if first.dtype != getattr(torch, dtype) or first.device != self.device:
            first = self.here(first, getattr(torch, dtype))
        return op.run(program.key, [first, *operands[1:]])[0]

    def linear(self, x: Tensor, weight: Tensor, singular: bool) -> Tensor:
        if singular and torch.is_grad_enabled() and not in_forward_mode():
            return _CarefulLinear.apply(x, weight)  # type: ignore[no-untyped-call, no-any-return]
        return _linear(x, weight)

    def largest(self, x: Tensor, axes: Shape) -> Tensor:
        return x.detach().amax(axes)

    def permute(self, x: Tensor, axes: Shape) -> Tensor:
        return onnx.unstrided(x.permute(axes))

    def concatenate(self, pieces: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(pieces), -1) if len(pieces) > 1 else onnx.unstrided(pieces[0])

    def take(self, x: Tensor, selection: Selection) -> Tensor:
        index = self._indices.get(selection)
        index = _index(selection, x.device) if index is None else index
        return x.gather(-1, index.expand(*x.shape[:-1], -1))

    def zeros(self, shape: Shape, dtype: str) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)


def _device(arrays: Sequence[Tensor]) -> torch.device:
    return next((x.device for x in arrays if not x.is_cpu), arrays[0].device)


def indices(chain: Chain, arrays: Sequence[Tensor]) -> list[Tensor]:
    """The constants that `whole` needs, and makes if it is not given them."""
    return [_index(selection, _device(arrays)) for selection in stepwise.indexed(chain)]


def _index(selection: Selection, device: torch.device) -> Tensor:
    """A trace has its own tensors, which must not outlive it."""
    return (
        torch.tensor(selection.index, device=device)
        if is_traced() or torch._C._get_tracing_state()
        else _kept_index(selection, device)
    )


@functools.lru_cache(256)
def _kept_index(selection: Selection, device: torch.device) -> Tensor:
    """An ordinary tensor, whatever mode or transform its first use is under."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch(), _disable_current_modes():
        return torch.tensor(selection.index, device=device)


def whole(
    chain: Chain, arrays: Sequence[Tensor], rows: int, made: Sequence[Tensor] = ()
) -> list[Tensor]:
    """All rows at once."""
    library = _Torch(_device(arrays), dict(zip(stepwise.indexed(chain), made, strict=False)))
    if library.device.type != "cpu":
        moved = {i for step in chain.steps if not isinstance(step.op, Apply) for i in step.inputs}
        arrays = [library.here(x, x.dtype) if i in moved else x for i, x in enumerate(arrays)]
    outputs = stepwise.run(chain, arrays, rows, library)
    return [
        y.clone(memory_format=torch.contiguous_format) if shared else y
        for y, shared in zip(outputs, _aliased(chain), strict=True)
    ]


@functools.lru_cache(512)
def _aliased(chain: Chain) -> list[bool]:
    """For each output, whether it may be a view, or be saved for the gradient of a later step."""
    read = {index for step in chain.steps for index in step.inputs}
    # What `_CarefulLinear` returns may be a view, which torch forbids to change.
    views = {
        step.output
        for step in chain.steps
        if isinstance(step.op, Gather | Unstack) or (chain.singular and isinstance(step.op, Linear))
    }
    return [index in read or index in views for index in chain.outputs]


def gradients(
    chain: Chain,
    arrays: Sequence[Tensor],
    rows: int,
    seeds: Mapping[int, Tensor],
    wanted: Sequence[int],
) -> Sequence[Tensor]:
    """Run the chain again and let autograd find them, so that they can be differentiated too."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, since one input may be made from another, and that path is not ours to follow.
        aliases = [x.view_as(x) for x in arrays]
        outputs = dict(zip(chain.outputs, whole(chain, aliases, rows), strict=True))
    given, inputs = [i for i in seeds if outputs[i].requires_grad], [aliases[i] for i in wanted]
    found = (
        torch.autograd.grad(
            [outputs[i] for i in given],
            inputs,
            [seeds[i] for i in given],
            create_graph=again,
            allow_unused=True,
        )
        if given
        else [None] * len(inputs)
    )
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def batched(chain: Chain, arrays: Sequence[Tensor], rows: int) -> list[Tensor]:
    """A few rows at a time, so that memory is bounded. For plain tensors that need no gradient."""
    batch = max(1, _LARGEST_BATCH // _row_elements(chain))
    if rows <= batch:
        return whole(chain, arrays, rows)
    slots = chain.slots
    arrays = [
        x.reshape(stepwise.shape_of(slot, rows)) if slot.per_row else x
        for x, slot in zip(arrays, slots, strict=False)
    ]
    outputs = [
        empty(stepwise.shape_of(slots[i], rows), getattr(torch, slots[i].dtype))
        for i in chain.outputs
    ]
    for start in range(0, rows, batch):
        count = min(batch, rows - start)
        inputs, targets = (
            [
                x.narrow(-2, start, count) if slots[i].per_row else x
                for i, x in zip(indices, side, strict=True)
            ]
            for indices, side in ((chain.inputs, arrays), (chain.outputs, outputs))
        )
        results = stepwise.run(chain, inputs, count, _Torch(arrays[0].device, {}))
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)
    return outputs


@functools.lru_cache(512)
def _row_elements(chain: Chain) -> int:
    """The most elements that a step makes for each row."""
    made = (
        (slot.size or 1) * (step.op.terms if isinstance(step.op, Apply) else slot.width)
        for step in chain.steps
        if (slot := chain.slots[step.output]).per_row
    )
    return max([1, *made])
