"""Picking features by size. The values choose, and the channels follow: a kink at every tie."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sigmatower.jets import functions, graph, reductions
from sigmatower.torch.jet.building import along, apart, check_jump, features, value_of
from sigmatower.torch.jet.registry import Section, name_of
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
        if dim is None and name in ("max", "min"):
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


def _max_pooling(operation: Any, rank: int) -> Callable[..., Any]:
    """torch's pooling functions all come down to an ATen operation that gives the indices."""
    name = name_of(operation).removesuffix("_with_indices")

    def apply(input: Jet, *args: Any) -> Any:
        apart(name, input, range(-rank, 0))
        _, indices = operation(input.value, *map(value_of, args))
        values = _gathered(name, input.flatten(-rank), -1, indices.flatten(-rank))
        return values.reshape(indices.shape), indices

    return apply


rule("amax")(_extreme("amax", 1))
rule("amin")(_extreme("amin", -1))
for _name in ("max", "min", "median", "nanmedian", "cummax", "cummin"):
    rule(_name)(_picking(_name, 0, None))
rule("sort")(_picking("sort", 0, -1))
rule("topk")(_picking("topk", 1, -1))
rule("kthvalue")(_picking("kthvalue", 1, -1))
rule("argmax")(_position("argmax", None))
rule("argmin")(_position("argmin", None))
rule("argsort")(_position("argsort", -1))
for _rank in (2, 3):
    for _name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d"):
        _operation = getattr(torch.ops.aten, _name.format(_rank))
        rule(_operation)(_max_pooling(_operation, _rank))
