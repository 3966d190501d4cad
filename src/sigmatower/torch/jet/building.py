"""What rules are written with: from torch's arguments to nodes, and from nodes to jets."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sigmatower.backends.torch.op import is_plain
from sigmatower.jets import graph, kinks, products
from sigmatower.jets.graph import Node
from sigmatower.program.values import Scalar
from sigmatower.torch.jet import selections, views
from sigmatower.torch.jet.call import is_autocasting, on_host, working
from sigmatower.torch.jet.points import Placed, Points, mixing
from sigmatower.torch.jet.selections import Content
from sigmatower.torch.jet.tensor import Jet

# torch.broadcast_shapes imports SymPy, which takes a second.
_broadcast = torch._C._infer_size


def value_of(x: Any) -> Any:
    """A jet's value, to read only. Anything else stays as it is."""
    return x.value if type(x) is Jet else x


def content_of(x: Any) -> Content:
    return x.content if type(x) is Jet else x


def first_jet(args: Iterable[Any]) -> Jet:
    return next(arg for arg in args if type(arg) is Jet)


def cast(x: Any, dtype: torch.dtype | None) -> Any:
    return x if dtype is None or dtype == x.dtype else x.to(dtype)


def axes_of(ndim: int, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """torch's `dim` argument as axes counted from the end. None or () is all of them."""
    dims = dim if isinstance(dim, Sequence) else () if dim is None else (dim,)
    for d in dims:
        if not -max(ndim, 1) <= d < max(ndim, 1):
            raise IndexError(f"dimension {d} is out of range for a tensor of {ndim} dimensions")
    return tuple([int(d) % ndim - ndim for d in dims] if dims and ndim else range(-ndim, 0))


def apart(name: str, x: Any, axes: Iterable[int]) -> None:
    """Refuse an operation that works along these axes, if the points lie on one."""
    if type(x) is Jet and x.points.touches(axes):
        raise mixing(name)


def features(name: str, x: Any, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that `dim` names, none of which may hold the points."""
    axes = axes_of(x.ndim, dim)
    apart(name, x, axes)
    return axes


def check_jump(name: str, *args: Any) -> None:
    """For a result that is a plain tensor, and so cannot carry its jumps to where they count."""
    call = first_jet(args).call
    if call.strict and call.order and any(type(x) is Jet and x.node.variables for x in args):
        raise kinks.dirac_terms(name, 0, call.order)


def elementwise(name: str, build: Callable[..., Node], *args: Any) -> Jet:
    """`build` of the nodes of jets, tensors and numbers, broadcast and promoted as in torch."""
    first = args[0]
    if len(args) == 1:
        node, points = first.content
        return _laid_out(Placed(build(node), points), first.dtype, first)
    first = first_jet(args)
    call, points, shape, dtype = first.call, first.points, first.shape, first.dtype
    args = tuple([torch.as_tensor(x) if type(x) is np.ndarray else x for x in args])
    for x in args:
        if x is not first and isinstance(x, Tensor):
            if type(x) is Jet and x.points != points:
                shapes = ", ".join(str(tuple(x.shape)) for x in args if type(x) is Jet)
                raise ValueError(
                    f"{name} pairs each point with other points (shapes {shapes}); line the points "
                    "up on one axis, or pass point_axes=1 if one point spans several axes of x"
                )
            shape = _broadcast(shape, x.shape)
            if x.dtype != dtype and x.is_floating_point():
                same_kind = bool(x.ndim) == bool(first.ndim)
                dtype = (
                    torch.promote_types(dtype, x.dtype)
                    if same_kind
                    else x.dtype
                    if x.ndim
                    else dtype
                )
    own = working(dtype)
    nodes = [
        graph.cast(x.node, own) if type(x) is Jet else call.operand(x, dtype, points) for x in args
    ]
    return _laid_out(Placed(build(*nodes), points), dtype, first)


def _laid_out(placed: Placed, dtype: torch.dtype, like: Jet) -> Jet:
    """As in torch, a new array has its axes in the same order in memory as its source."""
    window = views.packed(like.window) if like.window and like.shape == placed.shape else None
    return Jet.of(like.call, placed, dtype, window)


def pointwise(name: str, function: Callable[..., Scalar], *args: Any) -> Jet:
    """`function` of one symbolic value per argument. It must be the same object at every call."""
    return elementwise(name, functools.partial(graph.pointwise, function), *args)


def along(
    name: str, build: Callable[..., Node], x: Any, dim: Any, keepdim: bool = True, *options: Any
) -> Any:
    """`build(node, axes, *options)` over axes of features, which it leaves in place."""
    axes, (node, points) = features(name, x, dim), x.content
    node = build(node, axes, *options)
    if keepdim or not axes:
        return x.like(node)
    shape = tuple(n for axis, n in enumerate(node.shape, -x.ndim) if axis not in axes)
    return x.like(graph.reshape(node, shape), points.without(axes))


def total(name: str, x: Any, dim: Any, keepdim: bool = False) -> Any:
    return along(name, graph.reduced, x, dim, keepdim)


def contract(name: str, a: Any, left: str, b: Any, right: str, out: str) -> Any:
    """einsum("left,right->out", a, b), where no letter appears twice in one operand."""
    if type(a) is not Jet:
        if type(b) is not Jet:
            return torch.einsum(f"{left},{right}->{out}", a, b)
        a, left, b, right = b, right, a, left
    held = [left[own.axis] for own in a.points.axes]

    def on(letters: str) -> Points | None:
        known = all(c in letters for c in held)
        return a.points.on(letters.index(c) - len(letters) for c in held) if known else None

    points = on(out)
    if points is None or (type(b) is Jet and b.points != on(right)):
        raise mixing(name)
    check_dtypes(name, a, b)
    size = dict(zip(left, a.shape, strict=True))
    if any(size.get(c, 1) not in (1, n) and n != 1 for c, n in zip(right, b.shape, strict=True)):
        raise RuntimeError(f"{name} cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if type(b) is Jet:
        other = b.node
    elif any(c in right for c in held):
        missing = "".join(c for c in dict.fromkeys(held) if c not in right)
        other = a.call.operand(b[(None,) * len(missing)], a.dtype, on(missing + right))
        right = missing + right
    else:
        other = a.call.operand(b, a.dtype)
    return a.like(products.contract(a.node, left, other, right, out), points)


def check_dtypes(name: str, a: Tensor, b: Tensor) -> None:
    """What autocast has made of a weight meets a jet in the jet's dtype."""
    if a.dtype != b.dtype:
        if not is_autocasting(b.device):
            raise RuntimeError(f"{name} needs operands of one dtype, got {a.dtype} and {b.dtype}")
        first_jet([a, b]).call.unrepeatable()


def moved(
    name: str, move: Callable[..., Tensor], *args: Any, axes: Iterable[int] | None = None
) -> Any:
    """A function that may copy, drop or zero elements of these tensors, but not add them up.

    With `axes`, it takes one jet, works along those alone, and keeps the others in their places.
    """
    like = first_jet(args)
    if axes is not None and not like.points.touches(axes):
        with on_host():
            index = move(torch.from_numpy(graph.places(like.node)) + 1).numpy() - 1
        return like.like(graph.gather([like.node], index))
    sources = [content_of(cast(x, like.dtype)) for x in args]
    places = move(*selections.positions(like.call, sources))
    content = selections.rearranged(like.call, name, sources, places, like.dtype)
    return Jet.of(like.call, content, like.dtype)


def mapped(
    name: str, function: Callable[[Tensor], Tensor], x: Jet, points: Points | None = None
) -> Jet:
    """torch's own linear function of each channel, which ends a fused chain."""
    placed = selections.linear_map(x.call, name, function, [x.placed], points or x.points)
    return Jet.of(x.call, placed, x.dtype)


def is_static(*args: Any) -> bool:
    """Whether these indices can be read now at no cost, and so become part of the graph."""
    return all(is_plain([x]) for x in tree_leaves(args) if isinstance(x, Tensor))
