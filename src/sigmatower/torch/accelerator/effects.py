"""What a torch function does with arguments of given layouts, found by trying it on stand-ins.

The operators that it reaches say whether it writes, draws random numbers or reads its data. So
there is no list of functions to keep, and what torch would refuse is refused on the user's line.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sigmatower.program.formula import Formula

_aten = torch.ops.aten
_memory = Tensor.untyped_storage
_PRODUCTS = {_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.mv, _aten.convolution}
_READING = {Tag.dynamic_output_shape, Tag.data_dependent_output}
_CHECKING = "aten::_linalg_check_errors", "aten::binary_cross_entropy"
_CONSTANTS = {int, bool, str, complex, NoneType, EllipsisType, torch.Size, torch.dtype}
_CONSTANTS |= {torch.device, torch.memory_format, torch.layout}
_BOUNDS = {int, NoneType, np.int32, np.int64}
_NUMBERS = float, np.floating
_OUT_OF_PLACE = {getattr(Tensor, f"{n}_"): getattr(Tensor, n) for n in ("add", "sub", "mul", "div")}
# A pending result runs the whole function again, so a loop over the rows would be quadratic.
_MOST_RESULTS = 128
_EFFECTS: dict[Hashable, "Effect | None"] = {}
_MOST_EFFECTS = 4096


class Layout(NamedTuple):
    """All that is known of a tensor without its numbers."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


def layout_of(tensor: Tensor) -> Layout:
    facts = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    return tuple.__new__(Layout, facts)  # at half the cost of Layout(...)


#: A torch function with all its arguments but the tensors and the numbers.
Function = Callable[[Sequence[Any], Sequence[float]], Any]


@dataclass(frozen=True, eq=False, slots=True)
class Effect:
    """Of a function whose results depend on its arguments alone."""

    function: Function
    name: str
    #: The name and what decides the form of autograd's graph, such as flags and a power of 0 or 1.
    form: Hashable
    layouts: tuple[Layout, ...]
    #: What holds the results, or None for a bare tensor.
    container: type | None
    #: Which of the tensors it returns unchanged, and which its results are views of.
    same: int | None
    base: int | None
    #: Whether it writes to the first tensor, and whether it then returns None.
    writes: bool
    is_statement: bool
    #: Whether `function` writes too, and so must be given a copy.
    copies: bool
    #: The multiplications in its matrix products.
    products: int
    #: Whether the shapes of its results, or its errors, depend on floating-point numbers or masks.
    reads: bool
    #: Whether it takes whole numbers in a tensor, which may be indices out of range.
    indexes: bool


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for a in values:
        if isinstance(a, Tensor):
            found.append(a)
        elif type(a) is tuple or type(a) is list:
            found += tensors_in(a)
    return found


def effect_of(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], layouts: list[Layout]
) -> tuple[Effect | None, list[float]]:
    """The effect, or None if the call cannot be replayed; and the numbers among the arguments.

    `layouts` are those of the tensors in the arguments.
    """
    facts: list[Any] = [func, torch.get_default_dtype(), *kwargs, *layouts]
    if kwargs:  # a named number may set a shape, as `scale_factor` does
        facts += (a for a in kwargs.values() if isinstance(a, _NUMBERS))
    numbers: list[float] = []
    if not _describe((*args, *kwargs.values()) if kwargs else args, facts, numbers):
        return None, numbers
    try:
        return _EFFECTS[key := tuple(facts)], numbers
    except KeyError:
        pass
    try:
        effect = _rehearse(func, args, kwargs, layouts, numbers)
    except Exception:  # the real call will raise it, if it should
        effect = None
    if len(_EFFECTS) >= _MOST_EFFECTS:
        _EFFECTS.clear()
    _EFFECTS[key] = effect
    return effect, numbers


def _describe(values: Iterable[Any], facts: list[Any], numbers: list[Any] | None) -> bool:
    """Add to the facts and numbers. False for such as an array or a generator, which may change."""
    for a in values:
        kind = type(a)
        if kind in _CONSTANTS:
            facts += kind, a
        elif isinstance(a, Tensor):
            facts.append(Tensor)
        elif kind is slice:
            start, stop, step = a.start, a.stop, a.step
            facts += slice, start, stop, step
            if not {type(start), type(stop), type(step)} <= _BOUNDS:
                return False
        elif kind is tuple or kind is list:
            facts += kind, len(a)
            if not _describe(a, facts, None):
                return False
        elif numbers is not None and isinstance(a, _NUMBERS):  # it may change at each step
            facts += kind, a == 0, 0 < a < 1, a == 1
            numbers.append(a)
        elif isinstance(a, (*_NUMBERS, np.integer, Formula)):
            facts += kind, a
        else:
            return False
    return True


def _function(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Function:
    """It holds nothing that the program could change."""
    given, names, count = (*args, *kwargs.values()), list(kwargs), len(args)
    blank = _replaced(given, Tensor, iter(lambda: Tensor, None))
    places = [i for i, a in enumerate(blank) if a is Tensor]
    changing = [i for i, a in enumerate(blank) if isinstance(a, _NUMBERS)]
    is_flat = len(places) == len(tensors_in(given))

    def function(tensors: Sequence[Any], numbers: Sequence[float]) -> Any:
        if is_flat:
            filled = blank.copy()
            for i, tensor in zip(places, tensors, strict=True):
                filled[i] = tensor
        else:
            filled = _replaced(blank, type(Tensor), iter(tensors))
        for i, number in zip(changing, numbers, strict=True):
            filled[i] = number
        if names:
            return func(*filled[:count], **dict(zip(names, filled[count:], strict=True)))
        return func(*filled)

    return function


def _replaced(values: Iterable[Any], kind: type, rest: Iterator[Any]) -> list[Any]:
    """The values, with the next of the rest for each instance of `kind`."""
    found = []
    for a in values:
        if type(a) is tuple or type(a) is list:
            found.append(type(a)(_replaced(a, kind, rest)))
        else:
            found.append(next(rest) if isinstance(a, kind) else a)
    return found


class _Watcher(TorchDispatchMode):
    products, reads = 0, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Tag.nondeterministic_seeded in func.tags:
            raise NotImplementedError("it draws random numbers")
        if func is _aten.index.Tensor:
            self.reads |= any(
                i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1]
            )
        else:
            self.reads |= not _READING.isdisjoint(func.tags) or func.name() in _CHECKING
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is _aten.convolution:
            self.products += result.numel() * args[1][0].numel()
        elif func.overloadpacket in _PRODUCTS:
            self.products += result.numel() * args[-2].shape[-1]
        return result


def _rehearse(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    layouts: list[Layout],
    numbers: list[float],
) -> Effect | None:
    name = getattr(func, "__name__", "")
    home = getattr(func, "__module__", None) or "torch"
    if home.partition(".")[0] not in ("torch", "sigmatower") or isinstance(
        func, torch.ScriptMethod
    ):
        return None
    given = [_stand_in(layout, i) for i, layout in enumerate(layouts)]
    before = [tensor.detach().clone() for tensor in given]
    versions, memories = [tensor._version for tensor in given], list(map(_memory, given))
    function = _function(func, args, kwargs)
    with _Watcher() as watcher:  # type: ignore[no-untyped-call]
        result = function(given, numbers)
    # Batch normalisation updates its statistics without telling, so the numbers are compared too.
    written = [
        i for i, t in enumerate(given) if t._version != versions[i] or not t.equal(before[i])
    ]
    writes, is_statement = written == [0], result is None
    if written and not (writes and (is_statement or result is given[0])):
        return None
    if memories != list(map(_memory, given)):  # as after `x.data = y`
        return None
    results = given[:1] if writes else result if isinstance(result, tuple | list) else [result]
    after = list(map(layout_of, given))
    if writes:
        after[0] = after[0]._replace(requires_grad=layouts[0].requires_grad)
    is_dense = all(isinstance(r, Tensor) and _is_dense(r) for r in results)
    if after != layouts or not is_dense or not 0 < len(results) <= _MOST_RESULTS:
        return None
    same = next((i for i, tensor in enumerate(given) if tensor is result), None)
    bases = {
        next((i for i, tensor in enumerate(given) if _memory(r) is _memory(tensor)), None)
        for r in results
    }
    changes_a_flag = name.endswith("_") and not name.endswith("__") and not writes
    if len(bases) > 1 or (changes_a_flag and name != "requires_grad_"):
        return None
    pure = _OUT_OF_PLACE.get(func) if len({layout.dtype for layout in layouts}) == 1 else None
    return Effect(
        function=_function(pure, args, kwargs) if pure else function,
        name=name,
        form=(name, *kwargs, *map(_form, (*args, *kwargs.values()))),
        layouts=tuple(map(layout_of, results)),
        container=type(result) if results is result else None,
        same=None if writes else same,
        base=None if writes else bases.pop(),
        writes=writes,
        is_statement=is_statement,
        copies=writes and not pure,
        products=watcher.products,
        reads=watcher.reads,
        indexes=any(map(_is_whole, layouts)),
    )


def _form(argument: Any) -> Hashable:
    if isinstance(argument, (int, np.integer, *_NUMBERS)):
        return argument == 0, argument == 1
    return argument if isinstance(argument, str | torch.dtype) else None


def _stand_in(layout: Layout, place: int) -> Tensor:
    """Not a leaf, so that it may be written to. Its elements may overlap, as after `expand`."""
    extent = 1 + sum(
        max(n - 1, 0) * step for n, step in zip(layout.shape, layout.stride, strict=True)
    )
    value = 1 / (2 + place) if layout.dtype.is_floating_point else 0
    memory = torch.full((extent,), value, dtype=layout.dtype, device=layout.device)
    return (
        memory.requires_grad_(layout.requires_grad).clone().as_strided(layout.shape, layout.stride)
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())


def _is_whole(layout: Layout) -> bool:
    dtype = layout.dtype
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def fits_indices(effect: Effect, tensors: Sequence[Tensor], numbers: Sequence[float]) -> bool:
    """Whether the call's whole numbers give the effect's shapes. It raises as the call would."""
    layouts = map(layout_of, tensors)
    given = [
        tensor.clone() if _is_whole(layout) else _stand_in(layout._replace(requires_grad=False), i)
        for i, (tensor, layout) in enumerate(zip(tensors, layouts, strict=True))
    ]
    result = effect.function(given, numbers)
    results = result if effect.container else given[:1] if effect.writes else [result]
    return [r.shape for r in results] == [layout.shape for layout in effect.layouts]
