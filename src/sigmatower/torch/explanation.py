"""`explain`: what `derivatives` does for a given network."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from sigmatower.jets.explanation import Explanation, explained
from sigmatower.jets.planning import Plan
from sigmatower.torch.jet.call import Call
from sigmatower.torch.jet.running import Inputs, Network
from sigmatower.torch.networks import applied


def explain(
    net: Network,
    x: Tensor | Sequence[Tensor],
    operators: Iterable[Any] | Mapping[Any, Any],
    *,
    point_axes: int | None = None,
    almost_everywhere: bool = False,
) -> Explanation:
    """Run `derivatives` once, and tell which channels it carried and what it fused."""
    inputs = Inputs(x, point_axes, almost_everywhere)
    seen: list[tuple[Call, Plan]] = []

    def accept(call: Call, plan: Plan) -> None:
        call.log = []
        seen.append((call, plan))

    inputs.accept = accept
    applied(net, inputs, operators)
    if not seen:
        raise TypeError("explain cannot be nested in another call; explain the outer one")
    call, plan = seen[0]
    return explained(plan, call.log or [], call.function_names)
