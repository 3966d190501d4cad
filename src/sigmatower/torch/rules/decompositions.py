"""An operation with no rule, in torch's own smaller operations.

It runs on stand-ins for its jets, so torch reads the arguments and reports each ATen operation that
it comes to. That one goes to the rule of the same name, or is taken apart in turn.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from types import MethodWrapperType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from sigmatower.jets import functions, graph
from sigmatower.torch.jet import guards
from sigmatower.torch.jet.building import check_jump, value_of
from sigmatower.torch.jet.call import Call, on_host
from sigmatower.torch.jet.points import Placed
from sigmatower.torch.jet.registry import (
    ANY,
    OUT_OF_PLACE,
    OUTCOMES,
    RULES,
    keep,
    name_of,
    rule,
    takes,
)
from sigmatower.torch.jet.tensor import Jet, constant, dispatch
from sigmatower.torch.rules.transcripts import Transcript, each, every, signature

_C: Any = torch._C
_Key = _C.DispatchKey
# Autograd and torch.func would take an operation apart, or unwrap a weight, before it is reported.
_ABOVE = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_Key.Python)
_ABOVE = _ABOVE.remove(_Key.Python).remove(_Key.PythonTLSSnapshot)
# Setters of attributes, and TorchScript.
_OPAQUE = MethodWrapperType, torch.ScriptMethod, torch.ScriptFunction
_COMPARISONS = {"lt", "le", "gt", "ge", "signbit"}
_JET = operator.attrgetter("jet")


class _StandIn(Tensor):
    """A jet as torch's own code sees it."""

    jet: Jet
    #: So that torch takes the paths that it can differentiate.
    requires_grad = True
    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, *rest: Any) -> NoReturn:
        raise guards.no_rule(func)


class _Decomposing(TorchDispatchMode):
    """One operation of the user's, from start to end."""

    def __init__(self, call: Call, name: str, transcript: Transcript) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.call, self.name, self.transcript = call, name, transcript
        self._keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
        self._running: set[OpOverload] = set()
        #: The nodes by which torch has chosen between branches.
        self.compared: list[graph.Node] = []
        #: Whether torch has reported an operation on a jet.
        self.reported = False
        self._memory: dict[torch.dtype, Tensor] = {}

    def _stand_in(self, jet: Jet) -> _StandIn:
        """All share one block of NaN, so C++ that reads one directly finds no null pointer."""
        memory, size = self._memory.get(jet.dtype), jet.twin.untyped_storage().nbytes()
        view = jet.strided
        with on_host():
            if memory is None or memory.nbytes < size:
                memory = self._memory[jet.dtype] = torch.full(
                    [size // jet.dtype.itemsize], math.nan, dtype=jet.dtype, device=self.call.device
                )
            made = Tensor._make_subclass(_StandIn, memory.as_strided(*view))
        made.jet = jet
        return made

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler

    def from_elsewhere(self) -> None:
        """Code that is not torch's own may depend on anything."""
        self.call.unrepeatable()
        self.transcript.is_whole = False

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = each(Jet, self._stand_in, (args, kwargs))
        with _C._ExcludeDispatchKeyGuard(_ABOVE), self:
            return each(_StandIn, _JET, function(*args, **kwargs))

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # Autograd is on again in here, so that the weights get their gradients.
        with _C._ForceDispatchKeyGuard(*self._keys):
            given = each(_StandIn, _JET, (args, kwargs or {}))
            ours = _StandIn in types
            if func.namespace not in ("aten", "prims"):
                self.from_elsewhere()
            if ours:
                result = self._apply(func, *given)
            else:
                self.call.unrepeatable()  # torch may branch on the values of a plain tensor
                result = self.transcript.step(_called, func, *given)
            if not func._schema.is_mutable:
                return each(Tensor, functools.partial(self._handed_back, func), result)
            if ours and torch.Tag.inplace_view in func.tags and type(result) is Jet:
                args[0].data = self._stand_in(result)
            return each(Jet, self._stand_in, result)

    def _handed_back(self, func: OpOverload, x: Any) -> Any:
        """A new tensor becomes a jet, since torch may write one to it."""
        if type(x) is not Jet and x.is_floating_point() and not func.is_view:
            x = self.transcript.step(constant, self.call, x) if x.device == self.call.device else x
        return self._stand_in(x) if type(x) is Jet else x

    def _apply(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        jets, step = every(Jet, (args, kwargs)), self.transcript.step
        self.reported = True
        moving = [jet.node for jet in jets if type(jet.content) is Placed]
        if not moving:
            self.call.unrepeatable()
        if func.overloadpacket.__name__ in _COMPARISONS:
            self.compared += moving
        if not (moving or func.is_view or func._schema.is_mutable):
            return step(dispatch, func, args, kwargs)
        written = _written(func)
        read = {key: arg for key, arg in kwargs.items() if key not in written}
        out = [kwargs[key] for key in written]
        for known in (func.overloadpacket, _public(func)):
            if takes(RULES.get(known), args, read) or (
                known in OUT_OF_PLACE and known not in RULES
            ):
                named = read | {"out": out if out[1:] else out[0]} if out else read
                return step(dispatch, known, args, named)
        if not (moving or func.is_view or written):
            return step(dispatch, func, args, kwargs)
        if func not in self._running and (smaller := _decomposition(func)):
            with self._inside(func):
                return self.run(smaller, args, kwargs)
        if not func._schema.is_mutable:
            self.transcript.is_whole = False
            values = each(Jet, value_of, (args, kwargs))
            result = func(*values[0], **values[1])
            if not any(map(_is_inexact, every(Tensor | float | complex, result))):
                check_jump(self.name, *jets)
                return result
        raise _MissingError

    @contextlib.contextmanager
    def _inside(self, func: OpOverload) -> Iterator[None]:
        """An operation that comes back to itself has no decomposition."""
        self._running.add(func)
        try:
            yield
        finally:
            self._running.remove(func)


class _MissingError(Exception):
    pass


def _called(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _is_inexact(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.is_floating_point() or x.is_complex()
    return isinstance(x, float | complex)


@functools.lru_cache(1024)
def _written(func: OpOverload) -> list[str]:
    return [argument.name for argument in func._schema.arguments if argument.is_out]


@functools.lru_cache(1024)
def _public(func: OpOverload) -> Any:
    """The function that takes the same arguments under the same name."""
    name = func.overloadpacket.__name__
    prefix, _, rest = name.partition("_")
    if prefix in ("linalg", "special"):
        return getattr(getattr(torch, prefix), rest, None)
    spaces = (Tensor,) if name.endswith("_") else (torch, Tensor, torch.nn.functional)
    found = (getattr(space, name, None) for space in spaces if func.namespace == "aten")
    return next(filter(callable, found), None)


@functools.lru_cache(1024)
def _decomposition(func: OpOverload) -> Callable[..., Any] | None:
    if func._can_decompose():
        return func.decompose
    return decomposition_table.get(func) or getattr(func, "impl_aten", None)


@rule(ANY)
def decomposed(operation: Any, *args: Any, **kwargs: Any) -> Any:
    if not callable(operation) or isinstance(operation, _OPAQUE):
        raise guards.no_rule(operation)
    name = name_of(operation)
    call = every(Jet, given := (args, kwargs))[0].call
    key = (described := signature(call, given)) and (Transcript, operation, described)
    try:
        if known := OUTCOMES.get(key):
            return known.replay(call, given)
        mode = _Decomposing(call, name, Transcript(call, given))
        if (getattr(operation, "__module__", None) or "torch").partition(".")[0] != "torch":
            mode.from_elsewhere()
        result = mode.run(operation, args, kwargs)
    except _MissingError:
        raise guards.no_rule(operation) from None
    except (RuntimeError, ValueError) as error:
        if not str(error).startswith(name):
            error.args = (f"in {name}, {error}",)
        raise
    if not mode.reported:  # it worked on the stand-in itself, as `apply_` does
        raise guards.no_rule(operation)

    mode.transcript.close(result)
    if key and mode.transcript.is_whole:
        keep(key, mode.transcript)

    # Nothing tells how smoothly torch's branches meet, so only the first order is taken as safe.
    kinks = functions.kink(name, 1, *mode.compared)

    def kinked(x: Jet) -> Jet:
        return x.like(graph.with_kinks(x.node, kinks)) if type(x.content) is Placed else x

    return each(Jet, kinked, result) if kinks else result
