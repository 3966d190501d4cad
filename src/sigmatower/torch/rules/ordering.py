"""Picking features by size. The values choose, and the channels follow: a kink at every tie."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sigmatower.jets import functions, graph, reductions
from sigmatower.torch.jet.building import along, apart, check_jump, features, value_of
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet

rule = Section(__name__)


def _gathered(name: str, x: Any, axis: int, indices: Tensor) -> Any:
    picked = x.gather(axis, indices)
    return picked.like(graph.with_kinks(picked.node, functions.kink(name, 1, x.node)))


def _extreme(name: str, sign: int) -> Callable[..., Any]:
    def build(node: graph.Node, axes: tuple[int, ...]) -> graph.Node:
        return reductions.extreme(name, node, axes, sign)

    return lambda input, dim=None, keepdim=False: along(name, build, input, dim, keepdim)


def _picking(name: str, position: int, default: int | None) -> Callable[..., Any]:
    """For an operation that returns (values, indices), and takes `dim` at this position."""

    def apply(input: Any, *args: Any, **kwargs: Any) -> Any:
        dim = args[position] if args[position:] else kwargs.get("dim", default)
        if "other" in kwargs or isinstance(dim, Tensor):
            return getattr(torch, f"{name}imum")(input, *args, **kwargs)
        features(name, input, dim)
        if dim is None and name != "median":
            return _extreme(name, 1 if name == "max" else -1)(input)
        if dim is None:
            return apply(input.flatten(), 0)[0]
        (axis,) = features(name, input, dim) or (0,)
        found = getattr(torch, name)(value_of(input), *args, **kwargs)
        kept = found.indices.ndim == input.ndim
        values = _gathered(
            name, input, axis, found.indices if kept else found.indices.unsqueeze(axis)
        )
        return type(found)((values if kept else values.squeeze(axis), found.indices))

    return apply


def _position(name: str, default: int | None) -> Callable[..., Any]:
    """Indices are a plain tensor, and they jump where the values have their kink."""

    def apply(input: Jet, *args: Any, **kwargs: Any) -> Any:
        features(name, input, args[0] if args else kwargs.get("dim", default))
        check_jump(name, input)
        return getattr(torch, name)(input.value, *args, **kwargs)

    return apply


def _max_pooling(name: str, rank: int) -> Callable[..., Any]:
    def apply(input: Jet, *args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
        apart(name, input, range(-rank, 0))
        _, indices = getattr(functional, name)(
            value_of(input), *args, return_indices=True, **kwargs
        )
        planes = input.reshape(*input.shape[:-rank], math.prod(input.shape[-rank:]))
        values = _gathered(name, planes, -1, indices.flatten(-rank)).reshape(indices.shape)
        return (values, indices) if return_indices else values

    return apply


rule("amax")(_extreme("amax", 1))
rule("amin")(_extreme("amin", -1))
for _name in ("max", "min", "median"):
    rule(_name)(_picking(_name, 0, None))
rule("sort")(_picking("sort", 0, -1))
rule("topk")(_picking("topk", 1, -1))
rule("kthvalue")(_picking("kthvalue", 1, -1))
rule("argmax")(_position("argmax", None))
rule("argmin")(_position("argmin", None))
rule("argsort")(_position("argsort", -1))
for _rank in (1, 2, 3):
    for _name in (f"max_pool{_rank}d", f"adaptive_max_pool{_rank}d"):
        rule(getattr(functional, _name))(_max_pooling(_name, _rank))
