"""A pending tensor's `grad_fn`, which is not computed for a program that only tests it for None.

TorchPhysics does that between the two derivatives of each Laplacian.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from sigmatower.torch.accelerator.forcing import as_recorded
from sigmatower.torch.accelerator.passes import keep
from sigmatower.torch.accelerator.reach import rehearsal
from sigmatower.torch.accelerator.tape import Call, Gradient, Node, ancestry, by_age
from sigmatower.torch.accelerator.watching import watch

_HAVE_ORIGINS: dict[Hashable, bool] = {}


def has_origin(node: Node) -> bool:
    """Whether autograd would give a pending node a `grad_fn`. It gives a constant slope none."""
    calls: dict[Node, Call | Gradient] = {}
    for other in ancestry([node], pending=True):
        assert other.call is not None
        calls[other] = other.call
        if isinstance(other.call, Gradient):
            calls |= other.call.between
    inputs: dict[Node, Any] = {
        p: p.value for call in calls.values() for p in call.parents if p not in calls
    }
    places = {n: i for i, n in enumerate(sorted([*inputs, *calls], key=by_age))}
    steps: list[Any] = [n.layout.requires_grad for n in places]
    for other, call in calls.items():
        steps += places[other], call.effect.form if isinstance(call, Call) else call.key
        steps += map(places.get, call.parents)
    # The key leaves out numbers, and a wrong None would make the program skip a derivative.
    if (key := tuple(steps)) not in _HAVE_ORIGINS:
        with as_recorded():
            if (values := rehearsal(calls, inputs)) and not values[node].requires_grad:
                return False
        keep(_HAVE_ORIGINS, key, True)
    return True


class Origin:
    """Stands for a node of autograd's graph, which any use of it makes."""

    def __init__(self, tensor: Tensor, node: Node) -> None:
        # A node's value is a copy of the tensor only while somebody holds that.
        self._tensor, self._node, self._function = tensor, node, None

    def __getattr__(self, name: str) -> Any:
        return getattr(resolved(self), name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(resolved(self))

    def __call__(self, *seeds: Any) -> Any:
        return resolved(self)(*seeds)

    def __eq__(self, other: object) -> bool:
        return resolved(self) is resolved(other)

    def __hash__(self) -> int:
        return hash(resolved(self))

    def __repr__(self) -> str:
        return repr(resolved(self))


def resolved(origin: Any) -> Any:
    """Autograd's own node, for its C++, which takes no stand-in."""
    if type(origin) is not Origin:
        return origin
    if origin._function is None:
        with as_recorded():
            watch(origin._node, is_exact=False)
            # The tensor may have been written to since, so the way is through its private copy.
            function: Any = origin._node.value.grad_fn  # type: ignore[union-attr]
        is_copy = function.name() == "CloneBackward0"
        origin._function = function.next_functions[0][0] if is_copy else function
    return origin._function
