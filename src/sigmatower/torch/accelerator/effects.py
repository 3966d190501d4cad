"""What a torch function does with arguments of given layouts, found by trying it on stand-ins.

The operators that it reaches say whether it writes, draws random numbers or reads its data. So
there is no list of functions to keep, and what torch would refuse is refused on the user's line.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sigmatower.program.formula import Formula
from sigmatower.torch.accelerator.tape import Layout, layout_of, substituted

_aten = torch.ops.aten
_memory = Tensor.untyped_storage
_PRODUCTS = {_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.mv, _aten.convolution}
_READING = {Tag.dynamic_output_shape, Tag.data_dependent_output}
_CONSTANTS = {int, bool, str, complex, NoneType, EllipsisType, torch.Size, torch.dtype}
_CONSTANTS |= {torch.device, torch.memory_format, torch.layout}
# A pending result runs the whole function again, so a loop over the rows would be quadratic.
_MOST_RESULTS = 128


@dataclass(frozen=True, eq=False, slots=True)
class Effect:
    """Of a function whose results depend on its arguments alone."""

    layouts: tuple[Layout, ...]
    #: What holds the results, or None for a bare tensor.
    container: type | None
    #: Which of the tensors it returns unchanged, and which its results are views of.
    same: int | None
    base: int | None
    #: Whether it writes to the first tensor, and whether it then returns None.
    writes: bool
    is_statement: bool
    products: int
    #: Whether the shapes of its results, or its errors, depend on the numbers.
    reads: bool


class _Question(tuple[Hashable, ...]):
    """The key of a call, which brings the call along in case it is new."""

    given: tuple[Any, ...]


def effect_of(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], layouts: Sequence[Layout]
) -> Effect | None:
    """None if the call cannot be replayed. `layouts` are those of the tensors in the arguments."""
    try:
        named = (tuple(kwargs), _kinds(kwargs.values())) if kwargs else None
        question = _Question((func, _kinds(args), named, torch.get_default_dtype(), *layouts))
    except TypeError:
        return None
    question.given = func, args, kwargs, layouts
    effect = _answer(question)
    del question.given  # the cache keeps the question
    return effect


def _kinds(values: Any, is_nested: bool = False) -> tuple[Hashable, ...]:
    found: list[Any] = []
    for a in values:
        kind = type(a)
        if isinstance(a, Tensor):
            found.append(Tensor)
        elif kind in _CONSTANTS or isinstance(a, np.integer | Formula):
            found.append((kind, a))
        elif isinstance(a, float | np.floating):  # a coefficient may change at each step
            found.append((kind, a) if is_nested else (kind, a == 0, 0 < a < 1, a == 1))
        elif kind is tuple or kind is list:
            found.append((kind, _kinds(a, is_nested=True)))
        elif kind is slice and not any(isinstance(b, Tensor) for b in (a.start, a.stop, a.step)):
            found.append((kind, _kinds((a.start, a.stop, a.step))))
        else:  # such as an array or a generator, which could change
            raise TypeError(kind)
    return tuple(found)


@functools.lru_cache(4096)
def _answer(question: _Question) -> Effect | None:
    try:
        return _rehearse(*question.given)
    except Exception:  # the real call will raise it, if it should
        return None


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
            self.reads |= not _READING.isdisjoint(func.tags) or "linalg_check" in func.name()
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is _aten.convolution:
            self.products += result.numel() * args[1][0].numel()
        elif func.overloadpacket in _PRODUCTS:
            self.products += result.numel() * args[-2].shape[-1]
        return result


def _rehearse(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], layouts: Sequence[Layout]
) -> Effect | None:
    name = getattr(func, "__name__", "")
    home = getattr(func, "__module__", None) or "torch"
    if home.partition(".")[0] not in ("torch", "sigmatower") or isinstance(
        func, torch.ScriptMethod
    ):
        return None
    given = [_stand_in(layout, i) for i, layout in enumerate(layouts)]
    before = [tensor.detach().clone() for tensor in given]
    versions = [tensor._version for tensor in given]
    args, kwargs = substituted(args, kwargs, Tensor, given)
    with _Watcher() as watcher:  # type: ignore[no-untyped-call]
        result = func(*args, **kwargs)
    # Batch normalisation updates its statistics without telling, so the numbers are compared too.
    written = [
        i for i, t in enumerate(given) if t._version != versions[i] or not t.equal(before[i])
    ]
    writes, is_statement = written == [0], result is None
    if written and not (writes and (is_statement or result is given[0])):
        return None
    results = given[:1] if writes else result if isinstance(result, tuple | list) else [result]
    after = list(map(layout_of, given))
    if writes:
        after[0] = after[0]._replace(requires_grad=layouts[0].requires_grad)
    is_dense = all(isinstance(r, Tensor) and _is_dense(r) for r in results)
    if after != list(layouts) or not is_dense or not 0 < len(results) <= _MOST_RESULTS:
        return None
    same = next((i for i, tensor in enumerate(given) if tensor is result), None)
    bases = {
        next((i for i, tensor in enumerate(given) if _memory(r) is _memory(tensor)), None)
        for r in results
    }
    changes_a_flag = name.endswith("_") and not name.endswith("__") and not writes
    if len(bases) > 1 or (changes_a_flag and name != "requires_grad_"):
        return None
    return Effect(
        layouts=tuple(map(layout_of, results)),
        container=type(result) if results is result else None,
        same=None if writes else same,
        base=None if writes else bases.pop(),
        writes=writes,
        is_statement=is_statement,
        products=watcher.products,
        reads=watcher.reads,
    )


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
