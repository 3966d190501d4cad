"""Put a call to a torch function on the tape, if it starts from points.

Points are a large tensor that requires grad and is no parameter. What is made of them is pending,
unless it is a view of a real tensor or the program needs its numbers.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.nn import Parameter

from sigmatower.backends.torch.op import is_plain
from sigmatower.torch.accelerator.costs import FEWEST_NUMBERS, never_pays
from sigmatower.torch.accelerator.effects import (
    Effect,
    Layout,
    effect_of,
    fits_indices,
    layout_of,
    tensors_in,
)
from sigmatower.torch.accelerator.forcing import force
from sigmatower.torch.accelerator.origins import Origin, has_origin
from sigmatower.torch.accelerator.pending import (
    Pending,
    exchange,
    handle_for,
    hold,
    is_held,
    pending_class,
    pending_nodes,
    real,
)
from sigmatower.torch.accelerator.tape import Call, Node, nothing, tape
from sigmatower.torch.accelerator.verdicts import verdicts
from sigmatower.torch.accelerator.watching import known_node, watch

_FILLS = "ones", "zeros", "full", "empty"
# Functions that take only the layout of one argument, with its place.
_MODELLED = {getattr(torch, f"{name}_like"): 0 for name in (*_FILLS, "rand", "randn", "randint")}
_MODELLED |= {getattr(Tensor, f"new_{name}"): 0 for name in (*_FILLS, "tensor")}
_MODELLED |= {getattr(Tensor, f"{name}_as"): 1 for name in ("type", "view", "reshape", "expand")}
_MODELLED[Tensor.to] = 1
_NO_EDGES: frozenset[Any] = frozenset()
_GRAD_FN = vars(torch._C.TensorBase)["grad_fn"].__get__
_WATCHING = {Tensor.register_hook, Tensor.retain_grad, _GRAD_FN}
_DEFAULT = vars(Tensor)["__torch_function__"].__func__
# A program that never ends a step must not fill the memory with copies of its weights.
_LONGEST_TAPE = 20_000
# Nor may one that computes at length with no network, or with real tensors, keep every value.
_DEEPEST = 64
# Points may have been scaled or converted before the recording began.
_FARTHEST_LEAF = 12


def is_recordable() -> bool:
    """Whether torch is in the state in which `as_recorded` replays."""
    return (
        torch.is_grad_enabled()
        # Off in a custom Function, whose results are given a node that computing them would drop.
        and torch._C._is_fwd_grad_enabled()
        and is_plain(())
        and not torch.is_inference_mode_enabled()
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._autograd._top_saved_tensors_default_hooks(False)
    )


def _are_points(tensor: Tensor, always: bool) -> bool:
    # A lazy module's weight has no shape, and nor has a nested tensor.
    if isinstance(tensor, Parameter) or tensor.is_nested or not tensor.is_floating_point():
        return False
    shape = tensor.shape
    if not shape or (not always and (never_pays(tensor) or verdicts.is_declined(shape))):
        return False
    todo = [tensor.grad_fn]
    for _ in range(_FARTHEST_LEAF):
        if not todo:
            break
        if (function := todo.pop()) is not None:
            if isinstance(getattr(function, "variable", None), Parameter):
                return False
            todo += (following for following, _ in function.next_functions if following)
    if not always and not todo:
        verdicts.expect(shape)
    return not todo


def result_class(tensors: Sequence[Tensor]) -> type[Tensor] | None:
    """The class that torch would give a result, or None if one of these has rules of its own."""
    found = Tensor
    for tensor in tensors:
        kind = type(tensor)
        if kind is Pending:
            continue
        if isinstance(tensor, Pending):
            kind = tensor._real_class
        elif not torch._C._has_storage(tensor) or tensor.is_nested:
            return None
        if kind is found or kind is Tensor or kind is Parameter:
            continue
        if not _has_default_rules(kind):
            return None
        if issubclass(kind, found):
            found = kind
        elif not issubclass(found, kind):
            return None
    return found


def _has_default_rules(kind: Any) -> bool:
    rule = getattr(kind.__torch_function__, "__func__", None)
    return rule is _DEFAULT and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def node_of(tensor: Tensor, layout: Layout | None = None) -> Node:
    """The node for a tensor's present value."""
    if isinstance(tensor, Pending):
        return tensor._node or node_of(tensor._real)  # type: ignore[arg-type]
    layout = layout or layout_of(tensor)
    if type(tensor) is Parameter or not layout.requires_grad:
        node = Node(layout, None, torch.clone(tensor))
        node.upstream = _NO_EDGES
    elif (known := tape.recall(tensor, layout)) is not None:
        return known
    else:
        tape.remember(tensor, node := Node(layout, None, torch.clone(tensor)))
    return node


def record(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], always: bool) -> Any:
    """The result of the call. With `always`, a tensor of any size on any device may be points."""
    if (place := _MODELLED.get(func)) is not None and pending_nodes(args[place : place + 1]):
        model, kind = args[place]._node.layout.empty(), args[place]._real_class
        args = (
            *args[:place],
            model if kind is Tensor else model.as_subclass(kind),
            *args[place + 1 :],
        )
    tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
    with DisableTorchFunction():
        is_ours = place != 0 and _any_is_ours(tensors, always)
        effect = None
        if is_ours and is_recordable() and (kind := result_class(tensors)):
            nodes = [t._node if isinstance(t, Pending) else None for t in tensors]
            layouts = [n.layout if n else layout_of(t) for n, t in zip(nodes, tensors, strict=True)]
            effect, numbers = effect_of(func, args, kwargs, layouts)
            if effect and effect.same is not None:
                if type(tensors[effect.same]) is pending_class(kind) and not effect.reads:
                    return tensors[effect.same]
            elif (
                effect
                and _may_wait(effect, tensors, nodes, always)
                and (not effect.indexes or fits_indices(effect, tensors, numbers))
            ):
                return _defer(effect, tensors, layouts, numbers, kind)
    if is_ours:
        if func in _WATCHING and (node := known_node(args[0])):
            if func == _GRAD_FN and node.value is None:
                return Origin(args[0], node) if has_origin(node) else None
            if func is Tensor.register_hook or not args[0].is_leaf:
                watch(node, is_exact=func in (Tensor.register_hook, Tensor.retain_grad))
        if any(isinstance(tensor, Pending) for tensor in tensors) or not effect:
            args, kwargs = real((args, kwargs))
            tensors = tensors_in((*args, *kwargs.values()))
        if effect and effect.same is None:
            return _run(effect, tensors, numbers, lambda: func(*args, **kwargs))
    return func(*args, **kwargs)


def _any_is_ours(tensors: Sequence[Tensor], always: bool) -> bool:
    for tensor in tensors:
        if isinstance(tensor, Pending):
            return True
        if type(tensor) is not Parameter and tensor.requires_grad:  # noqa: SIM102
            if tensor in tape or _are_points(tensor, always):
                return True
    return False


def _may_wait(
    effect: Effect, tensors: list[Tensor], nodes: list[Node | None], always: bool
) -> bool:
    """`nodes` has one for each pending tensor."""
    if effect.reads:
        return False
    for node in filter(None, nodes):
        if node.depth >= _DEEPEST or (effect.indexes and not node.layout.dtype.is_floating_point):
            return False
    for layout in effect.layouts:
        # A mask or a detached value would be needed before the pass that it is part of.
        if not layout.requires_grad and (
            layout.shape.numel() < (2 if always else FEWEST_NUMBERS)
            or any(t.requires_grad for t in tensors)
        ):
            return False
    if effect.base is not None:
        return nodes[effect.base] is not None
    return not effect.writes or (any(nodes) and _has_no_alias(tensors[0]))


def _has_no_alias(tensor: Tensor) -> bool:
    """Whether a write to it can be seen through this object alone."""
    if is_held(tensor):
        return False
    if isinstance(tensor, Pending):
        if (node := tensor._node) is None:
            return False
        return node.held() == [node]
    if type(tensor) is not Tensor or tensor._is_view() or tensor._backward_hooks:
        return False
    if tensor.retains_grad or (
        tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None)
    ):
        return False
    storage = tensor.untyped_storage()  # NumPy's memory cannot be resized
    is_own = storage.resizable() and not storage.is_shared() and not tensor.is_inference()
    return is_own and torch._C._storage_Use_Count(storage._cdata) == 2


def _nodes(
    effect: Effect, tensors: list[Tensor], layouts: list[Layout], numbers: list[float]
) -> list[Node]:
    """One for each result of a call."""
    parents = list(map(node_of, tensors, layouts))
    late, depth = effect.products > 0 or Parameter in map(type, tensors), 0
    for parent in parents:
        late |= parent.late
        depth = max(depth, parent.depth + 1)
    nodes = []
    for item, layout in enumerate(effect.layouts):
        node = Node(layout, Call(effect, parents, numbers, item if effect.container else None))
        node.late, node.depth = late, depth
        nodes.append(node)
    return nodes


def _defer(
    effect: Effect,
    tensors: list[Tensor],
    layouts: list[Layout],
    numbers: list[float],
    kind: type[Tensor],
) -> Any:
    """Pending results."""
    handles = []
    for node in _nodes(effect, tensors, layouts, numbers):
        parents = node.call.parents  # type: ignore[union-attr]
        if node.late:
            node.depth = 0
        if effect.base is not None:
            node.make_view_of(parents[effect.base])
        handles.append(handle_for(node, kind, parents, tensors))
    result = effect.container(handles) if effect.container else handles[0]
    if effect.writes:
        result = _overwrite(tensors[0], handles[0])
    if len(tape.recent) > _LONGEST_TAPE:
        force([node])
        tape.end_step()
    return None if effect.is_statement else result


def _overwrite(target: Tensor, new: Pending) -> Tensor:
    """Make the target stand for the result of the write."""
    node, kind = new._node, Tensor
    if isinstance(target, Pending) and target._node:
        kind, target._node.handle = target._real_class, nothing
    exchange(target, new)
    target.__class__ = pending_class(kind)
    hold(node, target)  # type: ignore[arg-type]
    return target


def _run(
    effect: Effect, tensors: list[Tensor], numbers: list[float], compute: Callable[[], Any]
) -> Any:
    """Real results from `compute`, which the tape takes for results of this call."""
    if not any(layout.requires_grad for layout in effect.layouts):
        return compute()
    with DisableTorchFunction():
        nodes = _nodes(effect, tensors, list(map(layout_of, tensors)), numbers)
    result = compute()
    results = tensors[:1] if effect.writes else result if effect.container else [result]
    with DisableTorchFunction():
        for tensor, node in zip(results, nodes, strict=False):
            if tensor.requires_grad and node.depth < _DEEPEST:
                node.layout, node.value = layout_of(tensor), torch.clone(tensor)
                tape.remember(tensor, node)
                tape.recent.append(weakref.ref(node))
    return result


def convert(tensor: Tensor, kind: type[Tensor], make: Callable[[Tensor], Any], always: bool) -> Any:
    """A view of the tensor that has another class, as `make` gives for a real tensor."""
    tensors = [tensor]
    with DisableTorchFunction():
        is_ours = _any_is_ours(tensors, always) and is_recordable() and result_class(tensors)
        layouts = [layout_of(tensor)] if is_ours else []
        effect = effect_of(alias, tensors, {}, layouts)[0] if is_ours else None
        if effect and pending_nodes(tensors) and _has_default_rules(kind):
            return _defer(effect, tensors, layouts, [], kind)
    if isinstance(tensor, Pending):
        tensor = real(tensor)
    return _run(effect, [tensor], [], lambda: make(tensor)) if effect else make(tensor)


def alias(tensor: Tensor) -> Tensor:
    return Tensor.__getitem__(tensor, ...)
