"""Give a weight the gradient None exactly where autograd would, since optimisers then skip it.

Which weights a derivative reaches in autograd's graph is an accident of its formulas: the last bias
is left out, and a bias before a ReLU gets zeros. A pass on jets has one graph for all its results.
So autograd is asked once, and the graph of the jets is corrected.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sigmatower.backends.torch.op import is_plain
from sigmatower.torch.accelerator.tape import Call, Gradient, Node, by_age

#: For each result, the places of the inputs that it reaches.
Reach = list[set[int]]


def rehearsal(
    calls: Mapping[Node, Call | Gradient], inputs: Mapping[Node, Tensor]
) -> dict[Node, Tensor] | None:
    """On autograd, or None if that raises. Most calls can do without memory for their numbers."""
    for device in "meta", None:
        values = {node: x.to(device, copy=True) for node, x in inputs.items()}
        try:
            for node in sorted(calls, key=by_age):
                values[node] = calls[node].run(values.__getitem__)
        except RuntimeError:
            continue
        return values
    return None


def rehearsed(
    calls: Mapping[Node, Call | Gradient], inputs: Mapping[Node, Tensor], outputs: Sequence[Node]
) -> Reach | None:
    if (values := rehearsal(calls, inputs)) is None:
        return None
    edges = _edges([values[node] for node in inputs])
    return [{i for i, _, _ in _arrivals(values[node], edges)} for node in outputs]


def corrected(results: Sequence[Tensor], inputs: Sequence[Tensor], reach: Reach) -> list[Tensor]:
    """The results of jets, with autograd's reach. A LookupError if a hook would be given None."""
    edges, found = _edges(inputs), []
    surplus: dict[Any, dict[int, int]] = defaultdict(dict)
    for result, wanted in zip(results, reach, strict=True):
        missing = set(wanted)
        for i, function, slot in _arrivals(result, edges):
            missing.discard(i)
            if i not in wanted:
                surplus[function][slot] = i
        found.append(sum((inputs[i].flatten()[:0].sum() for i in missing), result))
    doubtful = {i for slots in surplus.values() for i in slots.values()}
    leaves = {
        i: [f.variable for f, _ in upstream(inputs[i]) if hasattr(f, "variable")] for i in doubtful
    }
    if any(map(_any_hook, leaves.values())):
        raise LookupError("a weight that only some of its results depend on has a hook")
    doubts = _Doubts(leaves)
    for result, wanted in zip(found, reach, strict=True):
        if result.grad_fn is not None and doubtful:
            result.grad_fn.register_prehook(
                functools.partial(doubts.note, wanted, result.output_nr)
            )
    for function, slots in surplus.items():
        function.register_hook(functools.partial(doubts.drop, slots))
    return found


class _Doubts:
    """Hooks for the inputs that only some results should reach, with the leaves behind each."""

    def __init__(self, leaves: dict[int, list[Tensor]]) -> None:
        self._leaves = leaves
        #: The last backward pass in which autograd would have reached each input.
        self._tasks: dict[int, int] = {}
        #: The first that made a graph, by which later gradients arrive without passing the results.
        self._first_graph: int | None = None

    def note(self, wanted: set[int], place: int, seeds: Sequence[Any]) -> None:
        task = torch._C._current_graph_task_id()
        if self._first_graph is None and torch.is_grad_enabled():
            self._first_graph = task
        if seeds[place] is not None:
            self._tasks.update(dict.fromkeys(wanted, task))

    def drop(self, slots: dict[int, int], gradients: Any, _: Any) -> Any:
        """A hook that came after the pass is given zeros, since None would make it raise."""
        task, kept = torch._C._current_graph_task_id(), list(gradients)
        for slot, i in slots.items():
            if self._tasks.get(i) == task or kept[slot] is None or _any_hook(self._leaves[i]):
                continue
            is_readable = is_plain([kept[slot]], True)  # as a batch of gradients is not
            if not kept[slot].any() if is_readable else self._first_graph in (None, task):
                kept[slot] = None
        return tuple(kept)


def _any_hook(leaves: Sequence[Tensor]) -> bool:
    with torch._C.DisableTorchFunction():
        return any(x._backward_hooks or x._post_accumulate_grad_hooks for x in leaves)


def _edges(inputs: Sequence[Tensor]) -> dict[Any, int]:
    return {(x.grad_fn, x.output_nr): i for i, x in enumerate(inputs) if x.requires_grad}


def _arrivals(result: Tensor, edges: Mapping[Any, int]) -> Iterator[tuple[int, Any, int]]:
    """Each input that the graph leads to, with the node that leads there and its slot."""
    seen = {None, result.grad_fn}
    todo: list[Any] = [result.grad_fn] if result.grad_fn else []
    while todo:
        for slot, edge in enumerate((function := todo.pop()).next_functions):
            if edge[0] not in seen:
                if edge in edges:
                    yield edges[edge], function, slot
                else:
                    seen.add(edge[0])
                    todo.append(edge[0])


def upstream(tensor: Tensor) -> set[Any]:
    """All the edges of autograd's graph behind a tensor."""
    found: set[Any] = set()
    todo = [tensor.grad_fn]
    while todo:
        if (function := todo.pop()) is not None:
            edges = set(function.next_functions) - found
            found |= edges
            todo += (following for following, _ in edges)
    return found
