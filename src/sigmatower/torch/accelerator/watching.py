"""Make the gradient of all that comes from a tensor pass through it, for a hook or `retain_grad`.

Jets go round the values on their way. So what is still pending is computed on autograd, and what
jets have computed is computed again, to give the program's tensors new places in autograd's graph.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.autograd.graph import GradientEdge

from sigmatower.torch.accelerator.effects import layout_of
from sigmatower.torch.accelerator.forcing import as_recorded, following, force
from sigmatower.torch.accelerator.pending import exchange, pending_nodes
from sigmatower.torch.accelerator.tape import Bypasses, Gradient, Node, ancestry, tape
from sigmatower.torch.accelerator.verdicts import verdicts

WATCHED = "the program asks for the gradient of a value on the way, or for its grad_fn"


def known_node(tensor: Tensor) -> Node | None:
    with DisableTorchFunction():
        return next(iter(pending_nodes([tensor])), None) or tape.recall(tensor, layout_of(tensor))


def watch(node: Node, is_exact: bool = True) -> None:
    """Unless it `is_exact`, what has no record may go on passing the node by."""
    force([node, *following([node])], reason=WATCHED)
    if node.is_bypassed:
        # All of the step, or a later watch would find part of it hanging on the old graph.
        recent = filter(None, (ref() for ref in tape.recent))
        force(step := ancestry([node, *recent]), reason=WATCHED)
        stale: dict[Node, Any] = {}
        for other in step:
            if other.call and (other.bypasses or not stale.keys().isdisjoint(other.call.parents)):
                stale[other] = other.call
        gradients = [call for call in stale.values() if isinstance(call, Gradient)]
        # Nodes have lost their calls if a backward pass has freed their graph.
        if all(other.call for call in gradients for other in call.between):
            for call in gradients:
                verdicts.revoke(call.points.layout.shape, WATCHED)
                call.site.note(False, WATCHED)
            with as_recorded(), DisableTorchFunction():
                _redo(stale)
            for other in step:
                other.is_bypassed = other.bypasses = False
            replaced, tape.bypasses = tape.bypasses, Bypasses()
            if is_exact:
                replaced.close()
    node.watched = True


def watch_inner(inputs: Iterable[Any], late: bool = False) -> None:
    """Before autograd is asked for gradients in these; or only in those inside a network."""
    for x in inputs:
        node = known_node(x) if isinstance(x, Tensor) and not x.is_leaf else None
        if node and (node.late or not late):
            watch(node)


def _redo(calls: dict[Node, Any]) -> None:
    tensors, values, old = tape.tensors(), dict[Node, Any](), []

    def value(node: Node) -> Any:
        return values.get(node, node.value)

    for node, call in calls.items():
        if not node.layout.requires_grad:
            continue
        if isinstance(call, Gradient):
            # What was made of the points at once hangs on the program's tensor, not on our copy.
            edge = call.points.value.grad_fn.next_functions[0]  # type: ignore[union-attr]
            result = call.run(value, GradientEdge(*edge)).clone()
        else:
            result = call.run(value)
        tensor = tensors.get(node)
        is_fixed = tensor is not None and tensor.retains_grad and tensor._is_view()
        if is_fixed or not result.requires_grad:
            continue
        if tensor is not None:
            old.append((tensor, tensor._backward_hooks, tensor.retains_grad))
            _move(tensor, result)
            tape.remember(result := tensor, node)
        values[node], node.value = result, result.clone()
    for tensor, hooks, retains in old:  # only now, or the derivatives above would set them off
        if retains:
            tensor.retain_grad()
        if hooks:
            tensor._backward_hooks = hooks
            tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]


def _move(tensor: Tensor, result: Tensor) -> None:
    """Give a tensor the place in the graph of the result, which is used up."""
    if not tensor._is_view():
        result = result.clone() if result._is_view() else result
        result.data = tensor.data
    if tensor.retains_grad:  # which ties it to its node, unless a write passes that tie on
        result.grad = tensor.grad
        with torch.autograd._unsafe_preserve_version_counter(tensor):  # type: ignore[attr-defined]
            tensor.mul_(1).detach_()
    kind, tensor._backward_hooks = type(tensor), None
    exchange(tensor, result)
    tensor.__class__ = kind
