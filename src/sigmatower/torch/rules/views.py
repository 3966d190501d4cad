"""Views. torch finds their strides on a tensor with no memory, so one rule serves them all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sigmatower.torch.jet import views
from sigmatower.torch.jet.registry import Section, name_of, spellings
from sigmatower.torch.jet.tensor import Jet
from sigmatower.torch.jet.views import View

rule = Section(__name__)
aten = torch.ops.aten


def twin_of(x: Any) -> Any:
    return x.twin if type(x) is Jet else x


def viewed(name: str, x: Jet, found: Tensor) -> Jet:
    """What an operation that gave `found` for the twin of x gives for x."""
    if found is x.twin:
        return x
    if found.dtype != x.dtype:
        raise NotImplementedError(f"{name} as another dtype has no derivative; use .to(dtype)")
    if torch._C._is_alias_of(found, x.twin):  # type: ignore[attr-defined]
        return x.viewed(name, View.of(found))
    # Where `reshape` can take no view, it copies.
    return Jet.of(x.call, views.read(x.call, name, x.content, View.of(found), x.dtype), x.dtype)


def _viewing(operation: Any) -> Callable[..., Any]:
    name, take = name_of(operation), operation if callable(operation) else operation.__get__

    def apply(input: Any, *args: Any, **kwargs: Any) -> Any:
        others = {key: twin_of(arg) for key, arg in kwargs.items()}
        found = take(twin_of(input), *map(twin_of, args), **others)
        if type(input) is not Jet:  # the jet only gave its shape
            return found
        if isinstance(found, Tensor):
            return viewed(name, input, found)
        return tuple([viewed(name, input, piece) for piece in found])

    return apply


def _in_place(name: str) -> Callable[..., Jet]:
    return lambda input, *args, **kwargs: input.become(getattr(input, name)(*args, **kwargs))


def _of_each(operation: Any) -> Callable[..., Any]:
    def apply(*tensors: Any) -> Any:
        if len(tensors) == 1 and isinstance(tensors[0], Tensor):
            return _viewing(operation)(tensors[0])
        return tuple(map(operation, tensors[0] if len(tensors) == 1 else tensors))

    return apply


for _operation in spellings(
    *("view", "reshape", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "view_as"),
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "reshape_as"),
    *("T", "mT", "H", "mH", "adjoint", "expand", "expand_as", "broadcast_to", "diagonal"),
    *("select", "narrow", "unbind", "split", "split_with_sizes", "chunk", "tensor_split"),
    *("hsplit", "vsplit", "dsplit", Tensor.unfold, "as_strided", aten.slice, aten.alias),
):
    rule(_operation, aliasing=True)(_viewing(_operation))
for _operation in spellings("atleast_1d", "atleast_2d", "atleast_3d"):
    rule(_operation, aliasing=True)(_of_each(_operation))
for _name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims"):
    rule(f"{_name}_", aliasing=True)(_in_place(_name))
rule(aten._unsafe_view, aliasing=True)(lambda input, size: input.view(size))


@rule("broadcast_tensors")
def broadcast_tensors(*tensors: Any) -> tuple[Any, ...]:
    tensors = tensors if isinstance(tensors[0], Tensor) else tensors[0]
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x.expand(shape) for x in tensors)


@rule("clone", aliasing=True)
def clone(input: Jet, *, memory_format: Any = None) -> Jet:
    window = None
    if memory_format in (None, torch.preserve_format):
        window = input.window and views.packed(input.window)
    elif memory_format is not torch.contiguous_format:
        like = torch.empty_like(input.twin, memory_format=memory_format)
        window = None if like.is_contiguous() else View.of(like)
    return Jet.of(input.call, input.content, input.dtype, window)


@rule("contiguous", aliasing=True)
def contiguous(input: Jet, memory_format: Any = torch.contiguous_format) -> Jet:
    same = input.twin.is_contiguous(memory_format=memory_format)
    return input if same else clone(input, memory_format=memory_format)
