"""What an operation gave last time, so that the next call of a network need not ask its rule.

A rule turns nodes and shapes into nodes, and does the same whenever it is given the same. Its
outcome is kept if it used each plain tensor as an operand and in no other way, read no value, and
changed no argument. To repeat it, the new tensors take the places of the old.
"""

from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sigmatower.backends.torch.memory import alike
from sigmatower.backends.torch.op import is_plain
from sigmatower.program.formula import Formula
from sigmatower.torch.jet.call import PLAIN, Call, Use
from sigmatower.torch.jet.points import Placed
from sigmatower.torch.jet.registry import OUTCOMES, keep
from sigmatower.torch.jet.views import Storage

_SIZES = {int, torch.Size, torch.device}
LITERALS = {*_SIZES, bool, str, NoneType, EllipsisType, torch.dtype, torch.memory_format, Formula}


class _Outcome(NamedTuple):
    fits: Callable[..., bool] | None
    #: Each with the place of its tensor among the arguments.
    uses: list[Use]
    #: It takes the call and the first jet.
    result: Callable[[Call, Any], Any]


class Repeating:
    """`dispatch`, which gives an operation's last outcome if it can. `jet` is the class of jets."""

    def __init__(self, jet: Any, dispatch: Callable[[Any, Sequence[Any], Any], Any]) -> None:
        self._jet, self._dispatch = jet, dispatch

    def apply(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        jets: list[Any] = []
        tensors: list[Tensor] = []
        given, parts = (*args, *kwargs.values()) if kwargs else args, [operation, *kwargs]
        if not (
            self._describe(given, parts, jets, tensors)
            and jets
            and (call := jets[0].call).is_ordinary()
        ):
            return self._dispatch(operation, args, kwargs)
        parts += call.setting, call.strict, call.order, len(call.arrays)
        key = tuple(parts)
        outcome = OUTCOMES.get(key, ())
        if outcome and (not tensors or outcome.fits(*tensors)):
            if call.repeat(outcome.uses, tensors):
                return outcome.result(call, jets[0])
            OUTCOMES.pop(key, None)
        elif outcome is not None and is_plain(tensors, or_cuda=True):
            return self._first_time(key, jets, tensors, operation, args, kwargs)
        return self._dispatch(operation, args, kwargs)

    def _describe(
        self, args: Iterable[Any], parts: list[Any], jets: list[Any], tensors: list[Tensor]
    ) -> bool:
        """Add all that a rule could tell these arguments by, unless they cannot be described."""
        for arg in args:
            kind = type(arg)
            if kind is self._jet:
                storage = arg._storage
                content = arg._content if storage is None else arg.content
                whole = content if storage is None else storage.content
                if type(whole) is not Placed or type(content) is not Placed:
                    return False
                if jets and arg.call is not jets[0].call:
                    return False
                jets.append(arg)
                parts += content, arg.dtype, arg.window, whole
            elif kind in PLAIN:
                tensors.append(arg)
                parts += kind, arg.shape, arg.requires_grad
            elif kind in LITERALS:
                parts += kind, arg
            elif kind is tuple or kind is list or kind is slice:
                items = (arg.start, arg.stop, arg.step) if kind is slice else arg
                parts += kind, len(items)
                if not self._describe(items, parts, jets, tensors):
                    return False
            elif isinstance(arg, float):
                parts += kind, arg.hex()
            else:
                return False
        return True

    def _state(self, jets: list[Any]) -> list[Any] | None:
        parts: list[Any] = []
        return parts if self._describe(jets, parts, [], []) else None

    def _first_time(self, key: Any, jets: list[Any], tensors: list[Tensor], *given: Any) -> Any:
        call, before = jets[0].call, self._state(jets)
        with call.noting() as uses:
            result = self._dispatch(*given)
        places = {id(tensor): i for i, tensor in enumerate(tensors)}
        taken = {id(use.given) for use in uses if use and isinstance(use.given, Tensor)}
        outcome = None
        if (
            None not in uses
            and len(call.rows) == 1
            and self._state(jets) == before
            and taken == places.keys()
            and len(taken) == len(tensors)
            and (make := self._maker(result, jets))
        ):
            kept = [use._replace(given=places.get(id(use.given), use.given)) for use in uses if use]
            outcome = _Outcome(alike(tensors) if tensors else None, kept, make)
        keep(key, outcome)
        return result

    def _maker(self, result: Any, jets: list[Any]) -> Callable[[Call, Any], Any] | None:
        """A function that makes such a result again, and holds nothing of this call."""
        kind, of = type(result), self._jet.of
        if kind in _SIZES:
            return lambda call, first: result
        if result is jets[0] and len(jets) == 1:
            return lambda call, first: first
        results = result if kind is tuple or kind is list else [result]
        if not all(type(y) is self._jet and type(y.content) is Placed for y in results) or len(
            {*map(id, results)} - {*map(id, jets)}
        ) < len(results):
            return None
        made = [(y.content, y.dtype, y.window, y.shape) for y in results]
        storages = {y._storage for y in results}
        if len(storages) != 1 or (
            len(jets) > 1 and (storages - {None}) & {x._storage for x in jets}
        ):
            return None
        (storage,) = storages
        if storage is None and kind is self._jet:
            (only,) = made
            return lambda call, first: of(call, *only)
        whole, is_view = storage and storage.content, storage is jets[0]._storage

        def make(call: Call, first: Any) -> Any:
            found = [of(call, *parts) for parts in made]
            if whole is not None:
                shared = first.stored() if is_view else Storage(whole)
                for jet in found:
                    jet._storage, jet._taken_from = shared, shared.content
            return kind(found) if kind is tuple or kind is list else found[0]

        return make if whole is None or type(whole) is Placed else None
