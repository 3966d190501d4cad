"""`Jet`: what a network receives in place of a tensor, and how an operation finds its rule."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor

from sigmatower.algebra.operators import Operator
from sigmatower.backends import Recorded
from sigmatower.backends.torch.op import version
from sigmatower.jets import graph
from sigmatower.program.formula import Formula
from sigmatower.torch.jet import guards, views
from sigmatower.torch.jet.call import Call, working
from sigmatower.torch.jet.outcomes import Repeating
from sigmatower.torch.jet.points import SUMMED, Placed, Points, mixing
from sigmatower.torch.jet.registry import (
    ALIASING,
    ANY,
    OUT_OF_PLACE,
    RULES,
    SECTIONS,
    name_of,
    takes,
)
from sigmatower.torch.jet.selections import Content
from sigmatower.torch.jet.views import Storage, View

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
_ARITHMETIC |= {"floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul"}
_UFUNCS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow"}
_UFUNCS |= {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_SEQUENCES = tuple, list
_new = Tensor._make_wrapper_subclass


class _TracedShape:
    """The shape of a jet that keeps none, because a rule and the network see different ones."""

    def __get__(self, jet: Any, owner: Any = None) -> Any:
        return self if jet is None else jet.call.shape_of(jet._content)


class Jet(Tensor, Recorded):
    """A tensor that has no memory, and stands for a node of its call's graph.

    Whatever slips past the rules reaches `__torch_dispatch__`, so nothing goes unnoticed. One that
    does not depend on x yet, such as `torch.zeros_like(x)`, holds a plain tensor until a value that
    does is written to it.
    """

    call: Call
    # Plain attributes, since torch's own would go through `__torch_function__`.
    shape: torch.Size = _TracedShape()  # type: ignore[assignment]
    dtype: torch.dtype = torch.float32
    ndim: int = 0
    #: Its strides and offset, unless it is contiguous and starts its storage.
    window: View | None = None
    #: It has one once it is a view or has one, with the content that `_content` was taken from.
    _storage: Storage | None = None
    _taken_from: Content | None = None
    _content: Content

    @staticmethod
    def of(
        call: Call,
        content: Content,
        dtype: torch.dtype,
        window: View | None = None,
        shape: torch.Size | None = None,
    ) -> Jet:
        """`shape` is the content's, for a caller that has it at hand."""
        if call.traced:
            content = call.adopted(content, dtype)  # type: ignore[attr-defined]
        shape = shape or content.shape
        sizes, strides, offset = window or (shape, None, None)
        jet: Jet = _new(Jet, sizes, strides, offset, None, dtype, torch.strided, call.device)
        jet.__dict__ = {
            "call": call,
            "_content": content,
            "shape": shape,
            "ndim": len(shape),
            "dtype": dtype,
            "window": window,
        }
        if call.traced:
            del jet.shape
        return jet

    @property
    def content(self) -> Content:
        if (storage := self._storage) is None:
            return self._content
        if storage.detached and any(
            version(tensor) != count for tensor, count, _ in storage.detached
        ):
            raise guards.changed_through_detach()
        if storage.content is not self._taken_from:
            self._taken_from = storage.content
            self._content = views.read(
                self.call, "a view", storage.content, self.strided, self.dtype
            )
        return self._content

    @property
    def requires_grad(self) -> bool:
        return not isinstance(content := self.content, Tensor) or content.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted or self.requires_grad:
            self.requires_grad_(wanted)

    @property
    def placed(self) -> Placed:
        """The content of a jet that depends on x, as every jet does that a rule is given."""
        return self.content  # type: ignore[return-value]

    @property
    def node(self) -> graph.Node:
        return self.content.node  # type: ignore[union-attr]

    @property
    def points(self) -> Points:
        return self.content.points  # type: ignore[union-attr]

    @property
    def strided(self) -> View:
        return self.window or View.dense(self._content.shape)

    @property
    def twin(self) -> Tensor:
        return views.twin(self.strided, self.dtype)

    @property
    def value(self) -> Tensor:
        """As a plain tensor with no gradient, to read only. This runs the work behind it."""
        content = self.content
        return (
            content.detach()
            if isinstance(content, Tensor)
            else self.call.value(content, self.dtype)
        )

    def vary(self) -> None:
        """Give each element a variable of its own, so that `autograd.grad` can take it as input."""
        call, content = self.call, self.content
        call.unrepeatable()
        if (
            isinstance(content, Placed)
            and self._storage is None
            and call.arguments.get(id(self)) is not content.node
        ):
            call.arguments[id(self)] = node = graph.variable(content.node, call.variables)
            self._content, call.variables = (
                Placed(node, content.points),
                call.variables + node.width,
            )

    def detached(self) -> Tensor:
        """A plain tensor, which follows later updates as if it shared this one's memory."""
        tensor = self.value.clone()
        if self.call.is_open:
            self.stored().detached.append((tensor, version(tensor), self.strided))
        return tensor

    def like(self, node: graph.Node, points: Points | None = None) -> Jet:
        """Another jet of the same call and dtype."""
        return Jet.of(self.call, Placed(node, points or self.points), self.dtype)

    def stored(self) -> Storage:
        if self._storage is None:
            content = self._content
            if self.window:
                content = views.in_memory_order(self.call, content, self.window, self.dtype)
            self._storage, self._taken_from = Storage(content), content
        return self._storage

    def viewed(self, name: str, window: View) -> Jet:
        """Another view of this jet's storage."""
        storage = self.stored()
        content = views.read(self.call, name, storage.content, window, self.dtype)
        view = Jet.of(self.call, content, self.dtype, window)
        view._storage, view._taken_from = storage, storage.content
        return view

    def become(self, view: Jet) -> Jet:
        """Take another shape in place, as `squeeze_` does."""
        self.__dict__ = dict(view.__dict__)
        with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
            Tensor.as_strided_(self, *view.strided)
        return self

    def assign(self, name: str, result: Tensor, window: View | None = None) -> Jet:
        """Take the values of `result`, or let this part of the storage. Every update ends here."""
        shape = window.shape if window else self.shape
        if result.shape != shape:
            raise RuntimeError(
                f"output with shape {list(shape)} doesn't match the broadcast shape "
                f"{list(result.shape)}"
            )
        new = result.content if type(result) is Jet else result
        if isinstance(new, Placed):
            new = new._replace(node=graph.cast(new.node, working(self.dtype)))
        else:
            new = new.to(self.call.device, self.dtype, copy=True)
        if self._storage is None and window is None:
            self._content = new
        else:
            storage, window = self.stored(), window or self.strided
            storage.content = views.write(self.call, name, storage.content, window, new, self.dtype)
            stale, storage.detached = storage.detached, []
            for tensor, _, own in stale:
                tensor.detach().copy_(self.viewed(name, own).value)
                storage.detached.append((tensor, version(tensor), own))
        return self

    def as_subclass(self, cls: Any) -> Any:
        """torch's own goes around `__torch_function__`. A jet stands for a plain tensor already."""
        if cls is not Tensor:
            raise TypeError(
                f"a value that depends on x cannot become a {cls.__name__} inside derivatives; "
                "convert the results instead"
            )
        return self.view_as(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Jet(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor (to join values, use torch.stack)")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """`np.sqrt(2) * jet` arrives here. Any other ufunc would leave torch."""
        if method != "__call__" or kwargs or ufunc.__name__ not in _UFUNCS:
            raise NotImplementedError(
                f"numpy.{ufunc.__name__} would leave torch and drop the derivatives; use torch's "
                "own function"
            )
        return dispatch(getattr(Tensor, _UFUNCS[ufunc.__name__]), args, {})

    def apply_formula(
        self, formula: Formula, n: int, parameters: Sequence[Any], almost_everywhere: bool = False
    ) -> Any:
        return dispatch(Formula, (self, formula, n, parameters, almost_everywhere), {})

    def stack_with(self, others: Sequence[Any]) -> Any:
        return torch.stack([self, *others])

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            raise guards.leaves_torch("torch.tensor, nn.Parameter or Variable")
        raise guards.no_rule(func)


def _dispatch(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if type(operation) is MethodWrapperType and operation.__name__ == "__get__":
        operation = operation.__self__
    call, constants = _call_of(operation, (*args, *kwargs.values()) if kwargs else args)
    target = None
    if kwargs:
        kwargs = dict(kwargs)
        if not args:
            if len(kwargs) > 1:  # torch knows which of them comes first
                return RULES[ANY](operation, **kwargs)
            args = (kwargs.popitem()[1],)
        target = args[0] if kwargs.pop("inplace", False) else kwargs.pop("out", None)
    if operation not in RULES and operation in OUT_OF_PLACE:
        name, operation, target = name_of(operation), OUT_OF_PLACE[operation], args[0]
    elif target is not None:
        name = name_of(operation)
    moving, first = True, args[0]
    if constants:
        args, kwargs, moving = _unwrapped(args, kwargs, operation in ALIASING)
    if not moving:
        if target is None and name_of(operation).endswith("_"):
            name, target = name_of(operation), first
        result = _on_constants(call, operation, args, kwargs, target is None)
        if target is None and type(result) is Jet and result.content is args[0]:
            return first  # as from a conversion that has nothing to do
    elif call.traced:
        result = call.apply(_by_rule, operation, args, kwargs)  # type: ignore[attr-defined]
    elif target is args[0]:
        result = dispatch(operation, args, kwargs)
    else:
        if not SECTIONS.get(operation, ANY):  # a user's own rule may depend on anything
            call.unrepeatable()
        result = _by_rule(operation, args, kwargs)
    first = result[0] if isinstance(result, _SEQUENCES) and result else result
    if type(first) is Jet and moving and not (args and first is args[0]):
        guards.check_result(name_of(operation), call)
    return result if target is None else _written(name, target, result)


#: Apply a torch operation to arguments with jets among them.
dispatch = Repeating(Jet, _dispatch).apply


def _by_rule(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if apply := RULES.get(operation):
        named = kwargs and {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        try:
            return apply(*args, **named)
        except TypeError:
            if takes(apply, args, named):
                raise
    # A spelling that the rule does not know comes back to it as torch has read it.
    return RULES[ANY](operation, *args, **kwargs)


def _written(name: str, target: Any, result: Any) -> Any:
    if isinstance(target, _SEQUENCES):
        return tuple(_written(name, *pair) for pair in zip(target, result, strict=True))
    if type(target) is Jet:
        return target.assign(name, result)
    return _replace(name, target, result) if type(result) is Jet else target.copy_(result)


def _call_of(operation: Any, args: Sequence[Any]) -> tuple[Call, bool]:
    """The one call that the jets among these arguments belong to, and whether any is a constant."""
    call, constants = None, False
    for arg in args:
        for item in arg if type(arg) in _SEQUENCES else (arg,):
            if type(item) is Jet:
                if call is not None and item.call is not call:
                    raise guards.two_calls(name_of(operation))
                call, content = item.call, item.content
                if type(content) is not Placed:
                    constants = True
                elif content.points.rows == SUMMED and operation is not torch.autograd.grad:
                    raise mixing("sum")
            elif isinstance(item, Tensor):
                if item.is_complex():
                    raise guards.complex_values(name_of(operation))
            elif isinstance(item, complex) or (isinstance(item, torch.dtype) and item.is_complex):
                raise guards.complex_values(name_of(operation))
    if call is None:
        raise NotImplementedError(
            f"{name_of(operation)} got a jet in a container that it cannot take"
        )
    if call.replaced and any(ref() is arg is not None for ref, _ in call.replaced for arg in args):
        raise guards.plain_target("an earlier in-place update")
    # The call switches forward mode on, and only a custom Function switches it off again.
    if call.is_open and not torch._C._is_fwd_grad_enabled() and not torch.is_grad_enabled():
        raise guards.custom_function(name_of(operation))
    return call, constants


def _unwrapped(
    args: Sequence[Any], kwargs: dict[str, Any], keep_first: bool
) -> tuple[list[Any], dict[str, Any], bool]:
    """The arguments with each constant as a plain tensor, and whether a jet is left."""
    left = keep_first and type(args[0]) is Jet

    def plain(arg: Any) -> Any:
        nonlocal left
        if type(arg) in _SEQUENCES:
            return type(arg)(map(plain, arg))
        if type(arg) is Jet and isinstance(content := arg.content, Tensor):
            return content.clone()
        left = left or type(arg) is Jet
        return arg

    found = [arg if keep_first and not i else plain(arg) for i, arg in enumerate(args)]
    return found, {key: plain(arg) for key, arg in kwargs.items()}, left


def _on_constants(call: Call, operation: Any, args: Any, kwargs: dict[str, Any], wrap: bool) -> Any:
    """It needs no rule. Its result is a constant again, so that jets can be written to it."""
    if operation is Formula:
        return RULES[operation](*args, **kwargs)
    if args and isinstance(args[0], int | float):  # `2 * x` arrives as Tensor.mul(2, x)
        args = torch.tensor(args[0], dtype=args[1].dtype, device=call.device), *args[1:]
    result = operation(*args, **kwargs) if callable(operation) else operation.__get__(args[0])
    fresh = isinstance(result, Tensor) and result.is_floating_point()
    return constant(call, result) if fresh and wrap and name_of(operation) != "detach" else result


def constant(call: Call, value: Tensor) -> Jet:
    return Jet.of(call, value, value.dtype)


def _replace(name: str, tensor: Tensor, result: Jet) -> Jet:
    """A plain tensor cannot hold derivatives, but `tensor += jet` may return a jet in its place.

    torch reports `tensor.add_(jet)` in the same way. So whoever still reads the tensor finds NaN,
    and if it is still around at the end, `derivatives` puts its values back and raises.
    """
    if (
        name not in ("add_", "sub_", "mul_", "div_", "ipow", "pow_")
        or tensor._base is not None
        or isinstance(tensor, torch.nn.Parameter)
        or (tensor.shape, tensor.dtype) != (result.shape, result.dtype)
    ):
        raise guards.plain_target(name)
    result.call.unrepeatable()
    result.call.forget(tensor)
    result.call.replaced.append((weakref.ref(tensor), tensor.detach().clone()))
    tensor.detach().fill_(math.nan)
    return result


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    operation = getattr(Tensor, name)

    def apply(*args: Any) -> Any:
        if type(args[1]) is Operator:
            return NotImplemented
        return dispatch(operation, args[::-1] if reflected else args, {})

    return apply


# torch's own would turn a rule's TypeError into "unsupported operand", and take longer.
for _operator, _name in _ARITHMETIC.items():
    setattr(Jet, f"__{_operator}__", _method(_name))
    setattr(Jet, f"__r{_operator}__", _method(_name, reflected=True))
    if hasattr(Tensor, f"{_name}_"):
        setattr(Jet, f"__i{_operator}__", _method(f"{_name}_"))
for _name in ("__getitem__", "__setitem__"):
    setattr(Jet, _name, _method(_name))
OUT_OF_PLACE[Tensor.__ipow__] = Tensor.pow


def _can_take_data(keys: Any, tensor: Tensor, source: Tensor) -> Any:
    """`tensor.data = jet` asks no subclass, and would leave the tensor with no memory to read."""
    if type(source) is Jet:
        raise guards.plain_target("an assignment to .data")
    question = torch.ops.aten._has_compatible_shallow_copy_type.default
    return question.redispatch(keys.remove(torch._C.DispatchKey.PythonTLSSnapshot), tensor, source)


_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot", with_keyset=True
)
