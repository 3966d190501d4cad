"""Casts, and new tensors made in the likeness of another."""

from typing import Any

import torch
from torch import Tensor

from sigmatower.jets import graph
from sigmatower.torch.jet.building import check_jump
from sigmatower.torch.jet.call import working
from sigmatower.torch.jet.points import Placed
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet, constant

rule = Section(__name__)


def _blank(x: Any, shape: Any = ()) -> Any:
    """A plain tensor with a jet's dtype and device."""
    if type(x) is not Jet:
        return x
    return torch.empty((), dtype=x.dtype, device=x.call.device).expand(shape)


def _casting(name: str) -> Any:
    def apply(input: Any, *args: Any, memory_format: Any = None, **kwargs: Any) -> Any:
        kwargs = {key: _blank(arg) for key, arg in kwargs.items()}
        like = getattr(blank := _blank(input), name)(*map(_blank, args), **kwargs)
        if type(input) is not Jet or isinstance(like, str):
            return like
        if not like.is_floating_point():
            check_jump(f"a cast to {like.dtype}", input)
            return input.value.to(like)
        if memory_format not in (None, torch.preserve_format):
            input = input.contiguous(memory_format=memory_format)
        if like is blank:
            return input
        # All the work of a call runs on the device of x, and the results stay there.
        node = graph.cast(input.node, working(like.dtype))
        return Jet.of(input.call, Placed(node, input.points), like.dtype, input.clone().window)

    return apply


def _creating(operation: Any) -> Any:
    def apply(input: Any, *args: Any, **kwargs: Any) -> Any:
        if any(type(arg) is Jet for arg in (*args, *kwargs.values())):
            raise NotImplementedError(
                f"{operation.__name__} would copy a value without its derivatives; use clone, "
                "expand or torch.stack"
            )
        made = operation(_blank(input, input.shape), *args, **kwargs)
        return constant(input.call, made) if made.is_floating_point() else made

    return apply


for _name in ("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"):
    rule(getattr(Tensor, _name))(_casting(_name))
rule(torch.ops.aten._to_copy, torch.ops.aten.to)(
    lambda input, *, dtype=None, memory_format=None, **placement: input.to(
        dtype or input.dtype, memory_format=memory_format
    ).clone()
)
for _name in ("long", "int", "short", "bool"):
    rule(getattr(Tensor, _name))(_casting(_name))
for _name in ("zeros", "ones", "empty", "full", "rand", "randn"):
    rule(f"{_name}_like")(_creating(getattr(torch, f"{_name}_like")))
for _name in ("zeros", "ones", "empty", "full", "tensor"):
    rule(f"new_{_name}")(_creating(getattr(Tensor, f"new_{_name}")))
rule("new")(_creating(Tensor.new))
