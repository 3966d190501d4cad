"""Linear operations along features."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sigmatower.jets import graph, products, reductions
from sigmatower.torch.jet import selections
from sigmatower.torch.jet.building import (
    along,
    apart,
    axes_of,
    cast,
    check_dtypes,
    features,
    first_jet,
    is_static,
    mapped,
    moved,
    total,
)
from sigmatower.torch.jet.call import on_host
from sigmatower.torch.jet.points import SUMMED, Points, mixing
from sigmatower.torch.jet.registry import Section, name_of
from sigmatower.torch.jet.tensor import Jet
from sigmatower.torch.rules.moving import cat

rule = Section(__name__)

# Elements in the patches of one point's image. Past this, torch's convolution takes less memory.
_MOST_PATCHES = 1 << 15


def floating(name: str, x: Jet, dtype: torch.dtype | None) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        raise RuntimeError(f"{name} needs a floating-point dtype, got {dtype}")
    return cast(x, dtype)


def counted(name: str, x: Any, dim: Any, dtype: torch.dtype, *args: Any) -> Any:
    """A sum or product in whole numbers, which is a plain tensor."""
    features(name, x, dim)
    return getattr(x.to(dtype), name)(*(() if dim is None else (dim, *args)), dtype=dtype)


@rule("sum")
def sum_(input: Jet, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype and not dtype.is_floating_point:
        return counted("sum", input, dim, dtype, keepdim)
    x = cast(input, dtype)
    if dim is None and x.points.axes and not (x.points.rows or keepdim):  # as in grad(u.sum(), x)
        node = graph.reshape(graph.reduced(x.node, tuple(range(x.ndim))), ())
        return x.like(node, Points(SUMMED, ()))
    return total("sum", x, dim, keepdim)


@rule("mean")
def mean(input: Jet, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return along("mean", reductions.mean, floating("mean", input, dtype), dim, keepdim)


rule("trace")(lambda input: total("trace", input.diagonal(), None))


def running(name: str, combine: Any, input: Jet, dim: int, dtype: Any = None) -> Any:
    if dtype and not dtype.is_floating_point:
        return counted(name, input, dim, dtype)
    x, axes = cast(input, dtype), features(name, input, dim)
    return x.like(reductions.scan(combine, x.node, *axes) if axes else x.node)


rule("cumsum")(lambda input, dim, *, dtype=None: running("cumsum", operator.add, input, dim, dtype))


@rule("diff")
def diff(input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    parts = [x for x in (prepend, input, append) if x is not None]
    x = cat(parts, dim, name="diff") if parts[1:] and n else input.clone()
    features("diff", x, dim)
    for _ in range(min(n, x.shape[dim])):
        x = x.narrow(dim, 1, x.shape[dim] - 1) - x.narrow(dim, 0, x.shape[dim] - 1)
    return x


def _spread(name: str, input: Any, dim: int, index: Tensor, source: Any) -> Any:
    """What this operation makes of the source, and of zeros in place of the input."""
    if type(source) is not Jet:
        return getattr(source.new_zeros(input.shape), name)(dim, index, source)
    call, shape, index = source.call, input.shape, index.clone()

    def put(values: Tensor) -> Tensor:
        return getattr(values.new_zeros(shape), name)(dim, index, values)  # type: ignore[no-any-return]

    points = source.points
    lengths = (x.shape[own.axis] for own in points.axes for x in (source, input))
    uneven = name.startswith("scatter") and any(
        index.shape[a] != shape[a] for a, _, _ in points.axes
    )
    if (
        points.touches(axes_of(source.ndim, dim))
        or points.rows
        or uneven
        or len(set(lengths)) > len(points.axes)
    ):
        points = selections.after_sums(call, name, put, [source.placed])
    if type(input) is Jet and input.points != points:
        raise mixing(name)
    return mapped(name, put, source, points)


@rule("index_add")
def index_add(input: Any, dim: int, index: Tensor, source: Any, *, alpha: float = 1) -> Any:
    return input + _spread("index_add", input, dim, index, source if alpha == 1 else alpha * source)


@rule("scatter_add")
def scatter_add(input: Any, dim: int, index: Tensor, src: Any) -> Any:
    return input + _spread("scatter_add", input, dim, index, src)


def _overwritten(name: str, input: Any, dim: int, index: Tensor, source: Any) -> Any:
    if type(source) is Jet and (
        is_static(index) or source.points.touches(axes_of(source.ndim, dim))
    ):
        return moved(name, lambda a, b: getattr(a, name)(dim, index, b), input, source)
    mask = _spread(name, input, dim, index, index.new_ones(source.shape, dtype=torch.bool))
    return _spread(name, input, dim, index, source).where(mask, input)


rule("index_copy")(
    lambda input, dim, index, source: _overwritten("index_copy", input, dim, index, source)
)


@rule("scatter")
def scatter(input: Any, dim: int, index: Tensor, src: Any = None, **options: Any) -> Any:
    src = options.pop("value", src)
    if options:
        raise NotImplementedError("scatter has no rule with `reduce`; use scatter_add")
    if not isinstance(src, Tensor):
        src = torch.full_like(index, src, dtype=input.dtype)
    return _overwritten("scatter", input, dim, index, src)


def _on_images(name: str, x: Jet, rank: int, operation: Any) -> Jet:
    apart(name, x, range(-rank, 0))
    return mapped(name, operation, x)


def _pooling(operation: Any, rank: int) -> Any:
    def apply(input: Jet, *args: Any, **kwargs: Any) -> Jet:
        return _on_images(name_of(operation), input, rank, lambda x: operation(x, *args, **kwargs))

    return apply


rule(functional.interpolate)(
    lambda input, *a, **k: _pooling(functional.interpolate, input.ndim - 2)(input, *a, **k)
)


@functools.lru_cache(256)
def _patches(
    operation: Any, image: torch.Size, window: torch.Size, options: tuple[Any, ...]
) -> graph.Table:
    """Which pixel each element of the window meets, found by convolving the pixels' numbers."""
    with on_host():
        pixels = torch.arange(1, 1 + image.numel(), dtype=torch.float64, device="cpu")
        picks = torch.eye(window.numel(), dtype=torch.float64, device="cpu").view(-1, 1, *window)
        picks = picks.transpose(0, 1) if "transpose" in operation.__name__ else picks
        found = operation(pixels.view(1, *image), picks, **dict(options))
        return graph.Table.of(found.round().numpy() - 1)


def _convolution(operation: Any, rank: int) -> Any:
    name = name_of(operation)
    transposed = "transpose" in name
    names = ("output_padding", "groups", "dilation") if transposed else ("dilation", "groups")

    def apply(input: Any, weight: Any, bias: Any = None, *args: Any, **options: Any) -> Any:
        options |= zip(("stride", "padding", *names), args, strict=False)
        if type(input) is not Jet and type(weight) is not Jet:
            result = operation(input, weight, **options)
        elif input.ndim == rank + 1:
            apart(name, input, range(-rank - 1, 0))
            result = apply(input[None], weight, **options)[0]
        else:
            result = _convolved(operation, input, weight, options, transposed)
        return result if bias is None else result + bias.view(-1, *[1] * rank)

    return apply


def _convolved(
    operation: Any, input: Any, weight: Any, options: dict[str, Any], transposed: bool
) -> Jet:
    name, like = name_of(operation), first_jet([input, weight])
    apart(name, input, range(1 - input.ndim, 0))
    apart(f"{name} with a weight that depends on x", weight, range(-weight.ndim, 0))
    check_dtypes(name, input, weight)
    blanks = (torch.empty(x.shape, device="meta") for x in (input, weight))
    shape = operation(*blanks, **options).shape  # torch checks the arguments
    if type(weight) is not Jet:
        each = input.node.shape[:2] + shape[2:] + weight.shape[2:]
        if torch.Size(each).numel() > _MOST_PATCHES:
            kept = weight.to(getattr(torch, input.node.dtype), copy=True)
            like.call.check_closure(weight)
            return mapped(name, lambda x: operation(x, kept, **options), input)
    groups = options.pop("groups", 1)
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    frozen = tuple((key, tuple(v) if isinstance(v, list) else v) for key, v in options.items())
    patches = _patches(operation, input.shape[2:], weight.shape[2:], frozen)
    x, w = (y.node if type(y) is Jet else like.call.operand(y, like.dtype) for y in (input, weight))
    return like.like(products.convolution(x, w, patches, groups))


for _rank in (1, 2, 3):
    for _name in (f"conv{_rank}d", f"conv_transpose{_rank}d"):
        rule(_name)(_convolution(getattr(functional, _name), _rank))
    for _name in (f"avg_pool{_rank}d", f"adaptive_avg_pool{_rank}d"):
        rule(_name)(_pooling(getattr(functional, _name), _rank))
