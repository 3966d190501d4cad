"""Put a call to a torch function on the tape, if it starts from points.

Points are a large tensor that requires grad and is no parameter. What is made of them alone runs at
once, since the program may differentiate in it or rely on its being a view. The first product or
weight starts a network, and from there on the results are pending.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.nn import Parameter

from sigmatower.backends.torch.op import is_plain
from sigmatower.torch.accelerator.effects import Effect, effect_of
from sigmatower.torch.accelerator.forcing import following, force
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
from sigmatower.torch.accelerator.tape import (
    Call,
    Layout,
    Node,
    layout_of,
    nothing,
    substituted,
    tape,
    tensors_in,
)
from sigmatower.torch.accelerator.verdicts import verdicts

_FILLS = "ones", "zeros", "full", "empty"
# Functions that take only the layout of one argument, with its place.
_MODELLED = {getattr(torch, f"{name}_like"): 0 for name in (*_FILLS, "rand", "randn", "randint")}
_MODELLED |= {getattr(Tensor, f"new_{name}"): 0 for name in (*_FILLS, "tensor")}
_MODELLED |= {getattr(Tensor, f"{name}_as"): 1 for name in ("type", "view", "reshape", "expand")}
_MODELLED[Tensor.to] = 1
_OUT_OF_PLACE = {getattr(Tensor, f"{n}_"): getattr(Tensor, n) for n in ("add", "sub", "mul", "div")}
_NO_EDGES: frozenset[Any] = frozenset()
_WATCHING = {Tensor.register_hook, Tensor.retain_grad, vars(torch._C.TensorBase)["grad_fn"].__get__}
WATCHED = "a value on the way has a hook or retain_grad, or its grad_fn was read"
_DEFAULT = vars(Tensor)["__torch_function__"].__func__
# A program that never ends a step must not fill the memory with copies of its weights.
_LONGEST_TAPE = 20_000
_DEEPEST_PREPARATION = 64
# Points may have been scaled or converted before the recording began.
_FARTHEST_LEAF = 12


def is_recordable() -> bool:
    """Whether torch is in the state in which `as_recorded` replays."""
    return (
        torch.is_grad_enabled()
        and is_plain(())
        and not torch.is_inference_mode_enabled()
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._autograd._top_saved_tensors_default_hooks(False)
    )


def _are_points(tensor: Tensor, fewest: int) -> bool:
    if isinstance(tensor, Parameter) or not tensor.ndim:
        return False
    if tensor.numel() < fewest or not tensor.is_floating_point():
        return False
    if fewest and verdicts.is_declined(tensor.shape):
        return False
    todo = [tensor.grad_fn]
    for _ in range(_FARTHEST_LEAF):
        if not todo:
            break
        if (function := todo.pop()) is not None:
            if isinstance(getattr(function, "variable", None), Parameter):
                return False
            todo += (following for following, _ in function.next_functions if following)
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
        return tensor._node if tensor._real is None else node_of(tensor._real)
    layout = layout or layout_of(tensor)
    if type(tensor) is Parameter or not layout.requires_grad:
        node = Node(layout, None, torch.clone(tensor))
        node.upstream = _NO_EDGES
    elif (known := tape.recall(tensor)) is not None:
        return known
    else:
        tape.remember(tensor, node := Node(layout, None, torch.clone(tensor)))
    return node


def record(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], fewest: int) -> Any:
    """The result of the call. `fewest` numbers in a tensor make it points."""
    if (place := _MODELLED.get(func)) is not None and pending_nodes(args[place : place + 1]):
        model, kind = args[place]._node.layout.empty(), args[place]._real_class
        args = (
            *args[:place],
            model if kind is Tensor else model.as_subclass(kind),
            *args[place + 1 :],
        )
    tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
    with DisableTorchFunction():
        is_ours = place != 0 and _any_is_ours(tensors, fewest)
        kind = result_class(tensors) if is_ours and is_recordable() else None
        layouts = list(map(_layout, tensors)) if kind else []
        effect = effect_of(func, args, kwargs, layouts) if kind else None
        if effect and effect.same is not None:
            if type(tensors[effect.same]) is pending_class(kind) and not effect.reads:
                return tensors[effect.same]
        elif kind and effect and _may_wait(effect, tensors, fewest):
            parents = list(map(node_of, tensors, layouts))
            return _defer(_calls(func, args, kwargs, parents, effect), tensors, effect, kind)
    if is_ours:
        if func in _WATCHING:
            _watch(args[0], func)
        args, kwargs = real((args, kwargs))
        if effect and effect.same is None:
            return _run(func, args, kwargs, effect, lambda: func(*args, **kwargs))
    return func(*args, **kwargs)


def _layout(tensor: Tensor) -> Layout:
    is_pending = isinstance(tensor, Pending) and tensor._real is None
    return tensor._node.layout if is_pending else layout_of(tensor)  # type: ignore[attr-defined]


def _any_is_ours(tensors: Sequence[Tensor], fewest: int) -> bool:
    for tensor in tensors:
        if isinstance(tensor, Pending):
            return True
        if type(tensor) is not Parameter and tensor.requires_grad:  # noqa: SIM102
            if tensor in tape or _are_points(tensor, fewest):
                return True
    return False


def _may_wait(effect: Effect, tensors: list[Tensor], fewest: int) -> bool:
    if effect.reads:
        return False
    for layout in effect.layouts:
        # A mask or a detached value would be needed before the pass that it is part of.
        if not layout.requires_grad and (
            layout.shape.numel() < max(fewest, 2) or any(t.requires_grad for t in tensors)
        ):
            return False
    if effect.base is not None:
        return bool(pending_nodes([tensors[effect.base]]))
    if effect.writes:
        return bool(pending_nodes(tensors)) and _has_no_alias(tensors[0])
    return bool(effect.products or pending_nodes(tensors)) or Parameter in map(type, tensors)


def _has_no_alias(tensor: Tensor) -> bool:
    """Whether a write to it can be seen through this object alone."""
    if is_held(tensor):
        return False
    if isinstance(tensor, Pending):
        if tensor._real is not None:
            return False
        node = tensor._node
        return all(other is node or other.handle() is None for other in node.aliases())
    if type(tensor) is not Tensor or tensor._is_view() or tensor._backward_hooks:
        return False
    if tensor.retains_grad or (
        tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None)
    ):
        return False
    storage = tensor.untyped_storage()  # NumPy's memory cannot be resized
    is_own = storage.resizable() and not storage.is_shared() and not tensor.is_inference()
    return is_own and torch._C._storage_Use_Count(storage._cdata) == 2


def _calls(func: Any, args: Any, kwargs: Any, parents: list[Node], effect: Effect) -> list[Call]:
    """One for each result."""
    args, kwargs = substituted(args, kwargs, Tensor, parents)
    numbers = [a for a in (*args, *kwargs.values()) if isinstance(a, float | np.floating)]
    writes = effect.writes
    if writes and func in _OUT_OF_PLACE and len({p.layout.dtype for p in parents}) == 1:
        func, writes = _OUT_OF_PLACE[func], False
    return [
        Call(func, args, kwargs, parents, (effect, item, *numbers), item, writes, effect.products)
        for item in (range(len(effect.layouts)) if effect.container else [None])
    ]


def _defer(calls: list[Call], tensors: list[Tensor], effect: Effect, kind: type[Tensor]) -> Any:
    """Pending results."""
    handles = []
    for layout, call in zip(effect.layouts, calls, strict=True):
        node = Node(layout, call)
        if effect.base is not None:
            node.base = call.parents[effect.base]
            node.base.views += (weakref.ref(node),)
        handles.append(handle_for(node, kind, call.parents, tensors))
    result = effect.container(handles) if effect.container else handles[0]
    if effect.writes:
        result = _overwrite(tensors[0], handles[0])
    if len(tape.late) > _LONGEST_TAPE:
        force([node])
        tape.end_step()
    return None if effect.is_statement else result


def _overwrite(target: Tensor, new: Pending) -> Tensor:
    """Make the target stand for the result of the write."""
    node, kind = new._node, Tensor
    if isinstance(target, Pending):
        kind, target._node.handle = target._real_class, nothing
    exchange(target, new)
    target.__class__ = pending_class(kind)
    hold(node, target)  # type: ignore[arg-type]
    return target


def _run(func: Any, args: Any, kwargs: Any, effect: Effect, compute: Callable[[], Any]) -> Any:
    """Real results from `compute`, which the tape takes for results of this call."""
    if not any(layout.requires_grad for layout in effect.layouts):
        return compute()
    tensors = tensors_in((*args, *kwargs.values()))
    with DisableTorchFunction():
        parents = list(map(node_of, tensors))
    calls = _calls(func, args, kwargs, parents, effect)
    result = compute()
    results = tensors[:1] if effect.writes else result if effect.container else [result]
    depth, late = 1 + max(p.depth for p in parents), any(p.late for p in parents)
    with DisableTorchFunction():
        for tensor, call in zip(results, calls, strict=False):
            if tensor.requires_grad and depth < _DEEPEST_PREPARATION:
                node = Node(layout_of(tensor), call, torch.clone(tensor))
                node.depth, node.late = depth, late
                tape.remember(tensor, node)
                if late:
                    tape.late.append(weakref.ref(node))
    return result


def convert(tensor: Tensor, kind: type[Tensor], make: Callable[[Tensor], Any], fewest: int) -> Any:
    """A view of the tensor that has another class, as `make` gives for a real tensor."""
    args = (tensor,)
    with DisableTorchFunction():
        is_ours = _any_is_ours(args, fewest) and is_recordable() and result_class(args)
        effect = effect_of(alias, args, {}, [layout_of(tensor)]) if is_ours else None
        if effect and pending_nodes(args) and _has_default_rules(kind):
            return _defer(
                _calls(alias, args, {}, [node_of(tensor)], effect), [tensor], effect, kind
            )
    args = real(args)
    return _run(alias, args, {}, effect, lambda: make(*args)) if effect else make(*args)


def alias(tensor: Tensor) -> Tensor:
    return Tensor.__getitem__(tensor, ...)


def _watch(tensor: Tensor, func: Any) -> None:
    """Make the gradient of all that comes from a tensor pass through it."""
    with DisableTorchFunction():
        if tensor.is_leaf and func is not Tensor.register_hook:
            return
        node = next(iter(pending_nodes([tensor])), None) or tape.recall(tensor)
    if node is not None:
        force([node, *following([node])], reason=WATCHED)
        node.watched = True
