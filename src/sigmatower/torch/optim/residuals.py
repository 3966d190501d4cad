"""What the user hands over: a closure's residuals, and the parameters as one vector."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sigmatower.backends.torch.launch import empty

Closure: TypeAlias = Callable[[], Tensor | Sequence[Tensor] | Mapping[Any, Tensor]]

_EXAMPLE = "such as `return [equation, net(border) - values]`"


def evaluate(closure: Closure | None) -> dict[Any, Tensor]:
    """The residuals by their keys or positions."""
    if not callable(closure):
        raise TypeError(
            f"the closure must be a function that returns residuals, {_EXAMPLE}; got "
            f"{type(closure).__name__}"
        )
    with torch.enable_grad():
        result = closure()
    residuals: dict[Any, Any]
    if isinstance(result, Mapping):
        residuals = dict(result)
    else:
        residuals = dict(enumerate(result if isinstance(result, list | tuple) else [result]))
    for residual in residuals.values():
        if not isinstance(residual, Tensor) or not residual.is_floating_point():
            found = residual.dtype if isinstance(residual, Tensor) else type(residual).__name__
            raise TypeError(
                "the closure must return a real floating-point tensor, or a list or dict of them, "
                f"{_EXAMPLE}; got {found}"
            )
    if not any(residual.ndim for residual in residuals.values()):
        raise ValueError(
            f"the closure returned {'a summed loss' if residuals else 'no residual'}. Return the "
            f"residuals before they are squared and averaged, {_EXAMPLE}, and do not call "
            "backward(). If a residual really is one number, return it with .reshape(1)"
        )
    return residuals


def backward(output: Any, inputs: Sequence[Any], seed: Tensor) -> Sequence[Tensor | None]:
    """An ordinary backward pass between tensors or edges, which keeps the graph."""
    try:
        return torch.autograd.grad([output], inputs, [seed], retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        error.add_note(
            "The closure's residuals could not be differentiated. It must compute them afresh at "
            "each call, and must not call backward()."
        )
        raise


def norm(vector: Tensor) -> float:
    """Even where the squares overflow or vanish, which would let any comparison pass."""
    if 1e-15 < (found := float(vector.norm())) < math.inf or not vector.numel():
        return found
    largest = float(vector.abs().max())
    return largest * float((vector / largest).norm()) if 0 < largest < math.inf else largest


class Weights:
    """The parameters that require a gradient, laid end to end."""

    def __init__(self, params: Any) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            params = [params]
        params = [p[1] if isinstance(p, tuple) else p for p in params]  # named_parameters()
        for p in params:
            if not isinstance(p, Tensor):
                raise TypeError(
                    f"params must hold tensors, as net.parameters() does; got {type(p).__name__}"
                )
            if not p.is_leaf:
                raise ValueError(
                    "params must be leaves of autograd's graph, and one is computed from other "
                    "tensors; pass those, or make it with .detach().requires_grad_()"
                )
        self.params = [p for p in dict.fromkeys(params) if p.requires_grad]
        if not self.params:
            raise ValueError("none of the parameters requires a gradient")
        self.places: dict[Tensor, slice] = {}
        self.count = 0
        for p in self.params:
            if p.dtype not in (torch.float32, torch.float64):
                raise TypeError(f"the parameters must be float32 or float64, got {p.dtype}")
            self.places[p] = slice(self.count, self.count + p.numel())
            self.count += p.numel()
        self.dtype = functools.reduce(torch.promote_types, (p.dtype for p in self.params))
        self.device = self.params[0].device

    def reach(self, residual: Tensor) -> bool:
        """Whether any of them is in this tensor's graph."""
        stack: list[Any] = [get_gradient_edge(residual).node] if residual.requires_grad else []
        seen = {None}
        while stack:
            if (node := stack.pop()) not in seen:
                if getattr(node, "variable", None) in self.places:
                    return True
                seen.add(node)
                stack += [source for source, _ in node.next_functions]
        return False

    def flatten(self, parts: Iterable[Tensor | None]) -> Tensor:
        """One tensor for each parameter as a vector. None stands for zeros."""
        return torch.cat(
            [
                p.new_zeros(p.numel()) if part is None else part.to_dense().reshape(-1)
                for p, part in zip(self.params, parts, strict=True)
            ]
        )

    def backward(self, output: Any, seed: Tensor) -> Sequence[Tensor | None]:
        return backward(output, self.params, seed)

    def empty(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        """A large matrix on their device."""
        if self.device.type == "cpu":
            return empty(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        return self.empty(shape, dtype).zero_()

    def read(self) -> Tensor:
        return self.flatten(p.detach() for p in self.params)

    @functools.cached_property
    def _staging(self) -> tuple[Tensor, list[Tensor]]:
        """A vector, and its pieces in the parameters' shapes."""
        vector = self.read()
        return vector, [vector[place].view(p.shape) for p, place in self.places.items()]

    def write(self, vector: Tensor) -> None:
        """Through `data`, so that a graph from before a step that fails is still of use."""
        staged, pieces = self._staging
        staged.copy_(vector)
        torch._foreach_copy_([p.data for p in self.params], pieces)
