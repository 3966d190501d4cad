"""The calls that a decomposition came to, so that the next one need not go through torch again.

torch chooses them by its arguments' shapes, strides and dtypes, unless it reads a value. To do so
it must take a number, an index or a mask from some call, and then the transcript is not kept.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sigmatower.backends.torch.op import is_plain
from sigmatower.torch.jet.call import Call, is_autocasting
from sigmatower.torch.jet.outcomes import LITERALS
from sigmatower.torch.jet.tensor import Jet

_SEQUENCES = tuple, list


class _Place(NamedTuple):
    """Of a value among the call, the arguments' tensors, and the results of the steps."""

    number: int


def each(kind: Any, function: Callable[[Any], Any], x: Any) -> Any:
    """`tree_map_only` for ATen's containers, which takes a tenth of its time."""
    if isinstance(x, kind):
        return function(x)
    if isinstance(x, _SEQUENCES):
        return getattr(x, "_make", type(x))([each(kind, function, item) for item in x])
    return {key: each(kind, function, x[key]) for key in x} if type(x) is dict else x


def every(kind: Any, x: Any) -> list[Any]:
    return [x] if isinstance(x, kind) else [leaf for leaf in _leaves(x) if isinstance(leaf, kind)]


def _leaves(x: Any) -> list[Any]:
    items = x.values() if type(x) is dict else x if isinstance(x, _SEQUENCES) else None
    return [x] if items is None else [leaf for item in items for leaf in _leaves(item)]


def _is_real(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype.is_floating_point


def signature(call: Call, given: Any) -> Hashable | None:
    """All that torch could tell these arguments by, if a transcript may serve them."""
    leaves = _leaves(given)
    tensors = [x for x in leaves if _is_real(x)]
    plain = [x for x in tensors if type(x) is not Jet]
    if (
        call.traced
        or is_autocasting(call.device)
        or not is_plain(plain, or_cuda=True)
        or not all(type(x) in LITERALS or type(x) is float or _is_real(x) for x in leaves)
    ):
        return None

    def described(x: Tensor) -> Any:
        if type(x) is Jet:
            return x.strided, x.dtype, isinstance(x.content, Tensor)
        return x.shape, x.stride(), x.dtype, x.device, x.requires_grad

    modes = call.device, torch.is_grad_enabled(), torch.get_default_dtype()
    same = [*map(id, tensors)]
    return modes, *map(same.index, same), repr(each(Tensor, described, given))


class Transcript:
    def __init__(self, call: Call, given: Any) -> None:
        self._steps: list[tuple[Callable[..., Any], Any]] = []
        self._result: Any = None
        #: False once something has happened that `replay` would miss.
        self.is_whole = True
        #: Until it is closed. The values keep their identities from being reused.
        self._values: list[Any] = []
        self._places: dict[int, _Place] = {}
        self._add([call, *every(Tensor, given)])

    def _add(self, values: list[Any]) -> None:
        for value in values:
            self._places[id(value)] = _Place(len(self._values))
            self._values.append(value)

    def _place(self, value: Any) -> _Place | None:
        self.is_whole &= id(value) in self._places
        return self._places.get(id(value))

    def step(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, which must be the same function at every call."""
        result = function(*args)
        self.is_whole &= all(y is None or _is_real(y) for y in _leaves(result))
        if self.is_whole:
            self._steps.append((function, each((Tensor, Call), self._place, args)))
            self._add(every(Tensor, result))
        return result

    def close(self, result: Any) -> None:
        self.is_whole &= all(y is None or _is_real(y) for y in _leaves(result))
        self._result = each(Tensor, self._place, result)
        self._values, self._places = [], {}

    def replay(self, call: Call, given: Any) -> Any:
        values = [call, *every(Tensor, given)]

        def value(place: _Place) -> Any:
            return values[place.number]

        for function, args in self._steps:
            values += every(Tensor, function(*each(_Place, value, args)))
        return each(_Place, value, self._result)
