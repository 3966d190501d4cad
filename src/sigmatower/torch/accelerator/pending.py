"""A tensor whose numbers have not been computed. It turns into a real one when they are."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.overrides import handle_torch_function

from sigmatower.backends import Recorded, derivative
from sigmatower.program.formula import Formula
from sigmatower.torch.accelerator.forcing import as_recorded, force, replay
from sigmatower.torch.accelerator.tape import Gradient, Node, tape

_ATTRIBUTES = "shape ndim dtype device layout requires_grad is_leaf is_cpu is_cuda is_mps is_meta"
_ATTRIBUTES += " is_sparse is_nested is_quantized is_mkldnn is_xpu itemsize nbytes retains_grad"
_METHODS = "size dim ndimension numel nelement __len__ stride is_contiguous element_size get_device"
_METHODS += " is_floating_point is_complex is_inference _is_zerotensor __hash__"
#: The functions that a pending tensor answers as it is.
DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(torch.numel, torch.is_floating_point, torch.is_complex),
}


class Pending(Tensor, Recorded):
    """Outside a recording, any use of it computes it."""

    #: None once it has been computed.
    _node: Node | None = None
    #: The class that it will have.
    _real_class: type[Tensor] = Tensor
    #: Its value, if it could not turn into that because torch's own code was holding it.
    _real: Tensor | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DESCRIBING:
            with DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        args, kwargs = real((args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = real((args, kwargs or {}))
        return func(*args, **kwargs)

    def apply_formula(
        self, formula: Formula, n: int, parameters: Sequence[Any], almost_everywhere: bool = False
    ) -> Any:
        """Our own activations arrive as one call, which jets take in the same way."""
        return handle_torch_function(derivative, [self], formula, n, self, tuple(parameters), True)

    def stack_with(self, others: Sequence[Any]) -> Any:
        return torch.stack([self, *others])

    def as_subclass(self, cls: Any) -> Any:
        return Tensor.as_subclass(self if tape.is_open else real(self), cls)

    def become(self, value: Tensor) -> Tensor:
        """Turn into this tensor, which is used up, and return what now stands for it."""
        kind = self._real_class
        del self._node
        with DisableTorchFunctionSubclass():
            if is_held(self):
                self._real = value if kind is Tensor else value.as_subclass(kind)
                return self._real
            exchange(self, value)
        self.__class__ = kind  # type: ignore[assignment]
        return self


def is_held(tensor: Tensor) -> bool:
    """Whether torch's own code refers to it, as a view or a running custom Function does."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def exchange(a: Tensor, b: Tensor) -> None:
    """Exchange all but the Python attributes, as `torch.utils.swap_tensors` does."""
    torch._C._swap_tensor_impl(a, b)
    a.__class__, b.__class__ = b.__class__, a.__class__


def pending_nodes(values: Iterable[Any]) -> list[Node]:
    return [a._node for a in values if isinstance(a, Pending) and a._node]


def real(arguments: Any, *, is_last: bool = False, reason: str | None = None) -> Any:
    """Any nest of arguments, with the pending tensors in it computed."""
    found: list[Pending] = []
    _mapped(found.append, arguments)
    if nodes := pending_nodes(found):
        force(nodes, is_last=is_last, reason=reason)
    is_left = any(isinstance(tensor, Pending) for tensor in found)
    return _mapped(lambda tensor: tensor._real, arguments) if is_left else arguments


def _mapped(function: Callable[[Pending], Any], a: Any) -> Any:
    if isinstance(a, Pending):
        return function(a)
    if isinstance(a, list | tuple) and type(a) is not torch.Size:
        return (list if isinstance(a, list) else tuple)([_mapped(function, item) for item in a])
    if type(a) is dict:
        return {key: _mapped(function, item) for key, item in a.items()}
    return slice(*_mapped(function, (a.start, a.stop, a.step))) if type(a) is slice else a


@functools.lru_cache(64)
def pending_class(kind: type[Tensor]) -> type[Pending]:
    """For a subclass of the user's, whose methods and attributes must work meanwhile."""
    if kind is Tensor:
        return Pending
    return type(kind.__name__, (Pending, kind), {"_real_class": kind})


def handle_for(
    node: Node, kind: type[Tensor], inputs: Sequence[Node], tensors: Sequence[Tensor]
) -> Pending:
    """The program's tensor for a pending node, which is a function of these inputs."""
    handle: Pending = _link((node, pending_class(kind), inputs), *tensors)
    hold(node, handle)
    tape.recent.append(weakref.ref(node))
    return handle


def hold(node: Node, handle: Pending) -> None:
    handle._node, node.handle = node, weakref.ref(handle)


class _Link(torch.autograd.Function):
    """Gives a pending tensor a place in autograd's graph.

    TorchScript and C++ take their arguments without asking Python, so they record this node and not
    the real one. Nothing else ever runs its backward pass.
    """

    @staticmethod
    def forward(ctx: Any, what: tuple[Node, type[Pending], Sequence[Node]], *_: Tensor) -> Tensor:
        node, kind, ctx.inputs = what
        ctx.node, ctx.call = node, node.call
        shape, stride, dtype, device, requires_grad = node.layout
        handle = Tensor._make_wrapper_subclass(kind, shape, stride, dtype=dtype, device=device)
        if not requires_grad:
            ctx.mark_non_differentiable(handle)
        return handle

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        node, call, create_graph = ctx.node, ctx.call, torch.is_grad_enabled()
        inputs = list(dict.fromkeys(n for n in ctx.inputs if n.layout.requires_grad))
        force(inputs, is_last=True, reason="TorchScript or C++ uses it")
        with as_recorded():
            given = {n: n.value.view_as(n.value) for n in inputs}
            again = {**(call.between if isinstance(call, Gradient) else {}), node: call}
            output = replay([], given, again)[node]
            if not output.requires_grad:
                return (None,) * (1 + len(ctx.inputs))
            wanted = list(given.values())
            found = torch.autograd.grad(output, wanted, seed, True, create_graph, allow_unused=True)
        gradients = dict(zip(given, found, strict=True))
        return None, *(gradients.pop(n, None) for n in ctx.inputs)


# `Function.apply` would compute the pending arguments, and costs as much again.
_link: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"].__get__(None, _Link)
