"""Turn the recording on and off, so that code which gains nothing from it pays next to nothing.

A torch function mode sees every call, and doubles the cost of a small one. So it is taken off for
an optimiser's update, and for good after a few steps with no pass on jets. Autograd's engine is
still watched then, and a derivative that could gain brings it back.
"""

import functools
import threading
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.autograd import graph
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves

from sigmatower.torch.accelerator.gradients import gradient, obstacle
from sigmatower.torch.accelerator.origins import resolved
from sigmatower.torch.accelerator.pending import DESCRIBING, Pending, real
from sigmatower.torch.accelerator.recording import convert, record
from sigmatower.torch.accelerator.report import Report, caller
from sigmatower.torch.accelerator.tape import tape
from sigmatower.torch.accelerator.verdicts import Blocks, verdicts
from sigmatower.torch.accelerator.watching import watch_inner

# Steps and calls with no pass on jets, after which the recording stops.
_IDLE_STEPS, _IDLE_CALLS = 3, 20_000
# The calls that a `grad` on autograd counts for if it frees its graph, as a sampler's does.
_LAST_GRAD_CALLS = 500
_GRAD = vars(torch._C.TensorBase)["grad"]
_SKIPPED = DESCRIBING | {_GRAD.__get__, _GRAD.__set__, torch._C._set_grad_enabled}
_PAUSED = "recording had stopped, since earlier steps gained nothing"

Undo = Callable[[], object]


class _Mode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls, self.always = 0, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or func in _SKIPPED or torch._C._is_tracing():
            return func(*args, **kwargs)
        if types and not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # a wrapper of tensors goes first, so that its own calls are seen
        self.calls += 1
        if self.calls >= _IDLE_CALLS:
            switch.review(_IDLE_STEPS)
        if func is torch.autograd.grad:
            found = gradient(args, kwargs, caller(switch.reports[-1]), self.always)
            is_kept = kwargs["retain_graph"] or kwargs["create_graph"]
            if not (is_kept or any(isinstance(g, Pending) for g in found)):
                self.calls += _LAST_GRAD_CALLS
            return found
        if func is Tensor.backward or func is torch.autograd.backward:
            if kwargs.get("inputs") is not None:
                watch_inner(tree_leaves(kwargs["inputs"]))
            args, kwargs = real((args, kwargs), is_last=True)
            return func(*args, **kwargs)
        return record(func, args, kwargs, self.always)


class Switch(threading.local):
    """One thread's recording. It outlives a block, since a program may open one at each step."""

    def __init__(self) -> None:
        self.mode = _Mode()
        #: Those of the open blocks.
        self.reports: list[Report] = []
        self.is_wanted = True
        self._idle_steps, self._blocks = 0, Blocks()
        #: The passes on jets until the end of the last step.
        self._passes = 0
        self._hook: Any = None
        self._is_on = self._is_patched = False

    def open(self, always: bool) -> tuple[Report, bool]:
        """Start a block. Its report, and what `close` must be given."""
        reports, mode = self.reports, self.mode
        before, mode.always = mode.always, mode.always or always
        if not reports:
            tape.is_open, tape.recent = True, []
            self._blocks.start()
            _WATCHES.acquire()
        if always or not self._blocks.are_idle:
            self.is_wanted, self._idle_steps, mode.calls = True, 0, 0
            if always or not self._blocks.are_familiar:
                verdicts.forget()
        reports.append(Report(reports[-1] if reports else None))
        if self.is_wanted or self._is_on:
            self.turn(self.is_wanted)
        return reports[-1], before

    def close(self, always: bool) -> None:
        was_always, self.mode.always = self.mode.always, always
        self.reports.pop()
        if self.reports:
            return
        tape.is_open = False
        _WATCHES.release()
        was_recorded = self._is_patched
        if was_recorded or self._hook is not None:
            self.turn(False)
            tape.end_step()
            verdicts.end_step()
        if was_recorded:
            _DETOURS.release()
            self._is_patched = False
        if self._blocks.end(was_recorded, was_always):
            self.is_wanted = False

    def turn(self, on: bool) -> None:
        """Only call this outside any mode's `__torch_function__`, which puts the stack back."""
        if self._hook is not None:
            self._hook = self._hook.remove()
        if on == self._is_on:
            return
        self._is_on = on
        if on and not self._is_patched:
            _DETOURS.acquire()
            self._is_patched = True
        others = [
            torch._C._pop_torch_function_stack()
            for _ in range(torch._C._len_torch_function_stack())
        ]
        modes = [mode for mode in reversed(others) if mode is not self.mode]
        if on:  # under the program's own modes, which come and go; torch's device must be lowest
            modes.insert(int(bool(modes) and isinstance(modes[0], DeviceContext)), self.mode)
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)

    def _want(self, on: bool) -> None:
        """Turn at the next call of a module or an optimiser."""
        self.is_wanted, self._idle_steps, self.mode.calls = on, 0, 0
        if self._hook is None:
            self._hook = register_module_forward_pre_hook(_turn_if_wanted)

    def review(self, steps: int) -> None:
        """Count steps that have ended, and stop if they have gained nothing."""
        self.mode.calls = 0
        verdicts.end_step()
        if verdicts.passes > self._passes or self.mode.always:
            self._passes, self._idle_steps = verdicts.passes, 0
        elif self.is_wanted:
            self._idle_steps += steps
            if self._idle_steps >= _IDLE_STEPS:
                self._want(False)

    def missed(self, inputs: Any) -> None:
        """Note a derivative that the recording did not see, and start again if it could gain."""
        with DisableTorchFunction():
            reason = obstacle(inputs, self.mode.always)
        caller(self.reports[-1]).note(False, reason or _PAUSED)
        if reason is None:
            self._want(True)


switch = Switch()


def _is_innermost() -> bool:
    """Whether our mode would get the next call, which it would not from inside itself."""
    is_enabled = not torch.compiler.is_compiling() and torch._C._is_torch_function_mode_enabled()
    return is_enabled and torch.overrides._get_current_function_mode() is switch.mode


def _is_safe() -> bool:
    is_traced = torch.compiler.is_compiling() or torch._C._is_tracing()
    return not is_traced and bool(switch.reports) and not tape.is_replaying


def _turn_if_wanted(*_: Any) -> None:
    if _is_safe() and switch._hook is not None and torch._C._current_graph_task_id() < 0:
        switch.turn(switch.is_wanted)


def _before_update(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if not (switch.is_wanted or switch._is_on) or not _is_safe():
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not isinstance(closure, FunctionType | MethodType | functools.partial):
        # Nothing can stand in for another callable, such as a module, so all its step is recorded.
        switch.turn(switch.is_wanted and callable(closure))
        return None
    switch.turn(False)

    @functools.wraps(closure)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if switch._is_on or not _is_safe():  # the optimiser has kept it for later
            return closure(*args, **kwargs)
        switch.turn(switch.is_wanted)
        try:
            return closure(*args, **kwargs)
        finally:
            switch.turn(False)

    if "closure" in kwargs:
        return args, kwargs | {"closure": recorded}
    return (args[0], recorded, *args[2:]), kwargs


def _after_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    if _is_safe():
        switch.turn(switch.is_wanted)


def _replace(owner: Any, name: str, new: Any) -> Undo:
    old = vars(owner).get(name)
    setattr(owner, name, new)
    return lambda: delattr(owner, name) if old is None else setattr(owner, name, old)


def _watch() -> list[Undo]:
    engine = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_derivative = not kwargs.get("accumulate_grad")
        matters = is_derivative or switch.is_wanted or tape.recent
        if matters and _is_safe() and torch._C._current_graph_task_id() < 0:
            if is_derivative:
                switch.missed(args[3])
            else:
                tape.end_step(keeps_graph=args[1])
                switch.review(1)
        return engine(outputs, *args, **kwargs)

    return [_replace(torch.autograd, "_engine_run_backward", run_backward)]


def _detour() -> list[Undo]:
    """The ways into torch that no mode sees, and the places to turn it on and off."""
    # Loading the compiler, as any optimiser does, takes note of these; it must see torch's own.
    _ = torch._dynamo
    base = torch._C.TensorBase
    apply = vars(torch._C._FunctionBase)["apply"]

    def apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(a, Pending) for a in args):
            args = real(args)
        return apply.__get__(None, cls)(*args, **kwargs)

    def as_subclass(tensor: Tensor, cls: Any) -> Any:
        return _converted(tensor, cls, lambda tensor: base.as_subclass(tensor, cls))

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return base.__new__(cls, *args, **kwargs)
        return _converted(args[0], cls, functools.partial(base.__new__, cls))

    def make_subclass(cls: Any, data: Tensor, *args: Any, **kwargs: Any) -> Any:
        return base._make_subclass(cls, real(data), *args, **kwargs)

    def call_script(script: Any, *args: Any, **kwargs: Any) -> Any:
        # torch.jit.script keeps the Python function, which means the same.
        source = getattr(script, "_torchdynamo_inline", None)
        if source and any(isinstance(a, Pending) for a in tree_leaves((args, kwargs))):
            return source(*args, **kwargs)
        return run_script(script, *args, **kwargs)

    def trace(*args: Any, **kwargs: Any) -> Any:
        return run_trace(*real(args), **real(kwargs))

    def backward(tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        """A place to stop, for a program with neither modules nor an optimiser."""
        run_backward(tensor, *args, **kwargs)
        if _is_innermost():
            _turn_if_wanted()

    def edge(cls: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        return new_edge(cls, resolved(node), *args, **kwargs)

    new_edge, node_for = graph.GradientEdge.__new__, graph._get_grad_fn_or_grad_acc
    run_backward: Any = Tensor.backward
    run_script = torch.jit.ScriptFunction.__call__
    run_trace: Any = torch.jit._trace._trace_impl
    return [
        register_optimizer_step_pre_hook(_before_update).remove,
        register_optimizer_step_post_hook(_after_update).remove,
        _replace(Tensor, "backward", functools.wraps(run_backward)(backward)),
        _replace(torch.jit.ScriptFunction, "__call__", call_script),
        _replace(torch.jit._trace, "_trace_impl", trace),
        _replace(
            torch.autograd.function._SingleLevelFunction, "apply", classmethod(apply_function)
        ),
        _replace(Tensor, "as_subclass", as_subclass),
        _replace(Tensor, "_make_subclass", staticmethod(make_subclass)),
        _replace(Tensor, "__new__", staticmethod(new)),
        _replace(graph.GradientEdge, "__new__", staticmethod(edge)),
        _replace(graph, "_get_grad_fn_or_grad_acc", lambda tensor: resolved(node_for(tensor))),
    ]


def _converted(tensor: Tensor, cls: Any, convert_real: Callable[[Tensor], Tensor]) -> Any:
    if _is_innermost():
        with torch.overrides._pop_mode_temporarily():
            return convert(tensor, cls, convert_real, switch.mode.always)
    return convert_real(real(tensor) if isinstance(tensor, Pending) else tensor)


class _Shared:
    """Changes to torch that stand for as long as any thread needs them."""

    def __init__(self, install: Callable[[], list[Undo]]) -> None:
        self._install, self._undo = install, list[Undo]()
        self._lock, self._users = threading.Lock(), 0

    def acquire(self) -> None:
        with self._lock:
            if not self._users:
                self._undo = self._install()
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            while self._undo and not self._users:
                self._undo.pop()()


_WATCHES, _DETOURS = _Shared(_watch), _Shared(_detour)
