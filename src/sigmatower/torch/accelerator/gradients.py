"""Answer a call to `torch.autograd.grad`: with pending tensors, or else by autograd at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.nn import Parameter

from sigmatower.torch.accelerator.costs import never_pays
from sigmatower.torch.accelerator.effects import layout_of
from sigmatower.torch.accelerator.forcing import as_recorded
from sigmatower.torch.accelerator.origins import has_origin
from sigmatower.torch.accelerator.passes import Refusal
from sigmatower.torch.accelerator.pending import handle_for, pending_nodes, real
from sigmatower.torch.accelerator.reach import upstream
from sigmatower.torch.accelerator.recording import (
    is_recordable,
    node_of,
    result_class,
)
from sigmatower.torch.accelerator.report import Site
from sigmatower.torch.accelerator.tape import (
    Call,
    Gradient,
    Node,
    ancestry,
    tape,
)
from sigmatower.torch.accelerator.verdicts import verdicts
from sigmatower.torch.accelerator.watching import WATCHED, watch_inner

# Linear functions of one tensor, such as the sum in `grad(u.sum(), x)`.
_GATHERING = {"sum", "mean", "__getitem__", "view", "reshape", "flatten", "squeeze", "alias"}
_UNSEEN = (
    "part of the way from x was not recorded, as for a custom Function, dropout or TorchScript"
)


def gradient(args: Any, options: dict[str, Any], site: Site, always: bool) -> Any:
    """`args` and `options` are as `torch.autograd.grad` hands them to a mode."""
    outputs, inputs = args
    with DisableTorchFunction():
        reason = obstacle(inputs, always)
        # Jets go round the values on their way, so a gradient in one of those needs the tape.
        inner = [isinstance(x, Tensor) and (pending_nodes([x]) or x in tape) for x in inputs]
        if reason is None or all(inner):
            try:
                with torch.enable_grad():
                    return _deferred(outputs, inputs, options, site, always)
            except Refusal as refusal:
                verdicts.note(inputs[0].shape, reason := str(refusal))
    site.note(False, reason)
    if any(inner):
        watch_inner(inputs, late=True)
    args, options = real((args, options), reason=reason if any(inner) else None)
    with tape.replaying(), tape.bypasses.copying(bool(options["create_graph"])):
        return torch.autograd.grad(*args, **options)


def obstacle(inputs: Sequence[Any], always: bool) -> str | None:
    """Why no gradient in these inputs can run on jets."""
    for x in inputs:
        if not isinstance(x, Tensor) or not x.requires_grad:
            return "it is not taken in a tensor that requires grad"
        if isinstance(x, Parameter):
            return "it is taken in weights"
        if x.dtype not in (torch.float32, torch.float64):
            return f"x is {str(x.dtype).removeprefix('torch.')}"
        if x.is_nested or x.is_meta or x.layout is not torch.strided:
            return "x is nested, sparse or on the meta device"
        if not x.ndim:
            return "x is one number, which all points share"
        if not x.numel():
            return "x is empty"
        if not always and (reason := never_pays(x)):
            return reason
    return None if always else verdicts.let_by(inputs[0].shape)


def _deferred(
    outputs: Sequence[Any], inputs: Sequence[Any], options: dict[str, Any], site: Site, always: bool
) -> tuple[Tensor | None, ...]:
    seeds = _seeds(outputs, options["grad_outputs"])
    if options["is_grads_batched"] or not options["only_inputs"] or not is_recordable():
        raise Refusal("it is batched, or under autocast, a transform, a checkpoint or a Function")
    kind = result_class([*outputs, *inputs])
    if not kind or not result_class([seed for seed in seeds if seed is not None]):
        raise Refusal("a tensor subclass has its own __torch_function__")

    inputs = real(inputs, is_last=True)
    variables = list(map(node_of, inputs))
    ends = list(map(node_of, outputs))
    behind = ancestry(ends)
    axes = _point_axes(variables[0], behind)
    terms = [_term(y, seed, variables, axes) for y, seed in zip(ends, seeds, strict=True)]
    parents = [node for term in terms for node in term if node is not None]
    if parents != ends:
        behind = ancestry(parents)
    if any(x._backward_hooks for x in inputs):
        raise Refusal(WATCHED)
    ways = [_way(points, terms, behind) for points in variables]
    if None in ways and not options["allow_unused"]:
        raise Refusal("the output does not depend on x")

    create_graph = bool(options["create_graph"])
    results: list[Tensor | None] = []
    for x, points, way in zip(inputs, variables, ways, strict=True):
        if way is None:
            zeros = options["materialize_grads"]
            results.append(torch.zeros_like(x, requires_grad=create_graph) if zeros else None)
            continue
        call = Gradient(terms, points, [*parents, points], *way, axes, create_graph, site, always)
        layout = layout_of(torch.empty(x.shape, dtype=x.dtype, device=x.device))
        node = Node(layout._replace(requires_grad=create_graph), call)
        node.late = True
        starts = _starts(call) if create_graph else []
        if starts and call.variables.issuperset(starts) and not has_origin(node):
            node.layout, call.create_graph, starts = layout, False, []
        values: list[Any] = [start.value for start in starts]
        results.append(handle_for(node, kind, starts, values))
    return tuple(results)


def _point_axes(points: Node, behind: list[Node]) -> torch.Size:
    """All of x's axes but the last; or all, if the first layer has a row for each number."""
    shape = points.layout.shape
    if len(shape) < 2 or shape[-1] == 1:
        return shape[:-1] or shape
    layers = (
        n
        for n in behind
        if n.serial > points.serial and isinstance(n.call, Call) and n.call.effect.products
    )
    is_grid = (first := next(layers, None)) and first.layout.shape[:-1].numel() == shape.numel()
    return shape if is_grid else shape[:-1]


def _seeds(outputs: Sequence[Any], given: Any) -> list[Any]:
    """One for each output. Autograd is left to name what is wrong with them."""
    if given is None:
        given = [None] * len(outputs)
    seeds = list(given) if isinstance(given, list | tuple) else [given]
    is_valid = len(seeds) == len(outputs) > 0
    for y, seed in zip(outputs, seeds, strict=False):
        if not (isinstance(y, Tensor) and y.requires_grad and y.is_floating_point()):
            raise Refusal("an output is complex, or does not require grad")
        if isinstance(seed, Tensor):
            is_valid &= (seed.shape, seed.device) == (y.shape, y.device) and not seed.is_complex()
        else:
            is_valid &= seed is None and y.numel() == 1
    if not is_valid:
        raise Refusal("grad_outputs does not match the outputs")
    return seeds


def _term(
    output: Node, seed: Tensor | None, variables: list[Node], axes: torch.Size
) -> tuple[Node, Node | None]:
    """An output and its seed, moved back past a sum over the points or a choice among them."""
    if seed is not None and (seed.requires_grad or pending_nodes([seed])):
        return output, node_of(seed)
    seed = (
        None if seed is None or _is_ones(real(seed)) else Tensor.to(real(seed), output.layout.dtype)
    )
    while isinstance(call := output.call, Call) and len(call.parents) == 1 and not output.watched:
        (parent,), name = call.parents, call.effect.name
        before, after = parent.layout, output.layout
        is_per_point = after.shape[: len(axes)] == axes
        if (
            name not in _GATHERING
            or is_per_point
            or after.dtype != before.dtype
            or output in variables
        ):
            break
        if seed is not None or name in ("mean", "__getitem__"):
            with as_recorded():
                model = before.empty().requires_grad_()
                result = call.run(lambda _: model)  # noqa: B023
                (seed,) = torch.autograd.grad(
                    result, model, torch.ones_like(result) if seed is None else seed
                )
            seed = None if _is_ones(seed) else seed
        output = parent
    return output, None if seed is None else node_of(seed)


def _is_ones(tensor: Tensor) -> bool:
    return bool(tensor.numel()) and all(float(end) == 1 for end in torch.aminmax(tensor))


def _way(
    points: Node, terms: list[tuple[Node, Node | None]], behind: list[Node]
) -> tuple[dict[Node, Call | Gradient], set[Node], int] | None:
    """The way from the points to the outputs, its variables and its order, if there is one."""
    edge = points.value.grad_fn.next_functions[0]  # type: ignore[union-attr]
    between: dict[Node, Call | Gradient] = {}
    orders, variables, is_watched = {points: 0}, {points}, points.watched
    for node in behind:
        call = node.call
        if node is points or not node.layout.requires_grad:
            continue
        if call is None:
            if node.upstream is None:
                node.upstream = upstream(node.value)  # type: ignore[arg-type]
            if edge in node.upstream:
                raise Refusal(_UNSEEN)
        elif reached := [orders[parent] for parent in call.parents if parent in orders]:
            orders[node], between[node] = max(reached), call
            is_watched |= node.watched
            if isinstance(call, Gradient):
                orders[node] += 1
                between |= call.between
                variables |= call.variables
    if is_watched:
        raise Refusal(WATCHED)
    reached = [orders[output] for output, _ in terms if output in orders]
    return (between, variables, 1 + max(reached)) if reached else None


def _starts(call: Gradient) -> list[Node]:
    """The known values that a gradient is a function of, and that have gradients of their own."""
    seen = set(call.between)
    todo = [parent for other in (call, *call.between.values()) for parent in other.parents]
    found = []
    while todo:
        node = todo.pop()
        if node not in seen and node.layout.requires_grad:
            seen.add(node)
            if node.value is not None:
                found.append(node)
            elif node.call is not None:
                todo += node.call.parents
    return found
