"""`explain`: what `derivatives` does for a given network."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from sigmatower.jets.explanation import Explanation, explained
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
    inputs.log = []
    applied(net, inputs, operators)
    *_, call = inputs.log
    ran = [entry for entry in inputs.log if isinstance(entry, tuple)]
    return explained(inputs.log[0], ran, call.function_names)
