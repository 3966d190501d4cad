"""Compute pending nodes: on jets what gains by it, and the rest as torch would have."""

import contextlib
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import _disable_current_modes

from sigmatower.backends.torch.op import is_plain
from sigmatower.torch.accelerator.passes import Pass, Refusal, networks
from sigmatower.torch.accelerator.tape import Call, Gradient, Node, ancestry, by_age, nothing, tape

_LOCK = threading.RLock()
_KEYS = torch._C.DispatchKey
_INCLUDED = torch._C.DispatchKeySet(_KEYS.BackendSelect).add(_KEYS.ADInplaceOrView)
_EXCLUDED = torch._C.DispatchKeySet(_KEYS.AutocastCPU)
for _name, _key in _KEYS.__members__.items():
    if _name.startswith("Autocast"):
        _EXCLUDED = _EXCLUDED.add(_key)


@contextlib.contextmanager
def as_recorded() -> Iterator[None]:
    """The state in which calls are recorded, whatever the state in which their values are read."""
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            mode = torch._C._pop_torch_function_stack()
            stack.callback(torch._C._push_on_torch_function_stack, mode)
        stack.enter_context(torch._C._EnableTorchFunction())
        if not is_plain(()):
            stack.enter_context(_disable_current_modes())
            stack.enter_context(temporarily_clear_interpreter_stack())
        if torch._C._autograd._top_saved_tensors_default_hooks(False):  # as in a checkpoint
            stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        stack.enter_context(torch._C._InferenceMode(False))  # which also turns gradients on
        stack.enter_context(torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED))
        stack.enter_context(tape.replaying())
        yield


@_disable_dynamo  # a compiled function may be the first to need a number
def force(nodes: Iterable[Node], *, is_last: bool = False, reason: str | None = None) -> None:
    """Compute these nodes. With a `reason`, their gradients stay on autograd.

    The results that are still waiting and share work with the nodes are computed too, since they
    would otherwise need a pass of their own. If this `is_last` in its step, those are only single
    numbers, which are likely to be logged or added to a running total.
    """
    with _LOCK, as_recorded():
        targets = {node for node in nodes if node.value is None}
        waiting = _waiting(targets)
        targets.update(n for n in waiting if not is_last or n.layout.shape.numel() == 1)
        _compute(targets, reason)
    if not tape.is_open:
        tape.end_step()


def following(nodes: Iterable[Node]) -> list[Node]:
    """The pending nodes of this step that come from any of these."""
    related, found = set(nodes), []
    tape.prune()
    for ref in tape.recent:
        node = ref()
        if node and node.call and not related.isdisjoint(node.call.parents):
            related.add(node)
            if node.value is None:
                found.append(node)
    return found


def _waiting(targets: set[Node]) -> list[Node]:
    """The results that the program holds and has not used, if they share a pending node."""
    related = following(node for node in ancestry(targets, pending=True) if node.late)
    used = {parent for node in related if node.call for parent in node.call.parents}
    return [node for node in related if node not in used and node.handle() is not None]


def _compute(targets: set[Node], reason: str | None) -> None:
    needed = ancestry(targets, pending=True)
    for gradients in networks(needed):
        gradients = [node for node in gradients if node.value is None and node in needed]
        if not gradients:
            continue
        attempt = Pass(gradients, needed)
        try:
            if reason is not None:
                raise Refusal(reason)
            attempt.check()
            if constants := attempt.pending_constants():
                _compute(constants, None)
            results = attempt.run(targets)
        except Refusal as refusal:
            attempt.note(False, str(refusal))
            continue
        tape.bypasses.add(results, attempt.inner())
        for node in sorted(results, key=by_age):
            if node.value is None:
                _settle(node, results.pop(node), is_own=False)
        needed = ancestry(targets, pending=True)
    replay(targets, {})


def replay(
    targets: Collection[Node], given: dict[Node, Tensor], again: Any = ()
) -> dict[Node, Tensor]:
    """Run the calls that the targets need on autograd, and return the values that were not kept.

    A gradient runs the whole way from its points again, since values that are known already may
    have come from jets, or have lost their graph to a backward pass. With `given` values in place
    of some nodes' own, the calls `again` are run too, and nothing is kept.
    """
    calls: dict[Node, Call | Gradient] = dict(again)
    seen, todo = set(given), [*targets, *(p for call in calls.values() for p in call.parents)]
    while todo:
        node = todo.pop()
        if node not in seen and node.value is None:
            assert node.call is not None
            seen.add(node)
            between: dict[Node, Call | Gradient]
            between = node.call.between if isinstance(node.call, Gradient) else {}
            for other, call in (*between.items(), (node, node.call)):
                if other not in calls or other is node:
                    calls[other] = call
                    todo += call.parents
    values = dict(given)
    kept = {node for node in calls if node.value is None and not given}

    def value(node: Node) -> Tensor | None:
        return values.get(node, node.value)

    for node in sorted(calls.keys() - given.keys(), key=by_age):
        if node not in kept:
            values[node] = calls[node].run(value)
        elif node.value is None:  # a view got its value with its base
            result = calls[node].run(value)
            if not values.keys().isdisjoint(calls[node].parents):
                tape.bypasses.add({node: result}, values)
            is_new = all(result is not value(parent) for parent in calls[node].parents)
            _settle(
                node, result, is_new and isinstance(calls[node], Call) and not result._is_view()
            )
    return values


def _settle(node: Node, result: Tensor, is_own: bool) -> None:
    """Give a node its value, and make the program's tensors for it and its views real."""
    layout = node.layout
    if result.requires_grad != layout.requires_grad:
        result = result.detach().requires_grad_(layout.requires_grad)
    is_shared = bool(node.held())
    # The program gets memory of its own, and views get the strides that they were worked out for.
    if (is_shared or node.views) and result.stride() != layout.stride and 0 not in layout.stride:
        result = layout.empty().copy_(result)
    elif is_shared and not is_own:
        result = result.clone()
    _publish(node, result, is_shared)


def _publish(node: Node, result: Tensor, is_shared: bool) -> None:
    if (handle := node.handle()) is not None:
        result = handle.become(result)  # type: ignore[attr-defined]
        if result.requires_grad and tape.is_open:
            tape.remember(result, node)
        if type(result) is not Tensor:  # whose methods may need attributes that it lacks as yet
            result = torch._C.TensorBase.as_subclass(result, Tensor)
    node.value = result.clone() if is_shared else result
    for ref in node.views:
        if (view := ref()) and view.value is None:
            assert view.call is not None
            shown = view.call.run(lambda other: result if other is node else other.layout.empty())
            _publish(view, shown, is_shared)
    node.handle, node.base, node.views, node.family = nothing, None, (), None
